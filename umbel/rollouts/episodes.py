"""Building an agent from a trainer's arguments, and playing each prompt as a multi-turn episode."""

import logging
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import repeat
from typing import Any, get_args

from umbel.config.sampling import SamplingConfig
from umbel.episodes.agent import Agent, empty_prompt
from umbel.episodes.calls import Caller
from umbel.episodes.chat import Chat
from umbel.episodes.driver import Driver
from umbel.episodes.episode import Episode
from umbel.episodes.rules import Rules
from umbel.episodes.tool_agent import ToolAgent
from umbel.learning.models import Models
from umbel.report.text import visible
from umbel.rewards.faults import FailureStreak, caused_by
from umbel.rewards.workers import Workers
from umbel.rollouts.prompts import ConfiguredEncoder
from umbel.rollouts.sampler import Sampler
from umbel.transcript import Ending, Transcript
from umbel.types import Ids, Prompt, Sample
from umbel.utils.calls import is_async
from umbel.utils.metrics import Metrics

logger = logging.getLogger(__name__)

_FAILED_BATCHES_TO_STOP = 3  # A weak policy may fail a whole batch of episodes without any bug.


def build_agent(tools: Any, environment_factory: Any, harness: Any, args: SamplingConfig) -> Agent | None:
    has_tools = bool(tools) or environment_factory is not None
    args.require_agent(has_tools, harness is not None)
    if has_tools and harness is not None:
        raise ValueError("A `harness` runs its own tools. Remove it, or `tools` and `environment_factory`.")
    if (has_tools or harness is not None) and args.max_prompt_length is not None:
        raise ValueError(
            "`max_prompt_length` would truncate the instructions and tools in an agent's prompt. Remove it."
        )
    if harness is not None:
        from umbel.episodes.harness import HarnessAgent  # The import is deferred because it loads a web server.

        return HarnessAgent(harness)
    return ToolAgent(tools or None, environment_factory, args.tools_in_main_thread) if has_tools else None


def rows_for(agent: Agent | None, train_dataset: Any, eval_dataset: Any, args: SamplingConfig) -> Any:
    """Return the training set. A single environment needs no dataset, and then gets an endless stream of empty rows."""
    if train_dataset is not None or agent is None or agent.needs_rows:
        return train_dataset
    if args.max_steps <= 0 and eval_dataset is None:
        raise ValueError("Without a `train_dataset` there are no epochs to count. Set `max_steps`.")
    return _EmptyRows() if args.max_steps > 0 else None


class Episodes:
    """The multi-turn episodes of this rank's requests, with their metrics and failure checks."""

    def __init__(self, agent: Agent, models: Models, args: SamplingConfig, workers: Workers | None = None) -> None:
        self.agent, self._models, self._args, self._workers = agent, models, args, workers
        weakref.finalize(self, agent.close)
        for tool in agent.function_tools:
            if workers and (is_async(tool.function) or not args.tools_in_main_thread):
                workers.add(tool.function, f"The tool {tool.name!r}")
        self._chats: dict[str, Chat] = {}  # The key is the chat template, which a script may change.
        self._callers: dict[Rules, Caller] = {}
        self._crashes, self._errors = FailureStreak(1), FailureStreak(_FAILED_BATCHES_TO_STOP)
        # This holds the latest exception for each kind of ending.
        self._causes: dict[Ending, BaseException | None] = {}
        self._has_logged_an_error = False
        self._chat()  # This raises if the chat template is unsuitable.

    @property
    def stop_ids(self) -> Ids:
        return self._chat().format.stop_ids

    def start(
        self, requests: list[Prompt], sampler: Sampler, driver: Driver, is_prefetch: bool
    ) -> list[Future[Sample]]:
        """Give each request its environment, and then start all the episodes on the driver's stream."""
        chat, rules, resets = self._chat(), _rules(sampler), Driver(self.agent.thread)
        chat.forget()
        episodes = [Episode(request, chat, rules, is_prefetch) for request in requests]
        try:
            resets.wait([resets.start(self.agent.prepare(episodes, self._caller(rules)))] if episodes else [], "resets")
        finally:
            resets.stop()

        async def play(episode: Episode) -> Sample:
            episode.draw = driver.sample
            await self.agent.play(episode, self._caller(episode.rules))
            self._causes[episode.transcript.ending] = episode.cause
            return episode.sample()

        return [driver.start(play(episode)) for episode in episodes]

    def deliver(self, samples: list[Sample], metrics: Metrics, is_evaluating: bool = False) -> None:
        """Log and check episodes that are about to go to the hooks, and mark them as delivered."""
        self.mark_delivered(samples)
        _log(metrics, samples, self.agent.has_tools)
        self._watch_crashes(samples)
        self._watch_errors(samples, is_evaluating)

    def mark_delivered(self, samples: list[Sample]) -> None:
        """Schedule these episodes' environments for release after the next reward computation."""
        self.agent.delivered += _transcripts(samples)

    def _caller(self, rules: Rules) -> Caller:
        """Return the caller of tools. Overlapping rollouts share it, because they share its concurrency limit."""
        rules = replace(rules, episode_tokens=None, turn_tokens=None)  # An evaluation may have other token limits.
        if rules not in self._callers:
            thread = self.agent.thread if self._args.tools_in_main_thread else None
            self._callers[rules] = Caller(rules, thread, self.agent.gate, self._workers)
        return self._callers[rules]

    def _chat(self) -> Chat:
        models = self._models
        templates = [getattr(each, "chat_template", None) for each in (models.tokenizer, models.processor)]
        if not any(templates):
            raise ValueError("Episodes need a chat, but this tokenizer has no chat template. Set its `chat_template`.")
        if (key := repr((templates, self._args.chat_template_kwargs))) not in self._chats:
            chat = Chat(ConfiguredEncoder(models, self._args, samples=False))
            if self.agent.has_tools:
                chat.require_tools()
            self._chats[key] = chat
        return self._chats[key]

    def _watch_crashes(self, samples: list[Sample]) -> None:
        """Warn about crashed episodes. Raise if all the recent ones crashed, since the run would learn nothing."""
        crashed = [sample for sample in samples if sample.has_crashed]
        if self._crashes.must_stop(len(crashed), len(samples)):
            raise self._failure(f"All of the last {self._crashes.samples} episodes crashed.", crashed[0])
        if crashed:
            what = f"{len(crashed)} of {len(samples)} episodes crashed, and are left out."
            logger.warning("%s", visible(f"{what} {_error_of(crashed[0]):.400}"))

    def _watch_errors(self, samples: list[Sample], is_evaluating: bool) -> None:
        """Raise if all the recent episodes ended in an error.

        A bug in a harness or an environment looks like an error of the policy, except that it affects every episode.
        """
        played = [sample for sample in samples if not sample.has_crashed]
        failed = [sample for sample in played if sample.transcript and sample.transcript.ending == "policy_error"]
        if not is_evaluating and self._errors.must_stop(len(failed), len(played)):
            what = (
                f"All of the last {self._errors.samples} episodes ended in an error, so the run cannot learn. If the "
                "error is a bug, fix it. If the policy causes it, catch it and return a reward."
            )
            raise self._failure(what, failed[0])
        if failed and not self._has_logged_an_error:
            self._has_logged_an_error = True
            what = (
                "An episode ended in an error after the policy had replied, so it is penalized. "
                "`episodes/policy_error_ratio` counts this and later ones. If the policy is not at fault, raise "
                "`umbel.EnvironmentCrashError` instead."
            )
            logger.warning("%s", visible(f"{what} {_error_of(failed[0]):.400}"))

    def _failure(self, what: str, sample: Sample) -> RuntimeError:
        cause = self._causes.get(_transcripts([sample])[0].ending)
        return caused_by(cause, RuntimeError(visible(f"{what} {_error_of(sample)}")))


def _error_of(sample: Sample) -> str:
    return f"In row {sample.prompt.index}: {_transcripts([sample])[0].error}"


def _rules(sampler: Sampler) -> Rules:
    args = sampler.options
    return Rules(
        context=sampler.context,
        episode_tokens=args.completion_budget,
        turn_tokens=args.turn_budget,
        result_tokens=args.max_tool_result_length,
        iterations=args.max_tool_calling_iterations,
        history=args.episode_history,
        timeout=args.tool_timeout,
        concurrency=args.tool_concurrency,
        harness_concurrency=args.harness_concurrency,
        image_pixels=args.max_image_pixels,
    )


def _transcripts(samples: list[Sample]) -> list[Transcript]:
    return [sample.transcript for sample in samples if sample.transcript]


def _log(metrics: Metrics, samples: list[Sample], has_tools: bool) -> None:
    transcripts, count = _transcripts(samples), len(samples)
    calls, failures = sum(each.calls for each in transcripts), sum(each.failures for each in transcripts)
    if has_tools:
        metrics.ratio("tools/call_frequency", calls, count)
        # The epsilon makes the ratio 0 if there were no calls.
        metrics.ratio("tools/failure_frequency", failures, calls + 1e-9)
    metrics.ratio("episodes/mean_turns", sum(len(each.turns) for each in transcripts), count)
    metrics.ratio("episodes/forked_ratio", sum(bool(sample.forks) for sample in samples), count)
    results = sum(each.results for each in transcripts)
    metrics.ratio("tools/dropped_ratio", sum(each.dropped_results for each in transcripts), results)
    metrics.ratio("tools/truncated_ratio", sum(each.truncated_results for each in transcripts), results)
    errors = sum(sample.has_failed and not sample.has_crashed for sample in samples)
    metrics.ratio("episodes/policy_error_ratio", errors, count)
    for ending in get_args(Ending):
        metrics.ratio(f"episodes/ended/{ending}", sum(each.ending == ending for each in transcripts), count)


class _EmptyRows:
    def __iter__(self) -> Iterator[dict[str, Any]]:
        return repeat({"prompt": empty_prompt()})
