import dataclasses
import inspect

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from tests.support.dpo import PAIRS, assert_matches_dpo_oracle, make_dpo, naive_pairs, naive_step, train_dpo
from tests.support.models import flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import forward_sizes, logged, make_config, update
from tests.support.vision import OraclePrompt, image_rows, on_images, vision_processor
from umbel import BaseConfig, DPOConfig, DPOTrainer

NAIVE = naive_pairs(PAIRS)
EPOCH = [NAIVE[:4], NAIVE[4:8], NAIVE[8:]]
SORTED = {"loss_type": ["aot", "aot_unpaired", "ipo"], "loss_weights": [1, 2, 0.01], "label_smoothing": 0.1}
WEIGHTED = {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0], "use_weighting": True}
CUTS = {
    "whole": {},
    "batch-of-one": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
    "cut-small": {"max_tokens_per_microbatch": 5, "gradient_checkpointing": True},
}
CASES = {
    "alpha": {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.8, "beta": 0.3},
    "discopop": {"loss_type": "discopop", "discopop_tau": 0.5, "ld_alpha": 0.0},
    "keep-end": {"max_length": 9, "truncation_mode": "keep_end", "loss_type": ["sigmoid_norm", "sft"]},
    "moving-reference": {"sync_ref_model": True, "ref_model_sync_steps": 2},
    "stream": {"rows": Dataset.from_list(PAIRS).to_iterable_dataset()},
    "lora": {"extra": {"peft_config": LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False)}},
    "padded-rows": {"model": "bloom-alibi", "ld_alpha": 0.5},
}
TRL_DEFAULTS = {
    "learning_rate": 1e-6, "logging_steps": 10, "gradient_checkpointing": True, "model_init_kwargs": None,
    "trust_remote_code": False, "router_aux_loss_coef": None, "disable_dropout": True, "dataset_num_proc": None,
    "max_length": 1024, "truncation_mode": "keep_start", "padding_free": False, "pad_to_multiple_of": "auto",
    "precompute_ref_log_probs": False, "precompute_ref_batch_size": None, "loss_type": ["sigmoid"],
    "loss_weights": None, "ld_alpha": None, "f_divergence_type": "reverse_kl", "f_alpha_divergence_coef": 0.5,
    "label_smoothing": 0.0, "beta": 0.1, "use_weighting": False, "discopop_tau": 0.05, "activation_offloading": None,
    "sync_ref_model": False, "ref_model_mixup_alpha": 0.6, "ref_model_sync_steps": 512, "pad_token": None,
}  # fmt: skip


def turn(role, content):
    return [{"role": role, "content": content}]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("losses", [SORTED | {"ld_alpha": 0.4}, WEIGHTED], ids=["sorted", "weighted"])
def test_losses_that_couple_pairs_are_the_oracles_at_any_cut(losses, cut):
    trainer = train_dpo(extra={"ref_model": tiny_model(seed=3)}, max_steps=3, **losses | CUTS[cut])
    assert_matches_dpo_oracle(trainer, EPOCH, tiny_model(seed=3))


@pytest.mark.parametrize("name", CASES)
def test_the_update_and_the_metrics_are_the_oracles(name):
    options = CASES[name] | {"model": tiny_model(CASES[name].get("model", "llama"))}
    assert_matches_dpo_oracle(train_dpo(max_steps=3, **options), EPOCH)


@pytest.mark.parametrize("options", [{}, {"per_device_train_batch_size": 1, "ld_alpha": 0.5}], ids=str)
def test_a_pairs_prompt_is_computed_once_in_each_model(options):
    trainer = make_dpo(rows=[{"prompt": "x" * 50, "chosen": "good", "rejected": "worse"}], **options)
    with forward_sizes(trainer.model) as policy, forward_sizes(trainer.ref_model) as reference:
        trainer.train()
    assert (policy["training"], policy["no_grad"], reference["no_grad"]) == ([59], [], [59])
    assert logged(trainer, "num_tokens")[0] == 2 * 50 + 11


def test_a_pair_whose_prompt_fills_max_length_is_left_out_and_counted():
    trainer = train_dpo(max_length=13, per_device_train_batch_size=11, loss_type=["sigmoid", "sft"])
    assert_matches_dpo_oracle(trainer, [NAIVE])
    assert logged(trainer, "rows/empty_ratio") == pytest.approx([2 / 11])
    assert logged(trainer, "rows/cut_ratio") == pytest.approx(
        [sum(len(p) + max(len(c), len(r)) > 13 for p, c, r in NAIVE) / 11]
    )


@pytest.mark.parametrize("losses", [SORTED | {"ld_alpha": 0.5}, WEIGHTED], ids=["sorted", "weighted"])
def test_a_step_without_a_pair_to_learn_from_changes_nothing(losses):
    trainer = train_dpo(rows=iter(PAIRS), max_length=3, **losses)
    assert logged(trainer, "loss") == [] and not update(trainer.model, trainer.start).any()


def test_a_precomputed_reference_serves_every_epoch_and_later_runs(tmp_path):
    def run(**options):
        options |= {"precompute_ref_log_probs": True, "ld_alpha": 0.5, "output_dir": tmp_path, "max_steps": 4}
        with forward_sizes(reference := tiny_model(seed=3)) as sizes:
            trainer = make_dpo(extra={"ref_model": reference}, shuffle_dataset=True, **options)
        return trainer, len(sizes["no_grad"])

    (_, computing), (trainer, probing) = run(precompute_ref_batch_size=1), run(dataloader_drop_last=True, seed=1)
    trainer.train()
    assert (computing - probing, trainer.ref_model) == (len(PAIRS), None)
    assert_matches_dpo_oracle(trainer, reference=tiny_model(seed=3))


@pytest.mark.parametrize("options", [{"per_device_eval_batch_size": 1}, {"precompute_ref_log_probs": True}], ids=str)
def test_evaluation_is_one_step_over_every_pair(tmp_path, options):
    def margin(prediction):
        assert prediction.label_ids.tolist() == [True, False] * 7
        return {"margin": (prediction.predictions[::2] - prediction.predictions[1::2]).mean()}

    extra = {"eval_dataset": PAIRS[4:], "ref_model": tiny_model(seed=3), "compute_metrics": margin}
    trainer = train_dpo(extra=extra, output_dir=tmp_path, **SORTED | options)
    metrics, (_, expected) = trainer.evaluate(), naive_step(trainer.model, tiny_model(seed=3), trainer.args, NAIVE[4:])
    expected["margin"] = expected["rewards/margins"]
    assert {name: metrics[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [CASES["stream"] | CASES["moving-reference"], {"precompute_ref_log_probs": True}],
    ids=["stream", "cache"],
)
def test_a_resume_ends_on_the_same_weights(tmp_path, options):
    options = options | {"max_steps": 5, "shuffle_dataset": True, "output_dir": tmp_path, "optim": "adamw_torch"}
    unbroken, resumed = train_dpo(save_strategy="steps", save_steps=2, **options), make_dpo(**options)
    resumed.train(tmp_path / "checkpoint-2")
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))
    assert logged(resumed, "num_tokens") == logged(unbroken, "num_tokens")


@pytest.mark.parametrize("options", [{}, {"precompute_ref_log_probs": True, "use_weighting": True}], ids=str)
def test_images(tmp_path, options):
    rows = [row | {"chosen": turn("assistant", "yes"), "rejected": turn("assistant", "never")} for row in image_rows()]
    trainer, processor = (
        train_dpo(**on_images(rows=rows, max_steps=2, output_dir=tmp_path, **options)),
        vision_processor(),
    )
    encode = processor.tokenizer.encode
    step = [(OraclePrompt(processor, row, None), encode("yes </s>"), encode("never </s>")) for row in rows]
    assert_matches_dpo_oracle(trainer, [step, step])


def test_keep_end_moves_an_image_but_never_cuts_it():
    blocks = [{"type": "text", "text": "w" * 30}, {"type": "image"}]
    row = {"image": image_rows()[0]["image"], "chosen": "yes", "rejected": "not"}
    whole = train_dpo(**on_images(rows=[row | {"prompt": turn("user", blocks)}]))
    length = whole.steps[0][0][0].sequences[0].length
    options = on_images(rows=whole.train_dataset, truncation_mode="keep_end")
    assert logged(train_dpo(**options, max_length=length - 20), "num_tokens")[0] == 2 * (length - 20)
    with pytest.raises(ValueError, match="would truncate its images"):
        train_dpo(**options, max_length=length - 40)


def test_tools_and_the_templates_options_reach_the_prompt():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ first }}{{ tools[0].name }} " + tokenizer.chat_template
    row = {side: turn("user", "hi") + turn("assistant", side) for side in ("chosen", "rejected")}
    trainer = train_dpo(
        rows=[row | {"tools": '[{"name": "saw"}]'}],
        extra={"processing_class": tokenizer},
        chat_template_kwargs={"first": "use "},
    )
    texts = [
        tokenizer.decode(list(ids))
        for sample in trainer.steps[0][0]
        for ids in (sample.prompt.ids, sample.completion.ids)
    ]
    assert texts == ["use saw <s>u:hi a:", "chosen </s>", "use saw <s>u:hi a:", "rejected </s>"]


def test_a_mixture_of_experts_adds_its_routers_loss():
    plain, balanced = (train_dpo(tiny_model("mixtral"), router_aux_loss_coef=coef) for coef in (0.0, 0.5))
    assert logged(balanced, "loss")[0] == pytest.approx(logged(plain, "loss")[0] + logged(balanced, "aux_loss")[0] / 2)
    assert relative_error(*(update(each.model, each.start) for each in (plain, balanced))) > 0.01


def test_model_init_starts_each_run_afresh():
    config = make_config(DPOConfig)
    trainer = DPOTrainer(
        args=config, train_dataset=PAIRS, processing_class=tiny_tokenizer(), model_init=lambda: tiny_model()
    )
    first, second = (trainer.train() and flat(trainer.model.parameters()) for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first, flat(tiny_model().parameters()))


def test_trls_quick_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("Qwen/Qwen2.5-0.5B-Instruct")
    chats = [
        {side: turn("user", row["prompt"]) + turn("assistant", row[side]) for side in ("chosen", "rejected")}
        for row in PAIRS[:3]
    ]
    trainer = DPOTrainer(model="Qwen/Qwen2.5-0.5B-Instruct", train_dataset=Dataset.from_list(chats))
    assert trainer.train().training_loss == pytest.approx(0.693, abs=0.01)


def test_trls_defaults_and_order_of_arguments():
    config = DPOConfig(use_cpu=True)
    assert {name: getattr(config, name) for name in TRL_DEFAULTS} == TRL_DEFAULTS
    own = {field.name for field in dataclasses.fields(config)} - {
        field.name for field in dataclasses.fields(BaseConfig)
    }
    assert own - TRL_DEFAULTS.keys() == {"precompute_ref_cache_dir", "chat_template_kwargs", "max_image_pixels"}
    assert " ".join(inspect.signature(DPOTrainer).parameters) == (
        "model ref_model args data_collator train_dataset eval_dataset processing_class compute_metrics callbacks "
        "optimizers quantization_config peft_config model_init"
    )


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 0.1}, {"discopop_tau": 1.0}, {"f_alpha_divergence_coef": 2.0}], ids=str
)
def test_an_option_that_the_loss_does_not_read_draws_a_warning(options):
    with pytest.warns(UserWarning, match="has no effect without"):
        make_config(DPOConfig, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": ["sigmoid", "kto_pair"]}, "'kto_pair'. Choose from"),
        ({"loss_type": []}, "at least one loss"),
        ({"loss_weights": [1.0, 2.0]}, "one weight for each"),
        ({"loss_weights": [float("nan")]}, "finite numbers"),
        ({"loss_type": "exo_pair"}, "Try 1e-3"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "below 0.5"),
        ({"loss_type": "aot", "use_weighting": True}, "Turn `use_weighting` off"),
        ({"loss_type": "apo_zero", "f_divergence_type": "forward_kl"}, "reverse KL only"),
        ({"ld_alpha": 1.5}, "between 0 and 1"),
        ({"precompute_ref_log_probs": True, "sync_ref_model": True}, "cannot be updated"),
        (CASES["stream"] | {"precompute_ref_log_probs": True}, "not known ahead"),
        ({"rows": [{"prompt": "x", "completion": "y", "label": True}]}, "no 'chosen' column.*KTOTrainer"),
        ({"rows": [*PAIRS, PAIRS[0] | {"rejected": None}]}, "The rejected of row 11 is missing"),
        ({"rows": ["text"]}, "Row 0 is a str"),
        ({"rows": []}, "is empty"),
        ({"extra": {"eval_dataset": [{"chosen": "x", "rejected": "y"}]}}, "The row is in 'eval_dataset'"),
        ({"extra": {"data_collator": list}}, "Remove it"),
        ({"router_aux_loss_coef": 0.1}, "no router logits"),
    ],
)
def test_bad_input_names_the_remedy(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        make_dpo(**options)
