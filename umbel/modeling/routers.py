"""The routers of a mixture of experts: collecting their logits and their choices, and forcing those choices.

transformers appends the logits to one list from hooks. In a compiled layer, that causes a graph break or makes Dynamo
compile each layer separately. Here, each router holds its own inputs and outputs as attributes instead.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from umbel.utils.models import overridden_forwards, own_forward, replaced_attributes

_INDEX, _LOGITS, _CHOICE = "umbel_logits_index", "umbel_logits", "umbel_choice"
_FORCED, _EXPERTS, _CHANGED = "umbel_forced", "umbel_experts", "umbel_changed"


def routers_in(model: PreTrainedModel) -> dict[nn.Module, int]:
    """Return each module that the model declares as a router, with the index of the logits in its output."""
    decoder = model.get_decoder()
    recorder: Any = getattr(decoder, "can_record_outputs", {}).get("router_logits")
    if (kind := getattr(recorder, "target_class", None)) is None:
        return {}
    place = f".{recorder.layer_name.strip('.')}." if recorder.layer_name else ""
    named = decoder.named_modules()
    return {module: recorder.index for name, module in named if isinstance(module, kind) and place in f".{name}."}


@contextmanager
def controlled_routers(routers: dict[nn.Module, int]) -> Iterator[None]:
    """Within this context, the routers keep their logits, and choose freely until `force_experts` is called.

    Keep the context open during the backward pass, because checkpointed layers run again there.
    """
    # A loss may score other sequences between its forward and backward pass, which nests this context.
    names = _LOGITS, _FORCED, _EXPERTS, _CHANGED
    outer = {router: {name: vars(router)[name] for name in names if name in vars(router)} for router in routers}
    try:
        for router in routers:
            vars(router).update(dict.fromkeys(names))
        with replaced_attributes(routers, _INDEX, routers.__getitem__), overridden_forwards(routers, _controlled):
            yield
    finally:
        for router, values in outer.items():
            for name in names:
                del vars(router)[name]
            vars(router).update(values)


def force_experts(routers: Iterable[nn.Module], routes: Iterable[Tensor], experts: int) -> None:
    """Make each router choose its `[tokens, k]` route out of `experts`. A token whose route is -1 is routed freely."""
    for router, route in zip(routers, routes, strict=True):
        vars(router).update({_FORCED: route, _EXPERTS: experts})


def take_router_logits(routers: Iterable[nn.Module]) -> list[Tensor | None]:
    """Return the logits of the latest forward pass, and clear the routers' references to them."""
    return _take(routers, _LOGITS)


def take_changed_counts(routers: Iterable[nn.Module]) -> list[Tensor]:
    """Return for each router the number of forced tokens for which it would have chosen another set of experts."""
    return _take(routers, _CHANGED)


@contextmanager
def keeping_choices(routers: Collection[nn.Module]) -> Iterator[None]:
    with replaced_attributes(routers, _CHOICE, lambda _: None), overridden_forwards(routers, _keep_choice):
        yield


def take_choices(routers: Iterable[nn.Module]) -> list[Tensor]:
    """Return the `[tokens, k]` ids of the experts that each router chose in the latest forward pass."""
    return _take(routers, _CHOICE)


def expert_ids(values: Any) -> Tensor | None:
    """Return the integer tensor among a router's outputs, or among the arguments of its experts."""
    for each in values if isinstance(values, tuple) else ():
        if isinstance(each, Tensor) and not each.is_floating_point():
            return each
    return None


def _take(routers: Iterable[nn.Module], name: str) -> list[Any]:
    values = []
    for router in routers:
        values.append(getattr(router, name))
        setattr(router, name, None)
    return values


class _ForcedTopK(TorchFunctionMode):
    """A mode in which a router's top-k over its experts returns the forced ones, with their current scores.

    That top-k is recognized by its shape, because some routers first take others over groups of experts.
    """

    def __init__(self, router: Any) -> None:
        super().__init__()
        self.router = router

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_top_k = function is torch.topk or function is torch.Tensor.topk
        if not is_top_k or args[0].dim() != 2 or args[0].size(1) != self.router.umbel_experts:
            return result
        own, forced = result[1], self.router.umbel_forced
        chosen = torch.where(forced < 0, own, forced)
        self.router.umbel_changed = (chosen[:, :, None] != own[:, None]).all(2).any(1).sum()
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))


def _controlled(router: Any, *args: Any, **keywords: Any) -> Any:
    with nullcontext() if router.umbel_forced is None else _ForcedTopK(router):
        output = own_forward(router)(router, *args, **keywords)
    router.umbel_logits = output[router.umbel_logits_index] if isinstance(output, tuple) else output
    return output


def _keep_choice(router: Any, *args: Any, **keywords: Any) -> Any:
    output = own_forward(router)(router, *args, **keywords)
    router.umbel_choice = expert_ids(output)
    return output
