"""Stand-ins, on which probes run in place of a sharded model.

A stand-in has the model's modules and config, with random weights that need little memory.
"""

import copy
import re
import zlib
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.utils.models import copy_onto, whole_shape

_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are the same
_OFFSETS, _ALIGNMENT = 4096, 128
_SCALE = 0.7  # some norms multiply by their weight, and others by 1 plus it

_RECIPES: WeakKeyDictionary[nn.Module, "_Recipe"] = WeakKeyDictionary()


def use_stand_in(model: PreTrainedModel, device: torch.device) -> None:
    """Make later probes of `model` run on a stand-in on `device`. Call this before FSDP2 or DeepSpeed wraps `model`."""
    _RECIPES[model] = _Recipe(model, device)


def drop_stand_in(model: nn.Module) -> None:
    _RECIPES.pop(model, None)


def stand_in(model: PreTrainedModel) -> PreTrainedModel | None:
    """Build a new stand-in for `model`, or return None if `use_stand_in` has not been called for it.

    The stand-in is identical on every rank, and needs about as much memory as the model's largest weight.
    """
    return _RECIPES[model].build() if model in _RECIPES else None


class _Recipe:
    """A weightless copy of a model from which stand-ins are built.

    It keeps every layer, because a layer's behavior may depend on its index or on earlier layers. A stand-in's matrices
    are views of one random buffer, and matrices with the same role in different layers share the same view.
    """

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._device = device
        codes: dict[tuple[str, torch.Size], Tensor] = {}
        memo: dict[int, Tensor] = {}
        for name, each in model.named_parameters():
            if _is_plain(each):
                empty = torch.empty(whole_shape(each), dtype=each.dtype, device="meta")
                memo[id(each)] = nn.Parameter(empty, each.requires_grad)
            else:  # quantized weights cannot be generated randomly, so reuse one real tensor per role
                memo[id(each)] = codes.setdefault((_role(name), each.shape), each)
        self._skeleton = copy.deepcopy(model, memo=memo)

    def build(self) -> PreTrainedModel:
        named = dict(self._skeleton.named_parameters())
        drawn = {name: each for name, each in named.items() if each.is_meta}
        width = self._skeleton.get_input_embeddings().weight.size(1)
        noise = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0))
        pools = {}
        for dtype in {each.dtype for each in drawn.values()}:
            size = max(each.numel() for each in drawn.values() if each.dtype == dtype) + _OFFSETS * _ALIGNMENT
            pools[dtype] = (noise / width**0.5).to(self._device, dtype).repeat(size // _PERIOD + 1)

        memo: dict[int, Tensor] = {id(each): each for each in named.values()}
        for name, each in drawn.items():
            start = zlib.crc32(_role(name).encode()) % _OFFSETS * _ALIGNMENT
            value = pools[each.dtype][start : start + each.numel()].view(each.shape)
            if each.ndim < 2 and re.search(r"weight$|scal[^.]*$", name):
                value = (value + _SCALE) / self._norm_divisor(name)
            elif each.ndim == 3 and each.size(1) == 1:  # a short convolution, which sums over few tokens
                value = value * (width / each.size(2)) ** 0.5
            memo[id(each)] = nn.Parameter(value, each.requires_grad)
        return copy_onto(self._skeleton, self._device, memo)

    def _norm_divisor(self, name: str) -> float:
        """Return the divisor for the norm weight `name` that keeps attention scores small.

        Gemma 4 relies on its query norm to scale the scores down, and large scores would amplify rounding errors.
        """
        if not name.endswith(".q_norm.weight"):
            return 1.0
        layer = self._skeleton.get_submodule(name.removesuffix(".q_norm.weight"))
        return getattr(layer, "head_dim", 1) ** 0.5 if getattr(layer, "scaling", None) == 1 else 1.0


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.dtype.is_floating_point and parameter.dtype.itemsize > 1


def _role(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name, count=1)
