"""Small DPO runs, and DPO by its definition: one sequence at a time, and one formula for each loss."""

import copy
import math

import pytest
import torch

from tests.support.models import EOS, naive_logits, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import WORDS, make_config, update
from umbel import DPOConfig, DPOTrainer

PAIRS = [
    {"prompt": f"say {WORDS[number]}:", "chosen": f" {WORDS[number * 5 % 12]}", "rejected": f" {WORDS[11 - number]}s"}
    for number in range(11)
]


def make_dpo(model=None, rows=PAIRS, extra=None, **options):
    """Records the start, and the pairs of every step."""
    model = tiny_model() if model is None else model
    config = make_config(DPOConfig, **{"per_device_train_batch_size": 4, "learning_rate": 0.01} | options)
    extra = {"processing_class": tiny_tokenizer()} | (extra or {})
    trainer = DPOTrainer(model, args=config, train_dataset=rows, **extra)
    trainer.start, trainer.steps, plan_step = copy.deepcopy(trainer.model), [], trainer.plan_step

    def record(pairs):
        trainer.steps += [] if trainer.is_evaluating else [pairs]
        return plan_step(pairs)

    trainer.plan_step = record
    return trainer


def train_dpo(*arguments, **options):
    trainer = make_dpo(*arguments, **options)
    trainer.train()
    return trainer


def naive_pairs(rows):
    encode = tiny_tokenizer().encode
    return [(encode(row["prompt"]), [*encode(row["chosen"]), EOS], [*encode(row["rejected"]), EOS]) for row in rows]


def naive_loss(name, c, policy, reference, lengths):
    """Each pair's loss. The arguments are lists of (chosen, rejected)."""
    beta, flips, sigma = c.beta, c.label_smoothing, torch.sigmoid
    ratios = [(ours[0] - theirs[0], ours[1] - theirs[1]) for ours, theirs in zip(policy, reference, strict=True)]
    if name == "aot":
        ours, theirs = (sorted(won - lost for won, lost in each) for each in (policy, reference))
        ratios = list(zip(ours, theirs, strict=True))
    if name == "aot_unpaired":
        ratios = list(zip(*map(sorted, zip(*ratios, strict=True)), strict=True))

    def derivative(log_ratio):
        u, alpha = log_ratio.exp(), c.f_alpha_divergence_coef
        return {
            "reverse_kl": lambda: log_ratio,
            "forward_kl": lambda: 1 - 1 / u,
            "js_divergence": lambda: (2 * u / (1 + u)).log(),
            "alpha_divergence": lambda: (u ** (alpha - 1) - 1) / (alpha - 1),
        }[c.f_divergence_type]()

    def of_pair(won, lost, sizes):
        x = beta * (derivative(won) - derivative(lost))
        per_token = derivative(won) / sizes[0] - derivative(lost) / sizes[1]
        p, a, blend = sigma(x), flips / (1 - flips), sigma(x / c.discopop_tau)
        return {
            "sigmoid": lambda: -p.log(),
            "sigmoid_norm": lambda: -sigma(beta * per_token).log(),
            "hinge": lambda: (1 - x).clamp(min=0),
            "ipo": lambda: (per_token - 1 / (2 * beta)) ** 2,
            "exo_pair": lambda: p * (p / (1 - flips)).log() + (1 - p) * ((1 - p) / flips).log(),
            "robust": lambda: (-(1 - flips) * p.log() + flips * (1 - p).log()) / (1 - 2 * flips),
            "udpo": lambda: -(p + a * (1 - p)).log() * (1 + math.sqrt(a)) / (1 - math.sqrt(a)),
            "discopop": lambda: -(1 - blend) * p.log() + blend * (-x).exp(),
            "nca_pair": lambda: -sigma(beta * won).log() - (sigma(-beta * won) * sigma(-beta * lost)).log() / 2,
            "bco_pair": lambda: -(sigma(beta * won) * sigma(-beta * lost)).log(),
            "sppo_hard": lambda: (won - 1 / (2 * beta)) ** 2 + (lost + 1 / (2 * beta)) ** 2,
            "apo_zero": lambda: 1 - sigma(beta * won) + sigma(beta * lost),
            "apo_down": lambda: sigma(beta * won) + 1 - p,
            "aot": lambda: -(1 - flips) * p.log() - flips * (1 - p).log(),
        }[name.removesuffix("_unpaired")]()

    return torch.stack([of_pair(*pair, sizes) for pair, sizes in zip(ratios, lengths, strict=True)])


def naive_step(model, reference, c, pairs):
    """The loss and the metrics of `pairs`, each a prompt and its two completions."""

    def limited(prompt, completion):
        if (excess := len(prompt) + len(completion) - c.max_length) <= 0:
            return prompt, completion
        if c.truncation_mode == "keep_start":
            return prompt, completion[:-excess]
        kept, seam = [*prompt, *completion][excess:], max(len(prompt) - excess, 1)
        return kept[:seam], kept[seam:]

    def read(network, prompt, completion, shared):
        logits = naive_logits(network, prompt, completion).double()
        tokens = logits.log_softmax(-1)[range(len(completion)), list(completion)]
        return {
            "tokens": tokens,
            "total": tokens[:shared].sum() + (1 if c.ld_alpha is None else c.ld_alpha) * tokens[shared:].sum(),
            "weight": (tokens - logits.softmax(-1).square().sum(-1).log()).mean().exp().item(),
            "logits": logits[:, logits[0] > -1e4].mean(-1),  # without a barred token's
            "hits": (logits.argmax(-1).cpu() == torch.tensor(completion)).double(),
        }

    sequences = [[limited(prompt, each) for each in completions] for prompt, *completions in pairs]
    sequences = [pair for pair in sequences if pair[0][1]]
    lengths = [[len(completion) for _, completion in pair] for pair in sequences]
    ours, theirs = (
        [[read(network, *each, min(sizes)) for each in pair] for pair, sizes in zip(sequences, lengths, strict=True)]
        for network in (model, reference)
    )
    policy = [[each["total"] for each in pair] for pair in ours]
    frozen = [[each["total"].detach() for each in pair] for pair in theirs]
    weights = torch.tensor([won["weight"] * lost["weight"] if c.use_weighting else 1 for won, lost in ours])

    def token_mean(name, side):
        return torch.cat([pair[side][name] for pair in ours]).mean()

    loss = 0
    for name, weight in zip(c.loss_type, c.loss_weights or [1] * len(c.loss_type), strict=True):
        losses = -token_mean("tokens", 0) if name == "sft" else naive_loss(name, c, policy, frozen, lengths)
        loss = loss + weight * (weights.to(losses.device) * losses).mean()
    totals = torch.tensor([[each.item() for each in pair] for pair in policy])
    rewards = c.beta * (totals - torch.tensor(frozen))
    metrics = {"loss": loss, "rewards/margins": -rewards.diff().mean(), "mean_token_accuracy": token_mean("hits", 0)}
    for side, name in enumerate(("chosen", "rejected")):
        metrics[f"logps/{name}"], metrics[f"rewards/{name}"] = totals[:, side].mean(), rewards[:, side].mean()
        metrics[f"logits/{name}"] = token_mean("logits", side)
    if rewards.diff().abs().min() > 1e-4:  # a tie is decided by rounding
        metrics["rewards/accuracies"] = (rewards.diff() < 0).double().mean()
    return loss, {name: value.item() for name, value in metrics.items()}


def assert_matches_dpo_oracle(trainer, steps=None, reference=None):
    """`steps` are lists of (prompt, chosen, rejected). By default they are those that the trainer got."""
    c, model, reference = trainer.args, copy.deepcopy(trainer.start), copy.deepcopy(reference or trainer.start)
    steps = steps or [
        [(won.prompt.ids, won.completion.ids, lost.completion.ids) for won, lost in step] for step in trainer.steps
    ]
    for number, (pairs, log) in enumerate(zip(steps, trainer.state.log_history[:-1], strict=True), start=1):
        model.zero_grad()
        loss, metrics = naive_step(model, reference, c, pairs)
        loss.backward()
        assert {name: log[name] for name in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-4)
        with torch.no_grad():
            for ours in model.parameters():
                ours -= 0 if ours.grad is None else c.learning_rate * ours.grad
            if c.sync_ref_model and number % c.ref_model_sync_steps == 0:
                for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                    theirs.lerp_(ours, c.ref_model_mixup_alpha)
    assert relative_error(update(trainer.model, trainer.start), update(model, trainer.start)) < 1e-4
