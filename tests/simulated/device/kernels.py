"""A CUDA kernel for each of torch's operators and for Triton. It checks CUDA's rules and then computes on the host."""

import threading
import warnings
from functools import partial

import torch
from torch import Tensor
from triton.runtime.interpreter import GridExecutor

from tests.simulated.device.native import each_tensor, flip, number, on_host, tensors
from tests.simulated.device.state import captures, card, generator, report, require_memory, thread

SYNCING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount"}
SYNCING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
INDEXING = {"index", "_index_put_impl_"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
METADATA_ONLY = {"set_", "resize_", "is_set_to"}
CHOOSING_BY_DEVICE = {"copy_", "convolution", "convolution_backward", "_grouped_mm"}
TAKING_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_", "where"}
TAKING_HOST_SCALARS |= {"_fused_adam_", "_fused_adamw_"}

_library = torch.library.Library("aten", "IMPL")
_interpret, _interpreter_lock = GridExecutor.__call__, threading.Lock()  # the interpreter keeps its state in globals


def register():
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        is_composite = name in CHOOSING_BY_DEVICE or name.startswith("_foreach")
        keys = ["CPU", "CompositeExplicitAutograd"] if is_composite else ["CPU"]
        has_kernel = any(torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key) for key in keys)
        if full_name.startswith("aten::") and has_kernel:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            with warnings.catch_warnings(action="ignore"):
                _library.impl(operator, _kernel(operator), "CUDA")
    GridExecutor.__call__ = _launch_triton


def _kernel(operator):
    name, schema = operator._opname, operator._schema
    if operator.is_view or name in METADATA_ONLY:
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        return lambda *args, **kwargs: operator.redispatch(keys, *args, **kwargs)
    arguments = list(enumerate(schema.arguments))
    writes = [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]
    takes_tensor = {place for place, each in arguments if str(each.type) == "Tensor"}
    draws = any(each.name == "generator" and each.kwarg_only for _, each in arguments)
    returns_written = bool(writes and schema.returns and schema.returns[0].alias_info)
    compute = operator if writes else {"histc": _histc, "_softmax": _softmax}.get(name, operator)
    compute = partial(_product, operator) if name in PRODUCTS and operator._overloadname == "default" else compute

    def written_in(args, kwargs):
        return [args[place] if place < len(args) else kwargs.get(key) for place, key in writes]

    def run(*args, **kwargs):
        given = tensors([args, list(kwargs.values())])
        _check(operator, args, kwargs, given)
        host_args = [
            number(each) if place in takes_tensor and isinstance(each, int | float) else on_host(each)
            for place, each in enumerate(args)
        ]
        host_kwargs = {key: "cpu" if key == "device" else on_host(value) for key, value in kwargs.items()}
        if draws:
            if card.generator_is_capturing and not captures:
                raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
            host_kwargs["generator"] = generator
        written, host_written = written_in(args, kwargs), tensors(written_in(host_args, host_kwargs))
        if graph := thread.graph:
            graph.before_kernel(given, host_written)
        with torch._C._DisableAutocast():
            result = compute(*host_args, **host_kwargs)
        resized = [pair for pair in zip(tensors(written), host_written, strict=True) if pair[0].shape != pair[1].shape]
        for tensor, alias in resized:  # an `out` argument that was empty
            alias.set_(flip(tensor.resize_(alias.shape)).copy_(alias))
        outputs = [] if returns_written else tensors(result)
        require_memory(outputs)
        if graph:
            call = None if name.startswith("empty") else lambda: compute(*host_args, **host_kwargs)
            graph.after_kernel(call, outputs, resized)
        if returns_written:
            return written[0] if len(schema.returns) == 1 else tuple(written)
        return each_tensor(flip, result)

    return run


def _product(operator, *matrices, **options):
    """Accumulate half precision in fp32, as CUDA does. That is also far faster on a CPU without native bf16."""
    dtype = matrices[0].dtype
    if dtype.itemsize != 2 or any(each.dtype != dtype for each in matrices):
        return operator(*matrices, **options)
    return operator(*(each.float() for each in matrices), **options).to(dtype)


def _histc(values, *args, **kwargs):
    """CUDA's kernel takes integers, and the CPU's does not."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


def _softmax(values, axis, widens):
    """Only CUDA's kernel can take fp16 and return fp32."""
    return values.softmax(axis, torch.float32 if widens else None)


def _check(operator, args, kwargs, given):
    name = operator._opname
    if name == "copy_" and args[0].is_cuda != (isinstance(args[1], Tensor) and args[1].is_cuda):
        if args[0].numel():
            kind = "upload" if args[0].is_cuda else "download"
            report(kind if len(args) > 2 and args[2] else "sync", f"copy to {args[0].device.type}")
        return
    if name in INDEXING:
        _check_indices(name, args)
        given = tensors(args[2:])
    takes_scalars = name in TAKING_HOST_SCALARS or torch.Tag.pointwise in operator.tags or name.startswith("_foreach")
    if any(not each.is_cuda and (each.dim() or not takes_scalars) for each in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {operator}")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    # Without a native kernel, `_grouped_mm` loops over its offsets on the host.
    loops = name == "_grouped_mm" and not (card.major in (9, 10) and args[0].dtype == torch.bfloat16)
    if name in SYNCING or loops or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        report("sync", name)
    elif not name.startswith("empty") and (not given or any(each.numel() for each in given)):
        report("launch", name)


def _check_indices(name, args):
    indices, writes = tensors(args[1]), name != "index"
    if not args[0].is_cuda:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    is_fill = writes and len(indices) == 1 and not args[2].is_cuda and not any(args[3:4])  # it becomes `masked_fill_`
    for index in indices:
        if not index.is_cuda or (index.dtype == torch.bool and not is_fill):
            report("sync", "boolean index" if index.is_cuda else "index from the host")
    if writes and not args[2].is_cuda and not (is_fill and indices[0].dtype == torch.bool):
        report("sync", "value from the host")


def _launch_triton(executor, *args, **kwargs):
    given = tensors([args, list(kwargs.values())])
    if not all(each.is_cuda for each in given):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    report("launch", f"triton {executor.fn.__name__}")
    args, kwargs = on_host(args), {key: on_host(value) for key, value in kwargs.items()}

    def call():
        with _interpreter_lock, torch._C._DisableTorchDispatch():
            _interpret_in_fp32(executor, args, kwargs)

    if graph := thread.graph:
        graph.before_kernel(given, tensors(args))
        graph.after_kernel(call, [])
    call()


def _interpret_in_fp32(executor, args, kwargs):
    """Triton's interpreter multiplies bf16 values as if they were integers, so it gets fp32 copies."""
    halves = [each for each in tensors(args) if each.dtype == torch.bfloat16]
    storages = {each.untyped_storage().data_ptr(): each.new_empty(0).set_(each.untyped_storage()) for each in halves}
    copies = {address: each.float() for address, each in storages.items()}

    def widened(tensor):
        if tensor.dtype != torch.bfloat16:
            return tensor
        copy = copies[tensor.untyped_storage().data_ptr()]
        return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    _interpret(executor, *each_tensor(widened, args), **kwargs)
    for address, storage in storages.items():
        storage.copy_(copies[address])
