"""Collection of the router logits of a mixture of experts.

transformers appends the logits to one list from hooks. In a compiled layer, that causes a graph break or makes Dynamo
compile each layer separately. Here, each router stores its own output instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.utils.models import overridden_forwards, own_forward, replaced_attributes

_INDEX, _LOGITS = "umbel_logits_index", "umbel_logits"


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
def keeping_router_logits(routers: dict[nn.Module, int]) -> Iterator[None]:
    with (
        replaced_attributes(routers, _INDEX, routers.__getitem__),
        replaced_attributes(routers, _LOGITS, lambda _: None),
        overridden_forwards(routers, _keep_logits),
    ):
        yield


def take_router_logits(routers: dict[nn.Module, int]) -> list[Tensor | None]:
    """Return the logits of the latest forward pass, and clear the routers' references to them."""
    logits = [getattr(router, _LOGITS) for router in routers]
    for router in routers:
        setattr(router, _LOGITS, None)
    return logits


def _keep_logits(router: Any, *args: Any, **keywords: Any) -> Any:
    output = own_forward(router)(router, *args, **keywords)
    router.umbel_logits = output[router.umbel_logits_index] if isinstance(output, tuple) else output
    return output
