"""What plays episodes, as a trainer sees it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from umbel.data.messages import listed_messages
from umbel.data.reader import CHAT_COLUMNS
from umbel.episodes.calls import Caller
from umbel.episodes.episode import Episode
from umbel.episodes.threads import Gate, TrainersThread
from umbel.transcript import Message, Transcript


class AddedPrompt(list[Message]):
    """That of a row which had none. It is not one of the row's columns."""


class Agent(ABC):
    """Its coroutines run on the episodes' loop, so they must never block. What they raise ends the run.

    Attributes:
        reward_names: The keys that it may put in a transcript's `rewards`.
        has_tools: Whether the chat template must be able to render calls.
        needs_rows: If not, it can do without a data set.
        holds_live_objects: Whether reward functions get objects that no checkpoint can hold.
        has_deadlines: Whether its episodes may have time limits of their own, which would run on during training.
        gate: Calls in the background pass through it.
        thread: The trainer's.
        delivered: The episodes that a trainer's hooks have got, or never will.
    """

    reward_names: Sequence[str] = ()
    has_tools = False
    holds_live_objects = False
    needs_rows = True
    has_deadlines = False

    def __init__(self) -> None:
        self.thread, self.gate = TrainersThread(), Gate()
        self.delivered: list[Transcript] = []

    @abstractmethod
    def checked_row(self, row: Mapping[str, Any], index: int) -> Mapping[str, Any]:
        """With a `prompt`. It raises on a row that it cannot play."""

    async def prepare(self, episodes: Sequence[Episode], call: Caller) -> None:  # noqa: B027 - optional
        """Before any of these episodes is played, while the trainer's thread waits."""

    @abstractmethod
    async def play(self, episode: Episode, call: Caller) -> None:
        """Run the episode until it ends."""

    def messages_for_rewards(self, transcript: Transcript) -> list[Message]:
        """Return the episode's completion as reward functions get it."""
        return transcript.messages

    def reward_keywords(self, transcripts: Sequence[Transcript | None]) -> dict[str, Any]:
        """What reward functions get about these episodes."""
        return {"transcripts": list(transcripts)}

    def release(self) -> None:
        """Those that were `delivered` have been rewarded."""
        self.delivered = []

    def close(self) -> None:  # noqa: B027 - optional
        """Free all that it holds. It may be asked to play again."""


def empty_prompt() -> list[Message]:
    return [{"role": "user", "content": ""}]


def with_prompt(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A conversation in another layout is a prompt too, but an `instruction` may well be the environment's own."""
    has_prompt = row.get("prompt") is not None or any(listed_messages(row.get(name)) for name in CHAT_COLUMNS)
    return row if has_prompt else {**row, "prompt": AddedPrompt(empty_prompt())}
