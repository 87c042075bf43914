"""A resumed run continues the run that was saved. A change takes effect from its first step, or is refused."""

import random
from collections import Counter
from itertools import chain

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.support.dpo import make_dpo, train_dpo
from tests.support.feedback import FEEDBACK, make_kto
from tests.support.models import flat, tiny_model, tiny_tokenizer
from tests.support.sft import PAIRS, make_sft, train_sft
from tests.support.training import ROWS, logged, make_trainer, train
from umbel.data.rows import RowCursor
from umbel.report import read_metrics

pytestmark = pytest.mark.filterwarnings("ignore:In .* was .* The new one applies")


@pytest.fixture
def saving(tmp_path):
    return {"output_dir": tmp_path / "run", "save_strategy": "steps", "save_steps": 2, "max_steps": 4}


@pytest.fixture
def base(tmp_path):
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def weights(trainer):
    return flat(trainer.model.parameters())


class Stream:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@given(st.integers(0, 10**6), st.sampled_from([None, 3]), st.booleans())
def test_each_row_comes_once_in_a_pass_however_the_rows_change(draw_seed, seed, is_stream):
    draw, rows, kind = random.Random(draw_seed), [{"n": n} for n in range(90)], Stream if is_stream else list
    seen, state = [], None
    for new in range(100, 103):
        cursor = RowCursor(kind(rows), seed, state)
        seen += [row["n"] for _, row in cursor.take(25)]
        state, change = cursor.state_dict(), draw.choice(["remove", "add", "replace", "reorder", "nothing"])
        if change == "remove":
            rows = draw.sample(rows, len(rows))[1:] if not is_stream else [*rows[:10], *rows[11:]]
        elif change == "add":
            rows = [*rows[:5], {"n": new}, *rows[5:]]
        elif change == "replace":
            rows = [*rows[:60], *rows[61:], {"n": new}]
        elif change == "reorder":
            rows = draw.sample(rows, len(rows))
    seen += [row["n"] for _, row in RowCursor(kind(rows), seed, state).take_up_to(100)]
    assert max(Counter(seen).values()) == 1 and {row["n"] for row in rows} <= set(seen)


@pytest.mark.parametrize("kind", [list, Stream])
def test_rows_that_were_edited_in_place_keep_their_positions(kind):
    (cursor := RowCursor(kind([{"n": n} for n in range(20)]), 0)).take(8)
    edited = RowCursor(kind([{"n": n, "new": 1} for n in range(20)]), 0, cursor.state_dict())
    assert [index for index, _ in edited.take(12)] == [index for index, _ in cursor.take(12)]


@pytest.mark.parametrize("are_trained", [False, True])
@pytest.mark.parametrize("name", ["SFT", "KTO", "GRPO", "stale GRPO"])
def test_a_resume_without_some_rows_trains_each_other_row_once(saving, name, are_trained):
    make, rows = {"SFT": (make_sft, PAIRS), "KTO": (make_kto, FEEDBACK)}.get(name, (make_trainer, ROWS))
    rows, seen = [row | {"number": number} for number, row in enumerate(rows)], []
    options = saving | {"max_steps": -1, "num_train_epochs": 1, "shuffle_dataset": True, "remove_unused_columns": False}
    options |= {"per_device_train_batch_size": 4 if "GRPO" in name else 2} | (
        {"max_staleness": 1} if "stale" in name else {}
    )

    def run(rows, checkpoint):
        trainer = make(rows=rows, **options)
        trainer.train(checkpoint)
        if "GRPO" in name:
            return [[group.samples[0].prompt.row["number"] for group in step] for step in trainer.rollouts]
        steps = trainer.steps if name == "KTO" else [chain(*step) for step in trainer.steps]
        return [[sample.prompt.row["number"] for sample in step] for step in steps]

    unbroken = run(rows, None)
    removed = [*unbroken[0], unbroken[1][0]] if are_trained else unbroken[3][:1]
    left = [row | {"added": "column"} for row in rows if row["number"] not in removed]
    seen = chain(*unbroken[:2], *run(left, saving["output_dir"] / "checkpoint-2"))
    assert sorted(seen) == [row["number"] for row in rows if are_trained or row["number"] not in removed]


def test_another_metric_chooses_the_best_model_again(saving):
    options = saving | {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    options |= {"extra": {"eval_dataset": PAIRS}}
    assert train_sft(**options, greater_is_better=True).state.best_global_step == 2
    (resumed := make_sft(**options | {"max_steps": 5}, greater_is_better=False)).train(True)
    assert resumed.state.best_metric == min(logged(resumed, "eval_loss"))


def test_packing_refuses_other_rows(saving):
    options = saving | {"packing": True, "max_length": 24, "per_device_train_batch_size": 1}
    train_sft(**options)
    with pytest.raises(ValueError, match=r"packed 11 rows.*`ignore_data_skip=True`"):
        make_sft(rows=PAIRS[1:], **options).train(saving["output_dir"] / "checkpoint-2")


def test_new_intervals_apply(saving):
    options = saving | {"extra": {"eval_dataset": PAIRS[:2]}}
    train_sft(**options)
    trainer = make_sft(**options | {"save_steps": 1, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3})
    trainer.train(saving["output_dir"] / "checkpoint-2")
    steps = {
        name: [each["step"] for each in trainer.state.log_history if name in each] for name in ("loss", "eval_loss")
    }
    assert (
        steps["loss"] == [1, 2, 4] and steps["eval_loss"][0] == 3 and (saving["output_dir"] / "checkpoint-3").is_dir()
    )


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.004},
        {"weight_decay": 0.5},
        {"adam_beta2": 0.5},
        {"max_steps": 6},
        {"lr_scheduler_type": "cosine"},
    ],
)
def test_a_changed_option_of_the_optimizer_applies_from_the_first_resumed_step(saving, change):
    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            group = optimizer.param_groups[0]
            used.append((group["lr"], group["weight_decay"], tuple(group["betas"])))

    used, options = [], saving | {"optim": "adamw_torch", "lr_scheduler_type": "linear", "learning_rate": 0.001}
    train_sft(**options)
    make_sft(extra={"callbacks": [Watch]}, **options | change).train(saving["output_dir"] / "checkpoint-2")
    resumed, used = used, []
    train_sft(
        extra={"callbacks": [Watch]},
        **options | change | {"save_strategy": "no", "output_dir": saving["output_dir"] / "b"},
    )
    assert resumed == used[2:]


def test_so_does_the_rate_of_an_optimizer_that_is_passed_in(saving):
    def make(rate):
        model = tiny_model()
        return make_sft(model, extra={"optimizers": (torch.optim.SGD(model.parameters(), rate), None)}, **saving)

    make(0.01).train()
    (resumed := make(0.02)).train(saving["output_dir"] / "checkpoint-2")
    assert logged(resumed, "learning_rate") == [0.01, 0.01, 0.02, 0.02]


@pytest.mark.parametrize("given", ["checkpoint", "final model", "trained object", "adapter"])
def test_a_resume_finds_the_original_reference(saving, base, tmp_path, given):
    adapter = {"peft_config": LoraConfig(r=2)} if given == "adapter" else {}
    (unbroken := train_dpo(base, extra=adapter, **saving)).save_model()
    checkpoint, expected = saving["output_dir"] / "checkpoint-2", weights(unbroken)
    model = {"final model": str(saving["output_dir"]), "trained object": unbroken.model}.get(given, str(checkpoint))
    (resumed := make_dpo(model, **saving | {"output_dir": tmp_path / "second", "save_steps": 3})).train(checkpoint)
    assert torch.equal(weights(resumed), expected)

    checkpoint = tmp_path / "second" / "checkpoint-3"  # whose record names the same reference
    (again := make_dpo(str(checkpoint), **saving | {"output_dir": tmp_path / "third"})).train(checkpoint)
    assert torch.equal(weights(again), expected)


@pytest.mark.parametrize("options", [{}, {"precompute_ref_log_probs": True}])
def test_a_reference_that_cannot_be_restored_is_refused(saving, base, options):
    train_dpo(base if options else None, **saving | options)
    checkpoint = saving["output_dir"] / "checkpoint-2"
    with pytest.raises(ValueError, match="Build the trainer from the run's original model"):
        make_dpo(str(checkpoint), **saving | options).train(checkpoint)


def test_the_reference_stays_when_layers_are_thawed(base):
    model = tiny_model()
    model.model.layers.requires_grad_(False)
    trainer = make_dpo(model, max_steps=3)
    model.requires_grad_(True)
    trainer.train()
    assert torch.equal(weights(trainer), weights(train_dpo(max_steps=3)))

    trainer = make_dpo(AutoModelForCausalLM.from_pretrained(base), extra={"peft_config": LoraConfig(r=2)})
    trainer.model.get_input_embeddings().requires_grad_(True)
    with pytest.raises(ValueError, match="the reference shares it"):
        trainer.train()


def test_a_false_start_does_not_erase_the_history(saving):
    train(**saving | {"max_steps": 3})
    with pytest.warns(UserWarning, match="earlier run"):
        train(**saving | {"max_steps": 1, "seed": 1})
    make_trainer(**saving).train(saving["output_dir"] / "checkpoint-2")
    assert [line["step"] for line in read_metrics(saving["output_dir"]) if "loss" in line["metrics"]] == [1, 2, 3, 4]


def test_a_run_that_saved_nothing_resumes_from_its_first_step_and_a_wrong_folder_is_an_error(saving, tmp_path):
    with pytest.raises(ValueError, match="holds no checkpoint"):
        make_trainer(**saving).train(True)
    train(**saving | {"max_steps": 1, "save_strategy": "no"})
    (resumed := make_trainer(**saving)).train(True)
    assert len(resumed.rollouts) == 4


def test_a_data_set_with_a_random_transform_resumes_exactly(saving):
    def noisy(batch):
        return batch | {
            "completion": [text + random.choice("abcdefgh") * random.randint(1, 9) for text in batch["completion"]]
        }

    rows = datasets.Dataset.from_list(PAIRS).with_transform(noisy)
    unbroken = train_sft(rows=rows, **saving)
    (resumed := make_sft(rows=rows, **saving)).train(saving["output_dir"] / "checkpoint-2")
    assert torch.equal(weights(resumed), weights(unbroken))
