"""A stream for the back ends that can only generate a whole batch at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from umbel.generation.engine.rows import Request
from umbel.generation.protocol import EngineError, Sampling
from umbel.generation.stream import Result, Stream
from umbel.types import Completion, Prompt

_LEAST_PATIENCE = 0.25


class Batches(Stream):
    """Each step generates for the requests that are waiting. It reads their whole prompts again.

    Args:
        generate: A back end's.
    """

    patience = _LEAST_PATIENCE

    def __init__(self, generate: Callable[[Sequence[Prompt], Sampling], list[Completion]], sampling: Sampling) -> None:
        self._generate, self._sampling = generate, sampling
        self._submitted: deque[tuple[Prompt, int, Result]] = deque()
        self._lock = threading.RLock()
        self._is_closed = False
        self._version: int | None = None

    def submit(self, request: Request) -> Future[Completion]:
        if self._is_closed:
            raise EngineError("This stream has been closed. Open a new one.")
        prompt = Prompt(request.ids, seed=request.seed, images=request.images)
        limit = self._sampling.limit_for(len(prompt.id_array), request.max_tokens)
        self._submitted.append((prompt, limit, future := Result(self.step)))
        return future

    def step(self) -> bool:
        with self._lock:
            taken = [self._submitted.popleft() for _ in range(len(self._submitted))]
            # The draws depend on the order, and that of their coming is chance.
            waiting = sorted((each for each in taken if not each[2].cancelled()), key=_order)
            began = time.monotonic()
            try:
                while waiting:
                    waiting = self._run_batch(waiting)
            except BaseException as error:
                for *_, future in waiting:
                    future.finish(error)
                raise
            if taken:
                self.patience = max((time.monotonic() - began) / 4, _LEAST_PATIENCE)
        return bool(taken)

    def pause(self) -> None:
        """No request is ever half done."""

    def resume(self, version: int) -> None:
        self._version = version

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._submitted:
                self._submitted.popleft()[2].finish(EngineError("The stream was closed before this request had run."))

    def _run_batch(self, waiting: list[tuple[Prompt, int, Result]]) -> list[tuple[Prompt, int, Result]]:
        """A batch has one limit, the largest. Returns the requests whose prompts leave no room for that."""
        most, context = max(limit for _, limit, _ in waiting), self._sampling.max_length
        fits = [context is None or len(prompt.id_array) + most <= context for prompt, *_ in waiting]
        batch = [each for each, does_fit in zip(waiting, fits, strict=True) if does_fit]
        completions = self._generate([prompt for prompt, *_ in batch], replace(self._sampling, max_tokens=most))
        for (_, limit, future), completion in zip(batch, completions, strict=True):
            kept = completion.first_tokens(limit) if completion.length > limit else completion
            versions = None if self._version is None else np.full(kept.length, self._version, np.int32)
            future.finish(replace(kept, versions=versions))
        return [each for each, does_fit in zip(waiting, fits, strict=True) if not does_fit]


def _order(entry: tuple[Prompt, int, Result]) -> tuple[bytes, int]:
    return entry[0].id_array.tobytes(), entry[0].seed
