"""The request format that colocated vLLM and vLLM servers share."""

import importlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.arrays import top_records
from umbel.generation.protocol import EngineError, Sampling
from umbel.modeling.routing import Routing
from umbel.routes import Routes
from umbel.types import Completion, Ids, Images, Prompt, keyed
from umbel.utils.seeds import derive_seed

Outcome: TypeAlias = list[Completion] | Exception

MISSING_VLLM = """vLLM is not installed. Add the `vllm` extra: in Umbel's folder, run `pip install ".[vllm]"`."""

_MIN_LOGPROB = -9999  # A server writes this in place of -inf.
_BARRED_BIAS = -1e9  # JSON has no infinity, but this logit bias gives probability 0 at any practical temperature


def import_vllm(module: str = "vllm") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != "vllm":
            raise
        raise ImportError(MISSING_VLLM) from error


@dataclass(frozen=True)
class VllmRequest:
    """One prompt, which is sent once for all of its completions.

    Attributes:
        indices: The positions of those completions in the list that `generate` returns.
        grammar: The source of the grammar that the completions must follow.
    """

    ids: Ids
    indices: list[int]
    seed: int
    sampling: Sampling
    images: Images = ()
    grammar: str | None = None

    @property
    def longest(self) -> int:
        """The maximum length of the prompt plus one completion."""
        return len(self.ids) + self.sampling.max_tokens

    @property
    def structured_outputs(self) -> dict[str, str] | None:
        if self.grammar:
            return {"grammar": self.grammar}
        return {"regex": self.sampling.regex} if self.sampling.regex else None

    def parameters(self) -> dict[str, Any]:
        """Return the sampling parameters, with names that both `SamplingParams` and the server accept.

        Every parameter is set, so that none of vLLM's defaults applies.
        """
        sampling = self.sampling
        return {
            "n": 1 if sampling.greedy else len(self.indices),  # vLLM rejects n > 1 for greedy decoding
            "seed": self.seed,
            "max_tokens": sampling.max_tokens,
            "temperature": 0.0 if sampling.greedy else sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "stop_token_ids": list(sampling.stop_ids),
            "ignore_eos": True,  # only our stop ids count
            "logprobs": sampling.top_logprobs,
            "logit_bias": None if sampling.barred_id is None else {sampling.barred_id: _BARRED_BIAS},
        }


def top_of(steps: Iterable[Mapping[int, float]], count: int) -> NDArray[Any] | None:
    """Return `Completion.top`, given the log-probability of each id that vLLM has listed at each position."""
    if not count:
        return None
    missing = [(0, -np.inf)] * count
    table = np.array([[*sorted(each.items(), key=lambda pair: -pair[1]), *missing][:count] for each in steps])
    ids, logprobs = table.reshape(-1, count, 2).transpose(2, 0, 1)
    return top_records(ids, np.where(logprobs > _MIN_LOGPROB, logprobs, -np.inf))


def with_routes(
    completion: Completion, request: VllmRequest, experts: NDArray[Any] | None, routing: Routing | None
) -> Completion:
    """Add vLLM's `routed_experts` to a completion. They start at the prompt's first token, and may end early."""
    if routing is None or experts is None or not len(experts):
        return completion
    if experts.ndim != 3 or experts.shape[1] <= routing.layers[-1] or experts.shape[2] != routing.top_k:
        raise EngineError(
            f"vLLM returned routes of shape {experts.shape}, but the model has at least {routing.layers[-1] + 1} "
            f"layers and uses {routing.top_k} experts for a token. Serve the model that you train."
        )
    keys = keyed([*request.ids, *completion.ids[:-1]], request.images)
    experts = experts[: len(keys), routing.layers]  # vLLM has a column for each dense layer too.
    # vLLM leaves zeros where it has captured nothing, which shows as a repeated expert.
    repeats = (np.diff(np.sort(experts)) == 0).any((1, 2))
    is_invalid = repeats | ((experts < 0) | (experts >= routing.experts)).any((1, 2))
    valid = experts[: np.append(is_invalid, True).argmax()].astype(routing.dtype)
    return replace(completion, routes=(Routes.of(keys, valid, len(request.ids)),))


def to_requests(prompts: Sequence[Prompt], sampling: Sampling) -> list[VllmRequest]:
    indices: dict[tuple[Ids, Images], list[int]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        indices[prompt.key].append(index)
    # vLLM adds each completion's index to the seed, and the sum must still fit in 63 bits.
    return [
        VllmRequest(ids, own, derive_seed(*(prompts[p].seed for p in own)) >> 1, sampling, images)
        for (ids, images), own in indices.items()
    ]


def in_order(requests: Sequence[VllmRequest], answers: Iterable[Sequence[Completion]]) -> list[Completion]:
    placed = {
        index: completion
        for request, completions in zip(requests, answers, strict=True)
        for index, completion in zip(request.indices, cycle(completions))
    }
    return [placed[index] for index in range(len(placed))]
