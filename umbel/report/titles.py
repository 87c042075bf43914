"""Selecting metrics by pattern, and giving each a title."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase


def titled(metrics: Collection[str], wanted: Mapping[str, str]) -> dict[str, str]:
    """Return the title of each metric that matches a pattern in `wanted`, in the order of the patterns.

    A `*` in a pattern matches any text, which replaces the `*` in the title.
    """
    titles: dict[str, str] = {}
    for pattern, title in wanted.items():
        before, _, after = pattern.partition("*")
        for metric in (metric for metric in metrics if fnmatchcase(metric, pattern)):
            titles.setdefault(metric, title.replace("*", metric.removeprefix(before).removesuffix(after)))
    return titles
