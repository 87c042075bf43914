"""One rank's peak memory under context parallelism. The other ranks do not exist, so they send it zeros."""

import numpy as np
import pytest
import torch

from tests.kernels import stand_ins
from tests.support.models import read_scores, tiny_model
from umbel import Sequence
from umbel.scoring import Scorer
from umbel.utils import context_group
from umbel.utils.context_group import ContextGroup

SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 16, "num_attention_heads": 8, "vocab_size": 512}


def peak_activations(size):
    model = tiny_model("qwen3", **SIZES, num_hidden_layers=2, max_position_embeddings=2048).bfloat16().cuda().train()
    model.gradient_checkpointing_enable()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    scorer, sample = Scorer(model, group=ContextGroup(size - 1, size)), Sequence([5] * 49, [6] * 2000)
    assert scorer.fast_paths["flex_attention"]
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    with scorer.active():
        scorer.run([sample], read_scores, tokens=np.array_split(np.arange(2000), size))[0].sum().backward()
    return torch.cuda.max_memory_allocated() - held


def test_a_rank_holds_its_share_of_the_activations(monkeypatch):
    monkeypatch.setattr(
        context_group, "_all_to_all", lambda rows, _, counts: rows.new_zeros(sum(counts), *rows.shape[1:])
    )
    monkeypatch.setattr(ContextGroup, "gather", lambda group, value: [value] * group.size)
    monkeypatch.setattr(stand_ins, "visible_by", stand_ins._visible)  # The real kernel keeps no dense mask.
    whole = peak_activations(1)
    for size in (2, 4):
        print(size, share := peak_activations(size) * size / whole)
        assert share == pytest.approx(1, abs=0.2)
