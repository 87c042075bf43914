"""The tasks of reasoning-gym, as generated rows and a reward function."""

import dataclasses
import functools
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from umbel.config.options import hint, require_choice
from umbel.environments.safe_answers import is_safe_for
from umbel.rewards.text import Reply, text_of
from umbel.utils.seeds import derive_seed, seeded

logger = logging.getLogger(__name__)

_INSTRUCTION = "Put your final answer between <answer> and </answer>."
_HELD_OUT_SHARE = 5  # One question in this many belongs to the test split.
_PATIENCE = 1000  # A task counts as exhausted after this many problems in a row that add no question.
_CHUNK = 500
# The scorers of these tasks give full marks to wrong answers. The first one accepts any text.
_COMPARED_EXACTLY = ("game_of_life_halting", "letter_jumble", "spell_backward")
# These tasks draw from sets of strings, whose order differs between processes.
_HASH_DEPENDENT = ("isomorphic_strings", "polynomial_multiplication", "ransom_note")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")


class ReasoningGym:
    """A task of reasoning-gym. Pass `rows()` to a trainer as its dataset, and `reward` as a reward function.

    A hash of each question decides whether it belongs to the training split or the test split. The two therefore share
    no question, whatever their sizes, seeds and options are.

    Args:
        task: The task's name, such as "chain_sum".
        size: The number of different problems in the training split.
        test_size: The number of different problems in the test split.
        seed: The seed of the problems.
        instruction: The text that follows each question. By default, it asks for the answer in `<answer>` tags.
        options: The fields of the task's config, such as `max_terms=3`.
    """

    def __init__(
        self,
        task: str,
        size: int = 2000,
        test_size: int = 200,
        seed: int = 0,
        instruction: str = _INSTRUCTION,
        **options: Any,
    ) -> None:
        for name, value, least in (("size", size, 1), ("test_size", test_size, 1), ("seed", seed, 0)):
            if type(value) is not int or value < least:
                raise ValueError(f"`{name}` is {value!r:.80}, but must be a whole number of at least {least}.")
        if not isinstance(instruction, str):
            raise TypeError(f"`instruction` is {instruction!r:.80}. Give a string, which may be empty.")
        _check_names(task, options)
        if task in _HASH_DEPENDENT and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
            raise ValueError(
                f"The task {task!r} would give each rank and each resumed run different problems. Start the program "
                "with the environment variable PYTHONHASHSEED=0."
            )
        self.task, self.options, self.seed, self.instruction = task, options, seed, instruction
        self._sizes = {"train": size, "test": test_size}
        try:
            with seeded(seed):
                next(self._entries())
        except Exception as error:  # The configs use `assert`, and leave some fields unchecked.
            raise ValueError(f"The task {task!r} does not accept the options {options}: {error!r:.300}") from error

    def rows(self, split: str = "train") -> list[dict[str, Any]]:
        """Generate the split "train" or "test". Each row has a `prompt`, and the `problem` that `reward` reads."""
        require_choice("split", split, tuple(self._sizes))
        found: dict[str, dict[str, Any]] = {}
        size, misses, entries = self._sizes[split], 0, self._entries()
        with seeded(self.seed):  # A few tasks draw from the global generators.
            while len(found) < size and misses < _PATIENCE:
                question = (entry := next(entries))["question"]
                if question in found or _split_of(question) != split:
                    misses += 1
                else:
                    found[question], misses = entry, 0
        remedy = "Choose options that allow more."
        if not found:
            raise ValueError(f"The task {self.task!r} has too few different questions for a {split} split. {remedy}")
        if len(found) < size:
            what = f"The task {self.task!r} gave only {len(found):,} different {split} questions instead of {size:,}."
            logger.warning("%s %s", what, remedy)
        return [self._row(entry) for entry in found.values()]

    @property
    def reward(self) -> Callable[..., list[float | None]]:
        """The reward function, which gives 1 for a correct answer and 0 otherwise. It works for every task."""
        return reasoning_gym_reward

    def _entries(self) -> Iterator[dict[str, Any]]:
        # Item i is seeded with seed + i, so neighboring seeds would give nearly the same problems.
        for seed in count(derive_seed(self.seed, "reasoning-gym") % 2**31, _CHUNK):
            yield from _library().create_dataset(self.task, size=_CHUNK, seed=seed, **self.options)

    def _row(self, entry: dict[str, Any]) -> dict[str, Any]:
        text = f"{entry['question'].rstrip()}\n\n{self.instruction}".rstrip()
        problem = {"task": self.task, "options": self.options, "entry": entry}
        return {"prompt": [{"role": "user", "content": text}], "problem": problem}


def reasoning_gym_reward(completions: Sequence[Reply], problem: Sequence[Any] = (), **_: Any) -> list[float | None]:
    """Give 1 if the task's scorer gives the extracted answer full marks, and 0 otherwise. Other rows get None."""
    return [
        float(_is_correct(text_of(completion), each)) if isinstance(each, Mapping) and "entry" in each else None
        for completion, each in zip(completions, problem or [None] * len(completions), strict=True)
    ]


def extract_answer(reply: str, expected: str | None) -> str:
    """Return the text in the last `<answer>` tags, or else the last number if one is expected, or else the reply."""
    reply = reply.rpartition("</think>")[2]
    _, opened, answer = reply.rpartition("</answer>")[0].rpartition("<answer>")
    if opened:
        return answer.strip()
    if expected and _NUMBER.fullmatch(expected) and (numbers := _NUMBER.findall(reply)):
        return numbers[-1] if "," in expected else numbers[-1].replace(",", "")
    return reply.strip()


def _is_correct(reply: str, problem: Mapping[str, Any]) -> bool:
    entry, score = problem["entry"], _scorer(problem["task"], problem["options"])
    answer = extract_answer(reply, entry["answer"])
    if problem["task"] in _COMPARED_EXACTLY:
        return answer.lower().split() == entry["answer"].lower().split()
    if not answer or not (answer == entry["answer"] or is_safe_for(score, answer)):
        return False
    try:
        # Partial credit is dropped, because most scorers give it for containing the answer, as "12" contains "1".
        return bool(score(answer, entry) > 1 - 1e-9)
    except Exception:  # Some scorers raise on an answer that they cannot parse.
        return False


_scorers: dict[str, Any] = {}


def _scorer(task: str, options: Mapping[str, Any]) -> Any:
    if (key := repr((task, options))) not in _scorers:
        _scorers[key] = _library().create_dataset(task, size=1, seed=0, **options).score_answer
    return _scorers[key]


def _split_of(question: str) -> str:
    digest = hashlib.sha256(question.strip().encode(errors="replace")).digest()
    return "train" if int.from_bytes(digest) % _HELD_OUT_SHARE else "test"


def _check_names(task: str, options: Mapping[str, Any]) -> None:
    # A composite's scorer hides those of its parts from `is_safe_for`. The rows of several tasks can be joined instead.
    tasks = {name: config for name, (_, config) in _library().factory.DATASETS.items() if name != "composite"}
    if task not in tasks:
        raise ValueError(
            f"reasoning-gym has no task {task!r:.80}.{hint(task, tasks)} The tasks are {', '.join(sorted(tasks))}."
        )
    known = [*dict.fromkeys(each.name for each in dataclasses.fields(tasks[task])), "test_size", "instruction"]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(
            f"The task {task!r} has no option {unknown[0]!r}.{hint(unknown[0], known)} Its options are "
            f"{', '.join(known)}."
        )


@functools.cache
def _library() -> Any:
    try:
        import reasoning_gym
    except ImportError as error:
        raise ImportError(
            "This task needs reasoning-gym. Add the `reasoning-gym` extra: in Umbel's folder, run "
            '`pip install ".[reasoning-gym]"`.'
        ) from error
    return reasoning_gym
