"""The options of episodes with tools, environments or a harness."""

from dataclasses import dataclass

from umbel.config.engines import EngineConfig
from umbel.config.options import COUNT, POSITIVE, WHOLE, option, warn_if_set
from umbel.episodes.rules import History

_OF_TOOLS = ("max_tool_calling_iterations", "max_tool_result_length", "tool_concurrency", "tools_in_main_thread")
_OF_BOTH = ("max_turn_length", "episode_history", "tool_timeout")


@dataclass
class EpisodeConfig(EngineConfig):
    """How episodes of several turns run."""

    _fixed_once_built = EngineConfig._fixed_once_built | {"tools_in_main_thread"}

    max_tool_calling_iterations: int | None = option(
        None, "The most rounds of tool calls, or steps of an environment, in an episode.", WHOLE
    )
    max_turn_length: int | None = option(None, "The most tokens in a turn. One that is cut counts as truncated.", COUNT)
    max_tool_result_length: int | None = option(
        None, "A longer result or observation keeps its first and last tokens, this many in all.", COUNT
    )
    episode_history: History = option(
        "auto", "Whether earlier turns stay as sampled, or follow the template. 'auto' follows it after a user's turn."
    )
    tool_timeout: float | None = option(
        300.0, "Seconds for one call of a tool or an environment, or between a harness's requests.", POSITIVE
    )
    tool_concurrency: int | None = option(
        None,
        "The most calls of tools and environments at once, on each rank. By default, plain functions run one at a "
        "time, and up to 64 async ones run together.",
        COUNT,
    )
    tools_in_main_thread: bool = option(
        False, "Run plain tools and environments one at a time in the trainer's thread, with no time limit."
    )
    harness_concurrency: int | None = option(
        None,
        "The most episodes of a harness at once, on each rank. By default, as many as the limit on open files allows.",
        COUNT,
    )

    def require_agent(self, has_tools: bool, has_harness: bool) -> None:
        """Check the options that depend on what plays the episodes."""
        if not has_tools:
            warn_if_set(self, _OF_TOOLS, "`tools` or `environment_factory`")
        if not has_harness:
            warn_if_set(self, ["harness_concurrency"], "`harness`")
        if not has_tools and not has_harness:
            warn_if_set(self, _OF_BOTH, "`tools`, `environment_factory` or `harness`")
