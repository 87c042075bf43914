"""Small training runs, and their comparison with the oracle. Plain SGD without clipping shows a wrong scale."""

import copy
import random
import tempfile
from contextlib import contextmanager

import pytest
import torch

from tests.support.models import EOS, flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.oracle import Episode, Oracle
from umbel import Completion, GRPOConfig, GRPOTrainer, Sample
from umbel.rollouts.groups import whole_groups

OUTPUT = tempfile.TemporaryDirectory()
STOP_IDS = [EOS, 5, 6, 7, 8]  # many, so that a random model's completions differ in length
WORDS = ["ox", "yak", "heron", "i", "wolverine", "moth", "kiwi", "sloth", "pony", "tortoise", "owl", "trout"]
ROWS = [{"prompt": f"say {word}", "number": number} for number, word in enumerate(WORDS)]


def spread_reward(completion_ids, **_):
    return [sum(ids) % 7 / 4 + len(ids) / 16 for ids in completion_ids]


def sparse_reward(completion_ids, number, **_):
    """Equal rewards in every other group."""
    return [0.5 if row % 2 else float(sum(ids) % 3) for ids, row in zip(completion_ids, number, strict=True)]


def patchy_reward(completion_ids, **_):
    return [None if sum(ids) % 4 == 0 else float(ids[0] % 5) for ids in completion_ids]


def make_config(config=GRPOConfig, **options):
    sampling = {"num_generations": 4, "max_completion_length": 8, "generation_kwargs": {"eos_token_id": STOP_IDS}}
    defaults = {
        "output_dir": OUTPUT.name,
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.03,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": 8,
        "max_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "disable_dropout": True,
        "gradient_checkpointing": False,
        "shuffle_dataset": False,
    }
    return config(**defaults | (sampling if issubclass(config, GRPOConfig) else {}) | options)


def make_trainer(kind=GRPOTrainer, model=None, rewards=spread_reward, rows=ROWS, extra=None, **options):
    """`options` go to the config, and `extra` to the trainer. Records the start and every rollout."""
    model = tiny_model() if model is None else model
    trainer = kind(
        model, rewards, make_config(**options), rows, **{"processing_class": tiny_tokenizer()} | (extra or {})
    )
    trainer.start, trainer.rollouts = copy.deepcopy(trainer.model), []
    plan_step = trainer.plan_step

    def record(data):
        packs = plan_step(data)
        trainer.rollouts += [whole_groups(trainer.ranks, rollout.groups) for rollout in data.fresh]
        return packs

    trainer.plan_step = record
    return trainer


def train(*args, **options):
    trainer = make_trainer(*args, **options)
    trainer.train()
    return trainer


class WithEnvironment(GRPOTrainer):
    """Marks some tokens as an environment's."""

    def generate(self, prompts):
        samples = super().generate(prompts)
        for sample in samples:
            draw = random.Random(sample.prompt.seed)
            sample.loss_mask = (True, *(draw.random() < 0.7 for _ in sample.loss_mask[1:]))
        return samples


def scripted(*completions):
    """A trainer class whose every rollout has these completions, as (ids, finished) or ids."""

    class Scripted(GRPOTrainer):
        def generate(self, prompts):
            start = self.args.process_index * len(prompts)
            chosen = [completions[(start + place) % len(completions)] for place in range(len(prompts))]
            made = [Completion(*entry) if isinstance(entry, tuple) else Completion(entry) for entry in chosen]
            return [Sample(*pair) for pair in zip(prompts, made, strict=True)]

    return Scripted


def with_token_losses(per_length, *completions):
    """A token's loss is looked up by its completion's length. Its gradient is that times the log-probability's."""

    class Fixed(scripted(*completions)):
        def token_loss(self, batch):
            value = torch.tensor([[per_length[len(sample.completion.ids)]] for sample in batch.samples])
            return value * (1 + batch.logprobs - batch.logprobs.detach())

    return Fixed


def failing_in_backward(model, calls):
    """Run out of memory in these backward passes. The first layer's gradient comes after all the others."""
    seen = []

    def fail(_gradient):
        seen.append(None)
        if len(seen) in calls:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.model.layers[0].input_layernorm.weight.register_hook(fail)


def samples_of(groups):
    return [sample for group in groups for sample in group.samples]


def episodes(rollouts, prompt_of=lambda sample: sample.prompt.ids):
    def episode(sample):
        rewards = [None if reward != reward else reward for reward in sample.rewards]
        completion = sample.completion
        return Episode(
            prompt_of(sample), completion.ids, sample.loss_mask, completion.finished, rewards, completion.logprobs
        )

    return [[[episode(sample) for sample in group.samples] for group in groups] for groups in rollouts]


def update(model, start):
    return flat(model.parameters()) - flat(start.parameters())


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_matches_oracle(trainer, prompt_of=lambda sample: sample.prompt.ids, **oracle_options):
    """The whole update to a relative 1e-4, and each step's loss."""
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts, prompt_of), **oracle_options).train()
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 1e-4
    assert logged(trainer, "loss") == pytest.approx(oracle.losses, rel=1e-3, abs=2e-5)
    return oracle


@contextmanager
def forward_sizes(model):
    """The tokens of each scoring pass of `model`, by whether it has gradient. Sampling is left out."""
    sizes = {"training": [], "no_grad": []}

    def record(_module, _args, kwargs):
        if "logits_to_keep" not in kwargs:
            sizes["training" if torch.is_grad_enabled() else "no_grad"].append(kwargs["input_ids"].numel())

    with model.register_forward_pre_hook(record, with_kwargs=True):
        yield sizes
