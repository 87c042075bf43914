"""Builds and loads `native.cpp`, which must happen before torch first looks for its CUDA hooks."""

import ctypes
import importlib.util
import os
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path

from filelock import FileLock

if "torch" in sys.modules:
    raise ImportError("The simulated device must be imported before torch. Run `make test-simulated`.")

_TORCH = Path(importlib.util.find_spec("torch").submodule_search_locations[0])
if (_TORCH / "lib" / "libtorch_cuda.so").exists():
    raise ImportError("The simulated device needs a CPU build of torch. Make `.venv` with `TORCH_BACKEND=cpu`.")


def _build():
    source = Path(__file__).with_suffix(".cpp")
    checksum = zlib.crc32(source.read_bytes() + (_TORCH / "version.py").read_bytes())
    library = Path(sysconfig.get_path("data"), f"simulated-cuda-{checksum}.so")
    with FileLock(f"{library}.lock"):
        if not library.exists():
            paths = f"-I{_TORCH}/include", f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib"
            command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", library, *paths, "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True)
    return library


def _load(path):
    """Symbols are bound lazily, because torch's Python library is loaded later."""
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    return ctypes.PyDLL(str(path), handle=libc.dlopen(bytes(path), os.RTLD_LAZY))


os.environ["TRITON_INTERPRET"] = "1"
_library = _load(_build())
_library.flip.argtypes, _library.flip.restype = [ctypes.c_void_p], ctypes.py_object
allocated, peak = (ctypes.c_int64.in_dll(_library, name) for name in ("allocated", "peak"))

import torch  # noqa: E402

ctypes.CDLL(f"{_TORCH}/lib/libtorch_python.so", os.RTLD_GLOBAL)


def flip(tensor):
    """Return a tensor of the other device on the same memory."""
    return _library.flip(tensor._cdata)


def number(value):
    """torch passes the 2 of `x % 2` to a Python kernel as a number, but takes it back only as a marked tensor."""
    tensor = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    _library.mark_number(ctypes.c_void_p(tensor._cdata))
    return tensor


def each_tensor(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([each_tensor(function, one) for one in value]) if isinstance(value, list | tuple) else value


def tensors(value):
    found = []
    each_tensor(found.append, value)
    return found


def on_host(value):
    return each_tensor(lambda tensor: flip(tensor) if tensor.is_cuda else tensor, value)
