"""The options of `umbel eval`: the training options that affect sampling and rewards, and a few of its own."""

import copy
import dataclasses
import os
import typing
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from umbel.config.base import BaseConfig
from umbel.config.options import COUNT, NON_NEGATIVE, Rule, hint, option
from umbel.config.sampling import SamplingConfig
from umbel.report.record import find_record
from umbel.scripts.arguments import RunArguments, ScriptArguments
from umbel.scripts.model_config import ModelConfig
from umbel.scripts.parser import TrlParser
from umbel.scripts.sources import is_file
from umbel.trainers.grpo.config import GRPOConfig
from umbel.utils.distributed import Ranks

_GENERATIONS = 8


@dataclass
class InferenceArguments(RunArguments):
    """The script options that `umbel eval` and `umbel generate` share."""

    use_training_format: bool = option(
        True, "Use the chat template and system prompt from the run record of the model's training."
    )


@dataclass
class EvalArguments(InferenceArguments):
    baseline: str | None = option(None, "A second model or adapter, to compare with on the same problems and seeds.")
    num_problems: int | None = option(None, "Evaluate only the first N rows, or N tasks of an environment.", COUNT)
    confidence: float = option(
        0.95, "The confidence level of the intervals.", Rule(lambda level: 0 < level < 1, "between 0 and 1")
    )
    output: str | None = option(None, "A JSON file to write the result to.")
    all_checkpoints: bool = option(
        False, "Evaluate each checkpoint and the final model of the run whose folder is `model_name_or_path`."
    )
    breakdown_column: str | None = option(None, "A column for each of whose values the pass rates are also reported.")

    def column_sources(self) -> dict[str, str]:
        """Leave `breakdown_column` under its own name, by which a reward function may read it."""
        return {name: source for name, source in super().column_sources().items() if name != "breakdown"}


@dataclass
class _EvalFlags(EvalArguments):
    dataset_name: list[str] | None = option(  # type: ignore[assignment]
        None,
        "The datasets, each on the Hub or in a folder, a JSONL, JSON, CSV, TSV or Parquet file, or "
        "`reasoning_gym:TASK`.",
    )
    test_split_size: float | None = option(None, "Evaluate the rows that training holds out with the same value.")
    dataset_train_split: str = option("train", "The dataset split from which `test_split_size` takes its rows.")


@dataclass
class EvalModelConfig(ModelConfig):
    model_name_or_path: str | None = option(None, "The name or folder of the model or adapter to sample from.")


@dataclass
class EvalConfig(SamplingConfig):
    temperature: float = option(1.0, "The sampling temperature. 0 means greedy decoding.", NON_NEGATIVE)
    num_generations: int | None = option(
        None, f"The number of completions per problem. By default, {_GENERATIONS}, or 1 if greedy.", COUNT
    )
    per_device_eval_batch_size: int = option(256, "The number of completions that each rank samples at a time.", COUNT)
    log_completions: bool = option(False, "Print the completions, and include them in `output`.")

    def __post_init__(self) -> None:
        if self.temperature == 0:
            self.temperature, self.eval_temperature = 1.0, 0.0
        super().__post_init__()

    def check(self) -> None:
        is_greedy = self.for_evaluation().is_greedy
        if self.num_generations is None:
            self.num_generations = 1 if is_greedy else _GENERATIONS
        self.pass_k = sorted({1, *(self.pass_k or [1 if is_greedy else max(self.num_generations, 1)])})
        super().check()

    @property
    def eval_rows_at_once(self) -> int:
        return max(super().eval_rows_at_once // self.eval_group_size, 1)

    @property
    def requests_at_once(self) -> int:
        return self.eval_rows_at_once * self.eval_group_size

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.process_index, self.world_size, self.device, self.rank_wait_timeout)


def _names(kind: type) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


TRAINING_ONLY = {
    *("datasets", "streaming", "test_split_size"),
    *("dry_run", "device_memory_gb"),
    *("dataset_train_split", "eval_dataset_name", "ignore_bias_buffers", "use_peft", "use_rslora", "use_dora"),
    *(name for name in _names(ModelConfig) if name.startswith("lora_")),
    *("max_staleness", "ds3_gather_for_generation", "eval_temperature", "eval_max_completion_length", "log_multimodal"),
    *("routing_replay", "offload_optimizer_for_sampling"),
    *_names(BaseConfig).difference(
        ["seed", "bf16", "fp16", "tf32", "use_cpu", "disable_tqdm", "per_device_eval_batch_size", "ddp_backend"],
        ["torch_compile", "torch_compile_backend", "torch_compile_mode", "model_init_kwargs", "trust_remote_code"],
        ["rank_wait_timeout"],
    ),
}


def parse_options(arguments: Sequence[str] | None, folder: str) -> tuple[list[EvalArguments], ModelConfig, EvalConfig]:
    """Parse the options of `umbel eval`, with an `EvalArguments` for each dataset.

    `folder` is a scratch directory for the evaluation's own files.
    """
    refused = TRAINING_ONLY - {"test_split_size", "dataset_train_split"}
    kinds = [without_fields(kind, refused) for kind in (_EvalFlags, EvalModelConfig, EvalConfig)]
    usage = "--model_name_or_path MODEL --dataset_name DATA --reward_funcs REWARD [--config FILE] [--OPTION VALUE …]"
    parser = TrlParser(kinds, usage=usage)
    run, model, config, unknown = parser.parse_args_and_config(arguments, return_remaining_strings=True)
    if unknown:
        name = unknown[0].removeprefix("--").partition("=")[0].replace("-", "_")
        remedy = hint(name, set().union(*map(_names, kinds))) or " Remove it."
        if name in TRAINING_ONLY | _names(GRPOConfig):
            is_renamed = name.startswith("eval_") or name.endswith("_eval") or name == "output_dir"
            raise ValueError(f"`{name}` is an option of training.{remedy if is_renamed else ' Remove it.'}")
        raise ValueError(f"`umbel eval` has no option {name!r}.{remedy}")
    config = build_config(EvalConfig, config, folder, model, run.baseline)
    return _for_each_dataset(vars(run)), EvalModelConfig(**vars(model)), config


def build_config(
    kind: type[EvalConfig], flags: Any, folder: str, model: ModelConfig, baseline: str | None = None
) -> EvalConfig:
    """Build the config of a command that samples without training, from its parsed `flags`."""
    for backend in ("FSDP", "DEEPSPEED"):  # sampling needs the whole model, whatever accelerate's config says
        os.environ.pop(f"ACCELERATE_USE_{backend}", None)
    if flags.bf16 is None and not flags.fp16 and model.dtype is None:
        records = (find_record(name) or {} for name in (model.model_name_or_path, baseline) if name)
        if any(record.get("merge", {}).get("needs_float32") for record in records):
            flags.bf16 = False  # in bf16, a merged model would lose a part of its adapter's effect
    return kind(output_dir=folder, report_to="none", **vars(flags))


def _for_each_dataset(flags: dict[str, Any]) -> list[EvalArguments]:
    names = flags["dataset_name"] or [None]
    if len(set(names)) < len(names):
        raise ValueError(f"`--dataset_name` names {max(names, key=names.count)} more than once. Remove the repeats.")
    if flags["dataset_train_split"] != ScriptArguments.dataset_train_split and not flags["test_split_size"]:
        raise ValueError("`dataset_train_split` is an option of training. Choose a split with `dataset_test_split`.")
    files = [name for name in names if name and is_file(name)]
    # Splits and subsets are meant for the datasets that have them. If none has, loading a file refuses the options.
    hub_options = ("dataset_config", "dataset_train_split", "dataset_test_split", "dataset_streaming")
    unset = {name: getattr(ScriptArguments, name) for name in hub_options if files != names}
    return [EvalArguments(**flags | {"dataset_name": name} | (unset if name in files else {})) for name in names]


def without_fields(kind: type, names: Collection[str]) -> Any:
    """Return a copy of a dataclass without the fields `names`, so that the parser neither accepts nor lists them."""
    types = typing.get_type_hints(kind)
    kept = [field for field in dataclasses.fields(kind) if field.init and field.name not in names]
    return dataclasses.make_dataclass(kind.__name__, [(each.name, types[each.name], copy.copy(each)) for each in kept])
