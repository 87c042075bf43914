"""A CUDA card that is not there. It needs a CUDA build of torch, and no driver.

Within `fake_card`, tensors on "cuda" are fake, so real model widths cost no memory. `torch.compile` runs Dynamo,
AOTAutograd, Inductor's CUDA lowering and Triton down to a binary for that card, and raises where a kernel would not fit
its shared memory. The guards are the real ones, so recompilations can be counted. No value is computed.
"""

import copy
import ctypes
import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.utils._triton
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import is_big_gpu
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

DEVICE = torch.device("cuda", 0)


class Card(NamedTuple):
    capability: int
    processors: int
    threads: int
    shared_memory: int
    gibibytes: int

    @property
    def dtype(self):
        return torch.bfloat16 if self.capability >= 80 else torch.float16


CARDS = {
    "T4": Card(75, 40, 1024, 65536, 15),
    "A100": Card(80, 108, 2048, 166912, 80),
    "RTX 4090": Card(89, 128, 1536, 101376, 24),
    "H100": Card(90, 132, 2048, 232448, 80),
}


@dataclass
class Graph:
    """A compiled graph, with the number of times that it has run."""

    is_backward: bool
    source: str
    runs: int = 0

    @property
    def launches(self):
        """The Triton kernels and library calls of one run, without Umbel's attention operator."""
        body = re.sub(r"#.*", "", self.source[self.source.rfind("def call(") :])
        calls = re.findall(r"\.run\(|extern_kernels\.|= torch\.ops\.(?!umbel\.a)|\.copy_\(", body)
        return len(calls) + 3 * body.count("= torch.ops.umbel.adapted_linear")  # it makes three matrix products


@dataclass
class Compiled:
    """What has been compiled for the card. `kernels` has the name and the shared memory of each binary."""

    graphs: list = field(default_factory=list)
    kernels: list = field(default_factory=list)


@contextmanager
def fake_card(name, assembles=lambda kernel: "_tem_" in kernel):
    """Yield a `Compiled`. By default only template kernels, such as FlexAttention's, are taken down to a binary."""
    card, compiled = CARDS[name], Compiled()
    with ExitStack() as stack:
        for each in (*_device_patches(name, card), *_compiler_patches(card, compiled, assembles)):
            stack.enter_context(each)
        triton_utils = torch.utils._triton
        caches = triton_utils.has_triton, triton_utils.triton_backend, triton_utils.triton_hash_with_backend
        for function in (*caches, DeviceProperties.create, is_big_gpu):
            getattr(function, "cache_clear", int)()
        torch._C._ensureCUDADeviceGuardSet()
        _deny_primary_context()
        torch.compiler.reset()
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield compiled


def _device_patches(name, card):
    major, minor = divmod(card.capability, 10)
    properties = SimpleNamespace(
        name=name,
        gcnArchName=name,
        uuid="0",
        major=major,
        minor=minor,
        total_memory=card.gibibytes << 30,
        multi_processor_count=card.processors,
        max_threads_per_multi_processor=card.threads,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=card.shared_memory,
        shared_memory_per_multiprocessor=card.shared_memory + 1024,
        L2_cache_size=50 << 20,
        is_integrated=False,
        clock_rate=1980000,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )
    for_triton = {"max_shared_mem": card.shared_memory, "multiprocessor_count": card.processors, "warpSize": 32}
    for_triton |= {"max_num_regs": 65536, "sm_clock_rate": 1980000, "mem_clock_rate": 2619000, "mem_bus_width": 5120}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _=0: 0,
        get_active_torch_device=lambda: DEVICE,
        utils=SimpleNamespace(get_device_properties=lambda _: for_triton),
    )
    triton.runtime.driver.set_active(driver)

    def answers(kind=lambda function: function, **values):
        return {key: kind(lambda *_, value=value, **__: value) for key, value in values.items()}

    of_worker = {"get_device_properties": properties, "current_device": 0}
    common = of_worker | {"synchronize": None, "set_device": None, "is_bf16_supported": major >= 8}
    of_module = {"_lazy_init": None, "_exchange_device": 0, "_maybe_exchange_device": 0}
    of_module |= {"get_device_capability": (major, minor), "get_device_name": name}
    of_interface = {"is_available": True, "device_count": 1, "exchange_device": 0, "maybe_exchange_device": 0}
    return [
        patch.multiple(torch.cuda, **answers(**common, **of_module)),
        patch.multiple(CudaInterface, **answers(staticmethod, **common, **of_interface)),
        patch.multiple(CudaInterface.Worker, **answers(staticmethod, **of_worker)),
        patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", int),
        torch.autograd.set_multithreading_enabled(False),
    ]


def _compiler_patches(card, compiled, assembles):
    compile_whole, compile_inner = compile_fx.compile_fx, compile_fx.compile_fx_inner

    def precompile(tuner, *_, **__):
        name = tuner.inductor_meta.get("kernel_name", "")
        if not tuner.configs or not assembles(name):
            return
        sizes = (tuner._precompile_config(each).kernel.metadata.shared for each in tuner.configs)
        size = next((size for size in sizes if size <= card.shared_memory), None)
        if size is None:
            size = tuner._precompile_config(tuner.configs[0]).kernel.metadata.shared
            raise OutOfResources(size, card.shared_memory, f"shared memory in {name}")
        compiled.kernels.append((name, size))

    def inner(module, inputs, **keywords):
        """The generated code cannot run, so the traced graph makes the fake outputs."""
        traced = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        result = compile_inner(module, inputs, **keywords)
        graph = Graph(keywords.get("is_backward", False), getattr(result, "source_code", None) or "")
        compiled.graphs.append(graph)

        def run(arguments):
            graph.runs += 1
            with torch.no_grad(), torch._C._DisableAutocast():
                return traced(*arguments)

        run._boxed_call = True
        if isinstance(result, CompiledFxGraph):
            result.current_callable = run
        return result

    def whole(module, inputs, **keywords):
        with unset_fake_temporarily():
            return compile_whole(module, inputs, **keywords | {"inner_compile": inner})

    # Inductor chooses padding by timing on the device, and folds constants there.
    settings = ("shape_padding", "joint_graph_constant_folding", "use_static_cuda_launcher")
    return [
        patch.object(CachingAutotuner, "precompile", precompile),
        patch.object(compile_fx, "compile_fx", whole),
        config.patch(compile_threads=1, **dict.fromkeys([*settings, "fx_graph_cache", "autotune_local_cache"], False)),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ]


@cache
def _deny_primary_context():
    """Autograd asks the driver for a context before any backward pass, so make this process's CUDA hooks deny one."""
    get_hooks = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, Table = get_hooks(), ctypes.c_void_p * 130
    answer = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: False)
    table = Table.from_buffer_copy(Table.from_address(hooks[0] - 16))
    table[2 + 4] = ctypes.cast(answer, ctypes.c_void_p)  # after two destructors, `isBuilt` and `isAvailable`
    hooks[0] = ctypes.addressof(table) + 16
    return table, answer  # the cache keeps them alive
