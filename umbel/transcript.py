"""What happened in an episode, as messages."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

Message: TypeAlias = dict[str, Any]
Ending: TypeAlias = Literal[
    "answered", "environment", "iterations", "turn_length", "episode_length", "result_length", "policy_error", "crashed"
]


class Turn(NamedTuple):
    """One reply of the policy's.

    Attributes:
        start, stop: Its tokens in the sample's completion.
        message: Its place in the transcript's messages.
        reward: What its tools or its environment gave for it, if anything.
    """

    start: int
    stop: int
    message: int
    reward: float | None = None


@dataclass(eq=False)
class Transcript:
    """The record of an episode with tools, an environment or a harness.

    Attributes:
        messages: All that followed the prompt, in order.
        ending: Why it ended. docs/agents.md explains each reason.
        calls, failures: How many tool calls were run, and how many of those gave an error.
        rewards: From the environment's `get_reward` or from the harness, by the name that the metrics use.
        error: The error that ended it, if any. It was the policy's fault unless `ending` is "crashed".
        tools: The schemas of the tools that the policy was first offered.
        results: The number of tool results and observations that were meant for the policy to read.
        dropped_results: How many of those did not fit in the token budget, so that the policy never read them.
        truncated_results: How many of those were shortened to `max_tool_result_length`.
    """

    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    ending: Ending = "answered"
    calls: int = 0
    failures: int = 0
    rewards: dict[str, float | None] = field(default_factory=dict)
    error: str | None = None
    tools: list[Any] = field(default_factory=list)
    results: int = 0
    dropped_results: int = 0
    truncated_results: int = 0

    @property
    def has_failed(self) -> bool:
        """Whether an error ended the episode, whoever was at fault."""
        return self.error is not None or self.ending in ("policy_error", "crashed")
