"""From prompts to rewarded groups: running `generate` and `compute_rewards` on each rank, and checking the results."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from umbel.data.image_spans import released
from umbel.data.rows import NumberedRow
from umbel.learning.learner import Learner
from umbel.learning.logs import RunLog
from umbel.learning.pack import check_tokens
from umbel.losses import total_rewards
from umbel.rewards.faults import penalty
from umbel.rollouts.completions import CompletionLog
from umbel.rollouts.groups import SampleInfo, announce
from umbel.rollouts.metrics import log_pass_rates, pass_column, tallies
from umbel.rollouts.prompts import ConfiguredEncoder
from umbel.rollouts.rewards import RewardFunctions
from umbel.rollouts.sampler import Sampler
from umbel.types import Prompt, Sample, Unset
from umbel.utils.copies import own_copy
from umbel.utils.models import vocabulary_size
from umbel.utils.seeds import derive_seed, seeded


class SamplingHooks(Protocol):
    args: Any
    state: Any

    def generate(self, prompts: list[Prompt]) -> list[Any]: ...
    def compute_rewards(self, samples: list[Sample]) -> Tensor: ...
    def _showing_progress(self, batches: range) -> Iterable[int]: ...


class Rollouts:
    """Every rank calls each method together."""

    def __init__(
        self, trainer: SamplingHooks, sampler: Sampler, rewards: RewardFunctions, passes: Learner, log: RunLog
    ) -> None:
        self.trainer, self.sampler, self.rewards, self.passes = trainer, sampler, rewards, passes
        self.completions = CompletionLog(trainer.args, sampler.tokenizer, rewards.names, log, passes.ranks)
        self._metrics = log.metrics
        pass_column(trainer.args, rewards.names)  # which raises unless it is clear what decides a pass

    def sample(self, prompts: list[Prompt], size: int, version: int) -> list[list[SampleInfo]]:
        """For each prompt, the samples from `size` requests. Call it in a session of the sampler."""
        ranks = self.passes.ranks
        self.sampler.sync(*prompts)
        numbers = ranks.share(range(len(prompts) * size))
        requests = self.requests(prompts, size)
        answers = ranks.run(lambda: self._answer(requests, version))
        pairs = zip(numbers, answers, strict=False)
        mine = [SampleInfo.of(each, *divmod(number, size), ranks.rank) for number, answer in pairs for each in answer]

        groups: list[list[SampleInfo]] = [[] for _ in prompts]
        for info in announce(ranks, mine):
            groups[info.group].append(info)
        for group in groups:
            self._penalize(group)
        return groups

    def requests(self, prompts: list[Prompt], size: int) -> list[Prompt]:
        """This rank's. One with no share runs the hooks all the same, in case they hold collectives."""
        numbers = self.passes.ranks.share(range(len(prompts) * size))
        return [_request(prompts[number // size], number % size) for number in numbers or [0]]

    def held_out(self, rows: list[NumberedRow], encoder: ConfiguredEncoder, size: int) -> list[list[SampleInfo]]:
        """Each evaluation draws the same random numbers, so a change in its metrics is the policy's."""
        trainer, args, groups = self.trainer, self.passes.args, []
        seed, encoder = derive_seed(args.seed, "evaluation"), encoder.for_evaluation()
        with self.sampler.session(evaluates=True):
            for start in trainer._showing_progress(range(0, len(rows), args.eval_rows_at_once)):
                batch = rows[start : start + args.eval_rows_at_once]
                prompts = [replace(encoder.encode(row, index), seed=derive_seed(seed, index)) for index, row in batch]
                groups += (more := self.sample(prompts, size, trainer.state.global_step))
                for (_, row), prompt, group in zip(batch, prompts, more, strict=True):
                    for sample in released([info.sample for info in group if info.sample and prompt.images]):
                        sample.prompt = replace(sample.prompt, row=encoder.columns(encoder.read(row, prompt.index)))
        if trainer.args.pass_k:
            log_pass_rates(self._metrics, tallies(groups, size, trainer.args, self.rewards.names), trainer.args.pass_k)
        return renumbered(groups)

    def _answer(self, requests: list[Prompt], version: int) -> list[list[Sample]]:
        self.sampler.expect(requests)
        with seeded(requests[0].seed, "hooks"), self.rewards.holding_environments():
            with self.passes.stopwatch.phase("sampling"):
                answers = _as_answers(self.trainer.generate(requests), len(requests))
            samples = [sample for answer in answers for sample in answer]
            self.passes.stopwatch.tokens["sampling"] += sum(int(sample.mask_array.sum()) for sample in samples)
            limits = vocabulary_size(self.passes.policy.model), self.sampler.context
            check_tokens(samples, *limits, self.sampler.sampling.barred_id)
            for sample in samples:
                _date(sample, version)
            with self.passes.stopwatch.phase("rewarding"):
                self._set_rewards(samples, self.trainer.compute_rewards(samples))
        return answers

    def _set_rewards(self, samples: list[Sample], result: Any) -> None:
        rewards = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
        rewards = rewards.unsqueeze(-1) if rewards.dim() == 1 else rewards
        weights = self.rewards.weights_for(rewards.size(-1))
        if samples and (rewards.shape != (len(samples), len(weights)) or rewards.isinf().any()):
            raise ValueError(
                f"`compute_rewards` must return finite rewards or NaN, as [{len(samples)} samples, {len(weights)} "
                f"reward functions], but its result of shape {list(rewards.shape)} is not that."
            )
        rewards = self.rewards.unrounded(samples, rewards).clone()
        for place, sample in enumerate(samples):
            if sample.has_failed:
                rewards[place], sample.is_penalized = torch.nan, not sample.has_crashed
        totals = total_rewards(rewards, weights).tolist() if samples else []
        for sample, raw, total in zip(samples, rewards.tolist(), totals, strict=True):
            sample.rewards, sample.reward = tuple(raw), None if math.isnan(total) else total

    def _penalize(self, group: list[SampleInfo]) -> None:
        """Reward the samples that failed through the policy's fault. This needs the whole group, from every rank."""
        if not (failed := [info for info in group if info.is_penalized and info.rewards]):
            return
        others = [info for info in group if not info.is_penalized and info.reward is not None]
        total = penalty(info.reward for info in others)
        # Each function's value is replaced too, because metrics and "normalize_then_sum" read those.
        rewards = []
        for number, weight in enumerate(self.rewards.weights_for(len(failed[0].rewards)).tolist()):
            column = [info.rewards[number] for info in others]
            rewards.append(math.nan if others and all(map(math.isnan, column)) else penalty(column, weight))
        for info in failed:
            info.reward, info.rewards = total, tuple(rewards)
            if info.sample is not None:
                info.sample.reward, info.sample.rewards = info.reward, info.rewards


def renumbered(groups: list[list[SampleInfo]]) -> list[list[SampleInfo]]:
    """Groups from several calls, as one rollout's."""
    if not any(groups):
        raise ValueError("`generate` returned no sample for a whole rollout. Keep at least one.")
    for number, group in enumerate(groups):
        for info in group:
            info.group = number
    return groups


def _request(prompt: Prompt, member: int) -> Prompt:
    return replace(prompt, row=own_copy(prompt.row), seed=derive_seed(prompt.seed, member), group_seed=prompt.seed)


def _as_answers(result: Any, count: int) -> list[list[Sample]]:
    answers = [list(each) if isinstance(each, list | tuple) else [each] for each in result]
    samples = [sample for answer in answers for sample in answer]
    if len(answers) != count or not all(isinstance(s, Sample) for s in samples) or len(set(samples)) < len(samples):
        raise ValueError(
            f"`generate` must return a `Sample` of its own for each of its {count} prompts, in order, or a list of "
            "them in place of one."
        )
    return answers


def _date(sample: Sample, version: int) -> None:
    """A sample that an earlier policy drew trains against that policy's log-probabilities."""
    if isinstance(sample.policy_version, Unset):
        sample.policy_version = version
    if sample.policy_version == version or sample.old_logprobs is not None or not sample.completion.length:
        return
    if sample.completion.logprob_array is not None:
        sample.old_logprobs = torch.tensor(sample.completion.logprob_array, dtype=torch.float32)
        return
    warnings.warn(
        "`generate` returned a sample of an earlier policy without log-probabilities, so it trains as if it were "
        "fresh. Keep its `completion.logprobs`, or set its `old_logprobs`.",
        stacklevel=2,
    )
    sample.policy_version = version
