"""The agent for `tools` and `environment_factory`, which alternates between sampling a turn and responding to it."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from umbel.data.messages import listed_messages
from umbel.episodes.agent import AddedPrompt, Agent, with_prompt
from umbel.episodes.answers import Stepper, Toolbox, content_for
from umbel.episodes.calls import Caller
from umbel.episodes.chat import Context
from umbel.episodes.environments import Environment, Pool
from umbel.episodes.episode import Episode
from umbel.episodes.sequences import TURN_REWARDS
from umbel.episodes.tools import Tool, ToolSource
from umbel.transcript import Message, Transcript
from umbel.utils.copies import own_copy
from umbel.utils.lists import as_list
from umbel.utils.seeds import seeded

ENVIRONMENT_COLUMN = "environment"


@dataclass
class _Held:
    """The environment that an episode holds until its rewards have been computed."""

    pool: Pool
    environment: Environment
    first_message: Any = None
    has_ended: bool = False


class ToolAgent(Agent):
    """An agent that plays episodes with the trainer's `tools` and `environment_factory`.

    Args:
        in_main_thread: Whether synchronous functions run in the trainer's thread.
    """

    def __init__(self, tools: Any, environment_factory: Any, in_main_thread: bool) -> None:
        super().__init__()
        given = as_list(tools)
        self._sources = [each for each in given if isinstance(each, ToolSource)]
        self._pools: dict[str | None, Pool] = {}
        self._held: dict[Transcript, _Held] = {}
        self._reported: set[str] = set()
        # List results are kept outside the transcript, which must be serializable with pickle and as JSON.
        self._lists: WeakKeyDictionary[Transcript, dict[int, list[Any]]] = WeakKeyDictionary()
        try:
            listed = [(tool, isinstance(each, ToolSource)) for each in given for tool in _tools_in(each)]
            self._tools = [tool for tool, _ in listed]
            self.function_tools = [tool for tool, is_external in listed if not is_external]
            self._add_pools(environment_factory, in_main_thread)
            self._check_names()
        except BaseException:
            self.close()
            raise
        pools = self._pools.values()
        every_tool = [*self._tools, *(tool for pool in pools for tool in pool.tools.values())]
        self._rewarding = {pool for pool in (None, *pools) if self._may_reward_turns(pool)}
        own_rewards = dict.fromkeys(pool.name for pool in pools if pool.has_reward)
        self.reward_names = [*own_rewards, *([TURN_REWARDS] if self._rewarding else [])]
        self.holds_live_objects = bool(pools)
        # An episode that paused for a training step would hold a session that an evaluation may be waiting for.
        self.has_deadlines = any(pool.is_remote for pool in pools)
        self.has_tools, self.needs_rows = bool(every_tool), None not in self._pools

    def checked_row(self, row: Mapping[str, Any], index: int) -> Mapping[str, Any]:
        row = with_prompt(row) if self._pools else row
        if isinstance(row.get("prompt"), str) and not listed_messages(row["prompt"]):
            raise ValueError(
                f"The prompt of row {index} is a string, but tools and environments need a chat. Give it as "
                "[{'role': 'user', 'content': '…'}]."
            )
        if (pool := self._pool_for(row, index)) and (missing := pool.missing_columns(self._columns(row))):
            raise ValueError(
                f"{pool.name}.reset needs `{missing[0]}`, and row {index} has only {list(row)}. Add that column, or "
                "give the argument a default."
            )
        return row

    async def prepare(self, episodes: Sequence[Episode], call: Caller) -> None:
        """Assign an environment to each episode, and reset the environments whose `reset` takes no seed.

        Such a `reset` may use the global random generators, so these calls run one at a time with the generators
        seeded.
        """
        await asyncio.gather(*(self._take_environment(episode, call) for episode in episodes))
        pairs = ((episode, self._held.get(episode.transcript)) for episode in episodes)
        if unseeded := [(episode, held) for episode, held in pairs if held and not held.pool.takes_seed]:
            async with self.gate.exclusive():
                for episode, held in unseeded:
                    await self._reset(episode, held, call)

    async def play(self, episode: Episode, call: Caller) -> None:
        transcript, held = episode.transcript, self._held.get(episode.transcript)
        async with held.environment.session() if held else nullcontext():
            if held and held.pool.takes_seed:
                await self._reset(episode, held, call)
            if not transcript.has_failed:
                await self._converse(episode, held, call)
        if held and held.pool.has_reward and not transcript.has_failed:
            outcome = await call(held.environment.instance.get_reward, {}, held.environment.thread)
            transcript.rewards[held.pool.name] = outcome.result
            if outcome.error is not None:
                episode.fail(f"{held.pool.name}.get_reward", outcome.error)
        if held:
            held.has_ended = not transcript.has_failed

    def messages_for_rewards(self, transcript: Transcript) -> list[Message]:
        """Return the messages with each list result as a list, as in TRL, although the policy read it as text."""
        lists, numbered = self._lists.get(transcript, {}), enumerate(transcript.messages)
        return [{**message, "content": lists[index]} if index in lists else message for index, message in numbered]

    def reward_keywords(self, transcripts: Sequence[Transcript | None]) -> dict[str, Any]:
        held = (self._held.get(transcript) if transcript else None for transcript in transcripts)
        environments = {"environments": [each and each.environment.instance for each in held]} if self._pools else {}
        return super().reward_keywords(transcripts) | environments

    def release(self, transcripts: Sequence[Transcript]) -> None:
        """Return these episodes' environments to their pools.

        The environment of an episode that failed or was interrupted is in an unknown state, so it is discarded.
        """
        for held in filter(None, [self._held.pop(transcript, None) for transcript in transcripts]):
            if held.has_ended:
                held.pool.give_back(held.environment)
            else:
                held.pool.discard(held.environment)
        super().release(transcripts)
        self.thread.run_waiting()

    def close(self) -> None:
        for held in self._held.values():
            held.pool.give_back(held.environment)
        self._held = {}
        for pool in self._pools.values():
            pool.close()
        for source in self._sources:
            source.close()

    async def _converse(self, episode: Episode, held: _Held | None, call: Caller) -> None:
        responder: Stepper | Toolbox
        if held and held.pool.is_plain_text:
            responder = Stepper(episode, call, held.environment)
        else:
            own = held.pool.tools_of(held.environment) if held else []
            responder = Toolbox(episode, call, self._tools, own, held.environment if held else None, self._reported)
        if (held.pool if held else None) in self._rewarding:
            # Start at 0, or an episode without turn rewards would be left out of its group's baseline.
            episode.transcript.rewards[TURN_REWARDS] = 0.0
        row, first = episode.request.row, held and held.first_message
        addition = None if first is None else content_for(episode, first)
        if (context := episode.begin(list(row["prompt"]), responder.schemas or row.get("tools"), addition)) is None:
            episode.crash("With its tools and what `reset` returned, the prompt fills the model's context.")
        else:
            lists: dict[int, list[Any]] = {}
            await _take_turns(episode, context, responder, lists)
            if lists:
                self._lists[episode.transcript], self.holds_live_objects = lists, True

    async def _take_environment(self, episode: Episode, call: Caller) -> None:
        if pool := self._pool_for(episode.request.row, episode.request.index):
            outcome = await pool.take(call)
            if outcome.error is None:
                self._held[episode.transcript] = _Held(pool, outcome.result)
            else:
                episode.fail(f"Creating a {pool.name}", outcome.error)

    async def _reset(self, episode: Episode, held: _Held, call: Caller) -> None:
        pool, environment = held.pool, held.environment
        keywords = pool.reset_keywords(own_copy(self._columns(episode.request.row)), episode.group_seed)
        with nullcontext() if pool.takes_seed else seeded(episode.group_seed):
            result, error, _ = await call(environment.instance.reset, keywords, environment.thread, not pool.takes_seed)
        if error is not None:
            episode.fail(f"{pool.name}.reset", error)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        held.first_message = result[0] if has_info else result

    def _may_reward_turns(self, pool: Pool | None) -> bool:
        tools = [*self._tools, *(pool.tools.values() if pool else ())]
        return bool(pool and pool.is_plain_text) or any(tool.gives_rewards for tool in tools)

    def _columns(self, row: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: value for name, value in row.items() if not isinstance(value, AddedPrompt)}
        return {name: value for name, value in own.items() if None in self._pools or name != ENVIRONMENT_COLUMN}

    def _pool_for(self, row: Mapping[str, Any], index: int) -> Pool | None:
        if not self._pools or None in self._pools:
            return self._pools.get(None)
        if not isinstance(name := row.get(ENVIRONMENT_COLUMN), str) or name not in self._pools:
            found = f"names the environment {name!r:.80}" if ENVIRONMENT_COLUMN in row else "names no environment"
            raise ValueError(
                f"Row {index} {found}. Give it an {ENVIRONMENT_COLUMN!r} column with one of {list(self._pools)}, and "
                "leave `remove_unused_columns` off."
            )
        return self._pools[name]

    def _add_pools(self, factories: Any, in_main_thread: bool) -> None:
        if isinstance(factories, Mapping) and not factories:
            raise ValueError("`environment_factory` is an empty dict. Give it a factory for each name, or remove it.")
        named = factories if isinstance(factories, Mapping) else {} if factories is None else {None: factories}
        for name, factory in named.items():
            self._pools[name] = Pool(factory, self.thread if in_main_thread else None)

    def _check_names(self) -> None:
        pools = self._pools.values()
        if self._tools and pools and all(pool.is_plain_text for pool in pools):
            raise ValueError("An environment with Gymnasium's `step` gets whole replies, not calls. Remove `tools`.")
        for own in [[], *(pool.tools.values() for pool in pools)]:
            if twice := [name for name, n in Counter(tool.name for tool in (*self._tools, *own)).items() if n > 1]:
                raise ValueError(f"Two tools are called {twice[0]!r}, so a call could mean either. Rename one.")


async def _take_turns(
    episode: Episode, context: Context, responder: Stepper | Toolbox, lists: dict[int, list[Any]]
) -> None:
    """Run the episode until it ends. Tool results that were lists are added to `lists`, keyed by message index."""
    rules, transcript = episode.rules, episode.transcript
    for rounds in count():
        reply = await episode.reply(context)
        if not reply.completion.finished or not responder.wants(reply.message):
            return None
        if rounds == rules.iterations:
            return episode.end("iterations")
        answer = await responder.answer(reply.message)
        reply.reward, messages = answer.reward, answer.messages
        if rules.result_tokens:
            messages = [episode.chat.shortened(message, rules.result_tokens) for message in messages]
        is_whole = [shown == given for shown, given in zip(messages, answer.messages, strict=True)]
        lists |= {len(transcript.messages) + index: each for index, each in answer.lists.items() if is_whole[index]}

        # After a plain-text environment's last step, there is no point in sampling a reply that it would not receive.
        is_last_step = isinstance(responder, Stepper) and rounds + 1 == rules.iterations
        if answer.done or is_last_step or transcript.has_failed:
            episode.note(reply.after, messages)
            return episode.end("environment" if answer.done else "iterations")
        transcript.results += len(messages)
        if (extended := episode.extend(reply.after, messages)) is None:
            transcript.dropped_results += len(messages)
            return episode.end("result_length")
        transcript.truncated_results += is_whole.count(False)
        context = extended
    return None


def _tools_in(given: Any) -> list[Tool]:
    if isinstance(given, ToolSource):
        return given.tools()
    return [given if isinstance(given, Tool) else Tool.of(given)]
