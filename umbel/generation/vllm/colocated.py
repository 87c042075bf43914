"""vLLM in the training process, with one instance for each rank or for each tensor-parallel group of ranks."""

import copy
import gc
import hashlib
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
from umbel.generation.vllm.colocated_stream import ColocatedStream, TensorParallelStream
from umbel.generation.vllm.common import import_vllm, in_order, to_requests
from umbel.generation.vllm.cuda_stream import CudaStream
from umbel.generation.vllm.runner import Runner
from umbel.generation.vllm.weights import Weights, fingerprint, require_sendable
from umbel.generation.vllm.worker import WORKER_EXTENSION
from umbel.modeling.replica import Replica
from umbel.modeling.routing import Routing
from umbel.modeling.towers import is_composite
from umbel.modeling.vision import Vision
from umbel.types import Completion, Prompt
from umbel.utils.distributed import Ranks
from umbel.utils.seeds import seeded

# On a CPU, vLLM crashes when it prefills a seeded request in chunks.
_CPU_OPTIONS = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "enable_chunked_prefill": False}
_ROUTES_NOTE = (
    "`routing_replay` starts vLLM with `enable_return_routed_experts`, which needs its V2 model runner, Triton and "
    "prefix caching. If vLLM refuses that, sample with Umbel's engine, or remove `routing_replay`."
)


class ColocatedVllm(GenerationBackend):
    """A generation backend that runs vLLM in the training process.

    vLLM starts with dummy weights and receives the real ones from the trained model, so the model need not be on disk.

    Args:
        sleeps: Whether vLLM frees its memory while the model trains.
        replica: The unsharded copy that `model` belongs to, if the trained model is sharded.
        vision: The image processing settings, if prompts may have images. Without it, vLLM loads no vision tower.
        routing: The model's routing, if completions should come with their routes.
        engine_options: Keyword arguments for `vllm.LLM`.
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
        routing: Routing | None = None,
        **engine_options: Any,
    ) -> None:
        require_sendable(model)
        # Weights are passed to vLLM by reference, so it must run in this process.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # vLLM sets this for the whole process
            os.environ.setdefault("VLLM_FLOAT32_MATMUL_PRECISION", "high")
        vllm = import_vllm()
        self._weights = Weights(model, dtype, replica)
        self._trained = replica.source if replica else model
        self._ranks, self._stream = ranks, CudaStream(model.device)
        self._group_size = engine_options.get("tensor_parallel_size", 1)
        first = ranks.rank - ranks.rank % self._group_size
        self._group = slice(first, first + self._group_size)
        self._group_stream: TensorParallelStream | None = None
        self._sleeps, self._is_asleep = sleeps, False
        self._held: str | None = None
        self._owns_process_group = not dist.is_initialized()

        on_cpu = model.device.type == "cpu"
        if sleeps and on_cpu:
            warnings.warn("`vllm_enable_sleep_mode` frees no memory on a CPU.", stacklevel=2)
        options = {
            "dtype": dtype,
            "load_format": "dummy",
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "max_model_len": -1,  # the longest that fits in the KV cache
            "enable_sleep_mode": sleeps and not on_cpu,
            "distributed_executor_backend": "external_launcher" if ranks.size > 1 else "uni",
            "worker_extension_cls": WORKER_EXTENSION,
            **(_CPU_OPTIONS if on_cpu else {}),
            **({"language_model_only": True} if is_composite(model) and not vision else {}),
            **{name: value for name, value in engine_options.items() if value is not None},
            **({"enable_return_routed_experts": True} if routing else {}),
        }
        if vision:
            options = _for_images(options, vision)
        folder = _config_folder(model, tokenizer, vision)
        try:
            with self._isolated():
                self._engine: Any = vllm.LLM(folder, **options)
        except ValueError as error:
            if routing:
                error.add_note(_ROUTES_NOTE)
            raise
        self._runner = Runner(self._engine.llm_engine, model.device, self._stream, routing)
        gc.unfreeze()  # vLLM freezes all existing objects, so the trainer could never be garbage-collected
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
                self._engine.wake_up(tags=["weights"])  # the KV cache wakes later, to leave room for the reload
            self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": self._weights.named_parameters()})
            self._engine.collective_rpc("repack_head")
            if self._is_asleep:
                self._engine.wake_up(tags=["kv_cache"])
            if not self._engine.reset_prefix_cache():
                raise EngineError("vLLM kept prefixes that were cached under older weights. Please report this.")
            self._engine.llm_engine.reset_encoder_cache()  # it holds image embeddings from the old weights
            self._engine.reset_mm_cache()
        self._held, self._is_asleep = current, False
        return [self]

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        if self._group_size == 1:
            return self._generate(prompts, sampling)
        # The other ranks are in the stream's collective, so they would never join the one below.
        if (stream := self._group_stream) and not stream.is_closed:
            futures = [stream.submit_prompt(prompt, sampling) for prompt in prompts]
            return [future.result() for future in futures]
        # The ranks of a tensor-parallel group share one vLLM instance, so they must all submit the same requests.
        bare = [Prompt(prompt.ids, seed=prompt.seed, images=prompt.images) for prompt in prompts]
        calls = self._ranks.gather(lambda: [(bare, sampling)])
        group = calls[self._group]
        tightest = min((each for _, each in group), key=lambda each: each.max_tokens)
        start = sum(len(theirs) for theirs, _ in calls[self._group.start : self._ranks.rank])
        completions = self._generate([prompt for theirs, _ in group for prompt in theirs], tightest)
        return completions[start : start + len(prompts)]

    def stream(self, sampling: Sampling) -> ColocatedStream:
        if self._group_size == 1:
            return ColocatedStream(self._runner, sampling, self._ranks.rank)
        if self._group_stream and not self._group_stream.is_closed:
            raise EngineError("Ranks that share a vLLM engine can have one stream at a time. Close the other first.")
        self._group_stream = TensorParallelStream(self._runner, sampling, self._ranks, self._group)
        return self._group_stream

    def rest(self) -> None:
        if self._sleeps and not self._is_asleep:
            with self._stream.entered():
                self._engine.sleep(level=2)  # level 2 discards the weights, which will change before the next rollout
            self._held, self._is_asleep = None, True

    def close(self) -> None:
        if self._engine is None:
            return
        if self._owns_process_group:
            self._engine.llm_engine.engine_core.shutdown()
        else:  # the engine core would also destroy the trainer's process group, at shutdown or when it is collected
            self._engine.llm_engine.engine_core._finalizer.detach()
            self._engine.llm_engine.model_executor.shutdown()
            import_vllm("vllm.distributed").destroy_model_parallel()
        self._engine = None
        gc.collect()

    def _generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        requests = to_requests(prompts, sampling)
        return in_order(requests, self._runner.run(requests))

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Run a block without autocast, and undo vLLM's changes to the global generators and torch's thread count."""
        # vLLM's GPU worker sets the thread count to one, and its CPU worker replaces `torch.set_num_threads`.
        threads, set_threads = torch.get_num_threads(), torch.set_num_threads
        try:
            with self._stream.entered(), seeded(0), torch.autocast(self._weights.model.device.type, enabled=False):
                yield
        finally:
            if torch.get_num_threads() != threads:
                set_threads(threads)


def _for_images(options: dict[str, Any], vision: Vision) -> dict[str, Any]:
    # vLLM would otherwise reserve memory for the longest possible video and audio inputs.
    limits = {"video": 0, "audio": 0} | options.get("limit_mm_per_prompt", {})
    if options.get("language_model_only") or limits.get("image") == 0:
        raise ValueError(
            "The rows have images, but `vllm_engine_kwargs` turns them off. Remove `language_model_only` and "
            "`limit_mm_per_prompt` from it."
        )
    # A saved processor does not record that it resizes with Pillow, and torchvision gives slightly different pixels.
    uses_pillow = getattr(vision.processor.image_processor, "backend", None) == "pil"
    settings = ({"backend": "pil"} if uses_pillow else {}) | options.get("mm_processor_kwargs", {})
    # Normalize in the processor, as the trainer does. Some versions of vLLM randomize their own normalization
    # constants.
    return {"mm_device_do_normalize": False, **options, "limit_mm_per_prompt": limits, "mm_processor_kwargs": settings}


def _config_folder(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, vision: Vision | None) -> str:
    """Return a folder from which vLLM can read the model's current config and processor.

    The folder's path is part of the key of vLLM's compile cache, so its name is a hash of its contents.
    """
    if getattr(model.config, "auto_map", None):  # the model's remote code is stored next to the original config
        return model.name_or_path
    root = Path(import_vllm("vllm.envs").VLLM_CACHE_ROOT, "umbel")
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as staging:
        _save_config(model, tokenizer, vision, Path(staging))
        names = sorted(path.relative_to(staging) for path in Path(staging).rglob("*") if path.is_file())
        hashes = [(name.as_posix(), hashlib.sha256((staging / name).read_bytes()).hexdigest()) for name in names]
        folder = root / hashlib.sha256(repr(hashes).encode()).hexdigest()[:24]
        for name in names:
            # Other ranks may be reading the same files, so each file is moved in atomically and never overwritten.
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(folder / name)
    return str(folder)


def _save_config(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, vision: Vision | None, folder: Path
) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if vision:
        vision.processor.save_pretrained(folder)
    elif model.name_or_path and is_composite(model):  # vLLM needs the processor even for text-only prompts
        with suppress(ImportError, OSError, ValueError):
            AutoProcessor.from_pretrained(model.name_or_path).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
