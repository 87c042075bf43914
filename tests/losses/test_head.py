import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.heads import head_errors, restricted_head_errors
from tests.support.memory import largest_tensor
from umbel.kernels.head_plain import LOWEST_LOGIT
from umbel.losses import LogitTransform, chunked_logprobs
from umbel.losses.head import Head, score_head

TRANSFORMS = [LogitTransform(), LogitTransform(0.5, 3.0, 0.7)]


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


@given(
    st.sampled_from(TRANSFORMS),
    st.sampled_from([None, *TRANSFORMS]),
    st.sampled_from([512, 2499, 4000]),
    st.sampled_from([0, 511, 512, 1000, 2499, 2500]),
)
def test_a_barred_id_is_as_if_the_vocabulary_lacked_it(transform, teacher, chunk_size, barred):
    outputs = [0, 1, 4] if teacher else [0, 1]
    assert max(head_errors(Head, transform, teacher, outputs, chunk_size, barred=barred)) < 2e-5


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("beta", "chunk_size"), [(1, 512), (0, 1001), (1, 4000)])
def test_each_token_is_normalized_over_its_allowed_ids(transform, beta, chunk_size):
    assert max(restricted_head_errors(Head, transform, beta, chunk_size)) < 2e-5


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("barred", [0, 3, 6])
def test_barring_among_given_logits_over_a_shortened_vocabulary(transform, barred):
    logits, theirs = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
    logits, before, kept = logits.requires_grad_(), logits.clone(), [n for n in range(6) if n != barred]

    def results(ours, teacher, target):
        scores = torch.stack(score_head(ours, torch.full((4,), target), teacher, True, True, chunk_size=1)[:5])
        return scores, torch.autograd.grad(scores.sum(), logits)

    heads = [Head(each, None, None, transform, barred).at(0.5, 6) for each in (logits, theirs)]
    without = [Head(each[:, kept], None, None, transform).at(0.5) for each in (logits, theirs)]
    torch.testing.assert_close(results(*heads, 5), results(*without, kept.index(5)))
    torch.testing.assert_close(heads[0].logits()[:, kept], without[0].logits())
    assert (heads[0].logits(slice(barred, None))[:, :1] == LOWEST_LOGIT).all()
    assert torch.equal(logits, before)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_barred_target_is_impossible_but_gives_no_nan(transform):
    hidden, weight = torch.randn(3, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    logprobs = score_head(Head(hidden, weight, None, transform, 2), torch.full((3,), 2)).logprobs
    logprobs.sum().backward()
    assert not logprobs.exp().any() and not weight.grad[2].any()
    assert logprobs.isfinite().all() and hidden.grad.isfinite().all()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_target_is_top_if_it_is_the_argmax(transform):
    hidden, weight = torch.randn(2, 40, 8, generator=torch.Generator().manual_seed(0))
    best = (hidden @ weight.T).argmax(-1)
    targets = torch.where(torch.arange(40) % 2 == 0, best, (best + 1) % 40)
    assert score_head(Head(hidden, weight, None, transform), targets, chunk_size=7).is_top.tolist() == [1, 0] * 20
