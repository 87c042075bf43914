"""A request to a server, with the tokens that it drew before each change of the weights."""

from dataclasses import dataclass, field, replace

import numpy as np

from umbel.generation.vllm.common import VllmRequest
from umbel.types import Completion
from umbel.utils.seeds import derive_seed


@dataclass
class Draft:
    request: VllmRequest
    _ids: list[int] = field(default_factory=list)
    _logprobs: list[float] = field(default_factory=list)
    _versions: list[int] = field(default_factory=list)

    def rest(self) -> VllmRequest:
        """The request for the tokens that are still to come."""
        first, drawn = self.request, len(self._ids)
        if not drawn:
            return first
        sampling = replace(first.sampling, max_tokens=first.sampling.max_tokens - drawn)
        seed = derive_seed(first.seed, "from token", drawn) >> 1  # the same seed would repeat its random numbers
        return replace(first, ids=(*first.ids, *self._ids), seed=seed, sampling=sampling)

    def extend(self, part: Completion, version: int | None) -> Completion | None:
        """Returns the whole completion, if `part` ends it."""
        self._ids += part.ids
        self._logprobs += part.logprobs or ()
        self._versions += [] if version is None else [version] * part.length
        if not part.finished and len(self._ids) < self.request.sampling.max_tokens:
            return None
        versions = np.array(self._versions, np.int32) if len(self._versions) == len(self._ids) else None
        return Completion(tuple(self._ids), part.finished, tuple(self._logprobs), versions)
