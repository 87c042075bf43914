"""What a source that samples tells `AsyncSource`, which starts its rollouts early."""

from abc import abstractmethod
from typing import NamedTuple

from umbel.rollouts.prompts import Prompts
from umbel.rollouts.rollouts import Rollouts
from umbel.trainers.base.source import Data, Source
from umbel.utils.metrics import Metrics


class RolloutShape(NamedTuple):
    """A rollout has `prompts` groups, and is dealt out as so many `batches`. `dealt` counts those of the run so far."""

    prompts: int
    group_size: int
    batches: int
    dealt: int


class SampledSource(Source[Data]):
    """Each rollout's prompts come from one `take` of its `feed`.

    Attributes:
        tokens: How many prompt and completion tokens have been sampled, if it counts them.
    """

    can_save_after_error = True
    feed: Prompts
    maker: Rollouts
    metrics: Metrics
    tokens = 0

    @property
    @abstractmethod
    def shape(self) -> RolloutShape: ...

    @abstractmethod
    def versions_in(self, data: Data) -> list[int]:
        """For each of a step's samples, the oldest version of the policy that drew a token of it."""
