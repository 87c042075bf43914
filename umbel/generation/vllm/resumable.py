"""A request to a server that can be interrupted for a weight sync and then continued."""

from dataclasses import dataclass, field, replace

import numpy as np

from umbel.generation.vllm.common import VllmRequest
from umbel.routes import Routes
from umbel.types import Completion
from umbel.utils.seeds import derive_seed


@dataclass
class ResumableRequest:
    """A request, with the tokens that the server has returned for it so far."""

    request: VllmRequest
    _ids: list[int] = field(default_factory=list)
    _logprobs: list[float] = field(default_factory=list)
    _versions: list[int] = field(default_factory=list)
    _routes: tuple[Routes, ...] = ()

    def rest(self) -> VllmRequest:
        """Return a request for the remaining tokens."""
        first, drawn = self.request, len(self._ids)
        if not drawn:
            return first
        sampling = replace(first.sampling, max_tokens=first.sampling.max_tokens - drawn)
        seed = derive_seed(first.seed, "from token", drawn) >> 1  # reusing the seed would repeat the random numbers
        return replace(first, ids=(*first.ids, *self._ids), seed=seed, sampling=sampling)

    def extend(self, part: Completion, version: int | None) -> Completion | None:
        """Append `part`. Return the whole completion if it is now finished, and None otherwise."""
        if self.request.grammar and not part.finished and part.length < self.request.sampling.max_tokens:
            return None  # vLLM cannot continue a grammar from the middle, so the request starts again.
        self._ids += part.ids
        self._routes += part.routes if part.length else ()
        self._logprobs += part.logprobs or ()
        self._versions += [] if version is None else [version] * part.length
        if not part.finished and len(self._ids) < self.request.sampling.max_tokens:
            return None
        versions = np.array(self._versions, np.int32) if len(self._versions) == len(self._ids) else None
        return Completion(tuple(self._ids), part.finished, tuple(self._logprobs), versions, routes=self._routes)
