"""`Learner`, `Rollouts` and `Prompts` train without a Trainer."""

import gc
import threading
import weakref
from concurrent.futures import wait
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from examples import own_loop
from tests.support.agents import chat_model
from tests.support.chats import chat_tokenizer
from tests.support.models import flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, make_config, make_trainer, sparse_reward, spread_reward, train, update
from umbel import BaseConfig, GRPOTrainer, Learner, Prompt, Prompts, Rollouts, Sequence

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1.0, "max_steps": 3}


def parts(reward=spread_reward, **options):
    rollouts = Rollouts(Learner(tiny_model(), make_config(**options), tiny_tokenizer()), reward)
    return rollouts.learner, rollouts, Prompts(ROWS, rollouts)


def tokens(groups):
    return [sample.completion.ids for group in groups for sample in group.samples]


def test_the_example_has_at_most_50_lines():
    assert len(Path(own_loop.__file__).read_text().splitlines()) <= 50


@pytest.mark.parametrize("options", [{}, {"max_tokens_per_microbatch": 12, "gradient_checkpointing": True}])
@pytest.mark.parametrize("reward", [spread_reward, sparse_reward])
def test_the_example_gives_the_trainers_update(reward, options):
    trainer = train(rewards=reward, **ADAM, **options)
    model = own_loop.train(tiny_model(), reward, ROWS, make_config(**ADAM, **options), tiny_tokenizer())
    assert relative_error(update(model, trainer.start), update(trainer.model, trainer.start)) < 1e-3


def test_compute_rewards_does_not_keep_its_samples_alive():
    _, rollouts, prompts = parts()
    samples = rollouts.generate(prompts.take(2))
    assert rollouts.compute_rewards(samples).shape == (2, 1)
    first = weakref.ref(samples[0])
    del samples
    for thread in threading.enumerate():
        if thread.name == "umbel-reward-waits":  # it holds the batch until it notices that the calls have ended
            thread.join(10)
    gc.collect()
    assert first() is None


def test_it_has_the_trainers_gradient_and_fast_paths():
    trainer, (learner, rollouts, prompts) = train(learning_rate=1.0), parts()
    groups = rollouts.sample(prompts.take(2))
    assert tokens(groups) == tokens(trainer.rollouts[0])
    samples = [sample for group in trainer.rollouts[0] for sample in group.samples]
    learner.forward_backward(
        learner.pack(samples, partial(own_loop.policy_loss, step_tokens=sum(map(len, tokens(groups)))))
    )
    gradient = flat(each.grad for each in learner.model.parameters())
    assert relative_error(-gradient, update(trainer.model, trainer.start)) < 1e-4
    assert rollouts.fast_paths == trainer.fast_paths and rollouts.fast_paths["engine"]


@pytest.mark.parametrize("staleness", [0, 2])
def test_submitting_twice_gives_the_same_futures_and_samples_and_rewards_once(staleness):
    def reward(completion_ids):
        rewarded.extend(completion_ids)
        return spread_reward(completion_ids)

    rewarded, (_, rollouts, prompts) = [], parts(reward, max_staleness=staleness)
    first, second = prompts.upcoming(2, 2)
    futures = rollouts.submit(first)
    assert rollouts.submit(first) == futures and len(wait(futures, 0).done) == (0 if staleness else 8)
    sampled = [future.result().completion.ids for future in futures]
    assert tokens(rollouts.sample(prompts.take(2))) == sampled and len(rewarded) == 8
    assert prompts.take(2) == second
    _, plain, same_prompts = parts()
    assert tokens(plain.sample(same_prompts.take(2))) == sampled
    rollouts.close()


def test_a_prefetched_sample_knows_the_version_that_drew_it():
    learner, rollouts, prompts = parts(max_staleness=1)
    for future in rollouts.submit(prompts.upcoming(2, 1)[0]):
        future.result()
    learner.forward_backward(learner.pack([Sequence([3], [4])], lambda _, scores: scores.logprobs.sum()))
    assert learner.version == 0
    for _ in range(2):
        torch.optim.SGD(learner.model.parameters(), 0.0).step()
    stale, fresh = (rollouts.sample(prompts.take(2))[0].samples[0] for _ in range(2))
    assert (stale.policy_version, fresh.policy_version) == (0, 1)
    torch.testing.assert_close(stale.old_logprobs, learner.score([stale])[0].logprobs, atol=1e-4, rtol=0)
    rollouts.close()


def test_a_loop_goes_on_after_a_reward_error_and_hears_of_too_old_samples():
    def reward(completion_ids):
        return [1 / calls.pop(0)] * len(completion_ids) if calls else spread_reward(completion_ids)

    calls, (learner, rollouts, prompts) = [0], parts(reward, max_staleness=1)
    for batch in prompts.upcoming(2, 2):
        rollouts.submit(batch)
    with pytest.raises(Exception, match="division by zero"):
        rollouts.sample(prompts.take(2))
    assert not any(future.cancel() or not future.result() for future in rollouts.submit(prompts.upcoming(2, 1)[0]))
    for _ in range(2):
        learner.forward_backward(learner.pack([Sequence([3], [4])], lambda _, scores: scores.logprobs.sum()))
        torch.optim.SGD(learner.model.parameters(), 0.0).step()
    with pytest.warns(UserWarning, match="older than `max_staleness`"):
        assert len(rollouts.sample(prompts.take(2))) == 2
    rollouts.close()


def test_a_saved_learner_loads_with_its_tokenizer_heads_and_reference(tmp_path):
    def build(model, *tokenizer):
        return Learner(model, make_config(beta=0.1), *tokenizer, heads={"value": torch.nn.Linear(32, 1)})

    (first := build(tiny_model(), tiny_tokenizer())).save(tmp_path)
    second, sequence = build(str(tmp_path)), Sequence([3, 4], [5, 6])
    assert torch.equal(flat(first.model.parameters()), flat(second.model.parameters()))
    assert torch.equal(first.score([sequence])[0].logprobs, second.score([sequence], "reference")[0].logprobs)


def test_prompts_without_a_seed_get_new_samples_and_mistakes_are_named():
    learner, rollouts, prompts = parts()
    prompt = Prompt((3, 4), {"prompt": "ab"})
    assert tokens(rollouts.sample([prompt])) != tokens(rollouts.sample([prompt]))
    prompts.upcoming(2, 1)
    for call, message in [
        (lambda: rollouts.sample(["text"]), "at least one `Prompt`"),
        (lambda: Prompts(ROWS, learner), "not a Learner"),
        (lambda: Prompts({"prompt": ["a"]}, rollouts), "not a dict"),
        (lambda: prompts.take(5), "reserved batches of 2"),
        (lambda: learner.forward_backward([Sequence([3], [4])]), "result of `pack"),
        (lambda: learner.score([Sequence([3], [4])], temperature=0), "above 0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_an_adapter_trains_away_from_its_reference():
    config, sequence = make_config(BaseConfig), Sequence([3, 4], [5, 6])
    learner = Learner(tiny_model(), config, tiny_tokenizer(), peft_config=LoraConfig(r=2), needs_reference=True)
    before = learner.score([sequence])[0].logprobs
    learner.forward_backward(learner.pack([sequence], lambda _, scores: -scores.logprobs.sum()))
    torch.optim.SGD(learner.model.parameters(), 0.01).step()
    assert learner.score([sequence])[0].logprobs.sum() > before.sum()
    torch.testing.assert_close(learner.score([sequence], "reference")[0].logprobs, before)
    with pytest.raises(TypeError, match="Build the learner with a `GRPOConfig`"):
        Rollouts(learner, spread_reward)


class Twice:
    def reset(self):
        self.turns = 0
        return "go", {}

    def step(self, action):
        self.turns += 1
        return "again", 0.5, self.turns == 2, False, {}


def episode_parts(reward=None):
    stops = {"eos_token_id": list(range(150, 230))}
    args = make_config(max_completion_length=200, generation_kwargs=stops)
    rollouts = Rollouts(Learner(chat_model(), args, chat_tokenizer()), reward, environment_factory=Twice)
    return rollouts, Prompts([{"prompt": [{"role": "user", "content": "hi"}]}], rollouts)


def test_episodes_need_no_trainer():
    rollouts, prompts = episode_parts()
    (group,) = rollouts.sample(prompts.take(1))
    rollouts.close()
    assert [(len(sample.transcript.turns), sample.reward) for sample in group.samples] == [(2, 1.0)] * 4


def test_an_environment_is_reused_once_its_episode_has_been_rewarded_and_not_before():
    def turns(environments, **_):
        seen.extend(environments)
        return [each.turns for each in environments]

    seen, (rollouts, prompts) = [], episode_parts(turns)
    waiting = rollouts.generate(prompts.take(1))
    for _ in range(3):
        rollouts.compute_rewards(rollouts.generate(prompts.take(1)))
    assert rollouts.compute_rewards(waiting).tolist() == [[2.0, 1.0]]
    rollouts.close()
    assert seen[0] is seen[1] is seen[2] is not seen[3]


def test_a_hook_can_compute_the_rewards_of_an_episode_twice():
    class Repeating(GRPOTrainer):
        def compute_rewards(self, samples):
            super().compute_rewards(samples)
            return super().compute_rewards(samples)

    def turns(environments, **_):
        seen.extend(each.turns for each in environments)
        return [0.0] * len(environments)

    seen, rows = [], [{"prompt": [{"role": "user", "content": "hi"}]}] * 2
    args = make_config(max_completion_length=200, generation_kwargs={"eos_token_id": list(range(150, 230))})
    Repeating(chat_model(), turns, args, rows, processing_class=chat_tokenizer(), environment_factory=Twice).train()
    assert len(seen) == 2 * args.generation_batch_size


def test_a_trainer_reports_each_prompts_rewards_to_its_supply():
    class Watching(Prompts):
        def observe(self, prompts, rewards):
            seen.extend(zip([prompt.index for prompt in prompts], rewards, strict=True))

    class Curriculum(GRPOTrainer):
        def make_prompts(self, dataset, rollouts):
            return Watching(dataset, rollouts)

    seen = []
    groups = train(Curriculum).rollouts[0]
    assert seen == [(group.samples[0].prompt.index, [each.reward for each in group.samples]) for group in groups]


def test_a_subclass_that_only_watches_can_declare_so():
    class Watching(GRPOTrainer):
        def token_loss(self, batch):
            trained.extend(batch.samples)
            return super().token_loss(batch)

    class Declared(Watching):
        trains_on_zero_advantages = False

    counts = []
    for kind in (Watching, Declared):
        trained = []
        make_trainer(kind, rewards=sparse_reward).train()
        counts.append(len(trained))
    assert (
        counts[0] == 8 > counts[1] > 0
        and Watching.trains_on_zero_advantages
        and not GRPOTrainer.trains_on_zero_advantages
    )
