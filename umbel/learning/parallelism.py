"""What differs between one process, DDP, FSDP2 and DeepSpeed."""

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
from umbel.utils.distributed import Ranks
from umbel.utils.models import base_model, compute_4_bit_in, is_packed
from umbel.utils.slices import has_slices, join_all


class Parallelism:
    """How `accelerator` spreads the trained model. The engine itself takes that over only when training starts.

    Call `place_trained` first, and `settle_trained` once the model has been copied and its passes are proven.

    Attributes:
        shards_weights: Whether a rank holds only a part of each weight.
        precision: The dtype of matrix products, if it is mixed.
        target: How the trained model will run once the engine has taken it over.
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
        self.precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
        casts_weights = self.is_fsdp or self._zero_stage is not None
        engine = casts_weights, self._zero_stage == 3, bool(args.gradient_checkpointing)
        self.target = Target(accelerator.device, self.precision, args.compiler, *engine)
        if self._fsdp is not None and self._fsdp.fsdp_version != 2:
            raise NotImplementedError("Umbel runs under FSDP2, not FSDP1. Set `fsdp_version: 2`.")
        if self._fsdp is not None and (policy := self._fsdp.mixed_precision_policy) is not None:
            # The head's outputs are log-probabilities, and gradients add up over micro-batches: both need fp32.
            self._fsdp.mixed_precision_policy = replace(policy, output_dtype=None, reduce_dtype=torch.float32)

    @property
    def checkpoint_kind(self) -> str:
        """Runs can resume each other's checkpoints if this is the same."""
        if self._zero_stage is not None:
            return f"DeepSpeed ZeRO-{self._zero_stage} on {self._accelerator.num_processes} processes"
        return "FSDP2" if self.is_fsdp else "DDP or one process"

    @property
    def survives_lack_of_memory(self) -> bool:
        """Whether a rank may run out of memory in a training pass, and can then run it again by itself."""
        syncs_each_pass = self._accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") and self.ranks.size > 1
        return self.target.is_accelerator and not self.target.casts_weights and not syncs_each_pass

    def scorer(self, model: nn.Module, trains: bool, vision: Vision | None) -> Scorer:
        return Scorer(model, fp32_head=self._args.has_fp32_head, target=self.target, trains=trains, vision=vision)

    def place_trained(self, model: nn.Module) -> None:
        """Trainer leaves that to DeepSpeed, but the back ends are built for the device that they find the model on."""
        self._require_uncast_codes(model)
        self._equalize(model)
        if self.shards_weights:
            self._use_stand_in(model)
        elif self._zero_stage is not None and not getattr(model, "is_quantized", False):
            if self.precision:  # in half precision, a small mistake would pass for rounding
                self._use_stand_in(model)
            self._cast_as_deepspeed(model)
            model.to(self._accelerator.device)

    def settle_trained(self, model: nn.Module) -> None:
        """Shard a model that was loaded in slices. It cannot run until then."""
        if not self.shards_weights:
            drop_stand_in(base_model(model))
        if not has_slices(model):
            return
        fsdp: Any = self._fsdp
        self._replicas[model] = self._new_replica(model)  # a sharded model cannot be copied
        fsdp.cpu_ram_efficient_loading = False  # it would send the main rank's placeholders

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
        """It casts the weights instead of using autocast. Doing so first halves what the device must hold."""
        for parameter in filter(torch.is_floating_point, model.parameters()) if self.precision else ():
            parameter.data = parameter.data.to(self.precision)

    def _require_uncast_codes(self, model: nn.Module) -> None:
        stored = {each.dtype for each in model.parameters() if is_packed(each) and each.is_floating_point()}
        if self.target.casts_weights and self.precision and stored - {self.precision}:
            raise ValueError(
                f"FSDP2 and DeepSpeed cast every floating weight to {self.precision}, which would destroy 4-bit "
                f"weights that are stored as {stored.pop()}. Set `bnb_4bit_quant_storage` to {self.precision}."
            )

    def _equalize(self, model: nn.Module) -> None:
        """Make sure that every rank holds the weights or its slice of them, before they are copied."""
        if not self.shards_weights or getattr(self._fsdp, "ignored_modules", None):
            join_all(model)
        if self.is_fsdp and not sharding.is_sharded(model):
            sharding.broadcast_weights(model, self._accelerator.device)

    def unsharded(self, model: nn.Module) -> nn.Module:
        """A model other than the trained one, whole or in slices, however the engine had it loaded."""
        self._equalize(model)
        return sharding.sliced_copy(model) if self._zero_stage == 3 and sharding.is_sharded(model) else model

    def place_frozen(self, model: nn.Module) -> None:
        """Shard a reference or a teacher if the trained model is sharded, and let it compute as that does."""
        self._require_uncast_codes(model)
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
        """What to sample from in place of `model`, if that is going to be sharded."""
        return self._replicas.get(model) or self._new_replica(model) if self.shards_weights else None

    def _new_replica(self, model: nn.Module) -> Replica:
        replica = Replica(base_model(model), self._accelerator.device, self.precision)
        self._use_stand_in(replica.model)
        return replica

    @contextmanager
    def before_training(self, model: nn.Module) -> Iterator[None]:
        """Let the trained model run although no engine has taken it over yet."""
        with sharding.gathered(model.parameters()):
            if (self.is_fsdp or self._zero_stage is not None) and not sharding.is_sharded(model):
                model.to(self._accelerator.device)
            yield

    def whole_state(self, model: nn.Module, keeps: bool) -> dict[str, Tensor]:
        """What `save_pretrained` needs of a sharded model, on the host of each rank that `keeps` it."""
        state = sharding.named_tensors(model)
        if hasattr(model, "peft_config"):  # it saves the adapter, and the embeddings if that touches them
            ends = (base_model(model).get_input_embeddings(), base_model(model).get_output_embeddings())
            needed = {parameter for module in ends for parameter in module.parameters()}
            marks = getattr(model.base_model, "prefix", "lora_"), "modules_to_save"  # also where they are frozen
            needed |= {each for name, each in state.items() if any(mark in name for mark in marks)}
            state = {name: each for name, each in state.items() if each.requires_grad or each in needed}
        gathered = ((tensor, sharding.whole(tensor)) for tensor in dict.fromkeys(state.values()))
        held = {tensor: value.cpu() for tensor, value in gathered if keeps}
        return {name: held[tensor] for name, tensor in state.items() if keeps}


def _keep_optimizers_parameters(accelerator: Accelerator) -> None:
    """`prepare` matches them anew by their addresses, and so confuses those of which this rank's shard is empty."""
    prepare = accelerator.prepare

    def keeping(*given: Any, **options: Any) -> Any:
        optimizers = [each for each in given if isinstance(each, torch.optim.Optimizer)]
        held = [list(group["params"]) for each in optimizers for group in each.param_groups]
        prepared = prepare(*given, **options)
        groups = [group for each in optimizers for group in each.param_groups]  # these are new
        for group, parameters in zip(groups, held, strict=True):
            group["params"] = parameters
        return prepared

    accelerator.prepare = keeping
