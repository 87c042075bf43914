"""Convolutions and scans on the prefix tree and in the engine, against the model's own forward on each sequence."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.models import ARCHITECTURES, assert_scores_match, tiny_model
from tests.support.sampling import assert_drawn_as_alone, engine_passes, run_engine, varied_requests
from umbel.generation import Engine, Request, Sampling, UnsupportedModelError, WaveBudget
from umbel.kernels.recurrent_tree import TreeRecurrence
from umbel.scoring import Scorer
from umbel.types import Sequence

KINDS = [
    name for name in ("qwen3.5-delta-net", "granite4-mamba2", "lfm2-convolution") if ARCHITECTURES[name].shares_prompts
]
SAMPLING = Sampling(max_tokens=30, stop_ids=(2,))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", KINDS)
def test_any_tree_gives_each_sequences_values_and_gradients(name, seed):
    draw, sequences = random.Random(seed), [()]
    for _ in range(9):
        earlier = draw.choice(sequences)
        rest = draw.choices(range(3, 30), k=draw.choice([2, 3, 7, 70, 140]))
        sequences.append((*earlier[: draw.randint(0, len(earlier))], *rest)[:400])
    scorer = Scorer(tiny_model(name))
    assert scorer.shares_prompts
    assert_scores_match(scorer, [Sequence(ids[:1], ids[1:]) for ids in sequences[1:]], 1.0, tolerance=2e-4)


@pytest.mark.parametrize("states", [200, 4])
@pytest.mark.parametrize("name", [*KINDS, "gemma4-shared-keys", "gpt-oss-sinks", "llama4-chunks"])
def test_a_completion_depends_on_its_request_alone(name, states):
    model = tiny_model(name)
    with Engine(model, SAMPLING) as first:
        total = 8 * states * max(first.proof.slot_bytes, 3000) // 3
    budget = replace(WaveBudget.for_model(model), total=total, prefilled_token=total // 200, logits_row=1)
    with Engine(model, SAMPLING, budget, max_rows=5, proof=first.proof) as engine:
        assert_drawn_as_alone(model, SAMPLING, run_engine(engine, varied_requests(11, group=3, longest=30)))


def test_the_engine_goes_on_from_kept_states():
    model, sampling = tiny_model(KINDS[0]), Sampling(max_tokens=10)
    start = random.Random(0).choices(range(3, 30), k=50)
    wanted = [Request([*start, own, 9, 9], own * 10 + member) for own in range(3, 9) for member in range(3)]
    with Engine(model, sampling) as engine, engine_passes(model) as sizes:
        pairs = run_engine(engine, wanted)
        assert sum(sizes["prefill"]) == 50 + 6 * 3

        sizes["prefill"].clear()
        pairs += run_engine(engine, [Request([*r.ids, *c.ids, 8, 7], r.seed + 100) for r, c in pairs])
        assert sum(sizes["prefill"]) == 18 * (1 + 2)
    assert_drawn_as_alone(model, sampling, pairs)


@pytest.mark.parametrize("method", ["convolve", "scan"])
def test_a_leak_too_small_for_the_logits_is_caught(method, monkeypatch):
    exact = getattr(TreeRecurrence, method)

    def leaky(*arguments):
        output = exact(*arguments)
        return output + 1e-2 * output.roll(1, 2 if method == "convolve" else 1)

    monkeypatch.setattr(TreeRecurrence, method, leaky)
    model = tiny_model(KINDS[0]).to(torch.bfloat16)
    assert "leaks" in Scorer(model).fast_paths["prefix_tree"].reason
    with pytest.raises(UnsupportedModelError, match="leaks"):
        Engine(model, SAMPLING)
