"""Precomputing the reference's scores and caching them on disk, so that the model need not stay in memory."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from umbel.types import Sample, joined_keys
from umbel.utils.distributed import Ranks

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class PrecomputedReference:
    """The reference's total log-probabilities, computed in advance.

    They are looked up by a hash of the tokens, so they do not depend on the order of the rows.

    Args:
        identity: A description of everything except the tokens that determines the scores.
        batches: A function that yields every sample that will be looked up, in batches of bounded size. `fill` calls it
            up to twice.
    """

    def __init__(
        self, identity: str, batches: Callable[[], Iterable[list[Sample]]], folder: Path, ranks: Ranks
    ) -> None:
        self._identity, self._batches, self._folder, self._ranks = identity, batches, folder, ranks
        self._totals: dict[int, float] = {}

    def fill(self, score: Callable[[list[Sample]], list[float]]) -> None:
        """Read the totals of all samples from the cache.

        If it has no such file, compute the missing totals with `score`.
        """
        batches, ranks = self._batches, self._ranks
        digest = hashlib.blake2b(f"{FORMAT_VERSION} {self._identity}".encode(), digest_size=16)
        for batch in batches():
            digest.update(np.array(list(map(_key, batch))).tobytes())
        path = self._folder / f"{digest.hexdigest()}.safetensors"

        if stored := ranks.from_main(lambda: _read(path)):
            self._totals |= stored
            return
        for batch in batches():
            missing = [sample for sample in batch if _key(sample) not in self._totals]
            self.add(missing, score(missing) if missing else [])
        ranks.run(lambda: _write(path, self._totals) if ranks.is_main else None)

    def knows(self, samples: list[Sample]) -> bool:
        return all(_key(sample) in self._totals for sample in samples)

    def add(self, samples: list[Sample], values: list[float]) -> None:
        self._totals.update(zip(map(_key, samples), values, strict=True))

    def totals(self, samples: list[Sample]) -> list[float]:
        keys = list(map(_key, samples))
        for key, sample in zip(keys, samples, strict=True):
            if key not in self._totals:
                raise ValueError(
                    f"The reference has no precomputed score for row {sample.prompt.index}, and its model has been "
                    "freed. Pass these rows as `eval_dataset` when you build the trainer, or turn "
                    "`precompute_ref_log_probs` off."
                )
        return [self._totals[key] for key in keys]


def _key(sample: Sample) -> int:
    tokens: tuple[Any, ...] = sample.prompt.ids, sample.completion.ids, *(span.key for span in sample.prompt.images)
    if sample.forks or not sample.mask_array.all():
        tokens += sample.loss_mask, *(joined_keys(each).tolist() for each in sample.pairs)
    return int.from_bytes(hashlib.blake2b(repr(tokens).encode(), digest_size=8).digest(), signed=True)


def _read(path: Path) -> dict[int, float]:
    if not path.exists():
        return {}
    try:
        with safe_open(path, "pt") as stored:
            return dict(zip(stored.get_tensor("keys").tolist(), stored.get_tensor("totals").tolist(), strict=True))
    except SafetensorError as error:
        logger.warning("Computing the reference's scores again, because %s cannot be read: %s", path, error)
        return {}


def _write(path: Path, totals: dict[int, float]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {"keys": torch.tensor(list(totals), dtype=torch.int64), "totals": torch.tensor(list(totals.values()))}
    save_file(tensors, partial := path.with_suffix(f".{os.getpid()}.partial"), {"format_version": str(FORMAT_VERSION)})
    partial.replace(path)
