"""Colocated vLLM and CUDA streams. vLLM has no build for this device, so a fake switches streams as it does."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.simulated import device
from tests.support.models import tiny_model, tiny_tokenizer
from umbel.generation import ColocatedVllm
from umbel.utils.distributed import Ranks


@pytest.fixture
def vllm(monkeypatch, tmp_path):
    """Its constructor moves the thread to a new stream. Each later call notes the stream that it finds."""
    state = SimpleNamespace(own=torch.cuda.Stream(), found=[])

    def note(*_, **__):
        state.found.append(torch.cuda.current_stream())
        return []

    def build(*_, **__):
        torch.cuda.set_stream(state.own)
        engine = MagicMock()
        engine.collective_rpc = engine.sleep = engine.llm_engine.step = note
        return engine

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=build, __version__="0.36.0"))
    monkeypatch.setitem(sys.modules, "vllm.envs", SimpleNamespace(VLLM_CACHE_ROOT=str(tmp_path)))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    state.backend = ColocatedVllm(tiny_model().cuda(), tiny_tokenizer(), torch.bfloat16, Ranks(), sleeps=True)
    yield state
    torch.cuda.set_stream(torch.cuda.default_stream())


def test_the_trainer_stays_on_its_stream_and_each_side_waits_for_the_other(vllm):
    ours = torch.cuda.default_stream()
    assert torch.cuda.current_stream() is ours
    with device.observed() as events:
        vllm.backend.sync()

    assert torch.cuda.current_stream() is ours and len(vllm.found) == 3
    assert all(stream is vllm.own for stream in vllm.found)
    assert [pair for kind, pair in events if kind == "stream wait"] == [(vllm.own, ours), (ours, vllm.own)]


def test_another_thread_steps_vllm_on_vllms_stream(vllm):
    with ThreadPoolExecutor() as pool:
        pool.submit(vllm.backend._runner.step).result()
    assert len(vllm.found) == 2 and vllm.found[-1] is vllm.own
