"""Print the memory plan's estimate of the longest GRPO sample on a GPU. It needs no GPU, and measures nothing.

Each cell is in thousands of tokens. An asterisk marks a limit that the KV cache sets, and not training. The estimates
ignore the model's context length, and assume that the host has enough memory for offloading.
"""

from bisect import bisect_right
from dataclasses import replace

import torch

from tests.support.real_shapes import meta_model
from umbel import GRPOConfig
from umbel.learning.memory import MemoryPlan
from umbel.learning.needs import Needs, Sharding, quantized

GIB = 2**30
CARDS = {"24 GB": (23.1, 23.6), "80 GB": (78.6, 79.2)}  # the GiB that are free once CUDA has started, and the total
RUNS = [("Qwen3-1.7B", "full"), *(("Qwen3-8B", each) for each in ("full, FSDP2 on 8 GPUs", "LoRA", "4-bit"))]
RUNS += [("Qwen3-32B", "LoRA"), ("Qwen3-32B", "4-bit")]
BOTH = {"activation_offloading": True, "tiled_mlp": True}
COLUMNS = {"Neither": {}, "Offloading": {"activation_offloading": True}, "Offloading and tiling": BOTH}
COLUMNS |= {"Context parallelism on 8": {"group": 8}, "All three": BOTH | {"group": 8}}


def needs_of(name: str, method: str) -> tuple[GRPOConfig, Needs]:
    """Return the config and the needs of a run with the options that are the default on a GPU."""
    args, is_full = GRPOConfig(use_cpu=True, bf16=True, torch_compile=True, optim="adamw_torch_fused"), "full" in method
    needs = Needs.of(meta_model(name, torch.float32 if is_full else torch.bfloat16, not is_full), args, 0, samples=True)
    if method == "4-bit":
        needs = replace(needs, policy=quantized(needs.policy, needs.itemsize))
    return args, replace(needs, sharding=Sharding(1 / 8, 1 / 8, 1 / 8)) if "FSDP2" in method else needs


def longest(needs: Needs, available: int) -> str:
    buckets = needs.group > 1 and needs.sharding.weights == 1
    needs = replace(needs, offload_optimizer_for_sampling=True, sharding=replace(needs.sharding, buckets=buckets))

    def of_length(thousands: int) -> Needs:
        return replace(needs, completion=1000 * thousands - needs.prompt)

    most = bisect_right(range(1, 10_000), available, key=lambda thousands: of_length(thousands).least)
    is_bound_by_sampling = replace(of_length(most + 1), requests=0).least <= available
    return f"{most}{'*' * is_bound_by_sampling}" if most else "–"


def main() -> None:
    print(f"{__doc__}\n| Model | GPU | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for name, method in RUNS:
        args, needs = needs_of(name, method)
        for card, sizes in CARDS.items():
            available = MemoryPlan(args, needs, *(int(each * GIB) for each in sizes)).available
            cells = (longest(replace(needs, **options), available) for options in COLUMNS.values())
            print(f"| {name}, {method} | {card} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
