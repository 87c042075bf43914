import gc
import json
import weakref

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from tests.support.feedback import FEEDBACK, assert_matches_kto_oracle, make_kto, naive_rows, naive_step, train_kto
from tests.support.models import flat, relative_error, tiny_model
from tests.support.training import ROWS, STOP_IDS, forward_sizes, logged, spread_reward, update

NAIVE = naive_rows(FEEDBACK)
EPOCH = [NAIVE[:4], NAIVE[4:8], NAIVE[8:]]
SAMPLING = {"max_completion_length": 8, "generation_kwargs": {"eos_token_id": STOP_IDS}}
ONLINE = SAMPLING | {
    "rows": ROWS,
    "extra": {"reward_funcs": spread_reward},
    "num_generations": 2,
    "reward_threshold": 1.0,
}
PRECOMPUTED = {"precompute_ref_log_probs": True, "shuffle_dataset": True, "max_steps": 7}
CASES = {
    "plain": {},
    "apo": {"loss_type": "apo_zero_unpaired"},
    "weights": {"desirable_weight": 0.5, "undesirable_weight": 1.0},
    "batch-of-one": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
    "cut-small": {"max_tokens_per_microbatch": 5, "gradient_checkpointing": True},
    "moving-reference": {"sync_ref_model": True, "ref_model_sync_steps": 2},
    "stream": {"rows": Dataset.from_list(FEEDBACK).to_iterable_dataset()},
    "lora-on-the-head": {
        "extra": {"peft_config": LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False)}
    },
    **{
        name: {"model": name} for name in ("phi-head-bias", "gemma2-soft-caps", "gpt2-learned-positions", "bloom-alibi")
    },
}


def indices(trainer):
    return [row.prompt.index for step in trainer.steps for row in step]


@pytest.mark.parametrize("name", CASES)
def test_the_update_and_the_metrics_are_the_oracles(name):
    options = CASES[name] | {"model": tiny_model(CASES[name].get("model", "llama"))}
    assert_matches_kto_oracle(train_kto(max_steps=5, **options), EPOCH + EPOCH[:2])


def test_a_baseline_above_0_from_a_reference_of_another_architecture():
    reference = tiny_model("gpt-neox", initializer_range=1.0)
    trainer = train_kto(extra={"ref_model": reference}, max_steps=3, beta=0.05)
    assert min(assert_matches_kto_oracle(trainer, EPOCH, reference)) > 1


def test_a_step_of_one_row_takes_its_partner_from_the_step_before():
    reference = tiny_model(seed=3, initializer_range=1.0)
    trainer = train_kto(extra={"ref_model": reference}, per_device_train_batch_size=1, max_steps=3, beta=0.05)
    first, *later = assert_matches_kto_oracle(trainer, [[row] for row in NAIVE[:3]], reference)
    assert first == 0 < min(later)


def test_fresh_lora_by_hand():
    options = {"desirable_weight": 2.0, "undesirable_weight": 1.0, "per_device_train_batch_size": 2}
    with pytest.warns(UserWarning, match="`desirable_weight` between 1 and 1.33"):
        trainer = train_kto(rows=FEEDBACK[:2], extra={"peft_config": LoraConfig(target_modules=["v_proj"])}, **options)
    assert logged(trainer, "loss") == pytest.approx([0.75])


def test_each_epoch_has_every_row_once_in_a_new_order():
    order = indices(train_kto(shuffle_dataset=True, max_steps=-1, num_train_epochs=2))
    assert sorted(order[:11]) == sorted(order[11:]) == list(range(11)) != order[:11] != order[11:]
    order = indices(train_kto(shuffle_dataset=True, max_steps=6, train_sampling_strategy="sequential"))
    assert order[:11] == order[11:] != list(range(11))


def test_max_length_counts_what_it_cuts_and_reports_an_empty_completion():
    trainer = train_kto(max_length=13, per_device_train_batch_size=11, max_steps=2)
    assert_matches_kto_oracle(trainer, [NAIVE] * 2)
    assert logged(trainer, "rows/empty_ratio")[0] == pytest.approx(2 / 11)
    assert logged(trainer, "rows/cut_ratio")[0] == pytest.approx(sum(len(p + c) > 13 for p, c, _ in NAIVE) / 11)


def test_a_prompt_is_computed_once_for_both_sides_of_a_pair_and_their_mismatches():
    rows = [{"prompt": letter * 50, "chosen": " good", "rejected": " grim"} for letter in "xy"]
    trainer = make_kto(rows=rows, shuffle_dataset=True, undesirable_weight=1.0)
    with forward_sizes(trainer.model) as policy, forward_sizes(trainer.ref_model) as reference:
        trainer.train()
    assert policy["training"] == policy["no_grad"] == reference["no_grad"] == [2 * (50 + len(" goodrim"))]
    assert_matches_kto_oracle(trainer)


@pytest.mark.parametrize(
    "options", [{}, {"per_device_train_batch_size": 1, "max_steps": 13}, {"loss_type": "apo_zero_unpaired"}], ids=str
)
def test_a_precomputed_reference_is_right_under_shuffling_and_frees_its_model(tmp_path, options):
    held = weakref.ref(reference := tiny_model(seed=3))
    trainer = train_kto(extra={"ref_model": reference}, output_dir=tmp_path, **PRECOMPUTED | options)
    del reference
    gc.collect()
    assert (held(), trainer.ref_model) == (None, None)
    assert indices(trainer)[:11] != list(range(11))
    assert_matches_kto_oracle(trainer, reference=tiny_model(seed=3))


def test_the_cache_is_used_only_for_the_same_model_and_tokens(tmp_path):
    def passes(seed=3, epsilon=1e-6, **options):
        reference, calls = tiny_model(seed=seed, rms_norm_eps=epsilon), []
        reference.register_forward_pre_hook(
            lambda _, __, inputs: calls.append(inputs["input_ids"].numel()), with_kwargs=True
        )
        make_kto(extra={"ref_model": reference}, output_dir=tmp_path, **PRECOMPUTED | options)
        return len(calls)

    computing, probing = passes(), passes()
    assert computing > probing
    assert min(passes(seed=4), passes(epsilon=0.1), passes(rows=FEEDBACK[1:]), passes(max_length=12)) > probing
    for path in (tmp_path / "_reference_cache").iterdir():
        path.write_bytes(path.read_bytes()[:40])
    assert (passes(), passes()) == (computing, probing)


@pytest.mark.parametrize("batch", [1, 3, 50])
@pytest.mark.parametrize("precomputes", [False, True])
def test_evaluation_is_one_step_over_every_row(tmp_path, batch, precomputes):
    extra = {"eval_dataset": FEEDBACK[4:], "ref_model": tiny_model(seed=3, initializer_range=0.5)}
    trainer = train_kto(
        extra=extra, per_device_eval_batch_size=batch, precompute_ref_log_probs=precomputes, output_dir=tmp_path
    )
    metrics, prediction = trainer.evaluate(), trainer.predict(FEEDBACK[4:])
    _, expected = naive_step(trainer.model, extra["ref_model"], trainer.args, NAIVE[4:])
    assert {name: metrics[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert prediction.predictions[prediction.label_ids].mean() == pytest.approx(expected["rewards/chosen"], rel=1e-3)
    if precomputes:
        with pytest.raises(ValueError, match="no precomputed score for row 0"):
            trainer.evaluate([{"prompt": "new", "completion": " row", "label": True}])


@pytest.mark.parametrize(
    "backend", [{}, {"generation_backend": "generate"}, {"use_transformers_continuous_batching": True}], ids=str
)
def test_online_kto_labels_its_own_completions_by_the_threshold(backend):
    trainer = train_kto(max_steps=3, temperature=0.8, **ONLINE | backend)
    rows = [row for step in trainer.steps for row in step]
    assert [row.extras["label"] for row in rows] == [spread_reward([row.completion.ids])[0] >= 1 for row in rows]
    assert ({row.extras["label"] for row in rows}, indices(trainer)[:4]) == ({False, True}, [0, 1, 0, 1])
    assert_matches_kto_oracle(trainer)
    assert {"eval_reward", "eval_loss"} <= trainer.evaluate(ROWS[:3]).keys()


def test_generate_during_eval_logs_completions_of_distinct_held_out_prompts(tmp_path):
    make_kto(generate_during_eval=True, per_device_eval_batch_size=3, output_dir=tmp_path, **SAMPLING).evaluate(
        FEEDBACK
    )
    text = "".join(path.read_text() for path in tmp_path.rglob("*eval*.jsonl"))
    prompts = [record["prompt"] for record in map(json.loads, text.splitlines()) if "prompt" in record]
    assert prompts == ["say ox:", "say yak:", "say heron:"]


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 1, "extra": {"ref_model": tiny_model(seed=3, initializer_range=1.0)}},
        CASES["stream"] | CASES["moving-reference"],
        PRECOMPUTED,
        ONLINE,
    ],
    ids=["single-rows", "stream", "precomputed", "online"],
)
def test_a_resume_from_any_step_ends_on_the_same_weights(tmp_path, options):
    options = options | {
        "max_steps": 7,
        "shuffle_dataset": True,
        "output_dir": tmp_path,
        "optim": "adamw_torch",
        "learning_rate": 1e-3,
    }
    unbroken = train_kto(save_strategy="steps", save_steps=1, **options)
    for step in range(1, 7):
        resumed = make_kto(**options)
        resumed.train(tmp_path / f"checkpoint-{step}")
        assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters())), step


def test_labels_as_text_train_alike():
    spelt = [row | {"label": "TRUE" if row["label"] else "false"} for row in FEEDBACK]
    ours, theirs = (update(each.model, each.start) for each in (train_kto(), train_kto(rows=spelt)))
    assert relative_error(ours, theirs) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"undesirable_weight": 1.0}, "7 desirable and 4 undesirable.*`undesirable_weight` between 1.75 and 2.33"),
        ({"rows": [row | {"label": 1} for row in FEEDBACK]}, "All 11 training rows seen are desirable"),
        (ONLINE | {"reward_threshold": 9.0, "per_device_train_batch_size": 24, "max_steps": 6}, "seen are undesirable"),
        ({"use_vllm": True}, "`use_vllm=True` has no effect without `reward_funcs`"),
    ],
)
def test_advice(options, message):
    with pytest.warns(UserWarning, match=message):
        train_kto(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": [*FEEDBACK, FEEDBACK[0] | {"label": -1}]}, "label of row 11 is -1"),
        ({"rows": [*FEEDBACK, FEEDBACK[0] | {"completion": None}]}, "completion of row 11"),
        ({"rows": ROWS}, "no 'completion' column"),
        ({"rows": []}, "is empty"),
        ({"extra": {"eval_dataset": [FEEDBACK[0] | {"label": None}]}}, "The row is in 'eval_dataset'"),
        ({"extra": {"data_collator": list}}, "Remove it"),
        (ONLINE | {"rows": FEEDBACK}, "these rows have their own"),
        (ONLINE | {"num_generations": 3}, "must divide"),
        (ONLINE | PRECOMPUTED, "not known ahead"),
        (CASES["stream"] | PRECOMPUTED, "not known ahead"),
        (PRECOMPUTED | {"sync_ref_model": True}, "cannot be updated"),
    ],
)
def test_bad_input_names_the_remedy(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        make_kto(**options)
