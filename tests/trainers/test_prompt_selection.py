"""`adaptive_prompts` and weighted mixtures."""

from collections import Counter

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import EOS, flat, tiny_model, tiny_tokenizer
from tests.support.training import WORDS, logged, make_config, make_trainer, scripted, train
from umbel import Learner, Prompts, Rollouts
from umbel.data.row_mixture import MixtureOrder

ROWS = [
    {
        "prompt": f"say {WORDS[n % 12]} {WORDS[n // 12]}",
        "number": n,
        "level": n % 3,
        "source": "small" if n < 6 else "large",
    }
    for n in range(36)
]
SCRIPTED = scripted([5, EOS], [6, 7, EOS])


def teaches_level_0(completion_ids, level, **_):
    return [len(ids) if bucket == 0 else bucket for ids, bucket in zip(completion_ids, level, strict=True)]


def supply(rows=ROWS, **options):
    learner = Learner(tiny_model(), make_config(shuffle_dataset=True, **options), processing_class=tiny_tokenizer())
    return Prompts(rows, Rollouts(learner, teaches_level_0))


def drawn(prompts, count, teaches=lambda number: number % 3 == 0):
    numbers = []
    for _ in range(count // 4):
        batch = prompts.take(4)
        numbers += (more := [prompt.row["number"] for prompt in batch])
        prompts.observe(batch, [[0.0, float(teaches(number))] for number in more])
    return numbers


@pytest.mark.parametrize("stream", [False, True])
def test_rows_that_teach_are_preferred_and_the_others_are_revisited(stream):
    prompts = supply(Dataset.from_list(ROWS).to_iterable_dataset() if stream else ROWS, adaptive_prompts=True)
    assert sorted(drawn(prompts, 36)) == list(range(36))  # Every row is tried once.
    counts = Counter(drawn(prompts, 1600))
    assert sum(counts[number] for number in range(0, 36, 3)) > 0.8 * 1600 and len(counts) == 36

    drawn(prompts, 600, teaches=lambda number: number % 3 == 1)  # The policy has moved on.
    assert sum(number % 3 == 1 for number in drawn(prompts, 200, lambda number: number % 3 == 1)) > 0.7 * 200


def test_buckets_skip_rows_that_were_never_seen():
    rows = ({"prompt": "say ox", "number": n, "level": n % 3} for n in range(10**6))
    numbers = drawn(supply(rows, adaptive_prompts=True, difficulty_column="level"), 200)
    assert len(set(numbers)) == 200 and sum(number % 3 == 0 for number in numbers) > 0.75 * 200


def test_equally_good_rows_keep_their_usual_order():
    plain, adaptive = (drawn(supply(adaptive_prompts=is_on), 36, lambda _: True) for is_on in (False, True))
    assert adaptive == plain


def test_a_loop_that_never_reports_rewards_is_told():
    prompts = supply(adaptive_prompts=True)
    with pytest.warns(UserWarning, match="no effect unless `Prompts.observe`"):
        for _ in range(4):
            prompts.take(4)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 30), st.sampled_from([0, 0.01, 1, 2.5, 40])), min_size=1, max_size=5),
    st.sampled_from([None, 3]),
)
def test_a_mixture_keeps_its_proportions_and_repeats_no_row_early(parts, seed):
    parts = [(parts[0][0], 1), *parts[1:]]
    indices = {str(name): [100 * name + row for row in range(size)] for name, (size, _) in enumerate(parts)}
    order = MixtureOrder(indices, {name: weight for name, (_, weight) in enumerate(parts)}, seed)
    rows = [row for epoch in range(6) for row in order(epoch)]
    assert len(rows) == 6 * sum(size for size, _ in parts)
    for name, (size, weight) in enumerate(parts):
        share, own = weight / sum(weight for _, weight in parts), [row for row in rows if row // 100 == name]
        for stop in (len(rows) // 7, len(rows)):
            assert abs(sum(row // 100 == name for row in rows[:stop]) - share * stop) <= 2 * bool(weight)
        assert all(len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size))


def test_new_weights_apply_at_once_on_a_resume():
    earlier, later = (
        supply(mixture_column="source", mixture_weights={"small": weight, "large": 1}) for weight in (1, 3)
    )
    earlier.take(20)
    later.load_state_dict(earlier.state_dict())
    assert sum(prompt.index < 6 for prompt in later.take(12)) == 9 and later.extra_takes(4) == 0


def test_skipped_rows_do_not_shorten_a_run_that_resumes_with_more_rows():
    drawn(earlier := supply(ROWS[:6], adaptive_prompts=True), 40)
    (later := supply(ROWS[:12], adaptive_prompts=True)).load_state_dict(earlier.state_dict())
    assert later.extra_takes(2) == 0


def test_the_shares_of_a_stream_add_up():
    trainer = train(
        SCRIPTED,
        rows=Dataset.from_list(ROWS[3:]).to_iterable_dataset(),
        mixture_column="source",
        per_device_train_batch_size=16,
    )
    assert logged(trainer, "mixture/small/share") + logged(trainer, "mixture/large/share") == [0.75, 0.25]


def test_a_mixture_has_metrics_for_each_dataset():
    mixture = {"mixture_column": "source", "mixture_weights": '{"small": 3, "large": 1}'}
    trainer = train(
        SCRIPTED,
        rewards=teaches_level_0,
        rows=Dataset.from_list(ROWS),
        max_steps=2,
        per_device_train_batch_size=16,
        **mixture,
    )
    assert logged(trainer, "mixture/small/share") == [0.75, 0.75] and logged(trainer, "mixture/large/share") == [
        0.25,
        0.25,
    ]
    assert logged(trainer, "mixture/large/reward") == [2.5, 1]  # rows 6 and 7
    assert logged(trainer, "mixture/small/frac_reward_zero_std") == [pytest.approx(2 / 3, abs=1e-3)] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "max_staleness": 2,
            "difficulty_column": "level",
            "mixture_column": "source",
            "mixture_weights": {"small": 1, "large": 2},
        },
        {"dynamic_sampling": True, "rows": Dataset.from_list(ROWS[:9]).to_iterable_dataset()},
    ],
    ids=["rows", "stale buckets in a mixture", "a stream"],
)
def test_a_resumed_run_chooses_the_same_prompts(tmp_path, options):
    def run(**saving):
        shared = {"rewards": teaches_level_0, "rows": ROWS[:9], "shuffle_dataset": True, "adaptive_prompts": True}
        return make_trainer(SCRIPTED, max_steps=12, output_dir=tmp_path, **shared | options | saving)

    def chosen(trainer):
        return [group.samples[0].prompt.index for rollout in trainer.rollouts for group in rollout]

    whole, resumed = run(save_strategy="steps", save_steps=7), run()
    whole.train()
    resumed.train(tmp_path / "checkpoint-7")
    assert chosen(resumed) == chosen(whole)[14:] and max(logged(whole, "prompts/skipped_ratio")[7:]) > 0
    assert torch.equal(flat(resumed.model.parameters()), flat(whole.model.parameters()))


@pytest.mark.parametrize("is_on", [False, True])
def test_the_health_check_suggests_it(caplog, is_on):
    train(SCRIPTED, rewards=teaches_level_0, rows=ROWS, max_steps=10, adaptive_prompts=is_on)
    assert ("set `adaptive_prompts=True`" in caplog.text) == (not is_on)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adaptive_prompts": True, "difficulty_column": "levl"}, "row 0 has no text or number.*'level'"),
        ({"adaptive_prompts": True, "num_generations": 1}, "at least 2"),
        ({"mixture_weights": {"small": 1}}, "needs `mixture_column`"),
        ({"mixture_column": "source", "mixture_weights": {"small": 1}}, r"no weight for \['large'\]"),
        ({"mixture_column": "source", "mixture_weights": {"small": 1, "lage": 1}}, "names 'lage'"),
        ({"mixture_column": "source", "mixture_weights": {"small": -1, "large": 1}}, "0 or more"),
        ({"mixture_column": "source", "mixture_weights": {"small": 1}, "rows": iter(ROWS)}, "with a length"),
        ({"mixture_column": "number", "rows": [{"prompt": "ox", "number": n} for n in range(101)]}, "more than 100"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        supply(**options)
