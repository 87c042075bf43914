"""Fused projections in decoding, and a frozen base that is held once."""

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.simulated import device
from tests.support.models import flat, naive_scores, tiny_model
from tests.support.sampling import assert_drawn_as_alone, run_engine, varied_requests
from umbel.generation import Engine, Request, Sampling

SAMPLING = Sampling(max_tokens=12)


def adapted(name="qwen2", **options):
    config = LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 3} | options)
    model = tiny_model(name)
    for bias in (each for key, each in model.named_parameters() if key.endswith("bias")):
        torch.nn.init.normal_(bias)
    return get_peft_model(model, config).eval().cuda()


def sample_and_check(model):
    with Engine(model, SAMPLING) as engine:
        assert_drawn_as_alone(model, SAMPLING, run_engine(engine, varied_requests(4, group=2, longest=12)))
    assert engine.fast_paths["fused_projections"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["up_proj"], "use_rslora": True},
        {"use_dora": True},
        {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {"v_proj": 11}},
        {"lora_bias": True, "target_modules": ["q_proj"]},
    ],
    ids=str,
)
def test_adapters_of_any_shape_decode_as_in_peft(options):
    sample_and_check(adapted(**options).get_base_model())


def test_the_adapters_that_are_active_at_each_rollout_apply():
    model = adapted()
    model.add_adapter("second", LoraConfig(target_modules=["k_proj", "down_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    sample_and_check(base := model.eval().cuda().get_base_model())
    with model.disable_adapter():
        sample_and_check(base)


def test_a_hook_that_changes_one_projections_input_still_applies():
    model = tiny_model().cuda()
    with Engine(model, SAMPLING) as engine:
        model.model.layers[1].self_attn.k_proj.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
        assert_drawn_as_alone(model, SAMPLING, run_engine(engine, varied_requests(4, group=2, longest=12)))


@pytest.mark.parametrize(("lora", "products"), [(False, 4), (True, 12)])
def test_a_layer_takes_four_matrix_products_and_three_times_as_many_with_lora(lora, products):
    model = adapted("llama").get_base_model() if lora else tiny_model().cuda()
    with Engine(model, SAMPLING) as engine, device.observed() as events:
        engine.submit(Request([5, 6], 0, max_tokens=1)).result()
    launched = [name for kind, name in events if kind == "launch" and name in ("mm", "addmm", "addmm_")]
    assert len(launched) == products * model.config.num_hidden_layers + 1  # and the head's


def test_a_small_update_that_merging_into_bf16_would_lose_reaches_the_sampler():
    model = adapted("llama").bfloat16().get_base_model()
    with torch.no_grad():
        for name, each in model.named_parameters():
            each.mul_(0.004 if "lora_B" in name else 1)
    layer = model.model.layers[0].mlp.down_proj
    assert ((layer.weight + layer.get_delta_weight("default")) == layer.weight).float().mean() > 0.8
    with Engine(model, SAMPLING) as engine:
        engine.submit(Request([5, 6], 0)).result()
        fused = engine._decoding._runner._copies[0].model.model.layers[0].mlp.down_proj.fused
        torch.testing.assert_close(fused.up @ fused.down, layer.get_delta_weight("default"), rtol=0.05, atol=1e-5)
        assert torch.equal(fused.weight, layer.weight)


def test_a_frozen_base_is_held_once_and_stays_as_it_was(tmp_path):
    model = tiny_model(hidden_size=256, intermediate_size=1024).to("cuda", torch.bfloat16).requires_grad_(False)
    start, size = flat(model.parameters()), sum(each.nbytes for each in model.parameters())
    scores = naive_scores(model, [5, 6], [7, 8])[0]
    before = torch.cuda.memory_allocated()
    for _ in range(2):
        with Engine(model, SAMPLING) as engine:
            engine.submit(Request([5, 6], 0)).result()
            assert engine.fast_paths["fused_projections"] and torch.cuda.memory_allocated() - before < 0.05 * size

    assert torch.equal(naive_scores(model, [5, 6], [7, 8])[0], scores)
    model.save_pretrained(tmp_path)
    assert torch.equal(flat(AutoModelForCausalLM.from_pretrained(tmp_path).parameters()), start)
    Accelerator().save_model(model, tmp_path / "plain")
    assert load_file(tmp_path / "plain" / "model.safetensors").keys() == dict(model.named_parameters()).keys()


def test_a_frozen_base_moves_only_once():
    model, addresses = tiny_model().to("cuda", torch.bfloat16).requires_grad_(False), []
    for _ in range(2):
        with Engine(model, SAMPLING) as engine:
            engine.submit(Request([5, 6], 0)).result()
        addresses.append([each.data_ptr() for each in model.parameters()])
    assert addresses[0] == addresses[1]


def test_weights_that_train_stay_where_they_are():
    model = tiny_model().to("cuda", torch.bfloat16)
    addresses = [each.data_ptr() for each in model.parameters()]
    with Engine(model, SAMPLING) as engine:
        engine.submit(Request([5, 6], 0)).result()
    assert [each.data_ptr() for each in model.parameters()] == addresses
