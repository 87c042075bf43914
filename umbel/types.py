"""The values that pass between the stages of training, and to and from the trainer's hooks."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.arrays import TupleView, as_array
from umbel.transcript import Transcript

__all__ = ["Completion", "Group", "ImageSpan", "MicroBatch", "Prompt", "Sample", "Sequence", "TeacherScores"]

Ids: TypeAlias = tuple[int, ...]


class Unset(int):
    """A default that can be told from the same number given on purpose."""


@dataclass(frozen=True)
class ImageSpan:
    """The `ids` of a prompt from `start` on, which stand for images. Any text between two images is part of it.

    Attributes:
        key: A negative hash of the pixels and of those ids. Where it differs, sequences share nothing further.
        token: The id at which the model puts an image's features.
        placeholders: The ids that the chat template wrote here, before the processor made room for the images.
        pixels: Each image as RGB bytes, `[height, width, 3]`.
    """

    start: int
    key: int
    token: int
    ids: Any = field(compare=False, repr=False)
    placeholders: Any = field(compare=False, repr=False)
    pixels: Any = field(compare=False, repr=False)

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)


Images: TypeAlias = tuple[ImageSpan, ...]


def keyed(ids: Any, images: Images) -> NDArray[np.int64]:
    """The ids, with each image token as its span's key. Equal keys mean equal inputs to the model."""
    keys = np.array(ids, dtype=np.int64)
    for span in images:
        part = keys[span.start : span.stop]
        part[part == span.token] = span.key
    return keys


@dataclass(frozen=True, eq=False)
class Sequence:
    """Tokens that a model reads from their start. Give lists, arrays or tensors; it holds arrays.

    Attributes:
        prompt: The ids that are only read.
        completion: The ids after them, which are scored. The other fields have a value for each of these, or are None.
        loss_mask: Whether the policy wrote it.
        logprobs: The sampler's log-probability of it, NaN where there is none.
        versions: The version of the policy that drew it.
        images: Those in the prompt, as `Prompt.images` has them.
    """

    prompt: Any
    completion: Any
    loss_mask: Any = None
    logprobs: Any = None
    versions: Any = None
    images: Images = ()

    def __post_init__(self) -> None:
        kinds = {"prompt": np.int32, "completion": np.int32, "loss_mask": bool, "logprobs": np.float32}
        for name, dtype in (kinds | {"versions": np.int32}).items():
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, values := as_array(values, dtype))
                if name != "prompt" and len(values) != len(self.completion):
                    raise ValueError(
                        f"A sequence has {len(self.completion)} completion tokens but {len(values)} entries in its "
                        f"`{name}`. Give one for each."
                    )

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)


def joined(sequence: Sequence) -> NDArray[np.int64]:
    """The prompt's ids, and then the completion's."""
    return np.concatenate([sequence.prompt, sequence.completion], dtype=np.int64, casting="unsafe")


def joined_keys(sequence: Sequence) -> NDArray[np.int64]:
    return keyed(joined(sequence), sequence.images)


@dataclass(frozen=True)
class Prompt:
    """A request for one completion of a data set row.

    Attributes:
        ids: The tokenised prompt.
        row: The row's columns, `prompt` among them.
        index: The row's place in its data set.
        seed: Fixes the random draws for this completion. Without one, a trainer draws independently.
        images: Where `ids` stand for images, and for which.
        group_seed: The same for all requests of a group.
    """

    ids: TupleView[Ids] = TupleView(np.int32)
    row: Mapping[str, Any] = field(default_factory=dict)
    index: int = 0
    seed: int = Unset(0)
    images: Images = ()
    group_seed: int | None = None

    @property
    def id_array(self) -> NDArray[Any]:
        return vars(self)["ids"]

    @property
    def key(self) -> tuple[Ids, Images]:
        """Equal for prompts that a model cannot tell apart."""
        return self.ids, self.images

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
        versions: From a stream that outlasts changes of the weights, the version that drew each token.
    """

    ids: TupleView[Ids] = TupleView(np.int32)
    finished: bool = True
    logprobs: TupleView[tuple[float, ...] | None] = TupleView(np.float32, None)
    versions: NDArray[Any] | None = field(default=None, compare=False)

    @property
    def id_array(self) -> NDArray[Any]:
        return vars(self)["ids"]

    @property
    def logprob_array(self) -> NDArray[Any] | None:
        return vars(self)["logprobs"]

    @property
    def length(self) -> int:
        return len(self.id_array)

    def first_tokens(self, count: int) -> "Completion":
        logprobs, versions = (None if each is None else each[:count] for each in (self.logprob_array, self.versions))
        return Completion(self.id_array[:count], False, logprobs, versions)


class Fork(NamedTuple):
    """From the completion's token `start` on, the policy read `prompt` in place of all that came before."""

    start: int
    prompt: NDArray[Any]
    images: Images = ()


@dataclass(eq=False)
class Sample:
    """An episode, and what training learns about it on the way to the loss.

    It is one `Sequence` or several. Its `completion`, and every value that is kept for each token, runs through
    theirs one after another.

    Attributes:
        loss_mask: For each completion token, whether the policy wrote it. Leave it empty if it wrote them all.
        extras: Fields of your own. Reward functions get them as keywords and the loss by `MicroBatch.extra`.
        rewards: Each reward function's raw result, NaN where it did not apply.
        reward: Their weighted sum, or None if no function applied.
        advantage: A scalar, or one value for each token.
        policy_version: The number of optimizer steps that the sampling policy had taken.
        old_logprobs: Under the sampling policy. Set only if the training pass cannot supply them.
        ref_logprobs: Under the reference. Set only if a KL term needs them.
        forks: Where each sequence after the first begins.
        versions: Each token's own policy version, if they differ. `policy_version` is then the oldest.
        transcript: Of an episode with tools, an environment or a harness.
        is_penalized: Whether it failed through the policy's fault. Its rewards are then replaced by the lower of 0 and
            its group's worst.
    """

    prompt: Prompt
    completion: Completion
    loss_mask: TupleView[tuple[bool, ...]] = TupleView(bool, ())
    extras: dict[str, Any] = field(default_factory=dict)
    rewards: tuple[float, ...] = ()
    reward: float | None = None
    advantage: Tensor = field(default_factory=lambda: torch.zeros(()))
    policy_version: int = Unset(0)
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    forks: tuple[Fork, ...] = ()
    versions: NDArray[Any] | None = None
    transcript: Transcript | None = None
    is_penalized: bool = False

    def __post_init__(self) -> None:
        if self.mask_array is None or not len(self.mask_array):
            vars(self)["loss_mask"] = np.broadcast_to(True, self.completion.length)  # which takes no memory
        self.check_lengths()

    @classmethod
    def from_completion(cls, prompt: Prompt, completion: Completion) -> "Sample":
        """With the completion's `versions` as its own."""
        if (versions := completion.versions) is None:
            return cls(prompt, completion)
        return cls(prompt, replace(completion, versions=None), policy_version=int(versions.min()), versions=versions)

    @classmethod
    def from_sequences(cls, prompt: Prompt, sequences: Iterable[Sequence], finished: bool = True) -> "Sample":
        """One episode of `prompt`'s row, as when the history is rewritten between turns. It gets one reward."""
        if not (parts := list(sequences)):
            raise ValueError(f"An episode of row {prompt.index} has no sequence. Give it at least one.")

        def column(name: str, filler: Any) -> NDArray[Any] | None:
            rows = [(getattr(part, name), len(part.completion)) for part in parts]
            filled = [np.full(length, filler) if row is None else row for row, length in rows]
            return np.concatenate(filled) if any(row is not None for row, _ in rows) else None

        if len({part.versions is None for part in parts}) > 1:
            raise ValueError(f"Only some sequences of row {prompt.index} have `versions`. Give them to all, or none.")
        starts, versions = np.cumsum([len(part.completion) for part in parts]).tolist(), column("versions", 0)
        return cls(
            replace(prompt, ids=parts[0].prompt, images=parts[0].images),
            Completion(column("completion", 0), finished, column("logprobs", np.nan)),
            column("loss_mask", True),
            policy_version=Unset(0) if versions is None or not len(versions) else int(versions.min()),
            forks=tuple(Fork(start, part.prompt, part.images) for start, part in zip(starts, parts[1:], strict=False)),
            versions=versions,
        )

    @property
    def sequences(self) -> list[Sequence]:
        """They share this sample's arrays."""
        versions = self.versions
        if versions is None and not isinstance(self.policy_version, Unset):
            versions = np.broadcast_to(np.int32(self.policy_version), self.completion.length)
        ids, further = self.completion.id_array, (self.mask_array, self.completion.logprob_array, versions)
        return [
            Sequence(prompt, ids[span], mask, logprobs, drawn_by, images)
            for prompt, images, span in self._spans()
            for mask, logprobs, drawn_by in [[None if column is None else column[span] for column in further]]
        ]

    @property
    def pairs(self) -> list[Sequence]:
        """The ids of each sequence, as arrays, and any images."""
        ids = self.completion.id_array
        return [Sequence(prompt, ids[span], images=images) for prompt, images, span in self._spans()]

    @property
    def mask_array(self) -> NDArray[np.bool_]:
        return vars(self)["loss_mask"]

    def first_tokens(self, count: int) -> "Sample":
        """A copy whose completion is cut short."""
        completion, versions = self.completion.first_tokens(count), self.versions
        versions = None if versions is None else versions[:count]
        return replace(self, completion=completion, loss_mask=self.mask_array[:count], versions=versions)

    @property
    def has_failed(self) -> bool:
        """Whether an error ended its episode. Reward functions are not called for such a sample."""
        return self.transcript is not None and self.transcript.has_failed

    @property
    def has_crashed(self) -> bool:
        """Whether its episode failed through no fault of the policy's, so that it has no reward and no loss."""
        return self.transcript is not None and self.transcript.ending == "crashed"

    def _spans(self) -> list[tuple[NDArray[Any], Images, slice]]:
        """Each sequence's prompt and images, and its part of the completion."""
        forks = [fork for fork in self.forks if fork.start < self.completion.length]
        starts = [0, *(fork.start for fork in forks), self.completion.length]
        prompts = [self.prompt.id_array, *(fork.prompt for fork in forks)]
        images = [self.prompt.images, *(fork.images for fork in forks)]
        return list(zip(prompts, images, map(slice, starts, starts[1:]), strict=True))

    def check_lengths(self) -> None:
        length = self.completion.length
        for name, values in (("loss mask", self.mask_array), ("log-probabilities", self.completion.logprob_array)):
            if values is not None and len(values) != length:
                raise ValueError(
                    f"A completion of row {self.prompt.index} has {length} tokens but {len(values)} entries in its "
                    f"{name}. Give one entry for each completion token."
                )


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
        teacher: How the teacher sees these tokens, if the trainer `reads` that.
        hidden_states: What the output head gets, as `[samples, tokens, width]`, if the trainer `reads` that.
        heads: The output of each of the trainer's own heads, as `[samples, tokens, …]`.
        units: The rows of each unit that `select_samples` returned, in its order. A lone sample is a unit of one.
        divergence: From the teacher, with gradient. It comes with `teacher`, and is the reverse KL unless the trainer
            selects another.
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
    hidden_states: Tensor | None = None
    heads: Mapping[str, Tensor] = field(default_factory=dict)
    units: list[slice] = field(default_factory=list)
    divergence: Tensor | None = None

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
    lengths = [sample.completion.length for sample in samples]
    table = np.zeros((len(samples), max(lengths)), dtype=np.float32)
    for row, sample, length, value in zip(table, samples, lengths, values, strict=True):
        value = value.detach().float().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        if value.shape not in ((), (length,)):
            raise ValueError(
                f"A completion of row {sample.prompt.index} has {length} tokens but a value of shape "
                f"{tuple(value.shape)}. Give a scalar, or one value for each token."
            )
        row[:length] = value
    return torch.from_numpy(table).to(device, non_blocking=True)
