"""`AsyncGRPOTrainer`'s loss by its definition, with score centering and a replayed sampling mask."""

import math

import torch

from tests.support.models import naive_logits, relative_error
from tests.support.oracle import Oracle
from tests.support.training import episodes, samples_of, update


class CenteredOracle(Oracle):
    """Each episode has `listed`: for each token, the sampler's probability of each id that it reported."""

    def next_rollout(self, step):
        members = super().next_rollout(step)
        for episode in members:
            episode.old, episode.born = self.sampler(episode), None
        return members

    def distributions(self, model, episode):
        logits = naive_logits(model, episode.prompt, episode.completion) / self.c.temperature
        if self.c.top_k and self.c.sampling_mask_replay is not False:
            is_cut = [[n not in listed for n in range(logits.size(1))] for listed in episode.listed]
            logits = logits.masked_fill(torch.tensor(is_cut, device=logits.device), -1e9)
        return logits.log_softmax(-1)

    def scores(self, model, episode):
        table = self.distributions(model, episode)
        logprobs = table[range(len(table)), episode.completion]
        logprobs.of = table, episode.listed  # for `builtin_surrogate`
        return logprobs, -(table.exp() * table).sum(-1)

    def kept(self, ratio):
        return (ratio >= self.c.vllm_importance_sampling_clip_min) * (ratio <= self.c.vllm_importance_sampling_clip_max)

    def builtin_surrogate(self, logprobs, old, advantage):
        ratio = (logprobs - old).exp().detach()
        if not self.c.score_centering:
            return super().builtin_surrogate(logprobs, old, advantage) * self.kept(ratio)
        centers = []
        for row, q in zip(*logprobs.of, strict=True):
            p = {n: row[n].exp().item() for n in q}
            tail = self.kept(max(1 - sum(p.values()), 1e-6) / max(1 - sum(q.values()), 1e-6))
            centers.append(sum((self.kept(p[n] / q[n]) - tail) * p[n] * row[n] for n in q))
        return -advantage * (self.kept(ratio) * ratio * logprobs - torch.stack(centers))


def assert_matches_centered_oracle(trainer):
    rollouts = episodes(trainer.rollouts)
    samples = [sample for groups in trainer.rollouts for sample in samples_of(groups)]
    for sample, episode in zip(
        samples, (each for groups in rollouts for group in groups for each in group), strict=True
    ):
        rows = () if sample.completion.top is None else sample.completion.top
        episode.listed = [
            {int(n): math.exp(value) for n, value in zip(*row, strict=True) if value > -math.inf} for row in rows
        ]
    oracle = CenteredOracle(trainer.start, trainer.args, rollouts).train()
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 1e-4
