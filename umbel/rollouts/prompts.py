"""`Prompts`, which reads a dataset's rows and encodes them as prompts."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from umbel.config.sampling import SamplingConfig
from umbel.data.encoder import Encoder
from umbel.data.reader import Example, Goal, Reader
from umbel.data.row_mixture import MixtureOrder, label_of, rows_by_label
from umbel.data.rows import PLACE, NumberedRow, RowCursor, is_stream, row_digest
from umbel.data.teacher_prompts import TeacherEncoder
from umbel.episodes.agent import Agent
from umbel.learning.models import Models
from umbel.rollouts.selection import Selection
from umbel.types import Group, Prompt
from umbel.utils.seeds import derive_seed

if TYPE_CHECKING:
    from umbel.rollouts.rollouts import Rollouts

_MAX_DATASETS = 100  # Each has its own metrics.


class _Choice(NamedTuple):
    """How a prompt was chosen: its key in the `Selection`, its dataset, and how many rows were skipped before it."""

    key: int
    dataset: str | None
    skipped: int


class Prompts:
    """An endless supply of prompts from a dataset, which is reshuffled in each epoch.

    Every rank calls each method together and gets the same prompts. A prompt's seed depends only on the config's `seed`
    and on how many prompts came before it.

    The config's `adaptive_prompts` and `mixture_…` options choose among the rows. They need the rewards of every batch,
    so a loop of your own must call `observe`.

    Args:
        dataset: Rows with a `prompt`, as for `GRPOTrainer`. It may be a list, a `datasets.Dataset` or a stream.
        rollouts: The `Rollouts` that will sample the prompts, whose tokenizer and options encode them.
    """

    def __init__(self, dataset: Any, rollouts: "Rollouts") -> None:
        if not hasattr(rollouts, "task"):
            raise TypeError(f"`Prompts` takes a dataset and a `Rollouts`, not a {type(rollouts).__name__}.")
        if (not isinstance(dataset, Iterable) and is_stream(dataset)) or isinstance(dataset, Mapping | str):
            raise TypeError(f"`Prompts` takes a list of rows, a dataset or a stream, not a {type(dataset).__name__}.")
        self.dataset, self._encoder = dataset, rollouts.task.encoder
        self._args, self._ranks = rollouts.args, rollouts.learner.ranks
        self._metrics = rollouts.learner.metrics
        names = "adaptive_prompts", "difficulty_column", "mixture_column", "mixture_weights"
        self._is_adaptive, self._difficulty, self._mixture, weights = (
            getattr(self._args, name, None) for name in names
        )
        self._datasets: dict[str, Any] = {}
        if is_stream(dataset) and weights:
            raise ValueError("`mixture_weights` needs a dataset with a length. Mix streams with `interleave_datasets`.")
        if not is_stream(dataset) and self._is_adaptive and self._difficulty:
            rows_by_label(dataset, self._difficulty, "difficulty_column")  # This raises now if a row has no value.
        if not is_stream(dataset) and self._mixture:
            self._add_datasets(rows_by_label(dataset, self._mixture, "mixture_column"))
        self._order = MixtureOrder(self._datasets, weights, self._args.shuffle_seed) if weights else None
        self.load_state_dict({})

    def take(self, count: int) -> list[Prompt]:
        """Return the next `count` prompts. If `upcoming` has reserved prompts, return its first batch instead."""
        if not self._reserved:
            return self.take_further(count)
        if len(prompts := self.upcoming(count, 1)[0]) != count:
            raise ValueError(f"`upcoming` reserved batches of {len(prompts)} prompts, so `take` cannot return {count}.")
        del self._encoded[self._reserved.pop(0)]
        return prompts

    def take_further(self, count: int) -> list[Prompt]:
        """Return the `count` prompts that follow all the reserved ones, for example to replace discarded groups."""
        if self._is_adaptive and not self._was_observed and len(self._choices) > count * (2 + len(self._reserved)):
            warnings.warn("`adaptive_prompts` has no effect unless `Prompts.observe` gets the rewards.", stacklevel=3)
        prompts = self._read(self._cursor, self._taken, count)
        self._taken += count
        return prompts

    def upcoming(self, count: int, batches: int) -> list[list[Prompt]]:
        """Reserve the prompts of the next `batches` calls of `take(count)`, and return all the reserved batches."""
        while len(self._reserved) < batches:
            position: tuple[int, ...] = (*self._cursor.position, self._taken, count)
            prompts = self.take_further(count)
            # Which rows were skipped depends on the rewards at this moment, so a checkpoint has to store it.
            position += tuple(self._choices[each.seed].skipped for each in prompts if self._is_adaptive)
            self._encoded[position] = prompts
            self._reserved.append(position)
        # A checkpoint holds only the positions of the reserved batches, so a resumed run reads them again.
        for position in self._reserved:
            if position not in self._encoded:
                epoch, offset, first, size, *skips = position
                self._encoded[position] = self._read(self._cursor_at({"cursor": (epoch, offset)}), first, size, skips)
        return [self._encoded[position] for position in self._reserved]

    def observe(self, prompts: list[Prompt], rewards: Sequence[Group | Iterable[float | None]]) -> None:
        """Receive each prompt's group, or its rewards. A subclass can use them to choose later prompts."""
        for prompt, given in zip(prompts, rewards, strict=True):
            if (choice := self._choices.pop(prompt.seed, None)) is None:
                continue
            values = [each.reward for each in given.samples] if isinstance(given, Group) else given
            known = [float(each) for each in values if each is not None and not math.isnan(each)]
            has_gradient = len(set(known)) > 1
            if self._is_adaptive:
                self._metrics.ratio("prompts/skipped_ratio", choice.skipped, 1 + choice.skipped)
                if known:  # A group without rewards, such as one that crashed, says nothing about its row.
                    self._selection.record(choice.key, known)
            if choice.dataset is not None:
                self._log_share(choice.dataset)
                self._metrics.ratio(f"mixture/{choice.dataset}/reward", sum(known), len(known))
                self._metrics.ratio(f"mixture/{choice.dataset}/frac_reward_zero_std", int(not has_gradient), 1)
        self._was_observed = True

    def finished_epochs(self, count: int | None) -> int:
        """Return the number of epochs that are finished before the next `take(count)`.

        If `count` is None, no `take` is due yet, so return the current epoch.
        """
        epochs = [*(position[0] for position in self._reserved), self._cursor.epoch]
        if count is None:
            return epochs[0]
        return epochs[1] if self._reserved else self._cursor.finished_epochs(count)

    def extra_takes(self, count: int) -> int:
        """Return how many extra calls of `take(count)` a run in epochs needs, if its rows changed on resuming."""
        if self._is_adaptive or self._order or getattr(self._args, "dynamic_sampling", False):
            return 0  # An epoch is then a number of steps, and not a pass over the rows.
        return (len(self.dataset) + self._cursor.extra_rows) // count - len(self.dataset) // count

    def _add_datasets(self, datasets: Mapping[str, Any]) -> None:
        self._datasets |= datasets
        if len(self._datasets) > _MAX_DATASETS:
            raise ValueError(
                f"The `mixture_column` {self._mixture!r} has more than {_MAX_DATASETS} values. Name a column that says "
                "which dataset a row belongs to."
            )

    def _log_share(self, dataset: str) -> None:
        if dataset not in self._datasets:  # A dataset that is new in a stream had a share of 0 until this prompt.
            names = {f"mixture/{name}/share" for name in self._datasets}
            earlier = max((count for name, _, count in self._metrics.ratios() if name in names), default=0)
            self._metrics.ratio(f"mixture/{dataset}/share", 0, earlier)
            self._add_datasets({dataset: None})
        for name in self._datasets:
            self._metrics.ratio(f"mixture/{name}/share", int(name == dataset), 1)

    def _cursor_at(self, place: Mapping[str, Any]) -> RowCursor:
        if self._order is None:
            return RowCursor(self.dataset, self._args.shuffle_seed, place)
        # A mixture resumes by position. With new weights, it would otherwise make up for the epoch's earlier part.
        return RowCursor(self.dataset, None, {**place, "digests": ()}, recognizes_rows=False, order=self._order)

    def _choice(self, index: int, row: Any, skipped: int = 0) -> _Choice:
        dataset, key = label_of(row, index, self._mixture, "mixture_column") if self._mixture else None, 0
        if self._is_adaptive and self._difficulty:
            key = row_digest([dataset, label_of(row, index, self._difficulty, "difficulty_column")])
        elif self._is_adaptive:
            key = row_digest(row)
        return _Choice(key, dataset, skipped)

    def _select(self, cursor: RowCursor, number: int, skips: int | None) -> tuple[NumberedRow, _Choice]:
        """Read rows until one is chosen as prompt `number`. If `skips` is given, repeat that earlier choice."""
        skipped = 0
        while True:
            choice = self._choice(*(row := cursor.take(1)[0]), skipped)
            uniform = derive_seed(self._args.seed, "selection", number, skipped) / 2**63
            if uniform < self._selection.chance(choice.key) if skips is None else skipped == skips:
                return row, choice
            skipped += 1

    def _read(self, cursor: RowCursor, first: int, count: int, skips: Sequence[int] | None = None) -> list[Prompt]:
        """Return the prompts that are numbered from `first`. `skips` holds the choices of a reserved batch."""
        choices: list[_Choice] = []

        def taken() -> list[tuple[int, NumberedRow]]:
            if skips or (skips is None and self._is_adaptive):
                chosen = [self._select(cursor, first + at, skips[at] if skips else None) for at in range(count)]
            else:
                chosen = [(row, self._choice(*row)) for row in cursor.take(count)]
            choices.extend(choice for _, choice in chosen)
            return list(enumerate((row for row, _ in chosen), start=first))

        prompts = self._encode(taken)
        if self._is_adaptive or self._mixture:
            self._choices |= zip((each.seed for each in prompts), self._ranks.from_main(lambda: choices), strict=True)
        return prompts

    def _encode(self, taken: Callable[[], list[tuple[int, NumberedRow]]]) -> list[Prompt]:
        def encoded(rows: Iterable[tuple[int, NumberedRow]]) -> list[Prompt]:
            return [
                replace(self._encoder.encode(row, index), seed=derive_seed(self._args.seed, number))
                for number, (index, row) in rows
            ]

        ranks, encoder = self._ranks, self._encoder
        if encoder.vision is None:
            return ranks.from_main(lambda: encoded(taken()))  # A stream may yield different rows on each rank.
        # Images are slow to process, so each rank encodes only the rows that it will sample from.
        rows, cut = ranks.from_main(taken), encoder.cut
        prompts = ranks.gather(lambda: encoded(ranks.share(rows)))
        encoder.cut = cut + sum(ranks.gather(lambda: [encoder.cut - cut]))
        return prompts

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data and the state of `adaptive_prompts`, for a checkpoint."""
        state = {PLACE: self._cursor.state_dict() | {"reserved": list(self._reserved)}, "prompts": self._taken}
        return state | ({"selection": self._selection.state_dict()} if self._is_adaptive else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the position that `state_dict` returned."""
        place, self._taken = state.get(PLACE, {}), state.get("prompts", 0)
        self._cursor, self._selection = self._cursor_at(place), Selection(state.get("selection"))
        self._choices: dict[int, _Choice] = {}
        self._was_observed = False
        self._reserved: list[tuple[int, ...]] = list(map(tuple, place.get("reserved", ())))
        self._encoded: dict[tuple[int, ...], list[Prompt]] = {}
        if len(self._reserved) > 0 and self._ranks.from_main(lambda: self._cursor.rows_have_moved):
            # The reserved positions now hold other rows, so return the reserved rows to the unread part of the epoch.
            offset = min((each[1] for each in self._reserved if each[0] == self._cursor.epoch), default=0)
            place = place | {"cursor": (self._cursor.epoch, offset), "digests": place["digests"][:offset], "rows": -1}
            self._cursor, self._reserved = self._cursor_at(place), []


def sampling_context(models: Models, args: SamplingConfig) -> int | None:
    """Return the maximum number of tokens in a prompt and its sampled completion together."""
    vllm_limit = args.vllm_max_model_length if args.use_vllm and args.vllm_mode == "colocate" else None
    return min(filter(None, (models.context, vllm_limit)), default=None)


class ConfiguredEncoder(Encoder):
    """A prompt encoder that follows changes to the config.

    If `samples` is true, each prompt must leave room for its completion in the context.
    """

    def __init__(
        self,
        models: Models,
        args: SamplingConfig,
        samples: bool = True,
        agent: Agent | None = None,
        goal: Goal = "prompts",
    ) -> None:
        super().__init__(models.tokenizer, Reader(goal), **models.encoder_parts)
        self._args, self._context, self._samples = args, sampling_context(models, args), samples
        self._agent, self._teacher = agent, None
        if column := args.privileged_column:
            self._teacher = TeacherEncoder(models.tokenizer, self.reader, column=column, **models.encoder_parts)
        self._teacher_context = models.context  # The teacher never runs in vLLM, whose limit may be lower.
        self._follow_config()
        self.for_evaluation()  # This raises if the completion length for evaluation leaves no room for a prompt.

    def for_evaluation(self) -> Self:
        """Return a copy of this encoder that leaves room for completions of the evaluation's length."""
        own = copy.copy(self)
        own._args, own._teacher = self._args.for_evaluation(), copy.copy(self._teacher)
        own._follow_config()
        return own

    def read(self, row: Any, index: int, is_stored: bool = True) -> Example:
        self._follow_config()
        row = self._agent.checked_row(row, index) if self._agent and isinstance(row, Mapping) else row
        return super().read(row, index, is_stored)

    def check_row(self, row: Any, index: int, kinds: set[Any]) -> None:
        super().check_row(row, index, kinds)
        if self._teacher:
            self._teacher.check_row(row, index, kinds)

    def encode(self, row: Any, index: int, with_teacher: bool = True) -> Prompt:
        prompt = super().encode(row, index)
        if not (self._teacher and with_teacher):
            return prompt
        return replace(prompt, teacher=replace(self._teacher.encode(row, index), row={}))

    def _follow_config(self) -> None:
        args = self._args
        self.room = _room(self._context, args, bool(self._agent)) if self._samples else None
        self.max_length, self.keep_columns = args.max_prompt_length, not args.remove_unused_columns
        self.max_tokens = min(filter(None, (getattr(args, "max_length", None), self._context)), default=None)
        self.max_image_pixels = args.max_image_pixels
        self.template_options = dict(args.chat_template_kwargs or {})  # type: ignore[arg-type]
        if teacher := self._teacher:
            teacher.room = _room(self._teacher_context, args, is_agent=False)
            teacher.max_image_pixels, teacher.template_options = self.max_image_pixels, self.template_options


def _room(context: int | None, args: SamplingConfig, is_agent: bool) -> int | None:
    """Return the maximum length of a prompt.

    An episode ends when the context is full, so it needs only one free token.
    """
    if context is None and args.max_completion_length is None:
        raise ValueError("This model's config gives no context length. Set `max_completion_length`.")
    room = None if context is None else context - (1 if is_agent else args.max_completion_length or 1)
    if room is not None and room < 1:
        length = args.max_completion_length
        name = "eval_max_completion_length" if length == args.eval_max_completion_length else "max_completion_length"
        raise ValueError(
            f"`{name}={length}` leaves no room for a prompt in the model's context of {context} tokens. Lower it."
        )
    return room
