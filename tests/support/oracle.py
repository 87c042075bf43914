"""GRPO by its definitions: one sequence at a time, in plain loops. It shares no code with Umbel."""

import copy
import math
import statistics
from dataclasses import dataclass

import torch

from tests.support.models import naive_scores


@dataclass(eq=False)
class Episode:
    prompt: tuple
    completion: tuple
    mask: tuple
    finished: bool
    rewards: list
    sampler_logprobs: tuple | None = None
    advantage: float = 0.0
    scored: bool = True
    old: torch.Tensor | None = None
    ref: torch.Tensor | None = None
    born: int = 0


def deviation(values):
    values = [value for value in values if value is not None]
    return statistics.stdev(values) if len(values) > 1 else 0.0


def centered(values):
    present = [value for value in values if value is not None]
    return [None if value is None else value - statistics.mean(present) for value in values]


def divided(values, scale):
    return [None if value is None else value / scale for value in values]


def weighted_sum(rewards, weights):
    terms = [weight * reward for weight, reward in zip(weights, rewards, strict=True) if reward is not None]
    return sum(terms) if terms else None


def set_advantages(groups, c):
    weights = c.reward_weights or [1.0] * len(groups[0][0].rewards)
    episodes = [episode for group in groups for episode in group]
    if c.multi_objective_aggregation == "normalize_then_sum":
        totals = []
        for group in groups:
            columns = zip(*(episode.rewards for episode in group), strict=True)
            standard = [divided(centered(column), deviation(column) + 1e-4) for column in columns]
            totals += [weighted_sum(row, weights) for row in zip(*standard, strict=True)]
        advantages = divided(centered(totals), deviation(totals) + 1e-4)
    else:
        totals = [[weighted_sum(episode.rewards, weights) for episode in group] for group in groups]
        everything = [total for row in totals for total in row]
        advantages = []
        for row in totals:
            scale = {"group": deviation(row) + 1e-4, "batch": deviation(everything) + 1e-4, "none": 1}[c.scale_rewards]
            advantages += divided(centered(row), scale)
    for episode, advantage in zip(episodes, advantages, strict=True):
        episode.advantage, episode.scored = advantage or 0.0, advantage is not None


class Oracle:
    """Trains a copy of `model` by plain SGD on `rollouts`, each a list of groups of episodes."""

    def __init__(self, model, config, rollouts, reference=None, surrogate=None, advantages=set_advantages):
        self.model = copy.deepcopy(model).eval()
        self.reference = copy.deepcopy(reference or model).eval()
        self.c, self.rollouts = config, iter(rollouts)
        self.surrogate, self.set_advantages = surrogate or self.builtin_surrogate, advantages
        self.entropy_coef, self.entropy_is_low = config.entropy_coef, False
        self.losses, self.logs, self.group_of = [], [], {}

    def train(self):
        c, size = self.c, self.c.generation_batch_size // self.c.steps_per_generation
        waiting = []
        for step in range(c.max_steps):
            episodes = []
            for _ in range(c.gradient_accumulation_steps):
                waiting = waiting or self.next_rollout(step) * c.num_iterations
                episodes, waiting = episodes + waiting[:size], waiting[size:]
            self.model.zero_grad()
            loss = self.step_loss(episodes, step)
            loss.backward()
            self.losses.append(loss.item())
            with torch.no_grad():
                for parameter in self.model.parameters():
                    if parameter.grad is not None:
                        parameter -= c.learning_rate * parameter.grad
                if c.sync_ref_model and (step + 1) % c.ref_model_sync_steps == 0:
                    for ours, theirs in zip(self.reference.parameters(), self.model.parameters(), strict=True):
                        ours.copy_(c.ref_model_mixup_alpha * theirs + (1 - c.ref_model_mixup_alpha) * ours)
        return self

    def scores(self, model, episode):
        """Of the tokens that the policy wrote."""
        mask = torch.tensor(episode.mask, device=model.device)
        return [values[mask] for values in naive_scores(model, episode.prompt, episode.completion, self.c.temperature)]

    @torch.no_grad()
    def next_rollout(self, step):
        groups = next(self.rollouts)
        self.set_advantages(groups, self.c)
        for group in groups:
            for episode in group:
                self.group_of[episode], episode.born = group, step
                episode.old = self.scores(self.model, episode)[0]
                episode.ref = self.scores(self.reference, episode)[0] if self.c.beta else None
        return [episode for group in groups for episode in group]

    @torch.no_grad()
    def advantage(self, episode, step):
        c = self.c
        if not c.importance_weighted_advantages or episode.born == step or not episode.scored:
            return episode.advantage
        members = [member for member in self.group_of[episode] if member.scored]
        weights = []
        for member in members:
            log_ratio = self.scores(self.model, member)[0] - member.old
            weights.append(math.exp(log_ratio.sum() if c.importance_weight_level == "sequence" else log_ratio.mean()))
        if c.importance_weight_estimator == "unnormalized":
            rewards = {m: weighted_sum(m.rewards, c.reward_weights or [1.0] * len(m.rewards)) for m in members}
            terms = [min(w, c.importance_weight_clip_max) * rewards[m] for w, m in zip(weights, members, strict=True)]
            scale = deviation(terms) + 1e-4 if c.scale_rewards == "group" else 1
            return (rewards[episode] - statistics.mean(terms)) / scale if members[1:] else 0.0
        clip = c.importance_weight_clip or math.inf
        weights = [min(max(weight, 1 / clip), clip) for weight in weights]
        return episode.advantage - sum(w * m.advantage for w, m in zip(weights, members, strict=True)) / sum(weights)

    def is_filtered(self, episode, advantage):
        c = self.c
        if not c.gradient_filtering:
            return False
        whole_group = all(abs(member.advantage) <= c.gradient_filtering_threshold for member in self.group_of[episode])
        whole_group &= c.importance_weight_estimator != "unnormalized"
        return whole_group or bool((torch.as_tensor(advantage).abs() <= c.gradient_filtering_threshold).all())

    def sampler(self, episode):
        if episode.sampler_logprobs is None:
            return episode.old
        return episode.old.new_tensor(episode.sampler_logprobs)[torch.tensor(episode.mask)]

    def engine_correction(self, episode):
        c = self.c
        if not (c.use_vllm and c.vllm_importance_sampling_correction):
            return torch.ones(1, device=self.model.device)
        level, action = c.vllm_importance_sampling_mode.split("_")
        ratios = (episode.old - self.sampler(episode)).exp()
        ratios = ratios.prod(0, keepdim=True) if level == "sequence" else ratios
        low, high = c.vllm_importance_sampling_clip_min or 0, c.vllm_importance_sampling_clip_max or math.inf
        return ratios.clamp(low, high) if action == "truncate" else ratios * (ratios >= low) * (ratios <= high)

    def builtin_surrogate(self, logprobs, old, advantage):
        c = self.c
        ratio = (logprobs - old).exp()
        if c.importance_sampling_level == "sequence":
            ratio = (logprobs - old).mean().exp().expand(len(logprobs))
        if c.loss_type == "cispo":
            return -ratio.detach().clamp(max=c.epsilon_high or 5.0) * advantage * logprobs
        if c.loss_type == "sapo":
            tau = c.sapo_temperature_pos if advantage > 0 else c.sapo_temperature_neg
            return -(4 / tau) * torch.sigmoid(tau * (ratio - 1)) * advantage
        if c.loss_type == "vespo":
            weight = math.exp(min(max((logprobs - old).sum().item(), math.log(1e-8)), 20))
            k, lam = (c.vespo_k_pos, c.vespo_lambda_pos) if advantage >= 0 else (c.vespo_k_neg, c.vespo_lambda_neg)
            return -(weight**k * math.exp(lam * (1 - weight))) * advantage * logprobs
        clipped = ratio.clamp(1 - c.epsilon, 1 + (c.epsilon if c.epsilon_high is None else c.epsilon_high))
        return -torch.min(ratio.clamp(max=c.delta or math.inf) * advantage, clipped * advantage)

    def step_loss(self, episodes, step):
        c = self.c
        lengths = [0 if c.mask_truncated_completions and not e.finished else sum(e.mask) for e in episodes]
        advantages = [self.advantage(episode, step) for episode in episodes]
        live = [i for i, e in enumerate(episodes) if lengths[i] and not self.is_filtered(e, advantages[i])]
        scores = {i: self.scores(self.model, episodes[i]) for i in live}
        loss = torch.zeros((), requires_grad=True, device=self.model.device)
        self.logs.append({"kept": len(live) / len(episodes)})
        if not live:
            return loss

        entropies = torch.cat([entropy for _, entropy in scores.values()])
        floor = torch.quantile(entropies.detach().double(), 1 - c.top_entropy_quantile) * (1 - 1e-5)
        log_ratios, kls, corrections = [], [], []
        for i, (logprobs, entropy) in scores.items():
            episode, advantage = episodes[i], advantages[i]
            log_ratios.append(logprobs - episode.old)
            correction = self.engine_correction(episode)
            corrections.append(correction)
            if c.loss_type == "vespo":  # W is multiplied by it
                shift = correction.prod().clamp(min=1e-30).log() / len(logprobs)
                terms = self.surrogate(logprobs, episode.old - shift, advantage)
            else:
                terms = self.surrogate(logprobs, episode.old, advantage) * correction
            terms = terms * (entropy >= floor)
            limit = c.off_policy_mask_threshold
            if limit is not None and advantage < 0 and (self.sampler(episode) - logprobs).mean() > limit:
                terms = terms * 0
            if c.beta:
                gap = episode.ref - logprobs
                kls.append((gap.exp() - gap - 1) * (log_ratios[-1].exp() if c.use_bias_correction_kl else 1))
                terms = terms + c.beta * kls[-1]
            loss = loss + terms.sum() / self.denominator(i, lengths)
        self.logs[-1] |= {"entropy": entropies.mean().item(), "drift": torch.cat(log_ratios).abs().max().item()}
        self.logs[-1]["corrections"] = torch.cat(corrections)
        self.logs[-1] |= {"kl": torch.cat(kls).mean().item()} if kls else {}
        return loss - self.entropy_bonus(entropies[entropies >= floor], sum(lengths))

    def denominator(self, i, lengths):
        c, count = self.c, len(lengths)
        if c.loss_type == "bnpo":
            size = c.per_device_train_batch_size
            return count // size * sum(lengths[i // size * size :][:size])
        by_type = {"grpo": count * lengths[i], "sapo": count * lengths[i], "luspo": count}
        return (by_type | {"dr_grpo": count * c.max_completion_length}).get(c.loss_type, sum(lengths))

    def entropy_bonus(self, entropies, tokens):
        c = self.c
        mean = entropies.mean() if c.top_entropy_quantile < 1 else entropies.sum() / tokens
        if not c.use_adaptive_entropy:
            return c.entropy_coef * mean
        bonus = self.entropy_coef * mean if self.entropy_is_low else 0.0
        self.entropy_is_low = entropies.mean() <= c.entropy_target
        moved = self.entropy_coef + (c.entropy_coef_delta if self.entropy_is_low else -c.entropy_coef_delta)
        self.entropy_coef = min(max(moved, c.entropy_coef_min), c.entropy_coef_max)
        return bonus
