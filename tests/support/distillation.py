"""Small runs of MiniLLM and of Distillation, and each by its definition: one token at a time."""

import copy
import itertools
import math

import pytest
import torch

from tests.support.models import flat, naive_logits, relative_error, tiny_model, tiny_tokenizer
from tests.support.oracle import Oracle, set_advantages
from tests.support.training import ROWS, episodes, logged, make_trainer, samples_of, update
from umbel import DistillationConfig, DistillationTrainer, MiniLLMConfig, MiniLLMTrainer
from umbel.losses import LogitTransform
from umbel.losses.distillation import chunked_divergence

HINTED = [row | {"hinted": f"{row['prompt'][4:]} is it so {row['prompt']}"} for row in ROWS]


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


def make_distillation(model=None, rows=ROWS, extra=None, teacher=None, **options):
    """With a dict of teachers, the rows take turns among them."""
    teacher = tiny_teacher() if teacher is None else teacher
    if isinstance(teacher, dict) and rows is ROWS:
        rows = [row | {"teacher_id": name} for row, name in zip(ROWS, itertools.cycle(teacher))]

    def build(model, rewards, config, rows, **keywords):
        return DistillationTrainer(model, teacher, config, rows, reward_funcs=rewards, **keywords)

    options = {"rewards": None, "num_generations": 1} | options
    return make_trainer(build, model, rows=rows, extra=extra, config=DistillationConfig, **options)


def train_distillation(*arguments, **options):
    trainer = make_distillation(*arguments, **options)
    trainer.train()
    return trainer


def naive_divergence(logq, logp, beta):
    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return kl(logq, logp) if beta else kl(logp, logq)
    mixture = torch.logaddexp(logp + math.log(beta), logq + math.log(1 - beta))
    return beta * kl(logp, mixture) + (1 - beta) * kl(logq, mixture)


def divergence_errors(kind, beta, chunk_size, softcap=None, from_logits=False, barred=None):
    """Of a head's divergence, and of the gradient of a mix of it and the log-probabilities, against float64."""
    generator = torch.Generator().manual_seed(chunk_size)
    sizes = (7, 5), (40, 5), (40,), (7, 9), (37, 9), (2, 7)
    hidden, weight, bias, *taught, mix = (torch.randn(size, generator=generator) for size in sizes)
    inputs, targets = [each.requires_grad_() for each in (hidden, weight, bias)], torch.arange(7) + 25
    kept = torch.tensor([number for number in range(37) if number != barred])

    logits = hidden @ weight.T + bias
    logq = ((logits if softcap is None else softcap * (logits / softcap).tanh()) / 2).double()[:, kept].log_softmax(-1)
    logp = (taught[0] @ taught[1].T / 4).double()[:, kept].log_softmax(-1)
    parts = (logits, None, None) if from_logits else inputs
    student = kind(*parts, LogitTransform(1.0, softcap, 2.0), barred)
    teacher = kind(*taught, None, LogitTransform(0.5, temperature=2.0), barred)
    ours = chunked_divergence(student, teacher, targets, beta, chunk_size)

    def results(divergence, logprobs):
        losses = (divergence * mix[0]).sum(), (divergence * mix[0] + logprobs * mix[1]).sum()
        return [divergence], *(torch.autograd.grad(loss, inputs, retain_graph=True) for loss in losses)

    naive = results(naive_divergence(logq, logp, beta), logq[range(7), torch.searchsorted(kept, targets)])
    pairs = zip(results(ours.divergence, ours.logprobs), naive, strict=True)
    return [relative_error(flat(found), flat(expected)) for found, expected in pairs]


class DivergenceOracle(Oracle):
    """`teacher_of` maps each episode to its teacher."""

    def __init__(self, student, teacher_of, config, rollouts):
        super().__init__(student, config, rollouts, advantages=lambda *_: None)
        self.teacher_of = teacher_of
        self.ids = min(each.config.get_text_config().vocab_size for each in (student, *teacher_of.values()))

    def scores(self, model, episode):
        return None, None

    def distribution(self, model, episode):
        logits = naive_logits(model, episode.prompt, episode.completion)[torch.tensor(episode.mask), : self.ids]
        return (logits / self.c.temperature).log_softmax(-1)

    def step_loss(self, episodes, step):
        lengths = [0 if self.c.mask_truncated_completions and not e.finished else sum(e.mask) for e in episodes]
        loss = 0
        for i, episode in enumerate(episodes):
            if lengths[i]:
                logq, logp = (self.distribution(each, episode) for each in (self.model, self.teacher_of[episode]))
                loss = loss + naive_divergence(logq, logp.detach(), self.c.beta).sum() / self.denominator(i, lengths)
        return loss


def assert_matches_divergence_oracle(trainer, **prompts):
    rollouts, teacher = episodes(trainer.rollouts, **prompts), trainer.teacher_model
    samples = [sample for groups in trainer.rollouts for sample in samples_of(groups)]
    chosen = [teacher[each.prompt.row["teacher_id"]] if isinstance(teacher, dict) else teacher for each in samples]
    teacher_of = dict(zip((each for groups in rollouts for group in groups for each in group), chosen, strict=True))
    oracle = DivergenceOracle(trainer.start, teacher_of, trainer.args, rollouts).train()
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 1e-4
    assert logged(trainer, "loss") == pytest.approx(oracle.losses, rel=1e-3, abs=2e-5)


def make_self_distillation(model=None, rows=HINTED, extra=None, **options):
    def build(model, _rewards, config, rows, **keywords):
        return DistillationTrainer(model, args=config, train_dataset=rows, **keywords)

    options = {"num_generations": 1, "teacher_prompt_column": "hinted", "learning_rate": 0.1} | options
    return make_trainer(build, model, rows=rows, extra=extra, config=DistillationConfig, **options)


def assert_matches_self_distillation_oracle(trainer, teacher_prompt_of=None, prompt_of=lambda each: each.prompt.ids):
    """Each step has its own rollout. The teacher is a moving average, which is the student at a decay of 0."""
    c, student, teacher, losses = trainer.args, copy.deepcopy(trainer.start), copy.deepcopy(trainer.start).eval(), []
    hinted = teacher_prompt_of or (lambda each: tiny_tokenizer().encode(HINTED[each.prompt.index]["hinted"]))
    for groups in trainer.rollouts:
        terms = []
        for sample in samples_of(groups):
            logq, logp = (
                (naive_logits(model, prompt(sample), sample.completion.ids) / c.temperature).log_softmax(-1)
                for model, prompt in ((student, prompt_of), (teacher, hinted))
            )
            possible = logq[0].isfinite()  # A model that reads images never writes the image token.
            terms.append(naive_divergence(logq[:, possible], logp[:, possible].detach(), c.beta))
        student.zero_grad()
        (loss := torch.cat(terms).mean()).backward()
        losses.append(loss.item())
        with torch.no_grad():
            for ours, average in zip(student.parameters(), teacher.parameters(), strict=True):
                if ours.grad is not None:
                    ours -= c.learning_rate * ours.grad
                    average.copy_(c.teacher_ema_decay * average + (1 - c.teacher_ema_decay) * ours)
    assert relative_error(update(trainer.model, trainer.start), update(student, trainer.start)) < 1e-4
    assert logged(trainer, "loss") == pytest.approx(losses, rel=1e-3, abs=2e-5)
