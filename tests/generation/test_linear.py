import pytest
import torch

from tests.support.models import tiny_model
from umbel.generation.linear import prepacked_linears
from umbel.modeling.head import float32_head


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (2, 9)])
@torch.no_grad()
def test_prepacked_layers_give_the_plain_ones_results_and_leave_no_trace(weights, shape):
    model, ids = tiny_model("phi-head-bias").to(weights), torch.arange(shape[0] * shape[1]).view(shape)
    with torch.autocast("cpu", torch.bfloat16):
        plain = model(ids).logits
        with prepacked_linears(model, rows=4):
            torch.testing.assert_close(model(ids).logits, plain, rtol=0.02, atol=0.05)
            with float32_head(model):
                torch.testing.assert_close(model(ids).logits, plain.float(), rtol=0.02, atol=0.05)
    assert not any("forward" in vars(module) for module in model.modules())
