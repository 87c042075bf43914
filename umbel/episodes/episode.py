"""One episode: its turns, its token budgets, and its conversion to a sample."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from umbel.data.messages import read_tools
from umbel.episodes.chat import Chat, Context
from umbel.episodes.contents import Content, with_addition
from umbel.episodes.rules import Rules, min_limit
from umbel.episodes.sequences import Reply, as_sample
from umbel.generation import Request
from umbel.generation.grammar import Grammar
from umbel.rewards.faults import is_infrastructure, message_of, needs_main_thread
from umbel.transcript import Ending, Message, Transcript
from umbel.types import Completion, Prompt, Sample
from umbel.utils.seeds import derive_seed


class Episode:
    """The state of one episode.

    The agent asks for a reply to each context. A context does not have to continue the previous one.

    Attributes:
        request: The dataset row and the seeds.
        prompt: The messages that the episode began with.
        replies: The policy's replies, in the order of their messages in the transcript.
        is_prefetched: Whether the episode was started before the step that will use it.
        cause: The error that ended the episode, if any.
        draw: The function that samples a completion from the policy. It must be set before the episode is played.
    """

    draw: Callable[[Request], Awaitable[Completion]]

    def __init__(self, request: Prompt, chat: Chat, rules: Rules, is_prefetched: bool) -> None:
        self.request, self.chat, self.rules, self.is_prefetched = request, chat, rules, is_prefetched
        self.transcript = Transcript()
        self.prompt: list[Message] | None = None
        self.replies: list[Reply] = []
        self.cause: BaseException | None = None
        self._first: Context | None = None
        self._used_tokens = self._requested_turns = 0
        self._spans = chat.image_spans(request.index)

    @property
    def group_seed(self) -> int:
        """The seed that the episode's group shares, reduced to 31 bits so that any generator accepts it."""
        request = self.request
        return (request.seed if request.group_seed is None else request.group_seed) % 2**31

    def begin(self, messages: list[Message], tools: Any = (), addition: Content | None = None) -> Context | None:
        """Render a whole conversation, or return None if it leaves no room for a reply.

        Args:
            tools: The tools' schemas, or the value of a row's `tools` column.
            addition: The content that an environment appends to the last message.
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
        """Append `new` to a context that ends in a reply. Return None if that leaves no room for another reply."""
        if not self.chat.might_fit(new, self.room_after(context)):
            return None
        history, are_results = self.rules.history, all(message["role"] == "tool" for message in new)
        follows_template = history == "template" or (history == "auto" and not are_results)
        extended = self.chat.extended(context, new, follows_template, self.request.index, self._spans)
        if self.room_after(extended, extended.added) < 1:
            return None
        self._used_tokens += extended.added
        self.transcript.messages += new
        return extended

    def note(self, context: Context, new: list[Message]) -> None:
        """Add messages to the transcript for rewards and logs, without adding them to the context. Skip huge ones."""
        if self.chat.might_fit(new, len(context.ids) + self.room_after(context)):
            self.transcript.messages += new

    async def reply(
        self,
        context: Context,
        max_tokens: int | None = None,
        truncate: Callable[[Completion], Completion] = lambda completion: completion,
        may_call: bool = True,
        grammar: Grammar | None = None,
    ) -> Reply:
        """Sample the policy's next turn. The context must leave room for at least one token.

        Args:
            truncate: A function that may shorten the completion.
            may_call: Whether to parse tool calls. If it is False, they remain as text in the reply's content.
            grammar: The grammar that the reply must follow.
        """
        room, seed = self.room_after(context), derive_seed(self.request.seed, "turn", self._requested_turns)
        self._requested_turns += 1
        limit = min_limit(room, self.rules.turn_tokens, max_tokens)
        completion = truncate(await self.draw(Request(context.ids, seed, limit, context.images, grammar)))  # type: ignore[arg-type]
        self._used_tokens += completion.length
        after = self.chat.replied(context, completion, may_call)
        reply = Reply(context, completion, after, len(self.transcript.messages))
        self.replies.append(reply)
        self.transcript.messages.append(reply.message)
        # The caller's `max_tokens` does not count.
        if not completion.finished and limit in (room, self.rules.turn_tokens):
            self.end("episode_length" if limit == room else "turn_length")
        return reply

    def room_after(self, context: Context, extra: int = 0) -> int:
        """Return how many tokens a reply to `context` may have, after charging `extra` more tokens to the budget."""
        rules = self.rules
        in_episode = None if rules.episode_tokens is None else rules.episode_tokens - self._used_tokens - extra
        return min_limit(in_episode, None if rules.context is None else rules.context - len(context.ids))

    def end(self, ending: Ending) -> None:
        """Record why the episode ended. A later reason replaces an earlier one, unless that was an error."""
        if not self.transcript.has_failed:
            self.transcript.ending = ending

    def fail(self, what: str, error: BaseException) -> None:
        """End the episode with an error that `what` raised, and decide whether the policy is to blame."""
        transcript = self.transcript
        if not self.replies or is_infrastructure(error):
            self.crash(what, error)
        elif not transcript.has_failed:
            # A harness often raises because a turn was truncated. The episode then still counts as truncated.
            self.end("policy_error" if transcript.ending == "answered" else transcript.ending)
            transcript.error, self.cause = _described(what, error), error

    def crash(self, what: str, error: BaseException | None = None) -> None:
        """End the episode with a failure for which the policy is not to blame."""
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
