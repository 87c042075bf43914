"""Compile every launch that the kernels' callers make for a real card, with no device, and print its shared memory.

It is a program of its own, since a kernel that was defined for the interpreter cannot be compiled.
"""

import json
import sys
from contextlib import ExitStack
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from umbel.kernels import head_triton, paged_triton
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.kv_pool import Pool
from umbel.kernels.paged_plain import Segments
from umbel.losses.head import FusedHead, LogitTransform, score_head

KERNELS = {paged_triton: ["_store", "_attend", "_merge"], head_triton: ["_add", "_gradient"]}
TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.int64: "*i64"}
TYPES[torch.int8] = "*i8"
# The widths of keys and values, the precision, and the options
ATTENTIONS = [
    *((width, width, torch.bfloat16, {}) for width in (8, 64, 80, 96, 128, 512)),
    (256, 256, torch.bfloat16, {"softcap": 50.0, "window": 4096}),
    (192, 128, torch.float16, {}),
    (128, 128, torch.float32, {}),
    (256, 256, torch.float32, {}),
    (512, 512, torch.float32, {"window": 512}),
    (64, 64, torch.bfloat16, {"chunk": 8192, "sinks": torch.zeros(14)}),
]


class Compiling:
    """A kernel substitute that only compiles. Like Triton's launcher, it marks the arguments divisible by 16."""

    def __init__(self, kernel, capability, results):
        self._kernel, self._target, self._results = kernel, GPUTarget("cuda", capability, 32), results

    def __getitem__(self, _grid):
        return self._compile

    def _compile(self, *args, **keywords):
        options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
        signature, aligned = dict.fromkeys(self._kernel.arg_names, "constexpr"), {}
        for parameter, value in zip(self._kernel.params, args, strict=False):
            is_tensor, is_whole = isinstance(value, torch.Tensor), isinstance(value, int)
            signature[parameter.name] = TYPES[value.dtype] if is_tensor else "i32" if is_whole else "fp32"
            if is_tensor or (is_whole and value % 16 == 0 and not parameter.do_not_specialize):
                aligned[parameter.num,] = [["tt.divisibility", 16]]
        compiled = triton.compile(ASTSource(self._kernel, signature, keywords, aligned), self._target, options)
        assert compiled.asm["cubin"]
        self._results.append([self._kernel.__name__, keywords, compiled.metadata.shared])


def attend(key_width, value_width, dtype, options, is_int8=False):
    def level(segments, seats):
        return Segments(*(torch.zeros(segments, size, dtype=torch.long) for size in (seats, 4, 5)))

    sizes = (14, key_width), (2, key_width), (2, value_width)
    states = [torch.zeros(1, 32, *size, dtype=dtype).transpose(1, 2) for size in sizes]
    rows, pool = torch.zeros(32, dtype=torch.long), Pool.like(*states, 4, 64, is_int8)
    for levels in ([level(1, 32)], [level(1, 32), level(32, 1)]):  # a prefill and a decoding step
        paged_triton.TritonPagedAttention(rows, rows, levels)(*states, pool, AttentionOptions(1.0, **options))


def score(dtype, softcap, taught):
    inputs = (torch.zeros(size, 8, dtype=dtype, requires_grad=True) for size in (3, 4096))
    head = FusedHead(*inputs, None, LogitTransform(softcap=softcap))
    scores = score_head(head, torch.arange(3), head if taught else None, entropy=True)
    (scores.logprobs + scores.entropy + scores.reverse_kl if taught else scores.logprobs).sum().backward()


def main(capability):
    results = []
    with ExitStack() as patches:
        for module, names in KERNELS.items():
            for name in names:
                patches.enter_context(patch.object(module, name, Compiling(getattr(module, name), capability, results)))
        for arguments in ATTENTIONS:
            attend(*arguments)
        for number in (4, 6, 7):  # the usual head size, a wide head with a soft cap, and fp16
            attend(*ATTENTIONS[number], is_int8=True)
        score(torch.bfloat16, None, taught=False)
        score(torch.float16, 30.0, taught=True)
        score(torch.float32, None, taught=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]))
