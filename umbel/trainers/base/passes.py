"""Cutting samples into forward passes, and running those that need no gradient."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from umbel.modeling.sharding import is_sharded, reshard
from umbel.modeling.target import Target
from umbel.scoring import Reader, Scorer
from umbel.scoring.readers import logprobs_alone
from umbel.trainers.base.config import BaseConfig
from umbel.types import Sample, TokenPair
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Stopwatch
from umbel.utils.models import inference

T = TypeVar("T")

_ENOUGH_FOR_A_CPU = 1400  # tokens: a larger pass gains little speed there, and takes more memory
_FILLER = TokenPair(prompt=(0,), completion=(0,))


class SampleScores(NamedTuple):
    """What a reader returned for each completion token, on the CPU."""

    logprobs: Tensor
    entropy: Tensor
    row_scores: Tensor | None = None


def pairs_of(samples: Sequence[Sample]) -> list[TokenPair]:
    """A pass without samples still runs, on one token, to keep its rank in step with the others."""
    return [sample.tokens for sample in samples] or [_FILLER]


@dataclass
class Passes:
    """Forward passes of bounded size, shared between the ranks."""

    args: BaseConfig
    ranks: Ranks
    stopwatch: Stopwatch
    autocast: Callable[[], AbstractContextManager[Any]]
    target: Target

    def scorer(
        self, model: nn.Module, temperature: float = 1.0, fp32_head: bool = False, trains: bool = True
    ) -> Scorer:
        """Each rank cuts the step for all, so all must cut alike even if a probe was close on one."""
        made = Scorer(model, temperature, fp32_head, self.target, trains)
        made.packer = replace(made.packer, shares_prompts=all(self.ranks.gather(lambda: [made.shares_prompts])))
        return made

    def cut(self, scorer: Scorer, samples: Sequence[Sample], rows: int) -> list[list[list[Sample]]]:
        """For each rank, its forward passes: each no larger than `rows` padded rows, unless the config sets a bound."""
        pairs = [sample.tokens for sample in samples]
        budget = self.args.max_tokens_per_microbatch or rows * max((pair.length for pair in pairs), default=0)
        is_small = self.args.device.type == "cpu" and not self.args.max_tokens_per_microbatch
        shares = scorer.packer.pack(pairs, budget, self.ranks.size, _ENOUGH_FOR_A_CPU if is_small else None)
        return [[[samples[number] for number in numbers] for numbers in share] for share in shares]

    def mine(self, shares: list[list[list[T]]]) -> list[list[T]]:
        """This rank's passes, and then empty ones until it has as many as any other, and at least one."""
        own = shares[self.ranks.rank]
        return own + [[] for _ in range(max(1, *map(len, shares)) - len(own))]

    def score(
        self, scorer: Scorer, samples: Iterable[Sample], rows: int, read: Reader = logprobs_alone
    ) -> dict[Sample, SampleScores]:
        """Every sample's scores, on every rank."""
        distinct = list(dict.fromkeys(samples))
        if not distinct:
            return {}
        in_step = is_sharded(scorer.model)
        mine = [batch for batch in self.mine(self.cut(scorer, distinct, rows)) if batch or in_step]

        def score_mine() -> list[Any]:
            with inference(scorer.model), scorer.active(), self.autocast():
                results = [scorer.score(pairs_of(batch), read=read) for batch in mine]
            reshard(scorer.model)
            tables = [torch.stack([each.logprobs, each.entropy, *each.further], dim=1) for each in results]
            return [
                row[:, : len(sample.completion.ids)].copy()
                for batch, table in zip(mine, tables, strict=True)
                for sample, row in zip(batch, table.cpu().numpy(), strict=False)
            ]

        with self.stopwatch.phase("scoring"):
            # Ranks that wait for this one's weights cannot be told of its error, so it must end the launch.
            rows_of_all = self.ranks.gather(score_mine().copy if in_step else score_mine)
        return {sample: SampleScores(*torch.from_numpy(row)) for sample, row in zip(distinct, rows_of_all, strict=True)}
