"""Synchronous rollouts: each is sampled by the current policy, when the one before it has been used up."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from umbel.data.rows import PLACE, is_stream
from umbel.rollouts.groups import Rollout, SampleInfo
from umbel.rollouts.metrics import is_flat, log_rollout
from umbel.rollouts.prompts import Prompts
from umbel.rollouts.rollouts import Rollouts, renumbered
from umbel.trainers.base.source import restored_on_error
from umbel.trainers.rollout.config import RolloutConfig
from umbel.trainers.rollout.sampled_source import RolloutShape, SampledSource
from umbel.trainers.rollout.schedule import Schedule, StepSamples
from umbel.utils.metrics import Metrics


class RolloutSource(SampledSource[StepSamples]):
    """`finish` gives rewarded groups their advantages."""

    _schedule: Schedule

    def __init__(
        self,
        dataset: Any,
        feed: Prompts,
        maker: Rollouts,
        finish: Callable[[list[list[SampleInfo]]], Rollout],
        args: RolloutConfig,
        metrics: Metrics,
    ) -> None:
        self._dataset, self.feed, self.maker, self._finish = dataset, feed, maker, finish
        self._args, self.metrics, self._ranks = args, metrics, maker.passes.ranks
        self.load_state_dict({})

    @property
    def batches_per_epoch(self) -> int | None:
        args = self._args
        if is_stream(self._dataset):
            return None
        return len(self._dataset) // args.prompts_per_rollout * args.batches_per_rollout * args.num_iterations

    @property
    def extra_batches(self) -> int:
        args = self._args
        return self.feed.extra_takes(args.prompts_per_rollout) * args.batches_per_rollout * args.num_iterations

    @property
    def shape(self) -> RolloutShape:
        args, schedule = self._args, self._schedule
        return RolloutShape(
            args.prompts_per_rollout, args.num_generations, schedule.parts * schedule.iterations, schedule.dealt
        )

    def finished_epochs(self) -> int:
        return self.feed.finished_epochs(None if self._schedule.rollout else self._args.prompts_per_rollout)

    def versions_in(self, data: StepSamples) -> list[int]:
        return [info.version for batch in data.batches for info in batch.infos]

    def take(self, version: int, batches: int) -> StepSamples:
        schedule, tokens = replace(self._schedule), self.tokens
        try:
            with restored_on_error(self.feed):
                return self._schedule.deal(batches, lambda: self._new_rollout(version))
        except Exception:
            self._schedule, self.tokens = schedule, tokens
            raise

    def state_dict(self) -> dict[str, Any]:
        state, rollout = self.feed.state_dict(), self._schedule.rollout
        state[PLACE]["dealt"] = self._schedule.dealt
        state[PLACE]["rollout"] = rollout and rollout.state_dict(self._ranks, self._args.should_save)
        return state | {"tokens": self.tokens}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        args, place = self._args, state.get(PLACE, {})
        self.feed.load_state_dict(state)
        self.tokens = state.get("tokens", 0)
        sizes = args.batches_per_rollout, args.num_iterations, args.num_generations, args.per_device_train_batch_size
        rollout = Rollout.from_state(place["rollout"], self._ranks) if place.get("rollout") else None
        self._schedule = Schedule(*sizes, place.get("dealt", 0), rollout)

    def _new_rollout(self, version: int) -> Rollout:
        args = self._args
        with self.maker.sampler.session():
            groups = self.maker.sample(self.feed.take(args.prompts_per_rollout), args.num_generations, version)
            sampled = list(groups)
            for _ in range(args.dynamic_sampling_max_rounds if args.dynamic_sampling else 0):
                if not (flat := [place for place, group in enumerate(groups) if is_flat(group)]):
                    break
                sampled += (more := self.maker.sample(self.feed.take_further(len(flat)), args.num_generations, version))
                for place, group in zip(flat, more, strict=True):
                    groups[place] = group
        rollout = self._finish(renumbered(groups))

        self.tokens += sum(info.length for group in sampled for info in group)
        log_rollout(self.metrics, sampled, self.maker.rewards.names)
        if args.dynamic_sampling:
            self.metrics.mean("dynamic_sampling/sampled_ratio", len(sampled) / len(groups))
        self.maker.completions.keep(rollout.groups)
        return rollout
