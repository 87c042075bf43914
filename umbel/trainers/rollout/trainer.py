"""What the trainers that sample and reward have in common."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import ProgressCallback
from transformers.trainer_utils import EvalLoopOutput

from umbel.data.rows import is_stream
from umbel.data.survey import Survey
from umbel.rollouts.episodes import Episodes
from umbel.rollouts.pending import EarlyRewards
from umbel.rollouts.prompts import ConfiguredEncoder
from umbel.rollouts.rewards import RewardFunctions, as_list
from umbel.rollouts.rollouts import Rollouts
from umbel.rollouts.sampler import Sampler
from umbel.trainers.base.source import Data, check_rows
from umbel.trainers.base.trainer import BaseTrainer
from umbel.trainers.rollout.ahead import Ahead
from umbel.trainers.rollout.async_source import AsyncSource
from umbel.trainers.rollout.sampled_source import SampledSource
from umbel.types import Prompt, Sample
from umbel.utils.models import as_ids


class RewardAttributes:
    """What a TRL script reads and sets about the rewards of a built trainer."""

    args: Any
    _rewards: RewardFunctions

    @property
    def reward_weights(self) -> Tensor:
        return self._rewards.weights

    @reward_weights.setter
    def reward_weights(self, weights: Any) -> None:
        self.args.reward_weights = list(map(float, weights))
        self._rewards.weights[: len(weights)] = torch.tensor(self.args.reward_weights)

    @property
    def reward_funcs(self) -> tuple[Callable[..., Any], ...]:
        return self._rewards.functions

    @reward_funcs.setter
    def reward_funcs(self, functions: Any) -> None:
        if "_rewards" in vars(self) and tuple(as_list(functions)) != self._rewards.functions:
            raise AttributeError("A built trainer keeps its reward functions. Pass all, and schedule `reward_weights`.")

    @property
    def reward_func_names(self) -> list[str]:
        return list(self._rewards.names)

    @reward_func_names.setter
    def reward_func_names(self, names: Sequence[str]) -> None:
        if "_rewards" in vars(self) and list(names) != self.reward_func_names:
            warnings.warn("Setting `reward_func_names` has no effect. Give each function a `__name__`.", stacklevel=2)


class SamplingTrainer(RewardAttributes, BaseTrainer):
    """Requests, environments and tools' servers stay open only while it trains or evaluates."""

    sampler: Sampler
    _encoder: ConfiguredEncoder
    _episodes: Episodes | None
    _groups: Rollouts | None
    _given_code: dict[str, Any]
    _ahead: Ahead | None = None

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """One sample for each of this rank's prompts, which come repeated once for each completion."""
        ready = self._ahead.claim(prompts) if self._ahead and not self.is_evaluating else [None] * len(prompts)
        rest = [prompt for prompt, sample in zip(prompts, ready, strict=True) if sample is None]
        new = iter(self._episodes(rest, self.sampler, self._log.metrics) if self._episodes else self.sampler(rest))
        return [sample or next(new) for sample in ready]

    def compute_rewards(self, samples: list[Sample]) -> Tensor:
        """The raw rewards of this rank's samples, as `[samples, reward functions]`. NaN means "does not apply"."""
        return self._rewards(samples, self._log.metrics, trainer_state=self.state, log_metric=self.log_metric)

    def _survey_rows(self) -> Survey | None:
        if self.row_survey or self.train_dataset is None or is_stream(self.train_dataset):
            return self.row_survey
        return Survey.of_some(self.train_dataset, self._encoder)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train, or resume from a checkpoint folder. True takes the last one in `output_dir`."""
        if self.args.eval_max_completion_length and self._encoder.room is not None:  # now, not hours into the run
            check_rows(None, self.eval_dataset, self._encoder.for_evaluation().check)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._end_episodes()

    def evaluation_loop(
        self, dataloader: DataLoader[Any], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        try:
            return super().evaluation_loop(dataloader, metric_key_prefix=metric_key_prefix)
        finally:
            if not self.is_in_train:
                self._end_episodes()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        is_of_training = "loss" in logs or "train_loss" in logs
        super().log(logs, start_time)
        if is_of_training and self._groups:
            self._groups.completions.write_latest(self.state.global_step)

    def _stop_ids(self) -> tuple[int, ...]:
        chosen = as_ids(self.args.generation_option("eos_token_id"))
        return super()._stop_ids() + chosen + (self._episodes.stop_ids if self._episodes else ())

    def _user_code(self) -> dict[str, Any]:
        given = self._given_code | {"rollout_func": getattr(self, "rollout_func", None)}
        listed = {kind: list(each.values()) if isinstance(each, Mapping) else each for kind, each in given.items()}
        return {kind: each if isinstance(each, list | tuple) else [each] for kind, each in listed.items() if each}

    def _showing_progress(self, batches: range) -> Iterator[int]:
        """An evaluation's batches. Trainer would show its bar only once the first is done."""
        handler, now = self.callback_handler, (self.args, self.state, self.control)
        for callback in (each for each in handler.callbacks if isinstance(each, ProgressCallback)):
            callback.on_prediction_step(*now, eval_dataloader=batches)
            if callback.prediction_bar is not None:
                callback.prediction_bar.reset()
        for batch in batches:
            yield batch
            handler.on_prediction_step(*now)

    def close(self) -> None:
        self._end_episodes()
        if "sampler" in vars(self):
            self.sampler.close()

    def _started_early(self, source: SampledSource[Data], has_plain_hooks: bool) -> AsyncSource[Data] | None:
        """None if nothing can start early. Without staleness, only rewards can, and only if no hook may intervene."""
        rewards = EarlyRewards(self._rewards, self.args, lambda: {"trainer_state": self.state})
        is_stale, sampler = self.args.max_staleness > 0, self.sampler
        if is_stale and sampler.hides_logprobs(sampler.sampling):
            raise ValueError(
                "`max_staleness` needs the sampler's log-probabilities, which this back end does not give under greedy "
                "decoding or a pattern. Remove either."
            )
        self._ahead = None
        if not is_stale and not (has_plain_hooks and rewards.numbers and sampler.has_streams):
            return None
        self._ahead = Ahead(
            sampler, self._episodes, rewards, lambda: self.state.global_step, is_stale, self._log, self.ranks
        )
        return AsyncSource(source, self._ahead)

    def _end_episodes(self) -> None:
        if self._ahead:
            self._ahead.close()
        if self._episodes:
            self._episodes.agent.close()


def overrides(trainer: SamplingTrainer, base: type, *hooks: str) -> bool:
    """Whether any of them is not `base`'s own, be it through a subclass or set on the instance."""
    return any(getattr(getattr(trainer, hook), "__func__", None) is not getattr(base, hook) for hook in hooks)
