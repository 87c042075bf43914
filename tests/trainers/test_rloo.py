import dataclasses
import inspect

import pytest
import torch
from peft import LoraConfig

import umbel
from tests.support.agents import Talking, chat_model, talking
from tests.support.chats import chat_tokenizer
from tests.support.models import flat, naive_scores, tiny_model, tiny_tokenizer
from tests.support.rloo import assert_matches_rloo_oracle, make_rloo, train_rloo
from tests.support.training import (
    ROWS,
    WithEnvironment,
    forward_sizes,
    logged,
    patchy_reward,
    samples_of,
    sparse_reward,
    spread_reward,
)
from tests.support.trl_defaults import TRL_DEFAULTS
from tests.support.vision import on_images, prompts_of
from umbel import Completion, GRPOConfig, RLOOConfig, RLOOTrainer, Sample
from umbel.losses.advantages import leave_one_out_advantages

REUSED = {"num_iterations": 3, "max_steps": 3}
CASES = {
    "pairs": {"num_generations": 2},
    "no-kl": {"beta": 0.0, "rewards": sparse_reward},
    "normalized-unscored": {"normalize_advantages": True, "rewards": patchy_reward, "num_generations": 2},
    "clipped-rewards": {"reward_clip_range": (1.0, 2.0), "reward_weights": [2.0], "temperature": 0.7},
    "truncated": {"mask_truncated_completions": True, "max_completion_length": 4},
    "moving-reference": {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3},
    "cut-small": REUSED | {"max_tokens_per_microbatch": 12, "epsilon": 0.05, "epsilon_high": 0.3, "delta": 1.1},
    "accumulated": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    "across-steps": {"per_device_train_batch_size": 2, "steps_per_generation": 4, "max_steps": 6},
    "options-of-grpo": REUSED | {"entropy_coef": 0.3, "importance_weighted_advantages": True},
    "filtered": {"gradient_filtering": True, "gradient_filtering_threshold": 0.3},
    "checkpointed-lora": {
        "gradient_checkpointing": True,
        "extra": {"peft_config": LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)},
    },
}


def stale(logprob):
    """An earlier policy gave each token this log-probability."""

    class Stale(RLOOTrainer):
        def generate(self, prompts):
            completions = [Completion([9 + n] * 8, logprobs=[logprob] * 8) for n in range(len(prompts))]
            return [Sample(*pair, policy_version=-1) for pair in zip(prompts, completions, strict=True)]

    return Stale


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_the_oracles(name):
    trainer = train_rloo(**{"max_steps": 2} | CASES[name])
    assert logged(trainer, "kl") == pytest.approx(assert_matches_rloo_oracle(trainer).kls, abs=1e-4)
    assert name != "cut-small" or logged(trainer, "clip_ratio/region_mean")[-1] > 0


def test_the_advantages_by_hand():
    rewards = torch.tensor([[torch.nan, 1, 2, 7], [torch.nan, torch.nan, torch.nan, 3]])
    expected = torch.tensor([[0, -3.5, -2, 5.5], [0, 0, 0, 0]])
    assert torch.equal(leave_one_out_advantages(rewards), expected)
    torch.testing.assert_close(leave_one_out_advantages(rewards, normalize=True), expected / (23.25**0.5 + 1e-4))


def test_another_reference_and_an_environments_tokens():
    class Interrupted(RLOOTrainer, WithEnvironment):
        pass

    trainer = train_rloo(extra={"ref_model": tiny_model(seed=2)}, kind=Interrupted, num_iterations=2, max_steps=2)
    assert_matches_rloo_oracle(trainer, tiny_model(seed=2))


def test_images():
    assert_matches_rloo_oracle(train_rloo(**on_images(max_steps=2)), prompt_of=prompts_of())


def test_episodes():
    extra = {"processing_class": chat_tokenizer(), "environment_factory": Talking}
    trainer = train_rloo(chat_model(), None, extra, rewards=None, max_steps=2, learning_rate=1e-3, **talking())
    assert logged(trainer, "episodes/mean_turns")[0] > 1
    assert_matches_rloo_oracle(trainer)


def test_the_penalty_costs_one_pass_of_each_model_however_often_a_rollout_is_used():
    trainer = make_rloo(**REUSED)
    with forward_sizes(trainer.model) as policy, forward_sizes(trainer.ref_model) as reference:
        trainer.train()
    assert len(policy["training"]) == 3 and policy["no_grad"] == reference["no_grad"] == policy["training"][:1]


def test_without_a_penalty_there_is_no_reference_and_equal_rewards_cost_no_pass():
    with pytest.warns(UserWarning, match="no effect without `beta`"):
        trainer = train_rloo(extra={"ref_model": tiny_model()}, beta=0.0, rewards=sparse_reward)
    assert trainer.ref_model is None and logged(trainer, "samples/kept_ratio")[0] <= 0.5


def test_a_ratio_too_large_for_a_float_leaves_the_gradient_finite():
    trainer = train_rloo(kind=stale(-50.0), beta=0.0)
    assert logged(trainer, "clip_ratio/high_mean")[0] > 0 and logged(trainer, "grad_norm") == [0]


def test_evaluation_logs_the_rewards_without_the_penalty():
    trainer = make_rloo(extra={"ref_model": tiny_model(seed=2)})
    metrics = trainer.evaluate(ROWS[:3])
    ids = [sample.completion.ids for sample in samples_of(trainer.rollouts[0])]
    assert metrics["eval_reward"] == pytest.approx(sum(spread_reward(ids)) / 12) and metrics["eval_kl"] > 0


def test_a_resume_ends_on_the_same_weights(tmp_path):
    options = {"num_iterations": 2, "max_steps": 4, "sync_ref_model": True, "ref_model_sync_steps": 1}
    options |= {"reward_clip_range": (0.5, 1.5), "output_dir": tmp_path}
    unbroken = train_rloo(save_strategy="steps", save_steps=1, **options)
    for step in (2, 3):
        resumed = make_rloo(**options)
        resumed.train(tmp_path / f"checkpoint-{step}")
        assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters())), step


def test_trls_quick_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model(max_position_embeddings=1024), tiny_tokenizer()):
        part.save_pretrained("Qwen/Qwen2.5-0.5B-Instruct")
    dataset = [row | {"solution": "1"} for row in ROWS[:4]]

    from umbel.rewards import accuracy_reward

    trainer = umbel.RLOOTrainer(model="Qwen/Qwen2.5-0.5B-Instruct", reward_funcs=accuracy_reward, train_dataset=dataset)
    assert trainer.train().global_step == 3


def test_trls_names_and_defaults():
    own = {"num_generations": 2, "beta": 0.05, "normalize_advantages": False, "reward_clip_range": None}
    lacking = ("loss_type", "scale_rewards", "importance_sampling_level", "vllm_importance_sampling_correction")
    expected = {name: value for name, value in (TRL_DEFAULTS | own).items() if name not in lacking}
    assert {field.name: field.default for field in dataclasses.fields(RLOOConfig)}.items() >= expected.items()
    assert list(inspect.signature(RLOOTrainer).parameters)[:11] == [
        *("model", "reward_funcs", "args", "train_dataset", "eval_dataset", "processing_class"),
        *("reward_processing_classes", "callbacks", "optimizers", "quantization_config", "peft_config"),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "dapo"},
        {"importance_sampling_level": "token"},
        {"scale_rewards": "group"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"top_entropy_quantile": 0.5},
        {"turn_advantages": True},
        {"use_bias_correction_kl": False},
        {"vllm_importance_sampling_mode": "token_mask"},
    ],
    ids=str,
)
def test_options_of_grpo_that_do_not_suit_it_are_refused(options):
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        RLOOConfig(use_cpu=True, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_generations": 1}, "at least 2"),
        ({"rewards": None}, "Pass `reward_funcs`"),
        *(({"reward_clip_range": bounds}, "a minimum and a greater") for bounds in ((2, 1), (1,), 3, ("a", "b"))),
    ],
)
def test_bad_input_names_the_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        make_rloo(**options)


def test_another_config_and_a_hook_that_skips_the_scoring_are_refused():
    with pytest.raises(TypeError, match=r"Use `umbel\.RLOOConfig`"):
        RLOOTrainer(tiny_model(), spread_reward, GRPOConfig(use_cpu=True), ROWS)
    trainer = make_rloo()
    trainer.compute_rewards = lambda samples: torch.ones(len(samples))
    with pytest.raises(ValueError, match=r"Call `super\(\)\.compute_rewards`"):
        trainer.train()


def test_a_stale_completions_penalty_is_that_of_the_policy_that_sampled_it():
    trainer = train_rloo(kind=stale(-3.0))
    references = [
        naive_scores(trainer.start, each.prompt.ids, each.completion.ids)[0] for each in samples_of(trainer.rollouts[0])
    ]
    assert logged(trainer, "kl") == pytest.approx([-3.0 - torch.cat(references).mean().item()], abs=1e-4)
