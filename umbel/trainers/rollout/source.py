"""Which samples each optimizer step trains on, when a new rollout is due, and which rollouts to prefetch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import count, takewhile
from typing import Any

from umbel.data.rows import PLACE, is_stream
from umbel.rollouts.groups import Rollout, SampleInfo
from umbel.rollouts.prompts import Prompts
from umbel.rollouts.rollouts import Rollouts
from umbel.trainers.base.source import Source, restored_on_error


@dataclass(frozen=True)
class Batch:
    """The samples that answer `per_device_train_batch_size` consecutive requests."""

    rollout: Rollout
    infos: list[SampleInfo]


@dataclass(frozen=True)
class StepSamples:
    """The samples that one step trains on.

    Attributes:
        fresh: The rollouts that were sampled for this step.
        reused: The batches of those rollouts that later steps will train on.
    """

    batches: list[Batch]
    fresh: list[Rollout] = field(default_factory=list)
    reused: list[Batch] = field(default_factory=list)


@dataclass
class RolloutBuffer:
    """A buffer that hands out a rollout in `parts` equal parts, `iterations` times over, and then asks for the next.

    Groups stay together, so that their prompt is computed once.

    Attributes:
        prompts: The number of prompts in a rollout.
        group_size: The number of requests for each prompt.
        batch_size: The number of requests in a `Batch`. A part has one batch for each rank.
        assigned: The number of parts that have been handed out since training began.
        rollout: The rollout that has parts left, if any.
    """

    prompts: int
    group_size: int
    batch_size: int
    parts: int
    iterations: int = 1
    assigned: int = 0
    rollout: Rollout | None = None

    @property
    def parts_per_rollout(self) -> int:
        return self.parts * self.iterations

    def next_step(self, parts: int, refill: Callable[[], Rollout]) -> StepSamples:
        """Return the next `parts` parts. `refill` is called whenever a new rollout is needed."""
        batches, fresh = [], []
        for _ in range(parts):
            if self.rollout is None:
                fresh.append(refill())
            self.rollout = self.rollout or fresh[-1]
            batches += self._part(self.rollout, self.assigned)
            self.assigned += 1
            if not self._parts_left():
                self.rollout = None
        later = range(self.assigned, self.assigned + min(self._parts_left(), self.parts)) if fresh else ()
        return StepSamples(batches, fresh, [batch for number in later for batch in self._part(fresh[-1], number)])

    def _parts_left(self) -> int:
        return -self.assigned % self.parts_per_rollout

    def _part(self, rollout: Rollout, number: int) -> list[Batch]:
        size = len(rollout.groups) * self.group_size // self.parts
        first = number % self.parts * size
        batches = [Batch(rollout, []) for _ in range(size // self.batch_size)]
        for group in rollout.groups[first // self.group_size : (first + size - 1) // self.group_size + 1]:
            for info in group:
                if 0 <= (request := info.group * self.group_size + info.member - first) < size:
                    batches[request // self.batch_size].infos.append(info)
        return batches


class RolloutSource(Source[StepSamples]):
    """The source that gives each step its part of a rollout.

    A rollout is submitted as soon as the last step that trains on it is at most `max_staleness` steps away. Each step
    then waits for its own rollout, so no sample exceeds the bound, and none is dropped for being long.

    Args:
        next_rollout: A function that samples the rollout of the next prompts.

    Attributes:
        tokens: The number of prompt and completion tokens that have been sampled.
    """

    can_save_after_error = True

    def __init__(
        self, prompts: Prompts, rollouts: Rollouts, buffer: RolloutBuffer, next_rollout: Callable[[], Rollout]
    ) -> None:
        self._prompts, self._rollouts, self._buffer, self._next_rollout = prompts, rollouts, buffer, next_rollout
        self._args, self._learner = rollouts.args, rollouts.learner
        self.load_state_dict({})

    @property
    def batches_per_epoch(self) -> int | None:
        dataset, buffer = self._prompts.dataset, self._buffer
        return None if is_stream(dataset) else len(dataset) // buffer.prompts * buffer.parts_per_rollout

    @property
    def extra_batches(self) -> int:
        return self._prompts.extra_takes(self._buffer.prompts) * self._buffer.parts_per_rollout

    def finished_epochs(self) -> int:
        return self._prompts.finished_epochs(None if self._buffer.rollout else self._buffer.prompts)

    def take(self, version: int, batches: int) -> StepSamples:
        buffer = replace(self._buffer)  # If this step fails, a checkpoint stores the buffer as it was.
        with restored_on_error(self._prompts), self._rollouts.sampler.session():
            if self._args.max_staleness:
                self._prefetch(version)
            step = buffer.next_step(batches, refill=self._next_rollout)
        self._buffer = buffer
        self.tokens += sum(rollout.sampled_tokens for rollout in step.fresh)
        if self._args.max_staleness:
            staleness = [version - info.version for batch in step.batches for info in batch.infos] or [0]
            self._learner.metrics.ratio("sample/staleness_mean", sum(staleness), len(staleness))
            self._learner.metrics.extreme("sample/staleness_max", "max", max(staleness))
        return step

    def state_dict(self) -> dict[str, Any]:
        state, rollout, ranks = self._prompts.state_dict(), self._buffer.rollout, self._learner.ranks
        state[PLACE]["dealt"] = self._buffer.assigned
        state[PLACE]["rollout"] = rollout and rollout.state_dict(ranks, self._args.should_save)
        if self._args.max_staleness:
            state[PLACE]["finished"] = ranks.gather(self._rollouts.requests.finished)
        return state | {"tokens": self.tokens}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place = state.get(PLACE, {})
        self._prompts.load_state_dict(state)
        self._rollouts.requests.reset(place.get("finished", ()))
        self.tokens: int = state.get("tokens", 0)
        rollout = Rollout.from_state(place["rollout"], self._learner.ranks) if place.get("rollout") else None
        self._buffer = replace(self._buffer, assigned=place.get("dealt", 0), rollout=rollout)

    def for_other_batches(self, state: Mapping[str, Any], factor: Fraction) -> Mapping[str, Any] | None:
        if PLACE not in state:
            return state
        return {**state, PLACE: state[PLACE] | {"dealt": int(state[PLACE]["dealt"] * factor)}}

    def _prefetch(self, version: int) -> None:
        """Submit the rollouts that `max_staleness` allows, and wait for those that are needed soon."""
        rollouts, bound = self._rollouts, self._args.max_staleness
        steps_left = self._learner.get_state().max_steps - version

        def may_start(number: int) -> bool:
            first, last = self._steps_until(number)
            return not first or (last <= bound and first < steps_left)

        upcoming = self._prompts.upcoming(self._buffer.prompts, len(list(takewhile(may_start, count()))))

        def submit_and_wait() -> None:
            soon, due, lead = list[Any](), list[Any](), self._lead()
            rollouts.sampler.sync(*upcoming[0])
            for number, prompts in enumerate(upcoming):
                first, last = self._steps_until(number)
                futures = rollouts.submit(prompts, oldest=version + last - bound)
                soon += futures if first <= lead else []
                due += futures if first == 0 else []
            rollouts.requests.wait(soon, rewarded=due)
            rollouts.requests.log_idle_time()

        if upcoming:
            self._learner.ranks.run(submit_and_wait)

    def _lead(self) -> int:
        """Return how many steps ahead the rollouts must be finished before the model trains."""
        episodes, bound = self._rollouts.task.episodes, self._args.max_staleness
        if self._rollouts.sampler.is_remote:
            return 0
        # An open request would stall during training, and the harness's client could time out.
        if episodes and episodes.agent.has_deadlines:
            return bound
        return bound // 2  # The rewards of these rollouts overlap training, and later rollouts keep the batch full.

    def _steps_until(self, number: int) -> tuple[int, int]:
        """Return how far away the first and the last step of an upcoming rollout are. The next rollout is number 0."""
        assigned, parts = self._buffer.assigned, self._buffer.parts_per_rollout
        start, now = (math.ceil(assigned / parts) + number) * parts, self._step_of(assigned)
        return self._step_of(start) - now, self._step_of(start + parts - 1) - now

    def _step_of(self, part: int) -> int:
        """Return the step that trains on a part. An epoch's last step may have fewer parts than the others."""
        size, epoch = self._args.gradient_accumulation_steps, self.batches_per_epoch
        return part // size if epoch is None else part // epoch * math.ceil(epoch / size) + part % epoch // size
