"""Episodes in place of single completions: from a trainer's arguments to an agent, and from prompts to samples."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, get_args

from umbel.episodes.agent import Agent
from umbel.episodes.calls import Caller
from umbel.episodes.chat import Chat
from umbel.episodes.driver import Driver
from umbel.episodes.episode import Episode
from umbel.episodes.rules import Rules
from umbel.episodes.tool_agent import ToolAgent
from umbel.report.text import visible
from umbel.trainers.base.models import Models
from umbel.trainers.rollout.prompts import ConfiguredEncoder
from umbel.trainers.rollout.sampler import Sampler
from umbel.trainers.rollout.sampling_config import SamplingConfig
from umbel.transcript import Ending
from umbel.types import Prompt, Sample
from umbel.utils.metrics import Metrics

logger = logging.getLogger(__name__)

_CRASHES_TO_STOP = 64


def build_agent(tools: Any, environment_factory: Any, harness: Any, args: SamplingConfig) -> Agent | None:
    has_tools = bool(tools) or environment_factory is not None
    args.require_agent(has_tools, harness is not None)
    if has_tools and harness is not None:
        raise ValueError("A `harness` runs its own tools. Remove it, or `tools` and `environment_factory`.")
    if (has_tools or harness is not None) and args.max_prompt_length is not None:
        raise ValueError("`max_prompt_length` would cut an agent's instructions and tools off its prompt. Remove it.")
    if harness is not None:
        from umbel.episodes.harness import HarnessAgent  # which imports a web server

        return HarnessAgent(harness)
    return ToolAgent(tools or None, environment_factory, args.tools_in_main_thread) if has_tools else None


def rows_for(agent: Agent | None, train_dataset: Any, eval_dataset: Any, args: SamplingConfig) -> Any:
    """The training set. One environment can do without, and then gets empty rows."""
    if train_dataset is not None or agent is None or agent.needs_rows:
        return train_dataset
    if args.max_steps <= 0 and eval_dataset is None:
        raise ValueError("Without a `train_dataset` there are no epochs to count. Set `max_steps`.")
    return _EmptyRows() if args.max_steps > 0 else None


class Episodes:
    """Plays this rank's prompts, each as an episode."""

    def __init__(self, agent: Agent, models: Models, args: SamplingConfig) -> None:
        self.agent, self._models, self._args = agent, models, args
        weakref.finalize(self, agent.close)
        self._chats: dict[str, Chat] = {}  # for each template, which a script may change
        self._crashes_in_a_row, self._has_worked = 0, False
        self._chat()  # which raises if the template will not do

    def __call__(self, prompts: Sequence[Prompt], sampler: Sampler, metrics: Metrics) -> list[Sample]:
        if not prompts:
            return []
        agent, chat, rules = self.agent, self._chat(), self._rules(sampler.context)
        driver, call = Driver(agent.thread), Caller(rules, agent.thread if self._args.tools_in_main_thread else None)
        episodes = [Episode(sampler.seeded(prompt), chat, rules, driver.sample) for prompt in prompts]
        try:
            driver.run([agent.prepare(episodes, call)])
            with sampler.stream(*prompts, stop_ids=chat.format.stop_ids) as stream:
                driver.run([agent.play(episode, call) for episode in episodes], stream)
        finally:
            chat.forget()
        samples = [episode.sample() for episode in episodes]
        _log(metrics, episodes, samples, agent.has_tools)
        self._watch_crashes(episodes)
        return samples

    def _chat(self) -> Chat:
        models = self._models
        templates = [getattr(each, "chat_template", None) for each in (models.tokenizer, models.processor)]
        if not any(templates):
            raise ValueError("Episodes are chats, and this tokenizer has no chat template. Set its `chat_template`.")
        if (key := repr((templates, self._args.chat_template_kwargs))) not in self._chats:
            chat = Chat(ConfiguredEncoder(models, self._args, samples=False))
            if self.agent.has_tools:
                chat.require_tools()
            self._chats[key] = chat
        return self._chats[key]

    def _rules(self, context: int | None) -> Rules:
        args = self._args
        return Rules(
            context=context,
            episode_tokens=args.max_completion_length,
            turn_tokens=args.max_turn_length,
            result_tokens=args.max_tool_result_length,
            iterations=args.max_tool_calling_iterations,
            history=args.episode_history,
            timeout=args.tool_timeout,
            concurrency=args.tool_concurrency,
            harness_concurrency=args.harness_concurrency,
            image_pixels=args.max_image_pixels,
        )

    def _watch_crashes(self, episodes: list[Episode]) -> None:
        """A few are to be expected. If nothing else happens, the run would go on and learn nothing."""
        crashed = [episode for episode in episodes if episode.transcript.ending == "crashed"]
        self._has_worked |= len(crashed) < len(episodes)
        self._crashes_in_a_row = self._crashes_in_a_row + len(crashed) if len(crashed) == len(episodes) else 0
        if not crashed:
            return
        first = f"In row {crashed[0].request.index}: {crashed[0].transcript.error}"
        if not self._has_worked or self._crashes_in_a_row >= _CRASHES_TO_STOP:
            count, self._crashes_in_a_row = self._crashes_in_a_row, 0
            raise RuntimeError(visible(f"All of the last {count} episodes crashed. {first}")) from crashed[0].cause
        what = f"{len(crashed)} of {len(episodes)} episodes crashed, and are left out."
        logger.warning("%s", visible(f"{what} {first:.300}"))


def _log(metrics: Metrics, episodes: list[Episode], samples: list[Sample], has_tools: bool) -> None:
    transcripts, count = [episode.transcript for episode in episodes], len(episodes)
    calls, failures = sum(each.calls for each in transcripts), sum(each.failures for each in transcripts)
    if has_tools:
        metrics.ratio("tools/call_frequency", calls, count)
        metrics.ratio("tools/failure_frequency", failures, calls + 1e-9)  # which is then 0 without any call
    metrics.ratio("episodes/mean_turns", sum(len(each.turns) for each in transcripts), count)
    metrics.ratio("episodes/forked_ratio", sum(bool(sample.forks) for sample in samples), count)
    for ending in get_args(Ending):
        metrics.ratio(f"episodes/ended/{ending}", sum(each.ending == ending for each in transcripts), count)


class _EmptyRows:
    def __iter__(self) -> Iterator[dict[str, Any]]:
        return repeat({})
