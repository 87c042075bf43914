"""Users' code runs on its rank's own device, in whichever thread it runs."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import torch

from tests.support.agents import asking, by_argument, played, tool
from tests.support.training import logged, train
from umbel.utils import calls


@pytest.fixture
def device(monkeypatch):
    """Stand in for rank 3's accelerator, whose current device belongs to a thread and starts at 0."""
    own = threading.local()
    accelerator = SimpleNamespace(
        current_accelerator=lambda check_available: torch.device("cuda"),
        current_device_index=lambda: getattr(own, "index", 0),
        set_device_index=lambda index: setattr(own, "index", index),
    )
    monkeypatch.setattr(calls, "torch", SimpleNamespace(accelerator=accelerator))
    monkeypatch.setattr(calls, "_loops", {})
    own.index = 3
    return accelerator.current_device_index


@pytest.mark.parametrize(
    "options",
    [{}, {"reward_timeout": 60}, {"reward_batch_size": 1, "reward_concurrency": 2}, {"max_staleness": 1}],
    ids=str,
)
def test_rewards(device, options):
    def plain(prompts):
        return [device()] * len(prompts)

    async def awaited(prompts):
        return plain(prompts)

    async def handed_on(prompts):
        return await asyncio.to_thread(plain, prompts)

    assert logged(train(rewards=[plain, awaited, handed_on], **options), "reward") == [9]


def test_tools_and_environments(device):
    async def awaited(n):
        return await asyncio.to_thread(device)

    kind = type("Own", (), {"reset": lambda self: None, "guess": tool("guess", lambda self, n: device())})
    options = {"tools": [tool("peek", lambda n: device()), tool("add", awaited)], "environment_factory": kind}
    samples, _ = played(asking("both", "guess"), by_argument, **options)
    messages = [message for sample in samples for message in sample.transcript.messages if message["role"] == "tool"]
    assert {(each["name"], each["content"]) for each in messages} == {("peek", "3"), ("add", "3"), ("guess", "3")}
