"""The same oracles on a CUDA device, and the paths that only it takes."""

import warnings

import pytest
import torch

from tests.support.cases import run_case
from tests.support.distillation import assert_distils_as_oracle, distil
from tests.support.feedback import assert_matches_kto_oracle, train_kto
from tests.support.models import (
    ARCHITECTURES,
    assert_scores_match,
    flat,
    naive_scores,
    random_pairs,
    relative_error,
    tiny_model,
)
from tests.support.oracle import Oracle
from tests.support.sampling import PROMPTS, assert_greedy_matches, make_backend, requests
from tests.support.training import assert_matches_oracle, episodes, make_trainer, train, update
from umbel.generation import Sampling
from umbel.scoring import Scorer

pytestmark = pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one visible CUDA device")

LONG_PAIRS = {"common": 70, "prompts": [1, 300], "completions": [1, 900, 1000, 30, 700]}


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name):
    options = {"beta": 0.1, "num_iterations": 2, "max_steps": 2, "gradient_checkpointing": True, "use_cpu": False}
    trainer = train(model=tiny_model(name), **options)

    assert trainer.model.device.type == "cuda"
    assert trainer._scorer.shares_prompts == ARCHITECTURES[name].shares_prompts
    assert trainer._sampler.backend.name == ARCHITECTURES[name].backend
    assert_matches_oracle(trainer)
    assert_greedy_matches(ARCHITECTURES[name].backend, tiny_model(name).cuda(), 4 if "long-rope" in name else 20)


@pytest.mark.parametrize(
    "name", ["vespo", "off-policy-mask", "adaptive-entropy", "weighted-quantile", "weighted-filtering-in-one-pack"]
)
def test_options(name):
    assert_matches_oracle(run_case(name, use_cpu=False))


def test_liger_layers():
    pytest.importorskip("liger_kernel")
    # Its rotary kernel is left out: that replaces a function for the whole process, and so for the oracle too.
    liger = {"use_liger_kernel": True, "liger_kernel_config": {"rope": False}}
    assert_matches_oracle(train(model=tiny_model("qwen3"), use_cpu=False, beta=0.1, **liger))


def test_minillm_and_kto():
    assert_distils_as_oracle(distil(use_cpu=False, gamma=1.0, teacher_mixed_alpha=0.2, max_steps=2))
    assert_matches_kto_oracle(train_kto(use_cpu=False, max_steps=3))


@pytest.mark.parametrize("name", ["llama", "mistral-window", "gemma2-soft-caps"])
@pytest.mark.parametrize("pairs", [LONG_PAIRS, {"common": 0, "prompts": [40], "completions": [1000]}])
def test_long_rows_in_fp32_and_under_autocast(name, pairs):
    scorer = Scorer(tiny_model(name, max_position_embeddings=2048).cuda())
    assert_scores_match(scorer, random_pairs(**pairs), 1.0, tolerance=2e-4)
    with torch.autocast("cuda", torch.bfloat16):
        assert_scores_match(scorer, random_pairs(**pairs), 1.0, tolerance=0.1)


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_decoding_in_bf16_while_rows_finish(name):
    model, prompts = tiny_model(name).cuda(), requests(PROMPTS, 8)
    backend = make_backend("decoder", model)
    with torch.autocast("cuda", torch.bfloat16):
        completions = backend.generate(prompts, Sampling(max_tokens=60, stop_ids=(2, 5)))

    ours = torch.tensor([value for completion in completions for value in completion.logprobs]).double()
    exact = flat(naive_scores(model, p.ids, c.ids)[0] for p, c in zip(prompts, completions, strict=True))
    assert relative_error(ours, exact) < 0.03


@pytest.mark.parametrize("precision", [{"bf16": None}, {"bf16": None, "fp16": True}])
def test_mixed_precision_stays_near_the_fp32_update(precision):
    trainer = train(use_cpu=False, beta=0.1, **precision)
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts)).train()
    assert trainer.accelerator.mixed_precision == ("fp16" if "fp16" in precision else "bf16")
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 0.1


def host_syncs(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{found.filename}:{found.lineno}" for found in caught if "called a synchronizing" in str(found.message)]


def test_a_training_pass_never_waits_for_the_device():
    options = {"importance_weighted_advantages": True, "gradient_filtering": True, "off_policy_mask_threshold": 0.5}
    trainer = make_trainer(
        use_cpu=False, bf16=True, beta=0.1, entropy_coef=0.1, num_iterations=2, max_steps=2, **options
    )
    syncs, step = [], trainer.training_step

    def watched(*args):
        results = []
        syncs.extend(host_syncs(lambda: results.append(step(*args))))
        return results[0]

    trainer.training_step = watched
    trainer.train()
    assert (trainer.state.global_step, syncs) == (2, [])


def test_decoding_waits_for_the_device_once_in_eight_tokens():
    backend = make_backend("decoder", tiny_model().cuda())
    syncs = host_syncs(lambda: backend.generate(requests(PROMPTS, 4), Sampling(max_tokens=64, stop_ids=(2,), top_k=30)))
    assert 0 < len(syncs) <= 64 // 8 + 2, syncs
