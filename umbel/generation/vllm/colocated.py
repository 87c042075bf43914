"""vLLM in the training process: an engine for each rank, or for each tensor-parallel group of ranks."""

import copy
import gc
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoProcessor, PreTrainedModel, PreTrainedTokenizerBase

from umbel.generation.protocol import EngineError, GenerationBackend, Sampling
from umbel.generation.vllm.common import Request, import_vllm, in_order, to_requests
from umbel.generation.vllm.images import ids_fault, pictures, with_placeholders
from umbel.generation.vllm.weights import Weights, fingerprint, require_sendable
from umbel.generation.vllm.worker import WORKER_EXTENSION
from umbel.modeling.replica import Replica
from umbel.modeling.towers import is_composite
from umbel.modeling.vision import Vision
from umbel.types import Completion, Prompt
from umbel.utils.distributed import Ranks
from umbel.utils.seeds import seeded

# On a CPU, vLLM crashes when it prefills a seeded request in chunks.
_CPU_OPTIONS = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "enable_chunked_prefill": False}


class ColocatedVllm(GenerationBackend):
    """The engine starts empty and gets its weights from the trained model, so that need not be on disk.

    Args:
        sleeps: Whether the engine gives its memory back while the model trains.
        replica: If the trained model is sharded, the replica whose `model` this is.
        vision: Set if prompts may have images. Without it, the engine leaves any vision tower out.
        engine_options: Keywords of `vllm.LLM`.
    """

    name = "vLLM"
    renormalizes = True
    stale_remedy = "vLLM may implement this model differently. Try `vllm_model_impl='transformers'`."

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        dtype: torch.dtype,
        ranks: Ranks,
        sleeps: bool = False,
        replica: Replica | None = None,
        vision: Vision | None = None,
        **engine_options: Any,
    ) -> None:
        require_sendable(model)
        # Weights reach the engine by reference, so it must live in this very process.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # vLLM sets this for the whole process
            os.environ.setdefault("VLLM_FLOAT32_MATMUL_PRECISION", "high")
        self._vllm = import_vllm()
        self._weights = Weights(model, dtype, replica)
        self._trained = replica.source if replica else model
        self._ranks = ranks
        self._group_size = engine_options.get("tensor_parallel_size", 1)
        self._sleeps, self._is_asleep = sleeps, False
        self._held: str | None = None
        self._owns_process_group = not dist.is_initialized()
        self._folder = tempfile.TemporaryDirectory(prefix="umbel-vllm-")

        on_cpu = model.device.type == "cpu"
        if sleeps and on_cpu:
            warnings.warn("`vllm_enable_sleep_mode` frees no memory on a CPU.", stacklevel=2)
        options = {
            "dtype": dtype,
            "load_format": "dummy",
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "max_model_len": -1,  # as long as the cache allows
            "enable_sleep_mode": sleeps and not on_cpu,
            "distributed_executor_backend": "external_launcher" if ranks.size > 1 else "uni",
            "worker_extension_cls": WORKER_EXTENSION,
            **(_CPU_OPTIONS if on_cpu else {}),
            **({"language_model_only": True} if is_composite(model) and not vision else {}),
            **{name: value for name, value in engine_options.items() if value is not None},
        }
        if vision:
            options = _for_images(options, vision)
        with self._isolated():
            self._engine: Any = self._vllm.LLM(_describe(model, tokenizer, vision, Path(self._folder.name)), **options)
        gc.unfreeze()  # vLLM exempts all that exists so far from collection, and the trainer could then never go
        self.rest()

    def sync(self) -> Sequence[GenerationBackend]:
        if self._engine is None:
            raise EngineError("vLLM was shut down with its trainer. Build a new trainer to sample again.")
        current = fingerprint(self._trained, self._ranks)
        if current == self._held:
            return ()
        with self._isolated():
            if self._is_asleep:
                torch.cuda.empty_cache()
                self._engine.wake_up(tags=["weights"])  # the cache comes after, to leave room for the reload
            self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": self._weights.named_parameters()})
            self._engine.collective_rpc("repack_head")
            if self._is_asleep:
                self._engine.wake_up(tags=["kv_cache"])
            if not self._engine.reset_prefix_cache():
                raise EngineError("vLLM kept prefixes that were cached under older weights. Please report this.")
            self._engine.llm_engine.reset_encoder_cache()  # it holds what the old tower made of each image
            self._engine.reset_mm_cache()
        self._held, self._is_asleep = current, False
        return [self]

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        if self._group_size == 1:
            return self._generate(prompts, sampling)
        # The ranks of a tensor-parallel group run one engine, and so must all put the same requests.
        bare = [Prompt(prompt.ids, seed=prompt.seed, images=prompt.images) for prompt in prompts]
        calls = self._ranks.gather(lambda: [(bare, sampling)])
        first = self._ranks.rank - self._ranks.rank % self._group_size
        group = calls[first : first + self._group_size]
        tightest = min((each for _, each in group), key=lambda each: each.max_tokens)
        start = sum(len(theirs) for theirs, _ in calls[first : self._ranks.rank])
        completions = self._generate([prompt for theirs, _ in group for prompt in theirs], tightest)
        return completions[start : start + len(prompts)]

    def rest(self) -> None:
        if self._sleeps and not self._is_asleep:
            self._engine.sleep(level=2)  # which discards the weights: they will have changed by the next rollout
            self._held, self._is_asleep = None, True

    def close(self) -> None:
        if self._engine is None:
            return
        if self._owns_process_group:
            self._engine.llm_engine.engine_core.shutdown()
        else:  # the core would destroy the trainer's process group too, now or when it is collected
            self._engine.llm_engine.engine_core._finalizer.detach()
            self._engine.llm_engine.model_executor.shutdown()
            import_vllm("vllm.distributed").destroy_model_parallel()
        self._engine = None
        self._folder.cleanup()
        gc.collect()

    def _generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        requests = to_requests(prompts)
        needed = max(len(request.ids) for request in requests) + sampling.max_tokens
        if needed > (limit := self._engine.llm_engine.model_config.max_model_len):  # it would silently stop early
            raise EngineError(
                f"A prompt and its completion may take {needed} tokens, but vLLM's cache holds {limit}. Raise "
                "`vllm_gpu_memory_utilization` or `generation_memory_gb`, or lower `max_completion_length`."
            )
        grammar = self._vllm.sampling_params.StructuredOutputsParams(regex=sampling.regex) if sampling.regex else None
        parameters = [
            self._vllm.SamplingParams(**request.parameters(sampling), detokenize=False, structured_outputs=grammar)
            for request in requests
        ]
        with self._isolated():
            answers = self._engine.generate(list(map(_input, requests)), parameters, use_tqdm=False)
        for request, answer in zip(requests, answers, strict=True):
            if request.images and (fault := ids_fault(request.ids, answer.prompt_token_ids)):
                raise EngineError(
                    f"vLLM {fault} Remove any `mm_processor_kwargs` from `vllm_engine_kwargs`, and use a processor "
                    "that is the same after `save_pretrained`. Otherwise try `vllm_model_impl='transformers'`, or "
                    "turn `use_vllm` off."
                )

        def read(output: Any) -> Completion:
            steps = zip(output.token_ids, output.logprobs, strict=True)
            return sampling.completion(output.token_ids, [known[token].logprob for token, known in steps])

        return in_order(requests, ([*map(read, answer.outputs)] for answer in answers))

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """vLLM reseeds the global generators, and must not run under the trainer's autocast."""
        with seeded(0), torch.autocast(self._weights.model.device.type, enabled=False):
            yield


def _input(request: Request) -> dict[str, Any]:
    images = {"multi_modal_data": {"image": pictures(request.images)}} if request.images else {}
    return {"prompt_token_ids": with_placeholders(request.ids, request.images), **images}


def _for_images(options: dict[str, Any], vision: Vision) -> dict[str, Any]:
    # vLLM would set memory aside for the longest video and sound.
    limits = {"video": 0, "audio": 0} | options.get("limit_mm_per_prompt", {})
    if options.get("language_model_only") or limits.get("image") == 0:
        raise ValueError(
            "The rows have images, but `vllm_engine_kwargs` turns them off. Remove `language_model_only` and "
            "`limit_mm_per_prompt` from it."
        )
    # A saved processor forgets that it resizes with Pillow, and torchvision gives other pixels.
    uses_pillow = getattr(vision.processor.image_processor, "backend", None) == "pil"
    settings = ({"backend": "pil"} if uses_pillow else {}) | options.get("mm_processor_kwargs", {})
    # The processor normalises, as for the trainer. Some versions of vLLM randomise their own constants for that.
    return {"mm_device_do_normalize": False, **options, "limit_mm_per_prompt": limits, "mm_processor_kwargs": settings}


def _describe(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, vision: Vision | None, folder: Path) -> str:
    """Where vLLM can read the config of the model, and its processor, as they now are."""
    if getattr(model.config, "auto_map", None):  # its code lives beside the original config
        return model.name_or_path
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if vision:
        vision.processor.save_pretrained(folder)
    elif model.name_or_path and is_composite(model):  # vLLM wants its processor even for text
        with suppress(ImportError, OSError, ValueError):
            AutoProcessor.from_pretrained(model.name_or_path).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
