"""Run under torchrun: trains with context parallelism, and saves how each case compares with its oracle."""

import copy
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from peft import LoraConfig

from benchmarks.common.distributed import engine_options
from tests.support.custom import Episodic, make_value_trainer
from tests.support.distillation import (
    assert_distils_as_oracle,
    assert_matches_divergence_oracle,
    assert_matches_self_distillation_oracle,
    make_distillation,
    make_distiller,
    make_self_distillation,
    tiny_teacher,
)
from tests.support.dpo import assert_matches_dpo_oracle, make_dpo
from tests.support.feedback import assert_matches_kto_oracle, make_kto
from tests.support.heap import freeze_heap
from tests.support.memory import saved_bytes
from tests.support.models import EOS, flat, tiny_model, tiny_tokenizer
from tests.support.reward import assert_matches_reward_oracle, make_reward
from tests.support.rloo import assert_matches_rloo_oracle, make_rloo
from tests.support.routing import assert_matches_replaying_oracle, make_replaying
from tests.support.sft import assert_matches_sft_oracle, make_sft
from tests.support.training import WithEnvironment, assert_matches_oracle, make_config, make_trainer, scripted, update
from umbel import Learner, Sequence
from umbel.modeling import sharding
from umbel.modeling.probe import UnsupportedModelError
from umbel.scoring import Scorer, paths
from umbel.utils import context_group

SEQUENCE_LEVEL = {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2, "beta": 0.1}
SMALL_PACKS = {"max_tokens_per_microbatch": 30, "gradient_checkpointing": True}
ALL_OPTIONS = SMALL_PACKS | SEQUENCE_LEVEL | {"activation_offloading": True, "tiled_mlp": True}
ARCHITECTURES = ["gpt-oss-sinks", "llama4-chunks", "gemma4-shared-keys", "gpt2-learned-positions"]


def grpo(kind=WithEnvironment, name="llama", **options):
    return lambda **more: make_trainer(kind, tiny_model(name), **options | more), assert_matches_oracle


def two_teachers(**options):
    return make_distillation(teacher={"a": tiny_teacher(), "b": tiny_model(seed=5)}, beta=0.5, **options)


# Each has a function that makes the trainer, and one that compares it with its oracle.
CASES = {
    "sequence-level": grpo(**SEQUENCE_LEVEL, **SMALL_PACKS),
    "entropy": grpo(top_entropy_quantile=0.5, entropy_coef=0.2),
    "fewer-tokens-than-ranks": grpo(scripted([EOS], [9], [11, EOS], [12]), max_tokens_per_microbatch=1),
    "lora": grpo(beta=0.1, extra={"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)}),
    **{name: grpo(name=name, gradient_checkpointing=True) for name in ARCHITECTURES},
    "sft": (partial(make_sft, **SMALL_PACKS), assert_matches_sft_oracle),
    "dpo": (make_dpo, assert_matches_dpo_oracle),
    "kto": (make_kto, assert_matches_kto_oracle),
    "reward": (make_reward, assert_matches_reward_oracle),
    "rloo": (make_rloo, assert_matches_rloo_oracle),
    "minillm": (make_distiller, assert_distils_as_oracle),
    "two-teachers": (two_teachers, assert_matches_divergence_oracle),
    "self-distillation": (partial(make_self_distillation, **SMALL_PACKS), assert_matches_self_distillation_oracle),
    "all-options": (partial(make_replaying, "glm4-moe", **ALL_OPTIONS), assert_matches_replaying_oracle),
    "compiled": grpo(torch_compile_backend="aot_eager", gradient_checkpointing=True),
}
# These have no oracle that works here, so the test compares their update with that of one process.
AS_ONE_PROCESS = {
    "value-head": make_value_trainer,
    "episodes": partial(make_trainer, Episodic, beta=0.1),
    # One rank's share is one pack, as on one process. The router loss depends on that.
    "router-loss": lambda **more: make_trainer(
        model=tiny_model("qwen3-moe"), router_aux_loss_coef=2.0, max_tokens_per_microbatch=999, **more
    ),
}
# For each number of ranks: the backend, the size of a group, and the cases.
LAYOUTS = {
    2: [
        ("ddp", 2, list(CASES)),
        ("fsdp2", 2, ["sequence-level", "two-teachers", "all-options", "self-distillation", "reward"]),
    ],
    4: [
        ("ddp", 2, ["sequence-level", "dpo"]),
        ("ddp", 4, ["sequence-level", "gpt-oss-sinks", "fewer-tokens-than-ranks"]),
        ("fsdp2", 2, ["sequence-level", "kto", "all-options"]),
    ],
}


def trained(make, engine="ddp", resume=None, **options):
    AcceleratorState._shared_state.clear()
    processes = dist.get_world_size() if dist.is_initialized() else 1
    trainer = make(per_device_train_batch_size=8 // processes, max_steps=2, **engine_options(engine) | options)
    trainer.train(resume)
    assert trainer.is_fsdp_enabled == (engine == "fsdp2")
    if trainer.is_fsdp_enabled:
        weights = {name: sharding.whole(each) for name, each in sharding.named_tensors(trainer.model).items()}
        trainer.model = copy.deepcopy(trainer.start)
        trainer.model.load_state_dict(weights)
    return trainer


def failure_of(name, engine, size):
    make, check = CASES[name]
    trainer = trained(make, engine, context_parallel_size=size)
    if name == "two-teachers":  # The oracle needs unsharded teachers.
        trainer.teacher_model = {"a": tiny_teacher(), "b": tiny_model(seed=5)}
    try:
        assert bool(trainer.fast_paths["compiled_layers"]) == (name == "compiled"), trainer.fast_paths
        if not dist.get_rank():
            check(trainer)
    except AssertionError:
        return traceback.format_exc()


def resumed_with_another_size(folder, engine, first, second):
    options = {"output_dir": folder / engine, "optim": "adamw_torch", "learning_rate": 1e-3}
    unbroken = trained(
        make_trainer, engine, context_parallel_size=first, save_strategy="steps", save_steps=1, **options
    )
    dist.barrier()
    again = trained(make_trainer, engine, folder / engine / "checkpoint-1", context_parallel_size=second, **options)
    return [flat(each.model.parameters()) - flat(unbroken.start.parameters()) for each in (unbroken, again)]


def activation_bytes(size):
    """The bytes that this rank saves for the backward pass of one long sample, with checkpointing."""
    AcceleratorState._shared_state.clear()
    model = tiny_model(num_hidden_layers=4)
    learner = Learner(model, make_config(context_parallel_size=size, gradient_checkpointing=True), tiny_tokenizer())
    sample = Sequence([5] * 20, [6] * 480)
    with saved_bytes(model) as saved:
        learner.forward_backward(learner.pack([sample], lambda _, scores: scores.logprobs.sum()))
    return saved.total


def faults():
    """Compile on one rank only, and then run out of memory on both in a pass over one rank's sample."""
    AcceleratorState._shared_state.clear()
    options = {"torch_compile_backend": "aot_eager", "max_tokens_per_microbatch": 40, "ddp_timeout": 777}
    failing = UnsupportedModelError("of a fault") if dist.get_rank() else None
    with mock.patch.object(paths, "check_compiled_layers", side_effect=failing):
        learner = Learner(tiny_model(), make_config(context_parallel_size=2, **options), tiny_tokenizer())
    groups = context_group._device_group(2, "cpu"), context_group._host_group(2)
    timeouts = [each._get_backend(torch.device("cpu")).options._timeout.seconds for each in groups]
    packs = learner.pack([Sequence([5] * 11, [6] * 19)], lambda _, scores: scores.logprobs.sum())
    with mock.patch.object(Scorer, "run", side_effect=torch.OutOfMemoryError):
        try:
            learner.forward_backward(packs)
        except torch.OutOfMemoryError as error:
            return {
                "compiling": learner.fast_paths["compiled_layers"].reason,
                "timeouts": timeouts,
                "notes": error.__notes__,
            }


def refusals():
    found = {}
    models = {name: tiny_model(name) for name in ("qwen3.5-delta-net", "phi3-long-rope", "bloom-alibi")}
    for name, model in (models | {"odd": tiny_model(num_attention_heads=1, num_key_value_heads=1)}).items():
        try:
            make_trainer(model=model, context_parallel_size=2, per_device_train_batch_size=4)
        except NotImplementedError as error:
            found[name] = str(error)
    return found


if __name__ == "__main__":
    freeze_heap()
    folder, world = Path(sys.argv[1]), make_config().world_size
    results = {"bytes": {size: activation_bytes(size) for size in {1, 2, world}}}
    if world == 2:
        results["refusals"], results["faults"] = refusals(), faults()
        for name, make in AS_ONE_PROCESS.items():
            trainer = trained(make, context_parallel_size=2)
            results[name] = update(trainer.model, trainer.start)
    for engine, size, names in LAYOUTS[world]:
        results |= {(engine, size, name): failure_of(name, engine, size) for name in names}
        results["resumed", engine, size] = resumed_with_another_size(
            folder / str(size), engine, size, 1 if world == 2 else 6 - size
        )
    torch.save(results, folder / f"rank-{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
