"""Computing what the cache lacks of new rows, in passes of bounded size, and drawing their next tokens."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from umbel.generation.engine.choice import Chooser
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.runner import Runner
from umbel.generation.engine.scheduler import Prefill
from umbel.generation.engine.tables import chain_tables, padded
from umbel.kernels.paged_plain import Segments
from umbel.utils.tensors import index_tensor

_SEGMENT_TOKENS = 64


class _Piece(NamedTuple):
    """Consecutive positions of one prefill, which read its pages together."""

    prefill: Prefill
    positions: range

    @property
    def is_last(self) -> bool:
        return self.positions.stop == len(self.prefill.ids)


def run_prefills(prefills: Sequence[Prefill], runner: Runner, chooser: Chooser, limits: Limits) -> None:
    """A layer stores all its keys before it attends, so a prompt may read pages that the same pass fills."""
    for pieces in _passes(prefills, limits.prefill):
        logits = _compute(pieces, runner, limits.page)
        ended = [piece.prefill for piece in pieces if piece.is_last]
        takers = [(number, row) for number, prefill in enumerate(ended) for row in prefill.rows]
        for start in range(0, len(takers), limits.rows):
            numbers, rows = zip(*takers[start : start + limits.rows], strict=True)
            uniform = torch.from_numpy(np.concatenate([row.uniform(1) for row in rows]))
            uniform = uniform.to(runner.device, non_blocking=True)
            tokens, logprobs = chooser(logits[index_tensor(numbers, runner.device)], uniform, chooser.seen(rows))
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                row.extend([token], [logprob], chooser.sampling.stop_ids)


def _passes(prefills: Sequence[Prefill], most: int) -> Iterator[list[_Piece]]:
    """Of equal size, so that none is left with a few tokens."""
    starts = [0, *accumulate(len(prefill.ids) - prefill.start for prefill in prefills)]
    count = -(-starts[-1] // most)
    for first, last in pairwise(starts[-1] * number // count for number in range(count + 1)):
        pieces = []
        for prefill, start in zip(prefills, starts, strict=False):
            span = range(prefill.start, len(prefill.ids))[max(first - start, 0) : max(last - start, 0)]
            pieces += [_Piece(prefill, span[at : at + _SEGMENT_TOKENS]) for at in range(0, len(span), _SEGMENT_TOKENS)]
        yield pieces


def _compute(pieces: list[_Piece], runner: Runner, page: int) -> Tensor:
    """The logits after each prefill that ends here."""
    chains = [piece.prefill.chain for piece in pieces]
    pages, bounds = chain_tables(chains, (len(pieces), max(map(len, chains))))
    rows = [range(*span) for span in pairwise([0, *accumulate(len(piece.positions) for piece in pieces)])]
    tokens, positions, places = [], [], []
    for (prefill, span), numbers, starts in zip(pieces, pages, bounds, strict=True):
        tokens.append(prefill.ids[span.start : span.stop])
        positions.append(np.arange(span.start, span.stop))
        entries = np.searchsorted(starts, positions[-1], side="right") - 1
        places.append(numbers[entries] * page + positions[-1] - starts[entries])

    def sent(values: ArrayLike) -> Tensor:
        return index_tensor(values, runner.device)

    level = Segments(sent(padded(rows, (len(rows), max(map(len, rows))), -1)), sent(pages), sent(bounds))
    ends = sent([span[-1] for span, piece in zip(rows, pieces, strict=True) if piece.is_last])
    inputs = [sent(np.concatenate(values)) for values in (tokens, positions, places)]
    return runner.logits(inputs[0], inputs[1], inputs[2], [level], ends)
