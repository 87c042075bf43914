"""Train one library on the test cases, and save its prompts, completions, metrics and weight updates."""

import copy
import importlib
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.differential.agents.cases import CASES, Case, Guessing, row
from tests.support.models import PAD, flat

GROUP = 4
METRICS = ("tools/", "completions/", "reward", "frac_reward", "entropy", "kl", "loss")
OPTIONS = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": 0.02,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "gradient_checkpointing": False,
    "top_k": 1,
    "temperature": 2.0,  # so that even a memorized token has a gradient
    "num_generations": GROUP,
    "max_completion_length": 300,
    "max_steps": 1,
    "logging_steps": 1,
    "shuffle_dataset": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def observe(library_name: str, case: Case, folder: Path) -> dict:
    library, Guessing.episodes = importlib.import_module(library_name), count()
    model = AutoModelForCausalLM.from_pretrained(folder / case.player)
    start, seen = flat(model.parameters()), {}

    def by_place(prompts, completions, completion_ids, environments=None, **_):
        states = [(type(each).__name__, vars(each)) for each in environments or ()]
        messages = [list(map(stripped, each)) for each in completions]
        given = {"prompts": prompts, "messages": messages, "ids": completion_ids, "environments": states}
        for name, values in given.items():
            seen.setdefault(name, []).extend(copy.deepcopy(values))
        return [float(place**2 % 7) for place in range(len(prompts))]

    rows = case.rows and Dataset.from_list([row(each) if isinstance(each, str) else each for each in case.rows])
    size = GROUP * len(rows) if rows else 2 * GROUP
    sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
    keywords = {"reward_funcs": [by_place], "train_dataset": rows} | case.keywords
    keywords |= {"eval_dataset": rows} if "eval_strategy" in case.options else {}
    trainer = library.GRPOTrainer(
        model,
        args=library.GRPOConfig(str(folder / "run"), **OPTIONS | sizes | case.options),
        processing_class=AutoTokenizer.from_pretrained(folder / case.player),
        **keywords,
    )
    with (trl_sequences if library_name == "trl" else umbel_sequences)(model) as sequences:
        trainer.train()
    seen["sequences"] = sorted(sequences[: size * trainer.args.max_steps])
    seen["text"] = "\n".join(trainer.processing_class.batch_decode(seen["sequences"]))
    for entry in trainer.state.log_history:
        for name in filter(lambda name: name.removeprefix("eval_").startswith(METRICS), entry):
            seen.setdefault("metrics", {}).setdefault(name, []).append(entry[name])
    return seen | {"update": flat(model.parameters()) - start}


def stripped(message: dict) -> dict:
    """Strip the whitespace around a reply. The response templates keep it, and only Umbel strips it after parsing."""
    return message | {"content": message["content"].strip()} if message["role"] == "assistant" else message


@contextmanager
def trl_sequences(model):
    """Collect each prompt with its completion, as TRL passes them to the model in training."""
    sequences = []

    def keep(_model, _args, inputs):
        if torch.is_grad_enabled():
            sequences.extend(ids[ids != PAD].tolist() for ids in inputs["input_ids"])

    with model.register_forward_pre_hook(keep, with_kwargs=True):
        yield sequences


@contextmanager
def umbel_sequences(_model):
    """Collect each prompt with its completion from the episodes, since Umbel passes the model a prefix tree."""
    episode = importlib.import_module("umbel.episodes.episode").Episode
    sequences, as_sample = [], episode.sample

    def keep(self):
        sample = as_sample(self)
        sequences.append([*sample.prompt.ids, *sample.completion.ids])
        return sample

    with patch.object(episode, "sample", keep):
        yield sequences


if __name__ == "__main__":
    library_name, folder, *names = sys.argv[1:]
    observations = {}
    for name in names:
        try:
            observations[name] = observe(library_name, CASES[name], Path(folder))
        except Exception as error:  # one failing case should not hide the other cases
            observations[name] = {"error": f"{type(error).__name__}: {error}"}
    torch.save(observations, Path(folder, f"{library_name}.pt"))
