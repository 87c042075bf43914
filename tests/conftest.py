import os

os.environ.setdefault("HF_HUB_OFFLINE", "1")

import pytest
import torch
from hypothesis import settings

from tests.support.heap import freeze_heap

torch.set_num_threads(1)  # the models are tiny, and tests run side by side
settings.register_profile("umbel", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("umbel")


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    freeze_heap()


@pytest.fixture
def every_layer_recomputed(monkeypatch):
    """On a GPU, tiny models would otherwise keep all their activations, and leave gradient checkpointing untested."""
    monkeypatch.setattr("umbel.learning.memory._LEFT_FREE", 1)
