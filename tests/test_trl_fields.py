"""Every field of TRL's configs works, has no effect here, or raises. None is silently ignored."""

import dataclasses

import pytest
import torch

from tests.support.feedback import make_kto, train_kto
from tests.support.models import flat, tiny_model
from tests.support.training import forward_sizes, make_config, make_trainer, samples_of, train
from tests.support.trl_defaults import REFUSED, TRL_DEFAULTS, TRL_KTO_DEFAULTS, WITHOUT_EFFECT
from umbel import GRPOConfig, KTOConfig, Prompt, generation
from umbel.learning.policy import load_options


@pytest.mark.parametrize("name", WITHOUT_EFFECT)
def test_fields_without_effect(name):
    run = train if name in TRL_DEFAULTS else train_kto
    assert torch.equal(flat(run(**{name: WITHOUT_EFFECT[name]}).model.parameters()), flat(run().model.parameters()))


@pytest.mark.parametrize("name", REFUSED)
def test_fields_that_raise(name):
    with pytest.raises(NotImplementedError, match=f"`{name}=.* is not supported. ."):
        make_config(GRPOConfig if name in TRL_DEFAULTS else KTOConfig, **{name: REFUSED[name]})


@pytest.mark.parametrize(("config", "defaults"), [(GRPOConfig, TRL_DEFAULTS), (KTOConfig, TRL_KTO_DEFAULTS)])
def test_every_field_has_trls_default(config, defaults):
    ours = {field.name: field.default for field in dataclasses.fields(config)}
    assert {name: ours.get(name, "missing") for name in defaults} == defaults


def test_the_fields_of_rows_and_prompts():
    def reward(completions, **columns):
        seen.update(columns)
        return list(map(len, completions))

    seen, rows = {}, [{"prompt": [{"role": "user", "content": "hi"}], "secret": 1}] * 2
    trainer = train(rewards=reward, rows=rows, remove_unused_columns=True, chat_template_kwargs={"opening": "well"})
    assert "secret" not in seen
    assert trainer.processing_class.decode(list(samples_of(trainer.rollouts[0])[0].prompt.ids)).endswith("a:well")


def test_the_fields_of_loading_and_sampling():
    assert load_options(make_config(trust_remote_code=True)) == {"trust_remote_code": True}
    assert train(cache_implementation="static").sampler.backend.name == "generate"
    config = make_config(use_vllm=True, vllm_mode="server", vllm_server_host="::1", vllm_importance_sampling_cap=2.0)
    assert (config.server_urls(), config.vllm_importance_sampling_clip_max) == (["http://[::1]:8000"], 2)


def test_an_fp32_head_gives_logits_that_bf16_cannot_hold():
    def is_rounded(**options):
        trainer, seen = make_trainer(model=tiny_model().bfloat16(), fp32_master_weights=False, **options), []
        trainer.model.register_forward_hook(lambda _, __, output: seen.append(output.logits))
        trainer.generate([Prompt((7, 8))])
        return torch.equal(seen[0], seen[0].bfloat16().to(seen[0].dtype))

    assert is_rounded() and not is_rounded(cast_lm_head_to_fp32=True)


def test_the_fields_of_vllm_in_process_reach_it(monkeypatch):
    def refuse(*_, **options):
        raise LookupError(options)

    monkeypatch.setattr(generation, "ColocatedVllm", refuse)
    ours = {"vllm_gpu_memory_utilization": 0.5, "vllm_max_model_length": 99, "vllm_model_impl": "transformers"}
    with pytest.raises(LookupError) as caught:
        make_trainer(use_vllm=True, vllm_enable_sleep_mode=True, **ours)
    names = ("gpu_memory_utilization", "max_model_len", "model_impl", "sleeps")
    assert [caught.value.args[0][name] for name in names] == [*ours.values(), True]


def test_precomputing_keeps_to_its_batch_size(tmp_path):
    def largest_pass(rows):
        with forward_sizes(reference := tiny_model(seed=rows)) as sizes:
            options = {"precompute_ref_log_probs": True, "per_device_train_batch_size": 11, "output_dir": tmp_path}
            make_kto(extra={"ref_model": reference}, precompute_ref_batch_size=rows, **options)
        return max(sizes["no_grad"])

    assert largest_pass(2) <= 2 * 25 < largest_pass(8)
