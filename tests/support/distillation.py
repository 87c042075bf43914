"""Small MiniLLM runs, and MiniLLM by its definition: one token at a time."""

import copy

import pytest
import torch

from tests.support.models import naive_logits, relative_error, tiny_model
from tests.support.oracle import Oracle, set_advantages
from tests.support.training import episodes, logged, make_trainer, update
from umbel import MiniLLMConfig, MiniLLMTrainer


def tiny_teacher(name="qwen2", **options):
    return tiny_model(name, seed=5, hidden_size=48, **options)


def make_distiller(teacher=None, kind=MiniLLMTrainer, rewards=None, **options):
    teacher = tiny_teacher() if teacher is None else teacher

    def build(model, *arguments, **keywords):
        return kind(model, teacher, *arguments, **keywords)

    return make_trainer(build, rewards=rewards, config=MiniLLMConfig, **options)


def distil(*arguments, **options):
    trainer = make_distiller(*arguments, **options)
    trainer.train()
    return trainer


def naive_returns(rewards, gamma, offset, normalized):
    def at(t):
        total = sum(gamma ** (k - t) * rewards[k] for k in range(t + offset, len(rewards)))
        return total / sum(gamma ** (k - t) for k in range(t, len(rewards))) if normalized else total

    return [at(t) for t in range(len(rewards))]


class DistillationOracle(Oracle):
    """For the 'dapo' and 'grpo' reductions. `texts` are the token ids of each step's plain texts."""

    def __init__(self, student, teacher, config, rollouts, texts=None):
        advantages = set_advantages if rollouts[0][0][0].rewards else lambda *_: None
        super().__init__(student, config, rollouts, advantages=advantages)
        self.teacher, self.texts, self.students, self.kls = teacher, texts, {}, []

    def next_rollout(self, step):
        self.students[step] = copy.deepcopy(self.model)
        return super().next_rollout(step)

    def shared(self, model, episode, temperature):
        ids = min(each.config.get_text_config().vocab_size for each in (self.model, self.teacher))
        logits = naive_logits(model, episode.prompt, episode.completion)[torch.tensor(episode.mask), :ids]
        return (logits / temperature).log_softmax(-1)

    def step_loss(self, episodes, step):
        c, loss, kls = self.c, 0, []
        lengths = [sum(episode.mask) for episode in episodes]
        for i, episode in enumerate(episodes):
            if not lengths[i]:
                continue
            chosen = (
                range(lengths[i]),
                [token for token, own in zip(episode.completion, episode.mask, strict=True) if own],
            )
            q, p = (self.shared(model, episode, c.kd_temperature) for model in (self.model, self.teacher))
            rater = self.model if c.on_policy_logq else self.students[episode.born]
            rewards = (p[chosen] - self.shared(rater, episode, c.kd_temperature)[chosen]).tolist()
            returns = naive_returns(rewards, c.gamma, c.single_step_decomposition, c.length_normalization)
            advantage = episode.advantage + torch.tensor(returns, device=q.device) * c.rkl_advantage
            terms = self.builtin_surrogate(self.scores(self.model, episode)[0], episode.old, advantage)
            kls.append((q.exp() * (q - p.detach())).sum(-1))
            terms = terms + kls[-1] * c.single_step_decomposition
            if alpha := c.teacher_mixed_alpha:
                taught = self.shared(self.teacher, episode, c.temperature)[chosen].detach().exp()
                terms = terms * episode.old.exp() / (alpha * taught + (1 - alpha) * episode.old.exp())
            loss = loss + terms.sum() / self.denominator(i, lengths)
        self.kls.append(torch.cat(kls).mean().item())
        if self.texts:
            logits = torch.cat([naive_logits(self.model, ids[:1], ids[1:]) for ids in self.texts[step]])
            targets = torch.tensor([token for ids in self.texts[step] for token in ids[1:]])
            loss = loss + c.pretrain_loss_coef * torch.nn.functional.cross_entropy(logits, targets)
        return loss

    def scores(self, model, episode):
        return super().scores(model, episode) if episode.completion else [torch.zeros(0)] * 2


def assert_distils_as_oracle(trainer, texts=None, **prompts):
    oracle = DistillationOracle(
        trainer.start, trainer.teacher_model, trainer.args, episodes(trainer.rollouts, **prompts), texts
    ).train()
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 1e-4
    assert logged(trainer, "loss") == pytest.approx(oracle.losses, rel=1e-3, abs=2e-5)
    assert logged(trainer, "minillm/reverse_kl") == pytest.approx(oracle.kls, rel=1e-3)
