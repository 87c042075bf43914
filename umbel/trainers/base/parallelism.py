"""What differs between one process, DDP, FSDP2 and DeepSpeed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import Trainer

from umbel.modeling import sharding
from umbel.modeling.replica import Replica
from umbel.modeling.target import Target
from umbel.modeling.vision import Vision
from umbel.scoring import Scorer
from umbel.trainers.base.config import BaseConfig
from umbel.utils.distributed import Ranks
from umbel.utils.models import base_model, is_packed


class Parallelism:
    """How `accelerator` spreads the trained model. The engine itself takes that over only when training starts.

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
        self._fsdp = getattr(accelerator.state, "fsdp_plugin", None)
        deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
        self._zero_stage = deepspeed.zero_stage if deepspeed else None
        self.is_fsdp = self._fsdp is not None
        self.shards_weights = self.is_fsdp or self._zero_stage == 3
        self.precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
        casts_weights = self.is_fsdp or self._zero_stage is not None
        self.target = Target(accelerator.device, self.precision, args.compiler, casts_weights, self._zero_stage == 3)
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

    def scorer(self, model: nn.Module, trains: bool, vision: Vision | None) -> Scorer:
        return Scorer(model, fp32_head=self._args.has_fp32_head, target=self.target, trains=trains, vision=vision)

    def place_trained(self, model: nn.Module) -> None:
        """Trainer leaves that to DeepSpeed, but the back ends are built for the device that they find the model on."""
        self._require_uncast_codes(model)
        self._equalize(model)
        if self._zero_stage is not None and not self.shards_weights and not getattr(model, "is_quantized", False):
            model.to(self._accelerator.device)

    def _require_uncast_codes(self, model: nn.Module) -> None:
        stored = {each.dtype for each in model.parameters() if is_packed(each) and each.is_floating_point()}
        if self.target.casts_weights and self.precision and stored - {self.precision}:
            raise ValueError(
                f"FSDP2 and DeepSpeed cast every floating weight to {self.precision}, which would destroy 4-bit "
                f"weights that are stored as {stored.pop()}. Set `bnb_4bit_quant_storage` to {self.precision}."
            )

    def _equalize(self, model: nn.Module) -> None:
        """Make sure that every rank holds the weights, before they are probed or copied."""
        if self.is_fsdp and not sharding.is_sharded(model):
            sharding.broadcast_weights(model, self._accelerator.device)

    def loaded_whole(self, model: nn.Module) -> nn.Module:
        """A model other than the trained one, whole on every rank, however the engine had it loaded."""
        self._equalize(model)
        return sharding.whole_copy(model) if self._zero_stage == 3 and sharding.is_sharded(model) else model

    def place_frozen(self, model: nn.Module) -> None:
        """Shard a reference or a teacher if the trained model is sharded, and let it compute as that does."""
        self._require_uncast_codes(model)
        if self.shards_weights:
            sharding.shard_frozen(model.requires_grad_(False), self.precision)
            return
        if self._zero_stage is not None and self.precision:  # DeepSpeed casts the weights instead of using autocast
            for parameter in filter(torch.is_floating_point, model.parameters()):
                parameter.data = parameter.data.to(self.precision)
        if not getattr(model, "hf_device_map", None):
            model.to(self._accelerator.device)

    def replica(self, model: nn.Module) -> Replica | None:
        """What to sample from in place of `model`, if that is going to be sharded."""
        return Replica(base_model(model), self._accelerator.device, self.precision) if self.shards_weights else None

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
            state = {
                name: each for name, each in state.items() if each.requires_grad or each in needed or "lora_" in name
            }
        gathered = ((tensor, sharding.whole(tensor)) for tensor in dict.fromkeys(state.values()))
        held = {tensor: value.cpu() for tensor, value in gathered if keeps}
        return {name: held[tensor] for name, tensor in state.items() if keeps}


def refuse_untested_parallelism(trainer: Trainer) -> None:
    if trainer.args.n_gpu > 1:
        raise NotImplementedError(
            f"One process sees {trainer.args.n_gpu} GPUs, and Umbel does not use `DataParallel`. Start the script "
            "with `accelerate launch`, or choose one GPU with `CUDA_VISIBLE_DEVICES`."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise NotImplementedError(
            "Umbel does not train under tensor, context or sequence parallelism. Use FSDP2 or DeepSpeed, and "
            "`max_tokens_per_microbatch`, to save memory."
        )
