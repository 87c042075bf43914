"""The conversion of an SFT dataset into batch entries.

An entry is a list of samples that counts as one item of a batch. It holds one row, or several rows with `packing`.
"""

import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.data.chat_tokens import as_sequences
from umbel.data.images import undecoded
from umbel.data.limit import FIRST_REPLY, LengthLimit
from umbel.data.reader import Reader
from umbel.data.rows import NumberedRow, is_stream
from umbel.learning.models import Models
from umbel.trainers.base.source import MappedStream, RowSource
from umbel.trainers.checkpoints.inputs import data_summary, text_checksum
from umbel.trainers.sft.config import SFTConfig
from umbel.trainers.sft.packing import ROWS_AT_ONCE, Piece, packed
from umbel.types import Sample, joined
from umbel.utils.distributed import Ranks

_Entry = list[tuple[Piece, Sample]]  # each piece, with the sample of its whole row
_CACHED_TOKENS = 2**28  # the limit for the cache of rows that span several entries, at 5 bytes per token
_COUNTED_AT_ONCE = 128


class Entries:
    """The builder of batch entries from dataset rows.

    Rows are tokenized as they are used. Packing also reads every row once beforehand, and keeps only its length.
    """

    def __init__(self, models: Models, args: SFTConfig, formatting_func: Callable[[Any], str] | None = None) -> None:
        if formatting_func and (args.completion_only_loss or args.assistant_only_loss):
            raise ValueError(
                "`formatting_func` makes plain texts, which have no prompt or turns. Remove it, or "
                "`completion_only_loss` and `assistant_only_loss`."
            )
        self.args, self.limit = args, LengthLimit(args, models.context)
        self.splits = bool(args.packing or args.eval_packing) and args.packing_strategy != "bfd"
        losses = args.completion_only_loss, args.assistant_only_loss
        reader = Reader("imitation", args.dataset_text_field, formatting_func, *losses)
        self.encoder = models.encoder(args, reader, None if self.splits else self.limit)
        self.encoder.keep_columns = not args.remove_unused_columns

    @property
    def row_limit(self) -> LengthLimit:
        """The length limit for a training row. There is no limit if packing splits long rows."""
        return LengthLimit(None, None) if self.splits and self.args.packing else self.limit

    def source(self, dataset: Any, ranks: Ranks) -> RowSource:
        args, shuffles = self.args, bool(self.args.shuffle_dataset or not is_stream(dataset))
        if not args.packing:
            return RowSource(dataset, args, ranks, self._of_row, shuffles=shuffles)
        if is_stream(dataset):
            stream = MappedStream(dataset, self.pack)
            return RowSource(stream, args, ranks, self._of_entry, shuffles=shuffles, recognizes_rows=False)
        return _PackedSource(_PackedRows(undecoded(dataset), self, ranks), args, ranks, self._of_entry)

    def held_out(self, rows: list[NumberedRow]) -> Iterator[list[Sample]]:
        if self.args.packing if self.args.eval_packing is None else self.args.eval_packing:
            return (self._of_entry(entry, 0) for entry in self.pack(iter(rows)))
        return (self._of_row(row, index) for index, row in rows)

    def pack(self, rows: Iterator[NumberedRow]) -> Iterator[_Entry]:
        while block := dict(islice(rows, ROWS_AT_ONCE)):
            samples = {index: self.whole(row, index) for index, row in block.items()}
            sizes = dict(zip(block, self.measure(iter(block.items()), samples.__getitem__), strict=True))
            for entry in self.packed(sizes):
                yield [(piece, samples[piece.row]) for piece in entry]

    def whole(self, row: Any, index: int) -> Sample:
        return self.encoder.row_samples(row, index)[0]

    def measure(self, rows: Iterator[NumberedRow], whole: Callable[[int], Sample]) -> Iterator[int]:
        """Yield each row's `size`. A row's sample is taken from `whole` only if counting its tokens is not enough."""
        is_wrapped = self.args.packing_strategy == "wrapped"
        while examples := [self.encoder.read(row, index) for index, row in islice(rows, _COUNTED_AT_ONCE)]:
            # Wrapping splits rows, so it needs a conversation's exact length.
            counted = [each for each in examples if not (is_wrapped and each.messages)]
            lengths = dict(zip((each.index for each in counted), self.encoder.lengths(counted), strict=True))
            for example in examples:
                if 1 < (length := lengths.get(example.index) or 0) <= (self.limit.tokens or 0):
                    yield -length if self.splits else length
                else:
                    yield self.size(whole(example.index))

    def size(self, sample: Sample) -> int:
        """Return the number of tokens that a row takes in an entry.

        The number is negated if the row may be split, and is 0 if the row has no token to train on.
        """
        is_divisible = self.splits and not sample.forks and not sample.prompt.images
        sample = sample if is_divisible else self.limit.apply(sample)
        if not sample.completion.length:
            return 0
        length = len(sample.prompt.id_array) + sample.completion.length
        return -length if is_divisible else min(length, self.limit.tokens or length)

    def packed(self, sizes: Mapping[int, int]) -> list[list[Piece]]:
        assert self.limit.tokens
        self.limit.judge(list(sizes.values()).count(0), len(sizes))
        if empty := [row for row, size in sizes.items() if not size]:
            warnings.warn(
                f"Packing leaves out {len(empty)} of {len(sizes)} rows, such as row {empty[0]}, which have no token "
                f"to train on within {self.limit.tokens}. Raise `max_length`.",
                stacklevel=2,
            )
        pieces = [Piece(row, 0, abs(size), size < 0) for row, size in sizes.items() if size]
        # A row that was not split is trained whole, even if a random transform changes its length later.
        return [
            [piece._replace(divisible=piece.length < -sizes[piece.row]) for piece in entry]
            for entry in packed(pieces, self.limit.tokens, self.args.packing_strategy)
        ]

    def _of_row(self, row: Any, index: int) -> list[Sample]:
        return [self.limit.apply(self.whole(row, index))]

    def _of_entry(self, entry: _Entry, _: int) -> list[Sample]:
        return [self.limit.apply(_part(sample, piece) if piece.divisible else sample) for piece, sample in entry]


def _part(sample: Sample, piece: Piece) -> Sample:
    (tokens,), span = sample.pairs, slice(piece.start, piece.stop)
    mask = np.concatenate([np.zeros(len(tokens.prompt), dtype=bool), sample.mask_array])
    part = Sample.from_sequences(sample.prompt, as_sequences(joined(tokens)[span].astype(np.int32), mask[span]))
    return replace(part, extras={name: value for name, value in sample.extras.items() if name != FIRST_REPLY})


class _PackedRows:
    """The packed entries of a dataset, as a sequence.

    The rows' sizes are measured on first use, unless they have been restored from a checkpoint.
    """

    def __init__(self, rows: Any, entries: Entries, ranks: Ranks) -> None:
        self._rows, self._entries, self._ranks = rows, entries, ranks
        self._long_rows: dict[int, Sample] = {}
        self._cached_tokens = 0

    @property
    def row_count(self) -> int:
        return len(self._rows)

    @cached_property
    def identity(self) -> str:
        """A checksum of the data and the options that determine the rows' sizes."""
        encoder, args = self._entries.encoder, self._entries.args
        options = args.packing_strategy, args.truncation_mode, replace(encoder.reader, formatting_func=None)
        samples = (self._whole(index) for index in {0, len(self._rows) - 1})
        ids = [joined(sample.pairs[-1]).tolist() for sample in samples]
        return text_checksum(repr((data_summary(self._rows), self._entries.limit.tokens, options, ids)))

    @cached_property
    def sizes(self) -> NDArray[np.int32]:
        """The size of each row. Measuring is a collective operation, so all ranks must first read this together."""
        mine = ((row, self._rows[row]) for row in self._ranks.share(range(len(self._rows))))
        sizes = np.array(self._ranks.gather(lambda: list(self._entries.measure(mine, self._whole))), np.int32)
        sizes.flags.writeable = False
        return sizes

    @cached_property
    def _plan(self) -> list[list[Piece]]:
        args, sizes, order = self._entries.args, self.sizes.tolist(), list(range(len(self._rows)))
        if args.shuffle_dataset:
            random.Random(args.shuffle_seed).shuffle(order)
        blocks = (
            {row: sizes[row] for row in order[at : at + ROWS_AT_ONCE]} for at in range(0, len(order), ROWS_AT_ONCE)
        )
        if not (plan := list(chain.from_iterable(map(self._entries.packed, blocks)))):
            raise ValueError(f"No row has a token to train on within {self._entries.limit.tokens}. Raise `max_length`.")
        return plan

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, number: int) -> _Entry:
        return [self._with_row(piece) for piece in self._plan[number]]

    def _with_row(self, piece: Piece) -> tuple[Piece, Sample]:
        sample = self._whole(piece.row)
        if piece.divisible and self._entries.size(sample) != self.sizes[piece.row]:
            raise ValueError(
                f"Row {piece.row} no longer has the length at which packing split it, as happens under a random "
                "transform. Set `packing_strategy='bfd'`, or pass the rows as a stream, which is packed as it is read."
            )
        return piece, sample

    def _whole(self, row: int) -> Sample:
        """Return a row's sample. Long documents are cached, so that they are not tokenized again for each piece."""
        if (sample := self._long_rows.get(row)) is None:
            sample, limit = self._entries.whole(self._rows[row], row), self._entries.limit.tokens or 0
            is_long = self._entries.splits and sample.completion.length > 2 * limit and not sample.prompt.images
            if is_long and self._cached_tokens < _CACHED_TOKENS:
                self._long_rows[row], self._cached_tokens = sample, self._cached_tokens + sample.completion.length
        return sample


class _PackedSource(RowSource):
    """A source of packed entries. It saves the rows' sizes, so that a resumed run need not tokenize every row again."""

    def __init__(self, rows: _PackedRows, args: SFTConfig, ranks: Ranks, read: Callable[[Any, int], Any]) -> None:
        self._packed = rows
        super().__init__(rows, args, ranks, read, shuffles=not args.is_sequential, recognizes_rows=False)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"packing": {"identity": self._packed.identity, "sizes": self._packed.sizes}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if not (stored := state.get("packing")):
            return
        if self._cursor.offset and len(stored["sizes"]) != self._packed.row_count:
            raise ValueError(
                f"The checkpoint packed {len(stored['sizes'])} rows, and the training set now has "
                f"{self._packed.row_count}. Packing would combine them differently, so some would train twice and some "
                "never. Restore the rows, or set `ignore_data_skip=True` to begin the data again."
            )
        # Ranks must agree, since measuring is a collective operation.
        if self._ranks.from_main(lambda: self._packed.identity == stored["identity"]):
            self._packed.sizes = stored["sizes"]
            self._packed.sizes.flags.writeable = False
