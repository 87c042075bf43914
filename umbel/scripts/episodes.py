"""Converting the values of `--tools`, `--environment` and `--harness` to trainer arguments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from umbel.config.sampling import SamplingConfig
from umbel.environments.openenv import OpenEnv
from umbel.episodes.agent import Agent
from umbel.rollouts.episodes import build_agent
from umbel.scripts.arguments import RunArguments
from umbel.scripts.user_code import Reference


def episode_keywords(run: RunArguments) -> dict[str, Any]:
    """Return only the trainer arguments that were requested, because a user's subclass may not accept the others."""
    keywords: dict[str, Any] = {}
    if run.tools:
        keywords["tools"] = [tool for source in run.tools for tool in _tools(source)]
    if run.environment:
        keywords["environment_factory"] = factory = _environment(run.environment)
        if isinstance(factory, Mapping) and not run.has_rows:
            raise ValueError("With several environments, each row's `environment` picks one. Give `--dataset_name`.")
    if run.harness:
        keywords["harness"] = _loaded(run.harness, "harness")
    return keywords


@contextmanager
def open_agent(keywords: Mapping[str, Any], args: SamplingConfig) -> Iterator[Agent | None]:
    """Build the agent that these trainer arguments describe, if there is one, and close it after the block."""
    agent = build_agent(keywords.get("tools"), keywords.get("environment_factory"), keywords.get("harness"), args)
    try:
        yield agent
    finally:
        if agent:
            agent.close()


def _loaded(source: Any, kind: str) -> Any:
    """Load the object that a string names. A script's defaults may already be objects, which are returned unchanged."""
    return Reference.parse(source, kind).load() if isinstance(source, str) else source


def _tools(source: Any) -> list[Any]:
    found = _loaded(source, "tool")
    return list(found) if isinstance(found, list | tuple) else [found]


def _environment(source: Any) -> Any:
    """Return an environment factory. Arguments are bound and not applied, since each episode gets its own instance."""
    if not isinstance(source, str):
        return source
    if source.startswith("openenv:"):
        url, opened, options = source.removeprefix("openenv:").partition("(")
        return Reference(source, "environment", arguments=opened + options).bound(partial(OpenEnv, url))()
    reference = Reference.parse(source, "environment")
    return reference.bound(reference.find()) if reference.arguments else reference.find()
