"""Small KTO runs, and KTO by its definition: one row at a time."""

import copy

import pytest
import torch

from tests.support.models import EOS, naive_logits, naive_scores, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import WORDS, logged, make_config, update
from umbel import KTOConfig, KTOTrainer

FEEDBACK = [
    {"prompt": f"say {WORDS[number // 2]}:", "completion": f" {WORDS[number * 5 % 12]}", "label": number % 3 != 1}
    for number in range(11)
]


def make_kto(model=None, rows=FEEDBACK, extra=None, **options):
    """Records the start, and the labelled rows of every step."""
    model = tiny_model() if model is None else model
    config = make_config(
        KTOConfig, **{"per_device_train_batch_size": 4, "beta": 0.3, "undesirable_weight": 1.75} | options
    )
    extra = {"processing_class": tiny_tokenizer()} | (extra or {})
    trainer = KTOTrainer(model, args=config, train_dataset=rows, **extra)
    trainer.start, trainer.steps, plan_step = copy.deepcopy(trainer.model), [], trainer.plan_step

    def record(rows):
        trainer.steps += [] if trainer.is_evaluating else [rows]
        return plan_step(rows)

    trainer.plan_step = record
    return trainer


def train_kto(*arguments, **options):
    trainer = make_kto(*arguments, **options)
    trainer.train()
    return trainer


def naive_rows(rows):
    tokenizer = tiny_tokenizer()
    return [
        (tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["completion"]), EOS], row["label"]) for row in rows
    ]


def naive_step(model, reference, c, rows, previous=None):
    """The loss and the metrics of `rows`, each a prompt, a completion and a label."""

    def log_ratio(prompt, completion):
        completion = completion[: c.max_length - len(prompt)]
        return (
            naive_scores(model, prompt, completion)[0].sum()
            - naive_scores(reference, prompt, completion)[0].sum().detach()
        )

    live = [
        (prompt, completion[: c.max_length - len(prompt)], label)
        for prompt, completion, label in rows
        if len(prompt) < c.max_length
    ]
    partners = [live[i - 1][1] for i in range(len(live))] if len(live) > 1 else [previous] * bool(previous)
    mismatched = [log_ratio(row[0], partner).item() for row, partner in zip(live, partners, strict=False)]
    z = max(sum(mismatched) / len(mismatched), 0) if mismatched and c.loss_type == "kto" else 0
    loss, seen = 0, {}
    for prompt, completion, label in live:
        h = log_ratio(prompt, completion)
        if c.loss_type == "kto":
            term = 1 - torch.sigmoid(c.beta * (h - z if label else z - h))
        else:
            term = 1 - torch.sigmoid(c.beta * h) if label else torch.sigmoid(c.beta * h)
        loss = loss + (c.desirable_weight if label else c.undesirable_weight) * term / len(rows)
        logps, logits = naive_scores(model, prompt, completion)[0].sum(), naive_logits(model, prompt, completion)
        logits = logits[logits > -1e4].mean()  # without a barred token's
        for name, value in (("rewards", c.beta * h), ("logps", logps), ("logits", logits)):
            seen.setdefault(f"{name}/{'chosen' if label else 'rejected'}", []).append(value.item())
    return loss, {name: sum(values) / len(values) for name, values in seen.items()} | {"kl": z, "loss": loss.item()}


def assert_matches_kto_oracle(trainer, steps=None, reference=None):
    c, model, reference = trainer.args, copy.deepcopy(trainer.start), copy.deepcopy(reference or trainer.start)
    steps = steps or [
        [(row.prompt.ids, row.completion.ids, row.extras["label"]) for row in step] for step in trainer.steps
    ]
    previous = None
    for number, (rows, log) in enumerate(zip(steps, trainer.state.log_history[:-1], strict=True), start=1):
        model.zero_grad()
        loss, metrics = naive_step(model, reference, c, rows, previous)
        loss.backward()
        previous = rows[-1][1]
        assert {name: log[name] for name in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-4)
        assert ("rewards/margins" in log) == (len(metrics) == 8)
        with torch.no_grad():
            for ours in model.parameters():
                ours -= 0 if ours.grad is None else c.learning_rate * ours.grad
            if c.sync_ref_model and number % c.ref_model_sync_steps == 0:
                for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                    theirs.lerp_(ours, c.ref_model_mixup_alpha)
    assert relative_error(update(trainer.model, trainer.start), update(model, trainer.start)) < 1e-4
    return logged(trainer, "kl")
