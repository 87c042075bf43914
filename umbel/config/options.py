"""Helpers that declare config fields with validation rules, so that no option is misread or silently ignored."""

import dataclasses
import difflib
import math
import typing
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Rule(NamedTuple):
    """A predicate, with the words that describe it in a message.

    The words complete either "must be …" or "has no effect without …".
    """

    holds: Callable[[Any], bool]
    words: str


COUNT = Rule(lambda value: isinstance(value, int) and value >= 1, "a whole number, at least 1")
WHOLE = Rule(lambda value: isinstance(value, int) and value >= 0, "a whole number, 0 or more")
POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
NON_NEGATIVE = Rule(lambda value: 0 <= value < math.inf, "0 or more")
FRACTION = Rule(lambda value: 0 <= value <= 1, "between 0 and 1")

_INSTEAD = {
    "data_collator": "Batches are packed without padding. Remove it. In SFT, a row's `labels` can choose its targets.",
    "compute_loss_func": "Umbel never materializes a batch's full logits. Override `token_loss`.",
    "preprocess_logits_for_metrics": "`compute_metrics` gets log-probabilities, not logits. Remove it.",
}
# The rules cannot go in a field's metadata, because `HfArgumentParser` passes all of the metadata to argparse.
_RULES: dict[Any, tuple[Rule | None, Rule | None, str | None]] = {}


def needing(switch: str) -> Rule:
    return Rule(lambda config: getattr(config, switch), f"`{switch}=True`")


def option(
    default: Any, help: str, valid: Rule | None = None, needs: Rule | None = None, refused: str | None = None
) -> Any:
    """Declare a config field with its help text and validation rules.

    Args:
        valid: A rule on the value. Any value other than None that breaks it raises an error.
        needs: A rule on the whole config. If it does not hold, a value other than the default causes a warning that the
            option has no effect.
        refused: Advice on what to do instead of setting the option. If it is given, any value other than the default
            raises an error that includes it.
    """
    field = dataclasses.field(default=default, metadata={"help": help})
    _RULES[field] = (valid, needs, refused)
    return field


def check_options(config: Any) -> None:
    """Check every field that was declared with `option` against its rules."""
    types = typing.get_type_hints(type(config))  # `HfArgumentParser` rewrites each `field.type`
    for field in dataclasses.fields(config):
        if field not in _RULES:
            continue
        name, value = field.name, getattr(config, field.name)
        valid, needs, refused = _RULES[field]
        kinds = [types[name], *(typing.get_args(types[name]) if value is not None else ())]
        for choices in (typing.get_args(kind) for kind in kinds if typing.get_origin(kind) is Literal):
            require_choice(name, value, choices)
        if valid and not _satisfies(value, valid, optional=type(None) in typing.get_args(types[name])):
            raise ValueError(f"`{name}` is {value!r}, but must be {valid.words}.")
        if value != field.default and refused:
            raise NotImplementedError(f"`{name}={value!r}` is not supported. {refused}")
        if value != field.default and needs and not needs.holds(config):
            warnings.warn(f"`{name}={value!r}` has no effect without {needs.words}.", stacklevel=2)


def warn_if_set(config: Any, names: typing.Iterable[str], lacking: str) -> None:
    """Warn about each option in `names` that is set, saying that it has no effect without `lacking`.

    This is for options whose effect depends on the trainer's arguments, which the config cannot see.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    for name in names:
        if (value := getattr(config, name)) != defaults[name]:
            warnings.warn(f"`{name}={value!r}` has no effect without {lacking}.", stacklevel=4)


def refuse_arguments(**arguments: Any) -> None:
    """Raise an error if any of these trainer arguments is given. In TRL they act on padded batches or full logits."""
    for name, given in arguments.items():
        if given is not None:
            raise NotImplementedError(f"`{name}` is not supported. {_INSTEAD[name]}")


def require_one_optimizer(optimizer: Any, optimizer_cls_and_kwargs: Any) -> None:
    if optimizer and optimizer_cls_and_kwargs:
        raise ValueError("`optimizers` and `optimizer_cls_and_kwargs` each give the optimizer. Remove one.")


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}. Choose from {', '.join(map(repr, choices))}.{hint(value, choices)}")


def hint(value: Any, known: typing.Iterable[str]) -> str:
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(str(value), list(known), n=1))


def _satisfies(value: Any, rule: Rule, optional: bool) -> bool:
    if value is None:
        return optional
    try:
        return rule.holds(value)
    except TypeError:
        return False
