"""The check of one model type: save a tiny model, train it from that folder, and compare with its own forward pass."""

import contextlib
import io
import logging
import tempfile
import traceback
from collections.abc import Iterator
from enum import Enum
from logging.handlers import BufferingHandler
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto import modeling_auto

from benchmarks.architectures.tiny_configs import tiny_models
from tests.support.models import naive_logits, naive_scores, relative_error
from tests.support.oracle import Oracle
from tests.support.sampling import requests
from tests.support.training import episodes, make_trainer, samples_of, update
from umbel import GRPOTrainer
from umbel.generation import Sampling
from umbel.modeling.probe import summary

# If a type has both a text class and an image-text class, its checkpoints declare the image-text class.
WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
CLASSES = {**modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **WITH_IMAGES}
TOLERANCE, LOGPROB_TOLERANCE = 1e-4, 1e-3
SEEDS = 3
# The prompts differ in length and share a prefix. With their completions, they have up to 37 tokens.
ROWS = [{"prompt": "say the word heron"}, {"prompt": "say the word wolverine twice"}]
OPTIONS = {"num_generations": 3, "per_device_train_batch_size": 6, "max_completion_length": 9, "learning_rate": 1.0}


class Outcome(Enum):
    FAST = "tree and engine"
    TREE = "tree only"
    PLAIN = "plain"
    FAILING = "fails with an error"
    WRONG = "WRONG"
    UNBUILT = "does not build"


class Verdict(NamedTuple):
    outcome: Outcome
    why: str = ""
    error: float | None = None


def try_architecture(model_type: str, verbose: bool = False) -> Verdict:
    """Check one model type, and retry with other seeds if the result is wrong.

    Rounding or a near tie in a router can make one seed fail. A wrong mask or leaking state makes every seed fail.
    """
    verdicts: list[Verdict] = []
    while len(verdicts) < SEEDS and all(each.outcome is Outcome.WRONG for each in verdicts):
        verdicts.append(_try_seed(model_type, len(verdicts), verbose))
    first, last = verdicts[0], verdicts[-1]
    if last is first or last.outcome in (Outcome.WRONG, Outcome.FAILING, Outcome.UNBUILT):
        return first
    return last._replace(why=f"{last.why} (on seed {len(verdicts) - 1}; on seed 0, {first.why})".strip())


def _try_seed(model_type: str, seed: int, verbose: bool) -> Verdict:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), _ties_to_the_first():
        outcome = Outcome.UNBUILT
        try:
            source = _stored(model_type, seed, folder)
            outcome = Outcome.FAILING
            with _warnings_of("umbel.generation.plain_checks") as notes:  # such as sampling without a cache
                trainer = make_trainer(model=folder, rows=ROWS, gradient_checkpointing=True, **OPTIONS)
            verdict = _judge(source, trainer)
            return verdict._replace(why=". ".join([verdict.why, *notes]))
        except Exception as error:
            if verbose:
                traceback.print_exc()
            return Verdict(outcome, summary(error))


@contextlib.contextmanager
def _ties_to_the_first() -> Iterator[None]:
    """Make `topk` break ties by position.

    Sparse attention produces exact ties, and the way torch breaks them depends on the row's length. Without this patch,
    no two forward passes would agree.
    """

    def topk(scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
        ranked = scores.sort(dim=dim, descending=largest, stable=True)
        return torch.return_types.topk([each.narrow(dim, 0, k) for each in ranked])

    with mock.patch.object(torch, "topk", topk), mock.patch.object(Tensor, "topk", topk):
        yield


@contextlib.contextmanager
def _warnings_of(name: str) -> Iterator[list[str]]:
    logger, handler, messages = logging.getLogger(name), BufferingHandler(100), []
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


def _stored(model_type: str, seed: int, folder: str) -> PreTrainedModel:
    """Save a tiny model that transformers itself can load again and run on text, and return the loaded model."""
    kind, errors = getattr(transformers, CLASSES[model_type]), []
    loader = AutoModelForImageTextToText if model_type in WITH_IMAGES else AutoModelForCausalLM
    for model in tiny_models(model_type, kind, seed):
        try:
            if isinstance(model, Exception):
                raise model
            model.save_pretrained(folder)
            loaded, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
            if report["missing_keys"]:
                raise ValueError(f"transformers loads it without {min(report['missing_keys'])}")
            if not naive_logits(loaded, range(3, 30), range(3, 14)).isfinite().all():
                raise ValueError("its own logits are not finite")
            return loaded
        except Exception as error:
            errors.append(error)
    raise errors[1]  # the first variant leaves values unset


def _judge(source: PreTrainedModel, trainer: GRPOTrainer) -> Verdict:
    prompts = requests([trainer.processing_class(row["prompt"])["input_ids"] for row in ROWS], 1)
    greedy = trainer.sampler.backend.generate(prompts, Sampling(OPTIONS["max_completion_length"], greedy=True))
    trainer.train()
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts)).train()
    error = relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start))

    faults = [] if error < TOLERANCE else [f"its update is off by {error:.0e}"]
    with torch.no_grad():
        for prompt, completion in zip(prompts, greedy, strict=True):
            logits = naive_logits(source, prompt.ids, completion.ids)
            if (logits.amax(-1) - logits[range(len(logits)), completion.ids]).max() > LOGPROB_TOLERANCE:
                faults.append("its greedy tokens differ from those of its own forward pass")
        gap = max(
            (naive_scores(source, each.prompt.ids, each.completion.ids)[0] - torch.tensor(each.completion.logprobs))
            .abs()
            .max()
            for each in samples_of(trainer.rollouts[0])
        )
    faults += [] if gap < LOGPROB_TOLERANCE else [f"it samples with log-probabilities that are off by {gap:.0e}"]

    tree, engine = trainer.fast_paths["prefix_tree"], trainer.fast_paths["engine"]
    outcome = Outcome.PLAIN if not tree else Outcome.FAST if engine else Outcome.TREE
    if faults:
        return Verdict(Outcome.WRONG, f"{outcome.value}: {', and '.join(dict.fromkeys(faults))}", error)
    return Verdict(outcome, tree.reason or engine.reason or "", error)
