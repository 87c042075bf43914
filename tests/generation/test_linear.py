import pytest
import torch

from tests.support.models import tiny_model
from umbel.generation.linear import prepacked_linears
from umbel.modeling.head import float32_head


@pytest.mark.parametrize(
    ("weights", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)]
)
@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (2, 9)])
@torch.no_grad()
def test_prepacked_layers_give_the_plain_ones_results_and_leave_no_trace(weights, autocast, shape):
    model, ids = tiny_model("phi-head-bias").to(weights), torch.arange(shape[0] * shape[1]).view(shape)
    tolerance = {"rtol": 0.02, "atol": 0.05} if autocast else {}
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        plain = model(ids).logits
        with prepacked_linears(model, rows=4):
            torch.testing.assert_close(model(ids).logits, plain, **tolerance)
            with float32_head(model):
                torch.testing.assert_close(model(ids).logits, plain.float(), **tolerance)
    assert not any("forward" in vars(module) for module in model.modules())
