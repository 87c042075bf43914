import dataclasses
import inspect
import warnings

import pytest
import torch
from datasets import IterableDataset
from peft import LoraConfig

import umbel
from tests.support.agents import Talking, chat_model, talking
from tests.support.chats import chat_tokenizer
from tests.support.distillation import (
    assert_matches_divergence_oracle,
    make_distillation,
    make_distiller,
    naive_divergence,
    tiny_teacher,
    train_distillation,
)
from tests.support.memory import largest_tensor
from tests.support.models import flat, naive_logits, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, forward_sizes, logged, make_config, samples_of
from tests.support.trl_defaults import TRL_DEFAULTS
from tests.support.vision import on_images, prompts_of, vision_model
from umbel import DistillationConfig, DistillationTrainer

SMALL = {"per_device_train_batch_size": 4}
CASES = {
    "reverse": {},
    "forward": {"beta": 0.0, "temperature": 1.5},
    "jensen-shannon": {"beta": 0.3, "temperature": 0.7},
    "cut-small": {"beta": 0.3, "max_tokens_per_microbatch": 12},
    "accumulated": {"beta": 0.0, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    "options-of-grpo": {"beta": 0.5, "num_generations": 2, "num_iterations": 2, "loss_type": "grpo"},
    "truncated": {"beta": 0.5, "mask_truncated_completions": True, "max_completion_length": 4},
    "checkpointed-lora-on-the-head": {
        "beta": 0.8,
        "gradient_checkpointing": True,
        "extra": {"peft_config": LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)},
    },
}


def teachers():
    return {"math": tiny_teacher(), "qwen2.5": tiny_model("gemma2-soft-caps", seed=6, vocab_size=40)}


def store(folder, model):
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_the_oracles(name):
    assert_matches_divergence_oracle(train_distillation(**{"max_steps": 2} | CASES[name]))


def test_a_student_with_a_larger_head_trains_on_the_shared_ids():
    assert_matches_divergence_oracle(train_distillation(tiny_model(vocab_size=40), beta=0.0))


@pytest.mark.parametrize("budget", [None, 12])
def test_each_row_learns_from_its_own_teacher(budget):
    trainer = make_distillation(teacher=teachers(), beta=0.5, max_tokens_per_microbatch=budget)
    with forward_sizes(trainer.teacher_model["math"]) as sizes:
        trainer.train()
    assert_matches_divergence_oracle(trainer)

    own = samples_of(trainer.rollouts[0])[::2]
    assert sum(sizes["no_grad"]) <= sum(sample.sequences[0].length for sample in own)
    shares, means = (
        [logged(trainer, f"teacher/{id}/{name}")[0] for id in teachers()] for name in ("token_frac", "jsd")
    )
    tokens = logged(trainer, "completions/mean_length")[0] * 8
    assert shares[0] == pytest.approx(sum(sample.completion.length for sample in own) / tokens)
    assert shares[0] * means[0] + shares[1] * means[1] == pytest.approx(logged(trainer, "loss")[0], abs=1e-4)


def test_images():
    trainer = train_distillation(teacher=vision_model(seed=5), **on_images(beta=0.5, per_device_train_batch_size=4))
    assert_matches_divergence_oracle(trainer, prompt_of=prompts_of())


def test_episodes_with_two_teachers_whose_rewards_are_only_logged():
    teacher = {"a": chat_model(name="qwen2", seed=5), "b": chat_model(seed=6)}
    rows = [{"teacher_id": name} for name in "abba"]
    extra = {"processing_class": chat_tokenizer(), "environment_factory": Talking}
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = train_distillation(chat_model(), rows, extra, teacher, beta=0.0, **talking(), **SMALL)
    assert not [each for each in caught if "advantage" in str(each.message)]
    assert logged(trainer, "episodes/mean_turns")[0] > 1 and logged(trainer, "reward")[0] > 0
    assert_matches_divergence_oracle(trainer)


def test_a_step_costs_one_pass_of_each_model_and_no_tensor_holds_tokens_by_vocabulary():
    sizes = {"vocab_size": 30_000, "hidden_size": 16}
    options = {"beta": 0.5, "max_completion_length": 16}
    trainer = make_distillation(tiny_model(**sizes), teacher=tiny_model(seed=1, **sizes), **options)
    with largest_tensor() as largest, forward_sizes(trainer.model) as ours, forward_sizes(trainer.teacher_model) as its:
        trainer.train()
    assert largest.elements <= 2**20 < 30_000 * logged(trainer, "completions/mean_length")[0] * 8 / 3
    assert (trainer.ref_model, ours["no_grad"], its["no_grad"]) == (None, [], ours["training"])


def test_evaluation_gives_the_divergence_as_beta_now_stands():
    trainer = make_distillation()
    trainer.beta = 0.25
    loss = trainer.evaluate(ROWS[:3])["eval_loss"]
    logq, logp = (
        torch.cat(
            [naive_logits(model, each.prompt.ids, each.completion.ids) for each in samples_of(trainer.rollouts[0])]
        ).log_softmax(-1)
        for model in (trainer.model, trainer.teacher_model)
    )
    assert loss == pytest.approx(naive_divergence(logq, logp, 0.25).mean().item(), rel=1e-4)


def test_a_resume_ends_on_the_same_weights(tmp_path):
    options = {"beta": 0.5, "steps_per_generation": 2, "max_steps": 3, "output_dir": tmp_path} | SMALL
    unbroken = train_distillation(teacher=teachers(), save_strategy="steps", save_steps=1, **options)
    for step in (1, 2):
        resumed = make_distillation(teacher=teachers(), **options)
        resumed.train(tmp_path / f"checkpoint-{step}")
        assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters())), step


def test_the_config_may_name_the_teachers(tmp_path):
    def built(teacher=None, **options):
        config = make_config(DistillationConfig, **options)
        return DistillationTrainer(tiny_model(), teacher, config, processing_class=tiny_tokenizer())

    folder = store(tmp_path, tiny_teacher("llama"))
    trainer = built(teacher_model_name_or_path=folder, teacher_model_revision="main")
    assert (trainer.teacher_model.name_or_path, trainer.args.teacher_load_options) == (folder, {"revision": "main"})
    both = built(
        teacher_model_name_or_path=f'{{"a": "{folder}", "b": "{folder}"}}',
        teacher_model_init_kwargs={"b": {"dtype": "bfloat16"}},
    )
    assert {name: each.dtype for name, each in both.teacher_model.items()} == {"a": torch.float32, "b": torch.bfloat16}
    with pytest.raises(ValueError, match="several teachers"):
        both.score([umbel.Sequence([5], [6])], "teacher")
    with pytest.warns(UserWarning, match="no effect, since `teacher_model`"):
        built(tiny_teacher(), teacher_model_name_or_path=folder)
    with pytest.raises(ValueError, match="no teacher to learn from"):
        built()


def test_trls_quick_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, size in enumerate(("0.5B", "1.5B")):
        store(f"Qwen/Qwen2.5-{size}-Instruct", tiny_model(seed=seed, max_position_embeddings=1024))

    trainer = umbel.DistillationTrainer(
        model="Qwen/Qwen2.5-0.5B-Instruct", teacher_model="Qwen/Qwen2.5-1.5B-Instruct", train_dataset=ROWS[:8]
    )
    assert trainer.train().training_loss > 0


def test_trls_names_and_defaults():
    own = {"beta": 1.0} | dict.fromkeys(f"teacher_model_{name}" for name in ("name_or_path", "revision", "init_kwargs"))
    lacking = ("num_generations", "router_aux_loss_coef", "vllm_importance_sampling_correction")
    expected = {name: value for name, value in (TRL_DEFAULTS | own).items() if name not in lacking}
    assert {field.name: field.default for field in dataclasses.fields(DistillationConfig)}.items() >= expected.items()
    assert list(inspect.signature(DistillationTrainer).parameters)[:12] == [
        *("model", "teacher_model", "args", "train_dataset", "eval_dataset", "processing_class", "callbacks"),
        *("optimizers", "quantization_config", "peft_config", "tools", "environment_factory"),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 0.1},
        {"scale_rewards": "none"},
        {"gradient_filtering": True},
        {"sync_ref_model": True},
        {"kd_temperature": 2.0},
        {"rkl_advantage": True},
        {"teacher_mixed_alpha": 0.2},
    ],
    ids=str,
)
def test_inherited_options_that_do_not_suit_it_are_refused(options):
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        DistillationConfig(use_cpu=True, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 1.5}, "between 0 and 1"),
        ({"loss_type": "cispo"}, "Choose from"),
        ({"extra": {"ref_model": "any"}}, "Remove `ref_model`"),
        ({"teacher_model_revision": "a"}, "given by name"),
        ({"teacher_model_revision": "a", "teacher_model_init_kwargs": {"revision": "b"}}, "two revisions"),
        ({"teacher": {}, "rows": None}, "dict of teachers is empty"),
        ({"teacher": {"math": "any"}, "rows": ROWS[:]}, "'teacher_id' is None"),
        ({"teacher": {"math": "any"}, "rows": [{"prompt": "a", "teacher_id": "maths"}] * 8}, "Did you mean 'math'"),
        ({"teacher": {"math": "any"}, "teacher_model_init_kwargs": {"dtype": "bfloat16"}}, "map some of their ids"),
    ],
)
def test_bad_input_names_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        make_distillation(**options)


def test_several_teachers_cannot_be_mixed_into_sampling():
    with pytest.raises(ValueError, match="one teacher for all rows"):
        make_distiller({"a": "any"}, teacher_mixed_alpha=0.2)


def test_model_init_builds_each_run_anew(tmp_path):
    config = make_config(
        DistillationConfig, beta=0.5, teacher_model_name_or_path=store(tmp_path, tiny_teacher("llama"))
    )
    trainer = DistillationTrainer(
        args=config, train_dataset=ROWS, processing_class=tiny_tokenizer(), model_init=lambda: tiny_model()
    )
    assert trainer.train().training_loss == trainer.train().training_loss > 0


def test_a_streams_teachers_are_checked_as_they_arrive():
    rows = IterableDataset.from_generator(lambda: iter([{"prompt": "a", "teacher_id": "b"}] * 8))
    with pytest.raises(ValueError, match="'teacher_id' is 'b'"):
        train_distillation(rows=rows, teacher={"a": tiny_teacher()})


def test_the_language_modelling_loss_adds_to_the_divergence():
    plain, mixed = (train_distillation(extra={"pretrain_dataset": texts}, beta=0.5) for texts in (None, ["the fox"]))
    (added,) = logged(mixed, "minillm/pretrain_loss")
    assert logged(mixed, "loss") == pytest.approx([logged(plain, "loss")[0] + added], abs=1e-3)


def test_the_health_check_does_not_ask_for_rewards_that_differ(caplog):
    trainer = train_distillation(num_generations=2, max_steps=10)
    assert logged(trainer, "frac_reward_zero_std")[-1] == 1 and "zero variance" not in caplog.text
