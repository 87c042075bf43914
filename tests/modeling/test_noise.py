"""A start-up check allows for a model's own rounding noise, and still catches a fault."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AttentionInterface

from tests.support.models import tiny_model
from umbel.generation import Engine, Sampling
from umbel.generation.engine.checks import EngineOptions, EngineProof
from umbel.kernels import tree_plain
from umbel.kernels.compiler import Compiler
from umbel.modeling import attention, probe
from umbel.modeling.target import Target
from umbel.scoring import Scorer


def with_large_scores(score):
    """As in Qwen2.5, the keys have a huge bias on the slowest rotary channels, which adds to every score alike."""
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    with torch.no_grad():
        for layer in model.model.layers:
            for projection, size in ((layer.self_attn.q_proj, score * 8**0.5 / 2 / 300), (layer.self_attn.k_proj, 300)):
                projection.bias.view(-1, 8)[:, [3, 7]] = size
    return model


def test_large_scores_keep_the_prefix_tree_and_the_engine(monkeypatch):
    model = with_large_scores(24_000)
    assert Scorer(model).fast_paths["prefix_tree"]
    with Engine(model, Sampling(4)) as engine:
        assert engine.fast_paths["engine"]

    monkeypatch.setattr(probe, "_NOISE_MULTIPLE", 0)
    assert "rounding explains 0.0002" in Scorer(model).fast_paths["prefix_tree"].reason


def test_a_compiler_that_rounds_differently_is_accepted_for_such_a_model(monkeypatch):
    def in_fp32(_compiler, forward, _on_eager):
        """Inductor keeps intermediate values in fp32."""

        def call(*args, **keywords):
            with torch.autocast("cpu", enabled=False):
                return forward(*args, **keywords)

        return call

    monkeypatch.setattr(Compiler, "__call__", in_fp32)
    target = Target(torch.device("cpu"), torch.bfloat16, Compiler())
    assert Scorer(with_large_scores(120), target=target).fast_paths["compiled_layers"]
    monkeypatch.setattr(probe, "_NOISE_MULTIPLE", 0)
    assert not Scorer(with_large_scores(120), target=target).fast_paths["compiled_layers"]


@pytest.mark.parametrize("score", [0, 24_000])
def test_a_wrong_attention_is_still_caught(monkeypatch, score):
    attend = tree_plain._Block.attend
    monkeypatch.setattr(tree_plain._Block, "attend", lambda *arguments: attend(*arguments) * 1.1)
    assert "differed from its own forward's" in Scorer(with_large_scores(score)).fast_paths["prefix_tree"].reason


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_route_that_rounding_changes_neither_fails_a_check_nor_hides_a_fault(monkeypatch, is_wrong):
    """Umbel's attention is off by 0.001%, which is enough for a router whose experts are all but tied."""
    model = tiny_model("qwen3-moe")
    for layer in model.model.layers:
        gate = layer.mlp.gate
        with torch.no_grad():
            gate.weight.copy_(gate.weight[:1] * (1 + 1e-7 * torch.randn_like(gate.weight)))
    attend, factor = attention._route, 1.1 if is_wrong else 1 + 1e-5
    monkeypatch.setitem(
        AttentionInterface._global_mapping, "umbel", lambda *given, **more: (attend(*given, **more)[0] * factor, None)
    )
    assert bool(Scorer(model).fast_paths["prefix_tree"]) != is_wrong
    with pytest.raises(probe.UnsupportedModelError, match="differed") if is_wrong else nullcontext():
        assert EngineProof(model, Sampling(4), options=EngineOptions(drafts=2)).fast_paths["speculative_decoding"]
