"""The two ways to send weights to a vLLM server: through a shared folder, and with NCCL."""

import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch

from umbel.generation.protocol import EngineError
from umbel.generation.vllm.client import ServerClient
from umbel.generation.vllm.common import import_vllm
from umbel.generation.vllm.weights import Weights
from umbel.utils.calls import in_a_thread

ADAPTER_NAME = "umbel"


class Transfer(Protocol):
    def send(self) -> None: ...
    def close(self) -> None: ...


class FolderTransfer:
    """A transfer through a folder that the trainer and the server see at the same path. It works on any hardware."""

    def __init__(self, client: ServerClient, weights: Weights, root: Path) -> None:
        self._client = client
        self._weights = weights
        self._root = root.resolve()
        self._last: Path | None = None

    def send(self) -> None:
        folder = self._root / uuid.uuid4().hex  # always a new name, so that no file cache can serve old weights
        try:
            self._weights.save(folder)
            if self._weights.is_adapter:
                adapter = {"lora_name": ADAPTER_NAME, "lora_path": str(folder), "load_inplace": True}
                self._client.send("/v1/load_lora_adapter", adapter)
            else:
                self._client.call(
                    "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
                )
        except EngineError as error:
            raise EngineError(
                f"{error} It was loading weights from {self._root}: set `vllm_weights_dir` to a folder that it can "
                "read under the same path, and check that it serves the model that you train. Restart it either way, "
                "since a failed reload leaves it broken."
            ) from error
        finally:
            self.close()
            self._last = folder
            if not self._weights.is_adapter:  # the server may read an adapter again for any request
                self.close()

    def close(self) -> None:
        if self._last is not None:
            shutil.rmtree(self._last, ignore_errors=True)


class NcclTransfer:
    """A transfer with vLLM's weight-transfer API, which broadcasts each tensor from this GPU to the server's GPUs."""

    def __init__(self, client: ServerClient, weights: Weights, port: int) -> None:
        transfer = import_vllm("vllm.distributed.weight_transfer")
        nccl = import_vllm("vllm.distributed.weight_transfer.nccl_engine")
        self._client = client
        self._device = weights.model.device
        group = nccl.NCCLTrainerInitInfo(
            master_address=client.own_address(),
            master_port=port,
            world_size=1 + client.call("/get_world_size")["world_size"],
            rank=0,
            packed=False,  # packing would reserve gigabytes on both sides
        )
        routes, source = _Routes(client), transfer.ModuleSource(weights)
        self._engine = self._with_timeout(
            lambda: transfer.WeightTransferTrainerFactory.trainer_init(group, client=routes, source=source),
            f"joining this machine's port {port} (`vllm_group_port`)",
        )

    def send(self) -> None:
        try:
            self._with_timeout(self._engine.send_weights, "receiving weights")
        except EngineError:
            self.close()  # abort a broadcast that is stuck on the GPU, before the collective that reports this error
            raise

    def close(self) -> None:
        with suppress(RuntimeError):  # the server may be gone already
            self._with_timeout(self._engine.shutdown, "leaving the NCCL group")

    def _with_timeout(self, work: Callable[[], Any], task: str) -> Any:
        """Run `work` with a timeout, in a thread that can be abandoned, since a collective with a dead peer hangs."""

        def run() -> Any:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            return work()

        if not wait([future := in_a_thread(run)], self._client.timeout).done:
            raise self._client.too_slow(task)
        result, error, _ = future.result()
        if isinstance(error, EngineError):
            raise error
        if error:
            raise self._client.error(
                f"failed while {task}: {error}. Restart it on GPUs that the trainer does not use, or set "
                "`vllm_weights_dir` to send weights through a folder."
            ) from error
        return result


class _Routes:
    """An implementation of vLLM's `VLLMWeightSyncClient` that uses our timeouts and error messages."""

    def __init__(self, client: ServerClient) -> None:
        self._call = client.call

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._call("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._call("/start_weight_update", {})

    def update_weights(self, update_info: Any) -> None:
        self._call("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call("/finish_weight_update", {"weight_version": weight_version})
