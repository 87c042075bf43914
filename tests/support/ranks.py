"""Run under torchrun: trains many cases on two processes, and saves what each rank ended with."""

import itertools
import os
import shutil
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from examples import own_loop
from examples.online_dpo import OnlineDPOTrainer
from examples.reinforce_plus_plus import ReinforcePlusPlusTrainer
from tests.support.cases import run_case
from tests.support.custom import Episodic, Ragged, make_own, make_value_trainer
from tests.support.distillation import make_distillation, make_self_distillation
from tests.support.dpo import make_dpo
from tests.support.heap import freeze_heap
from tests.support.judge import shared_server
from tests.support.models import EOS, flat, tiny_model, tiny_tokenizer
from tests.support.reward import make_reward
from tests.support.rloo import make_rloo
from tests.support.sft import make_sft
from tests.support.training import (
    ROWS,
    failing_in_backward,
    make_config,
    make_trainer,
    samples_of,
    scripted,
    sparse_reward,
    train,
    with_token_losses,
)
from tests.support.vision import image_rows, vision_model, vision_processor
from umbel import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer
from umbel.learning.parallelism import Parallelism
from umbel.rewards import GroupJudge
from umbel.trainers.checkpoints import machines
from umbel.utils.distributed import Ranks

OPTIONS = [
    *("dapo", "grpo", "kl", "moving-reference", "scale-batch", "normalize-then-sum", "entropy-quantile"),
    *("adaptive-entropy", "filtering", "weighted", "weighted-across-steps", "weighted-filtering-across-packs"),
    "unnormalized",
]
BACKENDS = {
    "decoder": {},
    "generate": {"generation_backend": "generate"},
    "continuous": {"use_transformers_continuous_batching": True},
}
ARCHITECTURES = ["llama-tied", "gemma2-soft-caps", "qwen3-moe", "gpt2-learned-positions", "qwen3.5-delta-net"]
# Each with its batch size. The last step of 11 rows in tens leaves one rank without any.
OTHER_TRAINERS = {
    "sft": (make_sft, 10, {}),
    "sft-packed": (make_sft, 2, {"packing": True, "max_length": 40, "packing_strategy": "bfd_split"}),
    "dpo": (make_dpo, 10, {"loss_type": ["sigmoid", "aot", "sft"], "ld_alpha": 0.5}),
    "dpo-weighted": (make_dpo, 4, {"use_weighting": True, "max_tokens_per_microbatch": 20}),
    "reward": (make_reward, 10, {}),
    "rloo": (make_rloo, 12, {"normalize_advantages": True, "num_iterations": 2}),
    "distillation": (make_distillation, 6, {"beta": 0.5}),
    "self-distillation": (make_self_distillation, 6, {"teacher_ema_decay": 0.5, "max_tokens_per_microbatch": 40}),
}
MIXED = [row | {"source": "ab"[row["number"] % 3 == 0], "level": row["number"] % 2} for row in ROWS]
CHOOSING = {"adaptive_prompts": True, "difficulty_column": "level"}
CHOOSING |= {"mixture_column": "source", "mixture_weights": {"a": 1, "b": 1}}


class Unruly(GRPOTrainer):
    """Its ranks disagree on what to keep, and log different metrics."""

    def select_samples(self, groups):
        return [] if self.args.process_index else super().select_samples(groups)

    def token_loss(self, batch):
        self.log_metric(f"only/{self.args.process_index}", 7.0)
        return super().token_loss(batch)


class KeepsOne(GRPOTrainer):
    def select_samples(self, groups):
        return groups[0].samples[:1] if self.state.global_step != 1 else []


def runs(processes):
    """Each gives the same update on one process and on two."""

    def sized(*args, size=12, **options):
        return lambda: train(*args, per_device_train_batch_size=size // processes, **{"max_steps": 2} | options)

    def trained(make, size):
        def run():
            trainer = make(per_device_train_batch_size=size // processes, max_steps=3)
            trainer.train()
            return trainer

        return run

    def architecture(name):
        # A rollout of 3 groups puts one on both ranks. A scripted one does not depend on the backend's batches.
        kind = scripted([9, 10, EOS], [11, EOS], [12, 13, 14, 15, EOS])
        return lambda: sized(kind, tiny_model(name), beta=0.1, gradient_checkpointing=name != "qwen3-moe")()

    def judged():
        """The middle one of 3 groups is on both ranks. The judge fails on some completions, which are penalized."""
        judge = GroupJudge(shared_server().url, "brittle")
        held_out = {"extra": {"eval_dataset": ROWS[:1]}, "eval_strategy": "steps", "num_generations_eval": 3}
        return sized(rewards=[judge, sparse_reward], reward_failure="penalize", max_staleness=1, **held_out)()

    sees = {"processing_class": vision_processor()}
    small_packs = {"max_tokens_per_microbatch": 40, "gradient_checkpointing": True, "learning_rate": 0.003}
    return {
        **{name: lambda name=name: run_case(name, processes) for name in OPTIONS},
        **{name: architecture(name) for name in ARCHITECTURES},
        "bnpo": lambda: train(
            loss_type="bnpo", per_device_train_batch_size=3, gradient_accumulation_steps=4 // processes
        ),
        "by-hand": sized(with_token_losses({1: 4.0, 3: 0.0}, [EOS], [9, 9, EOS]), size=2, num_generations=2),
        "empty-rank-and-step": sized(KeepsOne, max_steps=3),
        "pairs": sized(OnlineDPOTrainer, loss_type="grpo", max_tokens_per_microbatch=16),
        "scoring-hook": sized(ReinforcePlusPlusTrainer, num_generations=1),
        "episodes": sized(Episodic, num_iterations=2, beta=0.1),
        "ragged": sized(Ragged, num_iterations=2, importance_weighted_advantages=True),
        "value-head": trained(make_value_trainer, 12),
        "own-trainer": trained(make_own, 4),
        **{name: trained(partial(make, **options), size) for name, (make, size, options) in OTHER_TRAINERS.items()},
        "images": lambda: sized(model=vision_model(), rows=image_rows(), extra=sees, size=16, **small_packs)(),
        "centered": sized(
            AsyncGRPOTrainer, config=AsyncGRPOConfig, use_vllm=False, max_staleness=0, num_iterations=2, top_k=9
        ),
        "unruly": sized(Unruly),
        "rows-differ": lambda: sized(rows=ROWS[int(os.environ.get("RANK", 0)) :])(),
        "dynamic-sampling": sized(rewards=sparse_reward, dynamic_sampling=True),
        "adaptive-prompts": sized(rewards=sparse_reward, rows=MIXED, max_steps=6, max_staleness=1, **CHOOSING),
        "penalized": sized(rewards=brittle_reward, reward_failure="penalize"),
        "group-judge": judged,
        "evaluation": sized(extra={"eval_dataset": ROWS[:5]}, eval_strategy="steps", num_generations_eval=3, beta=0.1),
    }


def brittle_reward(completion_ids):
    """It is negative, so that a penalty depends on the part of the group that the other rank holds."""
    return [-sum(ids) / 100 / (ids[0] % 3) for ids in completion_ids]


def failing_once(function):
    errors = [torch.OutOfMemoryError("CUDA out of memory")]

    def call(*args, **kwargs):
        if errors:
            raise errors.pop()
        return function(*args, **kwargs)

    return call


def running_out_of_memory(folder):
    """Rank 1 alone runs out of memory in its second step, after a real pass and an empty one: once, or for good."""
    found = {}
    for name, failures in {"recovered": {3}, "stopped": range(3, 100), "in the loss": ()}.items():
        options = {"per_device_train_batch_size": 6, "max_steps": 2, "beta": 0.1, "output_dir": folder / name}
        model = tiny_model()
        model.register_buffer("broadcast_by_ddp", torch.zeros(3))
        with patch.object(Parallelism, "can_retry_after_oom", True):  # as on a GPU
            trainer = make_trainer(model=model, **options)
            failing_in_backward(trainer.model, failures if trainer.ranks.rank else ())
            if name == "in the loss" and trainer.ranks.rank:
                trainer.token_loss = failing_once(trainer.token_loss)
            try:
                trainer.train()
                found[name] = summary(trainer) | {"ceiling": trainer.memory_plan.ceiling}
            except RuntimeError as error:
                found[name] = error.__notes__[-1]
    return found


def summary(trainer):
    update = flat(trainer.model.parameters()) - flat(trainer.start.parameters())
    return {"update": update, "logs": trainer.state.log_history, "world": trainer.accelerator.num_processes}


def streams():
    """Both ranks sample one prompt."""
    found = {}
    for backend, seed, attempt in itertools.product(BACKENDS, (1, 2), (0, 1)):
        trainer = train(seed=seed, per_device_train_batch_size=2, generation_kwargs=None, **BACKENDS[backend])
        ids = [sample.completion.ids for sample in samples_of(trainer.rollouts[0])]
        found[backend, seed, attempt] = [tuple(ids[:2]), tuple(ids[2:])]
    return found


def failure():
    def fragile(number):
        return [1 / (row - 3) for row in number]

    try:
        train(rewards=fragile)
    except Exception as error:
        return str(error)


def held_samples():
    """How many of a rollout's 16 samples this rank holds in each of two steps."""
    trainer, counts = make_trainer(generation_batch_size=16, per_device_train_batch_size=4, max_steps=2, beta=0.1), []
    plan_step = trainer.plan_step

    def count(data):
        packs = plan_step(data)
        counts.append(sum(info.sample is not None for info in data.batches[0].rollout.infos))
        return packs

    trainer.plan_step = count
    trainer.train()
    return counts


def impatient():
    """Rank 1 takes longer over its own work than rank 0 will wait."""
    ranks = Ranks(torch.distributed.get_rank(), 2, timeout=make_config(rank_wait_timeout=1.0).rank_wait_timeout)
    ranks.run(list)
    try:
        ranks.run(lambda: time.sleep(3 * ranks.rank))
    except RuntimeError as error:
        return str(error)


def nested_failure():
    """One rank fails before a collective that the other is already in. They must come out in step."""
    ranks = Ranks(torch.distributed.get_rank(), 2)
    with suppress(ZeroDivisionError, RuntimeError):
        ranks.run(lambda: (1 / ranks.rank, ranks.gather(list)))
    return ranks.gather(lambda: [ranks.rank])


def resumed(folder):
    options = {"output_dir": folder / "run", "num_iterations": 2, "max_steps": 3, "per_device_train_batch_size": 6}
    unbroken = train(save_strategy="steps", save_steps=1, **options)
    unbroken.accelerator.wait_for_everyone()
    again = make_trainer(**options)
    again.train(folder / "run" / "checkpoint-1")
    return [summary(trainer)["update"] for trainer in (unbroken, again)]


def on_separate_machines(folder):
    """Each rank passes for a machine with its own folder, and files travel in several chunks."""
    rank = torch.distributed.get_rank()
    own, options = folder / f"machine-{rank}", {"per_device_train_batch_size": 6, "num_iterations": 2, "max_steps": 3}

    def run(name, resume=None):
        model = tiny_model("gpt2-learned-positions", resid_pdrop=0.1)
        saving = {"output_dir": own / name, "save_strategy": "steps", "save_steps": 1, "disable_dropout": False}
        trainer = make_trainer(model=model, **saving, **options)
        trainer.train(resume)
        return summary(trainer)["update"], len(trainer.rollouts)

    with patch.object(GRPOConfig, "local_process_index", 0), patch.object(machines, "_CHUNK_BYTES", 2**14):
        found = {"unbroken": run("a")}
        run("b")
        if rank:  # Only the second machine has a checkpoint.
            shutil.copytree(own / "a/checkpoint-1", own / "replaced/checkpoint-1")
        found["replaced"] = run("replaced", "auto")
        shutil.copytree(own / "ab"[rank] / "checkpoint-1", own / "mixed/checkpoint-1")
        try:
            run("mixed", "auto")
        except ValueError as error:
            found["mixed"] = str(error)
    return found


def own_loop_update(batch_size):
    args = make_config(per_device_train_batch_size=batch_size, max_steps=2, learning_rate=1e-3, max_grad_norm=1.0)
    model = own_loop.train(tiny_model(), sparse_reward, ROWS, args, tiny_tokenizer())
    return flat(model.parameters()) - flat(tiny_model().parameters())


if __name__ == "__main__":
    freeze_heap()
    folder = Path(sys.argv[1])
    results = {name: summary(run()) for name, run in runs(processes=2).items()}
    results |= {"streams": streams(), "failure": failure(), "nested": nested_failure(), "resumed": resumed(folder)}
    results |= {"held": held_samples(), "impatient": impatient(), "out of memory": running_out_of_memory(folder)}
    results |= {"own loop": own_loop_update(6), "machines": on_separate_machines(folder)}
    torch.save(results, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
