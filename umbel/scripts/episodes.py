"""From the words after `--tools`, `--environment` and `--harness` to what a trainer takes."""

from collections.abc import Mapping
from typing import Any

from umbel.scripts.arguments import RunArguments
from umbel.scripts.user_code import Reference


def episode_keywords(run: RunArguments) -> dict[str, Any]:
    """Only those that were asked for, because a user's subclass may not take the others."""
    keywords: dict[str, Any] = {}
    if run.tools:
        keywords["tools"] = [tool for source in run.tools for tool in _tools(source)]
    if run.environment:
        keywords["environment_factory"] = factory = _environment(run.environment)
        if isinstance(factory, Mapping) and not run.has_rows:
            raise ValueError("Of several environments, each row's `environment` picks one. Give `--dataset_name`.")
    if run.harness:
        keywords["harness"] = _loaded(run.harness, "harness")
    return keywords


def _loaded(source: Any, kind: str) -> Any:
    """A script's defaults may be the objects themselves."""
    return Reference.parse(source, kind).load() if isinstance(source, str) else source


def _tools(source: Any) -> list[Any]:
    found = _loaded(source, "tool")
    return list(found) if isinstance(found, list | tuple) else [found]


def _environment(source: Any) -> Any:
    """Arguments are kept for later, since each episode has an instance of its own."""
    if not isinstance(source, str):
        return source
    reference = Reference.parse(source, "environment")
    return reference.bound(reference.find()) if reference.arguments else reference.find()
