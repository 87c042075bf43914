"""Real models' layers, at their real widths, through Inductor's CUDA code generation for four cards."""

import random
import re
from itertools import product

import pytest
from torch._dynamo.utils import counters

from tests.cards.card import CARDS, fake_card
from tests.cards.passes import decoding, shallow_model, shared_inputs, train_on, training_scorer
from umbel.utils.models import base_model

MODELS = ["Qwen3-1.7B", "Qwen3.5", "Gemma 4", "Qwen3-30B-A3B"]
IN_CI = [("Qwen3-1.7B", "H100"), ("Qwen3.5", "RTX 4090"), ("Gemma 4", "T4"), ("Qwen3-30B-A3B", "A100")]
TRIAL = 5, [126] * 37  # the pack of the start-up check


def forward_graphs(compiled):
    return [graph for graph in compiled.graphs if not graph.is_backward]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("name", "card"), [each if each in IN_CI else slow(*each) for each in product(MODELS, CARDS)])
def test_layers_compile_forward_and_backward_and_attention_fits_shared_memory(name, card):
    model = shallow_model(name, card, layers=2)
    with fake_card(card) as compiled:
        train_on(scorer := training_scorer(model, card), card, 5, [126, 200])

    assert scorer.fast_paths["compiled_layers"] and any(graph.is_backward and graph.runs for graph in compiled.graphs)
    assert sum("flex_attention_backward" in kernel for kernel, _ in compiled.kernels) >= 1
    # A scan runs between two graphs, and so does attention with heads of 512 on a T4, where no tile of it fits.
    has_breaks = name == "Qwen3.5" or (name, card) == ("Gemma 4", "T4")
    assert bool(counters["graph_break"]) == has_breaks
    if not has_breaks:  # each layer runs once forward, and again in the backward pass
        assert sum(graph.runs for graph in forward_graphs(compiled)) == 2 * len(base_model(model).model.layers)


@pytest.mark.parametrize(
    ("name", "lora"), [("Qwen3-1.7B", False), slow("Qwen3-8B", True), slow("Qwen3-30B-A3B", False)]
)
def test_fifty_lengths_compile_nothing_after_the_first(name, lora):
    awkward = [2, 127, 128, 129, 255, 256, 257, 2048, 2560, 4096, 5120, 8192, 16384, 65536]
    lengths = awkward + random.Random(0).sample(range(3, 20_000), 50 - len(awkward))
    model = shallow_model(name, "H100", lora, layers=2)
    with fake_card("H100", assembles=lambda _: False) as compiled:
        train_on(scorer := training_scorer(model, "H100"), "H100", *TRIAL)
        warm = len(compiled.graphs)
        for length in lengths:
            train_on(scorer, "H100", 1, [length])
    assert len(compiled.graphs) == warm == 2 and scorer.fast_paths["compiled_layers"]


@pytest.mark.parametrize(
    ("name", "lora", "most"),
    [
        ("Qwen3-1.7B", False, 12),
        slow("Qwen2.5-1.5B", False, 12),
        ("Qwen3-8B", True, 21),
        slow("Qwen2.5-1.5B", True, 21),
    ],
)
def test_launches_for_each_layer_in_decoding(name, lora, most):
    model, shared = shallow_model(name, "H100", lora), shared_inputs(name)
    with fake_card("H100", assembles=lambda _: True) as compiled, decoding(model, "H100", shared) as step:
        for rows in (16, 128, 64, 192, 1024):
            step(rows)
    layer, _draw = compiled.graphs  # one graph serves every layer and every number of rows
    layers = len(base_model(model).model.layers)
    assert layer.runs == 5 * layers and not counters["graph_break"]
    # tests/simulated/test_graphs.py counts the three launches of the attention operator.
    assert layer.source.count("= torch.ops.umbel.attention") == 1 and layer.launches + 3 <= most


@pytest.mark.parametrize(
    ("name", "card"),
    [("Qwen3-30B-A3B", "H100"), slow("Qwen3-30B-A3B", "A100"), slow("Gemma 4", "RTX 4090"), ("Qwen3.5", "T4")],
)
def test_other_models_decode_compiled(name, card):
    model, shared = shallow_model(name, card), shared_inputs(name)
    with fake_card(card, assembles=lambda _: True) as compiled, decoding(model, card, shared) as step:
        step(16)
        warm = len(compiled.graphs)
        step(128)
    assert len(compiled.graphs) == warm <= 5
    assert any("grouped_mm" in graph.source for graph in compiled.graphs) == ((name, card) == ("Qwen3-30B-A3B", "H100"))


def test_drafts_compile_once_and_leave_the_layer_one_graph():
    model, shared = shallow_model("Qwen3-1.7B", "H100", layers=1), shared_inputs("Qwen3-1.7B")
    with fake_card("H100", assembles=lambda _: True) as compiled, decoding(model, "H100", shared) as step:
        for rows, drafts in ((128, 4), (16, 0), (64, 2), (192, 1)):
            step(rows, drafts)
    assert len(compiled.graphs) == 4 and not counters["graph_break"]  # the lookup, the layer, the draw and the entries


def test_lora_needs_no_cpp_compiler():
    with fake_card("H100", assembles=lambda _: False) as compiled:
        train_on(training_scorer(shallow_model("Qwen3-1.7B", "H100", True, layers=1), "H100"), "H100", *TRIAL)
    assert compiled.graphs and not any("cpp_fused" in graph.source for graph in compiled.graphs)


def test_top_p_sorts_nothing():
    model, shared = shallow_model("Qwen3-1.7B", "H100", layers=1), shared_inputs("Qwen3-1.7B")
    with fake_card("H100", assembles=lambda _: True) as compiled, decoding(model, "H100", shared, top_p=0.9) as step:
        step(128)
    assert len(compiled.graphs) == 4  # the layer, the cut, the draw and the log-probabilities
    assert not any(re.search(r"aten\.(sort|topk)|sort_with_index", graph.source) for graph in compiled.graphs)
