"""The generation backend for one or more vLLM servers, which share the prompts."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool

import torch
from transformers import PreTrainedModel

from umbel.generation.protocol import EngineError, GenerationBackend, Sampling
from umbel.generation.vllm.client import ServerClient
from umbel.generation.vllm.common import in_order, to_requests
from umbel.generation.vllm.server import TransferOptions, VllmServer
from umbel.generation.vllm.server_stream import ServerStream
from umbel.generation.vllm.weights import Weights, adapter_rank, adapts_tower, fingerprint, require_sendable
from umbel.modeling.replica import Replica
from umbel.modeling.routing import Routing
from umbel.modeling.vision import Vision
from umbel.types import Completion, Prompt
from umbel.utils.distributed import Ranks

_OPEN_REQUESTS = 512  # per stream; each needs a socket, and a process is often limited to 1024 open files


class VllmServers(GenerationBackend):
    """A generation backend that divides the prompts among vLLM servers.

    The main rank sends the weights, and each rank sends its own prompts.

    Attributes:
        dtypes: The compute dtype of each server.
    """

    name = "vLLM servers"
    renormalizes = True

    def __init__(
        self,
        model: PreTrainedModel,
        urls: Sequence[str],
        timeout: float,
        transfer: TransferOptions,
        ranks: Ranks,
        replica: Replica | None = None,
        vision: Vision | None = None,
        routing: Routing | None = None,
    ) -> None:
        require_sendable(model)
        self._trained = replica.source if replica else model
        self._ranks = ranks
        self._streams: weakref.WeakSet[ServerStream] = weakref.WeakSet()
        self._synced: str | None = None
        self._servers = [
            VllmServer(
                ServerClient(url, timeout), model, replace(transfer, port=transfer.port + number), bool(vision), routing
            )
            for number, url in enumerate(urls)
        ]
        infos = ranks.gather(lambda: [server.inspect() for server in self._servers if ranks.is_main])
        self.dtypes = [info.dtype for info in infos]
        self._lengths = {url: info.max_length for url, info in zip(urls, infos, strict=True)}
        # vLLM would ignore the parts of an adapter that apply to the vision tower.
        rank = None if transfer.kind == "nccl" or (vision and adapts_tower(model)) else adapter_rank(model)
        is_adapter = rank is not None and all(info.max_adapter_rank >= rank for info in infos)
        dtype = self.dtypes[0] if len(set(self.dtypes)) == 1 else torch.float32
        self._weights = Weights(model, dtype, replica, is_adapter, infos[0].checkpoint)

    def sync(self) -> Sequence[GenerationBackend]:
        current, is_main = fingerprint(self._trained, self._ranks), self._ranks.is_main
        if self._is_streaming:
            if current != self._synced:
                raise RuntimeError("The weights have changed while a stream samples. Call its `pause` before a sync.")
            return ()  # updating a restarted server now would hide that it has sampled with the wrong weights
        self._synced = current
        for server in self._servers:
            server.expect(current, self._weights)
        with self._weights.staged(keep=is_main):
            return [server for server in self._servers if is_main and server.update()]

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        requests, count = to_requests(prompts, sampling), len(self._servers)
        self._require_room(max((request.longest for request in requests), default=0))
        # Each rank starts at a different server. Otherwise ranks with one prompt each would all use the first.
        shares = [requests[(number - self._ranks.rank) % count :: count] for number in range(count)]
        with ThreadPool(count) as pool:
            pending = [pool.apply_async(s.answer, (share,)) for s, share in zip(self._servers, shares, strict=True)]
            answers = [answer for result in pending for answer in result.get()]
        return in_order([request for share in shares for request in share], answers)

    def stream(self, sampling: Sampling) -> ServerStream:
        max_open = _OPEN_REQUESTS // 2 if self._is_streaming else _OPEN_REQUESTS
        self._streams.add(stream := ServerStream(self._servers, sampling, self._require_room, self._ranks, max_open))
        return stream

    def close(self) -> None:
        for server in self._servers:
            server.close()

    @property
    def _is_streaming(self) -> bool:
        return any(stream.is_running for stream in self._streams)

    def _require_room(self, length: int) -> None:
        for url, limit in self._lengths.items():
            if length > limit:  # vLLM would silently stop early
                raise EngineError(
                    f"The vLLM server at {url} takes {limit} tokens, but a prompt and completion may have {length}. "
                    "Restart it with a larger `--max-model-len`, or lower `max_completion_length`."
                )
