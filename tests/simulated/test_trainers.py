"""Whole runs on the simulated device that a real GPU's tests leave out: interpreted kernels, and injected faults."""

import json
import logging
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import BitsAndBytesConfig

from tests.simulated import device
from tests.support.distillation import assert_distils_as_oracle, distil
from tests.support.feedback import assert_matches_kto_oracle, train_kto
from tests.support.models import assert_scores_match, random_pairs, tiny_model, tiny_tokenizer
from tests.support.reward import assert_matches_reward_oracle, train_reward
from tests.support.training import ROWS, assert_matches_oracle, logged, make_trainer, train
from tests.test_gpu import paths_off
from umbel.cli import main
from umbel.kernels import head_triton, paged_triton, tree_flex
from umbel.scoring import Scorer

NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}  # few programs to interpret


@pytest.mark.interprets
def test_grpo_with_the_triton_kernels():
    options = {"beta": 0.1, "entropy_coef": 0.1, "temperature": 0.8, "max_completion_length": 4}
    trainer = train(model=tiny_model(**NARROW), use_cpu=False, **options)
    assert paths_off(trainer) == {}
    assert_matches_oracle(trainer)


@pytest.mark.interprets
def test_minillm_and_kto_with_the_fused_head():
    with device.observed() as events:
        trainer = distil(gamma=1.0, generation_backend="generate", use_cpu=False)
    assert trainer.fast_paths["teacher/fused_head"] and ("launch", "triton _gradient") in events
    assert_distils_as_oracle(trainer)
    assert_matches_kto_oracle(train_kto(max_steps=2, use_cpu=False))


def test_a_reward_model():
    trainer = train_reward(tiny_model(**NARROW), use_cpu=False, torch_compile=False, max_steps=2)
    assert trainer.model.device.type == "cuda" and trainer.memory_plan.pack_tokens
    assert_matches_reward_oracle(trainer)


def test_without_compiling_half_precision_takes_varlen():
    paths = make_trainer(use_cpu=False, torch_compile=False, bf16=True).fast_paths
    assert paths["varlen_attention"] and paths["cuda_graphs"] and paths["fused_projections"]
    for name in ("flex_attention", "compiled_layers", "compiled_decoding"):
        assert str(paths[name]) == "off, because `torch_compile` is off"


@pytest.mark.compiles
def test_the_environment_can_switch_compiling_off():
    with torch.autocast("cuda", torch.float16), torch.compiler.set_stance("force_eager"):
        scorer = Scorer(tiny_model("mistral-window").cuda())
        assert scorer.fast_paths["varlen_attention"] and "environment" in scorer.fast_paths["flex_attention"].reason
        assert_scores_match(scorer, random_pairs(20, [5, 9], [1, 30, 12]), 1.0, tolerance=0.02)
    assert_scores_match(scorer, random_pairs(20, [5, 9], [1, 30, 12]), 1.0)  # fp32 goes to the plain blocks


def test_attention_dropout_takes_the_plain_blocks_and_says_so():
    model = tiny_model(attention_dropout=0.1)
    paths = make_trainer(model=model, use_cpu=False, disable_dropout=False, beta=0.1).fast_paths
    assert "disable_dropout=True" in paths["flex_attention"].reason and paths["reference/flex_attention"]


@pytest.fixture
def folder(tmp_path):
    for part in (tiny_model(hidden_size=64), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.compiles
def test_qlora_takes_every_path(folder):
    extra = {
        "peft_config": LoraConfig(target_modules="all-linear"),
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True),
    }
    options = {"use_cpu": False, "bf16": True, "gradient_checkpointing": True, "max_steps": 2}
    compiled, eager = (train(model=folder, extra=extra, torch_compile=each, **options) for each in (None, False))
    assert paths_off(compiled) == {} and logged(compiled, "recompiles") == [0, 0]
    assert logged(compiled, "grad_norm")[0] == pytest.approx(logged(eager, "grad_norm")[0], rel=0.1)


def test_the_commands_train_merge_and_evaluate(folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS[:4])))
    data = ["--dataset_name", str(tmp_path / "rows.jsonl"), "--max_completion_length", "6"]
    data += ["--reward_funcs", "tests.support.training.spread_reward"]
    run, merged, result = (str(tmp_path / name) for name in ("run", "merged", "result.json"))
    with device.observed() as events:
        main(["grpo", "--model_name_or_path", folder, "--use_peft", *data, "--max_steps", "2", "--output_dir", run])
        main(["merge", run, "--output_dir", merged])
        events.clear()
        main(["eval", "--model_name_or_path", merged, "--baseline", run, *data, "--output", result])
    assert "replay" in dict(events) and json.loads(Path(result).read_text())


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
def test_a_wrong_kernel_is_found_at_start_up_and_the_run_is_right(monkeypatch, caplog, path, owner, name, spoil):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    backend = "auto" if path == "paged_attention" else "generate"
    with caplog.at_level(logging.WARNING, "umbel"):
        trainer = train(model=tiny_model(**NARROW), generation_backend=backend, use_cpu=False)

    reason = trainer.fast_paths[path].reason
    assert "start-up check" in reason and "\n" not in reason
    assert sum(reason in record.getMessage() for record in caplog.records) == 1
    assert_matches_oracle(trainer)
