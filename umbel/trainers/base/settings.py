"""Keeping a built trainer consistent when a script changes its config, or creates another config."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from accelerate import Accelerator, PartialState
from transformers import Trainer

from umbel.config.base import BaseConfig

OPTIMIZER_OPTIONS = {
    *("learning_rate", "optim", "optim_args", "optim_target_modules"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
}
_COSMETIC = {"report_to", "disable_tqdm", "log_level", "log_level_replica", "log_on_each_node", "skip_memory_metrics"}
_ARGUMENTS = ("args", "model", "processing_class", "data_collator", "compute_loss_func", "model_init")
_TRL_NAMES = {"epsilon_low": "epsilon"}
_RENAMED = {
    name: name.replace("gradient", "activation") for name in ("gradient_checkpointing", "gradient_checkpointing_kwargs")
}


def follow_renaming(args: BaseConfig, name: str) -> None:
    """Copy an option to its new name, if the installed transformers reads it only under that name."""
    if hasattr(args, _RENAMED.get(name, "")):
        setattr(args, _RENAMED[name], getattr(args, name))


def require_model(trainer: Trainer) -> None:
    if trainer.model is None:
        raise ValueError("A search keeps no model. Set the best trial's options on the config, and call `train`.")


def _is_building(owner: object, frame: FrameType | None) -> bool:
    """Return whether `frame` was called by the owner's `__init__`."""
    caller = frame.f_back if frame else None
    return caller is not None and caller.f_code.co_name == "__init__" and caller.f_locals.get("self") is owner


class ConfigAttributes:
    """A mixin through which config fields can be read and set as attributes such as `trainer.beta`, as in TRL."""

    def __getattr__(self, name: str) -> Any:
        if (field := self._config_field(name)) is None:
            # If a property raised `AttributeError`, this shows its original error.
            return object.__getattribute__(self, name)
        return self._read_option(field)

    def __setattr__(self, name: str, value: Any) -> None:
        if (field := self._config_field(name)) is None:
            super().__setattr__(name, value)
        elif _is_building(self, inspect.currentframe()):
            warnings.warn(
                f"`self.{name}` is now {type(self).__name__}'s own attribute. For the option, set `self.args.{field}`.",
                stacklevel=2,
            )
            super().__setattr__(name, value)
        else:
            self._write_option(field, value)

    def _read_option(self, field: str) -> Any:
        return getattr(vars(self)["args"], field)

    def _write_option(self, field: str, value: Any) -> None:
        setattr(vars(self)["args"], field, value)

    def _config_field(self, name: str) -> str | None:
        """Return the config field that `name` stands for, or None if it is no field or the trainer defines it."""
        fields, field = getattr(vars(self).get("args"), "__dataclass_fields__", {}), _TRL_NAMES.get(name, name)
        if field not in fields or name in vars(self) or hasattr(type(self), name):
            return None
        ours = (kind for kind in type(vars(self)["args"]).__mro__ if kind.__module__.startswith("umbel."))
        return field if any(field in kind.__annotations__ for kind in ours) else None


class Settings:
    """The check that applies or refuses changes to a built trainer's config. Call `follow` before the config is used.

    Args:
        fixed: The names of further attributes of the trainer that must not be replaced.

    Attributes:
        at_start: The values of the options at the start of the run.
    """

    def __init__(self, trainer: Trainer, fixed: Iterable[str]) -> None:
        self._args: BaseConfig = trainer.args
        self._arguments = {name: getattr(trainer, name) for name in (*_ARGUMENTS, *fixed)}
        self._dataset = trainer.train_dataset
        self.at_start = self._seen = self._values()

    def begin_run(self, trainer: Trainer) -> None:
        self.follow(trainer, is_training=False)
        self.at_start, self._dataset = self._seen, trainer.train_dataset

    def changes(self, trainer: Trainer) -> dict[str, Any]:
        """Return the initial and the current value of each option that has changed during this run."""
        getattr(trainer, "reward_weights", None)  # Reading the weights copies any in-place edit to the config.
        values = self._values().items()
        return {name: [self.at_start[name], value] for name, value in values if value != self.at_start[name]}

    def restore(self, changes: Mapping[str, Any]) -> None:
        """Restore the options that changed before a checkpoint, unless the script now starts with another value."""
        for name, (first, last) in changes.items():
            if name in self.at_start and self.at_start[name] == first:
                setattr(self._args, name, last)

    def follow(self, trainer: Trainer, is_training: bool) -> None:
        args = self._args
        require_model(trainer)
        for name, given in self._arguments.items():
            # The distributed backend may wrap the model.
            if getattr(trainer, name) is not given and not (name == "model" and is_training):
                raise ValueError(f"`trainer.{name}` was replaced after the trainer was built. Build a new trainer.")
        if is_training and trainer.train_dataset is not self._dataset:
            raise ValueError(
                "`trainer.train_dataset` was replaced during training. Pass a stream that changes instead."
            )
        if not (changed := {name for name, value in self._values().items() if value != self._seen[name]}):
            return
        for name in sorted(changed):
            if remedy := self._refusal(name, trainer, is_training):
                raise ValueError(
                    f"`{name}` was changed to {getattr(args, name)!r}, which would have no effect. {remedy}"
                )
            if name in _COSMETIC:
                warnings.warn(f"`{name}` was changed after the trainer was built, which has no effect.", stacklevel=2)
            follow_renaming(args, name)
        self._derive_best(changed)
        args.check()
        if is_training:
            trainer.state.compute_steps(args, trainer.state.max_steps)
        self._seen = self._values()

    def _derive_best(self, changed: set[str]) -> None:
        """Derive the options for choosing the best model, as the constructor of `TrainingArguments` does."""
        args = self._args
        if args.load_best_model_at_end and args.metric_for_best_model is None:
            args.metric_for_best_model = "loss"
        is_stale = "metric_for_best_model" in changed and "greater_is_better" not in changed
        if args.metric_for_best_model and args.greater_is_better is None:
            args.greater_is_better = not args.metric_for_best_model.endswith("loss")
        elif args.metric_for_best_model and is_stale:
            warnings.warn(
                f"`metric_for_best_model` has changed, and `greater_is_better` is still {args.greater_is_better}.",
                stacklevel=2,
            )

    def _refusal(self, name: str, trainer: Trainer, is_training: bool) -> str | None:
        if name in self._args._fixed_once_built:
            return "Set it before you build the trainer."
        if name in self._args._fixed_while_training and is_training:
            return "Set it before you call `train`."
        if name in OPTIMIZER_OPTIONS and trainer.optimizer is not None:
            return "The optimizer exists already. Use a scheduler, or between runs, set `trainer.optimizer = None`."
        return None

    def _values(self) -> dict[str, Any]:
        values = {}
        for field in dataclasses.fields(self._args):
            value = getattr(self._args, field.name)
            if hasattr(value, "tolist"):  # A schedule may have set a tensor.
                setattr(self._args, field.name, value := value.tolist())
            # FSDP2 and DeepSpeed edit their own configs as they start. Without a copy, such edits count as no change.
            is_backends = field.name in ("deepspeed", "fsdp_config")
            values[field.name] = copy.copy(value) if isinstance(value, list | dict) and not is_backends else value
        return values


class AcceleratorStateCopy:
    """An accelerator's own copy of accelerate's process-wide state, which every new config clears.

    All instances of each of accelerate's state classes share one `__dict__`, through which this class reaches the
    state.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._shared = [vars(accelerator.state), vars(PartialState())]
        self._own = [dict(each) for each in self._shared]
        accelerator.state.__dict__ = self._own[0]

    def install(self) -> None:
        """Make the copy the process-wide state, which accelerate's optimizers and data loaders read."""
        self._write(self._own)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Install the copy, and afterwards restore the state that a newer config may have set up for its trainer."""
        before = [dict(each) for each in self._shared]
        self.install()
        try:
            yield
        finally:
            self._write(before)

    def _write(self, states: list[dict[str, Any]]) -> None:
        for shared, state in zip(self._shared, states, strict=True):
            shared.update(state)  # Update before removing anything, so that another thread never finds the state empty.
            for name in shared.keys() - state.keys():
                del shared[name]
