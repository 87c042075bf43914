"""Giving a row's columns the names by which trainers and reward functions look for them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]

_TRAINERS_COLUMNS = ("prompt", "completion", "label", "chosen", "rejected", "solution")


@dataclass(frozen=True)
class Columns:
    """Names are matched whatever their case and the spaces around them. Other columns lose only those spaces.

    Attributes:
        sources: For a column that we need, its name in the data, as in `{"prompt": "question"}`.
        expected: Names to match beyond the trainers' own.
        finds_images: Whether a column such as "Image" is taken for `image`, if it holds images.
    """

    sources: Mapping[str, str] = field(default_factory=dict)
    expected: Collection[str] = ()
    finds_images: bool = True

    def without_image(self) -> "Columns":
        """For rows whose images have their name already. Text rows need no such column."""
        return replace(self, sources={name: source for name, source in self.sources.items() if name != "image"})

    def knows(self, name: str) -> bool:
        return loose(name) in self._known

    @cached_property
    def _known(self) -> dict[str, str]:
        return {loose(name): name for name in (*_TRAINERS_COLUMNS, *self.expected, *self.sources.values())}

    def rename(self, row: Mapping[str, Any], place: str | None = None) -> Row:
        """An error begins with `place`, such as "line 3"."""
        known, at = self._known, f"{place}: " if place else ""
        tidy: Row = {}
        for written, value in row.items():
            name = known.get(loose(written), written.strip())
            if name in tidy:
                raise ValueError(f"{at}Two of the columns {list(row)!r:.200} read as {name!r}. Rename or remove one.")
            tidy[name] = value

        sources = {name: known[loose(source)] for name, source in self.sources.items()}
        for name, source in sources.items():
            if source not in tidy:
                raise ValueError(f"{at}There is no column {source!r} to take the {name} from, only {list(tidy)}.")
        others = {name: value for name, value in tidy.items() if name not in sources.values()}
        return others | {name: tidy[source] for name, source in sources.items()}


def loose(name: str) -> str:
    return name.strip().casefold()
