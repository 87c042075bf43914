"""From rows to rewarded groups."""

import statistics
import warnings

import pytest
import torch
from datasets import Dataset

from tests.support.models import BOS, EOS, naive_scores, tiny_model, tiny_tokenizer
from tests.support.training import (
    ROWS,
    assert_matches_oracle,
    logged,
    make_trainer,
    samples_of,
    scripted,
    sparse_reward,
    spread_reward,
    train,
)

both_backends = pytest.mark.parametrize("backend", ["decoder", "generate"])


def rows_of(trainer):
    return [[group.samples[0].prompt.index for group in groups] for groups in trainer.rollouts]


def completions_of(trainer):
    return [sample.completion.ids for groups in trainer.rollouts for sample in samples_of(groups)]


@both_backends
@pytest.mark.parametrize("prompt", ["hi", [{"role": "user", "content": "hi"}]])
def test_rewards_see_the_prompts_own_format_and_the_sampled_ids_are_scored(backend, prompt):
    seen = {}

    def reward(**keywords):
        seen.update(keywords)
        return spread_reward(**keywords)

    tokenizer = tiny_tokenizer(adds_bos=True)
    rows = [{"prompt": prompt, "answer": answer} for answer in ("yes", "no")]
    trainer = train(rewards=reward, rows=rows, extra={"processing_class": tokenizer}, generation_backend=backend)
    samples = samples_of(trainer.rollouts[0])
    texts = [tokenizer.decode(sample.completion.ids, skip_special_tokens=True) for sample in samples]

    assert seen.keys() == {
        "prompts",
        "completions",
        "completion_ids",
        "answer",
        "trainer_state",
        "log_metric",
        "log_extra",
    }
    assert seen["completions"] == [
        text if prompt == "hi" else [{"role": "assistant", "content": text}] for text in texts
    ]
    assert (seen["prompts"], seen["answer"]) == ([prompt] * 8, ["yes"] * 4 + ["no"] * 4)
    assert all(sample.prompt.ids.count(BOS) == 1 for sample in samples)
    assert_matches_oracle(trainer)  # two rows with one prompt are two groups


def test_ids_that_would_encode_differently_are_trained_on_as_they_are():
    tokenizer = tiny_tokenizer()
    assert tokenizer(tokenizer.decode([3, 4]))["input_ids"] != [3, 4]
    trainer = train(scripted([3, 4, EOS], [9, EOS]))
    assert completions_of(trainer)[0] == (3, 4, EOS)
    assert_matches_oracle(trainer)


@both_backends
def test_the_models_stop_ids_join_the_tokenizers_and_padding_may_be_a_stop(backend):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    model.generation_config.eos_token_id = [9, 10, 11]
    tokenizer.pad_token = tokenizer.eos_token
    rows, extra = [{"prompt": "e</s>f"}, {"prompt": "longer"}] * 4, {"processing_class": tokenizer}
    options = {"generation_kwargs": None, "generation_backend": backend, "per_device_train_batch_size": 32}
    trainer = train(model=model, rows=rows, extra=extra, **options)
    samples, stops = samples_of(trainer.rollouts[0]), {EOS, 9, 10, 11}

    assert samples[0].prompt.ids == (7, EOS, 8)
    assert {sample.completion.ids[-1] for sample in samples if sample.completion.finished} == stops
    assert not any(stops & set(sample.completion.ids[:-1]) for sample in samples)
    assert_matches_oracle(trainer)


@both_backends
def test_sampler_old_and_current_logprobs_agree_under_temperature_and_top_k(backend):
    trainer = train(temperature=0.5, top_k=2, num_iterations=2, generation_backend=backend)
    kept = [sample for sample in samples_of(trainer.rollouts[0]) if sample.advantage]
    for sample in kept:
        expected = naive_scores(trainer.start, sample.prompt.ids, sample.completion.ids, 0.5)[0].tolist()
        assert sample.old_logprobs.tolist() == pytest.approx(expected, abs=1e-4)
        assert sample.completion.logprobs == pytest.approx(expected, abs=1e-4)
    assert kept


def test_generation_kwargs_that_the_decoder_lacks_select_generate():
    trainer = train(generation_kwargs={"suppress_tokens": list(range(20)), "max_new_tokens": 3})
    assert trainer.sampler.backend.name == "generate"
    assert all(len(ids) == 3 and min(ids) >= 20 for ids in completions_of(trainer))


def test_without_a_length_limit_completions_fill_the_context():
    model = tiny_model("gpt2-learned-positions", max_position_embeddings=16)
    trainer = train(model=model, max_completion_length=None, generation_kwargs=None)
    cut = [sample for sample in samples_of(trainer.rollouts[0]) if not sample.completion.finished]
    assert {sample.sequences[0].length for sample in cut} == {16} and len(
        {len(sample.prompt.ids) for sample in cut}
    ) == 2


@both_backends
def test_seed_fixes_the_samples_and_data_seed_only_the_order(backend):
    def run(**seeds):
        return train(generation_backend=backend, shuffle_dataset=True, max_steps=2, **seeds)

    base, again, other, reordered = run(seed=1), run(seed=1), run(seed=2, data_seed=1), run(seed=1, data_seed=2)
    assert completions_of(base) == completions_of(again) != completions_of(other)
    assert rows_of(base) == rows_of(other) != rows_of(reordered)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_list_a_dataset_and_a_stream_give_the_same_groups(shuffle):
    options = {"rewards": lambda number: number, "shuffle_dataset": shuffle, "max_steps": 8}
    sources = ROWS[:11], Dataset.from_list(ROWS[:11]), Dataset.from_list(ROWS[:11]).to_iterable_dataset()
    trainers = [train(rows=rows, **options) for rows in sources]

    assert rows_of(trainers[0]) == rows_of(trainers[1]) == rows_of(trainers[2])
    assert len({row for rows in rows_of(trainers[0])[:5] for row in rows}) == 10
    assert not any(
        sample.advantage for trainer in trainers for groups in trainer.rollouts for sample in samples_of(groups)
    )


def test_a_long_prompt_in_a_stream_is_refused_before_it_is_trained_on():
    trainer = make_trainer(rows=iter([*ROWS[:2], {"prompt": "x" * 505}, *ROWS]), max_steps=3)
    with pytest.raises(ValueError, match="row 2 has at least 505 tokens"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_max_prompt_length_cuts_and_counts():
    with pytest.warns(UserWarning, match="max_prompt_length"):
        trainer = train(rows=[{"prompt": "x" * 600 + "yz"}, {"prompt": "i"}], max_prompt_length=3)
    assert trainer.rollouts[0][0].samples[0].prompt.ids == (26, 27, 28)
    assert logged(trainer, "prompts/cut") == [1]


def test_rollout_func_with_an_environment_and_fields_of_its_own():
    calls = []

    def rollout(prompts, trainer):
        calls.append(prompts)
        ids = [[9 + place, 20, 21, 10, EOS][: 4 + place % 2] for place in range(len(prompts))]
        return {
            "prompt_ids": [[BOS, *row] for row in trainer.processing_class(prompts)["input_ids"]],
            "completion_ids": ids,
            "logprobs": None,
            "env_mask": [[1, 0, 0, 1, 1][: len(row)] for row in ids],
            "turns": list(range(len(prompts))),
        }

    trainer = train(rewards=lambda turns: [turn**2 for turn in turns], extra={"rollout_func": rollout}, beta=0.1)
    first, second = samples_of(trainer.rollouts[0])[:2]

    assert calls == [["say ox"] * 4 + ["say yak"] * 4]
    assert (first.loss_mask, first.prompt.ids[0]) == ((True, False, False, True), BOS)
    assert (first.completion.finished, second.completion.finished, second.reward) == (False, True, 1)
    assert_matches_oracle(trainer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion_ids": [[9]] * 2}, "2 entries for 'completion_ids', but was given 8"),
        ({"completion_ids": [[9, 99]] * 8}, "row 0 has token ids from 3 to 99"),
        ({"completion_ids": [[9] * 512] * 8}, "row 0 has 513 tokens"),
        ({"prompt_ids": [[]] * 8}, "at least one prompt token"),
        ({"env_mask": [[1, 0]] * 8}, "1 tokens but 2 entries in its loss mask"),
        ({"logprobs": [[]] * 8}, "1 tokens but 0 entries in its log-probabilities"),
        ({"completions": ["x"] * 8}, "'completions' has the name of a keyword"),
    ],
)
def test_a_bad_rollout_is_refused(change, message):
    output = {"prompt_ids": [[3]] * 8, "completion_ids": [[9]] * 8} | change
    with pytest.raises(ValueError, match=message):
        train(extra={"rollout_func": lambda prompts, trainer: output})


def test_metrics_of_a_rollout():
    def judged(completion_ids, log_metric):
        log_metric("calls", 3)
        return [None if len(ids) == 1 else len(ids) for ids in completion_ids]

    kind = scripted([EOS], [9, EOS], [9, 9, 9, EOS], ([9] * 8, False), *[[9, 9, EOS]] * 4)
    log = train(kind, rewards=[judged, lambda prompts: [1] * 8], reward_weights=[1, 2]).state.log_history[0]
    lengths = [2, 4, 8, 3, 3, 3, 3]
    totals = [2, *(length + 2 for length in lengths)]
    expected = {
        "reward": statistics.mean(totals),
        "reward_std": statistics.stdev(totals),
        "rewards/judged/mean": statistics.mean(lengths),
        "rewards/judged/std": statistics.stdev(lengths),
        "frac_reward_zero_std": 0.5,
        "completions/mean_length": 27 / 8,
        "completions/min_length": 1,
        "completions/max_length": 8,
        "completions/mean_terminated_length": 19 / 7,
        "completions/max_terminated_length": 4,
        "completions/clipped_ratio": 1 / 8,
        "num_tokens": 27 + 4 * len("say ox") + 4 * len("say yak"),
        "calls": 3,
    }
    assert {name: log[name] for name in expected} == pytest.approx(expected)
    assert (
        0 < sum(log[f"time/{phase}"] for phase in ("sampling", "rewarding", "scoring", "training")) <= log["step_time"]
    )


def test_rewards_that_never_apply_and_rewards_without_signal_are_each_reported_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = train(scripted([EOS]), rewards=lambda prompts: [None] * len(prompts), max_steps=22)
    messages = [str(warning.message) for warning in caught]

    assert sum("No reward function returned" in message for message in messages) == 1
    assert sum("nothing to learn from" in message for message in messages) == 1
    assert set(logged(trainer, "grad_norm")) == {0}


def test_dynamic_sampling_replaces_flat_groups_and_reports_all_it_sampled():
    kind = scripted([9, EOS], [10, EOS], [11, EOS], [9, 9, EOS])
    trainer = train(kind, rewards=sparse_reward, dynamic_sampling=True, per_device_train_batch_size=12, max_steps=2)

    assert rows_of(trainer) == [[0, 4, 2], [8, 6, 10]]
    assert logged(trainer, "frac_reward_zero_std") == pytest.approx([2 / 5, 3 / 6])
    assert logged(trainer, "samples/kept_ratio") == [1, 1]
    assert_matches_oracle(trainer)


def test_dynamic_sampling_gives_up_after_its_rounds():
    options = {"dynamic_sampling": True, "dynamic_sampling_max_rounds": 2}
    trainer = train(rewards=lambda prompts: torch.ones(len(prompts)), **options)
    assert (rows_of(trainer), logged(trainer, "dynamic_sampling/sampled_ratio")) == ([[4, 5]], [3])


def test_a_rollout_func_may_append_to_its_prompts_and_runs_without_dropout():
    rows, modes = [{"prompt": [{"role": "user", "content": text}]} for text in ("x", "y")], []

    def rollout(prompts, trainer):
        modes.append((trainer.model.training, trainer.is_evaluating))
        for messages in prompts:
            messages.append({"role": "assistant", "content": "z"})
        return {"prompt_ids": [[3]] * len(prompts), "completion_ids": [[len(messages)] for messages in prompts]}

    trainer = train(
        rewards=lambda prompts: list(map(len, prompts)), rows=rows, extra={"rollout_func": rollout}, max_steps=2
    )
    trainer.evaluate(rows)
    assert (set(completions_of(trainer)), logged(trainer, "reward")) == ({(2,)}, [1, 1])
    assert modes == [(False, False), (False, False), (False, True)]


def test_surprisal_covers_groups_that_are_skipped():
    trainer = train(rewards=lambda prompts: [0] * len(prompts))
    logprobs = torch.cat(
        [naive_scores(trainer.start, s.prompt.ids, s.completion.ids)[0] for s in samples_of(trainer.rollouts[0])]
    )
    assert logged(trainer, "sampling/surprisal") == pytest.approx([-logprobs.mean().item()], rel=1e-4)
