"""Whole runs on the paths of a GPU, against the same oracles as on a CPU."""

import logging

import pytest
import torch

from tests.support.distillation import assert_distils_as_oracle, distil
from tests.support.feedback import assert_matches_kto_oracle, train_kto
from tests.support.models import ARCHITECTURES, assert_scores_match, random_pairs, tiny_model
from tests.support.training import assert_matches_oracle, make_trainer, train
from tests.support.vision import assert_sampled_as_alone, on_images, prompts_of
from umbel.kernels import head_triton, paged_triton, tree_flex
from umbel.scoring import Scorer

NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}  # few programs to interpret


def paths_off(trainer):
    return {name for name, path in trainer.fast_paths.items() if not path and not name.endswith("varlen_attention")}


def test_grpo_takes_every_path_by_default(cuda):
    cuda(triton=True)
    trainer = train(model=tiny_model(**NARROW), beta=0.1, entropy_coef=0.1, temperature=0.8, max_completion_length=4)
    assert paths_off(trainer) == set()
    assert_matches_oracle(trainer)


def test_minillm_and_kto_take_the_fused_head(cuda, monkeypatch):
    cuda(triton=True)
    calls, gradient = [], head_triton.TritonHeadKernel.gradient
    monkeypatch.setattr(head_triton.TritonHeadKernel, "gradient", lambda *args: calls.append(args) or gradient(*args))

    trainer = distil(gamma=1.0, generation_backend="generate")
    assert trainer.fast_paths["teacher/flex_attention"] and calls[-1][3].size(0) > 5
    assert_distils_as_oracle(trainer)
    trainer = train_kto(max_steps=2)
    assert paths_off(trainer) == set() and calls[-1][2] is None
    assert_matches_kto_oracle(trainer)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_reaches_the_oracles_weights(cuda, name):
    cuda()
    trainer = train(model=tiny_model(name), beta=0.1, gradient_checkpointing=True)
    assert bool(trainer.fast_paths["flex_attention"]) == ARCHITECTURES[name].shares_prompts
    assert bool(trainer.fast_paths["engine"]) == (ARCHITECTURES[name].backend == "decoder")
    assert_matches_oracle(trainer)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3.5", "gemma4-two-way"])
def test_images_take_every_path(cuda, name):
    cuda()
    trainer = train(**on_images(name, gradient_checkpointing=True))
    assert paths_off(trainer) == {"fused_head", "paged_attention"}  # Triton is left out, as it is slow to interpret
    assert_sampled_as_alone(trainer, name)
    assert_matches_oracle(trainer, prompts_of(name))


def test_without_compiling_half_precision_takes_varlen(cuda):
    cuda()
    paths = make_trainer(torch_compile=False, bf16=True).fast_paths
    assert paths["varlen_attention"] and paths["cuda_graphs"]
    for name in ("flex_attention", "compiled_layers", "compiled_decoding"):
        assert str(paths[name]) == "off, because `torch_compile` is off"

    with torch.autocast("cpu", torch.float16), torch.compiler.set_stance("force_eager"):
        scorer = Scorer(tiny_model("mistral-window"))
        assert scorer.fast_paths["varlen_attention"] and "environment" in scorer.fast_paths["flex_attention"].reason
        assert_scores_match(scorer, random_pairs(20, [5, 9], [1, 30, 12]), 1.0, tolerance=0.02)
    assert_scores_match(scorer, random_pairs(20, [5, 9], [1, 30, 12]), 1.0)  # fp32 goes to the plain blocks


def test_attention_dropout_takes_the_plain_blocks_and_says_so(cuda):
    cuda()
    paths = make_trainer(model=tiny_model(attention_dropout=0.1), disable_dropout=False, beta=0.1).fast_paths
    assert "disable_dropout=True" in paths["flex_attention"].reason and paths["reference/flex_attention"]


def doubled_gradient(function):
    def wrong(*args):
        result = function(*args)
        return 2 * result - result.detach()

    return wrong


def scaled(function):
    return lambda *args: function(*args) * 1.02


def failing(_function):
    def fail(*_):
        raise RuntimeError("out of resource: shared memory\nRequired: 200000\n\nmany more lines")

    return fail


@pytest.mark.parametrize(
    ("path", "owner", "name", "spoil"),
    [
        ("flex_attention", tree_flex, "_kernel", doubled_gradient),
        ("flex_attention", tree_flex, "_kernel", failing),
        ("fused_head", head_triton.TritonHeadKernel, "gradient", scaled),
        ("paged_attention", paged_triton.TritonPagedAttention, "__call__", scaled),
    ],
)
def test_a_wrong_kernel_is_found_at_start_up_and_the_run_is_right(cuda, monkeypatch, caplog, path, owner, name, spoil):
    cuda(triton=path != "flex_attention")
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    backend = "auto" if path == "paged_attention" else "generate"
    with caplog.at_level(logging.WARNING, "umbel"):
        trainer = train(model=tiny_model(**NARROW), generation_backend=backend)

    reason = trainer.fast_paths[path].reason
    assert "trial run" in reason and "\n" not in reason
    assert sum(reason in record.getMessage() for record in caplog.records) == 1
    assert_matches_oracle(trainer)
