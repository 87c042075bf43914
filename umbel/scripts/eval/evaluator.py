"""Sampling and rewarding one model's answers to a set of problems."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.logging import tqdm

from umbel.episodes.agent import Agent
from umbel.learning.learner import Learner
from umbel.learning.models import Models
from umbel.report.files import read_completions
from umbel.report.text import visible
from umbel.rollouts.metrics import Tally, log_rollout, tallies
from umbel.rollouts.rewards import RewardSource
from umbel.rollouts.rollouts import Rollouts, Task
from umbel.scripts.eval.options import EvalConfig


@dataclass(frozen=True)
class Outcome:
    """One model's results.

    Attributes:
        tallies: The passes of each row, except for rows to which the reward does not apply.
        completions: The logged completions. Only the main rank has them, and only with `log_completions`.
    """

    model: str
    tallies: dict[int, Tally]
    metrics: dict[str, float]
    completions: list[dict[str, Any]]


def evaluate_model(
    name: str,
    role: str,
    args: EvalConfig,
    rows: list[Any],
    reward_funcs: list[RewardSource],
    agent: Agent | None,
    quantization_config: Any,
) -> Outcome:
    """Load a model and evaluate it on all ranks. `role` is the heading of its printed completions."""
    inputs: Any = {"datasets": [rows], "samples": True, "is_agent": bool(agent)}
    models = Models.load(name, args, None, quantization_config, **inputs, trains=False)
    task = Task.build(models, args, agent, reward_funcs, None, samples=True)
    task.encoder.check(rows)
    rollouts = Rollouts(learner := Learner(models, args, trains=False), task)
    is_quiet = args.disable_tqdm or not learner.ranks.is_main
    progress = partial(tqdm, desc=visible(name), unit="batch", leave=False, disable=is_quiet)
    try:
        groups = rollouts.evaluate(list(enumerate(rows)), args.eval_group_size, progress)
    finally:
        rollouts.close()
    log_rollout(learner.metrics, groups, task.rewards.names)
    rollouts.completions.write(0, role, groups)
    logged = [line for line in read_completions(args.output_dir) if line["split"] == role]
    return Outcome(
        name, tallies(groups, args.eval_group_size, args, task.rewards.names), learner.metrics.flush(), logged
    )
