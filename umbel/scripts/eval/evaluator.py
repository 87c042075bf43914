"""Sampling and rewarding one model's answers to a set of problems."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.logging import tqdm

from umbel.data.encoder import Encoder
from umbel.episodes.agent import Agent
from umbel.learning.learner import Learner
from umbel.learning.models import Models
from umbel.report.files import read_completions
from umbel.report.jsonl import plain
from umbel.report.text import visible
from umbel.rollouts.metrics import Tally, log_rollout, tallies
from umbel.rollouts.rewards import RewardSource
from umbel.rollouts.rollouts import Rollouts, Task
from umbel.scripts.eval.options import EvalConfig
from umbel.scripts.eval.problems import Problems
from umbel.scripts.model_config import ModelConfig, get_quantization_config, init_kwargs


@dataclass(frozen=True)
class Outcome:
    """One model's results on one dataset.

    Attributes:
        tallies: The passes of each row, except for rows to which the reward does not apply.
        completions: The logged completions. Only the main rank has them, and only with `log_completions`.
    """

    model: str
    tallies: dict[int, Tally]
    metrics: dict[str, float]
    completions: list[dict[str, Any]]


def load_rollouts(
    model: ModelConfig,
    config: EvalConfig,
    datasets: list[Any],
    rewards: list[RewardSource],
    agent: Agent | None,
    check_rows: Callable[[Encoder], None] = lambda _: None,
) -> Rollouts:
    """Load a model for sampling only. `check_rows` runs before the start-up checks, so that a bad row fails early."""
    args = config.for_evaluation()
    args.model_init_kwargs = init_kwargs(config, model)
    inputs: Any = {"datasets": datasets, "samples": True, "is_agent": bool(agent), "trains": False}
    models = Models.load(model.model_name_or_path, args, None, get_quantization_config(model), **inputs)
    task = Task.build(models, args, agent, rewards, None, samples=True)
    check_rows(task.encoder)
    return Rollouts(Learner(models, args, trains=False), task)


def evaluate_model(
    model: ModelConfig,
    role: str,
    config: EvalConfig,
    datasets: list[Problems],
    rewards: list[RewardSource],
    agent: Agent | None,
) -> list[Outcome]:
    """Load a model once, and evaluate it on each dataset on all ranks. `role` heads its printed completions."""

    def check_rows(encoder: Encoder) -> None:
        for each in datasets:
            try:
                encoder.check(each.rows)
            except Exception as error:
                if len(datasets) > 1:
                    error.add_note(f"The row is in {each.name}.")
                raise

    name, rows = str(model.model_name_or_path), [each.rows for each in datasets]
    with closing(load_rollouts(model, config, rows, rewards, agent, check_rows)) as rollouts:
        return [
            _outcome(rollouts, name, f"{role} on {each.name}" if len(datasets) > 1 else role, each.rows)
            for each in datasets
        ]


def _outcome(rollouts: Rollouts, name: str, heading: str, rows: list[Any]) -> Outcome:
    args, learner, reward_names = rollouts.args, rollouts.learner, rollouts.task.rewards.names
    is_quiet = args.disable_tqdm or not learner.ranks.is_main
    progress = partial(tqdm, desc=visible(name), unit="batch", leave=False, disable=is_quiet)
    groups = rollouts.evaluate(list(enumerate(rows)), args.eval_group_size, progress)
    log_rollout(learner.metrics, groups, reward_names)
    rollouts.completions.write(0, heading, groups)
    logged = [line for line in read_completions(args.output_dir) if line["split"] == plain(heading)]
    return Outcome(name, tallies(groups, args.eval_group_size, args, reward_names), learner.metrics.flush(), logged)
