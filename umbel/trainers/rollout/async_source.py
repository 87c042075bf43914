"""Asynchronous rollouts: each step trains on the prompts that it would have, but they were started steps earlier."""

import math
from collections.abc import Mapping
from typing import Any

from umbel.data.rows import PLACE
from umbel.trainers.base.source import Data, Source, restored_on_error
from umbel.trainers.rollout.ahead import Ahead
from umbel.trainers.rollout.sampled_source import SampledSource
from umbel.types import Prompt


class AsyncSource(Source[Data]):
    """Starts a rollout as soon as the last step that trains on it is at most `max_staleness` away.

    A step waits for its own rollout. So no sample passes the bound, and none is dropped or overtaken for being long.
    """

    can_save_after_error = True

    def __init__(self, inner: SampledSource[Data], ahead: Ahead) -> None:
        self._inner, self._ahead = inner, ahead

    @property
    def batches_per_epoch(self) -> int | None:
        return self._inner.batches_per_epoch

    @property
    def extra_batches(self) -> int:
        return self._inner.extra_batches

    def finished_epochs(self) -> int:
        return self._inner.finished_epochs()

    def take(self, version: int, batches: int) -> Data:
        inner, bound = self._inner, self._inner.maker.trainer.args.max_staleness
        with inner.maker.sampler.session():
            self._admit(version, bound)
            # Without staleness, only a checkpoint of a run that had some reserves more than this step's.
            rollouts = [each for n, each in enumerate(inner.feed.reserved()) if bound or not self._steps_until(n)[0]]
            shares = [inner.maker.requests(prompts, inner.shape.group_size) for prompts in rollouts]
            # The engine gets ahead by half the bound, so that those rewards overlap training. The rest keep it full.
            due, soon = (
                [each for n, share in enumerate(shares) if self._steps_until(n)[0] <= lead for each in share]
                for lead in (0, self._ahead.lead(bound))
            )
            if shares:
                inner.maker.passes.ranks.run(lambda: self._sample(rollouts[0], shares, soon, due))
            data = inner.take(version, batches)
        self._ahead.retire(due)
        if bound:
            staleness = [version - each for each in inner.versions_in(data)] or [0]
            inner.metrics.ratio("sample/staleness_mean", sum(staleness), len(staleness))
            inner.metrics.extreme("sample/staleness_max", "max", max(staleness))
        return data

    def state_dict(self) -> dict[str, Any]:
        state = self._inner.state_dict()
        state[PLACE]["finished"] = self._ahead.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._inner.load_state_dict(state)
        self._ahead.load_state_dict(state.get(PLACE, {}).get("finished", ()))

    def _sample(self, prompts: list[Prompt], shares: list[list[Prompt]], soon: list[Prompt], due: list[Prompt]) -> None:
        version, bound = self._inner.maker.trainer.state.global_step, self._inner.maker.trainer.args.max_staleness
        with self._ahead.running(prompts):
            for number, share in enumerate(shares):
                self._ahead.start(share, oldest=version + self._steps_until(number)[1] - bound)
            self._ahead.wait(soon, due)

    def _admit(self, version: int, bound: int) -> None:
        inner = self._inner
        with restored_on_error(inner.feed):
            while True:
                first, last = self._steps_until(inner.feed.reserved_count)
                if first and (last > bound or version + first >= inner.maker.trainer.state.max_steps):
                    return
                inner.feed.reserve(inner.shape.prompts)

    def _steps_until(self, number: int) -> tuple[int, int]:
        """From now to the first and to the last step that trains on a coming rollout. The next is number 0."""
        shape = self._inner.shape
        start = (math.ceil(shape.dealt / shape.batches) + number) * shape.batches
        now = self._step_of(shape.dealt)
        return self._step_of(start) - now, self._step_of(start + shape.batches - 1) - now

    def _step_of(self, batch: int) -> int:
        """An epoch's last step may be short."""
        size, epoch = self._inner.maker.trainer.args.gradient_accumulation_steps, self.batches_per_epoch
        return batch // size if epoch is None else batch // epoch * math.ceil(epoch / size) + batch % epoch // size
