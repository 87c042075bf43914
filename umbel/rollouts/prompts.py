"""The supply of prompts."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from umbel.config.sampling import SamplingConfig
from umbel.data.encoder import Encoder
from umbel.data.reader import Example, Goal, Reader
from umbel.data.rows import PLACE, NumberedRow, RowCursor
from umbel.episodes.agent import Agent
from umbel.learning.models import Models
from umbel.types import Prompt
from umbel.utils.distributed import Ranks
from umbel.utils.seeds import derive_seed


class Prompts:
    """Gives every rank the same prompts. Each has a seed that depends only on `seed` and how many came before it."""

    def __init__(self, dataset: Any, encoder: Encoder, args: SamplingConfig, ranks: Ranks) -> None:
        self._dataset, self._encoder, self._args, self._ranks = dataset, encoder, args, ranks
        self.load_state_dict({})

    def take(self, count: int) -> list[Prompt]:
        """Those of the next rollout, which may have been reserved."""
        if not self._reserved:
            return self.take_further(count)
        prompts = self.reserved()[0]
        del self._encoded[self._reserved.pop(0)]
        return prompts

    def take_further(self, count: int) -> list[Prompt]:
        """From beyond any that are reserved."""
        prompts = self._read(self._cursor, self._taken, count)
        self._taken += count
        return prompts

    def reserve(self, count: int) -> None:
        place = (*self._cursor.position, self._taken, count)
        self._encoded[place] = self.take_further(count)
        self._reserved.append(place)

    def reserved(self) -> list[list[Prompt]]:
        """For each coming rollout. A checkpoint holds only where they were, so after a resume they are read again."""
        for place in self._reserved:
            if place not in self._encoded:
                epoch, offset, first, count = place
                cursor = RowCursor(self._dataset, self._args.shuffle_seed, {"cursor": (epoch, offset)})
                self._encoded[place] = self._read(cursor, first, count)
        return [self._encoded[place] for place in self._reserved]

    def finished_epochs(self, count: int | None) -> int:
        """Return the passes that are over before the next `take` of so many prompts. None says that none is due."""
        epochs = [*(place[0] for place in self._reserved), self._cursor.epoch]
        if count is None:
            return epochs[0]
        return epochs[1] if self._reserved else self._cursor.finished_epochs(count)

    def extra_takes(self, count: int) -> int:
        """Return how many more takes of `count` prompts a run in epochs needs, because its rows have changed."""
        return (len(self._dataset) + self._cursor.extra_rows) // count - len(self._dataset) // count

    @property
    def reserved_count(self) -> int:
        return len(self._reserved)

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
        return {PLACE: self._cursor.state_dict() | {"reserved": list(self._reserved)}, "prompts": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place, self._taken = state.get(PLACE, {}), state.get("prompts", 0)
        self._cursor = RowCursor(self._dataset, self._args.shuffle_seed, place)
        self._reserved: list[tuple[int, ...]] = list(map(tuple, place.get("reserved", ())))
        self._encoded: dict[tuple[int, ...], list[Prompt]] = {}
        if len(self._reserved) > 0 and self._ranks.from_main(lambda: self._cursor.rows_have_moved):
            # The reserved places now hold other rows, so the reserved rows go back among those that are left.
            offset = min((each[1] for each in self._reserved if each[0] == self._cursor.epoch), default=0)
            place = place | {"cursor": (self._cursor.epoch, offset), "digests": place["digests"][:offset], "rows": -1}
            self._cursor, self._reserved = RowCursor(self._dataset, self._args.shuffle_seed, place), []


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
