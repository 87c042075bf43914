import copy
import itertools
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.support.distillation import assert_distils_as_oracle, distil, make_distiller, tiny_teacher
from tests.support.memory import largest_tensor
from tests.support.models import TOKENS, flat, naive_logits, naive_scores, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, WithEnvironment, forward_sizes, logged, samples_of, spread_reward, update
from umbel import Completion, MiniLLMTrainer, Prompt, Sample

PAPER = {"gamma": 1.0, "teacher_mixed_alpha": 0.2}
REUSED = {"num_iterations": 3, "max_steps": 3, "gamma": 0.7}
TEXTS = ["the quick brown fox", "jumps", "over the lazy dog again and again", "z", "pack my box"]
CASES = {
    "default": {},
    "paper": PAPER,
    "paper-by-generate": PAPER | {"generation_backend": "generate", "temperature": 0.8},
    "advantage-alone": {"single_step_decomposition": False, "gamma": 0.5, "length_normalization": False},
    "kl-alone": {"rkl_advantage": False, "num_generations": 1},
    "rewards": {"rewards": spread_reward, "gamma": 0.9, "loss_type": "grpo"},
    "reused": REUSED,
    "reused-on-policy-logq": REUSED | {"on_policy_logq": True},
    "reused-kd-temperature": REUSED | {"kd_temperature": 2.0},
    "reused-mixed": REUSED | {"teacher_mixed_alpha": 0.5},
    "continuous-batching": {"use_transformers_continuous_batching": True, "gamma": 1.0},
    "cut-small": PAPER | {"max_tokens_per_microbatch": 12},
    "accumulated": PAPER | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    "checkpointed-lora-on-the-head": {
        "gradient_checkpointing": True,
        "extra": {"peft_config": LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)},
    },
}


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_the_oracles(name):
    assert_distils_as_oracle(distil(**{"max_steps": 2} | CASES[name]))


@pytest.mark.parametrize("name", ["gemma2-soft-caps", "phi-head-bias", "bloom-alibi", "lfm2-convolution"])
def test_teachers_of_other_architectures(name):
    assert_distils_as_oracle(distil(tiny_teacher(name), **PAPER))


@pytest.mark.parametrize("alpha", [0.0, 0.3])
@pytest.mark.parametrize(("student", "teacher"), [(32, 40), (40, 32)])
def test_heads_padded_differently_train_on_the_shared_ids(student, teacher, alpha):
    options = REUSED | {"teacher_mixed_alpha": alpha, "per_device_train_batch_size": 16}
    trainer = distil(tiny_teacher(vocab_size=teacher), model=tiny_model(vocab_size=student), **options)
    assert_distils_as_oracle(trainer)


def test_an_environments_tokens_are_not_counted():
    class Interrupted(MiniLLMTrainer, WithEnvironment):
        pass

    assert_distils_as_oracle(distil(kind=Interrupted, gamma=0.5))


def test_the_language_modelling_loss():
    options = {"pretrain_loss_coef": 0.4, "pretrain_batch_size": 3, "pretrain_max_length": 12, "temperature": 0.7}
    trainer = distil(extra={"pretrain_dataset": [{"text": text} for text in TEXTS]}, max_steps=3, **options)
    ids = [row[:12] for row in tiny_tokenizer()(TEXTS)["input_ids"]]
    assert_distils_as_oracle(trainer, texts=[ids[:3], ids[4:], ids[:3]])


@pytest.mark.parametrize("decomposed", [False, True])
def test_the_expected_gradient_is_that_of_the_sequence_level_kl(decomposed):
    """Every sequence of three tokens from three, each weighted by its probability."""
    sequences, prompt = list(itertools.product(range(3), repeat=3)), (1, 2)
    student, teacher = tiny_model(vocab_size=3), tiny_teacher(vocab_size=3)
    q, p = (torch.stack([naive_scores(m, prompt, ids)[0].sum() for ids in sequences]) for m in (student, teacher))
    expected = flat(torch.autograd.grad((q.exp() * (q - p.detach())).sum(), student.parameters()))

    class Enumerating(MiniLLMTrainer):
        def generate(self, prompts):
            pairs = zip(sequences, q.exp().tolist(), strict=True)
            return [Sample(prompts[0], Completion(ids), extras={"chance": chance}) for ids, chance in pairs]

        def token_loss(self, batch):
            return super().token_loss(batch) * batch.extra("chance") * len(sequences)

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, [])))
    options = {"gamma": 1.0, "length_normalization": False, "single_step_decomposition": decomposed}
    sizes = {"per_device_train_batch_size": 27, "num_generations": 27, "loss_type": "luspo", "learning_rate": 1.0}
    trainer = distil(
        teacher,
        Enumerating,
        model=student,
        rows=[{"prompt": "bc"}],
        extra={"processing_class": tokenizer},
        **options,
        **sizes,
    )
    assert relative_error(-update(trainer.model, trainer.start), expected) < 1e-4


@pytest.mark.parametrize("options", [{}, PAPER, {"single_step_decomposition": False, "kd_temperature": 2.0}], ids=str)
def test_a_teacher_equal_to_the_student_gives_no_gradient(options):
    trainer = distil(tiny_model(), **options)
    assert not update(trainer.model, trainer.start).any()
    assert logged(trainer, "minillm/reverse_kl") == [0]


@pytest.mark.parametrize("backend", ["decoder", "generate"])
def test_tokens_are_drawn_from_the_mixture(backend):
    trainer = make_distiller(teacher_mixed_alpha=0.4, generation_backend=backend, max_completion_length=1)
    counts = Counter(s.completion.ids[0] for s in trainer.generate([Prompt((7, 8), seed=n) for n in range(4000)]))
    q, p = (naive_logits(model, (7, 8), (0,))[0].softmax(-1) for model in (trainer.model, trainer.teacher_model))
    seen = torch.tensor([counts[token] / 4000 for token in range(len(q))])
    assert (seen - (0.4 * p + 0.6 * q)).abs().sum() < 0.1 < 0.3 < (seen - q).abs().sum()


@pytest.mark.parametrize("accumulation", [1, 16])
def test_on_policy_each_pack_costs_one_pass_of_each_model(accumulation):
    rows = [{"prompt": f"{letter} is a long prompt to share"} for letter in "abcdefghijklmnop"]
    trainer = make_distiller(rows=rows, per_device_train_batch_size=4, gradient_accumulation_steps=accumulation)
    with forward_sizes(trainer.model) as student, forward_sizes(trainer.teacher_model) as teacher:
        trainer.train()
    assert (student["no_grad"], teacher["training"], teacher["no_grad"]) == ([], [], student["training"])
    assert max(student["training"]) <= 4 * (27 + 8)
    assert sum(student["training"]) < accumulation * (27 + 4 * 8)


def test_no_tensor_holds_tokens_by_vocabulary():
    sizes = {"vocab_size": 30_000, "hidden_size": 16}
    trainer = make_distiller(tiny_model(seed=1, **sizes), model=tiny_model(**sizes), max_completion_length=64)
    with largest_tensor() as largest:
        trainer.train()
    assert largest.elements <= 2**20 < 30_000 * sum(len(s.completion.ids) for s in samples_of(trainer.rollouts[0])) / 10


def test_evaluation_reports_the_exact_kl_on_the_students_own_samples():
    mixed, plain = make_distiller(**PAPER), make_distiller()
    metrics = mixed.evaluate(ROWS[:3])
    plain.evaluate(ROWS[:3])
    samples = samples_of(mixed.rollouts[0])
    assert [s.completion.ids for s in samples] == [s.completion.ids for s in samples_of(plain.rollouts[0])]
    q, p = (
        torch.cat([naive_logits(m, s.prompt.ids, s.completion.ids) for s in samples]).log_softmax(-1)
        for m in (mixed.model, mixed.teacher_model)
    )
    assert metrics["eval_minillm/reverse_kl"] == pytest.approx((q.exp() * (q - p)).sum(-1).mean().item(), rel=1e-4)


def test_a_teacher_by_name_and_one_with_another_tokenizer(tmp_path):
    for part in (tiny_teacher("llama"), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    assert_distils_as_oracle(distil(tmp_path))
    assert (
        make_distiller(tmp_path, teacher_model_init_kwargs={"dtype": "bfloat16"}).teacher_model.dtype == torch.bfloat16
    )

    backwards = Tokenizer(models.BPE({token: number for number, token in enumerate(reversed(TOKENS))}, []))
    PreTrainedTokenizerFast(tokenizer_object=backwards).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="different tokenizers"):
        make_distiller(tmp_path)


def test_a_teacher_without_a_tokenizer_and_one_that_is_the_students_base(tmp_path):
    tiny_teacher().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no tokenizer stored with it"):
        make_distiller(tmp_path)
    base = tiny_model()
    with pytest.raises(ValueError, match="is the model being trained"):
        make_distiller(base, model=get_peft_model(base, LoraConfig(target_modules=["q_proj"])))


def test_the_teacher_cannot_bring_back_a_barred_token():
    trainer = distil(teacher_mixed_alpha=0.9, generation_kwargs={"suppress_tokens": list(range(28))})
    assert min(token for sample in samples_of(trainer.rollouts[0]) for token in sample.completion.ids) == 28


def test_a_resume_ends_on_the_same_weights(tmp_path):
    options = REUSED | PAPER | {"kd_temperature": 2.0, "max_steps": 5, "pretrain_batch_size": 2, "output_dir": tmp_path}
    unbroken = distil(extra={"pretrain_dataset": TEXTS}, save_strategy="steps", save_steps=1, **options)
    for step in range(1, 5):
        resumed = make_distiller(extra={"pretrain_dataset": copy.copy(TEXTS)}, **options)
        resumed.train(tmp_path / f"checkpoint-{step}")
        assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters())), step


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher_mixed_alpha": 0.2, "use_vllm": True}, "neither vLLM nor"),
        ({"importance_sampling_level": "sequence", "gamma": 1.0}, "average away"),
        ({"teacher": tiny_teacher(max_position_embeddings=20)}, "row 4 has at least 13 tokens"),
        ({"teacher_mixed_alpha": 1.0}, "below 1"),
        ({"rkl_advantage": False, "single_step_decomposition": False}, "teaches nothing"),
        ({"gradient_filtering": True}, "Pass `reward_funcs`"),
        ({"rewards": spread_reward, "num_generations": 1}, "above 1"),
        ({"teacher": tiny_teacher(vocab_size=20)}, "different tokenizers"),
        ({"teacher_model_init_kwargs": {"dtype": "bfloat16"}}, "already loaded"),
        ({"extra": {"pretrain_dataset": ["fine", {"words": "x"}]}}, "Row 1 of `pretrain_dataset`"),
    ],
)
def test_bad_input_names_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        make_distiller(**options)
