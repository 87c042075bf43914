"""A model with modules of its own and the weights of another, so that a sampler may change it freely."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from umbel.utils.tensors import compute_dtype


def twin(model: PreTrainedModel) -> PreTrainedModel:
    """It computes as `model` does in evaluation under the present autocast, but its matrices are cast only once."""
    made, own_modules = _sharing_weights(model)
    for module in own_modules:
        module.training = False  # `eval` would also swap the model's kernels
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, nn.Linear | Conv1D) or parameter.dim() == 3:  # experts are stacked
                setattr(module, name, _cast(parameter))
    return made


def half_twin(model: PreTrainedModel) -> PreTrainedModel:
    """Every weight is cast to the precision of the present autocast, so it runs without one."""
    made, own_modules = _sharing_weights(model)
    for module in own_modules:
        for parameter in module.parameters(recurse=False):
            parameter.data = _cast(parameter).data
    return made


def _sharing_weights(model: PreTrainedModel) -> tuple[PreTrainedModel, list[nn.Module]]:
    """The copy, and those of its modules that are not the very ones of `model`."""
    shared: dict[int, Any] = {id(each): each for each in model.buffers()}
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        if all(type(each) is nn.Parameter for each in parameters):
            shared |= {id(each): nn.Parameter(each.detach(), False) for each in parameters}
        else:  # a quantised layer moves state between itself and its weight, so it cannot share that with a copy
            shared[id(module)] = module
        # A hook that is a method would bring a copy of its object.
        shared |= {id(hook): hook for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())}
    made = copy.deepcopy(model, memo=shared)
    if vars(made).pop("_original_forward", None):  # accelerate's wrapper, which has an autocast of its own
        del made.forward
    originals = set(model.modules())
    return made, [module for module in made.modules() if module not in originals]


def _cast(parameter: Tensor) -> Tensor:
    dtype = compute_dtype(parameter) if parameter.dtype == torch.float32 else parameter.dtype
    return nn.Parameter(parameter.detach().to(dtype), False)
