"""Selection of the fast paths for a model's scoring and training passes."""

import inspect
import logging
from contextlib import ExitStack
from functools import partial

import torch
from transformers import PreTrainedModel

from umbel.kernels.attention import TreeAttention
from umbel.kernels.tree_flex import FlexAttention
from umbel.kernels.tree_plain import BlockAttention
from umbel.kernels.tree_varlen import VarlenAttention
from umbel.losses.head import LogitTransform
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.head import measure_logit_transform
from umbel.modeling.images import ImageReader
from umbel.modeling.kernel_checks import check_fused_head, check_tree_attention
from umbel.modeling.layer_checks import check_compiled_layers
from umbel.modeling.layers import why_not_compile
from umbel.modeling.layout import predicting_places
from umbel.modeling.layout_checks import check_tree_layout, logits_alone, probe_inputs, reads_beyond
from umbel.modeling.probe import UnsupportedModelError, own_logits, probe_sequences, require_same_logits, run_probe
from umbel.modeling.routing import Routing
from umbel.modeling.target import Target
from umbel.modeling.ulysses import why_not_split
from umbel.scoring.padded import PaddedLayout
from umbel.utils.classifiers import is_classifier
from umbel.utils.context_group import ContextGroup
from umbel.utils.tensors import index_tensor

logger = logging.getLogger(__name__)

TOKEN_TYPES = "mm_token_type_ids"


def check_head(model: PreTrainedModel, target: Target, fp32_head: bool, paths: FastPaths) -> LogitTransform | None:
    """Run the start-up checks of the output head, and return its logit transform, or None if it cannot be chunked."""
    name = type(model).__name__
    measure = partial(run_probe, model, measure_logit_transform)
    no_head = "a classifier has no LM head" if is_classifier(model) else None
    transform = paths.check("chunked_head", measure, f"{name} holds all its logits at once", unless=no_head)
    dtype = torch.float32 if fp32_head else target.precision or model.dtype
    paths.check(
        "fused_head",
        partial(check_fused_head, transform or LogitTransform(), dtype, target.device),
        f"{name}'s head is not fused",
        unless=target.without_triton() or paths.needing("chunked_head"),
    )
    return transform


def check_body(
    model: PreTrainedModel,
    target: Target,
    trains: bool,
    paths: FastPaths,
    reader: ImageReader | None,
    routing: Routing | None = None,
) -> type[TreeAttention]:
    """Run the start-up checks of the decoder layers, and return the fastest attention kernel that passes.

    If `trains` is set, the backward pass is checked too.
    """
    name = type(model).__name__
    check = partial(run_probe, model, partial(check_tree_layout, reader=reader))
    paths.check("prefix_tree", check, f"{name} is scored on padded rows, prompts repeated")
    unavailable = target.without_cuda() or paths.needing("prefix_tree")
    two_way = bool(reader and paths["prefix_tree"] and reader.two_way)
    paths.check(
        "flex_attention",
        partial(check_tree_attention, model, target, FlexAttention, trains, two_way=two_way),
        f"{name} does not use FlexAttention",
        unless=unavailable or target.without_compiler(),
    )
    paths.check(
        "varlen_attention",
        partial(check_tree_attention, model, target, VarlenAttention, trains, two_way=two_way),
        f"{name} attends under dense masks, which take much memory for long completions",
        unless="`flex_attention` is on" if paths["flex_attention"] else unavailable,
    )
    kernel: type[TreeAttention] = BlockAttention
    if paths["flex_attention"] or paths["varlen_attention"]:
        kernel = FlexAttention if paths["flex_attention"] else VarlenAttention
    paths.check(
        "compiled_layers",
        partial(check_compiled_layers, model, target, kernel, trains, routing),
        f"{name}'s layers are not compiled",
        unless=why_not_compile(model, target)
        or ("ZeRO-3 hooks every module" if target.hooks_modules else paths.needing("prefix_tree")),
    )
    return kernel


def agree_on_compiling(
    model: PreTrainedModel, group: ContextGroup, kernel: type[TreeAttention], paths: FastPaths
) -> None:
    """Turn compiled layers off unless all ranks of `group` compile the same kernel, which sets how a row is padded."""
    kernels = group.gather(kernel.__name__ if paths["compiled_layers"] else None)
    if paths["compiled_layers"] and len(set(kernels)) > 1:
        reason = "a start-up check failed on only some ranks of the context-parallel group"
        paths.turn_off("compiled_layers", f"{type(model).__name__}'s layers are not compiled", reason)


def require_splittable(model: PreTrainedModel, size: int, paths: FastPaths, reads_images: bool) -> None:
    """Raise unless context parallelism can split the model's rows over `size` ranks."""
    needed = ["prefix_tree"] if is_classifier(model) else ["prefix_tree", "chunked_head"]
    missing = (f"`{name}` is off: {paths[name].reason}" for name in needed if not paths[name])
    if reason := next(missing, None) or ("the run has images" if reads_images else why_not_split(model, size)):
        raise NotImplementedError(
            f"`context_parallel_size={size}` does not support {type(model).__name__}, because {reason}. Change the "
            "size, or save memory with `activation_offloading=True` instead."
        )


def require_images(model: PreTrainedModel, reader: ImageReader) -> None:
    try:
        run_probe(model, lambda each: logits_alone(each, probe_inputs(each, reader, images=1), reader))
    except UnsupportedModelError as reason:
        raise ValueError(
            f"{type(model).__name__} cannot read the processor's images, because {reason}. Use the model's own "
            "processor, and a reference or a teacher that has the same."
        ) from reason


def needs_token_types(model: PreTrainedModel) -> bool:
    """Return whether the model raises in training mode without image token types, even for text-only input."""

    def refuses(each: PreTrainedModel) -> bool:
        each.training = each.base_model.training = True  # `run_probe` restores each module's mode
        try:
            own_logits(each, probe_sequences(each)[:1])
        except ValueError as error:
            return TOKEN_TYPES in str(error)
        return False

    try:
        return TOKEN_TYPES in inspect.signature(model.forward).parameters and run_probe(model, refuses)
    except UnsupportedModelError:
        return False


def require_one_call_for_all_images(model: PreTrainedModel, reader: ImageReader) -> None:
    """Raise if the number of module calls in a forward pass depends on the number of images.

    ZeRO-3 gathers a module's weights at each call, so ranks with different numbers of images would hang.
    """

    def calls(model: PreTrainedModel, images: int) -> int:
        seen: list[None] = []
        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: seen.append(None)))
            model(**PaddedLayout(probe_inputs(model, reader, images), model.device, reader).inputs())
        return len(seen)

    if run_probe(model, lambda each: calls(each, 1) != calls(each, 2)):
        raise NotImplementedError(
            f"{type(model).__name__} runs some layers once for each image, so ranks would hang under ZeRO-3. Use "
            "FSDP2 or ZeRO-2."
        )


def may_pad(model: PreTrainedModel) -> bool:
    """Return whether sequences of unequal length can share a padded batch. Raise if the model is not causal."""
    try:
        looks_ahead = run_probe(model, _looks_ahead)
    except UnsupportedModelError:
        return False
    if looks_ahead:
        raise ValueError(
            f"{type(model).__name__} reads later tokens when it predicts one, so it cannot be trained to generate. "
            "Load a causal language model. An encoder such as BERT becomes one with `is_decoder=True`."
        )
    try:
        run_probe(model, _check_padded_layout)
    except UnsupportedModelError as reason:
        logger.warning("%s is scored one sequence at a time, because %s.", type(model).__name__, reason)
        return False
    return True


def _looks_ahead(model: PreTrainedModel) -> bool:
    sequence = probe_sequences(model)[0]
    return reads_beyond(model, PaddedLayout([sequence], model.device).inputs(), list(range(len(sequence.prompt))))


def _check_padded_layout(model: PreTrainedModel) -> None:
    sequences = probe_sequences(model)
    layout = PaddedLayout(sequences, model.device)
    logits = model(**layout.inputs()).logits.flatten(0, 1)[
        index_tensor(predicting_places(sequences, layout.places), model.device)
    ]
    require_same_logits(model, logits, own_logits(model, sequences))
