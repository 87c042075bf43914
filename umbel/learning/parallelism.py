"""The differences between running on one process and under DDP, FSDP2 or DeepSpeed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import fsdp2_apply_ac, fsdp2_prepare_model
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

from umbel.config.base import BaseConfig
from umbel.modeling import sharding
from umbel.modeling.replica import Replica
from umbel.modeling.stand_in import drop_stand_in, use_stand_in
from umbel.modeling.target import Target
from umbel.modeling.vision import Vision
from umbel.scoring import Scorer
from umbel.utils.classifiers import output_head
from umbel.utils.context_group import ContextGroup
from umbel.utils.distributed import Ranks
from umbel.utils.models import base_model, compute_4_bit_in, is_packed
from umbel.utils.slices import has_slices, join_all


class Parallelism:
    """The way that `accelerator` distributes the policy. FSDP2 or DeepSpeed itself wraps it only when training starts.

    Call `place_trained` first. Call `finish_placement` once the model has been copied and its start-up checks have run.

    Attributes:
        shards_weights: Whether a rank holds only a shard of each weight.
        shards_checkpoints: Whether each rank writes its own part of a checkpoint's weights or optimizer state.
        group: The ranks that share each forward pass under context parallelism.
        passes_are_collective: Whether all ranks must run their forward passes together.
        precision: The compute dtype under mixed precision, or else None.
        target: The conditions under which the policy will run once the distributed backend has wrapped it.
    """

    def __init__(self, accelerator: Accelerator, args: BaseConfig) -> None:
        self.ranks = Ranks(args.process_index, args.world_size, args.device, args.rank_wait_timeout)
        self.autocast = accelerator.autocast
        self._args = args
        self._accelerator = accelerator
        self._replicas: dict[nn.Module, Replica] = {}
        self._fsdp = getattr(accelerator.state, "fsdp_plugin", None)
        deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
        self._zero_stage = deepspeed.zero_stage if deepspeed else None
        self.is_fsdp = self._fsdp is not None
        self.shards_weights = self.is_fsdp or self._zero_stage == 3
        self.shards_checkpoints = self.is_fsdp or self._zero_stage is not None
        self.group = ContextGroup.join(args.context_parallel_size, args.device, args.ddp_timeout)
        self.passes_are_collective = self.shards_weights or self.group.size > 1
        self.precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
        casts_weights = self.is_fsdp or self._zero_stage is not None
        distributed = casts_weights, self._zero_stage == 3, bool(args.gradient_checkpointing)
        self.target = Target(accelerator.device, self.precision, args.compiler, *distributed)
        if deepspeed and self.group.size > 1:
            raise NotImplementedError("`context_parallel_size` works under DDP and FSDP2, not DeepSpeed. Use FSDP2.")
        if self._fsdp is not None and self._fsdp.fsdp_version != 2:
            raise NotImplementedError("Umbel runs under FSDP2, not FSDP1. Set `fsdp_version: 2`.")
        if self._fsdp is not None and (policy := self._fsdp.mixed_precision_policy) is not None:
            # Use fp32 for the outputs, which are log-probabilities, and for gradients, which accumulate over packs.
            self._fsdp.mixed_precision_policy = replace(policy, output_dtype=None, reduce_dtype=torch.float32)

    @property
    def checkpoint_kind(self) -> str:
        """The kind of checkpoint that this setup writes. A run can resume only a checkpoint of its own kind."""
        if self._zero_stage is not None:
            return f"DeepSpeed ZeRO-{self._zero_stage} on {self._accelerator.num_processes} processes"
        return "FSDP2" if self.is_fsdp else "DDP or one process"

    @property
    def can_retry_after_oom(self) -> bool:
        """Whether a rank that runs out of GPU memory can retry its training passes without the other ranks."""
        syncs_each_pass = self._accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") and self.ranks.size > 1
        return self.target.is_accelerator and not (self.target.casts_weights or syncs_each_pass or self.group.size > 1)

    def scorer(self, model: nn.Module, trains: bool, vision: Vision | None, replays_routes: bool = False) -> Scorer:
        return Scorer(model, 1.0, self._args.has_fp32_head, self.target, trains, vision, self.group, replays_routes)

    def place_trained(self, model: nn.Module) -> None:
        """Prepare the policy for the start-up checks, and under ZeRO-1 or ZeRO-2, move it to its device.

        Trainer leaves that move to DeepSpeed, but generation backends are built for the device on which they find the
        model.
        """
        self._require_4_bit_storage_dtype(model)
        self._load_on_every_rank(model)
        if self.shards_weights:
            self._use_stand_in(model)
        elif self._zero_stage is not None and not getattr(model, "is_quantized", False):
            if self.precision:  # In half precision, the start-up checks would mistake a small error for rounding.
                self._use_stand_in(model)
            self._cast_as_deepspeed(model)
            model.to(self._accelerator.device)

    def finish_placement(self, model: nn.Module) -> None:
        """Shard a policy that was loaded in slices, which cannot run before this call.

        Drop its stand-in if the weights are not sharded.
        """
        if not self.shards_weights:
            drop_stand_in(base_model(model))
        if not has_slices(model):
            return
        fsdp: Any = self._fsdp
        self._replicas[model] = self._new_replica(model)  # A model cannot be copied once it is sharded.
        fsdp.cpu_ram_efficient_loading = False  # It would broadcast the main rank's placeholder weights.

        def shard() -> None:
            fsdp.set_auto_wrap_policy(model)
            if fsdp.activation_checkpointing:
                fsdp2_apply_ac(self._accelerator, model)
            fsdp2_prepare_model(self._accelerator, model)

        sharding.shard_sliced(model, shard, on_host=isinstance(fsdp.cpu_offload, CPUOffloadPolicy))
        _keep_optimizers_parameters(self._accelerator)

    def _use_stand_in(self, model: nn.Module) -> None:
        if not isinstance(model, FSDPModule):
            use_stand_in(base_model(model), self._accelerator.device)

    def _cast_as_deepspeed(self, model: nn.Module) -> None:
        """Cast the weights to the compute dtype, as DeepSpeed does in place of autocast.

        Casting before the move halves the memory that the device needs.
        """
        for parameter in filter(torch.is_floating_point, model.parameters()) if self.precision else ():
            parameter.data = parameter.data.to(self.precision)

    def _require_4_bit_storage_dtype(self, model: nn.Module) -> None:
        stored = {each.dtype for each in model.parameters() if is_packed(each) and each.is_floating_point()}
        if self.target.casts_weights and self.precision and stored - {self.precision}:
            raise ValueError(
                f"FSDP2 and DeepSpeed cast every floating weight to {self.precision}, which would destroy 4-bit "
                f"weights that are stored as {stored.pop()}. Set `bnb_4bit_quant_storage` to {self.precision}."
            )

    def _load_on_every_rank(self, model: nn.Module) -> None:
        """Make sure that every rank holds the weights, or its slice of them, before they are copied."""
        if not self.shards_weights or getattr(self._fsdp, "ignored_modules", None):
            join_all(model)
        if self.is_fsdp and not sharding.is_sharded(model):
            sharding.broadcast_weights(model, self._accelerator.device)

    def unsharded(self, model: nn.Module) -> nn.Module:
        """Return a reference or teacher with whole or sliced weights, even if ZeRO-3 partitioned it during loading."""
        self._load_on_every_rank(model)
        return sharding.sliced_copy(model) if self._zero_stage == 3 and sharding.is_sharded(model) else model

    def place_frozen(self, model: nn.Module) -> None:
        """Place a reference or a teacher on its device, with the same sharding and compute dtype as the policy."""
        self._require_4_bit_storage_dtype(model)
        compute_4_bit_in(model, self.precision)
        if self.shards_weights:
            self._use_stand_in(model.requires_grad_(False))
            sharding.shard_frozen(model, self.precision)
            return
        if self._zero_stage is not None:
            self._cast_as_deepspeed(model)
        if not getattr(model, "hf_device_map", None):
            model.to(self._accelerator.device)

    def replica(self, model: nn.Module) -> Replica | None:
        """Return the replica to sample from in place of `model`, or None if the weights will not be sharded."""
        return self._replicas.get(model) or self._new_replica(model) if self.shards_weights else None

    def _new_replica(self, model: nn.Module) -> Replica:
        replica = Replica(base_model(model), self._accelerator.device, self.precision)
        self._use_stand_in(replica.model)
        return replica

    @contextmanager
    def before_training(self, model: nn.Module) -> Iterator[None]:
        """Make the policy runnable before the distributed backend has wrapped it."""
        with sharding.gathered(model.parameters()):
            if (self.is_fsdp or self._zero_stage is not None) and not sharding.is_sharded(model):
                model.to(self._accelerator.device)
            yield

    def whole_state(self, model: nn.Module, keeps: bool) -> dict[str, Tensor]:
        """Gather the state dict that `save_pretrained` needs from a sharded model.

        A rank gets it on the CPU if `keeps` is true, and otherwise gets an empty dict.
        """
        state = sharding.named_tensors(model)
        # PEFT saves the adapter, and also the embeddings if the adapter changes them.
        if hasattr(model, "peft_config"):
            ends = (base_model(model).get_input_embeddings(), output_head(base_model(model)))
            needed = {parameter for module in ends for parameter in module.parameters()}
            # These are saved even if they are frozen.
            marks = getattr(model.base_model, "prefix", "lora_"), "modules_to_save"
            needed |= {each for name, each in state.items() if any(mark in name for mark in marks)}
            state = {name: each for name, each in state.items() if each.requires_grad or each in needed}
        gathered = ((tensor, sharding.whole(tensor)) for tensor in dict.fromkeys(state.values()))
        held = {tensor: value.cpu() for tensor, value in gathered if keeps}
        return {name: held[tensor] for name, tensor in state.items() if keeps}


def _keep_optimizers_parameters(accelerator: Accelerator) -> None:
    """Keep `accelerator.prepare` from replacing the optimizers' parameters.

    It matches them by memory address, and so confuses the parameters whose shard is empty on this rank.
    """
    prepare = accelerator.prepare

    def keeping(*given: Any, **options: Any) -> Any:
        optimizers = [each for each in given if isinstance(each, torch.optim.Optimizer)]
        held = [list(group["params"]) for each in optimizers for group in each.param_groups]
        prepared = prepare(*given, **options)
        groups = [group for each in optimizers for group in each.param_groups]  # `prepare` has replaced the groups.
        for group, parameters in zip(groups, held, strict=True):
            group["params"] = parameters
        return prepared

    accelerator.prepare = keeping
