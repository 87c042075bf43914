"""Sampling and rewarding as a trainer's evaluation does, without the trainer: no optimizer, and no loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from transformers import TrainerState
from transformers.utils.logging import tqdm

from umbel.episodes.agent import Agent
from umbel.learning.learner import Learner
from umbel.learning.logs import RunLog
from umbel.learning.memory import MemoryPlan
from umbel.learning.models import Models
from umbel.learning.parallelism import Parallelism
from umbel.modeling.vision import Vision
from umbel.report.files import read_completions
from umbel.report.text import visible
from umbel.rollouts.episodes import Episodes
from umbel.rollouts.metrics import Tally, log_rollout, tallies
from umbel.rollouts.prompts import ConfiguredEncoder, sampling_context
from umbel.rollouts.rewards import RewardFunctions, RewardSource
from umbel.rollouts.rollouts import Rollouts
from umbel.rollouts.sampler import Sampler
from umbel.scoring import Scorer
from umbel.scripts.eval.options import EvalConfig
from umbel.types import Prompt, Sample
from umbel.utils.models import settle_kernels


@dataclass(frozen=True)
class Outcome:
    """How one model did.

    Attributes:
        tallies: By row, without those to which the reward does not apply.
        completions: As a run logs them, on the main rank and if that was asked for.
    """

    model: str
    tallies: dict[int, Tally]
    metrics: dict[str, float]
    completions: list[dict[str, Any]]


class Evaluator:
    """Every rank builds it and calls `run`, once."""

    def __init__(
        self,
        model: str,
        args: EvalConfig,
        rows: list[Any],
        reward_funcs: list[RewardSource],
        agent: Agent | None,
        quantization_config: Any,
    ) -> None:
        self.args, self.state, self._name, self._rows = args, TrainerState(), model, rows
        models = Models.load(
            model, args, None, quantization_config, datasets=[rows], samples=True, is_agent=bool(agent), trains=False
        )
        self._episodes = Episodes(agent, models, args) if agent else None
        self._rewards = RewardFunctions(reward_funcs, None, models.tokenizer, args, agent)
        self._encoder = ConfiguredEncoder(models, args, agent=agent)
        self._encoder.check(rows)

        parallelism = _ForwardOnly(Accelerator(cpu=args.use_cpu, mixed_precision=args.mixed_precision), args)
        settle_kernels(policy := models.policy.eval().requires_grad_(False))
        memory = parallelism.ranks.run(lambda: MemoryPlan.for_run(policy, args, samples=True, trains=False))
        parallelism.place_frozen(policy)
        self._ranks, self._log = parallelism.ranks, RunLog(args, parallelism.ranks)
        passes = Learner(policy, None, None, args, parallelism, memory, self._log.stopwatch, models.vision)
        self._sampler = Sampler(models.tokenizer, args, sampling_context(models, args), passes, self._log.metrics)
        self._groups = Rollouts(self, self._sampler, self._rewards, passes, self._log)

    def run(self, split: str) -> Outcome:
        """`split` heads the printed completions."""
        args, names, metrics = self.args, self._rewards.names, self._log.metrics
        try:
            groups = self._groups.held_out(list(enumerate(self._rows)), self._encoder, args.eval_group_size)
        finally:
            self._sampler.close()
        log_rollout(metrics, groups, names)
        self._groups.completions.write(0, split, groups)
        logged = [line for line in read_completions(args.output_dir) if line["split"] == split]
        return Outcome(self._name, tallies(groups, args.eval_group_size, args, names), metrics.flush(), logged)

    # What `Rollouts` asks of a trainer

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        return self._episodes(prompts, self._sampler, self._log.metrics) if self._episodes else self._sampler(prompts)

    def compute_rewards(self, samples: list[Sample]) -> Tensor:
        return self._rewards(samples, self._log.metrics, trainer_state=self.state, log_metric=self._log.metrics.mean)

    def _showing_progress(self, batches: range) -> Iterable[int]:
        is_quiet = self.args.disable_tqdm or not self._ranks.is_main
        return tqdm(batches, desc=visible(self._name), unit="batch", leave=False, disable=is_quiet)


class _ForwardOnly(Parallelism):
    def scorer(self, model: nn.Module, trains: bool, vision: Vision | None) -> Scorer:
        """It serves only to check vLLM's weights, so no backward pass is proven or compiled."""
        return super().scorer(model, False, vision)
