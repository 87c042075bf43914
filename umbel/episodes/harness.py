"""Episodes that a user's own program plays, through an OpenAI-compatible endpoint."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any

from umbel.episodes.agent import Agent, with_prompt
from umbel.episodes.calls import Caller, replace_blocked_loop
from umbel.episodes.dialogue import Dialogue
from umbel.episodes.endpoint import Endpoint
from umbel.episodes.episode import Episode
from umbel.report.text import visible
from umbel.rewards.runner import function_name
from umbel.utils.calls import Outcome, in_a_thread, lasting_loop, on_users_loop
from umbel.utils.copies import own_copy

logger = logging.getLogger(__name__)

_SECONDS_TO_STOP = 10.0


class HarnessAgent(Agent):
    """`harness(row, base_url)` returns the reward. If it has a parameter `seed`, it also gets its group's."""

    def __init__(self, harness: Callable[..., Any]) -> None:
        super().__init__()
        try:
            signature = inspect.signature(harness)
            self._takes_seed = "seed" in signature.parameters
            signature.bind({}, "", **({"seed": 0} if self._takes_seed else {}))
        except TypeError as error:
            raise TypeError(f"`harness` must be a function of a row and a base URL: {error}.") from error
        self._harness, self._endpoint = harness, Endpoint()
        self._places: AbstractAsyncContextManager[Any] = nullcontext()
        self._ignored: set[str] = set()
        self.reward_names = [function_name(harness)]

    def checked_row(self, row: Mapping[str, Any], index: int) -> Mapping[str, Any]:
        return with_prompt(row)

    async def prepare(self, episodes: Sequence[Episode], call: Caller) -> None:
        self._places = asyncio.Semaphore(episodes[0].rules.harness_concurrency or len(episodes))
        await self._endpoint.start()

    async def play(self, episode: Episode, call: Caller) -> None:
        async with self._places:
            dialogue = Dialogue(episode, self._report_ignored)
            async with self._endpoint.serving(dialogue.respond) as url:
                seed = {"seed": episode.group_seed} if self._takes_seed else {}
                work = partial(self._harness, own_copy(dict(episode.request.row)), url, **seed)
                outcome = await _unless_idle(work, dialogue, episode.rules.timeout)
        if outcome.error is None:
            episode.transcript.rewards[self.reward_names[0]] = outcome.result
        if dialogue.is_out_of_room:  # the policy's own doing, even if the harness then raised
            episode.end("episode_length")
        elif outcome.error is not None:
            episode.crash("The harness", outcome.error)

    def close(self) -> None:
        if self._endpoint.is_running:
            asyncio.run_coroutine_threadsafe(self._endpoint.stop(), lasting_loop("episodes")).result(_SECONDS_TO_STOP)

    def _report_ignored(self, names: set[str]) -> None:
        if new := sorted(names - self._ignored):
            self._ignored |= names
            what = f"The harness's requests set {new!s:.200}, which has no effect. The trainer's config decides."
            logger.warning("%s", visible(what))


async def _unless_idle(work: Callable[[], Any], dialogue: Dialogue, timeout: float | None) -> Outcome:
    """The time that it waits for the policy does not count."""

    async def run() -> Outcome:
        outcome = await asyncio.wrap_future(in_a_thread(work))
        is_async = inspect.isawaitable(outcome.result)
        return await asyncio.wrap_future(on_users_loop(outcome.result)) if is_async else outcome

    task = asyncio.create_task(run())
    try:
        while not task.done() and (timeout is None or dialogue.idle_seconds < timeout):
            await asyncio.wait([task], timeout=timeout and timeout - dialogue.idle_seconds)
        if task.done():
            return task.result()
    finally:
        task.cancel()
    await replace_blocked_loop()
    return Outcome(error=TimeoutError(f"It made no request for `tool_timeout` = {timeout:g} s."))
