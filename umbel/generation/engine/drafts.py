"""Draft tokens for speculative decoding, from a hash table of n-grams on the device.

The table maps the last few tokens of a row to a token that followed them before. A wrong draft costs only time, because
the engine keeps a draft only if it samples the same token.
"""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from umbel.generation.engine.rows import Row
from umbel.kernels.compiler import Compiler
from umbel.tree import Integers
from umbel.utils.tensors import index_tensor

CONTEXT = 4  # the length of the longest n-gram
# The lookups from least to most preferred: the n-gram's length, and whether only rows with the same prompt match.
_LOOKUPS = ((1, False), (1, True), (3, False), (2, True), (3, True), (4, True))
# An entry is `priority | fingerprint | token`, so that a maximum resolves concurrent writes the same way in every run.
_TOKEN_BITS, _FINGERPRINT_BITS, _PRIORITY_BITS = 21, 15, 26
# The priority is the step's number plus this bonus times the token's probability. Likely tokens make better drafts,
# and old entries still give way to new ones.
_BONUS = 128
_PROMPT_LOGPROB = -1.2
_MAX_ENDED, _CHUNK = 1024, 2**15


class Drafter:
    """The n-gram table of one engine.

    A context is a tensor whose last dimension holds a hash of the row's prompt and then its last `CONTEXT` tokens.
    `propose` and `learn` have no host sync, so they can run inside a CUDA graph.

    Args:
        tokens: The number of tokens that the KV cache can hold, which sets the size of the table.
    """

    def __init__(self, tokens: int, device: torch.device, compiler: Compiler | None = None) -> None:
        self._size, self._device = min(max(4 * tokens, 2**14), 2**22) - 1, device
        self._guess, self._entries = (compiler(_guess), compiler(_entries)) if compiler else (_guess, _entries)
        self._learned: WeakKeyDictionary[Row, int] = WeakKeyDictionary()
        self._prompts: WeakKeyDictionary[Row, int] = WeakKeyDictionary()
        self._ended: deque[Row] = deque(maxlen=_MAX_ENDED)
        self._table = torch.zeros(0)  # It is allocated by the first `load`, since many rollouts never draft.
        self._clock = torch.ones((), dtype=torch.long, device=device)
        factors = np.random.default_rng(0).integers(2**37, 2**38, (len(_LOOKUPS), 1 + CONTEXT))
        for row, (length, within_group) in zip(factors, _LOOKUPS, strict=True):
            row[int(within_group) : 1 + CONTEXT - length] = 0
        self._factors = index_tensor(factors, device)

    def load(self, rows: Sequence[Row]) -> Integers:
        """Add the tokens that no step has added, such as prompts, to the table. Return each row's context."""
        if not len(self._table):
            self._table = torch.zeros(self._size, dtype=torch.long, device=self._device)
        prompts = set(map(self._prompt_hash, rows))
        siblings = [row for row in self._ended if self._prompt_hash(row) in prompts]
        self._ended.clear()
        known = {self._prompts[row] for row in rows if row in self._learned}
        missed = []
        for row in (*siblings, *rows):
            start = self._learned.get(row, row.prompt_length if self._prompts[row] in known else 1)
            known.add(self._prompts[row])
            if start < len(row.ids):
                logprobs = [_PROMPT_LOGPROB] * (row.prompt_length - start)
                logprobs += row.logprobs[max(start - row.prompt_length, 0) :]
                missed.append((self._contexts(row, start)[:-1], row.ids[start:], np.array(logprobs, np.float32)))
        if missed:
            columns = (torch.from_numpy(np.concatenate(each)).split(_CHUNK) for each in zip(*missed, strict=True))
            for parts in zip(*columns, strict=True):
                on_device = [each.to(self._device, non_blocking=True) for each in parts]
                self._insert(_entries, *on_device, on_device[1] >= 0)  # an image's tokens are negative
        self.note_learned(rows)
        return np.concatenate([self._contexts(row, len(row.ids)) for row in rows])

    def note_learned(self, rows: Sequence[Row]) -> None:
        """Record that the table has all the tokens of these rows."""
        self._learned.update({row: len(row.ids) for row in rows})

    def note_ended(self, rows: Sequence[Row]) -> None:
        """Keep finished rows until the next `load`, in case their siblings draft later."""
        self._ended.extend(rows)

    def propose(self, context: Tensor, count: int) -> Tensor:
        """Draft `count` tokens for each row. Return the context before each draft and after the last one."""
        contexts = [context]
        for _ in range(count):
            contexts.append(self._guess(self._table, self._factors, contexts[-1]))
        return torch.stack(contexts, dim=1)

    def learn(self, contexts: Tensor, tokens: Tensor, logprobs: Tensor, is_kept: Tensor) -> None:
        """Add the tokens that a step has kept. `contexts` is the result of `propose`."""
        self._insert(self._entries, contexts.flatten(0, 1), tokens.flatten(), logprobs.flatten(), is_kept.flatten())
        self._clock.add_(1)

    def _insert(self, entries: Callable[..., tuple[Tensor, Tensor]], *tokens: Tensor) -> None:
        self._table.scatter_reduce_(0, *entries(self._table, self._factors, self._clock, *tokens), "amax")

    def _prompt_hash(self, row: Row) -> int:
        if row not in self._prompts:
            self._prompts[row] = zlib.crc32(np.array(row.ids[: row.prompt_length]).tobytes()) % 2**_TOKEN_BITS
        return self._prompts[row]

    def _contexts(self, row: Row, start: int) -> Integers:
        """Return the context before each of `row.ids[start:]`, and the one after the last."""
        ids = np.maximum([0] * (CONTEXT - start) + row.ids[max(start - CONTEXT, 0) :], 0)
        windows = sliding_window_view(ids, CONTEXT)
        return np.concatenate([np.full((len(windows), 1), self._prompts[row]), windows], axis=1)


def shifted(context: Tensor, tokens: Tensor) -> Tensor:
    """Return the contexts that follow `context` and one more token for each row."""
    return torch.cat([context[:, :1], context[:, 2:], tokens[:, None]], dim=1)


def _places(table: Tensor, factors: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slot and the fingerprint of each lookup, as `[rows, lookups]`."""
    hashes = ((context[:, None] + 1) * factors).sum(-1)
    return hashes % len(table), hashes % (2**_FINGERPRINT_BITS - 19) + 1  # the modulus is a prime, and 0 means empty


def _guess(table: Tensor, factors: Tensor, context: Tensor) -> Tensor:
    slots, fingerprints = _places(table, factors, context)
    entries = table[slots]
    is_match = (entries >> _TOKEN_BITS) % 2**_FINGERPRINT_BITS == fingerprints
    ranks = torch.arange(len(factors), device=table.device) << _TOKEN_BITS
    best = ((entries % 2**_TOKEN_BITS + ranks) * is_match).amax(1)
    return shifted(context, torch.where(best > 0, best % 2**_TOKEN_BITS, context[:, -1]))


def _entries(
    table: Tensor, factors: Tensor, clock: Tensor, context: Tensor, tokens: Tensor, logprobs: Tensor, is_kept: Tensor
) -> tuple[Tensor, Tensor]:
    slots, fingerprints = _places(table, factors, context)
    priority = (clock + (logprobs.nan_to_num().exp() * _BONUS).long()).clamp(max=2**_PRIORITY_BITS - 1)
    entries = ((priority[:, None] << _FINGERPRINT_BITS) + fingerprints << _TOKEN_BITS) + tokens[:, None]
    return slots.flatten(), (entries * is_kept[:, None]).flatten()
