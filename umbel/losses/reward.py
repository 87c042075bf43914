"""The loss of a reward model."""

import torch.nn.functional as F
from torch import Tensor


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, margins: Tensor, centering: float = 0.0) -> Tensor:
    """Return each pair's loss, given its two rewards. `centering` weights a penalty on their squared sum."""
    return centering * (chosen + rejected).square() - F.logsigmoid(chosen - rejected - margins)
