"""The options that all of Umbel's trainers share."""

import copy
import os
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from transformers import TrainingArguments

from umbel.config.options import (
    COUNT,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    check_options,
    needing,
    option,
    require_choice,
)
from umbel.kernels.compiler import Compiler
from umbel.utils.secrets import MASK, mask_secrets, remember_secrets
from umbel.utils.tensors import has_native_bf16

# Options of `TrainingArguments` that act on parts of `Trainer` that Umbel replaces. Each maps to the only value that
# is accepted, and to the advice in the error message.
_REFUSED: dict[str, tuple[Any, str]] = {
    "auto_find_batch_size": (False, "Remove it. A micro-batch that runs out of memory is halved automatically."),
    "batch_eval_metrics": (False, "`compute_metrics` is called once, with the whole evaluation."),
    "bf16_full_eval": (False, "Evaluation uses the same compute dtype as training. Set `bf16`."),
    "fp16_full_eval": (False, "Evaluation uses the same compute dtype as training. Set `fp16`."),
    "label_smoothing_factor": (0.0, "It needs the full logits, which Umbel never materializes. Remove it."),
    "neftune_noise_alpha": (None, "NEFTune scales its noise by the padded length, and Umbel does not pad. Remove it."),
    "train_sampling_strategy": ("random", "Use `shuffle_dataset`. Batches are unpadded, so sorting gains nothing."),
}
# Options that have no effect in Umbel. Each maps to the value that it is reset to, and to the reason in the warning.
_NO_EFFECT: dict[str, tuple[Any, str]] = {
    "include_for_metrics": ([], "`compute_metrics` always gets the whole samples"),
    "label_names": (None, "rows have no labels for `Trainer` to read"),
    "ddp_static_graph": (None, "the number of forward passes varies from step to step"),
    "debug": ([], "its hooks fail on the chunked LM head. The metric `skipped_steps` counts steps that overflow"),
}
_COMPILING = ("torch_compile", "torch_compile_backend", "torch_compile_mode")


@dataclass
class BaseConfig(TrainingArguments):
    """The base class of Umbel's configs: `TrainingArguments` with defaults that work on any hardware."""

    _VALID_DICT_FIELDS = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]  # noqa: RUF012
    trains_classifier: ClassVar[bool] = False  # whether the model is loaded with a one-label head, and no LM head
    # The option names and values that a subclass accepts although `_REFUSED` does not.
    _also_served: ClassVar[tuple[tuple[str, Any], ...]] = ()
    # A field in neither set can be changed at any time, and the change takes effect at the next step.
    _fixed_once_built: ClassVar[set[str]] = {
        *("bf16", "fp16", "tf32", "use_cpu", "full_determinism", "use_cache", "disable_dropout", *_COMPILING),
        *("fsdp", "fsdp_config", "deepspeed", "accelerator_config", "parallelism_config", "ddp_backend", "ddp_timeout"),
        *("model_init_kwargs", "trust_remote_code", "rank_wait_timeout", "freeze_vision_tower"),
        *("fp32_master_weights", "context_parallel_size", "activation_offloading", "tiled_mlp"),
    }
    _fixed_while_training: ClassVar[set[str]] = {
        *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps", "output_dir"),
        *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "seed", "data_seed", "shuffle_dataset"),
        *("gradient_checkpointing", "gradient_checkpointing_kwargs", "use_liger_kernel", "liger_kernel_config"),
        *("activation_checkpointing", "activation_checkpointing_kwargs", "dataloader_drop_last"),
        "inherit_optimizer_state",
        *("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "train_sampling_strategy"),
    }

    learning_rate: float = option(1e-6, "The initial learning rate of the optimizer.")
    logging_steps: float = option(
        10,
        "The number of optimizer steps between log entries. A value below 1 is a fraction of the total number of "
        "steps.",
    )
    bf16: bool | None = option(
        None,
        "Whether to use bf16 mixed precision. By default it is on if the hardware supports bf16 natively and `fp16` is "
        "off.",
    )
    gradient_checkpointing: bool = option(
        True,
        "Whether to recompute activations in the backward pass instead of storing them. This saves memory and costs "
        "time. On a GPU, layers still store theirs while a quarter of its memory stays free, unless "
        "`max_tokens_per_microbatch` is set.",
    )
    torch_compile: bool | None = option(
        None,
        "Whether to compile the model's layers, the decoding step and FlexAttention with `torch.compile`. By default "
        "this is on for CUDA devices. False turns all compilation off.",
    )
    logging_nan_inf_filter: bool = option(
        False, "Whether to log the running mean of the loss in place of a loss that is NaN or infinite."
    )
    remove_unused_columns: bool | None = option(
        False,
        "Whether to drop every dataset column except `prompt`. Reward functions then do not receive the other columns.",
    )

    model_init_kwargs: dict[str, Any] | str | None = option(
        None,
        "Keyword arguments for `from_pretrained`, used when the model is given as a name or a path. Unless they set a "
        "dtype, trainable weights load in fp32, and a frozen base model under LoRA loads in the compute dtype.",
    )
    fp32_master_weights: bool = option(
        True,
        "Whether to convert trainable bf16 or fp16 weights to fp32, so that small updates are not lost to rounding. "
        "With Adam, this takes 16 bytes per trainable parameter instead of 8.",
    )
    inherit_optimizer_state: bool = option(
        False,
        "Whether a new run whose model is a checkpoint folder starts with that checkpoint's optimizer state, such as "
        "Adam's moments. The step count, the schedule and the position in the data start from the beginning.",
    )
    trust_remote_code: bool = option(
        False,
        "Whether to allow the custom code in a model's or tokenizer's repository to run when it is loaded by name.",
    )
    disable_dropout: bool = option(
        False, "Whether to disable dropout in the training pass. Sampling never uses dropout."
    )
    freeze_vision_tower: bool = option(
        False,
        "Whether to freeze the image encoder of a vision-language model, including any adapter layers inside it. The "
        "multimodal projector still trains.",
    )
    max_tokens_per_microbatch: int | None = option(
        None,
        "The maximum number of tokens in one forward pass. A longer sample runs in a pass of its own. By default it is "
        "derived from the free memory on a GPU, and from `per_device_train_batch_size` on other devices. It affects "
        "memory use and speed, but not the update, except for the load-balancing loss of a mixture of experts.",
        COUNT,
    )
    activation_offloading: bool | None = option(
        None,
        "Whether to keep each checkpointed layer's input in pinned host memory until the backward pass. It needs "
        "`gradient_checkpointing`. By default it is on in the passes that would not fit on the GPU without it.",
        needs=Rule(lambda config: not config.activation_offloading or config.device.type == "cuda", "a CUDA device"),
    )
    tiled_mlp: bool | None = option(
        None,
        "Whether to run each dense MLP on one slice of the tokens at a time, and recompute each slice in the backward "
        "pass. It needs `gradient_checkpointing`. By default it is on in the passes that would not fit on the GPU "
        "with `activation_offloading` alone.",
    )
    context_parallel_size: int = option(
        1,
        "The number of GPUs that share each forward pass, with each holding a slice of its tokens. It must divide the "
        "number of processes and of attention heads. It changes neither the batch size nor the update.",
        COUNT,
    )
    rank_wait_timeout: float = option(
        6 * 3600.0,
        "The number of seconds that ranks wait for another rank that is still sampling or computing rewards. Forward "
        "and backward passes use `ddp_timeout` instead.",
        POSITIVE,
    )
    pad_to_multiple_of: int | str | None = option(
        "auto", "Accepted for compatibility with TRL, and ignored. Umbel packs its batches without padding."
    )
    shuffle_dataset: bool | None = option(
        True,
        "Whether to shuffle the training dataset in each epoch. The order depends on `data_seed`, or on `seed` if "
        "`data_seed` is not set.",
    )
    sync_ref_model: bool = option(
        False,
        "Whether to move the reference model's weights toward the policy's every `ref_model_sync_steps` steps, as in "
        "TR-DPO.",
    )
    ref_model_mixup_alpha: float = option(
        0.6,
        "The weight α of the policy in each update of the reference model: reference = α × policy + (1 − α) × "
        "reference.",
        FRACTION,
        needing("sync_ref_model"),
    )
    ref_model_sync_steps: int = option(
        512,
        "The number of optimizer steps between updates of the reference model under `sync_ref_model`.",
        COUNT,
        needing("sync_ref_model"),
    )
    router_aux_loss_coef: float | None = option(
        None,
        "The weight of the load-balancing loss of a mixture-of-experts model. By default it is read from the model's "
        "config.",
        NON_NEGATIVE,
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Let each option that takes a dict also take a JSON string, which is how the command line passes it."""
        super().__init_subclass__(**kwargs)
        takes_json = [name for name, kind in cls.__annotations__.items() if kind == dict[str, Any] | str | None]
        cls._VALID_DICT_FIELDS = [*cls._VALID_DICT_FIELDS, *takes_json]

    def __post_init__(self) -> None:
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            wants_fp16 = self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
            self.bf16 = not wants_fp16 and has_native_bf16(on_cpu=self.use_cpu)
        # Newer versions of transformers have renamed this option, and would warn about Umbel's default.
        if getattr(self, "activation_checkpointing", False) is None:
            self.activation_checkpointing = self.gradient_checkpointing
        self.enable_jit_checkpoint = False  # Umbel itself saves on SIGTERM, once the current step has ended
        # Hide the compile options from transformers, which would enable TF32 and so change the update.
        compiling = {name: getattr(self, name) for name in _COMPILING}
        self.__dict__.update(dict.fromkeys(_COMPILING))
        super().__post_init__()
        self.__dict__.update(compiling)
        self.check()

    def check(self) -> None:
        """Raise an error if any option is invalid or conflicts with another.

        A trainer calls this method again whenever an option has changed.
        """
        remember_secrets(vars(self))
        self._check_compiling()
        if self.push_to_hub and self.hub_strategy in ("checkpoint", "all_checkpoints") and not self.hub_private_repo:
            raise ValueError(
                "This `hub_strategy` uploads whole checkpoints, which hold rows of the dataset and local paths. Set "
                "`hub_private_repo=True`, or use `hub_strategy='every_save'`, which uploads only the model."
            )
        if "lomo" in (optimizer := str(getattr(self.optim, "value", self.optim))) or optimizer.endswith("layerwise"):
            raise NotImplementedError(
                f"`optim={optimizer!r}` steps within each backward pass, so the update would depend on how a step is "
                "split into packs. Choose one that steps once, such as 'adamw_torch' or 'adafactor'."
            )
        for name, (inert, reason) in _NO_EFFECT.items():
            if value := getattr(self, name, None):
                warnings.warn(f"`{name}={value!r}` has no effect, because {reason}.", stacklevel=2)
                setattr(self, name, inert)
        for name, (inert, remedy) in _REFUSED.items():
            if (value := getattr(self, name, inert)) != inert and (name, value) not in self._also_served:
                raise NotImplementedError(f"`{name}={value!r}` is not supported. {remedy}")
        if self.inherit_optimizer_state and (self.uses_fsdp or self.deepspeed_plugin):
            raise NotImplementedError("`inherit_optimizer_state` does not support FSDP2 or DeepSpeed. Remove it.")
        for name in ("activation_offloading", "tiled_mlp"):
            if getattr(self, name) and not self.gradient_checkpointing:
                raise ValueError(
                    f"`{name}=True` needs `gradient_checkpointing=True`, which saves more memory. Set both."
                )
        if self.use_liger_kernel and self.use_cpu:
            raise ValueError("`use_liger_kernel` needs a GPU, and this run is on a CPU. Remove it.")
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
            if not COUNT.holds(value := getattr(self, name)):
                raise ValueError(f"`{name}` is {value!r}, but must be {COUNT.words}.")
        check_options(self)
        if self.world_size % self.context_parallel_size:
            raise ValueError(
                f"`context_parallel_size={self.context_parallel_size}` must divide the number of processes, which is "
                f"{self.world_size}. Start a multiple of it with `accelerate launch --num_processes`."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the options as a dict for experiment trackers, with access tokens and keys masked at any depth."""
        return mask_secrets(super().to_dict())

    def __getstate__(self) -> dict[str, Any]:
        """Leave secrets out of pickles such as `training_args.bin`. `copy` and `deepcopy` keep them."""
        return {name: None if each is MASK else each for name, each in mask_secrets(vars(self)).items()}

    def __copy__(self) -> Self:
        made = object.__new__(type(self))
        made.__dict__.update(vars(self))
        return made

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = made = object.__new__(type(self))
        made.__dict__.update(copy.deepcopy(vars(self), memo))
        return made

    def _check_compiling(self) -> None:
        backend, mode = self.torch_compile_backend, self.torch_compile_mode
        if self.torch_compile is False and (backend or mode):
            raise ValueError(
                "`torch_compile_backend` and `torch_compile_mode` have no effect with `torch_compile=False`. Remove "
                "them, or turn `torch_compile` on."
            )
        if backend:
            require_choice("torch_compile_backend", backend, tuple(torch.compiler.list_backends(exclude_tags=())))
        if backend == "cudagraphs" or mode not in (None, "default", "max-autotune-no-cudagraphs"):
            raise ValueError(
                "Umbel captures its own CUDA graphs, so the compiler must not. Leave `torch_compile_backend` unset, "
                "and set `torch_compile_mode` to 'default' or 'max-autotune-no-cudagraphs'."
            )

    @property
    def compiler(self) -> Compiler | None:
        backend, mode = self.torch_compile_backend, self.torch_compile_mode
        by_default = bool(backend or mode) or self.device.type == "cuda"
        is_on = by_default if self.torch_compile is None else self.torch_compile
        return Compiler(backend or "inductor", mode) if is_on else None

    @classmethod
    def given(cls, args: Any) -> Self:
        """Return the config that a trainer received as `args`, or a default config if `args` is None."""
        if args is not None and not isinstance(args, cls):
            raise TypeError(f"`args` is a {type(args).__module__}.{type(args).__name__}. Use `umbel.{cls.__name__}`.")
        return args or cls()

    @property
    def shuffle_seed(self) -> int | None:
        """The seed for shuffling the dataset, or None if the rows stay in order."""
        return None if not self.shuffle_dataset else self.seed if self.data_seed is None else self.data_seed

    @property
    def global_batch_size(self) -> int:
        """The number of samples in one batch, summed over all ranks."""
        return self.per_device_train_batch_size * self.world_size

    @property
    def eval_rows_at_once(self) -> int:
        return self.per_device_eval_batch_size * self.world_size

    @property
    def uses_fsdp(self) -> bool:
        is_asked = bool(self.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() in ("1", "true")
        return is_asked and self.world_size > 1

    @property
    def shards_weights(self) -> bool:
        """Whether FSDP2 or ZeRO-3 will shard the weights over several ranks.

        This can be read before the trainer has created its accelerator.
        """
        return self.uses_fsdp or (getattr(self.deepspeed_plugin, "zero_stage", None) == 3 and self.world_size > 1)

    @property
    def precision(self) -> torch.dtype | None:
        """The compute dtype under mixed precision, or None if the model computes in the dtype of its weights."""
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.mixed_precision)

    # Subclasses that have options for the following properties override them.

    @property
    def row_length(self) -> int:
        """The number of tokens in one batch entry if an entry can hold several sequences, and otherwise 0."""
        return 0

    @property
    def scoring_temperature(self) -> float:
        """The temperature at which the log-probabilities of the policy and the reference model are computed."""
        return 1.0

    @property
    def teacher_temperature(self) -> float:
        """The temperature of the teacher, and of the policy wherever the two are compared."""
        return self.scoring_temperature

    @property
    def privileged_column(self) -> str | None:
        """The column of the teacher's prompts if the model is its own teacher, and otherwise None."""
        return None

    @property
    def reference_updates(self) -> tuple[int, float] | None:
        """The steps between updates of the reference and the policy's share in each, or None if it stays fixed."""
        return (self.ref_model_sync_steps, self.ref_model_mixup_alpha) if self.sync_ref_model else None

    @property
    def teacher_load_options(self) -> dict[str, Any]:
        """The keyword arguments for the teacher's `from_pretrained`."""
        return {}

    @property
    def replays_sampling_mask(self) -> bool:
        return False

    @property
    def top_logprobs(self) -> int:
        """The number of likeliest tokens that the sampler must report at each position."""
        return 0

    @property
    def has_fp32_head(self) -> bool:
        return False
