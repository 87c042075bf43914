"""One vLLM server: checking that it matches the model, keeping its weights current, and sampling from it."""

import asyncio
import base64
import io
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, PreTrainedModel

from umbel.generation.protocol import MOST_TOP_LOGPROBS, GenerationBackend, Sampling
from umbel.generation.vllm.client import START_COMMAND, TOKENS_FLAG, ServerClient, UnavailableError, run_in_background
from umbel.generation.vllm.common import VllmRequest, in_order, to_requests, top_of, with_routes
from umbel.generation.vllm.images import data_url, pil_images, prompt_mismatch, with_placeholders
from umbel.generation.vllm.served import ServedCheckpoint
from umbel.generation.vllm.transfer import ADAPTER_NAME, FolderTransfer, NcclTransfer, Transfer
from umbel.generation.vllm.weights import Weights
from umbel.generation.vllm.worker import WORKER_EXTENSION
from umbel.modeling.routing import Routing
from umbel.types import Completion, Prompt

TransferKind: TypeAlias = Literal["auto", "nccl", "folder"]
_Json: TypeAlias = dict[str, Any]

_TOKENS_ROUTE = "/inference/v1/generate"
_OPEN_REQUESTS = 128
_RETRY_SECONDS = 0.2
_NEEDED_FLAGS = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm"}
_RETURNS_ROUTES = "enable_return_routed_experts"
_SHAPE = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def serve_flags() -> list[str]:
    """Return the flags that `vllm serve` needs on this machine so that a trainer can use it."""
    flags = [word for name, value in _NEEDED_FLAGS.items() for word in (_flag(name), value)] + [TOKENS_FLAG]
    flags += ["--max-logprobs", str(MOST_TOP_LOGPROBS)]
    if torch.cuda.is_available():
        # By default, the KV cache would take the memory that the incoming weights need.
        return [*flags, "--weight-transfer-config", '{"backend":"nccl"}', "--gpu-memory-utilization", "0.9"]
    # On a CPU, vLLM crashes when it prefills a seeded request in chunks.
    return [*flags, "--worker-extension-cls", WORKER_EXTENSION, "--no-enable-chunked-prefill"]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _routed_experts(choice: _Json) -> NDArray[Any] | None:
    encoded = choice.get("routed_experts")
    return np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False) if encoded else None


@dataclass(frozen=True)
class TransferOptions:
    kind: TransferKind
    folder: Path
    port: int


class ServerInfo(NamedTuple):
    """The settings of a server that the trainer has to respect.

    Attributes:
        max_adapter_rank: The largest LoRA rank that the server accepts, or 0 if it accepts no adapters.
        checkpoint: The served checkpoint, if the trained model is only its language model.
    """

    dtype: torch.dtype
    max_adapter_rank: int
    max_length: int
    checkpoint: ServedCheckpoint | None


class VllmServer(GenerationBackend):
    """A generation backend for one vLLM server.

    The server stores the fingerprint of its weights, so the trainer can detect a restart or another trainer's sync.
    """

    renormalizes = True
    stale_remedy = (
        f"Restart it with {START_COMMAND} for the model that you train. On a CPU, plain `vllm serve` keeps the old "
        "output head of a model with tied embeddings."
    )

    def __init__(
        self,
        client: ServerClient,
        model: PreTrainedModel,
        options: TransferOptions,
        reads_images: bool = False,
        routing: Routing | None = None,
    ) -> None:
        self.name = f"The vLLM server at {client.url}"
        self._expected: str | None = None
        self._weights: Any = None
        self._client = client
        self._model = model
        self._options = options
        self._reads_images = reads_images
        self._routing = routing
        self._transfer: Transfer | None = None
        self._sent: str | None = None
        self._config: dict[str, Any] = {}

    def inspect(self) -> ServerInfo:
        """Return the server's settings. Raise unless it is up, has the needed flags and serves this architecture."""
        self._client.wait_until_up()
        self._config = self._client.call("/server_info?config_format=json")["vllm_config"]
        served = self._config["model_config"]
        if wrong := [f"{_flag(name)} {value}" for name, value in _NEEDED_FLAGS.items() if served[name] != value]:
            raise self._client.error(f"was started without `{' '.join(wrong)}`. Restart it with {START_COMMAND}.")
        if self._options.kind == "nccl" and not self._offers_nccl():
            raise self._client.error(
                """was started without `--weight-transfer-config '{"backend":"nccl"}'`. Restart it with """
                f"{START_COMMAND}, or set `vllm_weight_transfer='folder'`."
            )
        # vLLM has moved this setting from one config to another.
        if self._routing and not (served | self._config.get("aux_output_config", {})).get(_RETURNS_ROUTES):
            raise self._client.error(
                f"was started without `{_flag(_RETURNS_ROUTES)}`, which `routing_replay` needs. Restart it with that."
            )
        larger = self._larger_checkpoint(served["model"], served["revision"])
        if self._reads_images:
            self._require_images(served["multimodal_config"])
        lora = self._config["lora_config"] or {}
        dtype = getattr(torch, served["dtype"].removeprefix("torch."))
        return ServerInfo(dtype, lora.get("max_lora_rank", 0), served["max_model_len"], larger)

    def expect(self, fingerprint: str, weights: Weights) -> None:
        """Set the weights that the server must hold from now on."""
        self._expected, self._weights = fingerprint, weights

    def update(self) -> bool:
        """Send the weights unless the server already has them, and return whether they were sent."""
        self._client.wait_until_up()
        held = self._weight_version()
        if held == self._expected == self._sent:
            return False
        if held != self._sent or self._transfer is None:  # this is the first sync, or the server has restarted
            self.inspect()
            self._client.call("/resume", {})  # an earlier run may have left the server paused
            self._transfer = self._connect(self._weights)

        self._set_weight_version("umbel-incomplete")
        self._transfer.send()
        if self._config["parallel_config"]["worker_extension_cls"] == WORKER_EXTENSION and not self._weights.is_adapter:
            self._client.call("/collective_rpc", {"method": "repack_head"})
        self._reset_prefix_cache()
        if self._config["model_config"]["multimodal_config"]:
            self._client.send("/reset_encoder_cache", {})  # it holds image embeddings from the old weights
            self._client.send("/reset_mm_cache", {})
        self._set_weight_version(self._expected)
        return True

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        requests = to_requests(prompts, sampling)
        return in_order(requests, self.answer(requests))

    def answer(self, requests: Sequence[VllmRequest]) -> list[list[Completion]]:
        semaphore = asyncio.Semaphore(_OPEN_REQUESTS)
        futures = [self.submit(request, semaphore) for request in requests]
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            for future in reversed(futures):  # newest first, so that no queued request starts in a freed slot
                future.cancel()
        self.require_same_weights()
        return [future.result() for future in futures]

    def submit(
        self, request: VllmRequest, semaphore: asyncio.Semaphore, is_paused: Callable[[], bool] = lambda: False
    ) -> Future[list[Completion]]:
        """Send a request in the background. Cancelling the future aborts the request.

        Args:
            semaphore: Limits how many requests are open at the server.
            is_paused: While this returns True, a request that the server aborts returns its tokens so far, and one
                that has not started returns no tokens. At any other time, an abort is an error.
        """

        async def run() -> list[Completion]:
            async with semaphore:
                return await self._client.with_watchdog(self._complete_when_available(is_paused, request))

        return run_in_background(run())

    def interrupt(self, began: float) -> None:
        """Abort every request that the server has received.

        Args:
            began: The `time.monotonic()` of the caller's first attempt. The timeout counts from then.
        """
        if time.monotonic() > began + self._client.timeout:
            raise self._client.too_slow("aborting its requests")
        # The weight sync clears the caches. Clearing them here could drop the image of a request that is in transit.
        self._client.call("/pause?mode=abort&clear_cache=false", {})
        self._client.call("/resume", {})

    def require_same_weights(self) -> None:
        if self._weight_version() != self._expected:
            raise self._client.error(
                "changed its weights while it sampled: it was restarted, or another trainer uses it. Give each run "
                "servers of its own, and resume from a checkpoint."
            )

    def close(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer is not None:
            transfer.close()

    async def _complete_when_available(self, is_paused: Callable[[], bool], request: VllmRequest) -> list[Completion]:
        """Retry a request while the server refuses it with status 503, as vLLM does between `/pause` and `/resume`."""
        deadline = time.monotonic() + self._client.timeout
        while not is_paused():
            try:
                return await self._complete(is_paused, request)
            except UnavailableError:
                if is_paused():
                    break
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
        return [request.sampling.completion([], [])]  # the stream sends it again after the weight sync

    async def _complete(self, is_paused: Callable[[], bool], request: VllmRequest) -> list[Completion]:
        parameters, sampling = request.parameters(), request.sampling
        parameters |= {"structured_outputs": request.structured_outputs} if request.structured_outputs else {}
        body = {"return_token_ids": True} | ({"model": ADAPTER_NAME} if self._weights.is_adapter else {})
        # `/v1/completions` takes no images, and clamps a logit bias to -100.
        ask = self._ask_with_images if request.images or sampling.barred_id is not None else self._ask
        choices = await ask(request, parameters, body)
        endings = {"stop", "length", "abort"} if is_paused() else {"stop", "length"}
        if unfinished := {choice["finish_reason"] for choice in choices} - endings:
            raise self._client.error(f"did not finish a completion ({unfinished.pop()}). See its log, and restart it.")
        if any(each["finish_reason"] == "length" and len(each["token_ids"]) < sampling.max_tokens for each in choices):
            raise self._client.error("truncated a completion. Restart it with a larger `--max-model-len`.")
        ordered = sorted(choices, key=lambda choice: choice["index"])

        def completion(choice: _Json) -> Completion:
            listed = ({int(name.removeprefix("token_id:")): step[name] for name in step} for step in choice["top"])
            bare = sampling.completion(choice["token_ids"], choice["logprobs"], top_of(listed, sampling.top_logprobs))
            return with_routes(bare, request, _routed_experts(choice), self._routing) if self._routing else bare

        return list(map(completion, ordered))

    async def _ask(self, request: VllmRequest, parameters: _Json, body: _Json) -> list[_Json]:
        body = body | parameters | {"prompt": request.ids, "return_tokens_as_token_ids": True}
        choices = (await self._client.call_async("/v1/completions", body))["choices"]
        listed = ((choice, choice["logprobs"]) for choice in choices)
        return [
            choice | {"logprobs": each["token_logprobs"], "top": each.get("top_logprobs") or ()}
            for choice, each in listed
        ]

    async def _ask_with_images(self, request: VllmRequest, parameters: _Json, body: _Json) -> list[_Json]:
        urls = [await asyncio.to_thread(data_url, image) for image in pil_images(request.images)]
        body = body | {
            "token_ids": with_placeholders(request.ids, request.images),
            "content_parts": [{"type": "image_url", "url": url} for url in urls],
            "sampling_params": parameters | {"detokenize": False},
        }
        answer = await self._client.call_async(_TOKENS_ROUTE, body)
        if mismatch := prompt_mismatch(request.ids, answer["prompt_token_ids"]):
            raise self._client.error(
                f"{mismatch} Give it the trainer's processor: serve a folder to which the model and that processor "
                "were saved, or pass the same settings with `--mm-processor-kwargs`."
            )

        def read(steps: list[_Json]) -> _Json:
            top = ({each["token"]: each["logprob"] for each in step["top_logprobs"]} for step in steps)
            return {"logprobs": [step["logprob"] for step in steps], "top": top}

        return [choice | read(choice["logprobs"]["content"]) for choice in answer["choices"]]

    def _require_images(self, settings: _Json | None) -> None:
        limit = ((settings or {}).get("limit_per_prompt") or {}).get("image") or {}
        if not settings or settings["language_model_only"] or limit.get("count") == 0:
            raise self._client.error(
                "takes no images, but the rows have some. Restart it on the checkpoint with the vision tower, without "
                "`--language-model-only` or a `--limit-mm-per-prompt` of 0."
            )

    def _larger_checkpoint(self, name: str, revision: str | None) -> ServedCheckpoint | None:
        """Return the served checkpoint if the trained model is only its language model.

        Raise if the server has a different architecture.
        """
        try:
            whole = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        except (OSError, ValueError):
            # Only the server can read this checkpoint. A wrong model will fail the first sync or the check after it.
            return None
        theirs, ours = whole.get_text_config(), self._model.config.get_text_config()
        for key in _SHAPE:
            if (served := getattr(theirs, key, None)) != (trained := getattr(ours, key, None)):
                raise self._client.error(
                    f"serves another model, {name!r}: its {key} is {served!r}, and the trained one's is {trained!r}. "
                    "Restart it with the model that you train."
                )
        return ServedCheckpoint(name, revision) if theirs is not whole and ours is self._model.config else None

    def _offers_nccl(self) -> bool:
        return (self._config["weight_transfer_config"] or {}).get("backend") == "nccl"

    def _connect(self, weights: Weights) -> Transfer:
        self.close()
        kind = self._options.kind
        on_gpus = self._offers_nccl() and self._model.device.type == "cuda"
        if kind == "nccl" or (kind == "auto" and on_gpus and not weights.is_adapter):
            return NcclTransfer(self._client, weights, self._options.port)
        return FolderTransfer(self._client, weights, self._options.folder)

    def _weight_version(self) -> str:
        return self._client.call("/weight_info")["weight_version"]

    def _set_weight_version(self, version: str | None) -> None:
        self._client.call("/update_weight_version", {"new_version": version})
        self._sent = version

    def _reset_prefix_cache(self) -> None:
        """Reset the prefix cache. This retries, because the server refuses while any request holds KV cache blocks."""
        deadline = time.monotonic() + self._client.timeout
        while not self._client.call("/reset_prefix_cache", {})["success"]:
            if time.monotonic() > deadline:
                raise self._client.error("is too busy to reset its prefix cache. Stop any other clients of it.")
            time.sleep(_RETRY_SECONDS)
