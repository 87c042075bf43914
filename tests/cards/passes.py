"""Umbel's training pass and decoding step on a fake card. Start-up checks need values, so they are skipped."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import MagicMock, patch

import numpy as np
import torch

from tests.cards.card import CARDS, DEVICE
from tests.support.models import read_scores
from tests.support.real_shapes import meta_model
from umbel.generation import Sampling
from umbel.generation.engine import projections
from umbel.generation.engine.batch import Batch, Shape
from umbel.generation.engine.choice import Chooser
from umbel.generation.engine.drafts import Drafter
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.runner import Kernels, Runner
from umbel.kernels import head_triton, paged_triton
from umbel.kernels.compiler import Compiler
from umbel.kernels.tree_flex import FlexAttention
from umbel.losses.head import LogitTransform
from umbel.modeling import twin
from umbel.modeling.fast_paths import FastPath, refuse_eager
from umbel.modeling.routers import routers_in
from umbel.modeling.target import Target
from umbel.scoring import Scorer
from umbel.types import Sequence
from umbel.utils.models import base_model, vocabulary_size

LAYER_TYPES = {"Qwen3.5": ["linear_attention", "full_attention"], "Gemma 4": ["sliding_attention", "full_attention"]}


def shallow_model(name, card, lora=False, layers=4):
    """Its weights have the dtypes that they get when a trainer loads it by name."""
    types = {"layer_types": LAYER_TYPES[name] * (layers // 2)} if name in LAYER_TYPES else {}
    return meta_model(name, CARDS[card].dtype if lora else torch.float32, lora, num_hidden_layers=layers, **types)


def place(model):
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            fake = torch.empty(parameter.shape, dtype=parameter.dtype, device=DEVICE)
            setattr(module, name, torch.nn.Parameter(fake, parameter.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=DEVICE))
    return model


def training_scorer(model, card):
    def head(_model, _target, _fp32_head, paths):
        paths.update(chunked_head=FastPath(), fused_head=FastPath())
        return LogitTransform()

    def body(_model, _target, _trains, paths, _reader, _routing):
        paths.update(prefix_tree=FastPath(), compiled_layers=FastPath())
        return FlexAttention

    with patch.multiple("umbel.scoring.scorer", check_head=head, check_body=body):
        scorer = Scorer(place(model), target=Target(DEVICE, CARDS[card].dtype, Compiler()))
    base_model(model).gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    return scorer


def train_on(scorer, card, prompt, completions):
    """Run a pack of one prompt with completions of these lengths, forward and backward."""
    draw = partial(np.random.default_rng(0).integers, 3, 100_000)
    start = tuple(draw(prompt).tolist())
    # tests/kernels compiles the Triton kernels for each card.
    with patch.multiple(head_triton, _add=MagicMock(), _gradient=MagicMock()), scorer.active():
        with torch.autocast("cuda", CARDS[card].dtype):
            pairs = [Sequence(start, tuple(draw(length).tolist())) for length in completions]
            values = scorer.run(pairs, read_scores, router_loss=bool(routers_in(base_model(scorer.model))))
        sum(each.sum() for each in values).backward()


def shared_inputs(name):
    model = shallow_model(name, "H100").bfloat16()
    with patch.object(projections, "own_logits", _on_meta), torch.no_grad():
        return projections.shared_inputs(model)


def _on_meta(model, _pairs):
    types = getattr(model.config, "layer_types", None)
    mask = dict.fromkeys(types) if types else torch.zeros(1, 1, 4, 4, dtype=torch.bool, device="meta")
    model(input_ids=torch.zeros(1, 4, dtype=torch.long, device="meta"), attention_mask=mask, use_cache=False)


def _real_type(value):
    """A fake parameter is of the class `FakeTensor`, and so would pass for a quantized one."""
    return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else type(value)


@contextmanager
def decoding(model, card, shared, **options):
    """Yield a function that takes a step of so many rows."""
    model, sampling = base_model(place(model)), Sampling(max_tokens=512, stop_ids=(1,), **options)
    compiler = Compiler(combines_kernels=True)
    kernels = Kernels(paged_triton.TritonPagedAttention, shared, compiler, on_eager=refuse_eager)
    states = 2050 if "linear_attention" in (getattr(model.config, "layer_types", None) or ()) else 0
    limits = Limits(64, 600, 600, 1024, 16384, 16, pads=True, states=states)
    with (
        patch.object(projections, "_joined", lambda weights, _: torch.cat(weights)),  # fakes have no memory to share
        patch.object(projections, "type", _real_type, create=True),
        patch.object(twin, "type", _real_type, create=True),
    ):
        runner = Runner(model, sampling, Target(DEVICE, CARDS[card].dtype, compiler), kernels, limits.page)
    runner.grow(limits.pages, states)
    drafter = Drafter(10**6, DEVICE, compiler)
    drafter._table = torch.zeros(2**22 - 1, dtype=torch.long, device=DEVICE)

    def step(rows, drafts=0):
        shape, chooser = (
            Shape(rows, max(rows // 8, 1), 8, 16, 16, drafts),
            Chooser(sampling, vocabulary_size(model), DEVICE),
        )
        with runner.mode():
            Batch(shape, runner, chooser, limits, drafter).step()

    yield step
    runner.close()
