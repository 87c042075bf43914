"""What vLLM in process and as a server have in common: how requests are put, and how answers are read."""

import importlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from types import ModuleType
from typing import Any, TypeAlias

from umbel.generation.protocol import Sampling
from umbel.types import Completion, Ids, Images, Prompt
from umbel.utils.seeds import derive_seed

Outcome: TypeAlias = list[Completion] | Exception

MISSING_VLLM = """vLLM is not installed. Add the `vllm` extra: in Umbel's folder, run `pip install ".[vllm]"`."""

_NEVER = -1e9  # JSON has no infinity. No temperature in use lifts this bias to a probability above 0.


def import_vllm(module: str = "vllm") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != "vllm":
            raise
        raise ImportError(MISSING_VLLM) from error


@dataclass(frozen=True)
class VllmRequest:
    """One prompt, sent once for all its completions.

    Attributes:
        places: Where those completions belong in the answer.
    """

    ids: Ids
    places: list[int]
    seed: int
    sampling: Sampling
    images: Images = ()

    @property
    def longest(self) -> int:
        """The most tokens in the prompt and a completion together."""
        return len(self.ids) + self.sampling.max_tokens

    def parameters(self) -> dict[str, Any]:
        """By the names that `SamplingParams` and the server share. Each is given, so that no default applies."""
        sampling = self.sampling
        return {
            "n": 1 if sampling.greedy else len(self.places),  # vLLM will not repeat itself
            "seed": self.seed,
            "max_tokens": sampling.max_tokens,
            "temperature": 0.0 if sampling.greedy else sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "stop_token_ids": list(sampling.stop_ids),
            "ignore_eos": True,  # only our stop ids count
            "logprobs": 0,
            "logit_bias": None if sampling.barred_id is None else {sampling.barred_id: _NEVER},
        }


def to_requests(prompts: Sequence[Prompt], sampling: Sampling) -> list[VllmRequest]:
    places: dict[tuple[Ids, Images], list[int]] = defaultdict(list)
    for place, prompt in enumerate(prompts):
        places[prompt.key].append(place)
    # vLLM adds each completion's number to the seed, and the sum must still fit 63 bits.
    return [
        VllmRequest(ids, own, derive_seed(*(prompts[p].seed for p in own)) >> 1, sampling, images)
        for (ids, images), own in places.items()
    ]


def in_order(requests: Sequence[VllmRequest], answers: Iterable[Sequence[Completion]]) -> list[Completion]:
    placed = {
        place: completion
        for request, completions in zip(requests, answers, strict=True)
        for place, completion in zip(request.places, cycle(completions))
    }
    return [placed[place] for place in range(len(placed))]
