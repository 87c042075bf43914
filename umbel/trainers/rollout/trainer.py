"""What the trainers that sample and reward have in common."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput

from umbel.trainers.base.trainer import BaseTrainer
from umbel.trainers.rollout.episodes import Episodes
from umbel.trainers.rollout.rewards import RewardAttributes
from umbel.trainers.rollout.sampler import Sampler
from umbel.types import Prompt, Sample


class SamplingTrainer(RewardAttributes, BaseTrainer):
    """Environments and tools' servers stay open only while it trains or evaluates."""

    sampler: Sampler
    _episodes: Episodes | None

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """One sample for each of this rank's prompts, which come repeated once for each completion."""
        return self._episodes(prompts, self.sampler, self._log.metrics) if self._episodes else self.sampler(prompts)

    def compute_rewards(self, samples: list[Sample]) -> Tensor:
        """The raw rewards of this rank's samples, as `[samples, reward functions]`. NaN means "does not apply"."""
        return self._rewards(samples, self._log.metrics, trainer_state=self.state, log_metric=self.log_metric)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train, or resume from a checkpoint folder. True takes the last one in `output_dir`."""
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._close_agent()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            if not self.is_in_train:
                self._close_agent()

    def close(self) -> None:
        self._close_agent()
        if "sampler" in vars(self):
            self.sampler.close()

    def _close_agent(self) -> None:
        if self._episodes:
            self._episodes.agent.close()
