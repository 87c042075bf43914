"""`model_init` and hyperparameter search. Each run with a new model calls the trainer's constructor again."""

import copy
import gc
import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, wraps
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from torch import nn
from transformers import (
    Trainer,
    TrainingArguments,
    set_seed,
)

from umbel.learning.teacher import teachers_by_id
from umbel.trainers.base.settings import follow_renaming

ModelInit: TypeAlias = Callable[..., str | Path | nn.Module]
Constructor = TypeVar("Constructor", bound=Callable[..., None])

_SEARCH_ATTRIBUTES = ("hp_search_backend", "hp_name")  # Trainer's constructor resets these.
_ATTRIBUTES_WITH_MODELS = (
    "model",
    "model_wrapped",
    "optimizer",
    "lr_scheduler",
    "accelerator",
    "gather_function",  # This is a method of the accelerator, which holds the model and the optimizer.
    "callback_handler",
    "sampler",
)


def takes_model_init(constructor: Constructor) -> Constructor:
    """Decorate a trainer's constructor to handle `model_init`.

    The constructor itself then gets a `model`, and None for `model_init`.
    """
    signature = inspect.signature(constructor)

    @wraps(constructor)
    def construct(trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("model_init") is None:
            return constructor(trainer, *args, **kwargs)
        _, *arguments = signature.bind(trainer, *args, **kwargs).arguments.items()
        return Builder(constructor, dict(arguments)).build(trainer, trial=None)

    return cast(Constructor, construct)


class Builder:
    """A trainer's constructor and arguments, which are kept to build the trainer again around a new model."""

    def __init__(self, constructor: Callable[..., None], arguments: dict[str, Any]) -> None:
        self._constructor, self._arguments = constructor, arguments
        self.model_init: ModelInit = arguments.pop("model_init")
        if arguments.pop("model", None) is not None:
            raise ValueError("`model` and `model_init` each give the model to train. Remove one.")
        if not callable(self.model_init) or isinstance(self.model_init, nn.Module):
            raise TypeError("`model_init` must be a function that returns a model or its name. Pass others as `model`.")
        if any(arguments.get("optimizers", ())):
            raise ValueError("With `model_init`, each run needs a new optimizer. Remove `optimizers`, and set `optim`.")
        for name in ("ref_model", "teacher_model"):
            if any(isinstance(each, nn.Module) for each in teachers_by_id(arguments.get(name)).values()):
                raise ValueError(f"With `model_init`, each run loads its own `{name}`. Give its name or folder.")

    def build(self, trainer: Trainer, trial: Any) -> None:
        set_seed(getattr(self._arguments.get("args"), "seed", TrainingArguments.seed))
        model = self.model_init(trial) if inspect.signature(self.model_init).parameters else self.model_init()
        heads = {"heads": copy.deepcopy(self._arguments["heads"])} if "heads" in self._arguments else {}
        trainer._builder = self
        self._constructor(trainer, model=model, **self._arguments | heads)

    def rebuild(self, trainer: Trainer, trial: Any) -> None:
        """Rebuild the trainer, keeping its current config, datasets and callbacks, and a subclass's attributes."""
        self._arguments |= {name: getattr(trainer, name) for name in ("args", "train_dataset", "eval_dataset")}
        kept = {name: getattr(trainer, name) for name in _SEARCH_ATTRIBUTES}
        # The first callback is the trainer's own, which the constructor adds again.
        _, *callbacks = trainer.callback_handler.callbacks
        _release(trainer)
        self.build(trainer, trial)
        vars(trainer).update(kept)
        trainer.callback_handler.callbacks[1:] = callbacks


def _release(trainer: Trainer) -> None:
    """Free the last run's models and generation backend before the next ones are loaded."""
    trainer.close()
    for name, value in list(vars(trainer).items()):
        is_cached = isinstance(getattr(type(trainer), name, None), cached_property)
        is_part = name.startswith("_") and type(value).__module__.startswith("umbel.")
        if is_cached or is_part or name in _ATTRIBUTES_WITH_MODELS:
            del vars(trainer)[name]
    gc.collect()


class SearchingTrainer(Trainer):
    """The part of `BaseTrainer` that starts a run with a new model and with the options of a search trial."""

    _builder: Builder | None = None
    _has_trained: bool

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Search as Trainer does, but with `eval_loss` as the default objective.

        Each trial gets a folder in `output_dir`.
        """
        if compute_objective is None and getattr(self, "reward_func_names", None):
            raise ValueError(
                "With rewards, the loss says little about a trial. Pass `compute_objective`, such as "
                "`lambda metrics: metrics['eval_reward']`, and `direction='maximize'`."
            )
        self._search_folder = self.args.output_dir
        try:
            return super().hyperparameter_search(
                hp_space, compute_objective or itemgetter("eval_loss"), *args, **kwargs
            )
        finally:
            self.args.output_dir = self._search_folder

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """Return the current model, because `train` has already rebuilt the trainer around a new one."""
        return self.model

    def _hp_search_setup(self, trial: Any) -> None:
        """Only record the trial.

        `train` has already applied its options, and Trainer would replace the accelerator here.
        """
        self._trial = trial

    def _get_output_dir(self, trial: Any) -> str:
        return self.args.output_dir

    def _prepare_new_run(self, trial: Any) -> None:
        if self.hp_search_backend is not None and trial is not None:
            self.args.output_dir = self._search_folder
            self.args.output_dir = super()._get_output_dir(trial)
            _apply_trial(self.args, trial if isinstance(trial, Mapping) else self.hp_space(trial))
        if self._builder and (self._has_trained or trial is not None):
            self._builder.rebuild(self, trial)


def _apply_trial(args: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name in args._fixed_once_built:
            raise ValueError(
                f"A trial cannot set `{name}`, which is read when the config is created. Set it in the config."
            )
        if name in args.__dataclass_fields__:
            setattr(args, name, value)
            follow_renaming(args, name)
        elif name != "wandb":  # Ray adds this entry itself.
            warnings.warn(
                f"The trial's {name!r} is not a config option, so only `model_init` can use it.", stacklevel=2
            )
    args.check()
