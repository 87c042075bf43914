"""The engine's start-up checks.

The fast paths are turned on one at a time. Each stays on only if the engine still matches the model's own forward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.generation.engine.choice import filter_options
from umbel.generation.engine.decoding import Decoding
from umbel.generation.engine.draft_count import DraftCount, StepCost
from umbel.generation.engine.graphs import HostSyncError
from umbel.generation.engine.int8_check import require_small_gap
from umbel.generation.engine.limits import Limits, page_size
from umbel.generation.engine.projections import shared_inputs
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import Kernels
from umbel.generation.protocol import Sampling
from umbel.kernels.compiler import Compiler
from umbel.kernels.draw import draw, logprobs_of
from umbel.kernels.filters import filter_logits
from umbel.modeling.fast_paths import FastPath, FastPaths, refuse_eager
from umbel.modeling.images import ImageReader
from umbel.modeling.kernel_checks import check_paged_attention
from umbel.modeling.layers import why_not_compile
from umbel.modeling.layout_checks import logits_alone, probe_inputs, require_separate_branches
from umbel.modeling.mixers import mixers
from umbel.modeling.probe import (
    UnsupportedModelError,
    probed,
    require_same_logits,
    require_same_values,
    run_probe,
    summary,
)
from umbel.modeling.routers import controlled_routers, force_experts, routers_in
from umbel.modeling.routing import Routing, compare_despite_routing, fixed_experts
from umbel.modeling.target import Target
from umbel.modeling.traits import rope_switch_length
from umbel.modeling.vision import Vision
from umbel.tree import shared_length
from umbel.types import Sequence, keyed
from umbel.utils.models import vocabulary_size
from umbel.utils.tensors import index_tensor

ENGINE_PATHS = (
    "engine",
    "paged_attention",
    "fused_projections",
    "compiled_decoding",
    "cuda_graphs",
    "speculative_decoding",
)
_TOKENS = 4  # one from the prefill, one from the warm-up step, and two from CUDA graph replays
_DRAFTS = 2
_NO_PENALTY = "a repetition penalty would have to be undone for each rejected draft"


class EngineOptions(NamedTuple):
    """The engine's `num_draft_tokens`, whether its `kv_cache_dtype` is int8, and which routes it records."""

    drafts: int | None = None
    int8: bool = False
    routing: Routing | None = None


class EngineProof:
    """The result of the start-up checks, which says which fast paths an engine may use for a model and its teacher.

    The checks are slow, so any number of engines can share one result.

    Args:
        sampling: The settings that the engine will sample with. The repetition penalty, top-k/top-p filtering and the
            teacher are all part of the decoding step that is checked.
        vision: The image processing settings, if prompts may have images.

    Attributes:
        readers: The image readers of the model and then of any teacher.
        slot_bytes: The size of one sequence's recurrent states, or 0 if the model has none.

    Raises:
        UnsupportedModelError: If the engine does not reproduce the logits of the model or of its teacher.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        target: Target | None = None,
        vision: Vision | None = None,
        options: EngineOptions | None = None,
    ) -> None:
        self.options = options or EngineOptions()
        self._covered = [model, sampling.mixture.teacher] if sampling.mixture else [model]
        self._models = list(map(probed, self._covered))
        self._model, self._target = self._models[0], target or Target.of(model)
        mixture = sampling.mixture and replace(sampling.mixture, teacher=self._models[1])
        barred = vision.token if vision else None  # the checks must not sample the image token
        self._sampling = replace(sampling, stop_ids=(), max_length=None, mixture=mixture, barred_id=barred)
        self.readers = [ImageReader(each, vision) for each in self._covered] if vision else []
        self.slot_bytes = 0
        self._name = type(model).__name__
        self.kernels = Kernels(routing=self.options.routing, on_eager=refuse_eager, on_capture=_raise_capture_error)
        self.fast_paths = FastPaths(engine=FastPath())

        for each in self._models:
            run_probe(each, _require_paged)
        for each, reader in zip(self._models, self.readers, strict=False):
            run_probe(each, reader.read_masks)
        # Check in the weights' dtype before the compute dtype, in which a small bug could look like rounding.
        for precision in dict.fromkeys([None, self._target.precision]):
            self._require_same_logits(self.kernels, replace(self._target, precision=precision))
        check = self.fast_paths.check
        no_compiler = next(filter(None, (why_not_compile(each, self._target) for each in self._covered)), None)
        no_triton = self._target.without_triton()
        check("paged_attention", self._add_triton, f"{self._name} decodes with torch's attention", no_triton)
        no_cuda = self._target.without_cuda()
        check("fused_projections", self._add_fusion, f"{self._name} decodes with separate projections", no_cuda)
        check("compiled_decoding", self._add_compiler, f"{self._name} decodes without compiling", no_compiler)
        check("cuda_graphs", self._add_graphs, f"{self._name} decodes eagerly", no_cuda)
        self._check_drafts()
        self._needs_gap = self.options.int8
        on_eager = partial(self.fast_paths.ran_eagerly, "compiled_decoding", self._name)
        on_capture = partial(_note_capture, self.fast_paths, self._name)
        self.kernels = replace(self.kernels, int8=self.options.int8, on_eager=on_eager, on_capture=on_capture)
        if self._model is model:  # A stand-in has random weights, so the first engine measures the real ones.
            self.check_int8_gap()
        del self._model, self._models, self._sampling  # free the stand-in models that the checks ran on

    def covers(self, model: PreTrainedModel, sampling: Sampling) -> bool:
        return all(each in self._covered for each in (model, *([sampling.mixture.teacher] if sampling.mixture else ())))

    def kernels_for(self, sampling: Sampling) -> Kernels:
        """Return the fast paths for these sampling settings, which may differ from those that were checked."""
        if sampling.repetition_penalty == 1:
            return self.kernels
        self._require_no_drafts(_NO_PENALTY)
        self.fast_paths["speculative_decoding"] = FastPath(_NO_PENALTY)
        return replace(self.kernels, drafts=0)

    def check_int8_gap(self) -> None:
        """Raise if an int8 KV cache was asked for and is too inexact for the model. This is measured only once."""
        if self._needs_gap:
            require_small_gap(self._covered[0], self._target, self.kernels, self.readers[:1], bool(self.slot_bytes))
        self._needs_gap = False

    def _check_drafts(self) -> None:
        drafts, reason, name = self.options.drafts, None, "speculative_decoding"
        if drafts == 0:
            reason = "`num_draft_tokens` is 0"
        elif self.slot_bytes:
            reason = "the model's recurrent states would have to be restored for each rejected draft"
        elif self._sampling.repetition_penalty != 1:
            reason = _NO_PENALTY

        def estimate() -> list[StepCost]:
            return [StepCost.of(each, self._target, self.options.int8) for each in self._covered if drafts is None]

        fallback = f"{self._name} decodes without drafts"
        costs = self.fast_paths.check(name, estimate, fallback, reason)
        if costs and not self._target.is_accelerator and not DraftCount(costs).choose(1, [1024], [0]):
            self.fast_paths[name] = FastPath("it would not speed this model up on a CPU")
        if self.fast_paths[name]:
            self.fast_paths.check(name, self._require_same_draft_logits, fallback)
        if self.fast_paths[name]:
            self.kernels = replace(self.kernels, drafts=drafts, costs=costs or ())
        else:
            self._require_no_drafts(self.fast_paths[name].reason)

    def _require_no_drafts(self, reason: str | None) -> None:
        if self.options.drafts:
            raise ValueError(f"{self._name} cannot decode with drafts, because {reason}. Remove `num_draft_tokens`.")

    def _require_same_draft_logits(self) -> None:
        """Compare the logits at every draft with the model's own, whether or not the draft is accepted.

        The second step replays the CUDA graph, and writes over the keys of the first step's rejected drafts.
        """
        kernels, width = replace(self.kernels, drafts=_DRAFTS), 1 + _DRAFTS

        def probe(_model: PreTrainedModel) -> None:
            with ExitStack() as stack:
                latest = [stack.enter_context(_watching_logits(model)) for model in self._models]
                decoding, rows = stack.enter_context(self._small_decoding(kernels, self._target, 1 + 2 * width))
                decoding.advance()
                earlier = [row.ids[:-1] for row in rows]
                decoding.advance()
                decoding.preempt_all()  # This gives the rows their routes.
            fed = latest[0][1].view(-1, width).tolist()
            texts = [[*before, *tokens, tokens[0]] for before, tokens in zip(earlier, fed, strict=False)]
            for model, (logits, _) in zip(self._models, latest, strict=True):
                run_probe(
                    model, partial(self._compare, kernels, self._target, logits.unflatten(0, (-1, width)), texts, rows)
                )

        self._run_comparison(probe)

    def _add_triton(self) -> None:
        from umbel.kernels.paged_triton import TritonPagedAttention

        two_way = any(reader.two_way for reader in self.readers)
        for model, is_int8 in product(self._models, {False, self.options.int8}):
            check_paged_attention(model, self._target, TritonPagedAttention, page_size(self._target), two_way, is_int8)
        self._adopt(replace(self.kernels, attention=TritonPagedAttention))

    def _add_fusion(self) -> None:
        found = frozenset().union(*(run_probe(model, shared_inputs) for model in self._models))
        self._adopt(replace(self.kernels, projections=found))

    def _add_compiler(self) -> None:
        assert self._target.compiler
        compiler = replace(self._target.compiler, combines_kernels=self._target.is_accelerator)
        self._check_sampler(compiler)
        self._adopt(replace(self.kernels, compiler=compiler))

    def _add_graphs(self) -> None:
        self._adopt(replace(self.kernels, graphs=True))

    def _adopt(self, kernels: Kernels) -> None:
        self._require_same_logits(kernels, self._target)
        self.kernels = kernels

    def _check_sampler(self, compiler: Compiler) -> None:
        """Check the compiled sampler on a realistic size, because the compiler tunes for the first that it sees."""
        device, temperature = self._target.device, float(self._sampling.temperature)
        logits = torch.randn(96, vocabulary_size(self._model), device=device) * 4 * temperature
        logits, uniform = logits.to(self._target.precision or self._model.dtype), 1 - torch.rand(96, device=device)
        with torch.no_grad(), self._target.autocast():
            tokens, logprobs = compiler(draw)(logits, uniform, temperature)
            require_same_values([logprobs], [logprobs_of(logits, tokens, temperature)], torch.float32)
            if (tokens != draw(logits, uniform, temperature)[0]).sum() > 4:  # rounding may change a few tokens
                raise UnsupportedModelError("the compiled sampler and the eager sampler drew different tokens")
            if self._sampling.cuts() and not self._sampling.greedy:
                logits = logits if self._sampling.repetition_penalty == 1 else logits.float()
                kept = (
                    each(logits, temperature, *filter_options(self._sampling))
                    for each in (compiler(filter_logits), filter_logits)
                )
                fast, plain = ((each.float() / temperature).softmax(-1) for each in kept)
                require_same_values([fast], [plain], torch.bfloat16)  # rounding may move a token across the threshold

    def _require_same_logits(self, kernels: Kernels, target: Target) -> None:
        def probe(_model: PreTrainedModel) -> None:
            with ExitStack() as stack:
                latest = [stack.enter_context(_watching_logits(model)) for model in self._models]
                decoding, rows = stack.enter_context(self._small_decoding(kernels, target, _TOKENS))
                steps = []
                for _ in range(_TOKENS - 1):
                    decoding.advance()
                    steps.append([each[0][: len(rows)].clone() for each in latest])
                self.slot_bytes = decoding.slot_bytes
            for model, logits in zip(self._models, zip(*steps, strict=True), strict=True):
                run_probe(
                    model,
                    partial(self._compare, kernels, target, torch.stack(logits, 1), [row.ids for row in rows], rows),
                )

        self._run_comparison(probe)

    def _run_comparison(self, probe: Callable[[PreTrainedModel], None]) -> None:
        routed_freely = self._models[1:] if self.options.routing else self._models
        compare_despite_routing(routed_freely, partial(run_probe, self._model, probe))

    @contextmanager
    def _small_decoding(self, kernels: Kernels, target: Target, tokens: int) -> Iterator[tuple[Decoding, list[Row]]]:
        """Yield a small `Decoding` that takes one step at a time, and its rows.

        The rows are two prompts with a common prefix, twice each, plus prompts with an image if the model reads images.
        """
        pairs = probe_inputs(min(self._models, key=vocabulary_size), next(iter(self.readers), None), images=1)
        rows = [Row(keyed(pair.prompt, pair.images).tolist(), n, tokens, pair.images) for n, pair in enumerate(pairs)]
        pages = 32 + pairs[-1].length // page_size(target)
        states = 16 if any(map(mixers, self._models)) else 0
        limits = Limits(page_size(target), pages, pages, 16, 64, steps=1, pads=target.is_accelerator, states=states)
        with closing(Decoding(self._model, self._sampling, target, kernels, limits, self.readers)) as decoding:
            decoding.scheduler.waiting.extend(rows)
            yield decoding, rows

    def _compare(
        self,
        kernels: Kernels,
        target: Target,
        logits: Tensor,
        texts: list[list[int]],
        rows: list[Row],
        model: PreTrainedModel,
    ) -> None:
        """Compare `[rows, tokens, vocabulary]` logits with the model's own logits for the last tokens of `texts`."""
        reader, expected, count = next(iter(self.readers), None), [], logits.size(1)
        for text, row in zip(texts, rows, strict=True):
            ids = np.minimum(text, vocabulary_size(model) - 1)  # as in `Mixture.readable`
            ids = reader.ids(ids) if reader else ids
            with target.autocast(), self._replaying(model, row, text):
                expected.append(logits_alone(model, [Sequence(ids[:-count], ids[-count:], images=row.images)], reader))
        # Changed routes would inflate the measured noise. That is tolerated for compiled and captured steps, because a
        # second attempt with forced routes would compile and capture other graphs than those that will run.
        noise_context = fixed_experts([] if kernels.compiler or kernels.graphs else [model])
        with target.autocast():
            require_same_logits(model, logits[: len(rows)].flatten(0, 1), torch.cat(expected), noise_context)

    @contextmanager
    def _replaying(self, model: PreTrainedModel, row: Row, text: list[int]) -> Iterator[None]:
        """Force the row's recorded routes on a pass over `text`.

        That checks the record too, and keeps a route that rounding has changed from failing the comparison.
        """
        if not (routing := self.options.routing) or model is not self._model:
            yield
            return
        assert row.experts is not None
        routes = np.full((len(routing.used), len(text), routing.top_k), -1)
        known = shared_length(np.array(row.ids[: len(row.experts)]), np.array(text))
        routes[:, :known] = row.experts[:known].swapaxes(0, 1)
        with controlled_routers(routers_in(model)):
            force_experts(routing.routers(model), index_tensor(routes, model.device), routing.experts)
            yield


def _note_capture(paths: FastPaths, name: str, error: Exception | None) -> None:
    """Update the `cuda_graphs` fast path to show whether the latest capture succeeded."""
    if error is None:
        paths["cuda_graphs"] = FastPath()
    elif paths["cuda_graphs"]:
        reason = f"the latest CUDA graph capture failed with {summary(error)}"
        paths.turn_off("cuda_graphs", f"{name} decodes eagerly until a capture succeeds", reason)


def _raise_capture_error(error: Exception | None) -> None:
    if isinstance(error, HostSyncError):
        raise UnsupportedModelError(str(error)) from error
    if error:
        raise error


def _require_paged(model: PreTrainedModel) -> None:
    """Raise unless the model can decode several sequences packed into one, as it must for a prefix tree's branches."""
    require_separate_branches(model)
    if rope_switch_length(model) is not None:
        raise UnsupportedModelError("its rotary frequencies change with the sequence's length")


@contextmanager
def _watching_logits(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Yield a list that holds the latest step's logits and input ids.

    They are copied in place, because a CUDA graph replay does not run the Python hook.
    """
    held: list[Tensor] = []

    def copy(_module: Any, _args: Any, keywords: dict[str, Any], output: Any) -> None:
        if isinstance(keep := keywords["logits_to_keep"], Tensor):
            if output.logits.size(1) != len(keep):
                raise UnsupportedModelError("it ignores a tensor of positions in `logits_to_keep`")
        elif held:
            held[0].copy_(output.logits[0])
            held[1].copy_(keywords["input_ids"])
        else:
            held.extend([output.logits[0].clone(), keywords["input_ids"].clone()])

    with model.register_forward_hook(copy, with_kwargs=True):
        yield held
