"""GRPO with `max_staleness`, under the names, defaults and loss of TRL's asynchronous trainer."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, SchedulerType, TrainerCallback

from umbel.config.options import COUNT, NON_NEGATIVE, POSITIVE, WHOLE, Rule, needing, option, warn_if_set
from umbel.losses import importance_ratio
from umbel.rollouts.rewards import RewardSource
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.trainer import GRPOTrainer
from umbel.trainers.rollout.config import _Derived
from umbel.types import MicroBatch

_SERVER = Rule(lambda c: c.use_vllm and c.vllm_mode == "server", "`use_vllm=True` and `vllm_mode='server'`")


def _idle(default: float, lacking: str, instead: str) -> Any:
    words = f"{lacking}, which Umbel lacks. {instead}"
    return option(default, f"Has no effect without {words}.", needs=Rule(lambda _: False, words))


@dataclass
class AsyncGRPOConfig(GRPOConfig):
    """TRL's `AsyncGRPOConfig`, by the same names and defaults, and the other options of `GRPOConfig`."""

    _fixed_once_built = GRPOConfig._fixed_once_built | {"dtype", "token_budget"}

    lr_scheduler_type: SchedulerType | str = option("constant", "The learning rate's schedule.")
    logging_steps: float = option(1, "Log every so many steps, or below 1, at this share of the run.")
    ignore_data_skip: bool = option(True, "With either value, a resume goes on from the first prompt not trained on.")
    dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = option(
        None, "The dtype of a model that is given by name. By default, as for `model_init_kwargs`."
    )
    token_budget: int | None = option(None, "Another name for `max_tokens_per_microbatch`.", COUNT)

    # Sampling
    max_completion_length: int | None = option(
        2048, "The most new tokens in one turn. Only the model's context bounds an episode.", COUNT
    )
    max_staleness: int = option(4, "No token is more than this many steps old when trained on.", WHOLE)
    use_vllm: bool = option(True, "Sample by vLLM. False samples in this process.")
    vllm_mode: Literal["colocate", "server"] = option(
        "server", "On servers, or with `max_staleness=0`, in this process.", needs=needing("use_vllm")
    )
    vllm_server_base_url: str | None = option(
        "http://localhost:8000", "A server's URL, or several with commas between.", needs=_SERVER
    )
    vllm_server_timeout: float = option(
        1800.0, "Seconds that a server may be down or make no progress.", POSITIVE, _SERVER
    )
    weight_sync_steps: int = option(
        1, "Steps between changes of the sampler's weights.", refused="The sampler gets the weights of every step."
    )
    max_concurrent_rollouts: int = _idle(512, "TRL's rollout worker", "`max_staleness` bounds the rollouts under way")
    rollout_worker_timeout: float = _idle(
        300.0, "TRL's rollout worker", "Set `vllm_server_timeout`, `tool_timeout` or `reward_timeout`"
    )

    # The loss
    score_centering: bool = option(True, "Do not clip the ratio. The centering term itself is missing.")
    num_sampler_logprobs: int = _idle(8, "the centering term", "Remove it")
    vllm_importance_sampling_clip_min: float | None = option(0.5, "Mask tokens of a lower ratio.", NON_NEGATIVE)
    vllm_importance_sampling_clip_max: float | None = option(5.0, "Mask tokens of a higher ratio.", POSITIVE)
    vllm_importance_sampling_correction: bool = option(
        False, "Not supported.", refused="The ratio is against the sampler already, so it would be corrected twice."
    )

    def __post_init__(self) -> None:
        self.ignore_data_skip = False  # TRL restores the place despite its default, and here True would drop it
        self.max_tokens_per_microbatch = self.token_budget or self.max_tokens_per_microbatch
        super().__post_init__()

    def check(self) -> None:
        if self.reward_batch_size is None or isinstance(self.reward_batch_size, _Derived):
            self.reward_batch_size = _Derived(self.num_generations) if COUNT.holds(self.num_generations) else None
        super().check()
        if self.score_centering:
            warn_if_set(self, ["epsilon", "epsilon_high", "delta"], "`score_centering=False`")
        if self.score_centering and self.loss_type in ("cispo", "sapo", "vespo"):
            raise ValueError(f"The {self.loss_type!r} loss has a surrogate of its own. Set `score_centering=False`.")

    @property
    def completion_budget(self) -> None:
        return None

    @property
    def turn_budget(self) -> int | None:
        return min(filter(None, [self.max_completion_length, self.max_turn_length]), default=None)


class AsyncGRPOTrainer(GRPOTrainer):
    """Samples ahead of training, and weighs each token by its ratio to the sampler's own probability.

    The arguments come in TRL's order. Any other of `GRPOTrainer`, such as `eval_dataset` or `model_init`, is a keyword.
    """

    args: AsyncGRPOConfig

    def __init__(
        self,
        model: str | Path | nn.Module | None = None,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: AsyncGRPOConfig | None = None,
        train_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        peft_config: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        **keywords: Any,
    ) -> None:
        args = AsyncGRPOConfig.given(args)
        _load_in_dtype(model, args)
        if args.score_centering:
            warnings.warn(
                "`score_centering=True` gives the masked policy gradient without its centering term, which needs the "
                "sampler's likeliest tokens. Umbel's samplers do not report those. False gives PPO's clipping.",
                stacklevel=2,
            )
        super().__init__(
            model,
            reward_funcs,
            args,
            train_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            tools=tools,
            environment_factory=environment_factory,
            **keywords,
        )

    def token_loss(self, batch: MicroBatch) -> Tensor:
        args, batch = self.args, replace(batch, old_logprobs=batch.sampler_logprobs)
        ratio = importance_ratio(batch.logprobs, batch.old_logprobs, batch.mask, args.importance_sampling_level)
        low, high = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
        is_kept = (ratio.clamp(low or 0.0, high) == ratio).expand_as(batch.mask)
        self._log.metrics.mean("clip_ratio/masked_mean", ~is_kept, batch.mask)
        loss = -ratio * batch.advantages if args.score_centering else super().token_loss(batch)
        return torch.where(is_kept, loss, 0.0)


def _load_in_dtype(model: str | Path | nn.Module | None, args: AsyncGRPOConfig) -> None:
    if args.dtype is None or (args.dtype == "float32" and isinstance(model, nn.Module)):
        return
    if isinstance(model, nn.Module):
        raise ValueError("`dtype` says how to load a model, but this one is already loaded. Give its name instead.")
    given = dict(args.model_init_kwargs or {})  # type: ignore[arg-type]
    if str(given.get("dtype", args.dtype)).removeprefix("torch.") != args.dtype:
        raise ValueError("`dtype` and `model_init_kwargs` name different dtypes. Remove one.")
    args.model_init_kwargs = given | {"dtype": args.dtype}
