"""`Rollouts`, which turns prompts into groups of rewarded samples."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from umbel.config.options import warn_if_set
from umbel.config.sampling import SamplingConfig
from umbel.data.image_spans import released
from umbel.data.rows import NumberedRow
from umbel.episodes.agent import Agent
from umbel.learning.learner import Learner
from umbel.learning.models import Models
from umbel.learning.pack import check_tokens
from umbel.losses import total_rewards
from umbel.modeling.fast_paths import FastPaths
from umbel.rewards.faults import penalty
from umbel.rewards.workers import Workers
from umbel.rollouts.completions import CompletionLog
from umbel.rollouts.episodes import Episodes, build_agent
from umbel.rollouts.groups import SampleInfo, gather_infos, renumbered, whole_groups
from umbel.rollouts.metrics import log_pass_rates, log_rollout, pass_column, tallies
from umbel.rollouts.prompts import ConfiguredEncoder, sampling_context
from umbel.rollouts.requests import Requests
from umbel.rollouts.rewards import RewardFunctions, RewardSource
from umbel.rollouts.sampler import Sampler
from umbel.types import Group, Prompt, Sample, Unset
from umbel.utils.copies import own_copy
from umbel.utils.models import vocabulary_size
from umbel.utils.seeds import derive_seed, seeded


@dataclass(frozen=True)
class Task:
    """The episodes, reward functions, prompt encoder and worker processes of a run.

    A trainer builds this first, so that it can check its rows before it starts.
    """

    episodes: Episodes | None
    rewards: RewardFunctions
    encoder: ConfiguredEncoder
    workers: Workers | None = None

    @classmethod
    def build(
        cls, models: Models, args: SamplingConfig, agent: Agent | None, rewards: Any, tokenizers: Any, samples: bool
    ) -> Self:
        workers = Workers(args.worker_processes, args.worker_memory_gb) if args.worker_processes else None
        episodes = Episodes(agent, models, args, workers) if agent else None
        functions = RewardFunctions(rewards, tokenizers, models.tokenizer, args, agent, workers)
        if workers and not workers.functions:
            warn_if_set(args, ["worker_processes"], "a reward function or a tool that can run in a worker process")
        return cls(episodes, functions, ConfiguredEncoder(models, args, samples, agent), workers)


class Hooks(NamedTuple):
    """The functions that sample and reward a rank's requests.

    Attributes:
        change_samples: Whether they may change or skip samples, in which case rewards must not start before them.
    """

    generate: Callable[[list[Prompt]], list[Any]]
    compute_rewards: Callable[[list[Sample]], Tensor]
    change_samples: bool


class Rollouts:
    """A source of rewarded completions or episodes, which it samples from a learner's policy.

    The learner's config chooses the generation backend and the sampling options. The backend gets the current weights
    whenever it samples. On several processes, every rank calls each method together with the same prompts.

    Args:
        learner: A `Learner` whose config is a `GRPOConfig`.
        reward_funcs, reward_processing_classes, tools, environment_factory, harness: As for `GRPOTrainer`.
    """

    def __init__(
        self,
        learner: Learner,
        reward_funcs: RewardSource | Sequence[RewardSource] | Task | None = None,
        *,
        reward_processing_classes: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        harness: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(learner, Learner):
            raise TypeError(f"`Rollouts` takes a `Learner`, not a {type(learner).__name__}.")
        if not isinstance(args := learner.args, SamplingConfig):
            raise TypeError(f"A {type(args).__name__} has no sampling options. Build the learner with a `GRPOConfig`.")
        if not isinstance(task := reward_funcs, Task):
            agent = build_agent(tools, environment_factory, harness, args)
            task = Task.build(learner.models, args, agent, task, reward_processing_classes, samples=True)
        pass_column(args, task.rewards.names)  # This raises unless it is clear which reward decides a pass.
        self.learner, self.args, self.task = learner, args, task
        self.completions = CompletionLog(args, learner.models.tokenizer, task.rewards.names, learner.log, learner.ranks)

    def sample(self, prompts: list[Prompt]) -> list[Group]:
        """Return a group of `num_generations` rewarded samples for each prompt. Every rank gets all the groups.

        A prompt's seed fixes its samples, so sampling it again from the same weights gives the same ones.
        """
        try:
            groups = self.sample_infos(prompts, self._group_size)
        except Exception:
            if "requests" in vars(self):
                self.requests.reset()  # Otherwise prefetched requests would raise the same error again.
            raise
        log_rollout(self.learner.metrics, groups, self.task.rewards.names)
        if self.args.max_staleness and any(groups):
            staleness = self.learner.version - min(info.version for group in groups for info in group)
            self.learner.metrics.extreme("sample/staleness_max", "max", staleness)
            if staleness > self.args.max_staleness:
                warnings.warn("Some samples are older than `max_staleness`. Submit fewer batches ahead.", stacklevel=2)
        return whole_groups(self.learner.ranks, groups)

    def submit(self, prompts: list[Prompt], oldest: int = 0) -> Sequence[Future[Sample]]:
        """Start this rank's share of the requests that a later `sample(prompts)` needs, and return their futures.

        Submitting the same prompts again returns the same futures. With `max_staleness` above 0, the requests stay
        open while the model trains. Otherwise they finish within this call. Thread-safe reward functions start in the
        background as the completions finish.

        A future's `result` runs the sampler until its completion has finished, and returns the sample without its
        reward. Unless vLLM servers sample, `concurrent.futures.wait` makes no progress. A future cannot be canceled.

        Args:
            oldest: The oldest policy version that a sample from a checkpoint may have. Trainers set this.
        """
        return self.requests.submit(self._own_requests(prompts, self._group_size), is_ahead=True, oldest=oldest)

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """Return one sample for each prompt on this rank, without rewards.

        An episode keeps its environment until `compute_rewards` has scored it, or until `sample` or `close` is called.
        """
        return self.requests.collect(prompts)

    def compute_rewards(self, samples: list[Sample], **keywords: Any) -> Tensor:
        """Return the rewards as `[samples, reward functions]`, with NaN where a function does not apply."""
        shared = {"trainer_state": self.learner.get_state(), "log_metric": self.learner.metrics.mean} | keywords
        return self.task.rewards(samples, self.learner.metrics, **shared)

    @property
    def fast_paths(self) -> FastPaths:
        """For each fast path of sampling, training and scoring, whether it is on, and if not, why."""
        return FastPaths(self.learner.fast_paths | self.sampler.fast_paths)

    def close(self) -> None:
        """Abandon open requests, close the environments, and shut the generation backend down."""
        self.stop()
        if "requests" in vars(self):
            self.requests.reset()
        if "sampler" in vars(self):
            self.sampler.close()

    # The rest is for Umbel's trainers and commands.

    @cached_property
    def sampler(self) -> Sampler:
        """The generation backend with its options. It is built on first use."""
        return Sampler(self.learner, self.args, sampling_context(self.learner.models, self.args))

    @cached_property
    def requests(self) -> Requests:
        """This rank's submitted requests."""
        return Requests(self.learner, self.sampler, self.task.episodes, self.task.rewards)

    def sample_infos(self, prompts: list[Prompt], size: int, hooks: Hooks | None = None) -> list[list[SampleInfo]]:
        """Sample and reward `size` completions of each prompt. The tokens stay on the rank that sampled them."""
        ranks, requests = self.learner.ranks, self._own_requests(prompts, size)
        share = ranks.share(range(len(prompts) * size))
        hooks = hooks or Hooks(self.generate, self.compute_rewards, change_samples=False)
        with self.sampler.session():
            self.sampler.sync(*prompts)
            answers = ranks.run(lambda: self._run_hooks(requests, hooks, has_share=bool(share)))
        self.requests.retire(() if self.sampler.is_evaluating else requests)

        pairs = zip(share, answers, strict=False)
        own = [SampleInfo.of(each, *divmod(number, size), ranks.rank) for number, answer in pairs for each in answer]
        groups: list[list[SampleInfo]] = [[] for _ in prompts]
        for info in gather_infos(ranks, own):
            groups[info.group].append(info)
        for group in groups:
            self._penalize(group)
        return groups

    def evaluate(
        self, rows: list[NumberedRow], size: int, progress: Callable[[range], Iterable[int]], hooks: Hooks | None = None
    ) -> list[list[SampleInfo]]:
        """Sample held-out rows. Every evaluation uses the same seeds, so its metrics change only with the policy."""
        args, encoder, groups = self.args, self.task.encoder.for_evaluation(), []
        seed = derive_seed(args.seed, "evaluation")
        with self.sampler.session(evaluates=True):
            for start in progress(range(0, len(rows), args.eval_rows_at_once)):
                batch = rows[start : start + args.eval_rows_at_once]
                prompts = [replace(encoder.encode(row, index), seed=derive_seed(seed, index)) for index, row in batch]
                groups += (more := self.sample_infos(prompts, size, hooks))
                for (_, row), prompt, group in zip(batch, prompts, more, strict=True):
                    for sample in released([info.sample for info in group if info.sample and prompt.images]):
                        sample.prompt = replace(sample.prompt, row=encoder.columns(encoder.read(row, prompt.index)))
        if args.pass_k:
            log_pass_rates(self.learner.metrics, tallies(groups, size, args, self.task.rewards.names), args.pass_k)
        return renumbered(groups)

    def stop(self) -> None:
        """Abandon open requests and close the environments and workers, but keep the generation backend."""
        if "requests" in vars(self):
            self.requests.close()
        if self.task.episodes:
            self.task.episodes.agent.close()
        if self.task.workers:
            self.task.workers.close()

    @property
    def _group_size(self) -> int:
        return getattr(self.args, "num_generations", 1)

    def _own_requests(self, prompts: list[Prompt], size: int) -> list[Prompt]:
        """Return this rank's requests.

        A rank without a share gets one request anyway, because the hooks may call collectives.
        """
        if not len(prompts) or not all(isinstance(each, Prompt) for each in prompts):
            raise TypeError(
                f"Expected a list of at least one `Prompt`, as from `Prompts.take`, but got {prompts!r:.80}."
            )
        prompts = [self.sampler.seeded(each) if isinstance(each.seed, Unset) else each for each in prompts]
        numbers = self.learner.ranks.share(range(len(prompts) * size))
        return [_request(prompts[number // size], number % size) for number in numbers or [0]]

    def _run_hooks(self, requests: list[Prompt], hooks: Hooks, has_share: bool) -> list[list[Sample]]:
        group_seeds = [each.group_seed or 0 for each in requests if has_share]
        learner, sampler, stopwatch = self.learner, self.sampler, self.learner.stopwatch
        overlaps = not (hooks.change_samples or self.args.max_staleness or sampler.is_evaluating)
        sampler.expect(requests)
        with seeded(requests[0].seed, "hooks"), self.task.rewards.holding_environments():
            with stopwatch.phase("sampling"):
                if overlaps and self.requests.rewards.functions and sampler.backend.has_stream:
                    self.requests.submit(requests, is_ahead=True)  # Rewards then overlap the rest of the sampling.
                answers = _as_answers(hooks.generate(requests), len(requests))
            samples = [sample for answer in answers for sample in answer]
            stopwatch.tokens["sampling"] += sum(int(sample.mask_array.sum()) for sample in samples)
            check_tokens(samples, vocabulary_size(learner.model), sampler.context, sampler.sampling.barred_id)
            for sample in samples:
                _set_version(sample, learner.version)
            with stopwatch.phase("rewarding"):
                seeds = [seed for seed, answer in zip(group_seeds, answers, strict=False) for _ in answer]
                self.task.rewards.judge_groups(samples, seeds, learner.ranks, learner.metrics)
                self._set_rewards(samples, hooks.compute_rewards(samples))
        self.requests.warn_of_dropped_masks(samples)
        return answers

    def _set_rewards(self, samples: list[Sample], result: Any) -> None:
        rewards = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
        rewards = rewards.unsqueeze(-1) if rewards.dim() == 1 else rewards
        weights = self.task.rewards.weights_for(rewards.size(-1))
        if samples and (rewards.shape != (len(samples), len(weights)) or rewards.isinf().any()):
            raise ValueError(
                f"`compute_rewards` must return finite rewards or NaN, as [{len(samples)} samples, {len(weights)} "
                f"reward functions]. Its result has the shape {list(rewards.shape)}."
            )
        rewards = self.task.rewards.unrounded(samples, rewards).clone()
        for index, sample in enumerate(samples):
            if sample.has_failed:
                rewards[index], sample.is_penalized = torch.nan, not sample.has_crashed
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
        for number, weight in enumerate(self.task.rewards.weights_for(len(failed[0].rewards)).tolist()):
            column = [info.rewards[number] for info in others]
            rewards.append(math.nan if others and all(map(math.isnan, column)) else penalty(column, weight))
        for info in failed:
            info.reward, info.rewards = total, tuple(rewards)
            if info.sample is not None:
                info.sample.reward, info.sample.rewards = info.reward, info.rewards


def _request(prompt: Prompt, member: int) -> Prompt:
    return replace(prompt, row=own_copy(prompt.row), seed=derive_seed(prompt.seed, member), group_seed=prompt.seed)


def _as_answers(result: Any, count: int) -> list[list[Sample]]:
    answers = [list(each) if isinstance(each, list | tuple) else [each] for each in result]
    samples = [sample for answer in answers for sample in answer]
    if len(answers) != count or not all(isinstance(s, Sample) for s in samples) or len(set(samples)) < len(samples):
        raise ValueError(
            f"`generate` must return a distinct `Sample`, or a list of them, for each of its {count} prompts, in order."
        )
    return answers


def _set_version(sample: Sample, version: int) -> None:
    """Give a new sample the current version, and a stale one its sampler's log-probabilities as `old_logprobs`."""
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
