"""Building the generation backend that a config asks for, and checking that it holds the trained weights."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from umbel import generation
from umbel.config.sampling import SamplingConfig
from umbel.generation import EngineError, GenerationBackend, Sampling
from umbel.generation.continuous import NO_IMAGES
from umbel.generation.engine.checks import ENGINE_PATHS, EngineOptions
from umbel.generation.vllm.server import TransferOptions
from umbel.learning.parallelism import Parallelism
from umbel.modeling.fast_paths import FastPath, FastPaths
from umbel.modeling.probe import UnsupportedModelError
from umbel.modeling.replica import Replica
from umbel.modeling.routing import Routing
from umbel.modeling.vision import Vision
from umbel.types import Prompt, Sample
from umbel.utils.distributed import Ranks
from umbel.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

_MAX_VLLM_SEQUENCES = 512
_ROWS, _TOKENS = 4, 16  # These tokens are enough to get past an opening phrase that every policy would write.
_FP32_GAP, _HALF_PRECISION_GAP = 0.01, 0.25


def build_backend(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: SamplingConfig,
    parallelism: Parallelism,
    sampling: Sampling,
    replica: Replica | None = None,
    vision: Vision | None = None,
    routing: Routing | None = None,
) -> tuple[GenerationBackend, FastPaths]:
    """Return the generation backend, and the status of each sampling fast path.

    If `model` belongs to a replica, pass `replica` too. With `routing`, completions come with their routes.
    """
    ranks, target = parallelism.ranks, parallelism.target
    if args.use_vllm and args.vllm_mode == "server":
        return _servers(model, args, ranks, replica, vision, routing), _without_engine("`use_vllm` is on")
    if args.use_vllm:
        return _colocated(model, tokenizer, args, ranks, replica, vision, routing), _without_engine("`use_vllm` is on")
    teacher = sampling.mixture.teacher if sampling.mixture else None
    budget = generation.WaveBudget.for_model(model, args.generation_memory_gb)
    budget = budget.combined_with(generation.WaveBudget.for_model(teacher)) if teacher else budget
    if args.use_transformers_continuous_batching:
        if vision:
            raise NotImplementedError(NO_IMAGES)
        batching: Any = args.transformers_continuous_batching_config
        return generation.ContinuousBatching(model, budget, batching), _without_engine("continuous batching is on")

    options, reason = args.generate_only_options(), "`generation_backend` is 'generate'"
    if args.generation_backend != "generate":
        try:
            if options:
                raise UnsupportedModelError(f"only `model.generate` takes {sorted(options)}")
            wanted = EngineOptions(args.num_draft_tokens, args.kv_cache_dtype == "int8", routing)
            decoder = generation.SharedPromptDecoder(
                model, budget, teacher, target=target, sampling=sampling, vision=vision, options=wanted
            )
            return decoder, decoder.proof.fast_paths
        except UnsupportedModelError as error:
            needing = args.engine_only_options() + ["routing_replay"] * args.routing_replay
            if args.generation_backend == "decoder" or needing:
                remedy = " and ".join(f"`{name}`" for name in needing)
                raise ValueError(
                    f"Umbel's engine does not support {type(model).__name__}, because {error}. "
                    + (f"Remove {remedy}." if remedy else "Set `generation_backend='auto'`.")
                ) from error
            reason = str(error)
            logger.warning("%s samples through `model.generate`, because %s.", type(model).__name__, reason)
    return generation.PlainGenerate(model, budget, tokenizer, options, teacher, vision), _without_engine(reason)


def _without_engine(reason: str) -> FastPaths:
    return FastPaths({name: FastPath(reason if name == "engine" else "it needs `engine`") for name in ENGINE_PATHS})


def _colocated(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: SamplingConfig,
    ranks: Ranks,
    replica: Replica | None,
    vision: Vision | None,
    routing: Routing | None,
) -> generation.ColocatedVllm:
    # A hybrid model reserves a recurrent state for each sequence, and vLLM's default number of them does not fit.
    requests = math.ceil(args.requests_at_once / ranks.size) * args.vllm_tensor_parallel_size
    defaults = {"max_num_seqs": min(requests, _MAX_VLLM_SEQUENCES), "kv_cache_dtype": args.kv_cache_dtype}
    return generation.ColocatedVllm(
        model,
        tokenizer,
        args.precision or model.dtype,
        ranks,
        sleeps=args.vllm_enable_sleep_mode,
        replica=replica,
        vision=vision,
        routing=routing,
        tensor_parallel_size=args.vllm_tensor_parallel_size,
        gpu_memory_utilization=args.vllm_gpu_memory_utilization,
        kv_cache_memory_bytes=args.generation_memory_gb and int(args.generation_memory_gb * 2**30),
        max_model_len=args.vllm_max_model_length,
        model_impl=args.vllm_model_impl,
        trust_remote_code=args.trust_remote_code,
        **defaults | dict(args.vllm_engine_kwargs or {}),  # type: ignore[arg-type]
    )


def _servers(
    model: PreTrainedModel,
    args: SamplingConfig,
    ranks: Ranks,
    replica: Replica | None,
    vision: Vision | None,
    routing: Routing | None,
) -> generation.VllmServers:
    kind = "folder" if args.vllm_weights_dir else args.vllm_weight_transfer
    # The leading underscore keeps the folder from being pushed to the Hub.
    folder = Path(args.vllm_weights_dir or Path(args.output_dir) / "_vllm_weights")
    transfer = TransferOptions(kind, folder, args.vllm_group_port)
    return generation.VllmServers(
        model, args.server_urls(), args.vllm_server_timeout, transfer, ranks, replica, vision, routing
    )


def rounding_gap(dtypes: Sequence[torch.dtype]) -> float:
    """Return the mean difference in log-probability, in nats, that rounding in `dtypes` can explain."""
    return _FP32_GAP if set(dtypes) == {torch.float32} else _HALF_PRECISION_GAP


@dataclass(frozen=True)
class WeightCheck:
    """A few short samples from one vLLM instance, with which to check that it has received the current weights."""

    backend: str
    remedy: str
    temperature: float
    samples: list[Sample]

    @classmethod
    def run(cls, backend: GenerationBackend, prompt: Prompt, sampling: Sampling) -> "WeightCheck":
        """Sample from a real training prompt.

        The policy changes most on such prompts, and only a prompt that was seen before can reveal a stale prefix cache.
        """
        plain = Sampling(
            min(_TOKENS, sampling.max_tokens), temperature=sampling.temperature, barred_id=sampling.barred_id
        )
        prompts = [Prompt(prompt.ids, seed=derive_seed(prompt.seed, row), images=prompt.images) for row in range(_ROWS)]
        samples = list(map(Sample, prompts, backend.generate(prompts, plain)))
        return cls(backend.name, backend.stale_remedy, sampling.temperature, samples)


def verify_weights(checks: list[WeightCheck], score: Callable[[list[Sample]], list[Tensor]], limit: float) -> float:
    """Return the largest mean gap between a backend's and the trainer's log-probabilities, or raise above `limit`."""
    gaps = []
    for check in checks:
        ours = torch.stack(score(check.samples))
        theirs = torch.tensor([sample.completion.logprobs for sample in check.samples])
        # A low temperature magnifies rounding errors.
        gaps.append((ours - theirs).abs().mean().item() * min(check.temperature, 1))
        if not gaps[-1] <= limit:
            raise EngineError(
                f"{check.backend} does not hold the trained weights: just after a sync, its log-probabilities differ "
                f"from the trainer's by {gaps[-1]:.3g} nats per token, and rounding explains {limit:g}. {check.remedy} "
                "If vLLM is quantized on purpose, raise `vllm_max_logprob_gap`."
            )
    return max(gaps)
