import inspect

import pytest
import torch

from examples.trust_region import TrustRegionTrainer
from tests.support.models import naive_scores, tiny_model
from tests.support.training import (
    assert_matches_oracle,
    logged,
    make_trainer,
    samples_of,
    sparse_reward,
    train,
)
from umbel import GRPOTrainer

STALE = {"num_iterations": 3, "max_steps": 3, "max_tokens_per_microbatch": 24}


def test_trust_region_example():
    def surrogate(logprobs, old, advantage):
        moved = (logprobs.exp() - old.exp()).detach() * (1 if advantage > 0 else -1)
        return -(logprobs - old).exp() * advantage * (moved <= TrustRegionTrainer.radius)

    trainer = train(TrustRegionTrainer, beta=0.1, learning_rate=0.2, **STALE)
    assert_matches_oracle(trainer, surrogate=surrogate)
    assert logged(trainer, "trust_region/outside")[0] == 0 < logged(trainer, "trust_region/outside")[-1]


def test_a_new_algorithm_is_short():
    assert len(inspect.getsourcelines(TrustRegionTrainer)[0]) < 25


def test_advantages_for_each_token():
    class Discounted(GRPOTrainer):
        def compute_advantages(self, groups):
            return [[s.reward * 0.5 ** torch.arange(len(s.completion.ids)) for s in group.samples] for group in groups]

    def discounted(groups, _):
        for episode in (episode for group in groups for episode in group):
            episode.advantage = episode.rewards[0] * 0.5 ** torch.arange(len(episode.completion))

    assert_matches_oracle(train(Discounted, **STALE), advantages=discounted)
    with pytest.raises(ValueError, match="needs one advantage for each completion"):
        train(Discounted, importance_weighted_advantages=True, **STALE)


def test_extra_fields_and_the_reference_travel_to_the_loss():
    reference, seen = tiny_model(seed=1), []

    def reward(completion_ids, log_extra):
        log_extra("size", [len(ids) for ids in completion_ids])
        return [ids[0] for ids in completion_ids]

    class Reader(GRPOTrainer):
        def select_samples(self, groups):
            for sample in samples_of(groups):
                sample.extras["ids"] = torch.tensor(sample.completion.ids)
            return super().select_samples(groups)

        def token_loss(self, batch):
            seen.extend(zip(batch.samples, batch.extra("size"), batch.extra("ids"), batch.ref_logprobs, strict=True))
            with pytest.raises(KeyError, match="no extra field 'other'"):
                batch.extra("other")
            return super().token_loss(batch)

    train(Reader, rewards=reward, extra={"ref_model": reference}, **STALE)
    assert len(seen) == 24
    for sample, size, ids, ref_logprobs in seen:
        length = len(sample.completion.ids)
        assert (size[:length].tolist(), ids[:length].tolist()) == ([length] * length, list(sample.completion.ids))
        torch.testing.assert_close(
            ref_logprobs[:length],
            naive_scores(reference, sample.prompt.ids, sample.completion.ids)[0],
            rtol=0,
            atol=1e-4,
        )


def test_an_overridden_loss_sees_samples_of_zero_advantage_and_cannot_leak_from_padding():
    class Imitating(GRPOTrainer):
        def token_loss(self, batch):
            return -(batch.advantages + 1) * batch.logprobs / batch.mask  # NaN wherever there is padding

    trainer = train(Imitating, rewards=sparse_reward)
    assert logged(trainer, "samples/kept_ratio") == [1]
    assert_matches_oracle(trainer, surrogate=lambda logprobs, old, advantage: -(advantage + 1) * logprobs)


def test_dropped_samples_stay_in_the_denominator():
    class OnlyGood(GRPOTrainer):
        def select_samples(self, groups):
            return [sample for sample in samples_of(groups) if sample.advantage > 0]

    def surrogate(logprobs, old, advantage):
        return -(logprobs - old).exp() * max(advantage, 0)

    assert_matches_oracle(train(OnlyGood), surrogate=surrogate)


def test_rewards_from_a_hook_need_no_function():
    class ByLength(GRPOTrainer):
        def compute_rewards(self, samples):
            return torch.tensor([len(sample.completion.ids) for sample in samples])

    trainer = train(ByLength, rewards=None)
    assert logged(trainer, "reward") == logged(trainer, "completions/mean_length")
    assert_matches_oracle(trainer)


@pytest.mark.parametrize(
    ("hook", "body", "message"),
    [
        ("generate", lambda prompts: [], "a distinct `Sample`.* for each of its 8 prompts"),
        ("compute_rewards", lambda samples: torch.ones(3), r"as \[8 samples, 1 reward functions\]"),
        ("compute_rewards", lambda samples: torch.full((8,), torch.inf), "finite"),
        ("compute_advantages", lambda groups: torch.ones(8), "each of the 4 samples in each of the 2 groups"),
        ("compute_advantages", lambda groups: torch.ones(2, 4, 99), "one for each of its"),
        ("compute_advantages", lambda groups: torch.full((2, 4), torch.nan), "finite"),
        ("select_samples", lambda groups: groups, "own `Sample` objects"),
        ("select_samples", lambda groups: [groups[0].samples.pop()], "changed `group.samples`"),
        ("token_loss", lambda batch: batch.logprobs.mean(), "leave the averaging to the trainer"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_told_so(hook, body, message):
    trainer = make_trainer()
    setattr(trainer, hook, body)
    with pytest.raises(ValueError, match=message):
        trainer.train()


def test_a_loss_that_is_not_finite_shows_in_the_log():
    class Broken(GRPOTrainer):
        def token_loss(self, batch):
            return batch.logprobs * torch.nan

    assert torch.tensor(logged(train(Broken), "loss")).isnan().all()
