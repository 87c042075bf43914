"""The config options that run FSDP2 and DeepSpeed on CPU processes."""

import os

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState


def engine_options(engine):
    if engine == "fsdp2":
        _allow_fsdp_on_cpu()
        return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    if engine == "ddp":
        return {}
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    zero = {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 100}
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    config = dict.fromkeys(automatic, "auto") | {
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": "auto"},
    }
    return {"deepspeed": config, "accelerator_config": {"use_configured_state": True}}


def _allow_fsdp_on_cpu():
    """Patch accelerate, which would otherwise fall back to DDP on a CPU without a warning."""
    initialize = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self._mixed_precision)

    AcceleratorState.__init__ = with_fsdp
