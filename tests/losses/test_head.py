import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.memory import largest_tensor
from umbel.losses import LogitTransform, chunked_logprobs


@given(
    chunk_size=st.integers(1, 40),
    has_bias=st.booleans(),
    scale=st.sampled_from([1.0, 0.5]),
    softcap=st.sampled_from([None, 3.0]),
    temperature=st.sampled_from([1.0, 0.5]),
    outputs=st.sampled_from([[0], [1], [0, 1]]),
)
def test_values_and_gradients_equal_the_naive_heads(chunk_size, has_bias, scale, softcap, temperature, outputs):
    torch.manual_seed(chunk_size)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((7, 5), (37, 5), (37,)))
    targets, upstream = torch.randint(37, (7,)), torch.randn(2, 7)

    logits = (hidden @ weight.T + has_bias * bias) * scale
    logprobs = ((logits if softcap is None else softcap * (logits / softcap).tanh()) / temperature).log_softmax(-1)
    naive = logprobs[range(7), targets], -(logprobs.exp() * logprobs).sum(-1)
    transform = LogitTransform(scale, softcap, temperature)
    ours = chunked_logprobs(hidden, weight, targets, bias if has_bias else None, transform, chunk_size)

    def gradients(results):
        loss = sum((results[number] * upstream[number]).sum() for number in outputs)
        return torch.autograd.grad(loss, [hidden, weight, bias], materialize_grads=True)

    torch.testing.assert_close(ours, naive, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(gradients(ours), gradients(naive), rtol=1e-4, atol=5e-5)


def test_temperature_by_hand():
    transform = LogitTransform(temperature=0.5)
    logprobs, _ = chunked_logprobs(torch.ones(1, 1), torch.tensor([[2.0], [0]]), torch.tensor([0]), transform=transform)
    assert logprobs.item() == pytest.approx(-0.01815, abs=1e-5)


def test_no_tensor_holds_tokens_by_vocabulary():
    hidden, weight = torch.randn(512, 8, requires_grad=True), torch.randn(20_000, 8, requires_grad=True)
    with largest_tensor() as largest:
        sum(chunked_logprobs(hidden, weight, torch.arange(512))).sum().backward()
    assert largest.elements <= 2**20 < 512 * 20_000 / 9
