import pytest
import torch
from transformers import LlamaConfig
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm

from tests.support.models import flat, relative_error
from umbel.modeling.lean import lean_layers

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64


def random_norm(kind, dtype=FP32):
    torch.manual_seed(0)
    norm = kind(32, eps=0.01)
    torch.nn.init.normal_(norm.weight)
    return norm.to(dtype)


def random_mlp(kind, activation="silu"):
    torch.manual_seed(0)
    return kind(LlamaConfig(hidden_size=32, intermediate_size=48, hidden_act=activation))


def output_and_gradients(layer, states):
    output = layer(states := states.detach().requires_grad_())
    mix = torch.linspace(-1, 2, output.numel()).view_as(output)
    return output, torch.autograd.grad((output * mix).sum(), [states, *layer.parameters()])


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Qwen3RMSNorm, GemmaRMSNorm, Olmo2RMSNorm])
@pytest.mark.parametrize(("inputs", "weights"), [(FP32, FP32), (BF16, BF16), (BF16, FP32), (FP32, BF16), (FP64, FP64)])
@pytest.mark.parametrize("size", [0.05, 30.0])  # below and above the root of epsilon
def test_values_are_the_models_own_and_gradients_are_autograds(kind, inputs, weights, size):
    norm = random_norm(kind, weights)
    states = (torch.randn(2, 7, 3, 32) * size).to(inputs).transpose(1, 2)
    with lean_layers(norm), torch.autocast("cpu", BF16):
        output, gradients = output_and_gradients(norm, states)
    plain_output, plain_gradients = output_and_gradients(norm, states)

    assert torch.equal(output, plain_output)
    for ours, plain in zip(gradients, plain_gradients, strict=True):
        assert relative_error(flat([ours]), flat([plain])) < (0.01 if BF16 in (inputs, weights) else 1e-6)
    assert "forward" not in vars(norm)


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Qwen3RMSNorm])
def test_only_the_input_and_the_weight_are_saved(kind):
    norm, states, saved = random_norm(kind, BF16), torch.ones(5, 32, dtype=BF16, requires_grad=True), []
    with lean_layers(norm), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        norm(states)
    assert [each.data_ptr() for each in saved] == [states.data_ptr(), norm.weight.data_ptr()]


@pytest.mark.parametrize("kind", [LlamaMLP, Qwen3MLP])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_an_mlps_values_and_gradients_are_unchanged(kind, activation, is_mixed):
    mlp, states = random_mlp(kind, activation), torch.randn(2, 7, 32) * 5
    with torch.autocast("cpu", BF16, enabled=is_mixed):
        plain = output_and_gradients(mlp, states)
        with lean_layers(mlp):
            torch.testing.assert_close(output_and_gradients(mlp, states), plain, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [LlamaMLP, Qwen3MLP])
def test_an_mlp_saves_three_wide_tensors_not_four(kind):
    mlp, saved = random_mlp(kind), []
    with lean_layers(mlp), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        mlp(torch.ones(5, 32, requires_grad=True))
    assert [each.shape for each in saved].count((5, 48)) == 3


@pytest.mark.parametrize(
    ("layer", "forward"),
    [
        (random_mlp(LlamaMLP), lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x))),
        (random_mlp(LlamaMLP), lambda self, x: self.down_proj(self.gate_proj(x) + self.up_proj(x) / self.hidden_size)),
        (random_norm(LlamaRMSNorm), lambda self, x: self.weight * x.tanh()),
    ],
)
def test_a_patched_class_is_left_alone(layer, forward, monkeypatch):
    monkeypatch.setattr(type(layer), "forward", forward)
    states = torch.randn(3, 32)
    plain = output_and_gradients(layer, states)
    with lean_layers(layer):
        torch.testing.assert_close(output_and_gradients(layer, states), plain, rtol=0, atol=0)


def test_a_forward_that_someone_else_has_set_stays():
    norm = random_norm(LlamaRMSNorm)
    norm.forward = torch.neg
    with lean_layers(norm):
        assert norm(torch.ones(32)).sum() == -32
    assert norm.forward is torch.neg
