"""The values that pass between the stages of training, and to and from the trainer's hooks."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

__all__ = ["Completion", "Group", "MicroBatch", "Prompt", "Sample", "TeacherScores"]

Ids: TypeAlias = tuple[int, ...]


class TokenPair(NamedTuple):
    """All that a model needs to score a completion."""

    prompt: Ids
    completion: Ids

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)


@dataclass(frozen=True)
class Prompt:
    """A request for one completion of a data set row.

    Attributes:
        ids: The tokenised prompt.
        row: The row's columns, `prompt` among them.
        index: The row's place in its data set.
        seed: Fixes the random draws for this completion.
    """

    ids: Ids
    row: Mapping[str, Any] = field(default_factory=dict)
    index: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", _as_tuple(self.ids))

    @property
    def content(self) -> Any:
        """The row's string or messages. It is a copy, so that appending a turn does not change the data set."""
        return copy.deepcopy(self.row["prompt"])


@dataclass(frozen=True)
class Completion:
    """What a generation back end returns for one prompt.

    Attributes:
        ids: The sampled tokens, unpadded, with the stop token if one was drawn.
        finished: False if the length limit cut the completion short.
        logprobs: The sampler's log-probability of each token, at the sampling temperature.
    """

    ids: Ids
    finished: bool = True
    logprobs: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", _as_tuple(self.ids))
        if self.logprobs is not None:  # an environment's tokens have none
            values = (torch.nan if value is None else value for value in _as_tuple(self.logprobs))
            object.__setattr__(self, "logprobs", tuple(values))


@dataclass(eq=False)
class Sample:
    """A completion, and what training learns about it on the way to the loss.

    Attributes:
        loss_mask: For each completion token, whether the policy wrote it. Leave it empty if it wrote them all.
        extras: Fields of your own. Reward functions get them as keywords and the loss by `MicroBatch.extra`.
        rewards: Each reward function's raw result, NaN where it did not apply.
        reward: Their weighted sum, or None if no function applied.
        advantage: A scalar, or one value for each token.
        policy_version: The number of optimizer steps that the sampling policy had taken.
        old_logprobs: Under the sampling policy. Set only if the training pass cannot supply them.
        ref_logprobs: Under the reference. Set only if a KL term needs them.
    """

    prompt: Prompt
    completion: Completion
    loss_mask: tuple[bool, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)
    rewards: tuple[float, ...] = ()
    reward: float | None = None
    advantage: Tensor = field(default_factory=lambda: torch.zeros(()))
    policy_version: int = 0
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None

    def __post_init__(self) -> None:
        length = len(self.completion.ids)
        self.loss_mask = tuple(map(bool, _as_tuple(self.loss_mask))) or (True,) * length
        for name, values in (("loss mask", self.loss_mask), ("log-probabilities", self.completion.logprobs)):
            if values is not None and len(values) != length:
                raise ValueError(
                    f"A completion of row {self.prompt.index} has {length} tokens but {len(values)} entries in its "
                    f"{name}. Give one entry for each completion token."
                )

    @property
    def tokens(self) -> TokenPair:
        return TokenPair(self.prompt.ids, self.completion.ids)


@dataclass(eq=False)
class Group:
    """The completions of one data set row."""

    samples: list[Sample]

    @property
    def rewards(self) -> Tensor:
        """Each completion's total reward, NaN where no function applied."""
        return torch.tensor([torch.nan if sample.reward is None else sample.reward for sample in self.samples])


class TeacherScores(NamedTuple):
    """A micro-batch's tokens at `kd_temperature`, over the ids that student and teacher share.

    Attributes:
        logprobs: Under the teacher.
        student_logprobs: Under the trained policy, with gradient.
        reverse_kl: KL(student ‖ teacher) over the whole vocabulary, with gradient.
    """

    logprobs: Tensor
    student_logprobs: Tensor
    reverse_kl: Tensor


@dataclass(frozen=True)
class MicroBatch:
    """What a per-token loss sees. Every tensor is `[samples, tokens]` and is 0 wherever `mask` is false.

    Attributes:
        mask: The tokens that count: the policy's own, without padding.
        logprobs: Under the trained policy, with gradient.
        entropy: Of the trained policy at each token, with gradient.
        advantages: A sample's scalar advantage is repeated along its tokens.
        old_logprobs: Under the policy that sampled. On-policy, this is `logprobs.detach()`.
        sampler_logprobs: As the generation back end reported them, or else `old_logprobs`.
        ref_logprobs: Under the reference, or None when `beta` is 0.
        high_entropy: The tokens within the step's `top_entropy_quantile`.
        engine_correction: Under vLLM, the weight of each token, or as `[samples, 1]` of each completion, that makes up
            for the engine's rounding. The trainer applies it, except that the `vespo` loss takes it into its kernel.
        teacher: Under `MiniLLMTrainer`, how the teacher sees these tokens.
    """

    samples: list[Sample]
    mask: Tensor
    logprobs: Tensor
    entropy: Tensor
    advantages: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    ref_logprobs: Tensor | None
    high_entropy: Tensor
    engine_correction: Tensor | None = None
    teacher: TeacherScores | None = None

    def extra(self, name: str) -> Tensor:
        """A numeric field of `Sample.extras`, with one value for each sample or for each token."""
        if missing := [sample for sample in self.samples if name not in sample.extras]:
            raise KeyError(
                f"A sample of row {missing[0].prompt.index} has no extra field {name!r}, only "
                f"{sorted(missing[0].extras)}. Set `sample.extras[{name!r}]` on every sample in an earlier hook."
            )
        return spread(self.samples, [sample.extras[name] for sample in self.samples], self.mask.device) * self.mask


def spread(samples: list[Sample], values: list[Any], device: torch.device) -> Tensor:
    """Lay out a scalar or a per-token sequence for each sample as a zero-padded `[samples, tokens]` tensor."""
    lengths = [len(sample.completion.ids) for sample in samples]
    table = torch.zeros(len(samples), max(lengths))
    for row, sample, length, value in zip(table, samples, lengths, values, strict=True):
        value = torch.as_tensor(value, dtype=torch.float32)
        if value.shape not in ((), (length,)):
            raise ValueError(
                f"A completion of row {sample.prompt.index} has {length} tokens but a value of shape "
                f"{tuple(value.shape)}. Give a scalar, or one value for each token."
            )
        row[:length] = value
    return table.to(device, non_blocking=True)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    """Hooks may hand us lists, arrays or tensors."""
    return tuple(values.tolist() if hasattr(values, "tolist") else values)
