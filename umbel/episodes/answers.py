"""The responses to a policy's turn, which come from the tools that it called or from a plain-text environment."""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

from umbel.episodes.calls import Caller, EnvironmentTimeoutError
from umbel.episodes.contents import Content, as_content, error_content
from umbel.episodes.environments import Environment
from umbel.episodes.episode import Episode
from umbel.episodes.tools import Tool, ToolResult
from umbel.report.text import visible
from umbel.rewards.faults import is_infrastructure, message_of
from umbel.transcript import Message
from umbel.utils.calls import Outcome, caught, is_async
from umbel.utils.copies import own_copy

logger = logging.getLogger(__name__)


@dataclass
class Answer:
    """The response to one turn: the messages that follow it, its reward, and whether the episode is over.

    Attributes:
        lists: The tool results that were lists before they were converted to text, keyed by their index in `messages`.
    """

    messages: list[Message] = field(default_factory=list)
    reward: float | None = None
    done: bool = False
    lists: dict[int, list[Any]] = field(default_factory=dict)

    def add_reward(self, reward: Any, source: str) -> None:
        if reward is None:
            return
        value = reward.item() if hasattr(reward, "item") else reward
        if not isinstance(value, Real) or not math.isfinite(value):
            raise TypeError(visible(f"{source} gave the reward {reward!r:.80}. Give a finite number, or None."))
        self.reward = (self.reward or 0.0) + float(value)


@dataclass
class Toolbox:
    """The tools of one episode.

    Attributes:
        shared: The tools that all episodes have.
        own: The tools that are methods of `environment`.
        reported: The names of the tools whose first failure has been logged. All episodes of a run share this set.
    """

    episode: Episode
    call: Caller
    shared: Sequence[Tool]
    own: Sequence[Tool]
    environment: Environment | None
    reported: set[str]

    def __post_init__(self) -> None:
        self._tools = {tool.name: tool for tool in (*self.shared, *self.own)}

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [tool.schema for tool in self._tools.values()]

    def wants(self, message: Message) -> bool:
        return bool(message.get("tool_calls"))

    async def answer(self, message: Message) -> Answer:
        """Run the tool calls in `message`.

        Synchronous tools run in order, because one may depend on another's side effects. Async tools run concurrently.
        """
        calls, in_order = [each["function"] for each in message["tool_calls"]], asyncio.Lock()
        outcomes = await asyncio.gather(*(self._run(call, in_order) for call in calls))
        answer = Answer()
        for call, outcome in zip(calls, outcomes, strict=True):
            if outcome is not None:
                content = self._read(call["name"], outcome, answer)
                answer.messages.append({"role": "tool", "name": call["name"], "content": content})
        return answer

    async def _run(self, call: Mapping[str, Any], in_order: asyncio.Lock) -> Outcome | None:
        """Run one tool call. Return None without running it if the episode has already failed."""
        if (tool := self._tools.get(name := call["name"])) is None:
            return Outcome(error=LookupError(f"Tool {name} not found."))
        thread = self.environment.thread if self.environment and tool in self.own else None
        async with nullcontext() if is_async(tool.function) else in_order:
            if self.episode.transcript.has_failed:
                return None
            outcome = await self.call(tool.function, own_copy(call["arguments"]), thread)
            # Only these errors end the episode. The policy receives any other error as the call's result.
            error = outcome.error
            if error is not None and (is_infrastructure(error) or isinstance(error, EnvironmentTimeoutError)):
                self.episode.fail(f"The tool {name!r}", error)
        return outcome

    def _read(self, name: str, outcome: Outcome, answer: Answer) -> Content:
        transcript, result = self.episode.transcript, outcome.result
        transcript.calls += 1
        if isinstance(result, ToolResult):
            if result.reward is not None and not self._tools[name].gives_rewards:
                raise TypeError(f"The tool {name!r} gave a reward, so it needs the return annotation `-> ToolResult`.")
            answer.add_reward(result.reward, f"The tool {name!r}")
            answer.done |= bool(result.done)
            result = result.content
        read = outcome if outcome.error else caught(partial(content_for, self.episode, result))
        if read.error is None:
            if isinstance(result, list) and isinstance(read.result, str):
                answer.lists[len(answer.messages)] = own_copy(result)
            return read.result
        transcript.failures += 1
        self._report(name, read.error)
        return error_content(read.error)

    def _report(self, name: str, error: BaseException) -> None:
        """Log a tool's first failure. The model receives every error, so a bug in the tool could go unnoticed."""
        if name in self._tools and name not in self.reported and not self.episode.transcript.has_failed:
            self.reported.add(name)
            what = f"The model's call of {name!r} failed with {type(error).__name__}: {message_of(error):.200}"
            logger.warning("%s", visible(f"{what}\n`tools/failure_frequency` counts this and later failures."))


@dataclass
class Stepper:
    """A plain-text environment, whose `step` method receives each whole reply."""

    episode: Episode
    call: Caller
    environment: Environment
    schemas = ()

    def wants(self, message: Message) -> bool:
        return True

    async def answer(self, message: Message) -> Answer:
        instance, answer = self.environment.instance, Answer()
        name = f"{type(instance).__name__}.step"
        outcome = await self.call(partial(instance.step, message["content"]), {}, self.environment.thread)
        if outcome.error is not None:
            self.episode.fail(name, outcome.error)
            return answer
        if not isinstance(outcome.result, tuple) or len(outcome.result) not in (4, 5):
            raise TypeError(
                f"{name} returned {visible(repr(outcome.result)):.80}. Return (observation, reward, terminated, "
                "truncated, info). To make it a tool instead, give it type hints and a docstring with `Args:`."
            )
        observation, reward, *ends, _ = outcome.result
        answer.add_reward(reward, name)
        answer.done = any(ends)
        if observation is not None or not answer.done:
            content = content_for(self.episode, "" if observation is None else observation)
            answer.messages.append({"role": "user", "content": content})
        return answer


def content_for(episode: Episode, value: Any) -> Content:
    return as_content(value, episode.request.index, episode.rules.image_pixels)
