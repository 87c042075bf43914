"""One episode: its turns, its budgets, and the sample that it becomes."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from umbel.data.messages import read_tools
from umbel.episodes.chat import Chat, Context
from umbel.episodes.contents import Content, with_addition
from umbel.episodes.rules import Rules, least
from umbel.episodes.sequences import Reply, as_sample
from umbel.generation import Request
from umbel.rewards.faults import is_infrastructure, message_of, needs_main_thread
from umbel.transcript import Ending, Message, Transcript
from umbel.types import Completion, Prompt, Sample
from umbel.utils.seeds import derive_seed


class Episode:
    """Whatever plays it asks for replies to contexts. Those need not follow from one another.

    Attributes:
        request: The row, and the seeds.
        prompt: The messages that it began with.
        replies: In the order of their messages in the transcript.
        is_early: Whether it was started ahead of the step that will ask for it.
        cause: The error that ended it, if any.
        draw: Gives the policy's completion. Whoever plays it sets this first.
    """

    draw: Callable[[Request], Awaitable[Completion]]

    def __init__(self, request: Prompt, chat: Chat, rules: Rules, is_early: bool) -> None:
        self.request, self.chat, self.rules, self.is_early = request, chat, rules, is_early
        self.transcript = Transcript()
        self.prompt: list[Message] | None = None
        self.replies: list[Reply] = []
        self.cause: BaseException | None = None
        self._first: Context | None = None
        self._spent = self._asked = 0
        self._spans = chat.image_spans(request.index)

    @property
    def group_seed(self) -> int:
        """Small enough for any generator."""
        request = self.request
        return (request.seed if request.group_seed is None else request.group_seed) % 2**31

    def begin(self, messages: list[Message], tools: Any = (), addition: Content | None = None) -> Context | None:
        """Render a whole conversation, or return None if it fills the model's context.

        Args:
            tools: Their schemas, or a row's cell that holds them.
            addition: What an environment adds to the last message.
        """
        row, shown = self.request.row, messages
        if addition is not None:
            messages, shown = with_addition(messages, addition), with_addition(messages, self.chat.escaped(addition))
        columns = {"tools": tools} | {name: row.get(name) for name in ("chat_template_kwargs", "enable_thinking")}
        if self.rules.context is not None and not self.chat.might_fit(messages, self.rules.context):
            return None
        context = self.chat.begin(shown, columns, self.request.index, self._spans)
        if self.room_after(context) < 1:
            return None
        if self._first is None:
            self._first, self.prompt, self.transcript.tools = context, messages, read_tools(tools, 0) or []
        return context

    def extend(self, context: Context, new: list[Message]) -> Context | None:
        """A context that ends in a reply, with the messages that answer it. None if they leave no room for a turn."""
        if not self.chat.might_fit(new, self.room_after(context)):
            return None
        history, are_results = self.rules.history, all(message["role"] == "tool" for message in new)
        follows_template = history == "template" or (history == "auto" and not are_results)
        extended = self.chat.extended(context, new, follows_template, self.request.index, self._spans)
        if self.room_after(extended, extended.added) < 1:
            return None
        self._spent += extended.added
        self.transcript.messages += new
        return extended

    def note(self, context: Context, new: list[Message]) -> None:
        """Last messages, which the policy does not read. They are for rewards and logs, unless they are huge."""
        if self.chat.might_fit(new, len(context.ids) + self.room_after(context)):
            self.transcript.messages += new

    async def reply(
        self,
        context: Context,
        max_tokens: int | None = None,
        cut: Callable[[Completion], Completion] = lambda completion: completion,
        may_call: bool = True,
    ) -> Reply:
        """Sample the policy's turn, which there must be room for.

        Args:
            cut: May end the turn earlier.
            may_call: If false, a tool call stays text in the reply's content.
        """
        room, seed = self.room_after(context), derive_seed(self.request.seed, "turn", self._asked)
        self._asked += 1
        limit = least(room, self.rules.turn_tokens, max_tokens)
        completion = cut(await self.draw(Request(context.ids, seed, limit, context.images)))  # type: ignore[arg-type]
        self._spent += completion.length
        after = self.chat.replied(context, completion, may_call)
        reply = Reply(context, completion, after, len(self.transcript.messages))
        self.replies.append(reply)
        self.transcript.messages.append(reply.message)
        if not completion.finished and limit in (room, self.rules.turn_tokens):  # and not the asker's own limit
            self.end("episode_length" if limit == room else "turn_length")
        return reply

    def room_after(self, context: Context, unpaid: int = 0) -> int:
        """The tokens that a turn may have, once the episode has also paid for `unpaid`."""
        rules = self.rules
        in_episode = None if rules.episode_tokens is None else rules.episode_tokens - self._spent - unpaid
        return least(in_episode, None if rules.context is None else rules.context - len(context.ids))

    def end(self, ending: Ending) -> None:
        """Record why the episode ended. A later reason replaces an earlier one, unless that was an error."""
        if not self.transcript.has_failed:
            self.transcript.ending = ending

    def fail(self, what: str, error: BaseException) -> None:
        """End the episode with an error that `what` raised, and decide whose fault that is."""
        transcript = self.transcript
        if not self.replies or is_infrastructure(error):
            self.crash(what, error)
        elif not transcript.has_failed:
            # A harness often raises because a turn was cut. The episode then still counts as truncated.
            self.end("policy_error" if transcript.ending == "answered" else transcript.ending)
            transcript.error, self.cause = _described(what, error), error

    def crash(self, what: str, error: BaseException | None = None) -> None:
        """End the episode with a failure that is known not to be the policy's."""
        if self.transcript.ending != "crashed":
            self.transcript.ending, self.cause = "crashed", error
            self.transcript.error = what if error is None else _described(what, error)

    def sample(self) -> Sample:
        prompt = self.request
        if self._first is not None:
            row = {**prompt.row, "prompt": self.prompt}
            prompt = replace(prompt, ids=self._first.ids, row=row, images=self._first.images)
        return as_sample(prompt, self.replies, self.transcript)


def _described(what: str, error: BaseException) -> str:
    remedy = " (If a tool or an environment needs the main thread, set `tools_in_main_thread=True`.)"
    return f"{what} failed with {type(error).__name__}: {message_of(error):.2000}{remedy * needs_main_thread(error)}"
