"""The tiled MLP, and the checks of the options that save memory. tests/simulated has what needs a GPU."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.memory import largest_tensor
from tests.support.models import flat, relative_error, tiny_model
from tests.support.sft import assert_matches_sft_oracle, make_sft
from tests.support.training import make_config
from umbel.modeling.layers import decoder_layers
from umbel.modeling.tiling import TILES, tiled_mlps
from umbel.utils import memory

TILED = {"gradient_checkpointing": True, "tiled_mlp": True}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2-learned-positions"])
def test_tiles_are_smaller_and_each_gradient_is_accumulated_once(name, reentrant):
    trainer = make_sft(tiny_model(name), gradient_checkpointing_kwargs={"use_reentrant": reentrant}, **TILED)
    layer, lengths, accumulated = decoder_layers(trainer.model)[0], [], []
    for module in (layer, layer.mlp):
        module.register_forward_pre_hook(lambda _, args: lengths.append(args[0].size(1)))
    next(layer.mlp.parameters()).register_post_accumulate_grad_hook(accumulated.append)
    trainer.train()
    assert trainer.fast_paths["tiled_mlp"] and sum(lengths[1 : 1 + TILES]) == lengths[0] and len(accumulated) == 1
    assert_matches_sft_oracle(trainer)


@pytest.mark.parametrize("length", [1, 2, 3, 16, 37])
def test_the_backward_pass_sees_the_dropout_masks_of_the_forward_pass(length):
    adapter = LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
    model = get_peft_model(tiny_model(intermediate_size=256), adapter).train()
    layer, hidden = decoder_layers(model.get_base_model())[0], torch.randn(2, length, model.config.hidden_size)
    weights, sizes = [each for each in layer.mlp.parameters() if each.requires_grad], []

    def gradient(run):
        torch.manual_seed(0)
        return flat(torch.autograd.grad(run().square().sum(), weights))

    with layer.mlp.register_forward_pre_hook(lambda _, args: sizes.append(args[0].size(1))), tiled_mlps([layer]):
        with torch.no_grad(), largest_tensor() as largest:
            layer.mlp(hidden)
        tiles, tiled = hidden.split(sizes, dim=1), gradient(lambda: layer.mlp(hidden))
    assert relative_error(tiled, gradient(lambda: torch.cat([layer.mlp(each) for each in tiles], dim=1))) < 1e-5
    assert length < 37 or largest.elements < 2 * length * 256


def mixing_tokens():
    for layer in (model := tiny_model()).model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, args: (args[0].cumsum(1),))
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny_model("qwen3-moe", router_aux_loss_coef=0.0), "no dense MLP"),
        (lambda: tiny_model("bloom-alibi"), "TypeError"),
        (mixing_tokens, "logits differed"),
    ],
)
def test_an_mlp_that_cannot_be_tiled_runs_whole_and_says_why(make, reason, caplog):
    trainer = make_sft(make(), **TILED)
    trainer.train()
    assert reason in trainer.fast_paths["tiled_mlp"].reason and "MLPs are not tiled" in caplog.text
    assert_matches_sft_oracle(trainer)


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("name", ["activation_offloading", "tiled_mlp"])
def test_they_need_gradient_checkpointing(name):
    with pytest.raises(ValueError, match=f"`{name}=True` needs `gradient_checkpointing=True`"):
        make_config(**{name: True})


@pytest.mark.parametrize("name", ["activation_offloading", "offload_optimizer_for_sampling"])
def test_offloading_warns_on_a_cpu(name):
    with pytest.warns(UserWarning, match=f"`{name}=True` has no effect without a CUDA device"):
        make_config(gradient_checkpointing=True, **{name: True})


def test_a_containers_limit_bounds_the_host_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 9000\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.host_bytes() == 500
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.host_bytes() > 1000
