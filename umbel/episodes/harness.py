"""Episodes that a user's own program plays, through an OpenAI-compatible endpoint."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any

from umbel.episodes.agent import Agent, with_prompt
from umbel.episodes.calls import Caller, within
from umbel.episodes.dialogue import Dialogue
from umbel.episodes.endpoint import Endpoint
from umbel.episodes.episode import Episode
from umbel.report.text import visible
from umbel.rewards.runner import function_name
from umbel.utils.calls import Outcome, in_a_thread, lasting_loop
from umbel.utils.copies import own_copy
from umbel.utils.timing import Timed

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
        self._places: dict[tuple[int | None, bool], AbstractAsyncContextManager[Any]] = {}
        self._warned_of: set[str] = set()
        self.reward_names = [function_name(harness)]

    def checked_row(self, row: Mapping[str, Any], index: int) -> Mapping[str, Any]:
        return with_prompt(row)

    async def prepare(self, episodes: Sequence[Episode], call: Caller) -> None:
        await self._endpoint.start()

    async def play(self, episode: Episode, call: Caller) -> None:
        # Early episodes may hold their places until the next step, so an evaluation could never get one of those.
        limit = episode.rules.harness_concurrency
        async with self._places.setdefault(
            (limit, episode.is_early), asyncio.Semaphore(limit) if limit else nullcontext()
        ):
            dialogue = Dialogue(episode, self._report_ignored)
            async with self._endpoint.serving(dialogue.respond) as url:
                seed = {"seed": episode.group_seed} if self._takes_seed else {}
                work = partial(self._harness, own_copy(dict(episode.request.row)), url, **seed)
                outcome = await _unless_idle(work, dialogue, episode.rules.timeout)
        name, error = self.reward_names[0], outcome.error
        if error is not None and not dialogue.is_out_of_room:
            return episode.crash("The harness", error)
        # Running out of room is the policy's own doing. Left out of the baseline, it would be a way to dodge failure.
        episode.transcript.rewards[name] = outcome.result if error is None else 0.0
        if error is not None:
            self._warn_once("room", f"A harness that ran out of room raised {error!r:.200}. Such episodes earn 0.")
        return episode.end("episode_length") if dialogue.is_out_of_room else None

    def close(self) -> None:
        if self._endpoint.is_running:
            asyncio.run_coroutine_threadsafe(self._endpoint.stop(), lasting_loop("episodes")).result(_SECONDS_TO_STOP)

    def _report_ignored(self, names: set[str]) -> None:
        for name in sorted(names):
            self._warn_once(name, f"The harness's requests set {name!r:.80}, which has no effect. The config decides.")

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            logger.warning("%s", visible(message))


async def _unless_idle(work: Callable[[], Any], dialogue: Dialogue, timeout: float | None) -> Outcome:
    """The time that it waits for the policy does not count."""

    async def run() -> Any:
        outcome = await asyncio.wrap_future(in_a_thread(work))
        if outcome.error is not None:
            raise outcome.error
        return await outcome.result if inspect.isawaitable(outcome.result) else outcome.result

    timed = Timed(run())
    dialogue.keep_time_by(timed.clock)
    outcome = await within(timed, timeout, lambda: dialogue.idle_seconds)
    return outcome or Outcome(error=TimeoutError(f"It made no request for `tool_timeout` = {timeout:g} s."))
