"""The interface between a trainer and the code that plays its episodes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from umbel.data.messages import listed_messages
from umbel.data.reader import CHAT_COLUMNS
from umbel.episodes.calls import Caller
from umbel.episodes.episode import Episode
from umbel.episodes.threads import Gate, TrainersThread
from umbel.episodes.tools import Tool
from umbel.transcript import Message, Transcript


class AddedPrompt(list[Message]):
    """The placeholder prompt of a row that had none. It does not count as one of the row's columns."""


class Agent(ABC):
    """The base class for the code that plays episodes.

    Its coroutines run on the episodes' event loop, so they must never block. Any exception that they raise ends the
    run.

    Attributes:
        reward_names: The keys that the agent may set in a transcript's `rewards`.
        function_tools: The tools that belong to no environment and no server, so that they can run in a worker process.
        has_tools: Whether the chat template must be able to render tool calls.
        needs_rows: Whether the agent needs a dataset.
        holds_live_objects: Whether reward functions receive objects that cannot be saved in a checkpoint.
        has_deadlines: Whether episodes may have their own time limits, which would keep running while the model trains.
        may_need_grammars: Whether a turn may have to follow a grammar.
        gate: The lock that background calls of tools and reward functions must hold.
        thread: The queue of work for the trainer's thread.
        delivered: The episodes that the hooks have received or skipped, and that have not been released yet.
    """

    reward_names: Sequence[str] = ()
    function_tools: Sequence[Tool] = ()
    has_tools = False
    holds_live_objects = False
    needs_rows = True
    has_deadlines = False
    may_need_grammars = False

    def __init__(self) -> None:
        self.thread, self.gate = TrainersThread(), Gate()
        self.delivered: list[Transcript] = []

    @abstractmethod
    def checked_row(self, row: Mapping[str, Any], index: int) -> Mapping[str, Any]:
        """Return the row with a `prompt` column, or raise if the agent cannot play the row."""

    async def prepare(self, episodes: Sequence[Episode], call: Caller) -> None:  # noqa: B027 - optional
        """Set up these episodes before any of them is played. The trainer's thread waits until this returns."""

    @abstractmethod
    async def play(self, episode: Episode, call: Caller) -> None:
        """Run the episode until it ends."""

    def messages_for_rewards(self, transcript: Transcript) -> list[Message]:
        """Return the episode's messages in the form that reward functions receive as the completion."""
        return transcript.messages

    def reward_keywords(self, transcripts: Sequence[Transcript | None]) -> dict[str, Any]:
        """Return the keyword arguments that reward functions receive for these episodes."""
        return {"transcripts": list(transcripts)}

    def release(self, transcripts: Sequence[Transcript]) -> None:
        """Free the resources of these episodes, once their rewards have been computed."""
        released = set(transcripts)
        self.delivered = [each for each in self.delivered if each not in released]

    def close(self) -> None:  # noqa: B027 - optional
        """Free all resources. The agent must still be able to play episodes afterward."""


def empty_prompt() -> list[Message]:
    return [{"role": "user", "content": ""}]


def with_prompt(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the row, with an empty placeholder prompt if it has no prompt.

    A conversation in another chat column counts as a prompt. An `instruction` column does not, because it may be meant
    for the environment.
    """
    has_prompt = row.get("prompt") is not None or any(listed_messages(row.get(name)) for name in CHAT_COLUMNS)
    return row if has_prompt else {**row, "prompt": AddedPrompt(empty_prompt())}
