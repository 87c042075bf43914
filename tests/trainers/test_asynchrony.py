"""`max_staleness`: the update, the bound, the queue in checkpoints, and rewards that start early."""

import asyncio
import copy
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TrainerCallback

from tests.support.agents import Talking, agent_trainer, chat_model, talking
from tests.support.distillation import make_distiller
from tests.support.feedback import assert_matches_kto_oracle, make_kto
from tests.support.models import EOS, flat, naive_scores, relative_error
from tests.support.training import ROWS, logged, make_trainer, samples_of, spread_reward, train, update
from tests.support.vision import on_images, prompts_of
from umbel import GRPOTrainer, RewardError

# Lengths vary widely, so that completions outlast steps.
LONG = {"max_completion_length": 200, "generation_kwargs": {"eos_token_id": [EOS, 5]}, "max_steps": 6}


class Versions(TrainerCallback):
    """A copy of the policy at each version."""

    def __init__(self, trainer):
        self.models = [copy.deepcopy(trainer.model)]
        trainer.add_callback(self)

    def on_step_end(self, *_, model, **__):
        self.models.append(copy.deepcopy(model))


def run(make=make_trainer, **options):
    trainer = make(**LONG | options)
    trainer.versions = Versions(trainer).models
    trainer.train()
    return trainer


def as_drawn(trainer, sample, prompt_of=lambda sample: sample.prompt.ids):
    """Each token's log-probability under the version that it records, computed from scratch."""
    scores = {
        version: naive_scores(trainer.versions[version], prompt_of(sample), sample.completion.ids)[0].detach()
        for version in set(sample.versions.tolist())
    }
    return torch.stack([scores[version][place] for place, version in enumerate(sample.versions.tolist())])


def assert_matches_naive_updates(trainer, prompt_of=lambda sample: sample.prompt.ids, weighs=False):
    """One rollout a step. It knows only each token's version, and none of the sampler's numbers."""
    args, model = trainer.args, copy.deepcopy(trainer.start)
    for groups in trainer.rollouts:
        loss, tokens = 0, 0
        for group in groups:
            rewards = group.rewards.double()
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            news = [naive_scores(model, prompt_of(each), each.completion.ids)[0] for each in group.samples]
            masks = [torch.tensor(each.loss_mask) for each in group.samples]
            gaps = [
                (new - as_drawn(trainer, s, prompt_of))[m] for s, new, m in zip(group.samples, news, masks, strict=True)
            ]
            if weighs:
                weights = torch.stack([gap.sum() for gap in gaps]).detach().clamp(-np.log(5), np.log(5)).softmax(0)
                advantages = advantages - (weights * advantages).sum()
            for sample, gap, mask, advantage in zip(group.samples, gaps, masks, advantages, strict=True):
                loss -= torch.minimum(gap.exp() * advantage, gap.exp().clamp(0.8, 1.2) * advantage).sum()
                tokens += len(gap)
                if args.beta:
                    d = (
                        naive_scores(trainer.start, prompt_of(sample), sample.completion.ids)[0].detach()[mask]
                        - naive_scores(model, prompt_of(sample), sample.completion.ids)[0][mask]
                    )
                    loss += args.beta * ((d.exp() - d - 1) * gap.exp()).sum()
        trained = [each for each in model.parameters() if each.requires_grad]
        for parameter, gradient in zip(
            trained, torch.autograd.grad(loss / tokens, trained, allow_unused=True), strict=True
        ):
            parameter.data -= 0 if gradient is None else args.learning_rate * gradient
    assert relative_error(update(trainer.model, trainer.start), update(model, trainer.start)) < 1e-3


def all_samples(trainer):
    return [sample for groups in trainer.rollouts for sample in samples_of(groups)]


@pytest.mark.parametrize(
    "options",
    [
        {"max_staleness": 1, "seed": 1},
        {"max_staleness": 2, "beta": 0.1},
        {"max_staleness": 3, "max_tokens_per_microbatch": 50},
    ],
)
def test_the_update_is_the_oracles_with_each_token_under_its_own_version(options):
    trainer = run(**options)
    assert any(len(set(sample.versions.tolist())) > 1 for sample in all_samples(trainer))
    assert max(logged(trainer, "sample/staleness_max")) == options["max_staleness"]
    for sample in all_samples(trainer):  # so nothing cached outlived its weights
        assert sample.completion.logprobs == pytest.approx(as_drawn(trainer, sample).tolist(), abs=1e-4)
    assert_matches_naive_updates(trainer)


def test_a_scripted_schedule_of_versions_with_importance_weights():
    """The first of each group is drawn again by the current policy, so that groups mix fresh and stale samples."""

    class Mixing(GRPOTrainer):
        def generate(self, prompts):
            samples = super().generate(prompts)
            samples[::4] = super().generate(prompts[::4])
            for sample in samples[::4]:
                sample.versions = np.full(sample.completion.length, self.state.global_step)
            return samples

    first, second = (run(kind=Mixing, max_staleness=2, importance_weighted_advantages=True, max_steps=4) for _ in "ab")
    schedules = [[sample.versions.tolist() for sample in all_samples(each)] for each in (first, second)]
    assert schedules[0] == schedules[1]
    assert any(len({each.policy_version for each in g.samples}) > 1 for groups in first.rollouts for g in groups)
    assert_matches_naive_updates(first, weighs=True)


@settings(max_examples=12)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(3, 12), st.booleans())
def test_staleness_keeps_its_bound_and_the_samples_are_those_of_a_synchronous_run(
    bound, accumulation, parts, iterations, rows, streamed
):
    """Without learning, the very same completions are trained on in the same order, the longest included."""
    options = {
        "max_steps": 6,
        "gradient_accumulation_steps": accumulation,
        "steps_per_generation": parts,
        "learning_rate": 0.0,
    }
    options |= {"num_iterations": iterations, "per_device_train_batch_size": 4, "shuffle_dataset": True}
    options["rows"] = type("Stream", (), {"__iter__": lambda _: iter(ROWS[:rows])})() if streamed else ROWS[:rows]
    try:
        ahead = train(max_staleness=bound, **options)
    except ValueError as error:
        assert "Raise `max_staleness`" in str(error) and parts * iterations > accumulation
        return
    assert max(logged(ahead, "sample/staleness_max")) <= bound and ahead.source.state_dict()["place"]["reserved"] == []
    assert [(each.prompt.index, each.completion.ids) for each in all_samples(ahead)] == [
        (each.prompt.index, each.completion.ids) for each in all_samples(train(**options))
    ]


@pytest.mark.parametrize(
    "backend", [{"generation_backend": "generate"}, {"use_transformers_continuous_batching": True}]
)
def test_back_ends_that_work_in_batches_sample_ahead_too(backend):
    trainer = run(max_staleness=2, max_steps=4, **backend)
    assert logged(trainer, "sample/staleness_max")[:3] == [0, 1, 2]
    assert_matches_naive_updates(trainer)


def test_episodes_outlast_steps_and_evaluations():
    def make(**options):
        options |= talking() | {"eval_strategy": "steps", "eval_steps": 2, "extra": {"eval_dataset": [{}]}}
        return agent_trainer(
            None,
            lambda environments: [each.steps for each in environments],
            chat_model(),
            environment_factory=Talking,
            **options,
        )

    trainer = run(make, max_staleness=1)
    assert all(
        sample.rewards[0] == len(sample.transcript.turns)
        for sample in all_samples(trainer)
        if sample.completion.finished
    )
    assert max(logged(trainer, "sample/staleness_max")) == 1 and len(logged(trainer, "eval_reward")) == 3
    trainer.rollouts = [groups for groups in trainer.rollouts if len(groups) == 2]  # and not the evaluations'
    assert_matches_naive_updates(trainer)


def test_images():
    trainer = run(**on_images(max_staleness=2, max_steps=3, max_completion_length=12))
    assert max(logged(trainer, "sample/staleness_max")) == 2
    assert_matches_naive_updates(trainer, prompts_of())


def test_minillm_and_online_kto():
    distiller = run(make_distiller, max_staleness=2, max_steps=4)
    assert (
        logged(distiller, "sample/staleness_max")[:3] == [0, 1, 2] and logged(distiller, "minillm/reverse_kl")[-1] > 0
    )
    kto = run(make_kto, rows=ROWS, extra={"reward_funcs": spread_reward}, reward_threshold=1.5, max_staleness=2)
    assert max(logged(kto, "sample/staleness_max")) == 2
    assert_matches_kto_oracle(kto)


def test_hooks_run_in_the_trainers_thread_and_may_score_and_sample_again():
    class Hooked(GRPOTrainer):
        def generate(self, prompts):
            first, second = super().generate(prompts), super().generate(prompts)
            assert [each.completion.ids for each in first] != [each.completion.ids for each in second]
            return first

        def compute_rewards(self, samples):
            assert threading.current_thread() is threading.main_thread() and self.score(samples)
            return super().compute_rewards(samples) + 1

    trainer = run(kind=Hooked, max_staleness=2, max_steps=4)
    assert all(each.reward == spread_reward([each.completion.ids])[0] + 1 for each in all_samples(trainer))
    assert_matches_naive_updates(trainer)


def test_what_a_hook_changes_is_what_is_sampled_and_rewarded():
    class Rewording(GRPOTrainer):
        def generate(self, prompts):
            return super().generate([replace(each, ids=(*each.ids, 9)) for each in prompts])

    class Cutting(GRPOTrainer):
        def generate(self, prompts):
            samples = super().generate(prompts)
            for sample in samples:
                sample.extras["bonus"] = 5
            return samples

    with pytest.warns(UserWarning, match="prefetched samples are wasted"):
        trainer = run(kind=Rewording, max_staleness=1, max_steps=2)
    assert {sample.prompt.ids[-1] for sample in all_samples(trainer)} == {9}
    with pytest.warns(UserWarning, match="cannot start early"):
        trainer = run(kind=Cutting, rewards=lambda prompts, bonus=None: bonus or [0] * len(prompts), max_staleness=1)
    assert {sample.reward for sample in all_samples(trainer)} == {5}


def test_dynamic_sampling_refills_from_beyond_the_queue():
    def reward(completion_ids, number, **_):
        return [0.0 if row == 1 else each for row, each in zip(number, spread_reward(completion_ids), strict=True)]

    trainer = run(rewards=reward, dynamic_sampling=True, max_staleness=1, max_steps=3)
    assert [[group.samples[0].prompt.index for group in groups] for groups in trainer.rollouts] == [
        [0, 4],
        [2, 3],
        [5, 6],
    ]


def test_a_judge_works_while_the_model_trains():
    """The second rollout's judge returns only once the first step has ended."""
    has_stepped, calls = threading.Event(), Counter()

    def judge(completion_ids, number, log_metric, log_extra, **_):
        calls.update(number)
        log_metric("row", float(min(number)))
        log_extra("waited", [min(number) < 2 or has_stepped.wait(60)] * len(number))
        return spread_reward(completion_ids)

    class Signal(TrainerCallback):
        def on_step_end(self, *_, **__):
            has_stepped.set()

    options = {"reward_batch_size": 4, "reward_concurrency": 8, "extra": {"callbacks": [Signal()]}}
    trainer = run(rewards=judge, max_staleness=2, max_steps=3, **options)
    assert all(each.extras["waited"] for each in all_samples(trainer)) and calls == dict.fromkeys(range(6), 4)
    assert logged(trainer, "row") == [0.5, 2.5, 4.5] and len(logged(trainer, "time/sampler_idle")) == 3


def test_without_staleness_a_groups_rewards_start_while_others_decode_and_nothing_else_changes():
    called, in_time = threading.Event(), []

    async def judge(completion_ids, **_):
        called.set()
        return await asyncio.sleep(0, spread_reward(completion_ids))

    options = LONG | {"max_steps": 2, "per_device_train_batch_size": 16, "num_generations": 2}
    early, plain = make_trainer(rewards=judge, reward_batch_size=2, **options), train(**options)
    # Each pass of the engine waits a little for the judge, which a blocking rollout would call only after the last.
    hook = lambda *_: None if torch.is_grad_enabled() or early.state.global_step else in_time.append(called.wait(0.02))  # noqa: E731
    early.model.get_decoder().register_forward_hook(hook)
    early.train()
    assert any(in_time) and torch.equal(flat(early.model.parameters()), flat(plain.model.parameters()))
    assert not logged(early, "sample/staleness_max")


@pytest.mark.parametrize("bound_on_resuming", [2, 1, 0])
def test_a_checkpoint_holds_the_queue(tmp_path, bound_on_resuming):
    judged = []

    def judge(completion_ids, number, **_):
        judged.extend(number)
        return spread_reward(completion_ids)

    options = LONG | {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 3, "rewards": judge}
    whole = train(max_staleness=2, reward_batch_size=4, **options)
    judged.clear()
    resumed = make_trainer(max_staleness=bound_on_resuming, reward_batch_size=4, **options)
    resumed.train(tmp_path / "checkpoint-3")
    before, after = all_samples(whole)[24:], all_samples(resumed)
    assert [each.prompt.index for each in after] == [each.prompt.index for each in before]
    assert max(logged(resumed, "sample/staleness_max")[3:], default=0) <= bound_on_resuming
    if bound_on_resuming == 2:  # step 4's rollout had ended, and been judged
        for ours, theirs in zip(after[:8], before, strict=False):
            assert (ours.completion, ours.reward, ours.prompt.row) == (
                theirs.completion,
                theirs.reward,
                theirs.prompt.row,
            )
            assert ours.versions.tolist() == theirs.versions.tolist()
        assert sorted(judged) == sorted([8, 9, 10, 11] * 4)


def test_a_judge_that_fails_stops_the_run_at_its_own_step_and_nothing_is_lost(tmp_path):
    is_down = [True]

    def judge(completion_ids, number, **_):
        if is_down[0] and 6 in number:
            raise ConnectionError("The judge is down.")
        return spread_reward(completion_ids)

    options = LONG | {"output_dir": tmp_path, "rewards": judge, "max_staleness": 2}
    with pytest.raises(RewardError, match="judge is down") as raised:
        train(**options)
    assert "Step 3 is saved" in raised.value.__notes__[-1]
    is_down[0] = False
    resumed = make_trainer(**options)
    resumed.train(True)
    assert [each.prompt.index for each in all_samples(resumed)[::4]] == [6, 7, 8, 9, 10, 11]
    assert all(each.policy_version < 3 for each in samples_of(resumed.rollouts[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_iterations": 4}, "at least 3"),
        ({"use_vllm": True, "vllm_mode": "colocate"}, "vllm_mode='server'"),
        ({"extra": {"rollout_func": print}}, "cannot run ahead"),
        (
            {"use_transformers_continuous_batching": True, "generation_kwargs": {"do_sample": False}},
            "log-probabilities",
        ),
    ],
)
def test_what_cannot_be_stale_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train(max_staleness=2, **options)


def test_sampling_cannot_change_under_open_requests():
    class Cooling(TrainerCallback):
        def on_step_end(self, args, *_, **__):
            args.temperature /= 2

    with pytest.raises(ValueError, match="cannot change once prefetching has started"):
        train(max_staleness=1, max_steps=2, extra={"callbacks": [Cooling()]})


@pytest.mark.parametrize("change", ["function", "rows", "temperature"])
def test_a_resume_keeps_nothing_that_no_longer_holds(tmp_path, change):
    def first(number, **_):
        return number

    def second(number, **_):
        return [each + 100 for each in number]

    options = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 2, "max_steps": 3, "max_staleness": 2}
    train(rewards=[first, second], **options)
    rows = [row | {"number": row["number"] + 50 * (change == "rows")} for row in ROWS]
    resumed = make_trainer(rewards=[second], rows=rows, temperature=0.5 if change == "temperature" else 1.0, **options)
    resumed.train(tmp_path / "checkpoint-2")
    assert all(each.reward == rows[each.prompt.index]["number"] + 100 for each in all_samples(resumed))
    assert (logged(resumed, "sample/staleness_max")[-1] > 0) == (change == "function")


def test_a_reward_function_that_calls_the_policy_must_wait_for_its_step():
    def confidence(completion_ids, **_):
        with torch.no_grad():
            return [trainer.model(torch.tensor([ids])).logits.max().item() for ids in completion_ids]

    trainer = make_trainer(rewards=confidence, max_staleness=1, max_steps=2)
    with pytest.raises(RewardError, match="is_thread_safe = False"):
        trainer.train()
    confidence.is_thread_safe = False
    trainer.train()
    assert trainer.state.global_step == 2 and not trainer.model._forward_pre_hooks
