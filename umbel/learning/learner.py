"""Cutting samples into packs, and running them through the policy, the reference or the teacher."""

import logging
import traceback
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Literal, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from umbel.config.base import BaseConfig
from umbel.config.options import require_choice
from umbel.learning.memory import MemoryPlan
from umbel.learning.pack import Pack, Scores, check_reads, check_tokens, masked
from umbel.learning.parallelism import Parallelism
from umbel.learning.reading import Reading
from umbel.learning.reference import Reference
from umbel.learning.teacher import Teacher
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.own_heads import own_heads
from umbel.modeling.sharding import reshard
from umbel.modeling.traits import context_length
from umbel.modeling.vision import Vision
from umbel.scoring import Packer, RowScore, Scorer
from umbel.scoring.packing import Size
from umbel.scoring.scorer import as_rows
from umbel.types import Sample, spread
from umbel.utils.distributed import DeferredFailure
from umbel.utils.metrics import Stopwatch
from umbel.utils.models import base_model, inference, vocabulary_size

logger = logging.getLogger(__name__)

T = TypeVar("T")
Units: TypeAlias = list[list[Sample]]
Role: TypeAlias = Literal["policy", "reference", "teacher"]

_ENOUGH_FOR_A_CPU = 1400  # tokens: a larger pack gains little speed there, and takes more memory
_REMEDIES = {
    "reference": "Build it with `beta` above 0, or set `needs_reference = True` on its class.",
    "teacher": "Pass `teacher_model` to the trainer.",
}


class Learner:
    """Each rank works on samples of its own.

    Attributes:
        failure: Holds the errors of packs' losses until every rank has run its backward passes.
    """

    def __init__(
        self,
        policy: nn.Module,
        reference: Reference | None,
        teacher: Teacher | None,
        args: BaseConfig,
        parallelism: Parallelism,
        memory: MemoryPlan,
        stopwatch: Stopwatch,
        vision: Vision | None,
    ) -> None:
        self.policy = parallelism.scorer(policy, trains=True, vision=vision)
        self.reference, self.teacher, self.vision = reference, teacher, vision
        self.args, self.parallelism, self.ranks, self.stopwatch = args, parallelism, parallelism.ranks, stopwatch
        self.memory, self.failure = memory, DeferredFailure(self.ranks)
        # Ranks must divide work alike, even if a proof was close on one.
        self._common_packer = Packer(all(self.ranks.gather(lambda: [self.policy.shares_prompts])))
        self._batch_size: int | None = None
        self._batch_size_binds = False
        self._is_in_loss = False

    @property
    def fast_paths(self) -> FastPaths:
        named = [self.reference.scorer.fast_paths.of("reference")] if self.reference else []
        named += [self.teacher.fast_paths] if self.teacher else []
        return FastPaths({name: path for paths in (self.policy.fast_paths, *named) for name, path in paths.items()})

    def scorer(self, role: Role) -> Scorer:
        require_choice("model", role, ("policy", "reference", "teacher"))
        if role == "policy":
            return self.policy
        if (holder := self.reference if role == "reference" else self.teacher) is None:
            raise ValueError(f"This trainer has no {role}. {_REMEDIES[role]}")
        return holder.scorer

    def free_reference(self) -> None:
        self.reference = None

    def check(self, samples: list[Sample], role: Role, read: Collection[str]) -> None:
        """Raise unless each model that would read `samples` can."""
        image_token = self.vision.token if self.vision else None
        for model in (self.scorer(each).model for each in ([role, "teacher"] if "teacher" in read else [role])):
            check_tokens(samples, vocabulary_size(model), context_length(base_model(model)), image_token)

    # Dividing work

    @contextmanager
    def sized(self, batch_size: int, binds: bool = False) -> Iterator[None]:
        """Use this batch size to bound a pack if the memory plan does not, or in any case if it `binds`."""
        previous = self._batch_size, self._batch_size_binds
        self._batch_size, self._batch_size_binds = batch_size, binds
        try:
            yield
        finally:
            self._batch_size, self._batch_size_binds = previous

    def shares(self, units: list[T], sizes: Iterable[Iterable[Size]]) -> list[list[T]]:
        """For each rank, its part of `units`, which all ranks know by their `sizes`."""
        shares = self._common_packer.share(list(sizes), self.ranks.size)
        return [[units[number] for number in share] for share in shares]

    def mine(self, units: list[list[Sample]]) -> list[list[Sample]]:
        """This rank's part of units that every rank holds."""
        sizes = ([Size.of(each) for sample in unit for each in sample.pairs] for unit in units)
        return self.shares(units, sizes)[self.ranks.rank]

    def cut(self, units: Units, role: Role = "policy", read: Collection[str] = ()) -> list[Units]:
        """Return the units of each pack."""
        args, scorers = self.args, [self.scorer(role)]
        scorers += self.teacher.scorers.values() if self.teacher and "teacher" in read else ()
        packer = reduce(Packer.combined_with, (scorer.packer for scorer in scorers))
        sequences = [[each for sample in unit for each in sample.pairs] for unit in units]
        longest = max((each.length for unit in sequences for each in unit), default=0)
        padded = (self._batch_size or args.per_device_train_batch_size) * max(longest, args.row_length)
        planned = self.memory.pack_tokens or padded
        # The plan counts neither whole logits nor attention masks, so with those a pack stays within a padded batch.
        is_lean = all(scorer.chunks_head and scorer.attends_in_linear_memory for scorer in scorers)
        planned = planned if is_lean and not self._batch_size_binds else min(planned, padded)
        budget = args.max_tokens_per_microbatch or planned
        is_small = args.device.type == "cpu" and not args.max_tokens_per_microbatch
        budget, enough = min(budget, self.memory.ceiling or budget), _ENOUGH_FOR_A_CPU if is_small else None
        return [[units[number] for number in numbers] for numbers in packer.cut(sequences, budget, enough)]

    def in_step(self, packs: list[Units], blank: Pack) -> list[Pack]:
        """Packs like `blank`, and then empty ones until this rank has as many as any other, and at least one."""
        return [blank.holding(units) for units in self._padded(packs) or [[]]]

    def tokens(self, samples: Iterable[Sample]) -> int:
        sequences = [each for sample in samples for each in sample.pairs]
        return self.policy.packer.tokens(sequences) if sequences else 0

    def halve_after(self, error: torch.OutOfMemoryError, units: Units) -> None:
        """Bound all further packs by half of the one that ran out of memory, or raise if it cannot be split."""
        traceback.clear_frames(error.__traceback__)  # they hold the pass's activations
        tokens = self.tokens(chain(*units))
        if len(units) < 2:
            error.add_note(
                f"A single sample or unit of {tokens:,} tokens does not fit on the GPU. Lower `max_completion_length` "
                f"or `max_length`, or train an adapter on 4-bit weights. The memory plan was:\n{self.memory}"
            )
            raise error
        # A reference or a teacher may count a pack's tokens differently, so make sure that the bound falls.
        self.memory.ceiling = max(min(tokens, self.memory.ceiling or tokens) // 2, 1)
        logger.warning(
            "A pack of %d tokens ran out of memory. It runs again in smaller packs, and from now on a pack has at most "
            "%d tokens.",
            *(tokens, self.memory.ceiling),
        )

    def _padded(self, packs: list[Units]) -> list[Units]:
        return packs + [[] for _ in range(max(self.ranks.gather(lambda: [len(packs)])) - len(packs))]

    # Running it

    def loss(self, pack: Pack, wrapped: nn.Module) -> Tensor:
        """Call it, and run its backward pass, while `policy` is active."""
        reading = replace(self._reading("policy", [*pack.read, "heads"], pack.temperature), beta=pack.beta)
        with self.parallelism.autocast():
            named = reading(self.policy, pack.samples, wrapped)
        router_loss = named.pop("router_loss", None)
        # Every pack reaches every parameter, whatever its loss does, so that each rank's backward pass is the same.
        reached = [each.sum() for name, each in named.items() if name == "logprobs" or name.startswith("heads/")]
        loss = torch.stack(reached).sum() * 0
        if pack.samples:
            tables = as_rows(list(named.values()), [sample.completion.length for sample in pack.samples])
            mask = spread(pack.samples, [sample.mask_array for sample in pack.samples], loss.device).bool()
            is_retried = self.parallelism.survives_lack_of_memory
            with self.failure.deferred(but=(torch.OutOfMemoryError,) if is_retried else ()):
                loss = loss + self._own_loss(pack, Scores.of(dict(zip(named, tables, strict=True)), mask, router_loss))
        return loss

    def _own_loss(self, pack: Pack, scores: Scores) -> Tensor:
        self._is_in_loss = True
        try:
            loss = pack.loss(pack.samples, scores)
        finally:
            self._is_in_loss = False
        if not isinstance(loss, Tensor) or loss.dim():
            raise ValueError(f"A pack's loss returned {loss!r:.80}. Return its part of the step's loss, as a scalar.")
        return loss

    def score(
        self,
        samples: list[Sample],
        role: Role = "policy",
        read: Collection[str] = (),
        temperature: float | None = None,
        vocabulary: int | None = None,
        row_score: RowScore | None = None,
    ) -> list[dict[str, Tensor]]:
        """Each sample's values by name, without gradient and on the CPU. Under sharding, every rank must call this."""
        scorer, in_step = self.scorer(role), self.parallelism.shards_weights
        reading = replace(self._reading(role, read, temperature), vocabulary=vocabulary, row_score=row_score)
        if in_step and self._is_in_loss:
            raise RuntimeError(
                "A sharded model cannot score from within a loss, which not all ranks run equally often. Score in an "
                "earlier hook, such as `compute_rewards`, and keep the result in `sample.extras`."
            )
        packs = self.cut([[sample] for sample in dict.fromkeys(samples)], role, read)
        if not (packs := self._padded(packs) if in_step else packs):
            return []
        with (
            self.stopwatch.phase("scoring"),
            self.ranks.sharing_weights() if in_step else nullcontext(),
            self.reference.swapped_in() if self.reference and role == "reference" else nullcontext(),
        ):
            results, waiting = [], deque(packs)
            with inference(scorer.model), scorer.active(), self.parallelism.autocast():
                while waiting:
                    try:
                        results.append((pack := list(chain(*waiting[0])), reading(scorer, pack)))
                        waiting.popleft()
                    except torch.OutOfMemoryError as error:
                        if in_step:
                            raise
                        self.halve_after(error, waiting[0])
                        waiting = deque(self.cut(list(chain(*waiting)), role, read))
            reshard(scorer.model)
            scores = dict(pair for each in results for pair in _for_each_sample(*each))
        return [scores[sample] for sample in samples]

    def score_reference(self, samples: Iterable[Sample]) -> None:
        """Set `ref_logprobs` wherever it is missing."""
        missing = [sample for sample in samples if sample.ref_logprobs is None]
        for sample, scores in zip(missing, self.score(missing, "reference"), strict=True):
            sample.ref_logprobs = scores["logprobs"]

    def _reading(self, role: Role, read: Collection[str], temperature: float | None) -> Reading:
        check_reads(read)
        if role != "policy" and {"heads", "teacher"} & set(read):
            raise ValueError(f"Only the policy has 'heads' and a 'teacher' to read, not the {role}. Leave those out.")
        if "teacher" in read:
            self.scorer("teacher")
        if role == "teacher" and self.teacher and len(self.teacher.scorers) > 1:
            raise ValueError("There are several teachers. Score under the policy, with `read=('teacher',)`.")
        usual = self.args.teacher_temperature if role == "teacher" else self.args.scoring_temperature
        return Reading(
            read,
            temperature or usual,
            teacher=self.teacher if "teacher" in read else None,
            teacher_temperature=self.args.teacher_temperature,
            heads=own_heads(self.policy.model) if "heads" in read else {},
        )


def _for_each_sample(samples: list[Sample], named: dict[str, Tensor]) -> Iterator[tuple[Sample, dict[str, Tensor]]]:
    lengths = [sample.completion.length for sample in samples]
    parts = {name: each.cpu().split(lengths) for name, each in named.items()} if samples else {}
    for number, sample in enumerate(samples):
        mask = torch.tensor(sample.mask_array)
        yield sample, {name: masked(each[number], mask) for name, each in parts.items()}
