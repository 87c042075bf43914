"""Tiny runs that every release can make. Completions are scripted, so that they do not depend on the backend."""

import random
from pathlib import Path

from peft import LoraConfig
from transformers import AutoModelForCausalLM

import umbel
from tests.support import dpo, sft
from tests.support.feedback import FEEDBACK
from tests.support.models import EOS, VOCABULARY, tiny_tokenizer
from tests.support.training import ROWS, make_config, spread_reward
from umbel import Completion, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, MiniLLMConfig, MiniLLMTrainer, Sample

RELEASES = [Path(__file__).parent / commit for commit in ("f96c4dd", "981ed4a")]
SAVED_STEP = 2
SHARED = {"optim": "adamw_torch", "learning_rate": 3e-3, "adam_epsilon": 1e-4, "max_steps": 7, "shuffle_dataset": True}
MID_ROLLOUT = {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}


class Scripted:
    def generate(self, prompts):
        def sample(prompt):
            draw = random.Random(prompt.seed)
            ids = [*draw.choices(range(3, VOCABULARY), k=draw.randint(1, 6)), EOS]
            return Sample(prompt, Completion(ids), (True, *(draw.random() < 0.8 for _ in ids[1:])))

        return list(map(sample, prompts))


class ScriptedGRPO(Scripted, GRPOTrainer):
    pass


class ScriptedMiniLLM(Scripted, MiniLLMTrainer):
    pass


class ScriptedRLOO(Scripted, umbel.RLOOTrainer):
    pass


class ScriptedDistillation(Scripted, umbel.DistillationTrainer):
    pass


def make_run(name, models, **options):
    """`models` is the folder that holds `student` and `teacher`."""
    model, teacher = (AutoModelForCausalLM.from_pretrained(models / each) for each in ("student", "teacher"))
    given, options = {"processing_class": tiny_tokenizer()}, SHARED | options
    if name == "grpo":
        moving = {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 2}
        adaptive = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.05}
        reused = {"num_iterations": 2, "importance_weighted_advantages": True}
        args = make_config(GRPOConfig, **options, **MID_ROLLOUT, **moving, **adaptive, **reused)
        return ScriptedGRPO(model, spread_reward, args, ROWS, **given)
    if name == "lora":
        adapter = LoraConfig(target_modules=["q_proj", "down_proj"], r=2)
        args = make_config(GRPOConfig, **options, beta=0.2)
        return ScriptedGRPO(model, spread_reward, args, ROWS, peft_config=adapter, **given)
    if name == "kto":
        args = make_config(KTOConfig, **options, per_device_train_batch_size=3, precompute_ref_log_probs=True)
        return KTOTrainer(model, args=args, train_dataset=FEEDBACK, **given)
    if name == "sft":
        args = make_config(umbel.SFTConfig, **options, per_device_train_batch_size=3)
        return umbel.SFTTrainer(model, args, train_dataset=sft.PAIRS, **given)
    if name == "dpo":
        args = make_config(umbel.DPOConfig, **options, per_device_train_batch_size=3)
        return umbel.DPOTrainer(model, args=args, train_dataset=dpo.PAIRS, **given)
    if name == "rloo":
        return ScriptedRLOO(model, spread_reward, make_config(umbel.RLOOConfig, **options), ROWS, **given)
    if name == "distillation":
        args = make_config(umbel.DistillationConfig, **options)
        given |= {"teacher_processing_class": tiny_tokenizer()}
        return ScriptedDistillation(model, teacher, args=args, train_dataset=ROWS, **given)
    texts = ["the quick brown fox", "jumps over", "the lazy dog", "and runs", "far away"]
    args = make_config(MiniLLMConfig, **options, **MID_ROLLOUT, gamma=0.9, kd_temperature=1.5, pretrain_batch_size=2)
    given |= {"teacher_processing_class": tiny_tokenizer(), "pretrain_dataset": texts}
    return ScriptedMiniLLM(model, teacher, args=args, train_dataset=ROWS, **given)


def make_run_by_name(name, source, **options):
    """`source` is a checkpoint with a vision tower. The options differ from `make_run`'s so that weights decay."""
    moving = {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 2, "weight_decay": 0.5}
    args = make_config(GRPOConfig, **SHARED | MID_ROLLOUT | moving | options, bf16="bf16" in name)
    adapter = LoraConfig(target_modules="all-linear", r=2) if "lora" in name else None
    return ScriptedGRPO(str(source), spread_reward, args, ROWS, peft_config=adapter)


RUNS_BY_NAME = ["tower-full", "tower-lora", "tower-lora-bf16"]
RUNS = ["grpo", "lora", "kto", "minillm", "sft", "dpo", "rloo", "distillation"]
