"""Sampling each token from a mixture of the model's distribution and a teacher's."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from umbel.utils.models import vocabulary_size


@dataclass(frozen=True)
class Mixture:
    """The teacher has a `share` in each token's probability. The sampler reports the mixture's log-probabilities."""

    teacher: PreTrainedModel
    share: float

    def logits(self, own: Tensor, taught: Tensor, temperature: float) -> Tensor:
        """Logits that give the mixture once they are divided by `temperature`."""
        taught = F.pad(taught.float(), (0, own.size(-1) - taught.size(-1)), value=-math.inf)
        taught = (taught.masked_fill(own.isneginf(), -math.inf) / temperature).log_softmax(-1)  # barred stays barred
        own = (own.float() / temperature).log_softmax(-1)
        return torch.logaddexp(own + math.log1p(-self.share), taught + math.log(self.share)) * temperature

    def readable(self, ids: Tensor) -> Tensor:
        """A padded head may draw an id that the teacher lacks. Training stops there, so any other will do."""
        return ids.clamp(max=vocabulary_size(self.teacher) - 1)
