"""`SamplingTrainer`, the base of the trainers that sample and reward completions."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import ProgressCallback
from transformers.trainer_utils import EvalLoopOutput

from umbel.data.rows import NumberedRow, is_stream
from umbel.data.survey import Survey
from umbel.report.trackers import show_in_notebook
from umbel.rollouts.groups import SampleInfo
from umbel.rollouts.prompts import ConfiguredEncoder, Prompts
from umbel.rollouts.rollouts import Hooks, Rollouts, Task
from umbel.rollouts.sampler import Sampler
from umbel.trainers.base.overrides import if_overridden
from umbel.trainers.base.source import check_rows
from umbel.trainers.base.trainer import BaseTrainer
from umbel.types import Prompt, Sample
from umbel.utils.lists import as_list
from umbel.utils.models import as_ids


class RewardAttributes:
    """The reward attributes of a built trainer that TRL scripts read and set."""

    args: Any
    _task: Task

    @property
    def reward_weights(self) -> Tensor:
        return self._task.rewards.weights

    @reward_weights.setter
    def reward_weights(self, weights: Any) -> None:
        self.args.reward_weights = list(map(float, weights))
        self._task.rewards.weights[: len(weights)] = torch.tensor(self.args.reward_weights)

    @property
    def reward_funcs(self) -> tuple[Callable[..., Any], ...]:
        return self._task.rewards.functions

    @reward_funcs.setter
    def reward_funcs(self, functions: Any) -> None:
        if "_task" in vars(self) and tuple(as_list(functions)) != self._task.rewards.functions:
            raise AttributeError("A built trainer keeps its reward functions. Pass all, and schedule `reward_weights`.")

    @property
    def reward_func_names(self) -> list[str]:
        return list(self._task.rewards.names)

    @reward_func_names.setter
    def reward_func_names(self, names: Sequence[str]) -> None:
        if "_task" in vars(self) and list(names) != self.reward_func_names:
            warnings.warn("Setting `reward_func_names` has no effect. Give each function a `__name__`.", stacklevel=2)


class SamplingTrainer(RewardAttributes, BaseTrainer):
    """A trainer that samples and rewards completions. Environments stay open only while it trains or evaluates.

    Attributes:
        changes_samples: Whether `generate` or `compute_rewards` may change or skip samples before the reward functions
            see them. If so, rewards do not overlap synchronous sampling. Defaults to whether either is overridden.
    """

    changes_samples: bool = if_overridden("generate", "compute_rewards")
    _encoder: ConfiguredEncoder
    _given_code: dict[str, Any]
    _prompts: Prompts

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """Return one sample for each of this rank's prompts. A prompt is repeated once for each of its completions."""
        return self._rollouts.generate(prompts)

    def compute_rewards(self, samples: list[Sample]) -> Tensor:
        """Return the raw rewards of this rank's samples, as `[samples, reward functions]`.

        NaN means that a function does not apply to a sample.
        """
        return self._rollouts.compute_rewards(samples, log_metric=self.log_metric)

    def make_prompts(self, dataset: Any, rollouts: Rollouts) -> Prompts:
        """Return the supply of training prompts, at the start of each run. A curriculum can return a subclass."""
        return Prompts(dataset, rollouts)

    @cached_property
    def sampler(self) -> Sampler:
        """The generation backend with its options. Call its `stream` method to submit requests of your own."""
        return self._rollouts.sampler

    @cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts(self._learner, self._task)

    @property
    def _hooks(self) -> Hooks:
        has_rollout_func = getattr(self, "rollout_func", None) is not None
        return Hooks(self.generate, self.compute_rewards, self.changes_samples or has_rollout_func)

    def _sample(self, prompts: list[Prompt]) -> list[list[SampleInfo]]:
        """Run `generate` and `compute_rewards` for training prompts, and pass the rewards to `Prompts.observe`."""
        groups = self._rollouts.sample_infos(prompts, self.args.num_generations, self._hooks)
        self._prompts.observe(prompts, [[info.reward for info in group] for group in groups])
        return groups

    def _sample_held_out(self, rows: list[NumberedRow], size: int) -> list[list[SampleInfo]]:
        return self._rollouts.evaluate(rows, size, self._showing_progress, self._hooks)

    def _survey_rows(self) -> Survey | None:
        if self.row_survey or self.train_dataset is None or is_stream(self.train_dataset):
            return self.row_survey
        return Survey.of_some(self.train_dataset, self._encoder)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        # Check the rows now, not at the first evaluation.
        if self.args.eval_max_completion_length and self._encoder.room is not None:
            check_rows(None, self.eval_dataset, self._encoder.for_evaluation().check)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._rollouts.stop()

    def evaluation_loop(
        self, dataloader: DataLoader[Any], *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        try:
            return super().evaluation_loop(dataloader, metric_key_prefix=metric_key_prefix)
        finally:
            if not self.is_in_train:
                self._rollouts.stop()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        is_of_training = "loss" in logs or "train_loss" in logs
        super().log(logs, start_time)
        if is_of_training:
            self._rollouts.completions.write_latest(self.state.global_step)
        self._rollouts.completions.send_to_tensorboard(self.callback_handler.callbacks)
        show_in_notebook(self.callback_handler.callbacks, self.state.log_history, is_of_training)

    def _stop_ids(self) -> tuple[int, ...]:
        chosen = as_ids(self.args.generation_option("eos_token_id"))
        return super()._stop_ids() + chosen + (self._task.episodes.stop_ids if self._task.episodes else ())

    def _user_code(self) -> dict[str, Any]:
        given = self._given_code | {"rollout_func": getattr(self, "rollout_func", None)}
        listed = {kind: list(each.values()) if isinstance(each, Mapping) else each for kind, each in given.items()}
        return {kind: each if isinstance(each, list | tuple) else [each] for kind, each in listed.items() if each}

    def _showing_progress(self, batches: range) -> Iterator[int]:
        """Yield an evaluation's batches under a progress bar. Trainer would show its bar only after the first batch."""
        handler, now = self.callback_handler, (self.args, self.state, self.control)
        for callback in (each for each in handler.callbacks if isinstance(each, ProgressCallback)):
            callback.on_prediction_step(*now, eval_dataloader=batches)
            if callback.prediction_bar is not None:
                callback.prediction_bar.reset()
        for batch in batches:
            yield batch
            handler.on_prediction_step(*now)

    def close(self) -> None:
        self._rollouts.close()
