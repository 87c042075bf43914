"""The supply of prompts."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from umbel.config.sampling import SamplingConfig
from umbel.data.encoder import Encoder
from umbel.data.reader import Example, Goal, Reader
from umbel.data.rows import PLACE, NumberedRow, RowCursor
from umbel.episodes.agent import Agent
from umbel.learning.models import Models
from umbel.types import Prompt
from umbel.utils.seeds import derive_seed

if TYPE_CHECKING:
    from umbel.rollouts.rollouts import Rollouts


class Prompts:
    """An endless supply of prompts from a dataset, which is reshuffled in each epoch.

    Every rank calls each method together and gets the same prompts. A prompt's seed depends only on the config's `seed`
    and on how many prompts came before it.

    Args:
        dataset: Rows with a `prompt`, as for `GRPOTrainer`. It may be a list, a `datasets.Dataset` or a stream.
        rollouts: The `Rollouts` that will sample the prompts, whose tokenizer and options encode them.
    """

    def __init__(self, dataset: Any, rollouts: "Rollouts") -> None:
        self.dataset, self._encoder = dataset, rollouts.task.encoder
        self._args, self._ranks = rollouts.args, rollouts.learner.ranks
        self.load_state_dict({})

    def take(self, count: int) -> list[Prompt]:
        """Return the next `count` prompts. If `upcoming` has reserved prompts, return its first batch instead."""
        if not self._reserved:
            return self.take_further(count)
        prompts = self.upcoming(count, 1)[0]
        del self._encoded[self._reserved.pop(0)]
        return prompts

    def take_further(self, count: int) -> list[Prompt]:
        """Return `count` prompts from beyond all the reserved ones, such as replacements for discarded groups."""
        prompts = self._read(self._cursor, self._taken, count)
        self._taken += count
        return prompts

    def upcoming(self, count: int, batches: int) -> list[list[Prompt]]:
        """Reserve the prompts of the next `batches` calls of `take(count)`, and return all the reserved batches."""
        while len(self._reserved) < batches:
            position: tuple[int, ...] = (*self._cursor.position, self._taken, count)
            self._encoded[position] = self.take_further(count)
            self._reserved.append(position)
        # A checkpoint holds only the positions of the reserved batches, so a resumed run reads them again.
        for position in self._reserved:
            if position not in self._encoded:
                epoch, offset, first, size = position
                cursor = RowCursor(self.dataset, self._args.shuffle_seed, {"cursor": (epoch, offset)})
                self._encoded[position] = self._read(cursor, first, size)
        return [self._encoded[position] for position in self._reserved]

    def observe(self, prompts: list[Prompt], rewards: list[list[float | None]]) -> None:
        """Receive the rewards of each prompt's samples. A subclass can use them to choose later prompts."""

    def finished_epochs(self, count: int | None) -> int:
        """Return the passes that are over before the next `take` of so many prompts. None says that none is due."""
        epochs = [*(place[0] for place in self._reserved), self._cursor.epoch]
        if count is None:
            return epochs[0]
        return epochs[1] if self._reserved else self._cursor.finished_epochs(count)

    def extra_takes(self, count: int) -> int:
        """Return how many more takes of `count` prompts a run in epochs needs, because its rows have changed."""
        return (len(self.dataset) + self._cursor.extra_rows) // count - len(self.dataset) // count

    def _read(self, cursor: RowCursor, first: int, count: int) -> list[Prompt]:
        def taken() -> list[tuple[int, NumberedRow]]:
            return list(enumerate(cursor.take(count), start=first))

        def encoded(rows: Iterable[tuple[int, NumberedRow]]) -> list[Prompt]:
            return [
                replace(self._encoder.encode(row, index), seed=derive_seed(self._args.seed, number))
                for number, (index, row) in rows
            ]

        ranks, encoder = self._ranks, self._encoder
        if encoder.vision is None:
            return ranks.from_main(lambda: encoded(taken()))  # a stream may differ between ranks
        # Images are slow to process, so each rank takes those that it will sample from.
        rows, cut = ranks.from_main(taken), encoder.cut
        prompts = ranks.gather(lambda: encoded(ranks.share(rows)))
        encoder.cut = cut + sum(ranks.gather(lambda: [encoder.cut - cut]))
        return prompts

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, for a checkpoint."""
        return {PLACE: self._cursor.state_dict() | {"reserved": list(self._reserved)}, "prompts": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the position that `state_dict` returned."""
        place, self._taken = state.get(PLACE, {}), state.get("prompts", 0)
        self._cursor = RowCursor(self.dataset, self._args.shuffle_seed, place)
        self._reserved: list[tuple[int, ...]] = list(map(tuple, place.get("reserved", ())))
        self._encoded: dict[tuple[int, ...], list[Prompt]] = {}
        if len(self._reserved) > 0 and self._ranks.from_main(lambda: self._cursor.rows_have_moved):
            # The reserved places now hold other rows, so the reserved rows go back among those that are left.
            offset = min((each[1] for each in self._reserved if each[0] == self._cursor.epoch), default=0)
            place = place | {"cursor": (self._cursor.epoch, offset), "digests": place["digests"][:offset], "rows": -1}
            self._cursor, self._reserved = RowCursor(self.dataset, self._args.shuffle_seed, place), []


def sampling_context(models: Models, args: SamplingConfig) -> int | None:
    """The most tokens in a prompt and its sampled completion."""
    engine_limit = args.vllm_max_model_length if args.use_vllm and args.vllm_mode == "colocate" else None
    return min(filter(None, (models.context, engine_limit)), default=None)


class ConfiguredEncoder(Encoder):
    """Follows the config as that changes. If the trainer `samples`, a prompt must leave room for its completion."""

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
        self._agent = agent
        self._follow_config()
        self.for_evaluation()  # which raises if that length leaves no room

    def for_evaluation(self) -> Self:
        """One that leaves room for an evaluation's completions."""
        own = copy.copy(self)
        own._args = self._args.for_evaluation()
        own._follow_config()
        return own

    def read(self, row: Any, index: int, is_stored: bool = True) -> Example:
        self._follow_config()
        row = self._agent.checked_row(row, index) if self._agent and isinstance(row, Mapping) else row
        return super().read(row, index, is_stored)

    def _follow_config(self) -> None:
        args = self._args
        self.room = _room(self._context, args, bool(self._agent)) if self._samples else None
        self.max_length, self.keep_columns = args.max_prompt_length, not args.remove_unused_columns
        self.max_tokens = min(filter(None, (getattr(args, "max_length", None), self._context)), default=None)
        self.max_image_pixels = args.max_image_pixels
        self.template_options = dict(args.chat_template_kwargs or {})  # type: ignore[arg-type]


def _room(context: int | None, args: SamplingConfig, is_agent: bool) -> int | None:
    """An episode ends where the context does, so it needs room only to begin."""
    if context is None and args.max_completion_length is None:
        raise ValueError("This model states no context length to fill. Give `max_completion_length` a value.")
    room = None if context is None else context - (1 if is_agent else args.max_completion_length or 1)
    if room is not None and room < 1:
        length = args.max_completion_length
        name = "eval_max_completion_length" if length == args.eval_max_completion_length else "max_completion_length"
        raise ValueError(
            f"`{name}={length}` leaves no room for a prompt in the model's context of {context} tokens. Lower it."
        )
    return room
