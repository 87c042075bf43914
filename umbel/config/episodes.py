"""The options of multi-turn episodes with tools, environments or a harness."""

from dataclasses import dataclass

from umbel.config.engines import EngineConfig
from umbel.config.options import COUNT, POSITIVE, WHOLE, option, warn_if_set
from umbel.episodes.rules import History

_TOOL_OPTIONS = ("max_tool_calling_iterations", "max_tool_result_length", "tool_concurrency", "tools_in_main_thread")
_AGENT_OPTIONS = ("max_turn_length", "episode_history", "tool_timeout")


@dataclass
class EpisodeConfig(EngineConfig):
    """The options that limit and schedule multi-turn episodes."""

    _fixed_once_built = EngineConfig._fixed_once_built | {"tools_in_main_thread"}

    max_tool_calling_iterations: int | None = option(
        None,
        "The maximum number of rounds of tool calls, or of environment steps, in one episode. None sets no limit.",
        WHOLE,
    )
    max_turn_length: int | None = option(
        None,
        "The maximum number of tokens that the model generates in one turn. A turn that reaches the limit ends the "
        "episode, which then counts as truncated.",
        COUNT,
    )
    max_tool_result_length: int | None = option(
        None,
        "The maximum number of tokens in a tool result or an environment's observation. A longer one keeps its "
        "beginning and its end, and loses the middle.",
        COUNT,
    )
    episode_history: History = option(
        "auto",
        "How earlier turns appear in the next turn's prompt, for chat templates that rewrite history (for example, by "
        "dropping old reasoning). 'append' keeps the tokens as they were sampled, and 'template' follows the template. "
        "'auto' appends after tool results, and follows the template after a user message.",
    )
    tool_timeout: float | None = option(
        300.0,
        "The time limit in seconds for one call to a tool or an environment, and for the pause between two requests of "
        "a harness. None sets no limit.",
        POSITIVE,
    )
    tool_concurrency: int | None = option(
        None,
        "The maximum number of concurrent calls to tools and environments on each rank. By default, synchronous "
        "functions run one at a time, and up to 64 async calls run concurrently.",
        COUNT,
    )
    tools_in_main_thread: bool = option(
        False,
        "Whether to run synchronous tools and environments in the trainer's thread, for code that needs the main "
        "thread. They then run one at a time, and `tool_timeout` does not apply to them.",
    )
    harness_concurrency: int | None = option(
        None,
        "The maximum number of episodes that a `harness` (an agent program of your own) runs concurrently on each "
        "rank. The default is as many as the process's limit on open files allows.",
        COUNT,
    )

    def require_agent(self, has_tools: bool, has_harness: bool) -> None:
        """Warn about options that have no effect because the trainer has no tools, environment or harness."""
        if not has_tools:
            warn_if_set(self, _TOOL_OPTIONS, "`tools` or `environment_factory`")
        if not has_harness:
            warn_if_set(self, ["harness_concurrency"], "`harness`")
        if not has_tools and not has_harness:
            warn_if_set(self, _AGENT_OPTIONS, "`tools`, `environment_factory` or `harness`")
