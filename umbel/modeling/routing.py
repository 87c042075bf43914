"""The shape of a model's expert routes, and the use of forced routes in start-up checks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.modeling.layers import decoder_layers
from umbel.modeling.probe import UnsupportedModelError, own_logits, probe_sequences, run_probe
from umbel.modeling.routers import controlled_routers, expert_ids, force_experts, routers_in, take_router_logits


class Routing(NamedTuple):
    """The description of a mixture of experts whose routes can be recorded and replayed.

    Attributes:
        used: The indices in `routers_in` of the routers that run. PEFT keeps an idle original beside a trained copy.
        layers: The index of each such router's decoder layer.
        experts: The number of experts in a layer.
        top_k: The number of experts that a token uses in a layer.
    """

    used: tuple[int, ...]
    layers: tuple[int, ...]
    experts: int
    top_k: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Routing":
        """Run the start-up check, and raise unless the model's experts follow forced routes."""
        try:
            return run_probe(model, _checked_routing)
        except UnsupportedModelError as reason:
            raise ValueError(
                f"`routing_replay` does not support {type(model).__name__}, because {reason}. Remove the option."
            ) from reason

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.experts <= 256 else np.int16)

    def routers(self, model: PreTrainedModel) -> list[nn.Module]:
        """Return the routers of the model, or of a copy of it, in the order of the layers of a route."""
        routers = list(routers_in(model))
        return [routers[number] for number in self.used]

    def example(self, tokens: int, device: torch.device, layer: int = 0) -> Tensor:
        """Return a route for start-up checks, which visits every expert and differs from layer to layer."""
        route = np.arange(layer, layer + tokens * self.top_k).reshape(tokens, self.top_k) % self.experts
        return torch.from_numpy(route.astype(np.int16)).to(device)


def compare_despite_routing(models: Iterable[PreTrainedModel], compare: Callable[[], None]) -> None:
    """Run a comparison of logits. If it fails, run it again under `fixed_experts`.

    In a mixture of experts, rounding can send a token to another expert, which changes its logits as a bug would.
    """
    try:
        compare()
    except UnsupportedModelError:
        with fixed_experts(models) as any_fixed:
            if not any_fixed:
                raise
            compare()


@contextmanager
def fixed_experts(models: Iterable[PreTrainedModel]) -> Iterator[bool]:
    """Within this context, a token's experts depend only on its id. Yield whether any model has been changed.

    A model is left alone if it does not follow forced routes, which includes one that is already in this context.
    """
    routings = {}
    for model in models:
        with suppress(UnsupportedModelError):
            routings[model] = run_probe(model, _checked_routing)
    with ExitStack() as stack:
        for model, routing in routings.items():
            stack.enter_context(controlled_routers(routers_in(model)))
            stack.enter_context(model.register_forward_pre_hook(partial(_route_by_id, routing), with_kwargs=True))
        yield bool(routings)


def _route_by_id(routing: Routing, model: Any, _args: Any, keywords: dict[str, Any]) -> None:
    """Force the routes of `model`, which may be the engine's copy. A CUDA graph can capture this."""
    ids = keywords["input_ids"].reshape(-1, 1)
    routes = (ids + torch.arange(layer, layer + routing.top_k, device=ids.device) for layer in routing.layers)
    force_experts(routing.routers(model), (each % routing.experts for each in routes), routing.experts)


def _checked_routing(model: PreTrainedModel) -> Routing:
    if not (routers := routers_in(model)):
        raise UnsupportedModelError("it is not a mixture of experts, or declares no routers")
    with controlled_routers(routers):
        own = _expert_calls(model)
        logits = dict(enumerate(take_router_logits(routers)))
        widths = {number: each.size(-1) for number, each in logits.items() if each is not None}
        if len(widths) != len(own) or len({*widths.values()}) != 1 or len({ids.shape for _, ids, _ in own}) != 1:
            raise UnsupportedModelError("its layers do not each pass one router's choice of k ids to their experts")
        tokens, top_k = own[0][1].shape
        routing = Routing(tuple(widths), tuple(layer for layer, *_ in own), max(widths.values()), top_k)
        routes = [routing.example(tokens, model.device, layer) for layer in routing.layers]
        force_experts(routing.routers(model), routes, routing.experts)
        forced = _expert_calls(model)
    for route, (_, ids, weights) in zip(routes, forced, strict=True):
        if not torch.equal(ids, route.to(ids)):
            raise UnsupportedModelError("its routers do not choose their experts with a top-k")
        # A small weight can underflow in fp16.
        if not weights.isfinite().all() or (weights.dtype != torch.float16 and not weights.all()):
            raise UnsupportedModelError("its routers give no weight to an expert outside their highest-scoring groups")
    return routing


def _expert_calls(model: PreTrainedModel) -> list[tuple[int, Tensor, Tensor]]:
    """Run the model, and return the layer, the expert ids and their weights for each call of a module of experts."""
    calls = []
    numbers = {
        module: number
        for number, layer in enumerate(decoder_layers(model))
        for name, module in layer.named_modules()
        if name.rpartition(".")[2] == "experts"
    }

    def record(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = (*args, *keywords.values())
        if (ids := expert_ids(given)) is not None:
            calls.append((numbers[module], ids, next(each for each in given[1:] if each is not ids)))

    with ExitStack() as hooks:
        for module in numbers:
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        own_logits(model, probe_sequences(model)[:1])
    return calls
