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
    """A teacher whose next-token distribution is mixed into the model's.

    The sampler reports log-probabilities under the mixture.

    Attributes:
        share: The teacher's weight in the mixture.
    """

    teacher: PreTrainedModel
    share: float

    def logits(self, own: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """Return logits whose softmax at `temperature` is the mixture of the two distributions."""
        teacher = F.pad(teacher.float(), (0, own.size(-1) - teacher.size(-1)), value=-math.inf)
        # A token that is masked for the model is masked for the teacher too.
        teacher = (teacher.masked_fill(own.isneginf(), -math.inf) / temperature).log_softmax(-1)
        own = (own.float() / temperature).log_softmax(-1)
        return torch.logaddexp(own + math.log1p(-self.share), teacher + math.log(self.share)) * temperature

    def readable(self, ids: Tensor) -> Tensor:
        """Clamp token ids to the teacher's vocabulary.

        A padded output head may sample an id that the teacher lacks. Training stops there, so any valid id can replace
        it.
        """
        return ids.clamp(max=vocabulary_size(self.teacher) - 1)
