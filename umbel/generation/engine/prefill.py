"""Chunked prefill, which computes the uncached tokens of new rows and samples each row's next token."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from umbel.generation.engine.choice import Chooser
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.pages import BLANK
from umbel.generation.engine.runner import ForwardInputs, Runner, Slots
from umbel.generation.engine.scheduler import Prefill
from umbel.generation.engine.tables import chain_tables, padded
from umbel.kernels.paged_plain import Segments
from umbel.kernels.recurrent_slots import Pieces
from umbel.modeling.images import ImageReader, position_ids, require_reader
from umbel.tree import Integers, image_ends
from umbel.utils.tensors import index_tensor

_SEGMENT_TOKENS = 64


class _Piece(NamedTuple):
    """The chunk of one prefill that a single forward pass computes."""

    prefill: Prefill
    positions: range

    @property
    def is_last(self) -> bool:
        return self.positions.stop == len(self.prefill.ids)

    @property
    def source(self) -> int:
        return self.prefill.source if self.positions.start == self.prefill.start else self.prefill.target

    def segments(self) -> list["_Piece"]:
        """Split the chunk into segments. Paged attention reads the pages once for all tokens of a segment."""
        starts = range(0, len(self.positions), _SEGMENT_TOKENS)
        return [_Piece(self.prefill, self.positions[start : start + _SEGMENT_TOKENS]) for start in starts]


def run_prefills(prefills: Sequence[Prefill], runner: Runner, chooser: Chooser, limits: Limits) -> None:
    """Compute the prefills, and sample the next token for each of their rows.

    Each layer writes all its keys and values before it attends, so a prompt may read pages that the same pass fills.
    """
    for pieces in _passes(prefills, limits.prefill):
        logits = _compute(pieces, runner, limits)
        ended = [piece.prefill for piece in pieces if piece.is_last]
        to_sample = [(number, row) for number, prefill in enumerate(ended) for row in prefill.rows]
        for start in range(0, len(to_sample), limits.rows):
            numbers, rows = zip(*to_sample[start : start + limits.rows], strict=True)
            uniform = torch.from_numpy(np.concatenate([row.uniform(1) for row in rows]))
            uniform = uniform.to(runner.device, non_blocking=True)
            matchers = [row.matcher_after() for row in rows]
            masks = chooser.seen(rows), chooser.allowed(matchers) if any(matchers) else None
            tokens, logprobs, top = chooser(logits[index_tensor(numbers, runner.device)], uniform, *masks)
            tops: Any = [None] * len(rows) if top is None else top[:, None].cpu().numpy()
            for row, token, logprob, own in zip(rows, tokens.tolist(), logprobs.tolist(), tops, strict=True):
                row.extend([token], [logprob], chooser.sampling.stop_ids, own)


def _passes(prefills: Sequence[Prefill], max_tokens: int) -> Iterator[list[_Piece]]:
    """Split the prefills into forward passes of equal size, so that the last pass is not left with a few tokens.

    A pass may exceed `max_tokens`, because an image is never split.
    """
    total = sum(len(prefill.ids) - prefill.start for prefill in prefills)
    room = size = -(-total // -(-total // max_tokens))
    pieces: list[_Piece] = []
    for prefill in prefills:
        start = prefill.start
        while start < len(prefill.ids):
            awaits_state = prefill.source != BLANK and any(prefill.source == each.prefill.target for each in pieces)
            if room <= 0 or awaits_state:
                yield pieces
                pieces, room = [], size
            stop = min(start + room, len(prefill.ids))
            stop = next((span.stop for span in prefill.images if span.start < stop < span.stop), stop)
            pieces.append(_Piece(prefill, range(start, stop)))
            room, start = room - (stop - start), stop
    yield pieces


def _compute(pieces: list[_Piece], runner: Runner, limits: Limits) -> Tensor:
    """Run one forward pass, and return the last token's logits for each prefill that ends in it."""
    segments = [segment for piece in pieces for segment in piece.segments()]
    chains = [segment.prefill.chain for segment in segments]
    pages, bounds = chain_tables(chains, (len(segments), max(map(len, chains))))
    rows = [range(*span) for span in pairwise([0, *accumulate(len(each.positions) for each in segments)])]
    tokens, positions, places = [], [], []
    for (prefill, span), numbers, starts in zip(segments, pages, bounds, strict=True):
        tokens.append(prefill.ids[span.start : span.stop])
        positions.append(np.arange(span.start, span.stop))
        entries = np.searchsorted(starts, positions[-1], side="right") - 1
        places.append(numbers[entries] * limits.page + positions[-1] - starts[entries])

    def to_device(values: ArrayLike) -> Tensor:
        return index_tensor(values, runner.device)

    level = Segments(to_device(padded(rows, (len(rows), max(map(len, rows))), -1)), to_device(pages), to_device(bounds))
    row_ids, row_positions = np.concatenate(tokens), np.concatenate(positions)
    inputs = ForwardInputs(to_device(row_ids), to_device(row_positions), to_device(np.concatenate(places)), [level])
    if limits.states:
        sources, targets = to_device([(piece.source, piece.prefill.target) for piece in pieces]).T.contiguous()
        lengths = [len(piece.positions) for piece in pieces]
        inputs = inputs._replace(slots=Slots(Pieces(lengths, runner.device), sources, targets))
    if any(piece.prefill.images for piece in pieces):
        inputs = _with_images(inputs, pieces, row_ids, row_positions, require_reader(runner.reader))
    return runner.logits(
        inputs, to_device([span[-1] for span, each in zip(rows, segments, strict=True) if each.is_last])
    )


def _with_images(
    inputs: ForwardInputs, pieces: list[_Piece], keys: Integers, positions: Integers, reader: ImageReader
) -> ForwardInputs:
    device = inputs.tokens.device
    own = [reader.positions(each.ids, each.images)[:, span.start : span.stop] for each, span in pieces]
    rotary = np.concatenate([np.broadcast_to(each, (max(map(len, own)), each.shape[1])) for each in own], axis=1)
    return inputs._replace(
        tokens=index_tensor(reader.ids(keys), device),
        position_ids=position_ids(rotary, device),
        images=[image for prefill, span in pieces for image in prefill.images if image.start in span],
        lasts=index_tensor(positions[image_ends(keys, positions)], device),
    )
