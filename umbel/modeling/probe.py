"""Tools for start-up checks, which compare each fast path with the model's own forward pass before it is used.

A probe is a short forward pass that inspects or checks a model.
"""

from collections import abc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from umbel.modeling.sharding import gathered
from umbel.modeling.stand_in import stand_in
from umbel.modeling.vision import Vision
from umbel.types import Sequence, joined
from umbel.utils.classifiers import is_classifier, states_as_logits
from umbel.utils.models import inference, vocabulary_size
from umbel.utils.seeds import seeded

T = TypeVar("T")

MODEL_HALF_TOLERANCE = 0.15  # real weights amplify rounding errors far more than random tensors do
_TF32_TOLERANCE = 2e-2
_NOISE_MULTIPLE = 2
_MAX_LOGIT_NOISE = 0.25  # the relative error between unrelated logits is about 1.4


class UnsupportedModelError(Exception):
    """The error raised when a fast path cannot reproduce a model's results. Its message is read after "because"."""


def run_probe(model: PreTrainedModel, probe: Callable[[PreTrainedModel], T]) -> T:
    """Run `probe` on the model without side effects.

    Any failure except running out of memory is raised as an `UnsupportedModelError`.
    """
    model = probed(model)
    per_token = states_as_logits(model) if is_classifier(model) else nullcontext()
    with start_up_check(), inference(model), gathered(model.parameters()), _runnable_attention(model), per_token:
        return probe(model)


def probed(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model to run probes on, which is `model` itself or a new stand-in if `model` is sharded."""
    return stand_in(model) or model


@contextmanager
def start_up_check() -> Iterator[None]:
    """Preserve the global RNG state, and convert any error except running out of memory to `UnsupportedModelError`."""
    try:
        with seeded(0):
            yield
    except (UnsupportedModelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedModelError(f"the start-up check failed with {summary(error)}") from error


def summary(error: Exception) -> str:
    """Join an error's first two lines into one, because a compiler error names its cause on the second line."""
    words = " ".join(str(error).strip().splitlines()[:2])[:300].strip().rstrip(".")
    return f"{type(error).__name__}: {words}"


@contextmanager
def attention_named(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    config = model.config.get_text_config()
    previous, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = previous


def _runnable_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Return a context that replaces flash attention with eager attention.

    Flash attention supports neither a model that is still on the host, nor fp32 without autocast.
    """
    is_flash = "flash" in (model.config.get_text_config()._attn_implementation or "")
    return attention_named(model, "eager") if is_flash else nullcontext()


def probe_sequences(model: PreTrainedModel) -> list[Sequence]:
    """Return four sequences: two prompts of unequal length with a shared prefix, each with two 3-token completions."""
    vocabulary = vocabulary_size(model)
    # Avoid both ends of the vocabulary, which hold special tokens that some models treat differently.
    tokens = torch.randint(vocabulary // 8, vocabulary // 2, (23,), generator=torch.Generator().manual_seed(0))
    common, first, second, *completions = (tuple(part.tolist()) for part in tokens.split([3, 2, 6, 3, 3, 3, 3]))
    prompts = [common + first, common + first, common + second, common + second]
    return [Sequence(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]


def own_logits(model: PreTrainedModel, sequences: list[Sequence], vision: Vision | None = None) -> Tensor:
    """Return the logits that predict each completion token, from a separate plain forward pass for each sequence."""
    rows = []
    for sequence in sequences:
        input_ids = torch.from_numpy(joined(sequence)).to(model.device)[None]
        images = vision.inputs(sequence.images, input_ids, model.get_input_embeddings().weight.dtype) if vision else {}
        output = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, **images)
        rows.append(output.logits[0, len(sequence.prompt) - 1 : -1])
    return torch.cat(rows)


def require_same_logits(
    model: PreTrainedModel, actual: Tensor, expected: Tensor, noise_context: AbstractContextManager[Any] | None = None
) -> None:
    """Raise unless the logits agree at every position to within the model's rounding noise.

    Args:
        noise_context: The context in which to measure that noise, if the usual tolerance is exceeded.
    """

    def noise() -> float:
        sequences = probe_sequences(model)
        with noise_context or nullcontext():
            with jittered(model):
                noisy = own_logits(model, sequences)
            return min(_logit_error(noisy, own_logits(model, sequences)), _MAX_LOGIT_NOISE)

    _require_within(
        _logit_error(actual, expected), _tolerance(model), noise, "its logits differed from its own forward's"
    )


def require_same_values(
    actual: abc.Sequence[Tensor],
    expected: abc.Sequence[Tensor],
    dtype: torch.dtype,
    half_tolerance: float = 0.05,
    noisy: Callable[[], abc.Sequence[Tensor]] | None = None,
) -> None:
    """Raise unless each of a kernel's results matches the plain path's result to within the rounding of `dtype`.

    Args:
        noisy: A function that recomputes the plain path's results under `jittered`.
    """

    def error(ours: Tensor, plain: Tensor) -> float:
        return ((ours.float() - plain.float()).norm() / plain.float().norm().clamp(min=1e-12)).item()

    tolerance = _fp32_tolerance(expected[0].device) if dtype.itemsize >= 4 else half_tolerance
    noises = cache(lambda: list(map(error, noisy() if noisy else expected, expected)))
    for number, (ours, plain) in enumerate(zip(actual, expected, strict=True)):
        noise = partial(lambda number: noises()[number], number)
        _require_within(error(ours, plain), tolerance, noise, "it differed from the plain path")


@contextmanager
def jittered(model: nn.Module) -> Iterator[None]:
    """Within this context, perturb each linear layer's output by about one unit in the last place.

    The resulting change in the model's outputs measures its own rounding noise. That noise is far above the usual
    tolerance in models with very large attention scores, such as Qwen2.5.
    """

    def jitter(_module: nn.Module, _args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        return output + output * torch.randn_like(output) * torch.finfo(output.dtype).eps

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear | Conv1D):
                hooks.enter_context(module.register_forward_hook(jitter))
        yield


def _require_within(error: float, tolerance: float, noise: Callable[[], float], complaint: str) -> None:
    if error <= tolerance:
        return
    tolerance = max(tolerance, _NOISE_MULTIPLE * noise())
    if not error <= tolerance:
        raise UnsupportedModelError(
            f"{complaint} by a relative {error:.2g} in the start-up check, and rounding explains {tolerance:.2g}"
        )


def _logit_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (actual, expected))
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max().item()


def _tolerance(model: PreTrainedModel) -> float:
    # accelerate leaves this attribute on a model that it has prepared for mixed precision.
    autocasts = hasattr(model, "_original_forward") or torch.is_autocast_enabled(model.device.type)
    if autocasts or any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        return MODEL_HALF_TOLERANCE
    if model.device.type == "cuda" and any(
        isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d) for each in model.modules()
    ):
        return _TF32_TOLERANCE  # cuDNN convolutions and Triton scans use TF32 regardless of the matmul setting
    return _fp32_tolerance(model.device)


def _fp32_tolerance(device: torch.device) -> float:
    return _TF32_TOLERANCE if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32" else 2e-4
