"""Parsing command-line flags and YAML files into dataclasses."""

import argparse
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, get_type_hints

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from umbel.config.options import hint
from umbel.scripts.yaml_file import read_yaml


class TrlParser(HfArgumentParser):
    """An `HfArgumentParser` that also reads `--config FILE.yaml`. Flags override the file."""

    def __init__(self, dataclass_types: Any = None, **kwargs: Any) -> None:
        super().__init__(dataclass_types, **{"allow_abbrev": False} | kwargs)
        self._kinds = {name: kind for each in self.dataclass_types for name, kind in get_type_hints(each).items()}
        for action in self._actions:
            if action.type is int and self._kinds.get(action.dest) == int | None:
                action.type = _int_or_none
            # Otherwise, a switch such as `--bf16` that defaults to None would need a value.
            if action.type is string_to_bool:
                action.nargs, action.const = "?", True
        self._add_negations()
        self.add_argument(
            "--config",
            default=argparse.SUPPRESS,
            metavar="FILE",
            help="A YAML file of these options, and of environment variables under `env`. Flags override it.",
        )

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """Return one instance of each dataclass. An unknown flag, or an unknown key in the file, is an error.

        Args:
            return_remaining_strings: Append a list of the unknown flags and their values to the result instead of
                raising.
            fail_with_unknown_args: If False, the file may hold unknown keys.
            separate_remaining_strings: Append two such lists, the first for the file and the second for the command
                line.
        """
        finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config", type=Path, action="append", default=[])
        found, flags = finder.parse_known_args(sys.argv[1:] if args is None else list(args))
        from_file = [word for path in found.config for word in self._apply_file(path)]
        from_flags = self.parse_known_args(flags)[1]
        if not return_remaining_strings:
            if fail_with_unknown_args:
                self._refuse(from_file, "The config file")
            self._refuse(from_flags, "The command line")

        *instances, _ = self.parse_args_into_dataclasses(flags, return_remaining_strings=True, look_for_args_file=False)
        remaining = [from_file, from_flags] if separate_remaining_strings else [from_file + from_flags]
        return (*instances, *remaining) if return_remaining_strings else tuple(instances)

    def set_defaults_with_config(self, **kwargs: Any) -> list[str]:
        """Make these values the defaults, and return the unknown ones as a list of flags and their values."""
        actions = {action.dest: action for action in reversed(self._actions)}  # `--x` comes before its `--no_x`
        unknown = []
        for name, value in kwargs.items():
            if (action := actions.get(name.replace("-", "_"))) is None or action.default is argparse.SUPPRESS:
                unknown += [f"--{name}", str(value)]
            else:
                action.default, action.required = _read_value(action, value), False
        return unknown

    def options_named(self, names: Collection[str]) -> list[argparse.Action]:
        """Return the argparse actions of these options, without their `--no_…` forms."""
        return [each for each in self._actions if each.dest in names and each.default is not argparse.SUPPRESS]

    def _add_negations(self) -> None:
        """Give every switch a `--no_x` flag. transformers adds one only if the default is True.

        A TRL script may pass such a flag for a switch whose default is different in Umbel.
        """
        taken = {flag for action in self._actions for flag in action.option_strings}
        for name in [action.dest for action in self._actions if action.type is string_to_bool]:
            if taken.isdisjoint(flags := (f"--no_{name}", f"--no-{name.replace('_', '-')}")):
                hidden = argparse.SUPPRESS
                self.add_argument(*flags, action="store_false", dest=name, default=hidden, help=hidden)

    def _apply_file(self, path: Path) -> list[str]:
        options, written = read_yaml(path)
        environment = options.pop("env", None) or {}
        if not isinstance(environment, dict):
            raise ValueError(f"`env` in {path} is {environment!r:.80}. Put a `NAME: value` on each line below it.")
        texts = written.get("env") or {}
        for name, value in environment.items():
            os.environ[str(name)] = str(texts.get(name, value))
        actions = {action.dest: action for action in reversed(self._actions)}
        for key, value in options.items():
            if isinstance(value, dict | list) and self._kinds.get(key.replace("-", "_")) in (str, str | None):
                raise ValueError(
                    f"`{key}` in {path} takes text, but YAML reads {value!r:.80}. Put it in single quotes."
                )
            if "-" in key and key.replace("-", "_") in options:
                raise ValueError(f"{path} has both {key!r} and {key.replace('-', '_')!r}. Remove one.")
            options[key] = _prefer_text(actions.get(key.replace("-", "_")), value, written.get(key))
        return self.set_defaults_with_config(**options)

    def _refuse(self, unknown: list[str], source: str) -> None:
        if unknown:
            name = unknown[0].removeprefix("--").partition("=")[0]
            remedy = hint(name, (action.dest for action in self._actions if action.dest != name)) or " Remove it."
            raise ValueError(f"{source} has {name!r}, which is not an option.{remedy}")


def _int_or_none(text: str) -> int | None:
    try:
        return None if text.lower() in ("none", "null") else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, or None") from None


def _prefer_text(action: argparse.Action | None, value: Any, written: Any) -> Any:
    """Give a string option the text that the user wrote, because YAML reads `0010` as 10 and `1.10` as 1.1."""
    if isinstance(value, list) and action and action.nargs == "+":
        return [_prefer_text(action, *pair) for pair in zip(value, written, strict=True)]
    if action and isinstance(value, bool) and written.lower() not in ("true", "false"):  # It is a word such as `no`.
        return value if action.dest == "resume_from_checkpoint" else written
    return written if action and action.type is str and type(value) in (int, float) else value


def _read_value(action: argparse.Action, value: Any) -> Any:
    """Convert and validate a value in the same way as its command-line flag."""
    if action.nargs == "+" and value is not None:
        return [_read_item(action, item) for item in (value if isinstance(value, list) else [value])]
    return _read_item(action, value)


def _read_item(action: argparse.Action, value: Any) -> Any:
    choices = list(action.choices or ())
    if value is False and "no" in choices:
        return "no"
    takes_anything = action.type is str and isinstance(value, bool)  # as `resume_from_checkpoint` does
    if takes_anything or not isinstance(value, str | int | float) or not callable(action.type):
        return value
    try:
        item = action.type(str(value))
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise ValueError(f"`{action.dest}` cannot be {value!r}: {error}") from error
    if choices and item not in choices:
        raise ValueError(f"`{action.dest}` is {value!r}. Choose from {', '.join(map(repr, choices))}.")
    return item
