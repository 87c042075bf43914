"""BEMA by its formula. Under torchrun, this runs the callbacks on the distributed backend that its argument names."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, TrainerCallback

from tests.support.models import flat, tiny_model
from tests.support.sft import PAIRS, make_sft
from umbel import BEMACallback, LogCompletionsCallback
from umbel.report import read_completions


class Weights(TrainerCallback):
    """Records the trained weights at the start and after each step."""

    def __init__(self):
        self.history = []

    def on_step_end(self, *_, model, **__):
        self.history.append(flat(each for each in model.parameters() if each.requires_grad).double())

    on_train_begin = on_step_end


def naive_bema(history, update_freq, update_after=0, multiplier=1.0, min_ema_multiplier=0.0):
    start = average = history[update_after]
    for step in range(update_after + update_freq, len(history), update_freq):
        share = max(1 / (10 + multiplier * step) ** 0.5, min_ema_multiplier)
        average = (1 - share) * average + share * history[step]
        result = average + (history[step] - start) / (10 + multiplier * step) ** 0.2
    return result


def saved_average(folder):
    return flat(AutoModelForCausalLM.from_pretrained(Path(folder, "bema")).parameters())


def run_with_callbacks(folder, model, resume=None, **options):
    """Return the logged completions of a run with an average."""
    options |= {"output_dir": folder, "max_steps": 4, "save_strategy": "steps", "save_steps": 3}
    trainer = make_sft(model, PAIRS[:8], {"eval_dataset": PAIRS[:3], "callbacks": [BEMACallback(2)]}, **options)
    trainer.add_callback(LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=4), freq=2))
    trainer.train(resume)
    return [(line["step"], line["row"], line["completion"]) for line in read_completions(folder)]


if __name__ == "__main__":
    from benchmarks.common.distributed import engine_options
    from tests.engines.parallel import forget_engine

    folder, options = Path(sys.argv[1]), engine_options(sys.argv[2]) | {"per_device_train_batch_size": 2}
    models = [tiny_model("llama-tied") for _ in range(2)]
    logged = run_with_callbacks(folder / "whole", models[0], **options)
    forget_engine()
    run_with_callbacks(folder / "resumed", models[1], folder / "whole" / "checkpoint-3", **options)
    torch.save(logged, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
