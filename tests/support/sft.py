"""Small SFT runs, and SFT by its definition: one sequence at a time."""

import copy

import pytest
import torch

from tests.support.models import EOS, naive_logits, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import WORDS, make_config, update
from umbel import SFTConfig, SFTTrainer

PAIRS = [{"prompt": f"say {word}:", "completion": f" {word}" * (1 + n % 3)} for n, word in enumerate(WORDS[:11])]
TEXTS = [{"text": row["prompt"] + row["completion"]} for row in PAIRS]


def make_sft(model=None, rows=PAIRS, extra=None, kind=SFTTrainer, **options):
    """Records the start, and the entries of every step."""
    defaults = {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    extra = {"processing_class": tiny_tokenizer()} | (extra or {})
    model = tiny_model() if model is None else model
    trainer = kind(model, make_config(SFTConfig, **defaults | options), train_dataset=rows, **extra)
    trainer.start, trainer.steps, plan_step = copy.deepcopy(trainer.model), [], trainer.plan_step

    def record(entries):
        trainer.steps += [] if trainer.is_evaluating else [entries]
        return plan_step(entries)

    trainer.plan_step = record
    return trainer


def train_sft(*arguments, **options):
    trainer = make_sft(*arguments, **options)
    trainer.train()
    return trainer


def naive_pairs(rows):
    """Each as a prompt, a completion, and a mask over that."""
    encode = tiny_tokenizer().encode
    parts = [(encode(row["prompt"]), [*encode(row["completion"]), EOS]) for row in rows]
    return [(prompt, completion, [True] * len(completion)) for prompt, completion in parts]


def recorded(entries):
    sequences = [each for entry in entries for sample in entry for each in sample.sequences if len(each.completion)]
    return [(each.prompt.tolist(), each.completion.tolist(), each.loss_mask.tolist()) for each in sequences]


def naive_step(model, sequences, loss_type="nll"):
    logits = torch.cat([naive_logits(model, prompt, completion)[mask] for prompt, completion, mask in sequences])
    targets = torch.cat([torch.tensor(completion)[mask] for _, completion, mask in sequences]).to(logits.device)
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    loss = (losses * (-losses.detach()).exp() if loss_type == "dft" else losses).mean()
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    accuracy = (logits.argmax(-1) == targets).float().mean()
    return loss, {"loss": loss.item(), "entropy": entropy.item(), "mean_token_accuracy": accuracy.item()}


def assert_matches_sft_oracle(trainer, steps=None):
    model = copy.deepcopy(trainer.start)
    for sequences, log in zip(steps or map(recorded, trainer.steps), trainer.state.log_history[:-1], strict=True):
        model.zero_grad()
        loss, metrics = naive_step(model, sequences, trainer.args.loss_type)
        loss.backward()
        assert {name: log[name] for name in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-4)
        with torch.no_grad():
            for ours in model.parameters():
                ours -= 0 if ours.grad is None else trainer.args.learning_rate * ours.grad
    assert relative_error(update(trainer.model, trainer.start), update(model, trainer.start)) < 1e-4
