"""Small reward model runs, and their oracle: the classifier's own forward pass on one sequence at a time."""

import copy

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support.dpo import PAIRS
from tests.support.models import EOS, relative_error, tiny_config, tiny_tokenizer
from tests.support.training import make_config, update
from umbel import RewardConfig, RewardTrainer

ROWS = [row | {"margin": number % 3 / 2} for number, row in enumerate(PAIRS)]


def tiny_classifier(name="llama", **overrides):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(tiny_config(name, **{"num_labels": 1} | overrides)).eval()


def make_reward(model=None, rows=ROWS, extra=None, **options):
    model = tiny_classifier() if model is None else model
    defaults = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "center_rewards_coefficient": 0.1}
    extra = {"processing_class": tiny_tokenizer()} | (extra or {})
    trainer = RewardTrainer(model, make_config(RewardConfig, **defaults | options), train_dataset=rows, **extra)
    trainer.start = copy.deepcopy(trainer.model)
    return trainer


def train_reward(*arguments, **options):
    trainer = make_reward(*arguments, **options)
    trainer.train()
    return trainer


def naive_rewards(model, rows):
    """The rewards of rows of strings, as `[rows, 2]`."""
    encode = tiny_tokenizer().encode
    texts = [row.get("prompt", "") + row[side] for row in rows for side in ("chosen", "rejected")]
    inputs = [torch.tensor([[*encode(text), EOS]], device=model.device) for text in texts]
    return torch.cat([model(input_ids=ids, use_cache=False).logits for ids in inputs]).view(-1, 2).cpu().double()


def naive_step(model, rows, centering):
    chosen, rejected = (rewards := naive_rewards(model, rows)).T
    margins = torch.tensor([row.get("margin", 0) for row in rows])
    loss = (1 + (rejected + margins - chosen).exp()).log().mean() + centering * ((chosen + rejected) ** 2).mean()
    metrics = {"loss": loss, "accuracy": (chosen > rejected).double().mean(), "margin": (chosen - rejected).mean()}
    metrics |= {"min_reward": rewards.min(), "mean_reward": rewards.mean(), "max_reward": rewards.max()}
    return loss, {name: value.item() for name, value in metrics.items()}


def assert_matches_reward_oracle(trainer, rows=ROWS):
    c, model = trainer.args, copy.deepcopy(trainer.start)
    size = c.per_device_train_batch_size * c.gradient_accumulation_steps * c.world_size
    steps = [rows[start : start + size] for start in range(0, len(rows), size)] * c.max_steps
    for step, log in zip(steps[: c.max_steps], trainer.state.log_history[:-1], strict=True):
        model.zero_grad()
        loss, metrics = naive_step(model, step, c.center_rewards_coefficient or 0)
        loss.backward()
        assert {name: log[name] for name in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-4)
        with torch.no_grad():
            for each in model.parameters():
                each -= 0 if each.grad is None else c.learning_rate * each.grad
    assert relative_error(update(trainer.model, trainer.start), update(model, trainer.start)) < 1e-4
