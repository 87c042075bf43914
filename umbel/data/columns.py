"""Renaming a row's columns to the names that trainers and reward functions expect."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from umbel.data.cells import structured
from umbel.data.reader import alpaca_prompt

Row: TypeAlias = dict[str, Any]

_TRAINERS_COLUMNS = ("prompt", "completion", "label", "chosen", "rejected", "solution")


@dataclass(frozen=True)
class Columns:
    """The rules for renaming a dataset's columns.

    Known names are matched regardless of case and surrounding spaces. Other names are only stripped of those spaces.

    Attributes:
        sources: A mapping from each standard name to its column in the data, as in `{"prompt": "question"}`. A dotted
            path selects a nested value, as in "reward_model.ground_truth" or "answers.0".
        expected: Further names to match, in addition to those that the trainers read.
        finds_images: Whether a column such as "Image" is renamed to `image` if it holds images.
    """

    sources: Mapping[str, str] = field(default_factory=dict)
    expected: Collection[str] = ()
    finds_images: bool = True

    def without_image(self) -> "Columns":
        """Return a copy without the `image` source, for rows whose image column is already renamed or absent."""
        return replace(self, sources={name: source for name, source in self.sources.items() if name != "image"})

    def knows(self, name: str) -> bool:
        return loose(name) in self._known

    @cached_property
    def _known(self) -> dict[str, str]:
        roots = [source.partition(".")[0] for source in self.sources.values()]
        return {loose(name): name for name in (*_TRAINERS_COLUMNS, *self.expected, *self.sources.values(), *roots)}

    def rename(self, row: Mapping[str, Any], place: str | None = None) -> Row:
        """Return the row with its columns renamed, or the same dict if nothing changes.

        Error messages start with `place`, such as "line 3".
        """
        try:
            if (plan := self._plans.get(written := tuple(row))) is None:
                plan = self._plans[written] = self._plan(written)
            if not plan:
                return row if isinstance(row, dict) else dict(row)
            renamed = {name: _inner(row[key], path, key) if path else row[key] for name, key, path in plan}
        except ValueError as error:
            raise ValueError(f"{place}: {error}" if place else str(error)) from error
        if self._is_alpaca and "input" in renamed:  # the instruction alone is only half of the question
            renamed["prompt"] = alpaca_prompt(renamed["prompt"], renamed["input"])
        return renamed

    @cached_property
    def _is_alpaca(self) -> bool:
        return loose(self.sources.get("prompt", "")) == "instruction" and "input" not in self.sources.values()

    @cached_property
    def _plans(self) -> dict[tuple[str, ...], list[tuple[str, str, list[str]]]]:
        return {}

    def _plan(self, written: tuple[str, ...]) -> list[tuple[str, str, list[str]]]:
        """Return each new column name, with the source column and the path to the value inside that column."""
        tidy: dict[str, str] = {}
        for key in written:
            if (name := self._known.get(loose(key), key.strip())) in tidy:
                raise ValueError(f"Two of the columns {list(written)!r:.200} read as {name!r}. Rename or remove one.")
            tidy[name] = key
        taken = {}
        for name, source in self.sources.items():
            root, *path = [source] if self._known[loose(source)] in tidy else source.split(".")
            if self._known[loose(root)] not in tidy:
                raise ValueError(f"There is no column {source!r} to take the {name} from, only {list(tidy)}.")
            taken[name] = tidy[self._known[loose(root)]], path
        moved = {key for key, path in taken.values() if not path}
        plan = {name: (key, list[str]()) for name, key in tidy.items() if key not in moved} | taken
        is_same = not self.sources and tuple(plan) == written
        return [] if is_same else [(name, key, path) for name, (key, path) in plan.items()]


def _inner(cell: Any, path: list[str], column: str) -> Any:
    for key in path:
        parent = structured(cell) if isinstance(cell, str) else cell
        try:
            cell = parent[int(key)] if isinstance(parent, list) else parent[key]
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"The column {column!r} has no {'.'.join(path)!r} in it. It is {parent!r:.200}."
            ) from error
    return cell


def loose(name: str) -> str:
    return name.strip().casefold()
