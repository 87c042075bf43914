"""Module hooks that replace a model's output head during its forward pass."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.losses.head import Head, LogitTransform
from umbel.modeling.probe import UnsupportedModelError


def linear_head(model: PreTrainedModel) -> nn.Linear:
    """Return the model's output head, or raise `UnsupportedModelError` if it is not a plain linear layer."""
    head = model.get_output_embeddings()
    if getattr(type(head), "forward", None) is not nn.Linear.forward:
        raise UnsupportedModelError(f"its output head is a {type(head).__name__}, not a plain linear layer")
    return head


@contextmanager
def replaced_head(head: nn.Module, compute: Callable[[Tensor], Any]) -> Iterator[None]:
    """Make `head` return `compute(hidden_states)`, while the head's own forward runs on an empty input.

    `compute` runs after all pre-hooks and before all other forward hooks, when a sharded weight is gathered.
    """
    held: list[Tensor] = []

    def withhold(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        held.append(args[0])
        return (args[0][..., :0, :].to(next(module.parameters()).dtype),)

    def substitute(*_: Any) -> Any:
        return compute(held.pop())

    with head.register_forward_pre_hook(withhold), head.register_forward_hook(substitute, prepend=True):
        yield


@contextmanager
def keeping_logits(model: PreTrainedModel) -> Iterator[None]:
    """Within this context, honor a tensor of indices as `logits_to_keep`, even if the model's `forward` does not."""
    head = model.get_output_embeddings()
    if head is None or "logits_to_keep" in inspect.signature(model.forward).parameters:
        yield
        return
    latest: dict[str, Any] = {}

    def note(_module: nn.Module, _args: Any, keywords: dict[str, Any]) -> None:
        latest["keep"] = keywords.get("logits_to_keep")

    def choose(_module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        return (args[0][:, keep],) if isinstance(keep := latest.pop("keep", None), Tensor) else None

    with model.register_forward_pre_hook(note, with_kwargs=True), head.register_forward_pre_hook(choose):
        yield


def float32_head(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Return a context in which the model computes its logits in fp32, regardless of weight dtype and autocast."""
    head = linear_head(model)
    return replaced_head(head, lambda hidden: Head(hidden.float(), head.weight, head.bias).logits())


def measure_logit_transform(model: PreTrainedModel) -> LogitTransform:
    """Measure the scale and soft cap that the model applies to its logits, by making the head return known values.

    Configs name scales and caps in many different ways, and a model's real logits may be too small to reveal a cap.
    """
    head = linear_head(model)
    input_ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    ramp = torch.linspace(-100, 100, head.out_features, device=model.device).view(1, 1, -1)

    def response(values: Tensor) -> Tensor:
        with replaced_head(head, lambda _: values.clone()):
            return model(input_ids=input_ids, use_cache=False).logits.float()

    tiny, huge = 2.0**-20, 2.0**30
    scale, limit = (response(torch.full_like(ramp, value)).max().item() for value in (tiny, huge))
    scale /= tiny
    transform = LogitTransform(scale, softcap=limit if limit < scale * huge / 2 else None)
    actual = response(ramp)
    if actual.shape != ramp.shape or not torch.allclose(actual, transform(ramp), rtol=1e-4, atol=1e-4):
        raise UnsupportedModelError("it changes its logits by more than a scale and a soft cap")
    return transform
