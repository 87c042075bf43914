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
    check_options,
    needing,
    option,
    require_choice,
)
from umbel.kernels.compiler import Compiler
from umbel.utils.secrets import MASK, mask_secrets, remember_secrets

# Options of `TrainingArguments` that act on parts of `Trainer` which we replace: their inert value, and the remedy.
_REFUSED: dict[str, tuple[Any, str]] = {
    "auto_find_batch_size": (False, "Remove it. A pack that runs out of memory is halved, with the same update."),
    "batch_eval_metrics": (False, "`compute_metrics` is called once, with the whole evaluation."),
    "bf16_full_eval": (False, "Evaluation runs in the precision of training: set `bf16`."),
    "fp16_full_eval": (False, "Evaluation runs in the precision of training: set `fp16`."),
    "label_smoothing_factor": (0.0, "It needs every logit of a token. Remove it."),
    "neftune_noise_alpha": (None, "Its noise is scaled by the length of a padded row, which a pack lacks. Remove it."),
    "train_sampling_strategy": ("random", "Use `shuffle_dataset`. Batches are unpadded, so order costs no speed."),
}
# Those that change nothing here, with their inert value and the reason.
_IDLE: dict[str, tuple[Any, str]] = {
    "include_for_metrics": ([], "`compute_metrics` always gets the whole samples"),
    "label_names": (None, "rows have no labels for `Trainer` to read"),
    "ddp_static_graph": (None, "packs differ in number from step to step"),
    "debug": ([], "its hooks fail on a head that runs in slices. `skipped_steps` counts the steps that overflow"),
}
_COMPILING = ("torch_compile", "torch_compile_backend", "torch_compile_mode")


@dataclass
class BaseConfig(TrainingArguments):
    """`TrainingArguments` with defaults that work on any hardware."""

    _VALID_DICT_FIELDS = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]  # noqa: RUF012
    _also_served: ClassVar[tuple[tuple[str, Any], ...]] = ()
    # Any other field may be changed at any time, and takes effect at the next step.
    _fixed_once_built: ClassVar[set[str]] = {
        *("bf16", "fp16", "tf32", "use_cpu", "full_determinism", "use_cache", "disable_dropout", *_COMPILING),
        *("fsdp", "fsdp_config", "deepspeed", "accelerator_config", "parallelism_config", "ddp_backend", "ddp_timeout"),
        *("model_init_kwargs", "trust_remote_code", "rank_wait_timeout", "freeze_vision_tower"),
        "fp32_master_weights",
    }
    _fixed_while_training: ClassVar[set[str]] = {
        *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps", "output_dir"),
        *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "seed", "data_seed", "shuffle_dataset"),
        *("gradient_checkpointing", "gradient_checkpointing_kwargs", "use_liger_kernel", "liger_kernel_config"),
        *("activation_checkpointing", "activation_checkpointing_kwargs", "dataloader_drop_last"),
        *("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "train_sampling_strategy"),
    }

    learning_rate: float = option(1e-6, "The optimizer's initial learning rate.")
    logging_steps: float = option(10, "Log every so many steps, or below 1, at this share of the run.")
    bf16: bool | None = option(None, "Compute in bf16. By default, wherever the hardware has it and `fp16` is off.")
    gradient_checkpointing: bool = option(True, "Recompute activations in the backward pass, to save memory.")
    torch_compile: bool | None = option(
        None, "Compile each layer, the sampler and FlexAttention. By default, on CUDA. False compiles nothing."
    )
    logging_nan_inf_filter: bool = option(False, "Log the running mean in place of a loss that is not finite.")
    remove_unused_columns: bool | None = option(False, "Hide all columns but `prompt` from the reward functions.")

    model_init_kwargs: dict[str, Any] | str | None = option(
        None,
        "Keywords for `from_pretrained` when the model is given by name. By default, weights that train load in fp32, "
        "and a base that LoRA leaves frozen loads in the compute dtype.",
    )
    fp32_master_weights: bool = option(
        True,
        "Convert bf16 or fp16 weights that train to fp32, so that small updates do not round away. With Adam, that "
        "takes 16 bytes for each trained parameter instead of 8.",
    )
    trust_remote_code: bool = option(False, "Run code that comes with a model or tokenizer that is given by name.")
    disable_dropout: bool = option(False, "Turn the model's dropout off in the training pass too.")
    freeze_vision_tower: bool = option(
        False, "Leave the image encoder as it is, with any adapter in it. The projector still trains."
    )
    max_tokens_per_microbatch: int | None = option(
        None,
        "The most tokens in one forward pass; a longer sample runs alone. By default the memory plan sets it "
        "on a GPU, and elsewhere `per_device_train_batch_size` does. It changes memory and speed, not the update.",
        COUNT,
    )
    rank_wait_timeout: float = option(
        6 * 3600.0,
        "Seconds that ranks wait for one that still samples or rewards. `ddp_timeout` is for passes.",
        POSITIVE,
    )
    pad_to_multiple_of: int | str | None = option("auto", "Accepted for TRL's sake. There is no padding to round.")
    shuffle_dataset: bool | None = option(True, "Shuffle the rows in each epoch, by `data_seed` or else `seed`.")
    sync_ref_model: bool = option(False, "Move the reference towards the policy now and then.")
    ref_model_mixup_alpha: float = option(0.6, "The policy's share in that move.", FRACTION, needing("sync_ref_model"))
    ref_model_sync_steps: int = option(512, "Steps between those moves.", COUNT, needing("sync_ref_model"))
    router_aux_loss_coef: float | None = option(
        None, "The weight of a mixture of experts' balancing loss. By default, the model config's.", NON_NEGATIVE
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Let an option that takes a dict take it as JSON too, which is how a flag gives it."""
        super().__init_subclass__(**kwargs)
        takes_json = [name for name, kind in cls.__annotations__.items() if kind == dict[str, Any] | str | None]
        cls._VALID_DICT_FIELDS = [*cls._VALID_DICT_FIELDS, *takes_json]

    def __post_init__(self) -> None:
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            wants_fp16 = self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
            self.bf16 = not wants_fp16 and has_native_bf16(on_cpu=self.use_cpu)
        # Newer transformers has renamed this option, and would warn about our default.
        if getattr(self, "activation_checkpointing", False) is None:
            self.activation_checkpointing = self.gradient_checkpointing
        self.enable_jit_checkpoint = False  # SIGTERM always saves, and at the end of a step, which can be resumed
        # Hidden meanwhile, or transformers would switch TF32 on, which changes the update.
        compiling = {name: getattr(self, name) for name in _COMPILING}
        self.__dict__.update(dict.fromkeys(_COMPILING))
        super().__post_init__()
        self.__dict__.update(compiling)
        self.check()

    def check(self) -> None:
        """Raise unless the options fit together. A trainer calls this again whenever one has changed."""
        remember_secrets(vars(self))
        self._check_compiling()
        if self.push_to_hub and self.hub_strategy in ("checkpoint", "all_checkpoints") and not self.hub_private_repo:
            raise ValueError(
                "This `hub_strategy` uploads whole checkpoints, which hold rows of the data set and local paths. Set "
                "`hub_private_repo=True`, or use `hub_strategy='every_save'`, which uploads only the model."
            )
        if "lomo" in (optimizer := str(getattr(self.optim, "value", self.optim))) or optimizer.endswith("layerwise"):
            raise NotImplementedError(
                f"`optim={optimizer!r}` steps within each backward pass, so the update would depend on how a step is "
                "cut into packs. Choose one that steps once, such as 'adamw_torch' or 'adafactor'."
            )
        for name, (inert, reason) in _IDLE.items():
            if value := getattr(self, name, None):
                warnings.warn(f"`{name}={value!r}` has no effect, because {reason}.", stacklevel=2)
                setattr(self, name, inert)
        for name, (inert, remedy) in _REFUSED.items():
            if (value := getattr(self, name, inert)) != inert and (name, value) not in self._also_served:
                raise NotImplementedError(f"`{name}={value!r}` is not supported. {remedy}")
        if self.use_liger_kernel and self.use_cpu:
            raise ValueError("`use_liger_kernel` needs a GPU, and this run is on a CPU. Remove it.")
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
            if not COUNT.holds(value := getattr(self, name)):
                raise ValueError(f"`{name}` is {value!r}, but must be {COUNT.words}.")
        check_options(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the options as trackers get them, with tokens and keys masked at any depth."""
        return mask_secrets(super().to_dict())

    def __getstate__(self) -> dict[str, Any]:
        """Leave secrets out of a pickle, such as `training_args.bin`. Copies keep them."""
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
            raise ValueError("`torch_compile=False` leaves no use for its `_backend` and `_mode`. Remove them, or it.")
        if backend:
            require_choice("torch_compile_backend", backend, tuple(torch.compiler.list_backends(exclude_tags=())))
        if backend == "cudagraphs" or mode not in (None, "default", "max-autotune-no-cudagraphs"):
            raise ValueError(
                "Umbel records its own CUDA graphs, so the compiler must not. Leave `torch_compile_backend` alone, and "
                "set `torch_compile_mode` to 'default' or 'max-autotune-no-cudagraphs'."
            )

    @property
    def compiler(self) -> Compiler | None:
        backend, mode = self.torch_compile_backend, self.torch_compile_mode
        by_default = bool(backend or mode) or self.device.type == "cuda"
        is_on = by_default if self.torch_compile is None else self.torch_compile
        return Compiler(backend or "inductor", mode) if is_on else None

    @classmethod
    def given(cls, args: Any) -> Self:
        """What a trainer was passed as `args`, or the defaults."""
        if args is not None and not isinstance(args, cls):
            raise TypeError(f"`args` is a {type(args).__module__}.{type(args).__name__}. Use `umbel.{cls.__name__}`.")
        return args or cls()

    @property
    def shuffle_seed(self) -> int | None:
        """None keeps the rows in order."""
        return None if not self.shuffle_dataset else self.seed if self.data_seed is None else self.data_seed

    @property
    def global_batch_size(self) -> int:
        """The samples in one batch, over all ranks."""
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
        """Whether FSDP2 or ZeRO-3 will run on several ranks. That is known before a trainer has its accelerator."""
        return self.uses_fsdp or (getattr(self.deepspeed_plugin, "zero_stage", None) == 3 and self.world_size > 1)

    @property
    def precision(self) -> torch.dtype | None:
        """The dtype of matrix products, if it is not the weights' own."""
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.mixed_precision)

    # A config that has options for these overrides them.

    @property
    def row_length(self) -> int:
        """The tokens in one entry of a batch, if it may hold several sequences."""
        return 0

    @property
    def scoring_temperature(self) -> float:
        """Of the policy and the reference."""
        return 1.0

    @property
    def teacher_temperature(self) -> float:
        """Of the teacher, and of the policy where the two are compared."""
        return self.scoring_temperature

    @property
    def teacher_load_options(self) -> dict[str, Any]:
        """Keywords for the teacher's `from_pretrained`."""
        return {}

    @property
    def has_fp32_head(self) -> bool:
        return False


def has_native_bf16(on_cpu: bool) -> bool:
    """Emulated bf16 runs almost anywhere, but several times slower than fp32."""
    if not on_cpu:
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
