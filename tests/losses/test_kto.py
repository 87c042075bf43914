import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.memory import largest_tensor
from umbel.losses import FusedLinearKTOLoss


@given(
    labels=st.lists(st.booleans(), min_size=1, max_size=5),
    has_bias=st.booleans(),
    kl=st.sampled_from([0.0, 1.5, -2.0]),
    loss_type=st.sampled_from(["kto", "apo_zero_unpaired"]),
    chunk_size=st.integers(1, 40),
)
def test_loss_statistics_and_gradients_equal_the_naive_ones(labels, has_bias, kl, loss_type, chunk_size):
    torch.manual_seed(chunk_size)
    rows = len(labels)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((rows, 6, 5), (37, 5), (37,)))
    targets, reference = torch.randint(37, (rows, 6)), torch.randn(rows) - 15
    for row in range(rows):
        targets[row, :row] = -100

    naive, sums, z = 0, torch.zeros(4, 2), max(kl, 0) * (loss_type == "kto")
    for row, label in enumerate(labels):
        logits = hidden[row, row:] @ weight.T + has_bias * bias
        logps = logits.log_softmax(-1)[range(6 - row), targets[row, row:]].sum()
        h = logps - reference[row]
        naive = (
            naive + (2 * (1 - torch.sigmoid(0.2 * (h - z))) if label else 3 * (1 - torch.sigmoid(0.2 * (z - h)))) / rows
        )
        sums[:, 1 - label] += torch.tensor([logps.item(), logits.mean().item(), 0.2 * h.item(), 1])

    fused = FusedLinearKTOLoss(0.2, 2.0, 3.0, loss_type, chunk_size=chunk_size)
    loss, statistics = fused(hidden, weight, targets, torch.tensor(labels), reference, kl, bias if has_bias else None)
    gradients = [torch.autograd.grad(each, [hidden, weight, bias], materialize_grads=True) for each in (loss, naive)]
    torch.testing.assert_close(
        (loss, torch.stack(statistics), gradients[0]), (naive, sums.flatten(), gradients[1]), rtol=1e-4, atol=1e-5
    )
    assert not any(value.requires_grad for value in statistics)


def test_a_row_that_is_not_finite_shows_in_the_loss_and_not_in_the_statistics():
    hidden, weight, targets = torch.randn(2, 3, 4), torch.randn(9, 4), torch.zeros(2, 3, dtype=torch.long)
    _, clean = FusedLinearKTOLoss()(hidden[:1], weight, targets[:1], torch.tensor([True]), torch.zeros(1))
    hidden[1] = torch.nan
    loss, statistics = FusedLinearKTOLoss()(hidden, weight, targets, torch.tensor([True, False]), torch.zeros(2))
    assert loss.isnan()
    torch.testing.assert_close(statistics[:6], clean[:6])


def test_no_tensor_holds_tokens_by_vocabulary():
    hidden, weight = torch.randn(4, 128, 8, requires_grad=True), torch.randn(20_000, 8, requires_grad=True)
    with largest_tensor() as largest:
        FusedLinearKTOLoss()(hidden, weight, torch.ones(4, 128).long(), torch.ones(4).bool(), torch.zeros(4))[
            0
        ].backward()
    assert largest.elements <= 2**20


def test_labels_of_minus_one_and_an_unknown_loss_are_refused():
    with pytest.raises(ValueError, match="must be booleans"):
        FusedLinearKTOLoss()(
            torch.ones(1, 1, 1), torch.ones(2, 1), torch.ones(1, 1).long(), -torch.ones(1), torch.ones(1)
        )
    with pytest.raises(ValueError, match="apo_zero_unpaired"):
        FusedLinearKTOLoss(loss_type="apo")
