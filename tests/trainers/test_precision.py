"""Under mixed precision, what is frozen is held in the compute dtype, and every large matrix product runs in it."""

import json
from unittest.mock import patch

import bitsandbytes
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BitsAndBytesConfig
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from tests.support.dpo import make_dpo
from tests.support.feedback import make_kto
from tests.support.models import flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.sft import assert_matches_sft_oracle, make_sft, train_sft
from tests.support.training import ROWS, logged, make_trainer, update
from umbel.cli import main
from umbel.scripts.eval import evaluator

MAKERS = {"grpo": make_trainer, "sft": make_sft, "dpo": make_dpo, "kto": make_kto}


@pytest.fixture
def folder(tmp_path):
    for part in (tiny_model(hidden_size=64).bfloat16(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def lora(**options):
    return {"peft_config": LoraConfig(target_modules="all-linear", **options)}


def dtypes(model):
    """Those of the frozen and of the trained parameters."""
    return tuple(
        {each.dtype for each in model.parameters() if each.requires_grad == trains} for trains in (False, True)
    )


@pytest.mark.parametrize("name", MAKERS)
def test_a_frozen_base_loads_in_the_compute_dtype_and_the_adapter_in_fp32(folder, name):
    trainer = MAKERS[name](model=folder, extra=lora(), bf16=True)
    trainer.train()
    assert dtypes(trainer.model) == ({torch.bfloat16}, {torch.float32}) and update(trainer.model, trainer.start).any()
    trainer.save_model(folder.parent / "adapter")
    again = MAKERS[name](model=folder.parent / "adapter", bf16=True).model
    assert dtypes(again) == dtypes(trainer.model) and torch.equal(
        *(flat(each.parameters()) for each in (again, trainer.model))
    )


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ({}, {"bf16": True}),
        (lora(), {"bf16": False}),
        (lora(), {"bf16": True, "model_init_kwargs": {"dtype": "float32"}}),
        (lora(modules_to_save=["lm_head"]), {"bf16": True}),
        (lora(init_lora_weights="pissa"), {"bf16": True}),
        ({}, {"bf16": True, "model_init_kwargs": {"dtype": None}}),
    ],
)
def test_otherwise_the_weights_are_fp32(folder, extra, options):
    assert {each.dtype for each in make_sft(folder, extra=extra, **options).model.parameters()} == {torch.float32}


def test_a_named_reference_loads_like_the_base_so_that_the_kl_starts_at_zero(folder):
    trainer = make_trainer(model=folder, extra=lora() | {"ref_model": folder}, bf16=True, beta=0.1)
    trainer.train()
    assert trainer.ref_model.dtype == torch.bfloat16 and logged(trainer, "kl") == [0]


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.bfloat16), (["--dtype", "float32"], torch.float32)])
def test_an_evaluation_holds_the_model_in_the_compute_dtype(folder, flags, dtype):
    (folder / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    flags = [*flags, "--dataset_name", str(folder / "rows.jsonl"), "--max_completion_length", "4", "--bf16", "true"]
    with patch.object(evaluator, "Learner", wraps=evaluator.Learner) as learner:
        main(
            [
                "eval",
                "--model_name_or_path",
                str(folder),
                "--reward_funcs",
                "tests.support.training.spread_reward",
                *flags,
            ]
        )
    assert learner.call_args.args[0].policy.dtype == dtype


@pytest.mark.parametrize(("options", "dtype"), [({"bf16": True}, torch.bfloat16), ({"bf16": False}, torch.float32)])
def test_4_bit_layers_compute_in_the_runs_dtype(folder, options, dtype):
    extra = lora() | {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    trainer = make_trainer(model=folder, extra=extra, beta=0.1, **options)
    with patch.object(bitsandbytes, "matmul_4bit", wraps=bitsandbytes.matmul_4bit) as product:
        trainer.train()
    assert {call.args[0].dtype for call in product.call_args_list} == {dtype}


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.dtypes |= {args[1].dtype} if operator.overloadpacket is torch.ops.aten._grouped_mm else set()
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss-sinks"])
def test_experts_train_in_bf16_and_keep_fp32_weights(name):
    exact = train_sft(tiny_model(name, num_experts_per_tok=4))  # all four experts, so that rounding changes no route
    trainer = make_sft(tiny_model(name, num_experts_per_tok=4), bf16=True, gradient_checkpointing=True)
    with GroupedProducts() as products:
        trainer.train()
    assert products.dtypes == {torch.bfloat16} and dtypes(trainer.model)[1] == {torch.float32}
    ours, expected = (
        update(each.model.model.layers[0].mlp.experts, each.start.model.layers[0].mlp.experts)
        for each in (trainer, exact)
    )
    assert relative_error(ours, expected) < 0.1


def test_a_block_fp8_checkpoint_is_dequantized_and_trains(folder, monkeypatch):
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    originals = {name: weight.float() for name, weight in weights.items() if name.endswith("_proj.weight")}
    for name, weight in originals.items():
        scale = weight.abs().max() / 448
        weights[name] = (weight / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], scale.item())
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [16, 16],
    }
    (folder / "config.json").write_text(json.dumps(config))
    validate = FineGrainedFP8HfQuantizer.validate_environment

    def on_an_h100(*args, **kwargs):
        """Without a GPU, transformers would dequantize by itself."""
        with patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda *_: (9, 0)):
            validate(*args, **kwargs)

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", on_an_h100)
    trainer = train_sft(folder)
    assert relative_error(flat(map(trainer.start.get_parameter, originals)), flat(originals.values())) < 0.05
    assert_matches_sft_oracle(trainer)
    trainer.save_model(folder.parent / "trained")
    assert torch.equal(flat(make_sft(folder.parent / "trained").model.parameters()), flat(trainer.model.parameters()))
