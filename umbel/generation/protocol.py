"""The interface that every generation backend implements, and the sampling options that it takes."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from umbel.generation.engine.rows import Request
from umbel.generation.mixture import Mixture
from umbel.generation.stream import Result, Stream
from umbel.generation.waves import WaveBudget
from umbel.types import Completion, Prompt

MOST_TOP_LOGPROBS = 256
_MIN_PATIENCE = 0.25
NO_GRAMMARS = "this generation backend cannot follow a grammar. Sample with Umbel's engine or with vLLM"


@dataclass(frozen=True)
class Sampling:
    """The options for sampling completions. A model's own `generation_config` has no effect on them.

    Attributes:
        min_p_first: Whether min-p filtering comes before top-k and top-p, as in vLLM, or after them, as in
            transformers.
        mixture: A teacher to mix with the policy. Only Umbel's engine and `model.generate` support this.
        max_length: The maximum number of tokens in a prompt and its completion together. Only Umbel's engine and
            streams enforce it.
        barred_id: The image token, which is never sampled. Log-probabilities are normalized without it.
        top_logprobs: The number of likeliest tokens to report at each position, in `Completion.top`. Only Umbel's
            engine and vLLM report them.
        reports_filtered: Whether Umbel's engine normalizes its log-probabilities over the tokens that the filters keep,
            as vLLM always does. It then keeps at most `top_logprobs` tokens, even if more have equal logits.
    """

    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    greedy: bool = False
    regex: str | None = None
    min_p_first: bool = False
    mixture: Mixture | None = None
    max_length: int | None = None
    barred_id: int | None = None
    top_logprobs: int = 0
    reports_filtered: bool = False

    @property
    def reshapes(self) -> bool:
        """Whether a repetition penalty or top-k, top-p or min-p filtering changes the distribution."""
        return self.repetition_penalty != 1 or bool(self.cuts())

    @property
    def grammar_obstacle(self) -> str | None:
        """Why requests cannot have grammars under these options, or None if they can."""
        if self.mixture:
            return "a teacher is mixed into sampling. Set `teacher_mixed_alpha=0`"
        return "all completions must match a regex. Remove `vllm_structured_outputs_regex`" if self.regex else None

    def check_grammar(self, request: Request, obstacle: str | None = None) -> None:
        """Raise if the request has a grammar that these options, or the caller's `obstacle`, rule out."""
        if request.grammar and (obstacle := obstacle or self.grammar_obstacle):
            raise EngineError(f"A request has a JSON schema or must call a tool, but {obstacle}.")

    def processors(self) -> LogitsProcessorList:
        """Return the logits processors that turn a model's logits into those that are sampled from."""
        return LogitsProcessorList([*self.scalings(), *self.cuts()])

    def scalings(self) -> LogitsProcessorList:
        """Return the logits processors for the repetition penalty and the temperature."""
        steps = LogitsProcessorList()
        if self.repetition_penalty != 1:
            steps.append(RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        if self.temperature != 1:
            steps.append(TemperatureLogitsWarper(float(self.temperature)))
        return steps

    def cuts(self) -> LogitsProcessorList:
        """Return the logits processors for top-k, top-p and min-p filtering."""
        steps = LogitsProcessorList()
        if self.top_k > 0:
            steps.append(TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            steps.append(TopPLogitsWarper(self.top_p))
        if self.min_p > 0:
            steps.insert(0 if self.min_p_first else len(steps), MinPLogitsWarper(self.min_p))
        return steps

    def renormalized_logprobs(self, logits: Tensor, history: Tensor, tokens: Tensor) -> Tensor:
        """Return each token's log-probability after the penalty and filtering, given its logits and preceding ids."""
        scaled, tokens = self.scalings()(history, logits), tokens.unsqueeze(-1)
        # A sampled token passed the filters, even if rounding makes it fail them here.
        kept = self.cuts()(history, scaled).scatter(-1, tokens, scaled.gather(-1, tokens))
        return kept.log_softmax(-1).gather(-1, tokens).squeeze(-1)

    def limit_for(self, length: int, max_tokens: int | None) -> int:
        """Return the token limit of a request that asks for `max_tokens` after a prompt of `length` tokens."""
        limit = self.max_tokens if max_tokens is None else max_tokens
        if not isinstance(limit, Integral) or limit < 1:
            raise ValueError(f"A request's `max_tokens` is {limit!r}, but must be a whole number, at least 1.")
        if self.max_length is not None and (limit := min(limit, self.max_length - length)) < 1:
            raise ValueError(
                f"A prompt has {length} tokens, but the limit with its completion is {self.max_length}. Shorten it."
            )
        return int(limit)

    def completion(self, ids: Sequence[int], logprobs: Sequence[float], top: NDArray[Any] | None = None) -> Completion:
        """Return the completion that ends with the first stop token in `ids`, or has all of `ids` if there is none."""
        stop = next((index for index, token in enumerate(ids) if token in self.stop_ids), None)
        length = len(ids) if stop is None else stop + 1
        if any(map(math.isnan, logprobs[:length])):
            raise FloatingPointError(
                "The model's logits were not finite while sampling. Its weights have probably diverged: resume from "
                "an earlier checkpoint with a lower `learning_rate`, or use bf16 rather than fp16."
            )
        top = None if top is None else top[:length]
        return Completion(tuple(ids[:length]), stop is not None, tuple(logprobs[:length]), top=top)


class EngineError(RuntimeError):
    """The error for a generation backend that is unreachable, is misconfigured, or lacks the trained weights."""


class GenerationBackend:
    """A source of completions, which takes and returns token ids.

    A backend defines `stream`, `generate` or both, and each defaults to a thin layer over the other. A backend must
    leave the trained model and the global random generators unchanged.

    Attributes:
        name: The backend's name in messages.
        renormalizes: Whether its log-probabilities include the repetition penalty and top-k, top-p and min-p filtering,
            and not only the temperature.
        stale_remedy: The advice to show if it disagrees with the trained model just after a weight sync.
        budget: The memory that it may use, if it samples in this process. A change applies from the next call.
        counts: The `counts` of Umbel's engine, or None for another backend.
    """

    name: str
    renormalizes = False
    stale_remedy = ""
    budget: WaveBudget | None = None
    counts: Counter[str] | None = None

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        """Return one completion for each prompt, in order. To get several, repeat a prompt with other seeds."""
        with self.stream(sampling) as stream:
            futures = [stream.submit(Request.of(prompt)) for prompt in prompts]
            return [future.result() for future in futures]

    def stream(self, sampling: Sampling) -> Stream:
        """Open a stream that takes requests at any time."""
        return Batches(self.generate, sampling)

    @property
    def has_stream(self) -> bool:
        """Whether the backend has a stream of its own, in which a request can finish before the others."""
        return type(self).stream is not GenerationBackend.stream

    @property
    def prefers_batches(self) -> bool:
        """Whether the backend has a `generate` of its own, which is faster than its stream for a whole batch."""
        return type(self).generate is not GenerationBackend.generate

    def sync(self) -> Sequence["GenerationBackend"]:
        """Prepare to generate from the model's current weights. Every rank calls this together.

        Returns:
            The backends to which this rank has just sent weights, so that the caller can check each of them.
        """
        return ()

    def rest(self) -> None:
        """Free memory for training until the next `sync`."""

    def close(self) -> None:
        """Shut the backend down and free all its resources."""


class Batches(Stream):
    """The stream of a backend that can only generate whole batches. Each step runs all the waiting requests.

    Args:
        generate: The backend's `generate` method.
        keeps_order: Whether requests arrive in a fixed order. If not, each batch is sorted, so that runs are
            reproducible.
    """

    patience = _MIN_PATIENCE

    def __init__(
        self,
        generate: Callable[[Sequence[Prompt], Sampling], list[Completion]],
        sampling: Sampling,
        keeps_order: bool = False,
    ) -> None:
        self._generate, self._sampling, self._keeps_order = generate, sampling, keeps_order
        self._submitted: deque[tuple[Prompt, int, Result]] = deque()
        self._lock = threading.RLock()
        self._is_closed = False
        self._version: int | None = None

    def submit(self, request: Request) -> Future[Completion]:
        if self._is_closed:
            raise EngineError("This stream has been closed. Open a new one.")
        self._sampling.check_grammar(request, NO_GRAMMARS)
        prompt = Prompt(request.ids, seed=request.seed, images=request.images)
        limit = self._sampling.limit_for(len(prompt.id_array), request.max_tokens)
        self._submitted.append((prompt, limit, future := Result(self.step)))
        return future

    def step(self) -> bool:
        with self._lock:
            taken = [self._submitted.popleft() for _ in range(len(self._submitted))]
            waiting = [each for each in taken if not each[2].cancelled()]
            waiting = waiting if self._keeps_order else sorted(waiting, key=_order)
            began = time.monotonic()
            try:
                while waiting:
                    waiting = self._run_batch(waiting)
            except BaseException as error:
                for *_, future in waiting:
                    future.finish(error)
                raise
            if taken:
                self.patience = max((time.monotonic() - began) / 4, _MIN_PATIENCE)
        return bool(taken)

    def pause(self) -> None:
        """Do nothing, because no request is ever partly done between steps."""

    def resume(self, version: int) -> None:
        self._version = version

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._submitted:
                self._submitted.popleft()[2].finish(EngineError("The stream was closed before this request had run."))

    def _run_batch(self, waiting: list[tuple[Prompt, int, Result]]) -> list[tuple[Prompt, int, Result]]:
        """Run one batch with the largest token limit, and return the requests whose prompts leave no room for it."""
        max_tokens, context = max(limit for _, limit, _ in waiting), self._sampling.max_length
        fits = [context is None or len(prompt.id_array) + max_tokens <= context for prompt, *_ in waiting]
        batch = [each for each, does_fit in zip(waiting, fits, strict=True) if does_fit]
        completions = self._generate([prompt for prompt, *_ in batch], replace(self._sampling, max_tokens=max_tokens))
        for (_, limit, future), completion in zip(batch, completions, strict=True):
            kept = completion.first_tokens(limit) if completion.length > limit else completion
            versions = None if self._version is None else np.full(kept.length, self._version, np.int32)
            future.finish(replace(kept, versions=versions))
        return [each for each, does_fit in zip(waiting, fits, strict=True) if not does_fit]


def _order(entry: tuple[Prompt, int, Result]) -> tuple[bytes, int]:
    return entry[0].id_array.tobytes(), entry[0].seed
