"""Run vLLM's NCCL weight transfer on a CPU: both its sides stay as they are, and only the communicator is gloo's."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import nccl_common

from umbel.generation.vllm import worker


class GlooCommunicator:
    def __init__(self, host, port, rank, world_size, device=None):
        store = dist.TCPStore(
            host, port, world_size, rank == 0, timedelta(seconds=60), master_listen_fd=listen(host, port, rank)
        )
        self._group = dist.ProcessGroupGloo(store, rank, world_size)

    def broadcast(self, tensor, src, stream=None):
        self._group.broadcast(tensor, src).wait()

    def destroy(self):
        self._group = None


def listen(host, port, rank):
    """Left to itself, the store would listen on every interface."""
    return socket.create_server((host, port)).detach() if rank == 0 else None


def install(setattr=setattr):
    setattr(nccl_common, "stateless_init_process_group", GlooCommunicator)
    setattr(torch.cuda, "current_stream", lambda: None)
    setattr(torch.accelerator, "current_device_index", lambda: 0)
    setattr(torch.accelerator, "synchronize", lambda: None)


class WorkerExtension(worker.WorkerExtension):
    def install_gloo(self):
        install()
