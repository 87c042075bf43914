"""Copies of a model that share its weights but have their own modules, so that a sampler can modify them freely."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from umbel.utils.tensors import compute_dtype

_TABLES = (dict, OrderedDict, set)


def twin(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy that computes the same results as `model` in eval mode under the current autocast.

    The copy's matrices are cast to the compute dtype once, instead of in every forward pass.
    """
    made, own_modules = _sharing_weights(model)
    for module in own_modules:
        module.training = False  # `eval` would also swap the model's kernels
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, nn.Linear | Conv1D) or parameter.dim() == 3:  # experts are stacked
                setattr(module, name, _cast(parameter))
    return made


def half_twin(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy with every weight cast to the current autocast dtype, so that it runs without autocast."""
    made, own_modules = _sharing_weights(model)
    for module in own_modules:
        for parameter in module.parameters(recurse=False):
            parameter.data = _cast(parameter).data
    return made


def _sharing_weights(model: PreTrainedModel) -> tuple[PreTrainedModel, list[nn.Module]]:
    """Return a copy of `model` that shares its weights, and the copy's modules that are not shared with `model`."""
    shared: dict[int, Any] = {id(each): each for each in model.buffers()}
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        if all(type(each) is nn.Parameter for each in parameters):
            shared |= {id(each): nn.Parameter(each.detach(), False) for each in parameters}
        else:  # a quantized layer moves state between the module and its weight, so share the whole module
            shared[id(module)] = module
        # Share the hooks, because deep-copying a bound method would also copy its object.
        shared |= {id(hook): hook for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())}
        # Most of a module's attributes are empty tables of hooks, which `deepcopy` is slow to copy.
        shared |= {id(each): type(each)() for each in vars(module).values() if type(each) in _TABLES and not each}
    made = copy.deepcopy(model, memo=shared)
    if vars(made).pop("_original_forward", None):  # remove accelerate's wrapper, which applies its own autocast
        del made.forward
    originals = set(model.modules())
    return made, [module for module in made.modules() if module not in originals]


def _cast(parameter: Tensor) -> Tensor:
    dtype = compute_dtype(parameter) if parameter.dtype == torch.float32 else parameter.dtype
    return nn.Parameter(parameter.detach().to(dtype), False)
