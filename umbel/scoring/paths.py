"""Choosing the fast paths of a model's scoring and training passes."""

from functools import partial

import torch
from transformers import PreTrainedModel

from umbel.kernels.attention import TreeAttention
from umbel.kernels.tree_flex import FlexAttention
from umbel.kernels.tree_plain import BlockAttention
from umbel.kernels.tree_varlen import VarlenAttention
from umbel.losses.head import LogitTransform
from umbel.modeling.attention import routed_attention
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.head import measure_logit_transform
from umbel.modeling.kernel_proofs import prove_fused_head, prove_tree_attention
from umbel.modeling.layers import prove_compiled_layers, why_not_compile
from umbel.modeling.layout import TreeLayout, predicting_places
from umbel.modeling.probe import own_logits, probe_pairs, require_same_logits, run_probe
from umbel.modeling.target import Target
from umbel.modeling.traits import require_plain_attention


def prove_head(model: PreTrainedModel, target: Target, fp32_head: bool, paths: FastPaths) -> LogitTransform | None:
    """What the model does to its head's output, if the head can be chunked."""
    name = type(model).__name__
    measure = partial(run_probe, model, measure_logit_transform)
    transform = paths.prove("chunked_head", measure, f"{name} holds all its logits at once")
    dtype = torch.float32 if fp32_head else target.precision or model.dtype
    paths.prove(
        "fused_head",
        partial(prove_fused_head, transform or LogitTransform(), dtype, target.device),
        f"{name}'s head is not fused",
        unless=target.without_triton() or paths.needing("chunked_head"),
    )
    return transform


def prove_body(model: PreTrainedModel, target: Target, trains: bool, paths: FastPaths) -> type[TreeAttention]:
    """The fastest attention that serves the model. `trains` asks for the backward pass to be proven too."""
    name = type(model).__name__
    proof = partial(run_probe, model, _prove_tree_layout)
    paths.prove("prefix_tree", proof, f"{name} is scored on padded rows, prompts repeated")
    not_here = target.without_cuda() or paths.needing("prefix_tree")
    paths.prove(
        "flex_attention",
        partial(prove_tree_attention, model, target, FlexAttention, trains),
        f"{name} does not use FlexAttention",
        unless=not_here or target.without_compiler(),
    )
    paths.prove(
        "varlen_attention",
        partial(prove_tree_attention, model, target, VarlenAttention, trains),
        f"{name} attends under dense masks, which take much memory for long completions",
        unless="`flex_attention` is on" if paths["flex_attention"] else not_here,
    )
    kernel: type[TreeAttention] = BlockAttention
    if paths["flex_attention"] or paths["varlen_attention"]:
        kernel = FlexAttention if paths["flex_attention"] else VarlenAttention
    paths.prove(
        "compiled_layers",
        partial(prove_compiled_layers, model, target, kernel, trains),
        f"{name}'s layers are not compiled",
        unless=why_not_compile(model, target)
        or ("ZeRO-3 hooks every module" if target.hooks_modules else paths.needing("prefix_tree")),
    )
    return kernel


def _prove_tree_layout(model: PreTrainedModel) -> None:
    require_plain_attention(model)
    pairs = probe_pairs(model)
    layout = TreeLayout(pairs, model.device)
    with routed_attention(model):
        logits = model(**layout.inputs()).logits[0, predicting_places(pairs, layout.places, model.device)]
    require_same_logits(model, logits, own_logits(model, pairs))
