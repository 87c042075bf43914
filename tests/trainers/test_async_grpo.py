"""`AsyncGRPOTrainer` has TRL's names and defaults, and each of its fields works, has no effect or raises."""

import dataclasses
import inspect
import warnings
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.agents import agent_trainer, asking, by_argument, peek, tool
from tests.support.centering import assert_matches_centered_oracle
from tests.support.effects import CHATS, Effect, each, outcome, stored
from tests.support.models import flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import (
    ROWS,
    logged,
    make_config,
    make_trainer,
    samples_of,
    sparse_reward,
    spread_reward,
)
from umbel import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer
from umbel.losses.centering import centering_term
from umbel.losses.head import Head, score_with_others

# fmt: off
TRL_ARGUMENTS = [
    "model", "reward_funcs", "args", "train_dataset", "processing_class", "callbacks", "optimizers", "peft_config",
    "tools", "environment_factory",
]
TRL_DEFAULTS = {
    "learning_rate": 1e-6, "lr_scheduler_type": "constant", "bf16": None, "logging_steps": 1, "ignore_data_skip": True,
    "remove_unused_columns": False, "model_init_kwargs": None, "dtype": "float32", "trust_remote_code": False,
    "router_aux_loss_coef": None, "num_generations": 8, "max_completion_length": 2048, "temperature": 1.0,
    "top_p": 1.0, "top_k": 0, "min_p": None, "chat_template_kwargs": None, "max_tool_calling_iterations": None,
    "vllm_server_base_url": "http://localhost:8000", "vllm_server_timeout": 1800.0, "epsilon": 0.2,
    "epsilon_high": None, "score_centering": True, "vllm_importance_sampling_clip_min": 0.5,
    "vllm_importance_sampling_clip_max": 5.0, "num_sampler_logprobs": 8, "token_budget": None,
    "max_concurrent_rollouts": 512, "max_staleness": 4, "weight_sync_steps": 1, "rollout_worker_timeout": 300.0,
    "log_completions": False, "num_completions_to_print": None,
}
# fmt: on


ASYNC = {"kind": AsyncGRPOTrainer, "config": AsyncGRPOConfig, "use_vllm": False}
make_async = partial(make_trainer, **ASYNC)
STALE = {"max_steps": 3, "learning_rate": 0.1}
SERVER = {"use_vllm": True, "max_staleness": 0, "vllm_max_logprob_gap": 1.0}  # a stand-in, which has no streams

# fmt: off
WORKING = {
    **each({}, make_async, learning_rate=0.01, bf16=True, logging_steps=2, num_generations=2, max_completion_length=2,
           temperature=0.5, top_p=0.5, top_k=2, min_p=0.5, token_budget=12, log_completions=True),
    **each(STALE, make_async, lr_scheduler_type="linear", max_staleness=1, score_centering=False,
           vllm_importance_sampling_clip_min=0.95, vllm_importance_sampling_clip_max=1.05),
    **each(STALE | {"vllm_importance_sampling_clip_min": 0.95}, make_async, num_sampler_logprobs=2),
    **each(STALE | {"score_centering": False}, make_async, epsilon=0.01, epsilon_high=0.01),
    **each({"model": stored(tiny_model)}, make_async, model_init_kwargs={"rms_norm_eps": 0.1}, dtype="bfloat16"),
    **each({"model": lambda _: tiny_model("qwen3-moe")}, make_async, router_aux_loss_coef=0.5),
    **each({"rewards": lambda _: lambda prompts, **columns: [len(columns)] * len(prompts)}, make_async,
           remove_unused_columns=True),
    **each({"rows": CHATS}, make_async, chat_template_kwargs={"opening": "well"}),
    **each({"log_completions": True}, make_async, num_completions_to_print=1),
    **each(SERVER, make_async, vllm_server_base_url="http://127.0.0.1:1", vllm_server_timeout=1.0),
}
# fmt: on
WITHOUT_EFFECT = {"max_concurrent_rollouts": 1, "rollout_worker_timeout": 1e-9}
IN_TESTS_OF_THEIR_OWN = {"weight_sync_steps", "ignore_data_skip", "max_tool_calling_iterations", "trust_remote_code"}


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    def in_a_new_folder(effect, **arguments):
        monkeypatch.chdir(folder := tmp_path_factory.mktemp("field"))
        seen = outcome(effect, folder, **arguments)
        assert "error" not in seen, seen
        return seen

    return in_a_new_folder


def test_the_names_and_defaults_are_trls():
    ours = {field.name: field.default for field in dataclasses.fields(AsyncGRPOConfig)}
    assert {name: ours.get(name, "missing") for name in TRL_DEFAULTS} == TRL_DEFAULTS | {"dtype": None}
    assert list(inspect.signature(AsyncGRPOTrainer).parameters) == [*TRL_ARGUMENTS, "keywords"]
    assert TRL_DEFAULTS.keys() == {*WORKING, *WITHOUT_EFFECT, *IN_TESTS_OF_THEIR_OWN}


@pytest.mark.parametrize("options", [{}, {"use_vllm": False}])
def test_the_default_config_draws_no_warning_and_can_be_copied(options):
    with warnings.catch_warnings(action="error"):
        config = dataclasses.replace(AsyncGRPOConfig(use_cpu=True, **options), num_generations=4)
    assert (config.use_vllm, config.vllm_mode, config.reward_batch_size) == (not options, "server", 4)


def test_the_token_budget_overrides_its_alias_with_a_warning():
    with pytest.warns(UserWarning, match="`token_budget=24` overrides"):
        config = dataclasses.replace(AsyncGRPOConfig(use_cpu=True, token_budget=12), token_budget=24)
    assert config.max_tokens_per_microbatch == 24


@pytest.mark.parametrize("name", WORKING)
def test_fields_that_work(run, name):
    assert run(WORKING[name], options={name: WORKING[name].value}) != run(WORKING[name])


@pytest.mark.parametrize("name", WITHOUT_EFFECT)
def test_fields_without_effect(run, name):
    with pytest.warns(UserWarning, match=f"`{name}=.*has no effect"):
        make_config(AsyncGRPOConfig, **{name: WITHOUT_EFFECT[name]})
    effect = Effect(None, STALE, make_async)
    assert run(effect, options={name: WITHOUT_EFFECT[name]}) == run(effect)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_sync_steps": 2}, "`weight_sync_steps=2` is not supported"),
        ({"vllm_importance_sampling_correction": True}, "corrected twice"),
        ({"loss_type": "cispo"}, "Set `score_centering=False`"),
        ({"dtype": "float64"}, "Choose from"),
        ({"dtype": "bfloat16"}, "already loaded"),
        ({"dtype": "bfloat16", "model": "name", "model_init_kwargs": {"dtype": torch.float16}}, "different dtypes"),
        ({"num_generations": None}, "`num_generations` is None"),
        ({"config": GRPOConfig}, "Use `umbel.AsyncGRPOConfig`"),
    ],
)
def test_what_raises(options, message):
    with pytest.raises((ValueError, NotImplementedError, TypeError), match=message):
        make_async(**options)


def test_remote_code_is_trusted_only_if_asked(monkeypatch):
    def load(_, options, *__, **___):
        raise LookupError(options["trust_remote_code"])

    monkeypatch.setattr("umbel.learning.policy.load_with_adapter", load)
    with pytest.raises(LookupError, match="True"):
        make_async(model="name", trust_remote_code=True)


def test_a_missing_centering_term_is_reported_and_so_is_clipping_that_does_not_apply():
    with pytest.warns(UserWarning, match="do not list the sampler's likeliest tokens"):
        make_async(generation_backend="generate", top_k=5).train()
    with pytest.warns(UserWarning, match="`epsilon=0.1` has no effect without `score_centering=False`"):
        make_config(AsyncGRPOConfig, epsilon=0.1)
    with warnings.catch_warnings(action="error"):
        make_async(score_centering=False, epsilon=0.1)
        make_async(eval_temperature=0.0).evaluate(ROWS[:2])  # Greedy decoding lists no tokens, and needs none.


def test_a_hook_that_drops_the_kept_tokens_of_one_sample_is_reported():
    class Forgetful(GRPOTrainer):
        def generate(self, prompts):
            samples = super().generate(prompts)
            samples[0].completion = dataclasses.replace(samples[0].completion, top=None)
            return samples

    with pytest.warns(UserWarning, match="keep `Completion.top`"):
        make_trainer(Forgetful, top_k=5, sampling_mask_replay=True).train()


def test_a_ratio_for_the_whole_completion_gets_no_centering_term():
    options = STALE | {"importance_sampling_level": "sequence", "vllm_importance_sampling_clip_min": 0.95}
    with pytest.warns(UserWarning, match="trains without it"):
        few, many = (make_async(num_sampler_logprobs=count, **options) for count in (1, 8))
    few.train(), many.train()
    assert relative_error(flat(few.model.parameters()), flat(many.model.parameters())) < 1e-6


def test_the_centered_gradient_of_confident_tokens_survives_bf16():
    def gradient(dtype):
        weight = logits.clone().requires_grad_()
        ids = logits.T.topk(8).indices
        scores, gaps = score_with_others(Head(torch.eye(64, dtype=dtype), weight), ids[:, 0], ids)
        listed = scores.logprobs[:, None] + gaps
        return torch.autograd.grad((scores.logprobs - (listed.detach().exp() * listed).sum(-1)).sum(), weight)[0]

    logits = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    logits = logits.index_add(0, torch.tensor([3]), torch.full((1, 64), 12.0)).bfloat16().float()
    assert relative_error(gradient(torch.bfloat16), gradient(torch.float32)) < 0.02


def test_a_rollout_loop_is_refused():
    with pytest.raises(TypeError, match=r"`loop_cls`.*Override the trainer's `compute_advantages`"):
        type("Looping", (AsyncGRPOTrainer,), {"loop_cls": object})
    trainer = make_async()
    trainer.loop_cls = object
    with pytest.raises(TypeError, match="`loop_cls`"):
        trainer.train()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"score_centering": False},
        {"top_k": 12, "top_p": 0.9, "beta": 0.1, "max_tokens_per_microbatch": 20},
        {"top_k": 12, "sampling_mask_replay": False, "num_sampler_logprobs": 40},
        {"num_draft_tokens": 2, "temperature": 0.7, "num_sampler_logprobs": 3},
        {"importance_weighted_advantages": True},
    ],
    ids=str,
)
def test_the_update_is_the_oracles(options):
    bounds = {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.4}
    trainer = make_async(max_steps=4, max_staleness=2, **bounds, **options)
    trainer.train()
    assert_matches_centered_oracle(trainer)
    assert max(logged(trainer, "sample/staleness_max")) == 2
    assert 0 < max(logged(trainer, "clip_ratio/masked_mean")) < 1


def test_with_the_whole_vocabulary_and_a_constant_advantage_the_expected_gradient_is_0():
    torch.manual_seed(0)
    logits, sampler = torch.randn(50, requires_grad=True), torch.randn(50).log_softmax(-1)
    logprobs = logits.log_softmax(-1)
    ratio = (logprobs - sampler).exp().detach()
    scores = (sampler.exp() * ratio * (ratio >= 0.5) * (ratio <= 5) * logprobs).sum()
    drift, centered = (
        torch.autograd.grad(each, logits, retain_graph=True)[0]
        for each in (scores, scores - centering_term(logprobs, sampler, 0.5, 5.0))
    )
    assert drift.norm() > 0.05 and centered.norm() < 1e-6


def test_the_likeliest_tokens_follow_an_episodes_turns_and_survive_a_checkpoint(tmp_path):
    options = {"tools": [peek], "max_steps": 3, "max_staleness": 1, "top_k": 3, "output_dir": tmp_path} | ASYNC
    rows = asking("peek", "peek")
    agent_trainer(rows, by_argument, save_strategy="steps", save_steps=1, **options).train()
    resumed = agent_trainer(rows, by_argument, **options)
    resumed.train(tmp_path / "checkpoint-1")
    assert "__top__" in (tmp_path / "checkpoint-1" / "umbel_state.json").read_text()
    for sample in samples_of(resumed.rollouts[0]):
        top, mask = sample.completion.top, sample.mask_array
        chosen = top["logprobs"][mask][top["ids"][mask] == sample.completion.id_array[mask, None]]
        assert chosen == pytest.approx(sample.completion.logprob_array[mask], abs=1e-5) and not mask.all()
        assert np.isinf(top["logprobs"][~mask]).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "needs a `top_k`"),
        ({"top_k": 5, "repetition_penalty": 2.0}, "does not work"),
        ({"top_k": 5, "generation_backend": "generate"}, "needs Umbel's engine or vLLM"),
        ({"top_k": 5, "extra": {"rollout_func": print}}, "`rollout_func` cannot return"),
    ],
)
def test_mask_replay_is_refused_where_it_cannot_work(options, words):
    with pytest.raises(ValueError, match=words):
        make_trainer(sampling_mask_replay=True, **options)


def test_rewards_get_one_group_at_a_time_and_flat_groups_are_skipped():
    def reward(completion_ids, number):
        calls.append(number)
        return sparse_reward(completion_ids, number)

    calls = []
    trainer = make_async(rewards=reward, max_steps=2)
    trainer.train()
    assert sorted(calls) == [[row] * 4 for row in range(4)]
    assert max(logged(trainer, "samples/kept_ratio")) <= 0.5


def test_the_length_limit_is_a_turns_and_an_episode_may_pass_it():
    def played(**options):
        tools = [tool("peek", lambda n: "more")]
        trainer = agent_trainer(asking("peek", "peek"), by_argument, tools=tools, **ASYNC | options)
        trainer.train()
        return samples_of(trainer.rollouts[0])

    for sample in played(max_completion_length=80, max_tool_calling_iterations=2):
        assert sample.completion.length > 80 and sample.transcript.calls == 2
    for options in ({"max_completion_length": 20}, {"max_turn_length": 20}):
        assert {(each.completion.length, each.transcript.ending) for each in played(**options)} == {(20, "turn_length")}


@pytest.mark.parametrize("ignore_data_skip", [True, False])
def test_a_resume_goes_on_with_the_next_prompts(tmp_path, ignore_data_skip):
    options = {"max_steps": 3, "output_dir": tmp_path, "ignore_data_skip": ignore_data_skip}
    make_async(**options, save_strategy="steps", save_steps=2).train()
    resumed = make_async(**options)
    resumed.train(tmp_path / "checkpoint-2")
    assert [group.samples[0].prompt.index for group in resumed.rollouts[0]] == [4, 5]


def test_it_takes_grpos_further_arguments_by_keyword():
    args = make_config(AsyncGRPOConfig, use_vllm=False, beta=0.1, max_steps=2, eval_strategy="steps", eval_steps=1)
    trainer = AsyncGRPOTrainer(tiny_model(), spread_reward, args, ROWS, tiny_tokenizer(), eval_dataset=ROWS[:2])
    trainer.train()
    assert len(logged(trainer, "eval_reward")) == 2 and logged(trainer, "kl")[-1] > 0
    assert not torch.equal(flat(trainer.model.parameters()), flat(tiny_model().parameters()))


def test_a_resume_warns_of_a_changed_mask(tmp_path):
    make_async(output_dir=tmp_path, max_steps=1, save_strategy="steps", save_steps=1).train()
    with pytest.warns(UserWarning, match="`vllm_importance_sampling_clip_max` was 5.0, and now it is 3"):
        make_async(output_dir=tmp_path, max_steps=2, vllm_importance_sampling_clip_max=3.0).train(True)
