"""Running colocated vLLM one engine step at a time."""

import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from umbel.generation.protocol import EngineError
from umbel.generation.vllm.common import VllmRequest, import_vllm, top_of, with_routes
from umbel.generation.vllm.cuda_stream import CudaStream
from umbel.generation.vllm.images import pil_images, prompt_mismatch, with_placeholders
from umbel.modeling.routing import Routing
from umbel.types import Completion


class Runner:
    """A thread-safe wrapper for vLLM's `LLMEngine`.

    A step advances the requests of all callers, so each result is kept until its own caller drops it.

    Args:
        engine: The `llm_engine` of a `vllm.LLM`.
        routing: The model's routing, if vLLM returns each token's experts.
    """

    def __init__(self, engine: Any, device: torch.device, stream: CudaStream, routing: Routing | None = None) -> None:
        self._engine = weakref.proxy(engine)  # so that closing the backend frees vLLM's memory
        self._device, self._stream, self._routing = device, stream, routing
        self._names = map(str, itertools.count())
        self._requests: dict[str, VllmRequest] = {}
        self._answers: dict[str, Any] = {}
        self._lock = threading.RLock()

    def require_room(self, length: int) -> None:
        if length > (limit := self._engine.model_config.max_model_len):  # vLLM would silently stop early
            raise EngineError(
                f"A prompt and its completion may need {length} tokens, but vLLM's cache holds {limit}. Raise "
                "`vllm_gpu_memory_utilization` or `generation_memory_gb`, or lower `max_completion_length`."
            )

    def run(self, requests: Sequence[VllmRequest]) -> list[list[Completion]]:
        self.require_room(max((request.longest for request in requests), default=0))
        names: list[str] = []
        try:
            for request in requests:
                names.append(self.add(request))
            for name in names:
                while not self.has_answered(name):
                    self.step()
            return list(map(self.read, names))
        finally:
            self.drop(names)

    def add(self, request: VllmRequest) -> str:
        """Add a request to vLLM, and return its request id."""
        kinds, structure = import_vllm("vllm.sampling_params"), request.structured_outputs
        parameters = kinds.SamplingParams(
            **request.parameters(),
            detokenize=False,
            structured_outputs=kinds.StructuredOutputsParams(**structure) if structure else None,
            output_kind=kinds.RequestOutputKind.FINAL_ONLY,
        )
        images = {"multi_modal_data": {"image": pil_images(request.images)}} if request.images else {}
        prompt = {"prompt_token_ids": with_placeholders(request.ids, request.images), **images}
        with self._isolated():
            (rendered,) = self._engine.renderer.render_cmpl([prompt])
            self._engine.add_request(name := next(self._names), rendered, parameters)
            self._requests[name] = request
        return name

    def step(self) -> None:
        with self._isolated():
            if self._engine.has_unfinished_requests():
                self._answers |= {answer.request_id: answer for answer in self._engine.step() if answer.finished}

    def has_answered(self, name: str) -> bool:
        return name in self._answers

    def read(self, name: str) -> list[Completion]:
        request, answer = self._requests[name], self._answers[name]
        if request.images and (mismatch := prompt_mismatch(request.ids, answer.prompt_token_ids)):
            raise EngineError(
                f"vLLM {mismatch} Remove any `mm_processor_kwargs` from `vllm_engine_kwargs`, and use a processor "
                "that is the same after `save_pretrained`. Otherwise try `vllm_model_impl='transformers'`, or "
                "turn `use_vllm` off."
            )

        def completion(output: Any) -> Completion:
            steps = zip(output.token_ids, output.logprobs, strict=True)
            listed = ({token: each.logprob for token, each in known.items()} for known in output.logprobs)
            top = top_of(listed, request.sampling.top_logprobs)
            bare = request.sampling.completion(output.token_ids, [known[token].logprob for token, known in steps], top)
            return with_routes(bare, request, getattr(output, "routed_experts", None), self._routing)

        return list(map(completion, answer.outputs))

    def drop(self, names: Iterable[str]) -> None:
        """Forget these requests, and abort those that are still running."""
        with self._lock:
            for name in names:
                del self._requests[name]
                if self._answers.pop(name, None) is None:
                    self._engine.abort_request([name])

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Run a call to vLLM without autocast, and restore torch's global generator, from which vLLM draws.

        The generators of Python and NumPy are not restored. vLLM does not use them, and tools in other threads do.
        """
        kind = self._device.type
        devices = [] if kind == "cpu" else [self._device]
        with (
            self._lock,
            self._stream.entered(),
            torch.random.fork_rng(devices, device_type=kind),
            torch.autocast(kind, enabled=False),
        ):
            yield
