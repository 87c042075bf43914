"""The simulated device catches the faults that a run on a CPU cannot see."""

import numpy as np
import pytest
import torch

from tests.support.training import make_trainer
from umbel.generation.engine.batch import Batch
from umbel.generation.engine.choice import Chooser
from umbel.trainers.grpo.objective import Objective


def replacing_a_buffer(batch, step=Batch.step):
    step(batch)
    batch._left = batch._left + 0


def with_a_sync(chooser, logits, *rest, choose=Chooser.__call__):
    return choose(chooser, logits + 0 * logits.max().item(), *rest)


LOSS_FAULTS = {
    "on the same device": lambda batch: torch.ones(len(batch.mask), 1),
    "convert cuda:0 device type tensor to numpy": lambda batch: np.asarray(batch.mask).size,
    "for generator": lambda batch: torch.rand(1, device=batch.mask.device, generator=torch.Generator()),
}


@pytest.mark.parametrize("message", LOSS_FAULTS)
def test_a_tensor_on_the_wrong_device_raises(monkeypatch, message):
    loss = Objective._regularized
    monkeypatch.setattr(Objective, "_regularized", lambda self, batch: loss(self, batch) * LOSS_FAULTS[message](batch))
    make_trainer(use_cpu=True).train()
    with pytest.raises((RuntimeError, TypeError), match=message):
        make_trainer(use_cpu=False).train()


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [(Batch, "step", replacing_a_buffer, "has been freed"), (Chooser, "__call__", with_a_sync, "causes a host sync")],
)
def test_a_step_that_cannot_be_replayed_is_noticed(monkeypatch, owner, name, fault, reason):
    monkeypatch.setattr(owner, name, fault)
    assert reason in make_trainer(use_cpu=False).fast_paths["cuda_graphs"].reason


def test_memory_is_counted_and_runs_out(card):
    card.total_memory = torch.cuda.memory_allocated() + 10_000
    first = torch.zeros(1500, device="cuda")
    assert torch.cuda.mem_get_info() == (4000, card.total_memory)
    with pytest.raises(torch.OutOfMemoryError):
        first + 1
    del first
    assert torch.ones(2000, device="cuda").sum() == 2000
