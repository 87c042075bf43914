"""GRPO with `max_staleness`, under the names, defaults and loss of TRL's asynchronous trainer."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, SchedulerType, TrainerCallback

from umbel.config.options import COUNT, NON_NEGATIVE, POSITIVE, WHOLE, Rule, needing, option, warn_if_set
from umbel.generation.protocol import MOST_TOP_LOGPROBS
from umbel.losses import importance_ratio
from umbel.losses.centering import centering_term, is_within
from umbel.rollouts.rewards import RewardSource
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.trainer import GRPOTrainer
from umbel.trainers.rollout.config import _Derived
from umbel.types import MicroBatch

_SERVER = Rule(lambda c: c.use_vllm and c.vllm_mode == "server", "`use_vllm=True` and `vllm_mode='server'`")


def _ignored_option(default: float, lacking: str, instead: str) -> Any:
    words = f"{lacking}, which Umbel does not have. {instead}"
    return option(
        default,
        f"Accepted for compatibility with TRL. It has no effect without {words}.",
        needs=Rule(lambda _: False, words),
    )


@dataclass
class AsyncGRPOConfig(GRPOConfig):
    """The options of `AsyncGRPOTrainer`.

    It has the names and defaults of TRL's `AsyncGRPOConfig`, and also the other options of `GRPOConfig`.
    """

    _fixed_once_built = GRPOConfig._fixed_once_built | {
        "dtype",
        "token_budget",
        "score_centering",
        "num_sampler_logprobs",
    }

    lr_scheduler_type: SchedulerType | str = option("constant", "The learning rate schedule.")
    logging_steps: float = option(
        1,
        "The number of optimizer steps between log entries. A value below 1 is a fraction of the total number of "
        "steps.",
    )
    ignore_data_skip: bool = option(
        True,
        "Accepted for compatibility with TRL, and ignored. A resumed run always continues from the first prompt that "
        "has not been trained on.",
    )
    dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = option(
        None,
        "The dtype in which to load a model that is given as a name or a path. By default, trainable weights load in "
        "fp32, and a frozen base model under LoRA loads in the compute dtype.",
    )
    token_budget: int | None = option(
        None, "TRL's name for `max_tokens_per_microbatch`, the maximum number of tokens in one forward pass.", COUNT
    )

    # Sampling
    max_completion_length: int | None = option(
        2048,
        "The maximum number of tokens that the model generates in one turn. A whole episode is limited only by the "
        "model's context length.",
        COUNT,
    )
    max_staleness: int = option(
        4,
        "The maximum staleness of a sample. A sample's staleness is the number of optimizer steps between sampling its "
        "first token and training on it.",
        WHOLE,
    )
    use_vllm: bool = option(
        True, "Whether to sample with vLLM. With False, Umbel's own generation backends sample in the training process."
    )
    vllm_mode: Literal["colocate", "server"] = option(
        "server",
        "Where vLLM runs: 'server' sends requests to separate vLLM servers. 'colocate' runs vLLM in the training "
        "process, and needs `max_staleness=0`.",
        needs=needing("use_vllm"),
    )
    vllm_server_base_url: str | None = option(
        "http://localhost:8000", "The base URL of the vLLM server, or several URLs separated by commas.", needs=_SERVER
    )
    vllm_server_timeout: float = option(
        1800.0,
        "The number of seconds for which a vLLM server may be unreachable, or produce no token, before the run stops.",
        POSITIVE,
        _SERVER,
    )
    weight_sync_steps: int = option(
        1,
        "The number of optimizer steps between weight syncs to the generation backend. Only 1 is supported.",
        refused="Umbel syncs the weights after every step. Remove it.",
    )
    max_concurrent_rollouts: int = _ignored_option(
        512, "TRL's rollout worker", "Use `max_staleness` to limit how far sampling runs ahead"
    )
    rollout_worker_timeout: float = _ignored_option(
        300.0, "TRL's rollout worker", "Set `vllm_server_timeout`, `tool_timeout` or `reward_timeout`"
    )

    # The loss
    score_centering: bool = option(
        True,
        "Whether to use the score-centered loss, which masks the importance ratio instead of clipping it, and "
        "subtracts the gradient that the sampler's own distribution would give. False uses the PPO-style clipped loss.",
    )
    num_sampler_logprobs: int = option(
        8,
        "The number of the sampler's likeliest tokens from which `score_centering` estimates its term. Under "
        "`sampling_mask_replay`, it uses all the kept tokens instead.",
        Rule(lambda count: 0 < count <= MOST_TOP_LOGPROBS and count == int(count), f"from 1 to {MOST_TOP_LOGPROBS}"),
        Rule(
            lambda c: c.score_centering and not c.replays_sampling_mask,
            "`score_centering=True`, and no `sampling_mask_replay`",
        ),
    )
    sampling_mask_replay: bool | None = option(
        None,
        "Whether to normalize each token's log-probability over the tokens that `top_k`, `top_p` and `min_p` kept when "
        f"it was sampled. By default, it is on if `top_k` is from 1 to {MOST_TOP_LOGPROBS} and there is no "
        "`repetition_penalty`.",
    )
    vllm_importance_sampling_clip_min: float | None = option(
        0.5,
        "A token gets no loss if the ratio of its probability under the current policy to its probability at sampling "
        "is below this value.",
        NON_NEGATIVE,
    )
    vllm_importance_sampling_clip_max: float | None = option(
        5.0,
        "A token gets no loss if the ratio of its probability under the current policy to its probability at sampling "
        "is above this value.",
        POSITIVE,
    )
    vllm_importance_sampling_correction: bool = option(
        False,
        "Not supported. This trainer's importance ratio is already relative to the probabilities at sampling.",
        refused="The importance ratio is already relative to vLLM's probabilities, so it would be corrected twice.",
    )

    def __post_init__(self) -> None:
        # TRL's default is True, yet it restores the position in the data. Umbel restores it only under False.
        self.ignore_data_skip = False
        if self.token_budget and self.max_tokens_per_microbatch not in (None, self.token_budget):
            warnings.warn(
                f"`token_budget={self.token_budget}` overrides `max_tokens_per_microbatch`, because they are the same "
                "option. Set only one of them.",
                stacklevel=2,
            )
        self.max_tokens_per_microbatch = self.token_budget or self.max_tokens_per_microbatch
        super().__post_init__()

    def check(self) -> None:
        if self.reward_batch_size is None or isinstance(self.reward_batch_size, _Derived):
            self.reward_batch_size = _Derived(self.num_generations) if COUNT.holds(self.num_generations) else None
        super().check()
        if self.score_centering:
            warn_if_set(self, ["epsilon", "epsilon_high", "delta"], "`score_centering=False`")
        if self.score_centering and self.importance_sampling_level == "sequence":
            warnings.warn(
                "The centering term offsets each token's own ratio, so `importance_sampling_level='sequence'` trains "
                "without it. Remove that option, or set `score_centering=False` for the clipped loss.",
                stacklevel=2,
            )
        if self.score_centering and self.loss_type in ("cispo", "sapo", "vespo"):
            raise ValueError(
                f"The {self.loss_type!r} loss has its own surrogate objective. Set `score_centering=False`."
            )

    @property
    def top_logprobs(self) -> int:
        return super().top_logprobs or self.num_sampler_logprobs * self.score_centering

    @property
    def completion_budget(self) -> None:
        return None

    @property
    def turn_budget(self) -> int | None:
        return min(filter(None, [self.max_completion_length, self.max_turn_length]), default=None)


class AsyncGRPOTrainer(GRPOTrainer):
    """A GRPO trainer that samples later batches while it trains on earlier ones.

    Each token's loss is weighted by the ratio of its current probability to the probability that the generation backend
    reported when it sampled the token.

    The positional arguments are in TRL's order. Pass any other argument of `GRPOTrainer`, such as `eval_dataset` or
    `model_init`, by keyword.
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
            self.reads = (*self.reads, "top_logprobs")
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
        is_kept = is_within(ratio, low, high).expand_as(batch.mask)
        self._log.metrics.mean("clip_ratio/masked_mean", ~is_kept, batch.mask)
        if not args.score_centering:
            return torch.where(is_kept, super().token_loss(batch), 0.0)
        score = torch.where(is_kept, ratio.detach(), 0.0) * batch.logprobs
        if batch.top_logprobs is None or args.importance_sampling_level == "sequence":
            return -batch.advantages * score
        sampler = np.full(batch.top_logprobs.shape, -np.inf, np.float32)
        for row, top in zip(sampler, (sample.completion.top for sample in batch.samples), strict=True):
            if top is not None:
                row[: len(top), : top["logprobs"].shape[1]] = top["logprobs"]
        on_device = torch.from_numpy(sampler).to(score.device, non_blocking=True)
        return -batch.advantages * (score - centering_term(batch.top_logprobs, on_device, low, high))


def _load_in_dtype(model: str | Path | nn.Module | None, args: AsyncGRPOConfig) -> None:
    if args.dtype is None or (args.dtype == "float32" and isinstance(model, nn.Module)):
        return
    if isinstance(model, nn.Module):
        raise ValueError("`dtype` says how to load a model, but this one is already loaded. Give its name instead.")
    given = dict(args.model_init_kwargs or {})  # type: ignore[arg-type]
    if str(given.get("dtype", args.dtype)).removeprefix("torch.") != args.dtype:
        raise ValueError("`dtype` and `model_init_kwargs` name different dtypes. Remove one.")
    args.model_init_kwargs = given | {"dtype": args.dtype}
