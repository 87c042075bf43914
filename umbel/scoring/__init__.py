"""Scoring, which computes per-token log-probabilities of sequences under a model."""

from umbel.scoring.packing import Packer
from umbel.scoring.readers import Reader, RowScore
from umbel.scoring.scorer import Scorer

__all__ = ["Packer", "Reader", "RowScore", "Scorer"]
