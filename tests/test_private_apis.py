"""The private parts of other libraries that Umbel reaches: each is still there, and is reached from one file.

The trainers that show how to extend Umbel reach none of their bases'.
"""

import argparse
import ast
import inspect
import os
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch._inductor
import torch.utils._pytree
from accelerate.state import GradientState
from transformers import Trainer, TrainingArguments
from transformers.integrations import deepspeed

import umbel
from tests.support.models import tiny_model

SOURCE = Path(umbel.__file__).parent
TRAINER, SAVING, SEARCH = (f"trainers/base/{name}.py" for name in ("trainer", "saving_trainer", "search"))


def checkpointed_layer():
    (model := tiny_model()).gradient_checkpointing_enable()
    return model.model.layers[0]


def scheduler():
    return torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(tiny_model().parameters()), lambda _: 1.0)


# For each name: the file that reaches it, a way to what has it, and the parameters that we rely on.
PRIVATE = {
    "_exit": ("rewards/worker_process.py", lambda: os, "status"),
    "_build_accelerator_args": (TRAINER, lambda: Trainer, "self kwargs"),
    "_finalize_training": (SAVING, lambda: Trainer, "self"),
    "_finish_current_push": ("trainers/base/pushing.py", lambda: Trainer, "self"),
    "_push_from_checkpoint": ("trainers/base/pushing.py", lambda: Trainer, "self checkpoint_folder"),
    "_from_model_config": ("saving/model.py", lambda: tiny_model().generation_config, ""),
    "_keys_to_ignore_on_load_unexpected": ("saving/extra_tensors.py", tiny_model, ""),
    "_last_lr": ("trainers/checkpoints/inputs.py", scheduler, ""),
    "_get_grad_norm": (TRAINER, lambda: Trainer, "self model grad_norm"),
    "_get_output_dir": (SEARCH, lambda: Trainer, "self trial"),
    "_hp_search_setup": (SEARCH, lambda: Trainer, "self trial"),
    "_load_best_model": (SAVING, lambda: Trainer, "self"),
    "_load_from_checkpoint": (SAVING, lambda: Trainer, "self resume_from_checkpoint model"),
    "_maybe_log_save_evaluate": (SAVING, lambda: Trainer, "self tr_loss"),
    "_prepare_for_training": (SAVING, lambda: Trainer, "self max_steps train_dataloader resume_from_checkpoint"),
    "_save": (SAVING, lambda: Trainer, "self output_dir state_dict"),
    "_save_checkpoint": (SAVING, lambda: Trainer, "self model trial"),
    "_save_rng_state": (SAVING, lambda: Trainer, "self output_dir"),
    "_set_sync_gradients": (TRAINER, lambda: GradientState, "self sync_gradients"),
    "_VALID_DICT_FIELDS": ("config/base.py", lambda: TrainingArguments, ""),
    "_actions": ("scripts/parser.py", argparse.ArgumentParser, ""),
    "_attn_implementation": ("modeling/probe.py", lambda: tiny_model().config, ""),
    "_keys_to_ignore_on_save": ("modeling/own_heads.py", tiny_model, ""),
    "_forward_hooks": ("modeling/twin.py", torch.nn.Module, ""),
    "_forward_pre_hooks": ("modeling/twin.py", torch.nn.Module, ""),
    "_hf_deepspeed_config_weak_ref": ("utils/models.py", lambda: deepspeed, ""),
    "_pytree": ("modeling/layer_checks.py", lambda: torch.utils, ""),
    "_gradient_checkpointing_func": ("modeling/layers.py", checkpointed_layer, ""),
    "_apply_gate": ("modeling/experts.py", lambda: tiny_model("qwen3-moe").model.layers[0].mlp.experts, ""),
    "_python_dispatch": ("generation/engine/graphs.py", lambda: torch.utils, ""),
    "_grouped_mm": ("generation/engine/graphs.py", lambda: torch.ops.aten, ""),
    "_to_copy": ("generation/engine/graphs.py", lambda: torch.ops.aten, ""),
    "_inductor": ("kernels/compiler.py", lambda: torch, ""),
    "_dynamo": ("kernels/compiler.py", lambda: torch, ""),
    "_is_mkldnn_bf16_supported": ("generation/linear.py", lambda: torch.ops.mkldnn, ""),
    "_linear_pointwise": ("generation/linear.py", lambda: torch.ops.mkldnn, ""),
    "_reorder_linear_weight": ("generation/linear.py", lambda: torch.ops.mkldnn, ""),
}
SET_WHILE_TRAINING = {"_globalstep_last_logged": SAVING}
OF_VLLM = {"_finalizer": "generation/vllm/colocated.py"}  # tests/engines closes an engine on two ranks
OF_SOME_MODELS = {"_apply_post_expert_norm": "modeling/experts.py"}
NAMED_TUPLES = {"_fields", "_replace", "_asdict"}


@pytest.mark.parametrize("name", PRIVATE)
def test_it_is_still_there(name):
    _, owner, parameters = PRIVATE[name]
    if "mkldnn" in repr(owner()) and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    member, expected = attrgetter(name)(owner()), parameters.split()
    assert not expected or list(inspect.signature(member).parameters)[: len(expected)] == expected


@pytest.mark.parametrize("name", [*SET_WHILE_TRAINING, "_trial"])  # we set that one too
def test_trainer_still_sets_it(name):
    assert f"self.{name} = " in inspect.getsource(Trainer)


def test_no_other_is_reached_and_none_from_a_second_file():
    reached, ours = {}, set()
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_set_on_self = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set_on_self and getattr(node.value, "id", None) == "self":
                ours.add(node.attr)
            if isinstance(node, ast.ClassDef):
                ours |= {getattr(each, "name", None) for each in node.body}
                ours |= {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
            dotted = getattr(node, "attr", None) or getattr(node, "module", None) or ""
            if isinstance(node, ast.FunctionDef) and hasattr(Trainer, node.name) and "trainers" in path.parts:
                dotted = node.name  # an override relies on the method, even if it never calls it
            for name in dotted.split("."):
                if name.startswith("_") and not name.startswith("__"):
                    reached.setdefault(name, set()).add(path.relative_to(SOURCE).as_posix())
    ours -= {name for name in ours if name and hasattr(Trainer, name)}
    theirs = {name: files for name, files in reached.items() if name not in ours | NAMED_TUPLES}
    expected = {name: entry[0] for name, entry in PRIVATE.items()} | SET_WHILE_TRAINING | OF_VLLM | OF_SOME_MODELS
    assert {name: files for name, files in theirs.items() if files != {expected.get(name)}} == {}
    assert expected.keys() <= theirs.keys()


@pytest.mark.parametrize("name", ["SFT", "DPO", "RLOO", "MiniLLM", "Distillation"])
def test_a_trainer_uses_only_the_public_names_of_its_bases(name):
    trainer = getattr(umbel, f"{name}Trainer")
    bases = "".join(Path(inspect.getfile(base)).read_text() for base in trainer.__mro__[1:-1])
    private = set(re.findall(r"(?:self\.|    def )(_[a-z]\w*)", bases))
    path = Path(inspect.getfile(trainer))
    files = path.parent.glob("*.py") if path.name == "trainer.py" else [path]
    used = set(re.findall(r"(?:self|super\(\))\.(_[a-z]\w*)", inspect.getsource(trainer)))
    used |= {each for file in files for each in re.findall(r"trainer\.(_[a-z]\w*)", file.read_text())}
    assert "_learner" in private and used & private == set()
