"""A model and token pairs in, per-token log-probabilities out."""

from umbel.scoring.packing import Packer
from umbel.scoring.readers import Reader, RowScore
from umbel.scoring.scorer import Scorer

__all__ = ["Packer", "Reader", "RowScore", "Scorer"]
