"""Running one forward pass and computing the requested fields of `Scores`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from umbel.arrays import joined_top
from umbel.kernels.bitmasks import AllowedTokens
from umbel.learning.teacher import FILLER, TEACHER_ID, Teacher
from umbel.losses import Head, chunked_divergence
from umbel.losses.head import HeadScores, score_head, score_with_others
from umbel.modeling.own_heads import run_head
from umbel.scoring import RowScore, Scorer
from umbel.scoring.readers import row_scores
from umbel.tree import Integers
from umbel.types import Sample
from umbel.utils.classifiers import HEAD
from umbel.utils.context_group import ContextGroup
from umbel.utils.metrics import Metrics
from umbel.utils.tensors import index_tensor


@dataclass(frozen=True)
class Reading:
    """The values to compute in a forward pass.

    Attributes:
        names: The names of the fields of `Scores` to compute.
        vocabulary: Normalize over only the token ids below this number.
        row_score: A function to apply to each token's logits. Its results are returned as "row_scores".
        teacher: The teacher to compare with, if any.
        heads: The modules to run on the hidden states.
        beta: Selects the divergence from the teacher, as in `Pack`.
        replays_mask: Whether to normalize over the tokens in `Completion.top`, which the sampler's filters kept.
    """

    names: Collection[str]
    temperature: float
    vocabulary: int | None = None
    row_score: RowScore | None = None
    teacher: Teacher | None = None
    teacher_temperature: float = 1.0
    heads: Mapping[str, nn.Module] = field(default_factory=dict)
    beta: float = 1.0
    replays_mask: bool = False

    def __call__(
        self, scorer: Scorer, samples: list[Sample], wrapped: nn.Module | None = None, metrics: Metrics | None = None
    ) -> dict[str, Tensor]:
        """Run the pass, and return each value as one flat tensor over the completion tokens of all `samples`.

        The pass runs even without samples, because other ranks may be waiting in its collectives. Under context
        parallelism, it covers the samples of the whole group, and each rank gets the values of its own.
        Routing replay logs to `metrics`, if they are given.
        """
        group = scorer.group
        held = group.gather(list(map(_stripped, samples)) if group.size > 1 else samples)
        everyone = list(chain(*held))
        placed = [(each, sample) for sample in everyone for each in sample.pairs if len(each.completion)]
        fed = [each for each, _ in placed] or [FILLER]
        # The head skips masked tokens, whose values would be zeroed. It needs at least one to keep the ranks in sync.
        read = np.flatnonzero(np.concatenate([[], *(sample.mask_array for sample in everyone)]))
        parts = np.array_split(read, group.size)
        tokens = [each if len(each) else np.zeros(1, int) for each in parts]
        teacher_heads = []
        if self.teacher:
            teacher_heads = self.teacher.heads(fed, [sample for _, sample in placed], tokens, self.teacher_temperature)
        names: list[str] = []

        def listed(named: dict[str, Tensor]) -> list[Tensor]:
            names.extend(named)
            return list(named.values())

        def read_head(head: Head, targets: Tensor, _: object) -> list[Tensor]:
            if scorer.classifies:
                return listed({"logprobs": head.hidden.new_zeros(len(targets)), f"heads/{HEAD}": head.hidden})
            head = _with_grammar_masks(head, everyone, tokens[group.rank]) if placed else head
            rows = {"row_scores": row_scores(self.row_score, head, fed, tokens[group.rank])} if self.row_score else {}
            is_needed = bool(placed) and (self.replays_mask or "top_logprobs" in self.names)
            top = (
                joined_top([(each.completion.top, each.completion.length) for each in everyone]) if is_needed else None
            )
            own_top = None if top is None else top[tokens[group.rank]]
            return listed(self._of_head(head, targets, teacher_heads, own_top) | rows)

        def read_hidden(hidden: Tensor) -> list[Tensor]:
            heads = {f"heads/{name}": run_head(head, hidden) for name, head in self.heads.items()}
            return listed(heads | ({"hidden_states": hidden.float()} if "hidden_states" in self.names else {}))

        needs_hidden = bool(self.heads) or "hidden_states" in self.names
        balances = "router_loss" in self.names and bool(placed)
        values = scorer.at(self.temperature).run(
            fed, read_head, wrapped, balances, read_hidden if needs_hidden else None, tokens
        )
        if scorer.replay and metrics and placed:
            scorer.replay.log(metrics)
        lengths = [sum(sample.completion.length for sample in each) for each in held]
        named = dict(zip(names, _for_owner(group, values[: len(names)], parts, lengths), strict=True))
        return named | ({"router_loss": values[-1]} if balances else {})

    def _of_head(
        self, head: Head, targets: Tensor, teacher_heads: list[tuple[Head, Tensor]], top: NDArray[Any] | None
    ) -> dict[str, Tensor]:
        head, named, own = head.at(self.temperature, self.vocabulary), {}, None
        if teacher_heads:
            both = self._compared(head.at(self.teacher_temperature), targets, teacher_heads)
            named["teacher/logprobs"], named["teacher/student_logprobs"] = both.teacher_logprobs, both.logprobs
            named["teacher/reverse_kl"], named["divergence"] = both.reverse_kl, both.divergence
            shares_all_ids = head.vocabulary <= teacher_heads[0][0].vocabulary
            is_same_view = self.temperature == self.teacher_temperature and shares_all_ids
            own = both if is_same_view and "mean_logits" not in self.names else None
        wanted = {name: name in self.names for name in ("entropy", "mean_logits", "is_top")}
        options: dict[str, Any] = {"entropy": wanted["entropy"], "mean_logits": wanted["mean_logits"]}
        if top is None:
            own = own or score_head(head, targets, **options)
        else:
            own, of_top = self._with_top(head, targets, top, options)
            named |= {"top_logprobs": of_top} if "top_logprobs" in self.names else {}
        return {"logprobs": own.logprobs} | {name: getattr(own, name) for name in wanted if wanted[name]} | named

    def _with_top(
        self, head: Head, targets: Tensor, top: NDArray[Any], options: dict[str, Any]
    ) -> tuple[HeadScores, Tensor]:
        """Return the targets' scores, and the log-probabilities of the sampler's likeliest tokens."""
        ids, is_listed = (index_tensor(each, targets.device) for each in (top["ids"], np.isfinite(top["logprobs"])))
        own, gaps = score_with_others(head, targets, ids, **options)
        if self.replays_mask:
            # The target always counts. If logits tie, vLLM may sample a token that it does not list.
            rivals = gaps.masked_fill((is_listed == 0) | (ids == targets[:, None]), -torch.inf)
            own = own._replace(
                logprobs=torch.where(is_listed.any(-1), -F.pad(rivals, (1, 0)).logsumexp(-1), own.logprobs)
            )
        return own, own.logprobs[:, None] + gaps

    def _compared(self, head: Head, targets: Tensor, teacher_heads: list[tuple[Head, Tensor]]) -> HeadScores:
        if len(teacher_heads) == 1:
            return chunked_divergence(head, teacher_heads[0][0], targets, self.beta)
        parts = [
            chunked_divergence(head.of(indices), teacher_head, targets[indices], self.beta)
            for teacher_head, indices in teacher_heads
        ]
        order = torch.cat([indices for _, indices in teacher_heads]).argsort()
        return HeadScores(*(torch.cat(column)[order] for column in zip(*parts, strict=True)))


def _stripped(sample: Sample) -> Sample:
    """Return a copy with only what a forward pass reads, to send to other ranks."""
    prompt = replace(sample.prompt, row={TEACHER_ID: sample.prompt.row.get(TEACHER_ID)})
    return Sample(prompt, replace(sample.completion, logprobs=None), sample.mask_array, forks=sample.forks)


def _for_owner(
    group: ContextGroup, values: Sequence[Tensor], parts: list[Integers], lengths: list[int]
) -> list[Tensor]:
    """Return each of `values` for all the tokens of this rank's samples, with 0 for those that no rank has read.

    Args:
        parts: The indices of the tokens that each rank has read.
        lengths: The number of completion tokens in each rank's samples.
    """
    read, starts = np.concatenate(parts), np.cumsum([0, *lengths])
    owned = [np.arange(*ends) for ends in pairwise(np.searchsorted(read, starts))]
    if group.size > 1:
        # With one exchange, every rank runs the same backward pass, whichever values its loss uses.
        columns = [each.reshape(len(each), -1) for each in values]
        fetched = group.fetch(torch.cat(columns, dim=1), list(map(len, parts)), owned)
        columns = fetched.split([each.size(1) for each in columns], dim=1)
        values = [new.reshape(len(new), *old.shape[1:]) for new, old in zip(columns, values, strict=True)]
    indices, length = read[owned[group.rank]] - starts[group.rank], lengths[group.rank]
    if len(indices) == length:
        return [each[:length] for each in values]
    places = index_tensor(indices, values[0].device)
    return [
        each.new_zeros(length, *each.shape[1:]).index_copy(0, places.to(each.device), each[: len(places)])
        for each in values
    ]


def _with_grammar_masks(head: Head, samples: list[Sample], tokens: Integers) -> Head:
    """Restrict the head to the ids that the sampler could choose from, for the tokens sampled under a grammar."""
    completions = [sample.completion for sample in samples]
    if all(each.allowed is None for each in completions):
        return head
    masks = np.concatenate(
        [np.full(each.length, None) if each.allowed is None else each.allowed for each in completions]
    )
    return replace(head, allowed=AllowedTokens.of(masks[tokens].tolist(), head.vocabulary, head.hidden.device))
