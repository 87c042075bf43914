"""The data types that pass between the stages of training, and to and from the trainer's hooks."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.arrays import TupleView, as_array, joined_top
from umbel.routes import Routes
from umbel.transcript import Transcript

__all__ = ["Completion", "Group", "ImageSpan", "MicroBatch", "Prompt", "Sample", "Sequence", "TeacherScores"]

Ids: TypeAlias = tuple[int, ...]


class Unset(int):
    """An integer default that can be distinguished from the same number passed explicitly."""


@dataclass(frozen=True)
class ImageSpan:
    """The range of a prompt's token ids that represents its images, including any text between two images.

    Attributes:
        start: The index in the prompt at which the span begins.
        key: A negative hash of the pixels and of `ids`. Sequences with different keys share no prefix past this point.
        token: The image token id, at which the model inserts an image's features.
        ids: The token ids in the span.
        placeholders: The ids that the chat template wrote here, before the processor expanded them into image tokens.
        pixels: Each image as RGB bytes of shape `[height, width, 3]`.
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
    """Return `ids` with each image token replaced by its span's key, so that equal values mean equal model inputs."""
    keys = np.array(ids, dtype=np.int64)
    for span in images:
        part = keys[span.start : span.stop]
        part[part == span.token] = span.key
    return keys


@dataclass(frozen=True, eq=False)
class Sequence:
    """A prompt and a completion that a model reads as one sequence.

    The fields accept lists, arrays or tensors, and are stored as NumPy arrays. `loss_mask`, `logprobs`, `versions`
    and `allowed` each have one value per completion token, or are None.

    Attributes:
        prompt: The token ids that the model conditions on, and that are not scored.
        completion: The token ids that follow the prompt, and that are scored.
        loss_mask: Whether the policy generated each token.
        logprobs: The sampler's log-probability of each token, or NaN where there is none.
        versions: The version of the policy that sampled each token.
        images: The images in the prompt, in the same form as `Prompt.images`.
        allowed: The ids that each token was sampled from, in the same form as `Completion.allowed`.
        routes: The experts that sampled the tokens, in the same form as `Completion.routes`.
        top: The sampler's likeliest tokens at each position, in the same form as `Completion.top`.
    """

    prompt: Any
    completion: Any
    loss_mask: Any = None
    logprobs: Any = None
    versions: Any = None
    images: Images = ()
    allowed: Any = None
    routes: tuple[Routes, ...] = ()
    top: Any = None

    def __post_init__(self) -> None:
        kinds = {"prompt": np.int32, "completion": np.int32, "loss_mask": bool, "logprobs": np.float32}
        for name, dtype in (kinds | {"versions": np.int32, "allowed": object}).items():
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, values := as_array(values, dtype))
                if name != "prompt" and len(values) != len(self.completion):
                    raise ValueError(
                        f"A sequence has {len(self.completion)} completion tokens but {len(values)} entries in its "
                        f"`{name}`. Give one entry per completion token."
                    )

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)


def joined(sequence: Sequence) -> NDArray[np.int64]:
    """Return the prompt's ids followed by the completion's ids."""
    return np.concatenate([sequence.prompt, sequence.completion], dtype=np.int64, casting="unsafe")


def joined_keys(sequence: Sequence) -> NDArray[np.int64]:
    return keyed(joined(sequence), sequence.images)


@dataclass(frozen=True)
class Prompt:
    """A request for one completion of a dataset row.

    Attributes:
        ids: The tokenized prompt.
        row: The row's columns, including `prompt`.
        index: The index of the row in its dataset.
        seed: The seed that fixes the random draws for this completion. Within a hook, a second request with the same
            seed gets fresh draws. Without a seed, a trainer samples each request independently.
        images: The spans of `ids` that represent images, with their pixels.
        group_seed: A seed that is the same for all requests of a group.
        teacher: In self-distillation, the privileged prompt that the teacher sees in place of this one.
    """

    ids: TupleView[Ids] = TupleView(np.int32)
    row: Mapping[str, Any] = field(default_factory=dict)
    index: int = 0
    seed: int = Unset(0)
    images: Images = ()
    group_seed: int | None = None
    teacher: "Prompt | None" = None

    @property
    def id_array(self) -> NDArray[Any]:
        return vars(self)["ids"]

    @property
    def key(self) -> tuple[Ids, Images]:
        """A hashable value that is equal for prompts that give the model identical inputs."""
        return self.ids, self.images

    @property
    def content(self) -> Any:
        """A copy of the row's prompt string or messages. Appending a turn to the copy does not change the dataset."""
        return copy.deepcopy(self.row["prompt"])


@dataclass(frozen=True)
class Completion:
    """The output of a generation backend for one prompt.

    Attributes:
        ids: The sampled token ids without padding, including the stop token if one was sampled.
        finished: False if the completion was truncated at the length limit.
        logprobs: The sampler's log-probability of each token, at the sampling temperature.
        versions: The policy version that sampled each token. It is set by streams that keep running across weight
            updates.
        allowed: For each token that was sampled under a grammar, the bitmask of the ids that the grammar allowed, as
            `bytes` with the lowest bit first. Other tokens have None. The sampler's and the trainer's
            log-probabilities are both normalized over these ids.
        routes: With `routing_replay`, the records of the experts that the sampler chose for the prompt's and the
            completion's tokens. A record knows its own tokens, and applies only up to the first that has changed.
        top: The sampler's likeliest tokens at each position, if the loss needs them. `top["ids"]` and `top["logprobs"]`
            have the shape `[tokens, k]`. An entry that does not exist, or was filtered out, has a log-probability of
            -inf.
    """

    ids: TupleView[Ids] = TupleView(np.int32)
    finished: bool = True
    logprobs: TupleView[tuple[float, ...] | None] = TupleView(np.float32, None)
    versions: NDArray[Any] | None = field(default=None, compare=False)
    allowed: NDArray[Any] | None = field(default=None, compare=False, repr=False)
    routes: tuple[Routes, ...] = field(default=(), compare=False, repr=False)
    top: NDArray[Any] | None = field(default=None, compare=False, repr=False)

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
        """Return a copy that is truncated to `count` tokens and marked as unfinished."""
        columns = self.logprob_array, self.versions, self.allowed, self.top
        logprobs, versions, allowed, top = (None if each is None else each[:count] for each in columns)
        return Completion(self.id_array[:count], False, logprobs, versions, allowed, self.routes, top)


class Fork(NamedTuple):
    """The start of a new sequence within a sample.

    From completion token `start` onward, the policy conditioned on `prompt` instead of on all earlier tokens.
    """

    start: int
    prompt: NDArray[Any]
    images: Images = ()


@dataclass(eq=False)
class Sample:
    """One episode, with the rewards, advantages and log-probabilities that training computes for it.

    A sample consists of one or more `Sequence`s. Its `completion` is the concatenation of their completions, and every
    per-token value is concatenated in the same order.

    Attributes:
        loss_mask: Whether the policy generated each completion token. Leave it empty if the policy generated them all.
        extras: Your own fields. Reward functions receive them as keyword arguments, and a loss reads them with
            `MicroBatch.extra`.
        rewards: The raw result of each reward function, or NaN where the function did not apply.
        reward: The weighted sum of `rewards`, or None if no function applied.
        advantage: The advantage, as a scalar or with one value per token.
        policy_version: The number of optimizer steps that the sampling policy had taken.
        old_logprobs: The log-probabilities under the sampling policy. They are set only if the training pass cannot
            supply them.
        ref_logprobs: The log-probabilities under the reference model. They are set only if a KL term needs them.
        forks: The start of each sequence after the first.
        versions: The policy version of each token, if the versions differ. `policy_version` is then the oldest one.
        transcript: The record of the episode, if it used tools, an environment or a harness.
        is_penalized: Whether the episode failed through the policy's fault. Its rewards are then replaced by 0 or by
            the worst reward in its group, whichever is lower.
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
            vars(self)["loss_mask"] = np.broadcast_to(True, self.completion.length)  # a broadcast takes no memory
        self.check_lengths()

    @classmethod
    def from_completion(cls, prompt: Prompt, completion: Completion) -> "Sample":
        """Create a sample from a completion, and move the completion's per-token policy `versions` to the sample."""
        if (versions := completion.versions) is None:
            return cls(prompt, completion)
        return cls(prompt, replace(completion, versions=None), policy_version=int(versions.min()), versions=versions)

    @classmethod
    def from_sequences(cls, prompt: Prompt, sequences: Iterable[Sequence], finished: bool = True) -> "Sample":
        """Create one sample of `prompt`'s row from one or more sequences, which share a single reward.

        An episode needs several sequences when, for example, its history is rewritten between turns.
        """
        if not (parts := list(sequences)):
            raise ValueError(f"An episode of row {prompt.index} has no sequence. Give it at least one.")

        def column(name: str, filler: Any) -> NDArray[Any] | None:
            rows = [(getattr(part, name), len(part.completion)) for part in parts]
            filled = [np.full(length, filler) if row is None else row for row, length in rows]
            return np.concatenate(filled) if any(row is not None for row, _ in rows) else None

        if len({part.versions is None for part in parts}) > 1:
            raise ValueError(f"Only some sequences of row {prompt.index} have `versions`. Give them to all, or none.")
        starts, versions = np.cumsum([len(part.completion) for part in parts]).tolist(), column("versions", 0)
        routes = tuple(dict.fromkeys(record for part in parts for record in part.routes))
        logprobs, allowed = column("logprobs", np.nan), column("allowed", None)
        top = joined_top([(part.top, len(part.completion)) for part in parts])
        return cls(
            replace(prompt, ids=parts[0].prompt, images=parts[0].images),
            Completion(column("completion", 0), finished, logprobs, allowed=allowed, routes=routes, top=top),
            column("loss_mask", True),
            policy_version=Unset(0) if versions is None or not len(versions) else int(versions.min()),
            forks=tuple(Fork(start, part.prompt, part.images) for start, part in zip(starts, parts[1:], strict=False)),
            versions=versions,
        )

    @property
    def sequences(self) -> list[Sequence]:
        """The sample's sequences with all their per-token fields. Their arrays are views of the sample's arrays."""
        versions = self.versions
        if versions is None and not isinstance(self.policy_version, Unset):
            versions = np.broadcast_to(np.int32(self.policy_version), self.completion.length)
        completion = self.completion
        columns = {
            "completion": completion.id_array,
            "loss_mask": self.mask_array,
            "logprobs": completion.logprob_array,
        }
        columns |= {"versions": versions, "allowed": completion.allowed, "top": completion.top}
        given = {name: values for name, values in columns.items() if values is not None}
        return [
            Sequence(prompt, images=images, routes=completion.routes, **{name: given[name][span] for name in given})
            for prompt, images, span in self._spans()
        ]

    @property
    def pairs(self) -> list[Sequence]:
        """The sample's sequences with only their ids, images and routes, which are cheaper than `sequences`."""
        ids, routes = self.completion.id_array, self.completion.routes
        return [Sequence(prompt, ids[span], images=images, routes=routes) for prompt, images, span in self._spans()]

    @property
    def mask_array(self) -> NDArray[np.bool_]:
        return vars(self)["loss_mask"]

    def first_tokens(self, count: int) -> "Sample":
        """Return a copy whose completion is truncated to `count` tokens."""
        completion, versions = self.completion.first_tokens(count), self.versions
        versions = None if versions is None else versions[:count]
        return replace(self, completion=completion, loss_mask=self.mask_array[:count], versions=versions)

    @property
    def has_failed(self) -> bool:
        """Whether an error ended the episode. Reward functions are not called for such a sample."""
        return self.transcript is not None and self.transcript.has_failed

    @property
    def has_crashed(self) -> bool:
        """Whether the episode failed through no fault of the policy. Such a sample has no reward and no loss."""
        return self.transcript is not None and self.transcript.ending == "crashed"

    def _spans(self) -> list[tuple[NDArray[Any], Images, slice]]:
        """Return each sequence's prompt, its images and its slice of the completion."""
        forks = [fork for fork in self.forks if fork.start < self.completion.length]
        starts = [0, *(fork.start for fork in forks), self.completion.length]
        prompts = [self.prompt.id_array, *(fork.prompt for fork in forks)]
        images = [self.prompt.images, *(fork.images for fork in forks)]
        return list(zip(prompts, images, map(slice, starts, starts[1:]), strict=True))

    def check_lengths(self) -> None:
        length = self.completion.length
        columns = {"loss mask": self.mask_array, "log-probabilities": self.completion.logprob_array}
        for name, values in (columns | {"`allowed`": self.completion.allowed, "`top`": self.completion.top}).items():
            if values is not None and len(values) != length:
                raise ValueError(
                    f"A completion of row {self.prompt.index} has {length} tokens but {len(values)} entries in its "
                    f"{name}. Give one entry for each completion token."
                )


@dataclass(eq=False)
class Group:
    """The samples that were generated for one dataset row."""

    samples: list[Sample]

    @property
    def rewards(self) -> Tensor:
        """The total reward of each sample, or NaN where no reward function applied."""
        return torch.tensor([torch.nan if sample.reward is None else sample.reward for sample in self.samples])


class TeacherScores(NamedTuple):
    """Per-token scores at `kd_temperature`, normalized over the vocabulary that the student and the teacher share.

    Attributes:
        logprobs: The log-probabilities under the teacher.
        student_logprobs: The log-probabilities under the trained policy, with gradients.
        reverse_kl: KL(student ‖ teacher), summed over the whole vocabulary, with gradients.
    """

    logprobs: Tensor
    student_logprobs: Tensor
    reverse_kl: Tensor


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of a per-token loss. Tensors have shape `[samples, tokens]` and are 0 wherever `mask` is false.

    Attributes:
        mask: True for the tokens that the policy generated, and false for all other tokens and for padding.
        logprobs: The log-probabilities under the trained policy, with gradients.
        entropy: The entropy of the trained policy at each token, with gradients.
        advantages: The advantage of each token. A sample's scalar advantage is repeated for all of its tokens.
        old_logprobs: The log-probabilities under the policy that generated the samples. In on-policy training, they
            equal `logprobs.detach()`.
        sampler_logprobs: The log-probabilities that the generation backend reported, or `old_logprobs` if it reported
            none.
        ref_logprobs: The log-probabilities under the reference model, or None if the loss does not read them.
        high_entropy: True for the tokens within the step's `top_entropy_quantile`.
        engine_correction: The importance-sampling correction for numerical differences between vLLM and the trainer. It
            has one weight per token, or one per completion with shape `[samples, 1]`. The trainer multiplies the loss
            by it, except that the `vespo` loss includes it in its own importance weight.
        teacher: The teacher's scores for these tokens, if the trainer's `reads` includes them.
        hidden_states: The input of the output head, with shape `[samples, tokens, width]`, if the trainer's `reads`
            includes it.
        heads: The output of each of the trainer's custom heads, with shape `[samples, tokens, …]`.
        units: The slice of rows for each unit that `select_samples` returned, with the rows in the unit's order. A
            single sample is a unit of one row.
        divergence: The divergence from the teacher, with gradients. It is set together with `teacher`, and is the
            reverse KL unless the trainer selects another divergence.
        top_logprobs: The log-probabilities of the tokens in `Completion.top` under the trained policy, with gradients
            and the shape `[samples, tokens, k]`. It is set if the trainer's `reads` includes it and the samples have
            `top`.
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
    top_logprobs: Tensor | None = None

    def extra(self, name: str) -> Tensor:
        """Return a numeric field of `Sample.extras` as a `[samples, tokens]` tensor.

        The field may hold one value per sample or one value per token.
        """
        if missing := [sample for sample in self.samples if name not in sample.extras]:
            raise KeyError(
                f"A sample of row {missing[0].prompt.index} has no extra field {name!r}, only "
                f"{sorted(missing[0].extras)}. Set `sample.extras[{name!r}]` on every sample in an earlier hook."
            )
        return spread(self.samples, [sample.extras[name] for sample in self.samples], self.mask.device) * self.mask


def spread(samples: list[Sample], values: list[Any], device: torch.device) -> Tensor:
    """Stack one scalar or one per-token sequence for each sample into a zero-padded `[samples, tokens]` tensor.

    A value of None becomes NaN.
    """
    lengths = [sample.completion.length for sample in samples]
    table = np.zeros((len(samples), max(lengths)), dtype=np.float32)
    for row, sample, length, value in zip(table, samples, lengths, values, strict=True):
        value = value.detach().float().cpu().numpy() if isinstance(value, Tensor) else value
        value = np.asarray(np.nan if value is None else value)
        if value.shape not in ((), (length,)):
            raise ValueError(
                f"A completion of row {sample.prompt.index} has {length} tokens but a value of shape "
                f"{tuple(value.shape)}. Give a scalar, or one value for each token."
            )
        row[:length] = value
    return torch.from_numpy(table).to(device, non_blocking=True)


def spread_over(samples: list[Sample], values: list[Any], fallback: Tensor) -> Tensor:
    """Stack the values as `spread` does, but take those of `fallback` wherever a value is None or NaN."""
    table = spread(samples, values, fallback.device)
    return torch.where(table.isnan(), fallback, table)
