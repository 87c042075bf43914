"""Calling the user's reward functions on samples, with the same keyword arguments as in TRL."""

import inspect
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from umbel.config.sampling import SamplingConfig
from umbel.data.replies import reply_for_rewards
from umbel.episodes.agent import Agent
from umbel.episodes.driver import Driver
from umbel.episodes.threads import TrainersThread
from umbel.learning.adapters import load_reward_adapter
from umbel.rewards.calls import CallPolicy
from umbel.rewards.faults import FailureStreak, RewardError, caused_by, message_of
from umbel.rewards.judge_text import as_messages
from umbel.rewards.judges import GroupJudge, Judge
from umbel.rewards.models import RewardModel
from umbel.rewards.runner import (
    RewardBatch,
    RewardRunner,
    calls_at_once,
    is_thread_safe,
    runs_in_background,
)
from umbel.rewards.workers import Workers
from umbel.rollouts.metrics import TOTAL
from umbel.transcript import Transcript
from umbel.types import Sample
from umbel.utils.calls import thread_pool
from umbel.utils.copies import are_equal
from umbel.utils.distributed import Ranks
from umbel.utils.lists import as_list
from umbel.utils.metrics import Metrics

RewardSource: TypeAlias = str | nn.Module | Callable[..., Any]

_FAILED_BATCHES_TO_STOP = 3  # One call may cover a whole batch, so one failed batch can be a brief outage.


class KnownReward(NamedTuple):
    """The result of one reward function for one sample, computed in the background.

    Attributes:
        extras: The values that the function passed to `log_extra`.
        retries, logged: The number of retries of the call, and the values that it passed to `log_metric`. Only the
            first sample of a call holds these.
        error: The exception that made the call fail, if any.
    """

    value: float
    has_failed: bool
    extras: dict[str, Any]
    retries: int
    logged: list[tuple[str, float, float]]
    error: BaseException | None = None


class RewardFunctions:
    """The reward functions of a run.

    Attributes:
        names: The name of each function in the metrics. The rewards that come from the agent itself are last.
        given: The functions that the user passed, without the agent's rewards.
        group_judges: The indices of the functions that need a whole group, which `judge_groups` calls.
        known: For each sample that is about to be rewarded, a function that returns its background results by the
            reward function's index.
    """

    def __init__(
        self,
        sources: RewardSource | Sequence[RewardSource] | None,
        reward_tokenizers: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None,
        tokenizer: PreTrainedTokenizerBase,
        args: SamplingConfig,
        agent: Agent | None = None,
        workers: Workers | None = None,
    ) -> None:
        functions = as_list(sources)
        tokenizers = as_list(reward_tokenizers) or [None] * len(functions)
        _require_one_each("reward_processing_classes", tokenizers, functions)
        self._tokenizer, self._args, self._agent, self._given = tokenizer, args, agent, len(functions)
        agents = [_from_transcripts(name) for name in agent.reward_names] if agent else []
        self._listed_weights([*functions, *agents])
        functions = [_as_function(*pair, args) for pair in zip(functions, tokenizers, strict=True)] + agents
        self._runner = RewardRunner(functions)
        self.names, self.functions = self._runner.names, self._runner.functions
        self._listed, self._weights = [1.0] * len(functions), torch.ones(len(functions))
        self.given = self.functions[: self._given]
        self.known: dict[Sample, Callable[[], dict[int, KnownReward]]] = {}
        # The keys are weak, because a loop that calls `Rollouts.compute_rewards` itself never reads these values.
        self._unrounded: WeakKeyDictionary[Sample, Tensor] = WeakKeyDictionary()
        self._streaks = [FailureStreak(_FAILED_BATCHES_TO_STOP) for _ in functions]
        self._workers = workers
        for name, function in zip(self.names, self.given, strict=False):
            if workers and not _needs_main_process(function):
                workers.add(function, f"The reward function {name!r}")
        self.group_judges = [number for number, each in enumerate(self.given) if isinstance(each, GroupJudge)]
        self._judged: dict[Sample, dict[int, KnownReward]] = {}
        self._holds_environments = False
        self._check_judges()

    @property
    def policy(self) -> CallPolicy:
        return replace(self._args.reward_policy, workers=self._workers)

    @property
    def weights(self) -> Tensor:
        """The weight of each function in the total reward. Editing it in place updates `reward_weights` too."""
        if (listed := self._listed_weights(self.names)) != self._listed:
            self._listed, self._weights = listed, torch.tensor(listed)
        elif not torch.equal(self._weights, torch.tensor(listed)):
            self._listed, self._args.reward_weights = self._weights.tolist(), self._weights.tolist()
        return self._weights

    def weights_for(self, columns: int) -> Tensor:
        """Return the weights of the reward columns.

        Without reward functions, all of a hook's `columns` have weight 1.
        """
        return self.weights if self.names else torch.ones(columns)

    def __call__(self, samples: list[Sample], metrics: Metrics, **shared: Any) -> Tensor:
        """Return the rewards as `[samples, functions]` in fp32.

        Each function also gets the keyword arguments in `shared`.
        """
        table = torch.full((len(samples), len(self.names)), torch.nan, dtype=torch.float64)
        indices = [index for index, sample in enumerate(samples) if not sample.has_failed]
        if indices and self.names:
            table[indices] = self._run([samples[index] for index in indices], metrics, shared)
        self._unrounded.update(zip(samples, table, strict=True))
        if self._agent and not self._holds_environments:
            self._agent.release([sample.transcript for sample in samples if sample.transcript])
        return table.float()

    @contextmanager
    def holding_environments(self) -> Iterator[None]:
        """Keep the episodes' environments until this block ends, because hooks may compute rewards more than once."""
        self._holds_environments = True
        try:
            yield
        finally:
            self.known, self._judged, self._holds_environments = {}, {}, False
            if self._agent:
                self._agent.release(self._agent.delivered)

    def call_one(self, number: int, samples: list[Sample], shared: dict[str, Any]) -> list[KnownReward]:
        """Call one reward function, from any thread. Its metrics are logged at the step that uses these samples."""
        copies, logged = [replace(sample, extras={}) for sample in samples], Metrics(Ranks())
        batch = self._batch(copies, shared | {"log_metric": logged.mean})
        others = set(range(len(self.names))) - {number}
        with self._agent.gate.shared() if self._agent else nullcontext():
            values, errors, retries = self._runner.run(batch, self.policy, others)
        first, *rest = [
            KnownReward(value, index in errors[number], each.extras, 0, [], errors[number].get(index))
            for index, (value, each) in enumerate(zip(values[:, number].tolist(), copies, strict=True))
        ]
        return [first._replace(retries=retries[number], logged=logged.ratios()), *rest]

    def judge_groups(self, samples: list[Sample], seeds: Sequence[int], ranks: Ranks, metrics: Metrics) -> None:
        """Call the group judges, and keep their results for `__call__`. Every rank must call this together.

        A group may span ranks, so its messages go to one rank, and the results come back.

        Args:
            seeds: The seed of each sample's group. It is empty on a rank whose samples are only placeholders.
        """
        if not self.group_judges:
            return
        parcels: list[list[Any]] = [[] for _ in range(ranks.size)]
        for index, (sample, seed) in enumerate(zip(samples, seeds, strict=False)):
            if not sample.has_failed:
                chat = (
                    as_messages(sample.prompt.row["prompt"], "user"),
                    as_messages(self._completion(sample), "assistant"),
                )
                parcels[seed % ranks.size].append(((ranks.rank, index), sample.prompt.index, *chat, seed))
        received = [member for parcel in ranks.send(parcels) for member in parcel]
        results = dict(ranks.gather(lambda: self._call_group_judges(received, metrics) if received else []))
        unjudged = dict.fromkeys(self.group_judges, KnownReward(math.nan, False, {}, 0, []))
        self._judged = {sample: results.get((ranks.rank, index), unjudged) for index, sample in enumerate(samples)}

    def _call_group_judges(self, members: list[Any], metrics: Metrics) -> list[tuple[Any, dict[int, KnownReward]]]:
        keys, rows, prompts, completions, seeds = map(list, zip(*members, strict=True))
        columns = {"prompts": prompts, "completions": completions, "group_seeds": seeds}
        batch = RewardBatch(columns, lambda _: {"log_metric": metrics.mean}, rows)
        others = set(range(len(self.names))) - set(self.group_judges)
        values, errors, retries = self._runner.run(batch, replace(self.policy, batch_size=None), others)

        def known(index: int, number: int) -> KnownReward:
            error, retried = errors[number].get(index), 0 if index else retries[number]
            return KnownReward(values[index, number].item(), error is not None, {}, retried, [], error)

        return [(key, {each: known(index, each) for each in self.group_judges}) for index, key in enumerate(keys)]

    def _check_judges(self) -> None:
        args = self._args
        for name in (self.names[number] for number in self.group_judges):
            if args.pass_k and (len(self.names) == 1 or args.pass_reward in (name, TOTAL)):
                raise ValueError(
                    f"The group judge {name!r} only compares the completions of one prompt, so it cannot tell whether "
                    "one passes. Use a `RubricJudge`, or name another reward in `pass_reward`."
                )
            if min(getattr(args, "num_generations", 1), args.eval_group_size) < 2:
                raise ValueError(
                    f"The group judge {name!r} has nothing to compare in a group of one. Use a `RubricJudge`, or set "
                    "`num_generations` to at least 2, and likewise `num_generations_eval` if evaluation differs."
                )
        for function in self.given:
            if isinstance(function, Judge):
                function.check()

    def _listed_weights(self, functions: Sequence[Any]) -> list[float]:
        """Return a weight for each function. If the config leaves out the agent's own rewards, their weight is 1."""
        weights = [1.0] * self._given if self._args.reward_weights is None else self._args.reward_weights
        if len(weights) != len(functions):
            _require_one_each("reward_weights", weights, functions[: self._given])
        return [*map(float, weights), *[1.0] * (len(functions) - len(weights))]

    def _run(self, samples: list[Sample], metrics: Metrics, shared: dict[str, Any]) -> Tensor:
        policy = self.policy
        if self.group_judges and not all(sample in self._judged for sample in samples):
            raise ValueError(
                "A group judge scores only the samples that `generate` returned to a trainer or to `Rollouts.sample`. "
                "Pass those same objects to `compute_rewards`, or use a `RubricJudge`."
            )
        known = [self.known.pop(sample, dict)() | self._judged.get(sample, {}) for sample in samples]
        numbers = [number for number in range(self._given) if all(number in each for each in known)]
        values, errors, retries = self._runner.run(self._batch(samples, shared), policy, numbers)
        for number in numbers:
            column = [each[number] for each in known]
            values[:, number] = values.new_tensor([reward.value for reward in column])
            errors[number] = {index: each.error for index, each in enumerate(column) if each.error is not None}
            retries[number] = sum(reward.retries for reward in column)
            for sample, reward in zip(samples, column, strict=True):
                sample.extras |= reward.extras
                for record in reward.logged:
                    metrics.ratio(*record)
        for index, sample in enumerate(samples):
            own_errors = [each[index] for each in errors if index in each]
            sample.is_penalized = any(map(policy.penalizes, own_errors))
            if own_errors:
                # Otherwise the sum of the other functions would be taken for the whole reward.
                values[index] = torch.nan
        for name, failures, retried, streak in zip(self.names, errors, retries, self._streaks, strict=True):
            if policy.on_failure != "raise":
                metrics.ratio(f"rewards/{name}/failed_ratio", len(failures), len(samples))
            if policy.retries:
                metrics.ratio(f"rewards/{name}/retries", retried, 1)
            if streak.must_stop(len(failures), len(samples)):
                message = (
                    f"The reward function {name!r} failed on all of the last {streak.samples} completions, so the run "
                    "cannot learn. Fix the function or the service that it calls, and resume the run. On row "
                    f"{samples[0].prompt.index} it raised {type(failures[0]).__name__}: {message_of(failures[0]):.2000}"
                )
                raise caused_by(failures[0], RewardError(message))
        return values

    def unrounded(self, samples: list[Sample], rewards: Tensor) -> Tensor:
        """Return `rewards` in float64, with the functions' unrounded values wherever no hook has changed them."""
        exact, self._unrounded = self._unrounded, WeakKeyDictionary()
        if not samples or not all(sample in exact for sample in samples):
            return rewards.double()
        table = torch.stack([exact[sample] for sample in samples])
        return torch.where(table.float() == rewards, table, rewards)

    def _completion(self, sample: Sample) -> Any:
        if self._agent and sample.transcript:
            return self._agent.messages_for_rewards(sample.transcript)
        return reply_for_rewards(self._tokenizer, sample)

    def _batch(self, samples: list[Sample], shared: dict[str, Any]) -> RewardBatch:
        def shared_for(indices: Sequence[int]) -> dict[str, Any]:
            def log_extra(column: str, values: Sequence[Any]) -> None:
                if len(values) != len(indices):
                    raise ValueError(
                        f"`log_extra({column!r}, …)` needs {len(indices)} values, one for each completion."
                    )
                for index, value in zip(indices, values, strict=True):
                    samples[index].extras[column] = value

            of_episodes = self._agent.reward_keywords([samples[p].transcript for p in indices]) if self._agent else {}
            return shared | {"log_extra": log_extra} | of_episodes

        ours = {
            "prompts": [sample.prompt.row["prompt"] for sample in samples],
            "completions": list(map(self._completion, samples)),
            "completion_ids": [sample.completion.id_array.tolist() for sample in samples],
        }
        fields = [{**sample.prompt.row, **sample.extras} for sample in samples]
        names = dict.fromkeys(name for row in fields for name in row if name != "prompt")
        if clashes := [name for name in names if name in ours or name in shared_for(())]:
            raise ValueError(f"The column {clashes[0]!r} has the name of a keyword of reward functions. Rename it.")
        theirs = {name: [row.get(name) for row in fields] for name in names}
        return RewardBatch(ours | theirs, shared_for, [sample.prompt.index for sample in samples])


def _needs_main_process(function: Callable[..., Any]) -> bool:
    """Return whether the function uses live objects: a model, the trainer's thread or the episodes' environments."""
    is_model = isinstance(function, nn.Module)
    return is_model or not is_thread_safe(function) or "environments" in inspect.signature(function).parameters


def _from_transcripts(name: str) -> Callable[..., Any]:
    def reward(transcripts: list[Transcript | None]) -> list[Any]:
        return [transcript and transcript.rewards.get(name) for transcript in transcripts]

    reward.__name__ = name
    return reward


def _require_one_each(name: str, values: Sequence[Any], functions: Sequence[Any]) -> None:
    if len(values) != len(functions):
        raise ValueError(
            f"`{name}` has {len(values)} entries, but there are {len(functions)} reward functions. Give one for each, "
            "in the same order."
        )


def _as_function(source: Any, tokenizer: PreTrainedTokenizerBase | None, args: SamplingConfig) -> Callable[..., Any]:
    if isinstance(source, str) or (isinstance(source, nn.Module) and hasattr(source, "config")):
        reading = {"label": args.reward_model_label, "truncation": args.reward_model_truncation}
        batch_size, trust = args.per_device_train_batch_size, args.trust_remote_code
        adapted = load_reward_adapter(source, {"trust_remote_code": trust}) if isinstance(source, str) else None
        model, tokenizer = (adapted[0], tokenizer or adapted[1]) if adapted else (source, tokenizer)
        reward = RewardModel(model, tokenizer, batch_size, args.device, **reading, trust_remote_code=trust)  # type: ignore[arg-type]
        reward.__name__ = str(source).rstrip("/").rpartition("/")[2] if adapted else reward.__name__
        return reward
    if not callable(source):
        raise TypeError(f"`reward_funcs` holds {source!r:.80}. Give a function, a sequence classifier or its name.")
    return source


@dataclass(eq=False)
class EarlyReward:
    """The background reward calls that include one sample.

    Attributes:
        rewards: The results that have arrived so far, by the function's index.
    """

    sample: Future[Sample]
    rewards: dict[int, KnownReward] = field(default_factory=dict)
    calls: list[Future[None]] = field(default_factory=list)


class BackgroundRewards:
    """A scheduler that starts each reward call in a background thread as soon as its completions have finished.

    A call covers the same completions as it would in its own step: `reward_batch_size` consecutive ones, or all of a
    rank's share.

    Args:
        shared: A function that returns the keyword arguments that every call gets.
    """

    def __init__(self, rewards: RewardFunctions, args: SamplingConfig, shared: Callable[[], dict[str, Any]]) -> None:
        self._rewards, self._args, self._shared = rewards, args, shared
        self.names = rewards.names[: len(rewards.given)]
        self._pools: dict[int, ThreadPool] = {}
        self._lock, self._order, self._may_start = threading.Lock(), itertools.count(), True
        self._failure: tuple[int, Exception] | None = None

    @property
    def functions(self) -> list[int]:
        """The indices of the functions that may run in the background.

        With `max_staleness=0`, a function qualifies only if it would get partial batches and run in threads anyway.
        """
        policy, is_stale = self._rewards.policy, self._args.max_staleness > 0
        return [
            number
            for number, function in enumerate(self._rewards.given)
            if self._may_start and is_thread_safe(function) and number not in self._rewards.group_judges
            if is_stale or (policy.batch_size and runs_in_background(function, policy))
        ]

    def start(self, samples: list[EarlyReward]) -> None:
        """Schedule the calls for this rank's share of one rollout."""
        policy = self._rewards.policy
        size = policy.batch_size or len(samples)
        for number in self.functions:
            if number not in self._pools:
                self._pools[number] = thread_pool(calls_at_once(self._rewards.given[number], policy))
            for start in range(0, len(samples), size):
                if part := [each for each in samples[start : start + size] if number not in each.rewards]:
                    self._call_when_sampled(number, part)

    def has_all(self, early: EarlyReward) -> bool:
        needed = len(self._rewards.given) - len(self._rewards.group_judges)  # Group judges read no environment.
        return early.sample.result().has_failed or len(early.rewards) >= needed

    def offer(self, sample: Sample, early: EarlyReward) -> None:
        """Let `compute_rewards` use the background rewards for `sample`, unless a hook changes the sample first."""
        kept = early.sample.result()

        def rewards_now() -> dict[int, KnownReward]:
            has_same_tokens = sample.completion is kept.completion and sample.mask_array is kept.mask_array
            if has_same_tokens and not sample.extras and are_equal(sample.prompt.row, kept.prompt.row):
                Driver(TrainersThread()).wait(early.calls, "calls of reward functions")
                return early.rewards
            self._disable()
            return {}

        if early.rewards or early.calls:
            self._rewards.known[sample] = rewards_now

    def close(self) -> None:
        with self._lock:
            pools, self._pools, self._failure, self._may_start = self._pools, {}, None, True
        for pool in pools.values():
            pool.terminate()

    def _disable(self) -> None:
        if self._may_start:
            self._may_start = False
            warnings.warn(
                "A hook changes samples before they are rewarded, so the reward functions cannot start early. Change "
                "samples after `compute_rewards`.",
                stacklevel=2,
            )

    def _call_when_sampled(self, number: int, part: list[EarlyReward]) -> None:
        call, waiting, pool = Future[None](), {each.sample for each in part}, self._pools[number]
        order = next(self._order)

        def on_sampled(sample: Future[Sample]) -> None:
            with self._lock:
                waiting.remove(sample)
                if not waiting and self._pools.get(number) is pool:
                    work = partial(self._call, number, part, order)
                    pool.apply_async(work, callback=call.set_result, error_callback=call.set_exception)

        for each in part:
            each.calls.append(call)
            each.sample.add_done_callback(on_sampled)

    def _call(self, number: int, part: list[EarlyReward], order: int) -> None:
        # After an earlier call fails, the run will end before this call's step. Skip it, since a judge may cost money.
        if self._failure and self._failure[0] < order:
            raise self._failure[1]
        if not (part := [each for each in part if not each.sample.result().has_failed]):
            return
        try:
            rewards = self._rewards.call_one(number, [each.sample.result() for each in part], self._shared())
        except Exception as error:
            self._failure = order, error
            raise
        for each, reward in zip(part, rewards, strict=True):
            each.rewards[number] = reward
