"""Language models as reward functions: a rubric for each completion, and a ranking of each group."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeAlias, TypeVar

from umbel.rewards.faults import PartialFailure, VerdictError
from umbel.rewards.judge_client import JudgeServer, JudgeSession, JudgeUnavailableError
from umbel.rewards.judge_text import Question, as_messages, quoted
from umbel.rewards.text import Reply

T = TypeVar("T")
Result: TypeAlias = float | Exception | None
Criteria: TypeAlias = str | Mapping[str, float] | Sequence[str | Mapping[str, Any]]

_COUNTS = "requests", "outages", "rejections", "malformed_verdicts", "cache_hits", "prompt_tokens", "completion_tokens"
_HARMLESS = "Hello."


@dataclass(eq=False, kw_only=True)
class Judge(JudgeServer):
    """The base class of judges. When a verdict is missing, a judge decides whether the completion caused that."""

    name: str = "judge"
    in_main_process = True  # All calls share the cache and the concurrency limit.

    def __post_init__(self, api_key: str | None) -> None:
        super().__post_init__(api_key)
        self.__name__ = self.name

    async def __call__(self, *args: Any, **keywords: Any) -> list[float | None]:
        raise NotImplementedError

    def check(self) -> None:
        """Ask for one small verdict, and raise a `ValueError` if none comes. Trainers call this when they are built."""

        async def try_out() -> None:
            async with self._connect(awaits_server=False) as session:
                await session.ask(self._example())

        try:
            _start(try_out()).result()
        except (JudgeUnavailableError, VerdictError) as error:
            raise ValueError(f"The judge {self.name!r} with the model {self.model!r} does not work. {error}") from None

    def _example(self) -> Question:
        raise NotImplementedError

    async def _rewards(
        self, work: Callable[[JudgeSession], Awaitable[list[Result]]], log_metric: Callable[..., Any] | None
    ) -> list[float | None]:
        async def connected() -> tuple[list[Result], Mapping[str, int]]:
            async with self._connect() as session:
                return await work(session), session.usage

        results, usage = await asyncio.wrap_future(_start(connected()))
        if log_metric and (count := len(results)):
            for name in _COUNTS:  # One value for each completion makes the mean independent of how calls are split.
                log_metric(f"judges/{self.name}/{name}", [usage[name] / count] * count)
        if len(rewards := [each for each in results if not isinstance(each, Exception)]) < len(results):
            raise PartialFailure(results)
        return rewards


@dataclass(eq=False, kw_only=True)
class RubricJudge(Judge):
    """A reward function that asks a language model which criteria each completion meets.

    The reward is the total weight of the criteria that are met, divided by the total of the positive weights. If all
    weights are negative, it is divided by the total of their magnitudes.

    Args:
        base_url: The address of an OpenAI-compatible server, such as "http://127.0.0.1:8000/v1".
        model: The name of the judge's model on that server.
        criteria: The criteria for every row, as a dict from each text to its weight, or as a list. An item of a list is
            a text, whose weight is 1, or a dict with the keys "criterion" and "weight".
        criteria_column: The column with each row's own criteria, in the same forms or as their JSON. They are added to
            `criteria`. The reward is None for a row without any.
        name: The name of the reward in the metrics.
        api_key_env: The name of the environment variable that holds the API key. By default, no key is sent.
        api_key: The API key itself. It is left out of pickles.
        request_options: Further fields of each request, such as `temperature` or `max_tokens`.
        timeout: The time limit for one request, in seconds.
        retries: The number of retries after a rate limit, a timeout, a server error or a failed connection. A malformed
            verdict is retried at most twice.
        retry_delay: The seconds before the first retry. The delay doubles each time, and `Retry-After` can raise it.
        max_retry_delay: The longest delay before a retry, in seconds.
        concurrency: The maximum number of open requests, per rank.
        cache_size: The number of recent verdicts to keep in memory.
    """

    criteria: Criteria | None = None
    criteria_column: str | None = None
    name: str = "rubric_judge"

    def __post_init__(self, api_key: str | None) -> None:
        super().__post_init__(api_key)
        if not _weighted(self.criteria) and not self.criteria_column:
            raise ValueError("A `RubricJudge` needs `criteria`, or a `criteria_column` to read them from.")

    async def __call__(
        self,
        prompts: Sequence[Reply],
        completions: Sequence[Reply],
        log_metric: Callable[..., Any] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        """Return the reward of each completion, or raise if any verdict is missing."""
        if self.criteria_column and self.criteria_column not in columns:
            raise ValueError(f"The rows have no column {self.criteria_column!r}. Add it, or change `criteria_column`.")
        cells = columns[self.criteria_column] if self.criteria_column else [None] * len(completions)
        rows = list(zip(prompts, completions, cells, strict=True))
        return await self._rewards(
            lambda session: asyncio.gather(*(self._score(session, *r) for r in rows)), log_metric
        )

    async def _score(self, session: JudgeSession, prompt: Reply, completion: Reply, cell: Any) -> Result:
        try:
            criteria = _weighted(self.criteria) + _weighted(cell)
        except ValueError as error:
            return JudgeUnavailableError(f"The column {self.criteria_column!r} is not a rubric. {error}")
        if not criteria:
            return None
        texts, weights = zip(*criteria, strict=True)
        met = await _ask_alone(session, lambda reply: _rubric_question(texts, prompt, reply), completion)
        if isinstance(met, Exception):
            return met
        total = sum(max(weight, 0) for weight in weights) or -sum(weights)
        return sum(weight for weight, is_met in zip(weights, met, strict=True) if is_met) / total

    def _example(self) -> Question:
        return _rubric_question(["The response is a greeting."], _HARMLESS, _HARMLESS)


@dataclass(eq=False, kw_only=True)
class GroupJudge(Judge):
    """A reward function that shows a language model a whole group, and asks it to rank the completions by scores.

    The rewards lie between 0 and 1, and can be compared only within a group. The other arguments are as for
    `RubricJudge`.

    Args:
        instructions: What makes one completion better than another.
    """

    instructions: str = "Prefer the response that does what the conversation asks for, correctly and completely."
    name: str = "group_judge"

    async def __call__(
        self,
        prompts: Sequence[Reply],
        completions: Sequence[Reply],
        group_seeds: Sequence[int] | None = None,
        log_metric: Callable[..., Any] | None = None,
    ) -> list[float | None]:
        """Return the reward of each completion, or raise if any verdict is missing.

        Completions with equal `group_seeds` form a group, which that seed shuffles. By default, all form one group.
        """
        pairs, groups = list(zip(prompts, completions, strict=True)), dict[int, list[int]]()
        for index, seed in zip(range(len(pairs)), group_seeds or [0] * len(pairs), strict=True):
            groups.setdefault(seed, []).append(index)
        for seed, members in groups.items():
            random.Random(seed).shuffle(members)

        async def rank_all(session: JudgeSession) -> list[Result]:
            ranked = await asyncio.gather(*(self._rank(session, {n: pairs[n] for n in g}) for g in groups.values()))
            results = {index: result for group in ranked for index, result in group.items()}
            return [results[index] for index in range(len(pairs))]

        return await self._rewards(rank_all, log_metric)

    async def _rank(self, session: JudgeSession, group: dict[int, tuple[Reply, Reply]]) -> dict[int, Result]:
        """Score a group. If some completions make the judge fail, find them, and score the others without them."""

        async def together(members: Sequence[int]) -> dict[int, Result]:
            scores = await session.ask(self._question([group[each] for each in members])) if members else []
            return {each: score / 100 for each, score in zip(members, scores, strict=True)}

        def alone(prompt: Reply, completion: Reply) -> Awaitable[Any]:
            return _ask_alone(session, lambda reply: self._question([(prompt, reply)]), completion)

        failed: dict[int, Result] = {}
        try:
            with suppress(VerdictError):
                return await together(list(group))
            tried = zip(group, await asyncio.gather(*(alone(*pair) for pair in group.values())), strict=True)
            failed = {each: result for each, result in tried if isinstance(result, Exception)}
            return await together([each for each in group if each not in failed]) | failed
        except VerdictError as error:
            outage = JudgeUnavailableError(f"The judge fails on a group, but not on its single completions. {error}")
        except JudgeUnavailableError as error:
            outage = error
        return dict.fromkeys(group, outage) | failed

    def _question(self, pairs: Sequence[tuple[Reply, Reply]]) -> Question:
        chats = [as_messages(prompt, "user") + as_messages(completion, "assistant") for prompt, completion in pairs]
        if len(chats) == 1:
            common = len(as_messages(pairs[0][0], "user"))
        else:
            turns = zip(*(chat[:-1] for chat in chats), strict=False)
            common = len(list(takewhile(lambda turn: turn.count(turn[0]) == len(turn), turns)))
        task = (
            'You compare an assistant\'s "responses", each of which continues the same "conversation". Give each a '
            "score from 0 to 100, so that a better response has a higher score. Equally good responses get equal "
            f"scores, and their order means nothing.\n\n{self.instructions}"
        )
        data = {"conversation": chats[0][:common], "responses": _numbered([chat[common:] for chat in chats])}
        return Question(task, quoted(data), len(chats), "a score from 0 to 100", _is_score)

    def _example(self) -> Question:
        return self._question([(_HARMLESS, _HARMLESS), (_HARMLESS, "No.")])


def _start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine on the judges' own event loop, where no user code can block it into a timeout."""
    from umbel.utils.calls import lasting_loop  # The import is deferred because it loads torch.

    return asyncio.run_coroutine_threadsafe(work, lasting_loop("judges"))


async def _ask_alone(
    session: JudgeSession, question_for: Callable[[Reply], Question], completion: Reply
) -> list[Any] | Exception:
    """Return the verdict on one completion, or the error.

    The completion is blamed only if the judge then gives a verdict on a harmless one in its place.
    """
    try:
        try:
            return await session.ask(question_for(completion))
        except VerdictError as error:
            blame = error
        await session.ask(question_for(_HARMLESS), is_fresh=True)
    except VerdictError as error:
        return JudgeUnavailableError(f"The judge fails on this prompt whatever the completion is. {error}")
    except JudgeUnavailableError as error:
        return error
    return blame


def _rubric_question(criteria: Sequence[str], prompt: Reply, completion: Reply) -> Question:
    task = (
        'You check an assistant\'s "response" to a "conversation" against numbered criteria. Decide for each criterion '
        "whether it is true of the response, no matter whether it describes something good or something bad. The "
        f"criteria are:\n{quoted(_numbered(criteria))}"
    )
    data = {"conversation": as_messages(prompt, "user"), "response": as_messages(completion, "assistant")}
    return Question(task, quoted(data), len(criteria), "true or false", lambda value: isinstance(value, bool))


def _numbered(items: Sequence[Any]) -> dict[str, Any]:
    return {str(number): each for number, each in enumerate(items, 1)}


def _is_score(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 100


def _weighted(criteria: Any) -> list[tuple[str, float]]:
    """Return each criterion's text and weight."""
    from umbel.data.cells import is_missing, structured  # The import is deferred because it loads NumPy.

    criteria = None if is_missing(criteria) else structured(criteria)
    if isinstance(criteria, str) and (criteria := criteria.strip()).startswith(("[", "{")):
        raise ValueError(f"The criteria {criteria!r:.80} start with a bracket, but are not valid JSON. Correct them.")
    if isinstance(criteria, Mapping):  # A dataset gives each row the keys of all rows, with None for the missing ones.
        pairs = [(text, weight) for text, weight in criteria.items() if weight is not None]
    else:
        items = criteria if isinstance(criteria, list | tuple) else [criteria] if criteria else []
        pairs = [(e.get("criterion"), e.get("weight")) if isinstance(e, Mapping) else (e, 1) for e in items]
    for text, weight in pairs:
        is_weight = type(weight) in (int, float) and 0 < abs(weight) < math.inf
        if not (isinstance(text, str) and text.strip() and is_weight):
            raise ValueError(
                f"The criterion {text!r:.80} has the weight {weight!r:.20}. Each one needs a text and a finite weight "
                'other than 0, as in {"It is polite.": 2} or [{"criterion": "It is polite.", "weight": 2}].'
            )
    return pairs
