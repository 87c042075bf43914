import os
import socket
import subprocess
import sys
from pathlib import Path

import torch


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def run_on_two_ranks(module, folder, *arguments):
    return run_on_ranks(2, module, folder, *arguments)


def run_on_ranks(count, module, folder, *arguments):
    """Run `module` under torchrun, and return what each rank saved in `folder`."""
    launch = f"-m torch.distributed.run --nproc-per-node {count} --master-addr 127.0.0.1 --master-port {free_port()}"
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    with subprocess.Popen(
        [sys.executable, *launch.split(), "-m", module, str(folder), *arguments],
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            _, errors = launcher.communicate(timeout=500)
        except subprocess.TimeoutExpired:
            launcher.terminate()  # unlike a kill, this ends the ranks too
            _, errors = launcher.communicate()
    assert launcher.returncode == 0, errors[-8000:]
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(count)]
