"""Fast paths prove themselves: each is compared with the model's own forward before it is used."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.modeling.sharding import gathered
from umbel.types import TokenPair
from umbel.utils.models import inference, vocabulary_size
from umbel.utils.seeds import seeded

T = TypeVar("T")


class UnsupportedModelError(Exception):
    """A fast path would not reproduce this model's results. The message completes "because …"."""


def run_probe(model: PreTrainedModel, probe: Callable[[PreTrainedModel], T]) -> T:
    """Run `probe`, leaving no trace. However it fails, the failure is an `UnsupportedModelError`."""
    try:
        with inference(model), seeded(0), gathered(model.parameters()), _runnable_attention(model):
            return probe(model)
    except (UnsupportedModelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise UnsupportedModelError(f"a trial run failed with {type(error).__name__}: {first_line}") from error


@contextmanager
def attention_named(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    config = model.config.get_text_config()
    previous, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = previous


def _runnable_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Flash attention takes neither a model that waits on the host for its engine, nor fp32 outside autocast."""
    is_flash = "flash" in (model.config.get_text_config()._attn_implementation or "")
    return attention_named(model, "eager") if is_flash else nullcontext()


def probe_pairs(model: PreTrainedModel) -> list[TokenPair]:
    """Two prompts of unequal length with a common start, each with two completions of three tokens."""
    vocabulary = vocabulary_size(model)
    # Special tokens gather at both ends of a vocabulary, and some models treat them specially.
    tokens = torch.randint(vocabulary // 8, vocabulary // 2, (23,), generator=torch.Generator().manual_seed(0))
    common, first, second, *completions = (tuple(part.tolist()) for part in tokens.split([3, 2, 6, 3, 3, 3, 3]))
    prompts = [common + first, common + first, common + second, common + second]
    return [TokenPair(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]


def own_logits(model: PreTrainedModel, pairs: list[TokenPair]) -> Tensor:
    """The logits that predict each completion token, from a plain forward pass for each pair."""
    rows = []
    for prompt, completion in pairs:
        input_ids = torch.tensor([prompt + completion], device=model.device)
        output = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
        rows.append(output.logits[0, len(prompt) - 1 : -1])
    return torch.cat(rows)


def require_same_logits(model: PreTrainedModel, actual: Tensor, expected: Tensor) -> None:
    """Raise unless the logits agree at every position to within the model's rounding."""
    actual, expected = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (actual, expected))
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max().item()
    if not error <= _tolerance(model):
        raise UnsupportedModelError(f"its logits differed from its own forward's by {error:.1%} in a trial run")


def _tolerance(model: PreTrainedModel) -> float:
    autocasts = hasattr(model, "_original_forward")  # accelerate has prepared it for mixed precision
    if autocasts or any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        return 0.15
    uses_tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 2e-2 if uses_tf32 else 2e-4
