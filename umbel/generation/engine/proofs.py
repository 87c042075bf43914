"""Choosing what the engine runs on. Each rung is tried on top of those below it, against the model's own forward."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.generation.engine.decoding import Decoding
from umbel.generation.engine.limits import Limits, page_size
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import Kernels
from umbel.generation.protocol import Sampling
from umbel.kernels.compiler import Compiler
from umbel.kernels.draw import draw, logprobs_of
from umbel.modeling.fast_paths import FastPath, FastPaths
from umbel.modeling.kernel_proofs import prove_paged_attention
from umbel.modeling.layers import why_not_compile
from umbel.modeling.probe import (
    UnsupportedModelError,
    own_logits,
    probe_pairs,
    require_same_logits,
    require_same_values,
    run_probe,
    summary,
)
from umbel.modeling.target import Target
from umbel.modeling.traits import require_plain_attention, rope_switch_length
from umbel.types import TokenPair
from umbel.utils.models import vocabulary_size

logger = logging.getLogger(__name__)

ENGINE_PATHS = ("engine", "paged_attention", "compiled_decoding", "cuda_graphs")
_TOKENS = 4  # one from the prefill, one from a warm-up, and two from a graph


class EngineProof:
    """What an engine may use for these models. It is slow to make, and any number of engines can share it.

    Args:
        sampling: As the engine will sample, since the penalty, the cuts and a teacher are all part of its step.

    Raises:
        UnsupportedModelError: If the engine does not reproduce the logits of the model, or of its teacher.
    """

    def __init__(self, model: PreTrainedModel, sampling: Sampling, target: Target | None = None) -> None:
        self._model, self._target = model, target or Target.of(model)
        self._models = [model, sampling.mixture.teacher] if sampling.mixture else [model]
        self._sampling = replace(sampling, stop_ids=(), max_length=None)
        self._name = type(model).__name__
        self.kernels = Kernels()
        self.fast_paths = FastPaths(engine=FastPath())

        # First in the weights' own precision, where a small mistake does not pass for rounding.
        for precision in dict.fromkeys([None, self._target.precision]):
            self._require_same_logits(self.kernels, replace(self._target, precision=precision))
        prove = self.fast_paths.prove
        no_compiler = next(filter(None, (why_not_compile(each, self._target) for each in self._models)), None)
        no_triton = self._target.without_triton()
        prove("paged_attention", self._add_triton, f"{self._name} decodes with torch's attention", no_triton)
        prove("compiled_decoding", self._add_compiler, f"{self._name} decodes without compiling", no_compiler)
        prove("cuda_graphs", self._add_graphs, f"{self._name} decodes eagerly", self._target.without_cuda())

    def covers(self, model: PreTrainedModel, sampling: Sampling) -> bool:
        return all(each in self._models for each in (model, *([sampling.mixture.teacher] if sampling.mixture else ())))

    def drop_graphs(self, error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError):  # the next rollout may have room
            logger.warning("%s decodes eagerly for now, because there was no memory to record a step.", self._name)
            return
        self.kernels = replace(self.kernels, graphs=False)
        self.fast_paths.turn_off(
            "cuda_graphs", f"{self._name} decodes eagerly", f"recording failed with {summary(error)}"
        )

    def _add_triton(self) -> None:
        from umbel.kernels.paged_triton import TritonPagedAttention

        for model in self._models:
            prove_paged_attention(model, self._target, TritonPagedAttention, page_size(self._target))
        self._adopt(replace(self.kernels, attention=TritonPagedAttention))

    def _add_compiler(self) -> None:
        assert self._target.compiler
        self._prove_draw(self._target.compiler)
        self._adopt(replace(self.kernels, compiler=self._target.compiler))

    def _add_graphs(self) -> None:
        with self._trial(self.kernels, self._target) as (decoding, _):
            decoding.advance()
            try:
                decoding.require_recordable()
            except RuntimeError as error:
                raise UnsupportedModelError("its forward pass makes the host wait for the device") from error
        self._adopt(replace(self.kernels, graphs=True))

    def _adopt(self, kernels: Kernels) -> None:
        self._require_same_logits(kernels, self._target)
        self.kernels = kernels

    def _prove_draw(self, compiler: Compiler) -> None:
        """At a realistic size, since the compiler tunes its kernels for the first that it sees."""
        device, temperature = self._target.device, float(self._sampling.temperature)
        logits = torch.randn(96, vocabulary_size(self._model), device=device) * 4 * temperature
        logits, uniform = logits.to(self._target.precision or self._model.dtype), 1 - torch.rand(96, device=device)
        with torch.no_grad(), self._target.autocast():
            tokens, logprobs = compiler(draw)(logits, uniform, temperature)
            require_same_values([logprobs], [logprobs_of(logits, tokens, temperature)], torch.float32)
            if (tokens != draw(logits, uniform, temperature)[0]).sum() > 4:  # rounding may tip a few
                raise UnsupportedModelError("the compiled sampler drew other tokens than the plain one")

    def _require_same_logits(self, kernels: Kernels, target: Target) -> None:
        def probe(_model: PreTrainedModel) -> None:
            for model in self._models:
                require_plain_attention(model)
                if rope_switch_length(model) is not None:
                    raise UnsupportedModelError("its rotary frequencies change with the sequence's length")
            with ExitStack() as stack:
                latest = [stack.enter_context(_watching_logits(model)) for model in self._models]
                decoding, rows = stack.enter_context(self._trial(kernels, target))
                steps = []
                for _ in range(_TOKENS - 1):
                    decoding.advance()
                    steps.append([each[0][: len(rows)].clone() for each in latest])
            for model, logits in zip(self._models, zip(*steps, strict=True), strict=True):
                run_probe(model, partial(_compare, target=target, logits=list(logits), rows=rows))

        run_probe(self._model, probe)

    @contextmanager
    def _trial(self, kernels: Kernels, target: Target) -> Iterator[tuple[Decoding, list[Row]]]:
        """Two prompts with a common start, each with two rows, which take one step at a time."""

        def fail(error: Exception) -> None:
            raise error

        limits = Limits(page_size(target), 32, 32, rows=16, prefill=64, steps=1, pads=target.is_accelerator)
        rows = [
            Row([*pair.prompt], seed, _TOKENS)
            for seed, pair in enumerate(probe_pairs(min(self._models, key=vocabulary_size)))
        ]
        with closing(Decoding(self._model, self._sampling, target, kernels, limits, fail)) as decoding:
            decoding.scheduler.waiting.extend(rows)
            yield decoding, rows


def _compare(model: PreTrainedModel, target: Target, logits: list[Tensor], rows: list[Row]) -> None:
    """`logits` has those of each step, which predict the rows' last tokens."""
    known = [tuple(min(token, vocabulary_size(model) - 1) for token in row.ids) for row in rows]  # as a teacher reads
    pairs = [TokenPair(ids[: -len(logits)], ids[-len(logits) :]) for ids in known]
    with target.autocast():
        require_same_logits(model, torch.stack(logits, dim=1).flatten(0, 1), own_logits(model, pairs))


@contextmanager
def _watching_logits(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Yield a list that holds the latest step's logits. They are copied there, since a graph replays no Python."""
    held: list[Tensor] = []

    def copy(_module: Any, _args: Any, keywords: dict[str, Any], output: Any) -> None:
        if isinstance(keep := keywords["logits_to_keep"], Tensor):
            if output.logits.size(1) != len(keep):
                raise UnsupportedModelError("it cannot compute the logits of chosen tokens alone")
        elif held:
            held[0].copy_(output.logits[0])
        else:
            held.append(output.logits[0].clone())

    with model.register_forward_hook(copy, with_kwargs=True):
        yield held
