"""Forward passes without gradient: for the reference, the old policy, and a look ahead at the current one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from umbel.scoring import RowScore, Scorer
from umbel.trainers.base_config import BaseConfig
from umbel.types import Sample
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Stopwatch
from umbel.utils.models import inference


class SampleScores(NamedTuple):
    """One value for each completion token, on the CPU."""

    logprobs: Tensor
    entropy: Tensor
    row_scores: Tensor | None = None


@dataclass
class Passes:
    """Cuts samples into forward passes of bounded size, shared between the ranks."""

    args: BaseConfig
    ranks: Ranks
    stopwatch: Stopwatch
    autocast: Callable[[], AbstractContextManager[Any]]

    def cut(self, scorer: Scorer, samples: Sequence[Sample], rows: int) -> list[list[list[Sample]]]:
        """For each rank, its forward passes: each no larger than `rows` padded rows, unless the config sets a bound."""
        pairs = [sample.tokens for sample in samples]
        budget = self.args.max_tokens_per_microbatch or rows * max((pair.length for pair in pairs), default=0)
        shares = scorer.packer.pack(pairs, budget, self.ranks.size)
        return [[[samples[number] for number in numbers] for numbers in share] for share in shares]

    def score(
        self, scorer: Scorer, samples: Iterable[Sample], rows: int, row_score: RowScore | None = None
    ) -> dict[Sample, SampleScores]:
        """Every sample's scores, on every rank."""
        distinct = list(dict.fromkeys(samples))
        if not distinct:
            return {}
        mine = self.cut(scorer, distinct, rows)[self.ranks.rank]

        def score_mine() -> list[Any]:
            with inference(scorer.model), scorer.active(), self.autocast():
                results = [scorer.score([sample.tokens for sample in batch], row_score=row_score) for batch in mine]
            tables = [torch.stack([part for part in result if part is not None], dim=1) for result in results]
            return [
                row[:, : len(sample.completion.ids)].copy()
                for batch, table in zip(mine, tables, strict=True)
                for sample, row in zip(batch, table.cpu().numpy(), strict=True)
            ]

        with self.stopwatch.phase("scoring"):
            rows_of_all = self.ranks.gather(score_mine)
        return {sample: SampleScores(*torch.from_numpy(row)) for sample, row in zip(distinct, rows_of_all, strict=True)}
