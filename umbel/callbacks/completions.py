"""`LogCompletionsCallback`, which samples and logs completions during a run of any trainer."""

from dataclasses import fields, replace
from itertools import islice
from typing import Any

from transformers import GenerationConfig

from umbel.config.base import BaseConfig
from umbel.config.sampling import SamplingConfig
from umbel.data.reader import Reader
from umbel.data.rows import all_rows
from umbel.learning.learner import Learner
from umbel.rollouts.completions import CompletionLog
from umbel.rollouts.groups import SampleInfo, gather_infos
from umbel.rollouts.prompts import ConfiguredEncoder, sampling_context
from umbel.rollouts.sampler import Sampler
from umbel.trainers.base.callbacks import AttachedCallback
from umbel.trainers.base.trainer import BaseTrainer
from umbel.types import Sample
from umbel.utils.models import base_model
from umbel.utils.seeds import derive_seed

_PRINTED = 4
_FROM_TRAINER = ("chat_template_kwargs", "max_prompt_length", "max_image_pixels", "log_multimodal", "routing_replay")


class LogCompletionsCallback(AttachedCallback):
    """A callback that completes the prompts of the trainer's `eval_dataset` at intervals, and logs the completions.

    They go to the run's files and the trackers as the split "samples", and the first four are printed. Each prompt
    keeps its seed, so its completion changes only with the policy. Training is not affected.

    Args:
        generation_config: The options for `model.generate`. Decoding is greedy unless it sets `do_sample`.
        num_prompts: The number of rows to use, from the start of the dataset. Defaults to all of them.
        freq: The number of steps between two logs. Defaults to `eval_steps`.
    """

    def __init__(
        self,
        trainer: BaseTrainer,
        generation_config: GenerationConfig | None = None,
        num_prompts: int | None = None,
        freq: int | None = None,
    ) -> None:
        if not isinstance(trainer, BaseTrainer):
            raise TypeError(f"`LogCompletionsCallback` takes one of Umbel's trainers, not a {type(trainer).__name__}.")
        if trainer.eval_dataset is None or isinstance(trainer.eval_dataset, dict):
            raise ValueError("`LogCompletionsCallback` needs prompts. Pass one `eval_dataset` to the trainer.")
        if any(each is not None and each < 1 for each in (num_prompts, freq)):
            raise ValueError(f"`num_prompts` and `freq` are {num_prompts} and {freq}. Each must be positive, or None.")
        self.generation_config, self.num_prompts, self.freq = generation_config, num_prompts, freq
        self._learner: Learner | None = None

    def attach(self, trainer: Any, learner: Learner) -> None:
        if not base_model(learner.model).can_generate():
            raise TypeError("This trainer's model does not generate text. Remove `LogCompletionsCallback`.")
        options = _sampling_config(trainer.args, self.generation_config)
        encoder = ConfiguredEncoder(learner.models, options)
        rows = learner.ranks.from_main(lambda: list(islice(all_rows(trainer.eval_dataset), self.num_prompts)))
        prompts = (encoder.encode(_with_prompt(row, index), index) for index, row in enumerate(rows))
        self._prompts = [replace(each, seed=derive_seed(options.seed, "samples", each.index)) for each in prompts]
        if not self._prompts:
            raise ValueError("`LogCompletionsCallback` needs prompts, but the trainer's `eval_dataset` is empty.")
        if learner is not self._learner:  # A sharded model's replica can only be made before the first run.
            self._sampler = Sampler(learner, options, sampling_context(learner.models, options))
        self._sampler.args, self._learner, self._trainer = options, learner, trainer
        self._log = CompletionLog(options, learner.models.tokenizer, (), learner.log, learner.ranks)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % (self.freq or state.eval_steps):
            return
        sampler, ranks = self._sampler, self._trainer.ranks
        own = ranks.share(self._prompts)
        with sampler.ready(self._prompts):
            completions = ranks.run(lambda: sampler.backend.generate(own, sampler.sampling))
        samples = (Sample(*pair, policy_version=state.global_step) for pair in zip(own, completions, strict=True))
        infos = gather_infos(ranks, [SampleInfo.of(each, each.prompt.index, 0, ranks.rank) for each in samples])
        self._log.write(state.global_step, "samples", [[info] for info in infos])
        self._log.send_to_tensorboard(self._trainer.callback_handler.callbacks)


def _with_prompt(row: Any, index: int) -> Any:
    """Give a preference pair the prompt that DPO reads from it, whatever its layout."""
    is_pair = all(row.get(side) is not None for side in ("chosen", "rejected"))
    return {**row, "prompt": Reader("pairs").read(row, index).prompt} if is_pair else row


def _sampling_config(args: BaseConfig, generation: GenerationConfig | None) -> SamplingConfig:
    """Return the run's config with default sampling options, apart from those that `generation` sets."""
    # The constructor would set the distributed backend up again. Fields that are not set here keep their defaults.
    config = object.__new__(SamplingConfig)
    sampling = {each.name for each in fields(SamplingConfig)} - {each.name for each in fields(BaseConfig)}
    config.__dict__ = {name: each for name, each in vars(args).items() if name not in sampling - {*_FROM_TRAINER}}
    given = generation.to_diff_dict() if generation else {}
    ignored = {"transformers_version", "_from_model_config", *["max_length"] * ("max_new_tokens" in given)}
    config.generation_kwargs = {"do_sample": False} | {key: each for key, each in given.items() if key not in ignored}
    config.generation_backend, config.log_completions, config.num_completions_to_print = "generate", True, _PRINTED
    try:
        config._read_generation_kwargs()
    except ValueError as error:
        error.add_note("Here, that option comes from the `generation_config` of `LogCompletionsCallback`.")
        raise
    return config
