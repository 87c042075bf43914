"""The forward pass that scores sequences, on the fastest paths that have passed their start-up checks."""

import copy
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from umbel.kernels.tree_plain import BlockAttention
from umbel.losses.head import FusedHead, Head
from umbel.losses.regularizers import router_balance_loss
from umbel.modeling.attention import declared_sights, routed_attention
from umbel.modeling.experts import experts_in, pinned_experts
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.head import float32_head, linear_head, replaced_head
from umbel.modeling.images import ImageReader
from umbel.modeling.layers import compiled_layers, decoder_layers
from umbel.modeling.layout import TreeLayout, predicting_places
from umbel.modeling.lean import lean_layers
from umbel.modeling.routers import controlled_routers, routers_in, take_router_logits
from umbel.modeling.sharding import Bundle, is_sharded
from umbel.modeling.target import Target, is_current
from umbel.modeling.traits import rope_switch_length
from umbel.modeling.vision import Vision
from umbel.scoring.packing import Packer
from umbel.scoring.padded import PaddedLayout
from umbel.scoring.paths import (
    TOKEN_TYPES,
    agree_on_compiling,
    check_body,
    check_head,
    may_pad,
    needs_token_types,
    require_images,
    require_one_call_for_all_images,
    require_splittable,
)
from umbel.scoring.readers import Reader
from umbel.scoring.replay import Replay
from umbel.tree import Integers
from umbel.types import Sequence
from umbel.utils.classifiers import is_classifier, output_head, watching_head
from umbel.utils.context_group import ContextGroup
from umbel.utils.models import base_model
from umbel.utils.tensors import compute_dtype, index_tensor


class Scorer:
    """A wrapper that scores completions under `model`. Creating it runs the start-up checks.

    Args:
        target: The device and settings with which the model will run. The default is the model's current device and the
            current autocast state.
        trains: Whether the fast paths must also support a backward pass.
        vision: The processor wrapper, which is needed for prompts with images.
        group: The ranks that share each pass under context parallelism. They all pass the same sequences to `run`.
        replays_routes: Whether a mixture of experts uses the experts in each sequence's `routes`.

    Attributes:
        fast_paths: The status of each fast path after its start-up check.
        packer: A packer that splits sequences into packs that this model can run.
        classifies: Whether the model is a sequence classifier. A reader then gets the score at each completion token
            itself, in place of the logits that predict it.
    """

    def __init__(
        self,
        model: nn.Module,
        temperature: float = 1.0,
        fp32_head: bool = False,
        target: Target | None = None,
        trains: bool = True,
        vision: Vision | None = None,
        group: ContextGroup = ContextGroup(),
        replays_routes: bool = False,
    ) -> None:
        self.model, self.group = model, group
        self._base = base_model(model)
        self.temperature = temperature
        self.fp32_head = fp32_head
        self.fast_paths = FastPaths()
        self._target = target or Target.of(self._base)
        self.replay = Replay(self._base) if replays_routes else None
        self._transform = check_head(self._base, self._target, fp32_head, self.fast_paths)
        self._reader = ImageReader(self._base, vision) if vision else None
        routing = self.replay.routing if self.replay else None
        self.attention = check_body(self._base, self._target, trains, self.fast_paths, self._reader, routing)
        if group.size > 1:
            agree_on_compiling(self._base, group, self.attention, self.fast_paths)
        self._sights = declared_sights(self._base) if self.fast_paths["compiled_layers"] else set()
        self.attends_in_linear_memory = self.attention is not BlockAttention
        self.classifies = is_classifier(self._base)
        self.chunks_head = self.classifies or bool(self.fast_paths["chunked_head"])
        self.shares_prompts = bool(self.fast_paths["prefix_tree"])
        if group.size > 1:
            require_splittable(self._base, group.size, self.fast_paths, bool(vision))
        if self._reader and not self.shares_prompts:
            require_images(self._base, self._reader)
        if self._reader and self._target.hooks_modules:
            require_one_call_for_all_images(self._base, self._reader)
        solo_length = rope_switch_length(self._base) if self.shares_prompts or may_pad(self._base) else 1
        self._needs_token_types = trains and needs_token_types(self._base)
        self.packer = Packer(self.shares_prompts, solo_length)

    def at(self, temperature: float) -> "Scorer":
        """Return a shallow copy of the scorer with another temperature."""
        other = copy.copy(self)
        other.temperature = temperature
        return other

    @contextmanager
    def active(self) -> Iterator[None]:
        """Enable the fast paths. Both `run` and the backward pass of its results must be called inside this context."""
        compiler = self._target.compiler if self.fast_paths["compiled_layers"] else None
        on_eager = partial(self.fast_paths.ran_eagerly, "compiled_layers", type(self._base).__name__)
        with (
            routed_attention(self._base) if self.shares_prompts else nullcontext(),
            pinned_experts(experts_in(self._base)),
            controlled_routers(routers_in(self._base)),
            compiled_layers(decoder_layers(self._base), compiler, on_eager) if compiler else lean_layers(self._base),
        ):
            yield

    def run(
        self,
        sequences: list[Sequence],
        read: Reader,
        wrapped: nn.Module | None = None,
        router_loss: bool = False,
        read_hidden: Callable[[Tensor], abc.Sequence[Tensor]] | None = None,
        tokens: abc.Sequence[Integers] | None = None,
    ) -> tuple[Tensor, ...]:
        """Run one forward pass over `sequences`, and return values for their concatenated completion tokens.

        Args:
            read: Computes values from the output head.
            wrapped: The module to call instead of the model, if a distributed backend such as DDP wraps the model.
            router_loss: Whether to compute the load-balancing loss of a mixture of experts.
            read_hidden: Computes values from the hidden states that enter the output head.
            tokens: For each rank of `group`, the indices of the completion tokens that it reads, of which there must be
                at least one. By default, each reads them all.

        Returns:
            The results of `read`, followed by the results of `read_hidden` and the scalar router loss if requested.
        """
        device, reader = self._base.device, self._reader
        # A completion's last token predicts nothing, so it is fed only if the router loss or a classifier needs it.
        end = None if router_loss or self.classifies else -1
        fed = [
            Sequence(each.prompt, each.completion[:end], images=each.images, routes=each.routes) for each in sequences
        ]
        if reader and self._target.casts_weights and not any(sequence.images for sequence in sequences):
            fed.append(reader.filler)  # under FSDP2 and DeepSpeed, all ranks must run the vision tower together
        layout = self._layout(fed)
        inputs, own_places = layout.inputs(), layout.places[: len(sequences)]
        routers = routers_in(self._base) if router_loss else {}
        if hasattr(self._base.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = router_loss and not routers
        if self._needs_token_types:
            inputs.setdefault(TOKEN_TYPES, torch.zeros_like(inputs["input_ids"]))
        places, group = predicting_places(sequences, [each[self.classifies :] for each in own_places]), self.group
        tokens = tokens or [np.arange(len(places))] * group.size
        targets = index_tensor(np.concatenate([each.completion for each in sequences])[tokens[group.rank]], device)
        held = [inputs["input_ids"].numel()] * group.size
        if self.replay:
            self.replay.force(fed, layout.places, places, held[0], group.rank)

        def pick(states: Tensor) -> Tensor:
            return group.fetch(states.flatten(0, 1), held, [places[each] for each in tokens])

        def read_head(head: Head) -> tuple[Tensor, ...]:
            head = replace(head, barred=reader.vision.barred) if reader else head
            return tuple(read(head.at(self.temperature), targets.to(head.hidden.device), sequences))

        with ExitStack() as hooks:
            read_output = hooks.enter_context(self._reading_head(pick, read_head))
            hidden = hooks.enter_context(self._keeping_hidden(pick)) if read_hidden else []
            bundle = Bundle(joins=is_sharded(self.model))

            def to_scores(_module: nn.Module, _args: Any, output: Any) -> tuple[Tensor, ...]:
                series = read_output(output)
                own = read_hidden(hidden.pop()) if read_hidden else ()
                if not router_loss:
                    return bundle.wrap([*series, *own])
                logits = take_router_logits(routers) or output.router_logits
                return bundle.wrap([*series, *own, self._router_loss(logits, own_places, inputs["input_ids"])])

            # The scores must be the forward's output, which DDP and FSDP traverse to prepare the backward pass.
            hooks.enter_context(self.model.register_forward_hook(to_scores, prepend=True))
            return bundle.unwrap((wrapped or self.model)(**inputs))

    def head(self, sequences: list[Sequence], tokens: abc.Sequence[Integers] | None = None) -> Head:
        """Run the model up to its output head, and return a `Head` for the `tokens`, as in `run`."""
        held: list[Head] = []

        def keep(head: Head, targets: Tensor, _sequences: list[Sequence]) -> list[Tensor]:
            if head.weight is not None and is_sharded(self.model):  # the gathered weights are about to be freed
                head = replace(head, weight=head.weight.clone(), bias=None if head.bias is None else head.bias.clone())
            held.append(head)
            return [targets.float()]

        self.run(sequences, keep, tokens=tokens)
        return held.pop()

    def _layout(self, sequences: list[Sequence]) -> TreeLayout | PaddedLayout:
        if self.shares_prompts:
            return TreeLayout(sequences, self._base.device, self.attention, self._reader, self._sights, self.group)
        return PaddedLayout(sequences, self._base.device, self._reader)

    @contextmanager
    def _keeping_hidden(self, pick: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        held: list[Tensor] = []

        def keep(_module: nn.Module, args: tuple[Tensor]) -> None:
            held.append(pick(args[0]))

        with output_head(self._base).register_forward_pre_hook(keep, prepend=True):
            yield held

    @contextmanager
    def _reading_head(
        self, pick: Callable[[Tensor], Tensor], read: Callable[[Head], tuple[Tensor, ...]]
    ) -> Iterator[Callable[[Any], tuple[Tensor, ...]]]:
        """Yield a function that maps the model's output to the result of `read` on the tokens that `pick` selects."""
        if self.classifies:
            with watching_head(self._base) as seen:
                yield lambda _: read(Head(pick(seen["scores"]).float(), weight=None))
            return
        if (transform := self._transform) is None:
            with float32_head(self._base) if self.fp32_head else nullcontext():
                yield lambda output: read(Head(pick(output.logits), weight=None))
            return

        module = linear_head(self._base)
        bundle = Bundle(joins=is_sharded(module))
        results: list[tuple[Tensor, ...]] = []

        def from_hidden(hidden: Tensor) -> tuple[Tensor, ...]:
            dtype = torch.float32 if self.fp32_head else compute_dtype(hidden)
            hidden = pick(hidden).to(dtype)
            is_fused = self.fast_paths["fused_head"] and is_current(hidden.device)
            return bundle.wrap(read((FusedHead if is_fused else Head)(hidden, module.weight, module.bias, transform)))

        def collect(_module: nn.Module, _args: Any, result: tuple[Tensor, ...]) -> Tensor:
            results.append(bundle.unwrap(result))
            return result[0].new_empty(1, 0, module.out_features)  # the model continues with empty logits

        with replaced_head(module, from_hidden), module.register_forward_hook(collect):
            yield lambda _: results.pop()

    def _router_loss(
        self, logits: abc.Sequence[Tensor | None], places: abc.Sequence[Integers], input_ids: Tensor
    ) -> Tensor:
        """Compute the router's load-balancing loss, counting a token once for each sequence that contains it."""
        counts = np.bincount(np.concatenate(places), minlength=input_ids.numel() * self.group.size)
        token_counts = index_tensor(counts[self.group.own_slice(len(counts))], input_ids.device)
        top_k = self._base.config.get_text_config().num_experts_per_tok
        return router_balance_loss([each for each in logits if each is not None], top_k, token_counts, self.group.sum)


def as_rows(series: abc.Sequence[Tensor], lengths: abc.Sequence[int]) -> list[Tensor]:
    """Split each `[tokens, …]` tensor into rows of `lengths`, and zero-pad them to `[rows, longest, …]`."""
    shape = len(lengths), max(lengths)
    cells = index_tensor(np.flatnonzero(np.arange(shape[1]) < np.array(lengths)[:, None]), series[0].device)
    blanks = (each.new_zeros(shape[0] * shape[1], *each.shape[1:]) for each in series)
    return [blank.index_copy(0, cells, each).unflatten(0, shape) for blank, each in zip(blanks, series, strict=True)]
