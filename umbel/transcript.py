"""The message-level record of an episode."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

Message: TypeAlias = dict[str, Any]
Ending: TypeAlias = Literal[
    "answered", "environment", "iterations", "turn_length", "episode_length", "result_length", "policy_error", "crashed"
]


class Turn(NamedTuple):
    """One reply by the policy within an episode.

    Attributes:
        start, stop: The range of the reply's tokens in the sample's completion.
        message: The index of the reply in the transcript's messages.
        reward: The reward that the tools or the environment gave for this turn, if any.
    """

    start: int
    stop: int
    message: int
    reward: float | None = None


@dataclass(eq=False)
class Transcript:
    """The record of an episode with tools, an environment or a harness.

    Attributes:
        messages: All messages after the prompt, in order.
        turns: The policy's replies, in order.
        ending: The reason why the episode ended. docs/agents.md explains each reason.
        calls, failures: The number of tool calls that ran, and the number of those calls that gave an error.
        rewards: The rewards from the environment's `get_reward` or from the harness, keyed by their names in the
            metrics.
        error: The error that ended the episode, if any. The policy was at fault unless `ending` is "crashed".
        tools: The schemas of the tools that the policy was offered at the start.
        results: The number of tool results and observations that were meant for the policy to read.
        dropped_results: The number of results that did not fit in the token budget, so the policy never read them.
        truncated_results: The number of results that were truncated to `max_tool_result_length`.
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
