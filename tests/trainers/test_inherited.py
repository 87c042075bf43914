"""Each option of `TrainingArguments` that changes training does what it says on packs, or raises."""

import copy
import dataclasses
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback, TrainingArguments

from tests.support.feedback import FEEDBACK, train_kto
from tests.support.models import flat, relative_error, tiny_model
from tests.support.oracle import Oracle
from tests.support.training import (
    ROWS,
    assert_matches_oracle,
    episodes,
    logged,
    make_config,
    make_trainer,
    train,
    update,
)

CUT = {"max_tokens_per_microbatch": 20, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
KEEPING_THE_UPDATE = {
    "gradient_checkpointing": {"gradient_checkpointing": True},
    "gradient_checkpointing_kwargs": {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": True},
    },
    "activation_checkpointing": {"activation_checkpointing": True},
    "activation_checkpointing_kwargs": {
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"every_n_layers": 2},
    },
    "average_tokens_across_devices": {"average_tokens_across_devices": False},
    "use_cache": {"use_cache": True},
    "torch_empty_cache_steps": {"torch_empty_cache_steps": 1},
    "logging_nan_inf_filter": {"logging_nan_inf_filter": True},
    "include_num_input_tokens_seen": {"include_num_input_tokens_seen": True},
    "skip_memory_metrics": {"skip_memory_metrics": False},
    "dataloader_num_workers": {"dataloader_num_workers": 1},
    "accelerator_config": {"accelerator_config": {"split_batches": True}},
}
OPTIMIZING = {
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "weight_decay": 0.5,
    "adam_beta1": 0.5,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-2,
    "max_grad_norm": 0.05,
    "lr_scheduler_type": "polynomial",
    "lr_scheduler_kwargs": {"power": 2.0, "lr_end": 0.0},
    "warmup_steps": 1,
    "max_steps": 4,
}
REFUSED = [
    *({"neftune_noise_alpha": 5.0}, {"label_smoothing_factor": 0.1}, {"auto_find_batch_size": True}),
    *({"bf16_full_eval": True}, {"fp16_full_eval": True}, {"train_sampling_strategy": "group_by_length"}),
    *({"batch_eval_metrics": True}, {"use_liger_kernel": True}, {"optim": "lomo"}, {"optim": "galore_adamw_layerwise"}),
]
WARNED = [{"include_for_metrics": ["loss"]}, {"label_names": ["labels"]}, {"ddp_static_graph": True}]
WARNED += [{"debug": "underflow_overflow"}]
IN_OTHER_TESTS = {
    *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "dataloader_drop_last"),
    *("seed", "data_seed", "remove_unused_columns", "ignore_data_skip", "resume_from_checkpoint", "bf16", "use_cpu"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better", "prediction_loss_only"),
    *("torch_compile", "torch_compile_backend", "torch_compile_mode", "fsdp", "fsdp_config", "deepspeed"),
    *("parallelism_config", "enable_jit_checkpoint"),
}
ONLY_ON_A_GPU = {"fp16", "tf32", "full_determinism", "liger_kernel_config"}
HANDED_ON = {"optim_args", "optim_target_modules", "local_rank", "restore_callback_states_from_checkpoint"}
NOT_ABOUT_TRAINING = (
    *("log", "disable_tqdm", "report_to", "run_name", "project", "trackio", "hub_", "push_to", "output_dir", "save_"),
    *("eval_", "per_device_eval", "do_", "dataloader_", "ddp_", "length_column_name"),
)


def test_every_option_is_accounted_for():
    listed = {*KEEPING_THE_UPDATE, *OPTIMIZING, *IN_OTHER_TESTS, *ONLY_ON_A_GPU, *HANDED_ON}
    listed |= {name for options in REFUSED + WARNED for name in options}
    names = [field.name for field in dataclasses.fields(TrainingArguments)]
    assert [name for name in names if name not in listed and not name.startswith(NOT_ABOUT_TRAINING)] == []


@pytest.mark.parametrize("name", KEEPING_THE_UPDATE)
def test_options_that_keep_the_update(name):
    if name not in TrainingArguments.__dataclass_fields__:
        pytest.skip("this version of transformers lacks it")
    assert_matches_oracle(train(max_steps=2, **CUT, **KEEPING_THE_UPDATE[name]))


@pytest.mark.parametrize("options", REFUSED, ids=str)
def test_options_that_are_refused(options):
    with pytest.raises((NotImplementedError, ValueError), match=f"`{next(iter(options))}"):
        make_config(**options)


@pytest.mark.parametrize("options", WARNED, ids=str)
def test_options_without_effect_say_so(options):
    with pytest.warns(UserWarning, match="has no effect, because"):
        make_config(**options)


def test_the_optimizer_clips_decays_and_schedules_once_for_a_whole_step():
    trainer = train(**CUT, **OPTIMIZING)
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts))
    parameters = list(oracle.model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() == dims], "weight_decay": dims // 2 * 0.5} for dims in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.5, 0.9), eps=1e-2)
    for step, share in enumerate([0, 1, 4 / 9, 1 / 9]):
        optimizer.zero_grad()
        oracle.step_loss(oracle.next_rollout(step), step).backward()
        assert torch.nn.utils.clip_grad_norm_(parameters, 0.05) > 0.05
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * share
        optimizer.step()
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 1e-3


@pytest.mark.parametrize(("drops", "sizes"), [(False, [6, 5, 6, 5]), (True, [6, 3, 6, 3])])
def test_dropping_the_last_batch_and_counting_epochs(drops, sizes):
    shape = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": -1, "num_train_epochs": 2}
    steps = train_kto(dataloader_drop_last=drops, **shape).steps
    assert (len(FEEDBACK), list(map(len, steps)), steps[2][0].prompt.index) == (11, sizes, 0)


def test_prediction_loss_only_leaves_compute_metrics_out():
    trainer = make_trainer(extra={"compute_metrics": lambda _: {"own": 1}}, prediction_loss_only=True)
    assert "eval_own" not in trainer.evaluate(ROWS[:1])


@pytest.mark.parametrize("adapter", [None, "default", "policy"])
@pytest.mark.parametrize("model", ["llama-tied", "qwen3-moe", "gpt-neox"])
def test_the_best_model_is_loaded_at_the_end_and_a_resume_restores_every_weight(model, adapter, tmp_path):
    class Remember(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            weights[state.global_step] = flat(model.parameters())

    def make():
        base = tiny_model(model)
        net = (
            get_peft_model(base, LoraConfig(target_modules=["q_proj", "dense"]), adapter_name=adapter)
            if adapter
            else base
        )
        extra = {"eval_dataset": ROWS[:1], "compute_metrics": lambda _: {"age": len(weights)}, "callbacks": [Remember]}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "age", "greater_is_better": False}
        each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
        return make_trainer(model=net, extra=extra, output_dir=tmp_path, max_steps=2, **best, **each_step)

    weights = {}
    (trainer := make()).train()
    unbroken = copy.copy(weights)
    assert torch.equal(flat(trainer.model.parameters()), weights[1]) and not torch.equal(weights[1], weights[2])
    make().train(tmp_path / "checkpoint-1")
    assert torch.equal(weights[2], unbroken[2]) and math.isfinite(logged(trainer, "loss")[0])
