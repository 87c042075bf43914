"""Episodes that a harness plays: a user's own agent program, which calls the policy through an endpoint."""

import asyncio
import inspect
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from umbel.episodes.agent import Agent, with_prompt
from umbel.episodes.calls import Caller, within
from umbel.episodes.dialogue import Dialogue
from umbel.episodes.endpoint import Endpoint
from umbel.episodes.episode import Episode
from umbel.report.text import visible
from umbel.rewards.faults import is_timeout
from umbel.rewards.runner import function_name
from umbel.utils.calls import Outcome, in_a_thread, lasting_loop
from umbel.utils.copies import own_copy
from umbel.utils.timing import Timed

logger = logging.getLogger(__name__)

_SECONDS_TO_STOP = 10.0
_WANTED_FILES = 65536
_RESERVED_FILES = 256  # for the trainer itself
_FILES_PER_EPISODE = 8  # both ends of a connection, plus the pipes and event loop of a typical harness


class HarnessAgent(Agent):
    """An agent that calls `harness(row, base_url)`, which plays the episode and returns its reward.

    If the harness has a parameter named `seed`, it also receives the seed of the episode's group.
    """

    has_deadlines = may_need_grammars = True

    def __init__(self, harness: Callable[..., Any]) -> None:
        super().__init__()
        try:
            signature = inspect.signature(harness)
            self._takes_seed = "seed" in signature.parameters
            signature.bind({}, "", **({"seed": 0} if self._takes_seed else {}))
        except TypeError as error:
            raise TypeError(f"`harness` must be a function of a row and a base URL: {error}.") from error
        self._harness, self._endpoint = harness, Endpoint()
        self._semaphores: dict[tuple[int | None, bool], asyncio.Semaphore] = {}
        self._warned_of: set[str] = set()
        self.reward_names = [function_name(harness)]

    def checked_row(self, row: Mapping[str, Any], index: int) -> Mapping[str, Any]:
        return with_prompt(row)

    async def prepare(self, episodes: Sequence[Episode], call: Caller) -> None:
        await self._endpoint.start()

    async def play(self, episode: Episode, call: Caller) -> None:
        # Prefetched episodes have a separate limit. They may run until the next step, which would starve an evaluation.
        if (key := (episode.rules.harness_concurrency, episode.is_prefetched)) not in self._semaphores:
            files = _raise_file_limit()
            # A client that a harness never closes would hold both ends of its connection until it is garbage-collected.
            self._endpoint.keeps_connections = files >= _WANTED_FILES
            default_limit = max(files - _RESERVED_FILES, files // 4, _FILES_PER_EPISODE) // _FILES_PER_EPISODE
            self._semaphores[key] = asyncio.Semaphore(episode.rules.harness_concurrency or default_limit)
        async with self._semaphores[key]:
            dialogue = Dialogue(episode, self._report_ignored)
            async with self._endpoint.serving(dialogue.respond) as url:
                seed = {"seed": episode.group_seed} if self._takes_seed else {}
                work = partial(self._harness, own_copy(dict(episode.request.row)), url, **seed)
                outcome = await _run_with_idle_timeout(work, dialogue, episode.rules.timeout)
        if dialogue.is_out_of_room:
            episode.end("episode_length")
        if outcome.error is None:
            episode.transcript.rewards[self.reward_names[0]] = outcome.result
        elif dialogue.was_refused or (dialogue.has_unanswered and is_timeout(outcome.error)):
            episode.crash("The harness", outcome.error)  # the endpoint caused the error
        else:
            episode.fail("The harness", outcome.error)

    def close(self) -> None:
        if self._endpoint.is_running:
            asyncio.run_coroutine_threadsafe(self._endpoint.stop(), lasting_loop("episodes")).result(_SECONDS_TO_STOP)

    def _report_ignored(self, names: set[str]) -> None:
        for name in sorted(names - self._warned_of):
            self._warned_of.add(name)
            message = f"The harness's requests set {name!r:.80}, which has no effect in training."
            logger.warning("%s", visible(message))


async def _run_with_idle_timeout(work: Callable[[], Any], dialogue: Dialogue, timeout: float | None) -> Outcome:
    """Run the harness, and fail it if it makes no request for `timeout` seconds. Waiting for a reply does not count."""

    async def run() -> Any:
        outcome = await asyncio.wrap_future(in_a_thread(work))
        if outcome.error is not None:
            raise outcome.error
        return await outcome.result if inspect.isawaitable(outcome.result) else outcome.result

    timed = Timed(run())
    dialogue.set_clock(timed.clock)
    return await within(
        timed, timeout, lambda: dialogue.idle_seconds, lambda: f"It made no request for `tool_timeout` = {timeout:g} s."
    )


def _raise_file_limit() -> int:
    """Raise the soft limit on open files as far as is allowed, and return it."""
    limit = _WANTED_FILES
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < limit:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit if hard < 0 else min(limit, hard), hard))
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit
