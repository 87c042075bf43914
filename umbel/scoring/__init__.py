"""A model and token pairs in, per-token log-probabilities out."""

from umbel.scoring.logits import RowScore
from umbel.scoring.packing import Packer
from umbel.scoring.scorer import Scorer, TokenScores

__all__ = ["Packer", "RowScore", "Scorer", "TokenScores"]
