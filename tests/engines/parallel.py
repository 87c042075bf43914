"""A torchrun script that runs every trainer under FSDP2 or DeepSpeed. Each case also runs in a single process."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from benchmarks.common.distributed import engine_options
from examples.online_dpo import OnlineDPOTrainer
from examples.reinforce_plus_plus import ReinforcePlusPlusTrainer
from tests.engines.talks import talk
from tests.engines.weights import weights
from tests.support import custom, dpo, feedback, reward, sft, training
from tests.support.conformance import engine_model
from tests.support.custom import make_value_trainer, value_head
from tests.support.distillation import make_distillation, make_distiller
from tests.support.feedback import FEEDBACK, make_kto
from tests.support.heap import freeze_heap
from tests.support.models import flat, tiny_model
from tests.support.ranks import KeepsOne
from tests.support.rloo import make_rloo
from tests.support.training import ROWS, logged, make_trainer, spread_reward
from tests.support.vision import image_rows
from umbel import GRPOTrainer
from umbel.learning.teacher import teachers_by_id
from umbel.modeling import sharding

ENGINES = ["ddp", "fsdp2", "zero1", "zero2", "zero3"]
SHARDING = ["fsdp2", "zero3"]
TRAINED_LORA = {"target_modules": ["q_proj", "down_proj"], "r": 4, "init_lora_weights": False}
TEXTS = ["the quick brown fox", "jumps over", "the lazy dog"]
CUT = {"max_tokens_per_microbatch": 30}


class Poisoned(GRPOTrainer):
    """In the second step, the first group's loss is NaN. It lies on one rank."""

    def token_loss(self, batch):
        bad = self.state.global_step == 1 and any(sample.prompt.index == 3 for sample in batch.samples)
        return super().token_loss(batch) * (torch.nan if bad else 1)


class Fragile(GRPOTrainer):
    def token_loss(self, batch):
        return super().token_loss(batch) * (1 / self.args.process_index)


def forget_engine():
    """accelerate takes only one DeepSpeed config in a process, and under ZeRO-3 a new model draws other weights."""
    AcceleratorState._shared_state.clear()
    unset_hf_deepspeed_config()


def cases(processes, folder, **engine):
    """Each makes a trainer. Loading from a folder lets ZeRO-3 partition a model as it loads."""

    def sized(make, size=12, **options):
        def build(**more):
            forget_engine()
            fresh = {name: value() if name in ("model", "extra") else value for name, value in options.items()}
            shape = {"per_device_train_batch_size": size // processes, "max_steps": 3, "output_dir": folder / "run"}
            return make(**shape | engine | fresh | more)

        return build

    def lora(**more):
        return lambda: {"peft_config": LoraConfig(**TRAINED_LORA | more)}

    def stored(name):
        return lambda: str(folder.parent / name)

    images = {"extra": lambda: {"processing_class": None}, "beta": 0.2, "gradient_checkpointing": True, **CUT}
    moving = {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 1}
    return {
        "grpo": sized(make_trainer, beta=0.2, num_iterations=2, importance_weighted_advantages=True, **CUT),
        "grpo-tied": sized(
            make_trainer, model=stored("tied"), gradient_checkpointing=True, max_grad_norm=0.1, **moving
        ),
        "grpo-lora": sized(make_trainer, model=stored("tied"), extra=lora(), **moving, **CUT),
        "grpo-lora-on-the-head": sized(make_trainer, extra=lora(target_modules=["v_proj", "lm_head"]), beta=0.2),
        "grpo-filtered": sized(
            make_trainer, 6, gradient_accumulation_steps=2, gradient_filtering=True, gradient_filtering_threshold=0.7
        ),
        "grpo-reward-model": sized(make_trainer, rewards=str(folder.parent / "judge")),
        "grpo-empty-rank": sized(make_trainer, kind=KeepsOne, beta=0.2),
        "grpo-delta-net": sized(make_trainer, model=stored("hybrid"), gradient_checkpointing=True, beta=0.2, **CUT),
        "grpo-poisoned": sized(make_trainer, kind=Poisoned),
        "grpo-value-head": sized(make_value_trainer, **CUT),
        "grpo-value-head-lora": sized(make_value_trainer, model=stored("tied"), extra=lora()),
        "grpo-pairs": sized(make_trainer, kind=OnlineDPOTrainer, loss_type="grpo", **CUT),
        "grpo-scoring-hook-lora": sized(make_trainer, kind=ReinforcePlusPlusTrainer, num_generations=1, extra=lora()),
        # Some packs have images and some have none, and the ranks' packs differ in that.
        "grpo-images": sized(make_trainer, 16, model=stored("sees"), rows=image_rows(), learning_rate=0.003, **images),
        "minillm": sized(
            make_distiller, gamma=1.0, teacher_mixed_alpha=0.3, extra=lambda: {"pretrain_dataset": TEXTS}, **CUT
        ),
        "minillm-tied": sized(
            make_distiller, model=stored("tied"), teacher=str(folder.parent / "teacher"), extra=lora()
        ),
        "sft": sized(sft.make_sft, 10, model=stored("tied"), **CUT),  # its second step has one row
        "sft-packed-lora": sized(sft.make_sft, 2, extra=lora(), packing=True, max_length=40),
        "dpo": sized(dpo.make_dpo, 10, model=stored("tied"), loss_type=["sigmoid", "aot", "sft"], **CUT),
        "dpo-precomputed-lora": sized(dpo.make_dpo, 4, extra=lora(), precompute_ref_log_probs=True, use_weighting=True),
        "reward": sized(reward.make_reward, 10, model=stored("tied"), **CUT),  # its second step has one pair
        "rloo": sized(make_rloo, num_iterations=2, **CUT),
        "distillation": sized(make_distillation, 6, model=stored("tied"), beta=0.5, **CUT),
        "distillation-two-teachers": sized(
            make_distillation, 6, teacher={"a": str(folder.parent / "teacher"), "b": str(folder.parent / "tied")}, **CUT
        ),
        "kto": sized(make_kto, 2, gradient_accumulation_steps=2, model=stored("tied"), **CUT),
        "kto-lora": sized(make_kto, 10, extra=lora()),  # its second step has one row
        "kto-precomputed": sized(
            make_kto, 4, model=stored("tied"), precompute_ref_log_probs=True, shuffle_dataset=True
        ),
        "kto-online": sized(
            make_kto,
            4,
            rows=ROWS,
            extra=lambda: {"reward_funcs": spread_reward},
            reward_threshold=1.0,
            max_completion_length=6,
        ),
    }


def run(make, name, folder):
    trainer = make()
    held_out = FEEDBACK[:5] if name.startswith("kto") and "online" not in name else ROWS[:3]
    held_out = image_rows()[:3] if "images" in name else held_out
    held_out = {"sft": sft.PAIRS[:3], "dpo": dpo.PAIRS[:3], "rew": reward.ROWS[:3]}.get(name[:3], held_out)
    held_out = trainer.train_dataset[:3] if "teachers" in name else held_out
    evaluates = "precomputed" not in name
    start, losses = weights(trainer.model), [trainer.evaluate(held_out)["eval_loss"]] if evaluates else []
    trainer.train()
    losses += logged(trainer, "loss") + ([trainer.evaluate(held_out)["eval_loss"]] if evaluates else [])
    trainer.save_model(str(folder / name))
    frozen = [*teachers_by_id(trainer.teacher_model).values(), trainer.ref_model]
    return {
        "update": weights(trainer.model) - start,
        "weights": weights(trainer.model),
        "losses": losses,
        "skipped": logged(trainer, "skipped_steps"),
        "world": trainer.accelerator.num_processes,
        "wrapper": type(trainer.model_wrapped).__name__,
        "zero": trainer.is_deepspeed_enabled and trainer.model_wrapped.zero_optimization_stage(),
        "optimized": _optimized_elements(trainer),
        "shares": [_share(model) for model in (trainer.model, *filter(None, frozen))],
        "fast": tuple(bool(trainer.fast_paths[name]) for name in ("prefix_tree", "chunked_head")),
    }


def load_saved(folder, name):
    if (folder / name / "adapter_config.json").exists():
        base = json.loads((folder / name / "adapter_config.json").read_text())["base_model_name_or_path"]
        base = AutoModelForCausalLM.from_pretrained(base) if base else tiny_model()
        model = PeftModel.from_pretrained(base, folder / name)
    else:
        kind = AutoModelForImageTextToText if "images" in name else AutoModelForCausalLM
        model = (AutoModelForSequenceClassification if name == "reward" else kind).from_pretrained(folder / name)
    if "value-head" in name:
        model.heads = torch.nn.ModuleDict({"value": value_head()})
        model.heads.load_state_dict(load_file(folder / name / "umbel_heads.safetensors"))
    return model


def resumed(make, folder):
    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "output_dir": folder}
    unbroken = make(save_strategy="steps", save_steps=1, **options)
    unbroken.train()
    torch.distributed.barrier()
    again = make(**options)
    again.train(folder / "checkpoint-1")
    return [weights(trainer.model) for trainer in (unbroken, again)]


def with_vllm(engine, **options):
    forget_engine()
    trainer = make_trainer(
        model=engine_model(tied=True),
        use_vllm=True,
        per_device_train_batch_size=4,
        max_steps=3,
        learning_rate=0.01,
        **engine,
        **options,
    )
    start = weights(trainer.model)
    trainer.train()
    trainer.close()
    return {
        "gap": max(logged(trainer, "sampling/sampling_logp_difference/max")),
        "moved": (weights(trainer.model) - start).norm().item(),
    }


def in_4_bits(processes, folder, **options):
    """The adapter's update, and the KL of each step."""
    forget_engine()
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage="float32")
    extra = {"peft_config": LoraConfig(**TRAINED_LORA), "quantization_config": quantization}
    shape = {"per_device_train_batch_size": 12 // processes, "max_steps": 2, "beta": 0.2, "learning_rate": 0.01}
    trainer = make_trainer(model=str(folder.parent / "wide"), extra=extra, **shape, **options)

    def adapter():
        return flat(
            sharding.whole(each) for each in sharding.named_tensors(trainer.model).values() if each.requires_grad
        )

    start = adapter()
    trainer.train()
    trainer.save_model(str(folder / "4-bit"))
    return adapter() - start, logged(trainer, "kl")


def failure(engine, **options):
    forget_engine()
    try:
        make_trainer(Fragile, **engine, **options).train()
    except Exception as error:
        return str(error)


def _optimized_elements(trainer):
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer") and not hasattr(optimizer, "fp32_partitioned_groups_flat"):
        optimizer = optimizer.optimizer
    held = [each for group in optimizer.param_groups for each in group["params"]]
    return sum(sharding.local(each).numel() for each in getattr(optimizer, "fp32_partitioned_groups_flat", held))


def _share(model):
    tensors = dict.fromkeys(sharding.named_tensors(model).values())
    return sum(sharding.local(each).numel() for each in tensors) / sum(sharding.whole(each).numel() for each in tensors)


def keep_no_start():
    """The builders of trainers copy the model for an oracle, and a model that FSDP2 has sharded cannot be copied."""
    for module in (custom, dpo, feedback, reward, sft, training):
        module.copy = SimpleNamespace(deepcopy=lambda _: None)


if __name__ == "__main__":
    folder, name, url = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    engine = engine_options(name)
    keep_no_start()
    freeze_heap()
    made = cases(2, folder, **engine)
    results = {case: run(make, case, folder) for case, make in made.items()}
    results["resumed"] = {
        case: resumed(made[case], folder / f"resumed-{case}")
        for case in (
            "grpo",
            "grpo-value-head",
            "grpo-value-head-lora",
            "grpo-tied",
            "grpo-lora",
            "minillm",
            "kto",
            "sft",
        )
    }
    results["failure"], results["ungathered"] = failure(engine), failure(engine, ds3_gather_for_generation=False)
    if name == "fsdp2":
        forget_engine()
        results["episodes"] = talk(per_device_train_batch_size=4, **engine)
        results["4-bit"] = in_4_bits(2, folder, **engine)
        with pytest.raises(ValueError, match=r"Set `bnb_4bit_quant_storage` to torch\.bfloat16"):
            in_4_bits(2, folder, bf16=True, **engine)
    if url != "none":
        on_server = {"vllm_mode": "server", "vllm_server_base_url": url}
        results["vllm"] = {
            "colocated": with_vllm(engine),
            "colocated-lora": with_vllm(engine, extra={"peft_config": LoraConfig(**TRAINED_LORA)}),
            "server": with_vllm(engine, **on_server),
        }
    results["bf16"] = {
        case: run(lambda make=made[case]: make(bf16=True), case, folder / "bf16")
        for case in ("minillm", "kto", "kto-lora")
    }
    torch.save(results, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
