"""Compare the forward and backward pass of the fused KTO loss and a naive one, in separate processes."""

import argparse
import json
import resource
import subprocess
import sys
import time
from statistics import median

import torch

from umbel.losses import FusedLinearKTOLoss

ROWS, TOKENS, WIDTH, VOCABULARY = 8, 512, 1024, 128_256


def naive(hidden, weight, targets, labels, reference):
    logprobs = (hidden @ weight.T).float().log_softmax(-1).gather(-1, targets.unsqueeze(-1)).sum((1, 2))
    return torch.sigmoid(0.1 * (logprobs - reference) * torch.where(labels, -1, 1)).mean()


LOSSES = {
    "naive": naive,
    "fused": lambda *inputs: FusedLinearKTOLoss()(*inputs)[0],
    "fused, without the mean logits": lambda *inputs: FusedLinearKTOLoss(mean_logits=False)(*inputs)[0],
}


def peak_bytes(device):
    return torch.cuda.max_memory_allocated() if device == "cuda" else resource.getrusage(0).ru_maxrss * 1024


def measure(names, options):
    """Time the losses in turns, so that drift in the machine's speed affects them equally."""
    torch.manual_seed(0)
    with torch.device(options.device):
        dtype = getattr(torch, options.dtype)
        hidden = torch.randn(ROWS, TOKENS, WIDTH, dtype=dtype, requires_grad=True)
        weight = torch.empty(VOCABULARY, WIDTH, dtype=dtype).normal_(std=0.02).requires_grad_()
        rest = (
            torch.randint(VOCABULARY, (ROWS, TOKENS)),
            torch.arange(ROWS) % 2 == 0,
            torch.full((ROWS,), -12.0 * TOKENS),
        )
    before, seconds = peak_bytes(options.device) + weight.nbytes, {name: [] for name in names}
    for name in names * options.repeats:
        began = time.perf_counter()
        torch.autograd.grad(LOSSES[name](hidden, weight, *rest), [hidden, weight])[1][0, 0].item()
        seconds[name].append(time.perf_counter() - began)
    return {name: (median(times), peak_bytes(options.device) - before) for name, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(options.worker, options)))
        return

    results = {}
    for names in ([*LOSSES][:1], [*LOSSES][1:]):
        command = [sys.executable, "-m", "benchmarks.techniques.kto_loss", *sys.argv[1:], "--worker", *names]
        results |= json.loads(subprocess.check_output(command))
    print("| Loss | Seconds | Peak memory beyond the weight and its gradient (GB) |\n|---|---|---|")
    for name, (seconds, peak) in results.items():
        print(f"| {name} | {seconds:.3g} | {peak / 1e9:.2f} |")


if __name__ == "__main__":
    main()
