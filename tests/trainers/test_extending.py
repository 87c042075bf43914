"""New algorithms and trainers, each against its definition, at two cuts of the batch."""

import copy
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from examples.online_dpo import OnlineDPOTrainer
from examples.reinforce_plus_plus import ReinforcePlusPlusTrainer
from tests.support.custom import TEXTS, Episodic, OwnSFT, Ragged, make_own, make_value_trainer, value_head
from tests.support.models import flat, naive_logits, naive_scores, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, logged, make_trainer, samples_of, train, update
from umbel import GRPOTrainer, Sequence

two_cuts = pytest.mark.parametrize("cut", [{}, {"max_tokens_per_microbatch": 12}], ids=["whole", "small-packs"])


def assert_descends(trainer, step_loss, steps=None):
    """`step_loss(model, data)` is a step's loss by its definition. By default, a step's data is its groups."""
    model, losses = copy.deepcopy(trainer.start), []
    for data in steps or trainer.rollouts:
        model.zero_grad()
        losses.append(step_loss(model, data))
        losses[-1].backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0 if parameter.grad is None else trainer.args.learning_rate * parameter.grad
    assert relative_error(update(trainer.model, trainer.start), update(model, trainer.start)) < 1e-4
    assert logged(trainer, "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-3, abs=2e-5)


def logprobs(model, sample):
    return naive_scores(model, sample.prompt.ids, sample.completion.ids)[0]


def reinforced(values, advantages):
    """On-policy, the clipped surrogate is this."""
    return -((values - values.detach()).exp() * advantages).sum()


def standardized(group):
    return (group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-4) if group.samples[1:] else [0.0]


@pytest.mark.parametrize("name", ["online_dpo", "reinforce_plus_plus"])
def test_each_example_is_short(name):
    assert len((Path(__file__).parents[2] / "examples" / f"{name}.py").read_text().splitlines()) < 40


@two_cuts
def test_online_dpo(cut):
    trainer = train(OnlineDPOTrainer, num_generations=2, loss_type="grpo", max_steps=3, learning_rate=0.3, **cut)

    def step_loss(model, groups):
        loss = 0
        for group in (group for group in groups if len(set(group.rewards.tolist())) == 2):
            ranked = sorted(group.samples, key=lambda sample: sample.reward)
            bad, good = ((logprobs(model, each) - logprobs(trainer.start, each).detach()).sum() for each in ranked)
            loss = loss - torch.sigmoid(0.1 * (good - bad)).log() / len(groups)
        return loss

    assert_descends(trainer, step_loss)


@two_cuts
def test_reinforce_plus_plus(cut):
    trainer = train(ReinforcePlusPlusTrainer, num_generations=1, max_steps=3, learning_rate=0.3, **cut)

    def step_loss(model, groups):
        returns = []
        for sample in samples_of(groups):
            kl = (logprobs(model, sample) - logprobs(trainer.start, sample)).tolist()
            returns += [sample.reward - 0.05 * sum(kl[place:]) for place in range(len(kl))]
        returns = torch.tensor(returns)
        advantages = (returns - returns.mean()) / (returns.std(correction=0) + 1e-4)
        return reinforced(torch.cat([logprobs(model, each) for each in samples_of(groups)]), advantages) / len(returns)

    assert_descends(trainer, step_loss)


@two_cuts
@pytest.mark.parametrize("adapter", [None, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)])
def test_a_value_head_and_hidden_states(cut, adapter):
    trainer = make_value_trainer({"peft_config": adapter}, max_steps=2, **cut)
    trainer.train()

    def step_loss(model, groups):
        terms = []
        for sample in samples_of(groups):
            ids = torch.tensor([[*sample.prompt.ids, *sample.completion.ids]])
            hidden = model(ids, output_hidden_states=True).hidden_states[-1][0, len(sample.prompt.ids) - 1 : -1]
            errors = sample.reward - model.umbel_heads["value"](hidden)[:, 0]
            terms.append(-errors.detach() * logprobs(model, sample) + 0.1 * errors**2 + 0.1 * (hidden**2).mean(-1))
        return torch.cat(terms).mean()

    assert_descends(trainer, step_loss)
    assert not torch.equal(trainer.heads["value"].weight, trainer.start.umbel_heads["value"].weight)


def test_a_head_resumes_and_is_saved_beside_a_plain_model(tmp_path):
    options = {"output_dir": tmp_path, "max_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3}
    unbroken, resumed = (
        make_value_trainer(save_strategy="steps", save_steps=1, **options),
        make_value_trainer(**options),
    )
    unbroken.train()
    resumed.train(tmp_path / "checkpoint-1")
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))

    resumed.save_model(tmp_path / "saved")
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not report["unexpected_keys"] and not report["missing_keys"]
    stored = load_file(tmp_path / "saved" / "umbel_heads.safetensors")
    assert torch.equal(stored["value.weight"], resumed.heads["value"].weight)
    with pytest.raises(ValueError, match="Pass the same `heads`"):
        make_trainer(**options).train(tmp_path / "checkpoint-1")


@two_cuts
def test_an_episode_of_two_sequences_has_one_reward(cut):
    trainer = train(Episodic, loss_type="grpo", max_steps=2, **cut)

    def step_loss(model, groups):
        loss = 0
        for group in groups:
            for sample, advantage in zip(group.samples, standardized(group), strict=True):
                parts = [naive_scores(model, s.prompt.tolist(), s.completion.tolist())[0] for s in sample.sequences]
                own = torch.cat(parts)[torch.tensor(sample.loss_mask)]
                assert len(parts) == 2
                loss = loss + reinforced(own, advantage) / len(own) / 8
        return loss

    assert_descends(trainer, step_loss)


@two_cuts
def test_groups_of_different_sizes(cut):
    trainer = train(Ragged, per_device_train_batch_size=16, loss_type="grpo", max_steps=2, **cut)
    assert len({len(group.samples) for groups in trainer.rollouts for group in groups}) > 2

    def step_loss(model, groups):
        pairs = [pair for group in groups for pair in zip(group.samples, standardized(group), strict=True)]
        return sum(reinforced(logprobs(model, s), value) / len(s.completion.ids) for s, value in pairs) / len(pairs)

    assert_descends(trainer, step_loss)


@pytest.mark.parametrize("kind", [Episodic, Ragged])
def test_such_rollouts_resume_in_their_middle(kind, tmp_path):
    options = {"output_dir": tmp_path, "generation_batch_size": 16, "max_steps": 3}
    unbroken, resumed = train(kind, save_strategy="steps", save_steps=1, **options), make_trainer(kind, **options)
    resumed.train(tmp_path / "checkpoint-1")
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))


def test_a_unit_stays_in_one_batch_in_its_order():
    class Whole(GRPOTrainer):
        def select_samples(self, groups):
            return [groups[0].samples[::-1], *groups[1].samples]

        def token_loss(self, batch):
            seen.extend(batch.samples[rows] for rows in batch.units)
            return super().token_loss(batch)

    seen = []
    first, second = train(Whole, max_tokens_per_microbatch=4).rollouts[0]
    assert seen == [first.samples[::-1], *([sample] for sample in second.samples)]
    with pytest.raises(ValueError, match="with one that another step trains on"):
        train(Whole, per_device_train_batch_size=2, generation_batch_size=8)


def test_one_completion_for_each_prompt_needs_a_baseline():
    with pytest.raises(ValueError, match="at least 2, or give a baseline of your own"):
        make_trainer(num_generations=1)


@pytest.mark.parametrize("role", ["policy", "reference", "teacher"])
def test_scoring_any_sequences(role):
    models = {"policy": tiny_model(), "reference": tiny_model(seed=1), "teacher": tiny_model("qwen3-moe", seed=2)}
    extra = {"ref_model": models["reference"], "teacher_model": models["teacher"]}
    trainer = make_trainer(model=models["policy"], beta=0.1, extra=extra, max_tokens_per_microbatch=8)
    sequences = [Sequence([5, 6], [7, 8, 9]), Sequence([5, 6, 7], [10] * 9), Sequence([4], [5, 6], [False, True])]
    scored = trainer.score(sequences, role, read=["entropy", "mean_logits"], temperature=0.5)
    for sequence, scores in zip(sequences, scored, strict=True):
        tokens = sequence.prompt.tolist(), sequence.completion.tolist()
        expected = *naive_scores(models[role], *tokens, 0.5), naive_logits(models[role], *tokens).mean(-1) / 0.5
        for ours, theirs in zip((scores.logprobs, scores.entropy, scores.mean_logits), expected, strict=True):
            torch.testing.assert_close(ours, theirs * scores.mask, atol=1e-4, rtol=0)
    assert scored[2].mask.tolist() == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([Sequence([5], [6])], "reference"), "needs_reference"),
        (([Sequence([5], [6])], "teacher"), "Pass `teacher_model`"),
        (([Sequence([5], [6])], "policy", ["logits"]), "'entropy'"),
        (([Sequence([], [6])],), "has no prompt"),
        (([Sequence([5], [10**6])],), "the model knows only"),
        ((["text"],), "is not tokens"),
    ],
)
def test_scoring_names_a_mistake(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer().score(*arguments)


def text_loss(model, rows):
    encode = tiny_tokenizer().encode
    return -torch.cat([naive_scores(model, encode(row["prompt"]), encode(row["completion"]))[0] for row in rows]).mean()


@two_cuts
def test_a_trainer_that_is_not_grpo(cut):
    trainer = make_own(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4, **cut)
    trainer.train()
    assert_descends(trainer, text_loss, [TEXTS[:4], TEXTS[4:8], TEXTS[8:], TEXTS[:4]])
    assert trainer.evaluate(TEXTS)["eval_loss"] == pytest.approx(text_loss(trainer.model, TEXTS).item(), rel=1e-4)


def test_it_resumes_with_a_state_of_its_own(tmp_path):
    class Counting(OwnSFT):
        def end_step(self):
            self.total = self.total + torch.tensor([1.0, self.state.global_step])

        def state_dict(self):
            return super().state_dict() | {"total": self.total}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.total = state.get("total", torch.zeros(2))

    options = {"output_dir": tmp_path, "per_device_train_batch_size": 4, "max_steps": 5, "shuffle_dataset": True}
    unbroken, resumed = (
        make_own(Counting, save_strategy="steps", save_steps=2, **options),
        make_own(Counting, **options),
    )
    unbroken.train()
    resumed.train(tmp_path / "checkpoint-2")
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))
    assert resumed.total.tolist() == [5, 15]


@pytest.mark.parametrize(
    "extra", [{"heads": {"value": value_head()}}, {"peft_config": LoraConfig()}], ids=["head", "LoRA"]
)
def test_an_optimizer_that_lacks_what_the_trainer_adds_is_refused(extra):
    optimizer = torch.optim.SGD((model := tiny_model()).parameters())
    with pytest.raises(ValueError, match="would never train"):
        make_trainer(model=model, extra=extra | {"optimizers": (optimizer, None)})


def test_rewards_without_a_baseline_draw_a_warning():
    with pytest.warns(UserWarning, match="every advantage is 0"):
        make_value_trainer(num_generations=1)


def test_evaluation_leaves_a_selection_alone_unless_a_loss_may_need_it():
    class Counting(GRPOTrainer):
        calls = 0

        def select_samples(self, groups):
            self.calls += 1
            return groups[0].samples

    trainer = make_trainer(Counting)
    assert trainer.evaluate(ROWS[:3])["eval_loss"] == make_trainer().evaluate(ROWS[:3])["eval_loss"]
    assert trainer.calls == 0


def test_a_subclass_may_keep_a_teacher_of_its_own_but_not_replace_the_trainers():
    (trainer := make_trainer()).teacher_model = teacher = tiny_model(seed=1)
    trainer.train()
    assert trainer.teacher_model is teacher
    (trainer := make_trainer(extra={"teacher_model": teacher})).teacher_model = tiny_model(seed=2)
    with pytest.raises(ValueError, match=r"`trainer\.teacher_model` was replaced"):
        trainer.train()


def test_a_state_without_the_place_in_the_data_is_refused():
    with pytest.raises(ValueError, match="leaves out the position"):
        make_own(type("Forgetful", (OwnSFT,), {"state_dict": lambda self: {"own": 1}})).train()
