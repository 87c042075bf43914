"""The int8 KV cache. Its kernels are compared with an oracle in tests/kernels."""

import pytest
import torch

from tests.support.models import naive_logits, tiny_model
from tests.support.sampling import run_engine, varied_requests
from umbel.generation import Engine, Request, Sampling, WaveBudget
from umbel.kernels.kv_pool import Pool

SAMPLING = Sampling(40)


@torch.no_grad()
def mean_gap(model, **options):
    with Engine(model, SAMPLING, **options) as engine:
        pairs = run_engine(engine, varied_requests(6, group=3, longest=40))
    gaps = [
        naive_logits(model, request.ids, each.ids).log_softmax(-1)[range(each.length), each.ids]
        - torch.tensor(each.logprobs)
        for request, each in pairs
    ]
    return torch.cat(gaps).abs().mean()


@pytest.mark.parametrize(
    "name", ["llama", "gemma2-soft-caps", "gpt-oss-sinks", "gemma4-shared-keys", "qwen3.5-delta-net"]
)
def test_the_gap_is_small_but_there(name):
    assert 1e-5 < mean_gap(tiny_model(name), kv_cache_dtype="int8") < 0.03


def with_outlier_keys(name):
    """Like Qwen2.5, which has large biases in keys that rotate slowly, or Qwen3, whose key norms have large gains."""
    model = tiny_model(name, rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    for attention in (layer.self_attn for layer in model.model.layers):
        if name == "qwen2":
            attention.k_proj.bias.data[3::8] = 300
        else:
            attention.k_norm.weight.data[3::4] *= 100
            attention.q_norm.weight.data[3::4] /= 100
    return model


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_outlier_key_channels_are_absorbed_and_would_otherwise_be_refused(name, monkeypatch):
    assert mean_gap(with_outlier_keys(name), kv_cache_dtype="int8") < 0.03
    like = Pool.like
    monkeypatch.setattr(Pool, "like", lambda query, key, *rest: like(query * 0, key * 0, *rest))
    with pytest.raises(ValueError, match=r"int8 KV cache is too inexact.*Remove `kv_cache_dtype`"):
        Engine(with_outlier_keys(name), SAMPLING, kv_cache_dtype="int8")


def test_a_completion_does_not_depend_on_the_other_requests():
    model, request = tiny_model(), Request([7, 8, 9], 0)
    with Engine(model, SAMPLING, kv_cache_dtype="int8") as engine:
        alone = engine.submit(request).result()
    with Engine(model, SAMPLING, proof=engine.proof) as engine:
        among = run_engine(engine, [*varied_requests(4, group=2, longest=9), request])[-1][1]
    assert among.ids == alone.ids and among.logprobs == pytest.approx(alone.logprobs, abs=2e-3)


def test_a_budget_holds_nearly_twice_the_tokens_in_the_same_bytes():
    def filled(kv_cache_dtype):
        model = tiny_model(head_dim=64).bfloat16()
        with Engine(model, Sampling(60), WaveBudget.for_model(model, 4e-4), kv_cache_dtype=kv_cache_dtype) as engine:
            run_engine(engine, [Request([7, 8], seed) for seed in range(16)])
            runner = engine._decoding._runner
            held = sum(each.nbytes for pool in runner._copies[0].pools for each in pool.paged)
            assert runner.pages == engine._limits.pages + 2
            return engine._limits.pages, held / runner.pages

    (pages, size), (int8_pages, int8_size) = filled("auto"), filled("int8")
    assert (
        int8_size / size == (64 + 4) / 128
        and pages * size < (int8_pages + 1) * int8_size <= (pages + 1) * size + int8_size
    )
