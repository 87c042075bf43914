"""Run under `accelerate launch` on two hosts: a series of `umbel` commands, each in a fork of this process."""

import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.distributed import engine_options
from tests.support.heap import freeze_heap
from tests.support.victim import in_a_fork
from umbel.cli import main

COMMON = (
    "--model_name_or_path {root}/model --dataset_name {root}/rows.jsonl --output_dir {root}/{folder} --use_cpu "
    "--bf16 false --per_device_train_batch_size 4 --learning_rate 0.01 --max_steps 6 --save_steps 1 --logging_steps 1 "
    "--save_total_limit 1 --resume_from_checkpoint auto --disable_tqdm true"
)
# Odd steps end within a rollout, and the model has dropout, so a resume needs the samples and each rank's generator.
GRPO = (
    f"grpo {COMMON} --reward_funcs tests.support.training.spread_reward --num_generations 4 --max_completion_length 4 "
    "--num_iterations 2 --beta 0.1 --sync_ref_model --ref_model_sync_steps 2"
)
# The loss falls, so the "best" checkpoint is the first.
SFT = (
    f"sft {COMMON} --completion_column answer --eval_dataset_name {{root}}/rows.jsonl --load_best_model_at_end "
    "--greater_is_better true --save_total_limit 2 --max_steps 3 --save_on_each_node"
)
SHORT = f"{GRPO} --max_steps 2"


class Attempt(NamedTuple):
    """`killed` is a host and the file at whose opening it dies. The host `replaced` starts with an empty folder."""

    command: str
    folder: str
    killed: tuple[int, str] | None = None
    replaced: int | None = None
    is_fsdp: bool = False


ATTEMPTS = {
    "unbroken": Attempt(GRPO, "shared/ddp"),
    "second killed in a save": Attempt(GRPO, "disk/run", killed=(1, "checkpoint-1/optimizer.pt")),
    "first killed in a save": Attempt(GRPO, "disk/run", killed=(0, "checkpoint-3/trainer_state.json")),
    "first replaced": Attempt(GRPO, "disk/run", killed=(0, "checkpoint-4/optimizer.pt"), replaced=0),
    "second replaced": Attempt(GRPO, "disk/run", killed=(1, "checkpoint-5/trainer_state.json"), replaced=1),
    "best, killed": Attempt(SFT, "disk/best", killed=(1, "checkpoint-2/optimizer.pt")),
    "best, replaced": Attempt(SFT, "disk/best", replaced=1),
    "each node, shared": Attempt(f"{GRPO} --save_on_each_node", "shared/each"),
    "named": Attempt(f"{GRPO} --resume_from_checkpoint {{root}}/disk/run/checkpoint-5", "disk/named"),
    "FSDP2, unshared": Attempt(GRPO, "disk/fsdp", is_fsdp=True),
    "FSDP2, unbroken": Attempt(SHORT, "shared/unbroken", is_fsdp=True),
    "FSDP2, killed": Attempt(SHORT, "shared/fsdp", killed=(1, "checkpoint-2/optimizer_0/__1_0.distcp"), is_fsdp=True),
    "FSDP2, resumed": Attempt(SHORT, "shared/fsdp", is_fsdp=True),
}


def arguments_of(attempt, root):
    return [word.format(root=root, folder=attempt.folder) for word in attempt.command.split()]


def run(attempt, root, host, result):
    def watch(event, arguments):
        if event == "open" and attempt.killed[0] == host and str(arguments[0]).endswith(attempt.killed[1]):
            os.kill(os.getpid(), signal.SIGKILL)

    if attempt.killed:
        sys.addaudithook(watch)
    if attempt.is_fsdp:
        engine_options("fsdp2")  # This only lets FSDP2 run on a CPU. Its options come from multi_node.yaml.
    else:
        del os.environ["ACCELERATE_USE_FSDP"]
    os.dup2(os.open(result / "errors", os.O_WRONLY | os.O_CREAT), 2)
    try:
        main(arguments_of(attempt, root))
    except SystemExit as ending:
        print(ending, file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    import umbel.scripts.run  # noqa: F401 - so that no fork imports it again

    freeze_heap()
    root, host = Path(sys.argv[1]), int(os.environ["RANK"])
    for number, (name, attempt) in enumerate(ATTEMPTS.items()):
        # The launcher's store serves only one process group, so each attempt starts its own.
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="False", MASTER_PORT=str(29600 + number))
        folder, result = root / attempt.folder, root / "results" / name / str(host)
        result.mkdir(parents=True)
        if attempt.replaced == host:
            shutil.rmtree(folder)
        (result / "status").write_text(json.dumps(in_a_fork(partial(run, attempt, root, host, result))))
        if folder.exists() and (host == 0 or attempt.folder.startswith("disk")):
            shutil.copytree(folder, result / "output")
