"""The engine's public interface, which accepts requests at any time and returns futures."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from umbel.generation.engine.checks import EngineOptions, EngineProof
from umbel.generation.engine.decoding import Decoding
from umbel.generation.engine.draft_count import MAX_DRAFTS
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.rows import Request, Row
from umbel.generation.protocol import EngineError, Sampling
from umbel.generation.stream import Result, Stream, drain
from umbel.generation.waves import WaveBudget, cache_itemsize
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.images import require_reader
from umbel.modeling.target import Target
from umbel.modeling.traits import hard_length_limit
from umbel.modeling.vision import Vision, images_fault
from umbel.routes import Routes
from umbel.types import Completion, keyed
from umbel.utils.models import vocabulary_size


class Engine(Stream):
    """A decoding engine that samples from `model` with continuous batching and a paged KV cache.

    The compute dtype is that of the autocast that is active when the engine is created. Any thread may call the engine,
    but it has no thread of its own: it advances only while someone waits for a result or calls `step`. A completion
    depends only on its prompt and seed, up to rounding.

    Args:
        budget: The memory limit for the KV cache, a prefill and a step's logits. The default is
            `WaveBudget.for_model(model)`.
        max_rows: The maximum number of completions to decode in one step. The budget may allow fewer.
        proof: The `proof` of an earlier engine for the same model. Passing it skips the start-up checks.
        vision: The image processing settings, if requests may have images. It is ignored if you pass `proof`.
        num_draft_tokens: The number of draft tokens per step in speculative decoding. 0 turns it off. By default, the
            engine chooses the number for each batch. With `proof`, the default is the earlier engine's setting.
        kv_cache_dtype: "auto" stores the KV cache in the compute dtype, and "int8" in about half the memory of bf16.
            The default is "auto", or with `proof`, the earlier engine's setting.
        counts: A counter to which the engine adds its "preemptions", the "tokens" that its decoding steps sampled, and
            the "passes" that they took, where a step counts as one pass for each row.

    Raises:
        UnsupportedModelError: If the engine does not reproduce the model's own logits.
        ValueError: If the model cannot use the drafts or the int8 KV cache that you asked for.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        budget: WaveBudget | None = None,
        *,
        max_rows: int | None = None,
        proof: EngineProof | None = None,
        vision: Vision | None = None,
        num_draft_tokens: int | None = None,
        kv_cache_dtype: str | None = None,
        counts: Counter[str] | None = None,
    ) -> None:
        _check(sampling)
        options = _checked_options(num_draft_tokens, kv_cache_dtype, proof.options if proof else EngineOptions())
        if proof is not None and not (proof.covers(model, sampling) and options == proof.options):
            raise ValueError("`proof` was made for another model or teacher, or for other options. Leave it out.")
        if max_rows is not None and max_rows < 1:
            raise ValueError(f"`max_rows` is {max_rows}, but must be at least 1.")
        self._model, self._sampling, self._target = model, sampling, Target.of(model)
        self.proof = proof or EngineProof(model, sampling, self._target, vision, options)
        self.proof.check_int8_gap()
        self._kernels = self.proof.kernels_for(sampling)
        if self.proof.readers and sampling.barred_id is None:
            self._sampling = replace(sampling, barred_id=self.proof.readers[0].vision.token)
        if budget is None:
            budget = WaveBudget.for_model(model)
            if sampling.mixture:
                budget = budget.combined_with(WaveBudget.for_model(sampling.mixture.teacher))
        itemsize = cache_itemsize(model, self._target.precision or model.dtype, self._kernels.int8)
        limits = Limits.of(budget, self._target, itemsize, self.proof.slot_bytes)
        fitting = max(limits.tokens // (1 + (self._kernels.drafts or 0)), 1)
        self._limits = replace(limits, rows=min(limits.rows, max_rows or limits.rows, fitting))
        self._vocabulary = vocabulary_size(model)
        max_length = min(filter(None, (sampling.max_length, hard_length_limit(model))), default=None)
        self._sampling = replace(self._sampling, max_length=max_length)
        self._lock = threading.RLock()
        self._submitted: deque[tuple[Row, Result]] = deque()
        self._futures: dict[Row, Result] = {}
        self._ended: deque[tuple[Row, Result]] = deque()
        self._cancelling = threading.Event()
        self._decoding: Decoding | None = None
        self._is_closed = self._records_versions = False
        self.version, self.counts = 0, Counter[str]() if counts is None else counts

    @property
    def fast_paths(self) -> FastPaths:
        return self.proof.fast_paths

    def submit(self, request: Request) -> Future[Completion]:
        """Queue a request and return its future without waiting for a step. Cancel the future to abort the request."""
        if self._is_closed:
            raise EngineError("This engine has been closed. Make a new one.")
        future = Result(self.step, self._cancelling.set)
        self._submitted.append((self._row(request), future))
        return future

    def step(self) -> bool:
        """Admit new requests, decode a few tokens and resolve finished futures. Return False if there was no work."""
        with self._lock:
            try:
                self._accept_submitted()
                if has_work := bool(self._futures or self._ended):
                    self._advance()
            except BaseException as error:  # the KV cache may be half written, so no request can continue
                self._fail_all(error)
                raise
        self._finish_ended()
        return has_work

    def load_weights(self, version: int) -> None:
        """Switch to the model's current weights. Call this after every change to them.

        The KV cache is discarded, and unfinished requests continue under the new weights.
        """
        with self._lock:
            self.pause()
            self.resume(version)

    def pause(self) -> None:
        with self._lock:
            if self._decoding is not None:
                self._decoding.preempt_all()
            self._drop_decoding()
            for row in self._futures:
                row.record_version(self.version)

    def resume(self, version: int) -> None:
        self.version, self._records_versions = version, True

    def close(self) -> None:
        """Free the KV cache and the engine's copy of the weights. Unfinished requests fail with an `EngineError`."""
        with self._lock:
            self._is_closed = True
            self._fail_all(EngineError("The engine was closed before this request had finished."))

    def _row(self, request: Request) -> Row:
        ids = np.asarray(request.ids.tolist() if hasattr(request.ids, "tolist") else request.ids)
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise ValueError(f"A request's `ids` are {request.ids!r:.60}. Give a list of at least one token id.")
        reader = next(iter(self.proof.readers), None)
        if (reader or request.images) and (
            fault := images_fault(ids, request.images, require_reader(reader).vision.token)
        ):
            raise ValueError(f"A request {fault}")
        if not 0 <= ids.min() <= ids.max() < self._vocabulary:
            raise ValueError(
                f"A request has token ids from {ids.min()} to {ids.max()}, but the model knows only 0 to "
                f"{self._vocabulary - 1}. Use the model's own tokenizer, and no padding."
            )
        limit = self._sampling.limit_for(len(ids), request.max_tokens)
        if not isinstance(request.seed, int | np.integer) or not -(2**63) <= request.seed < 2**64:
            raise ValueError(f"A request's `seed` is {request.seed!r}, but must be a whole number of up to 64 bits.")
        self._sampling.check_grammar(request)
        matcher = request.grammar.matcher() if request.grammar else None
        return Row(keyed(ids, request.images).tolist(), int(request.seed), limit, tuple(request.images), matcher)

    def _accept_submitted(self) -> None:
        new = dict(self._submitted.popleft() for _ in range(len(self._submitted)))
        self._futures |= new
        if self._decoding is None and self._futures:
            self._decoding = Decoding(
                self._model, self._sampling, self._target, self._kernels, self._limits, self.proof.readers
            )
            new = self._futures  # including the rows that were running under earlier weights
        if self._decoding is not None:
            self._decoding.scheduler.waiting.extend(new)
            if self._cancelling.is_set():
                self._drop_cancelled(self._decoding)

    def _drop_cancelled(self, decoding: Decoding) -> None:
        self._cancelling.clear()
        for row in [row for row, future in self._futures.items() if future.cancelled()]:
            row.is_done = True
            self._futures.pop(row).set_running_or_notify_cancel()
        decoding.scheduler.retire(also_waiting=True)

    def _advance(self) -> None:
        if self._decoding is not None and self._futures:
            for row in self._decoding.advance():
                row.record_version(self.version)
                self._ended.append((row, self._futures.pop(row)))
            self.counts.update(self._decoding.counts, preemptions=self._decoding.scheduler.preemptions)
            self._decoding.counts.clear()
            self._decoding.scheduler.preemptions = 0

    def _finish_ended(self) -> None:
        for row, future in drain(self._ended):
            versions = np.array(row.versions, np.int32) if self._records_versions else None
            try:
                completion = self._sampling.completion(row.drawn, row.logprobs)
                allowed = row.matcher.recorded(completion.length) if row.matcher else None
                routes = () if row.experts is None else (Routes.of(row.ids, row.experts, row.prompt_length),)
                future.finish(replace(completion, versions=versions, allowed=allowed, routes=routes))
            except (FloatingPointError, ValueError) as error:
                future.finish(error)

    def _drop_decoding(self) -> None:
        if self._decoding is not None:
            self._decoding.close()
        self._decoding = None

    def _fail_all(self, error: BaseException) -> None:
        self._drop_decoding()
        futures = [*self._futures.values(), *(self._submitted.popleft()[1] for _ in range(len(self._submitted)))]
        self._futures = {}
        for future in futures:
            future.finish(error)


def _checked_options(drafts: int | None, kv_cache_dtype: str | None, default: EngineOptions) -> EngineOptions:
    if drafts is not None and (isinstance(drafts, bool) or drafts not in range(MAX_DRAFTS + 1)):
        raise ValueError(
            f"`num_draft_tokens` is {drafts!r}, but must be None or a whole number from 0 to {MAX_DRAFTS}."
        )
    if kv_cache_dtype not in (None, "auto", "int8"):
        raise ValueError(f"`kv_cache_dtype` is {kv_cache_dtype!r}, but Umbel's engine supports 'auto' and 'int8'.")
    is_int8 = default.int8 if kv_cache_dtype is None else kv_cache_dtype == "int8"
    return EngineOptions(default.drafts if drafts is None else int(drafts), is_int8, default.routing)


def _check(sampling: Sampling) -> None:
    if sampling.regex:
        raise ValueError("Umbel's engine does not support `regex`. Remove it, or sample with vLLM.")
    needs: dict[str, tuple[str, Callable[[Any], bool]]] = {
        "temperature": ("above 0. For the likeliest token, set `greedy=True`", lambda value: value > 0),
        "repetition_penalty": ("above 0", lambda value: value > 0),
        "top_k": ("a whole number. 0 turns it off", lambda value: isinstance(value, Integral)),
        "top_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
        "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
        "stop_ids": ("a tuple of token ids", lambda value: all(isinstance(each, Integral) for each in value)),
    }
    for name, (words, holds) in needs.items():
        with suppress(TypeError):
            if holds(getattr(sampling, name)):
                continue
        raise ValueError(f"`{name}` is {getattr(sampling, name)!r}, but must be {words}.")
