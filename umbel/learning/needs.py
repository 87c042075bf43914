"""Estimating the memory that a run needs on each GPU, from its options and the shapes of its models."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from umbel.config.base import BaseConfig
from umbel.generation import WaveBudget
from umbel.generation.waves import cache_itemsize
from umbel.losses.head import default_chunk_size
from umbel.modeling.footprint import Footprint
from umbel.utils.memory import as_text
from umbel.utils.models import base_model

_USUAL_PROMPT = _USUAL_COMPLETION = 256  # These lengths in tokens are assumed if no option sets them.
_USUAL_ADAPTER = 0.006  # This is the size of a rank-16 LoRA on every linear layer, as a share of the model.
_PINNED_ROUNDING = 1.5  # torch rounds the size of each pinned tensor up to a power of two.
# The first of these words found in an optimizer's name gives the size of its state, relative to the trained weights.
_OPTIMIZER_STATES = {"paged": 0, "sgd": 0, "adafactor": 0, "galore": 0, "apollo": 0, "4bit": 0.25, "8bit": 0.5}
_OPTIMIZER_STATES |= {"lion": 1, "rmsprop": 1, "adagrad": 1, "muon": 1, "ademamix": 3, "": 2}


def quantized(model: Footprint, itemsize: int, bits: int = 4) -> Footprint:
    """Return the footprint after quantization, which leaves the embeddings and the head in the compute dtype."""
    ends = 2 * model.vocabulary * model.width
    return replace(model, weights=int((bits + 0.5) / 8 * max(model.parameters - ends, 0)) + ends * itemsize)


@dataclass(frozen=True)
class Sharding:
    """The share of each kind of training state that one GPU holds. It is 0 for state that is offloaded to the host.

    Attributes:
        buckets: Whether DDP keeps a second copy of the gradients.
        casts: Whether the weights are held in the compute dtype, with an fp32 copy in the optimizer, as in DeepSpeed.
    """

    weights: float = 1.0
    gradients: float = 1.0
    optimizer: float = 1.0
    buckets: bool = False
    casts: bool = False

    @classmethod
    def of(cls, args: BaseConfig) -> "Sharding":
        share = 1 / args.world_size
        if plugin := args.deepspeed_plugin:
            zero = plugin.deepspeed_config.get("zero_optimization", {})
            stage = plugin.zero_stage

            def held(first_stage: int, offload: str) -> float:
                is_offloaded = (zero.get(offload) or {}).get("device", "none") != "none"
                return 1.0 if stage < first_stage else 0.0 if is_offloaded else share

            return cls(held(3, "offload_param"), held(2, "offload_optimizer"), held(1, "offload_optimizer"), casts=True)
        if args.uses_fsdp:
            offloads = (getattr(args, "fsdp_plugin_args", None) or {}).get("cpu_offload")
            share *= not (offloads or os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() in ("1", "true"))
            return cls(share, share, share)
        return cls(buckets=args.world_size > 1)


@dataclass(frozen=True)
class Needs:
    """The quantities that determine a run's memory use. Sizes are in bytes.

    Attributes:
        reference: The size of the weights that the reference does not share with the policy.
        itemsize: The size of one number in the compute dtype.
        optimizer_states: The size of the optimizer's state, as a multiple of the size of the trained weights.
        prompt, completion: The numbers of tokens in the longest sample that must fit.
        requests: The number of completions that this rank samples at once without vLLM, or 0.
        cache: The sizes that count against the memory budget for sampling.
        vllm: The memory that colocated vLLM takes. If it `sleeps`, it frees that memory while the model trains.
        int8_itemsize: The number of bytes per value in the KV cache if it is in int8, and otherwise 0.
        group: The number of ranks that share each pass under context parallelism.
        is_own_teacher: Whether the run is self-distillation. `reference` is then the teacher's moving average.
        activation_offloading, tiled_mlp, offload_optimizer_for_sampling: Whether the option of that name is in use.
    """

    policy: Footprint
    teachers: Sequence[Footprint]
    reference: int
    itemsize: int
    trains: bool
    checkpoints: bool
    compiles: bool
    optimizer_states: float
    sharding: Sharding
    prompt: int
    completion: int
    requests: int
    cache: WaveBudget
    vllm: int = 0
    sleeps: bool = False
    int8_itemsize: float = 0
    group: int = 1
    is_own_teacher: bool = False
    activation_offloading: bool = False
    tiled_mlp: bool = False
    offload_optimizer_for_sampling: bool = False

    @classmethod
    def of(
        cls,
        policy: nn.Module,
        args: BaseConfig,
        device_bytes: int,
        *,
        teachers: Sequence[nn.Module] = (),
        reference: nn.Module | bool | str = False,
        optimizer: Any = None,
        samples: bool = False,
        trains: bool = True,
    ) -> "Needs":
        """Estimate the needs of a run.

        Args:
            reference: A model, or True for a copy of the policy. A model given by name is assumed to have the policy's
                size.
        """
        options: Any = args  # Only a `SamplingConfig` has the sampling options that are read below.
        own, base = Footprint.of(policy, args.precision), base_model(policy)
        if isinstance(reference, nn.Module):
            reference_bytes = Footprint.of(reference).weights
        else:
            shares_base = reference is True and hasattr(policy, "peft_config")
            reference_bytes = own.trained if shares_base else own.weights if reference else 0
        name = str(type(optimizer).__name__ if optimizer else getattr(args.optim, "value", args.optim)).lower()
        cache, uses_vllm = WaveBudget.for_model(base, 0), samples and options.use_vllm
        if samples and options.teacher_share:
            cache = cache.combined_with(WaveBudget.for_model(base_model(teachers[0]), 0))
        vllm = 0
        if uses_vllm and options.vllm_mode == "colocate":
            vllm = int(options.vllm_gpu_memory_utilization * device_bytes)
            if options.generation_memory_gb:
                weights = own.parameters * 2 // options.vllm_tensor_parallel_size
                vllm = weights + int(options.generation_memory_gb * 2**30)
        return cls(
            own,
            [Footprint.of(each, args.precision) for each in teachers],
            0 if getattr(args, "precompute_ref_log_probs", False) else reference_bytes,
            (args.precision or base.dtype).itemsize,
            trains,
            bool(args.gradient_checkpointing),
            args.compiler is not None,
            next(states for word, states in _OPTIMIZER_STATES.items() if word in name),
            Sharding.of(args) if trains else Sharding(),
            (samples and options.max_prompt_length) or _USUAL_PROMPT,
            (samples and options.max_completion_length) or _USUAL_COMPLETION,
            math.ceil(options.requests_at_once / args.world_size) if samples and not uses_vllm else 0,
            cache,
            vllm,
            uses_vllm and options.vllm_enable_sleep_mode,
            cache_itemsize(base, base.dtype, True) if samples and options.kv_cache_dtype == "int8" else 0,
            args.context_parallel_size,
            bool(args.privileged_column),
        )

    @property
    def longest(self) -> int:
        return self.prompt + self.completion

    @property
    def optimizer_state(self) -> int:
        masters = self.policy.trained_parameters * 4 if self.sharding.casts else 0
        state = masters + (masters or self.policy.trained) * self.optimizer_states
        return int(state * self.sharding.optimizer * self.trains)

    def lasting(self) -> dict[str, int]:
        """Return the sizes of what stays on the GPU during both training and sampling."""
        policy, sharding = self.policy, self.sharding
        sizes = {
            "weights": self._held(policy.weights, policy.parameters) * sharding.weights,
            "reference": self._held(self.reference, policy.parameters) * sharding.weights,
            "teachers": sum(each.weights for each in self.teachers) * sharding.weights,
            "optimizer state": 0 if self.offload_optimizer_for_sampling else self.optimizer_state,
            "DDP's gradient buckets": policy.trained * sharding.buckets,
            "vLLM": 0 if self.sleeps else self.vllm,
        }
        return {name: int(size) for name, size in sizes.items()}

    def training(self, tokens: int) -> dict[str, int]:
        """Return the extra memory of a training pass over `tokens` tokens, including earlier passes' gradients.

        Under context parallelism, `tokens` counts the whole group's tokens.
        """
        if not self.trains:
            return {}
        policy, sharding = self.policy, self.sharding
        gathered = 2 * (policy.largest_layer + policy.vocabulary * policy.width) * self.itemsize
        # Autocast keeps its cast weights until the forward pass ends, except in layers that are compiled and
        # checkpointed.
        casts = 0 if self.compiles and self.checkpoints else policy.cast
        return {
            "optimizer state": self.optimizer_state * self.offload_optimizer_for_sampling,
            "gradients": int(self._held(policy.trained, policy.trained_parameters) * sharding.gradients),
            "working copies of weights": policy.largest_gradients + (gathered if sharding.weights < 1 else casts),
            f"activations of {tokens:,} tokens": self._activations(math.ceil(tokens / self.group)),
        }

    def on_host(self, tokens: int) -> dict[str, int]:
        """Return the pinned host memory of one rank, if its longest pass has `tokens` tokens."""
        inputs = math.ceil(tokens / self.group) * self.policy.layers * self.policy.residual
        return {
            "offloaded activations": inputs * self.activation_offloading,
            "optimizer state": int(_PINNED_ROUNDING * self.optimizer_state) * self.offload_optimizer_for_sampling,
        }

    def sampling(self, budget: int) -> dict[str, int]:
        """Return the extra memory of sampling, if every completion reaches its maximum length."""
        if not self.requests:
            return {"vLLM": self.vllm} if self.sleeps else {}
        return {"the engine's copy of weights": self.engine_copy, "KV cache": min(budget, self._cache(self.requests))}

    @property
    def engine_copy(self) -> int:
        if self.sharding.weights < 1:
            return self.policy.parameters * self.itemsize
        return self._held(self.policy.engine_copy, self.policy.parameters)

    @property
    def least_budget(self) -> int:
        """The smallest memory budget for sampling whose KV cache holds the longest sample."""
        return self._cache(1) * 4 // 3

    def peak(self, tokens: int, budget: int) -> int:
        phases = self.training(tokens), self.sampling(budget)
        return sum(self.lasting().values()) + max(sum(phase.values()) for phase in phases)

    @property
    def least(self) -> int:
        """The peak memory under the smallest budgets that hold the longest sample."""
        return self.peak(self.longest, self.least_budget)

    def alternatives(self) -> Iterator[tuple[str, "Needs"]]:
        """Yield each change of options that would save memory, with the needs of the run after that change."""
        policy, adapted = self.policy, self
        if self.trains and not self.checkpoints:
            yield "`gradient_checkpointing=True`", replace(self, checkpoints=True)
        if self.trains and self.checkpoints and not self.activation_offloading:
            offloading = replace(self, activation_offloading=True)
            host = as_text(sum(offloading.on_host(self.longest).values()))
            yield f"`activation_offloading=True` and {host} of free host memory", offloading
        if self.trains and self.checkpoints and not self.tiled_mlp:
            yield "`tiled_mlp=True`", replace(self, tiled_mlp=True)
        if not self.sharding.casts and not self.offload_optimizer_for_sampling:
            offloading = replace(self, offload_optimizer_for_sampling=True)
            host = as_text(sum(offloading.on_host(self.longest).values()))
            yield f"`offload_optimizer_for_sampling=True` and {host} of free host memory", offloading
        if self.trains and self.optimizer_states > 0.5:
            yield "`optim='adamw_8bit'`", replace(self, optimizer_states=0.5)
        if self.trains and self.reference > policy.trained // 2 > policy.weights // 4:
            options = "`teacher_ema_decay=0`" if self.is_own_teacher else "`beta=0` or `precompute_ref_log_probs=True`"
            yield f"no reference in memory: {options}", replace(self, reference=0)
        if self.vllm and not self.sleeps:
            yield "`vllm_enable_sleep_mode=True`", replace(self, sleeps=True)
        if self.vllm // 2 > policy.parameters * self.itemsize + self.least_budget:
            yield "half the `vllm_gpu_memory_utilization`", replace(self, vllm=self.vllm // 2)
        if policy.weights > policy.parameters * self.itemsize * 1.1 or policy.trained > policy.weights // 2:
            count = min(policy.trained_parameters, int(policy.parameters * _USUAL_ADAPTER))
            frozen = replace(policy, weights=policy.parameters * self.itemsize, cast=0, engine_copy=0)
            frozen = replace(frozen, trained_parameters=count, trained=4 * count, largest_gradients=0)
            adapted = replace(self, policy=replace(frozen, residual=policy.width * self.itemsize), reference=0)
            is_full = count < policy.trained_parameters
            yield "LoRA (`--use_peft`) on a model given by name" if is_full else "`--dtype bfloat16`", adapted
        if policy.weights > policy.parameters * self.itemsize * 0.9:
            flags = "`--use_peft --load_in_4bit`" if self.trains else "`--load_in_4bit`"
            yield f"4-bit weights ({flags})", replace(adapted, policy=quantized(adapted.policy, self.itemsize))
        for shorter in (self.completion >> halvings for halvings in range(1, 7)):
            if shorter >= _USUAL_COMPLETION:
                yield f"`max_completion_length={shorter}`", replace(self, completion=shorter)
        for gpus in (2, 4, 8, 16) if self.trains else ():
            if 1 / gpus < self.sharding.weights:
                yield f"FSDP2 on {gpus} GPUs", replace(self, sharding=Sharding(1 / gpus, 1 / gpus, 1 / gpus))
            if self.group < gpus and not self.sharding.casts:
                split = replace(self, group=gpus, sharding=replace(self.sharding, buckets=self.sharding.weights == 1))
                yield f"context parallelism on {gpus} GPUs (`context_parallel_size={gpus}`)", split

    def _held(self, size: int, parameters: int) -> int:
        return min(size, parameters * self.itemsize) if self.sharding.casts else size

    def _cache(self, requests: int) -> int:
        return int(requests * self.longest * self.cache.cached_token * (self.int8_itemsize or self.itemsize) / 4)

    def _activations(self, tokens: int) -> int:
        """Return the peak size of the activations. The logits are freed before any layer's backward pass begins."""
        policy = self.policy
        teachers = [policy] if self.is_own_teacher else self.teachers
        kept, in_layer = policy.layers * policy.saved, policy.backward
        if self.checkpoints:
            # With offloading, the device holds the inputs of the layer that is running and of the next one.
            kept = min(policy.layers, 2 if self.activation_offloading else policy.layers) * policy.residual
            in_layer = policy.tiled if self.tiled_mlp else policy.saved + policy.backward
        # The last hidden states and their gradient stay in memory throughout, in fp32.
        throughout = kept + 12 * policy.width + sum(each.residual for each in teachers)
        logits = tokens * min(default_chunk_size(tokens), policy.vocabulary) * self.itemsize * (4 if teachers else 2)
        return tokens * throughout + max(tokens * in_layer, logits)
