"""The script options that select the data, rewards and tools."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

from umbel.config.options import POSITIVE, check_options, option
from umbel.data.reader import Goal
from umbel.scripts.mixture import DatasetMixtureConfig
from umbel.scripts.tasks import is_task


@dataclass
class ScriptArguments:
    """The dataset options of a script, with the same names and defaults as TRL's `ScriptArguments`."""

    dataset_name: str | None = option(
        None,
        "A dataset on the Hub or in a folder, a JSONL, JSON, CSV, TSV or Parquet file, or `reasoning_gym:TASK`.",
    )
    dataset_config: str | None = option(None, "The subset of a dataset on the Hub.")
    dataset_train_split: str = option("train", "The dataset split to train on.")
    dataset_test_split: str = option("test", "The dataset split to evaluate on.")
    dataset_streaming: bool = option(False, "Stream the dataset instead of downloading it. Requires `max_steps`.")
    ignore_bias_buffers: bool = option(False, "Not supported.", refused="Set `ddp_broadcast_buffers=False`.")

    def __post_init__(self) -> None:
        check_options(self)


@dataclass
class RunArguments(DatasetMixtureConfig, ScriptArguments):
    """The options that every training command takes in addition to the trainer's config and `ModelConfig`."""

    offline_goal: ClassVar[Goal] = "prompts"  # what the trainer reads from rows when it does not sample

    eval_dataset_name: str | None = option(None, "A file or dataset to evaluate on. By default, `dataset_name`.")
    prompt_column: str | None = option(None, "The column to use as `prompt`.")
    solution_column: str | None = option(None, "The column to use as `solution`, which the accuracy rewards read.")
    image_column: str | None = option(None, "The column to use as `image`: each row's image, or a list of them.")
    as_chat: bool = option(False, "Turn string prompts into user messages, so that the chat template applies.")
    system_prompt: str | None = option(None, "A system message to put before each prompt. It implies `as_chat`.")
    reward_funcs: list[str] | None = option(
        None,
        "The rewards, each a built-in name, `file.py:function`, `module.function`, or a reward model's name or folder.",
    )
    reward_model_name_or_path: str | None = option(None, "A reward model, which is placed first in `reward_funcs`.")
    tools: list[str] | None = option(
        None, "The tools, each as `file.py:name` of a function, a `Tool`, a `ToolSource` such as `MCPTools`, or a list."
    )
    environment: str | None = option(
        None, "The environment, as `file.py:name` of a class, a factory or a dict of these, or as `openenv:URL`."
    )
    harness: str | None = option(
        None, "The harness, as `file.py:name` of a function that runs an episode through an endpoint."
    )
    dry_run: bool = option(
        False, "Check the data, rewards and tools, and print the run's size and memory plan, without loading weights."
    )
    device_memory_gb: float | None = option(
        None,
        "The memory in GiB of the GPU that `dry_run` plans for. By default, it plans for this machine's.",
        POSITIVE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device_memory_gb and not self.dry_run:
            raise ValueError("`device_memory_gb` describes a GPU to plan for. Add `--dry_run`, or remove it.")
        if self.datasets and self.dataset_name:
            raise ValueError("`datasets` and `dataset_name` each give the training rows. Remove one.")
        if self.streaming and not self.datasets:
            raise ValueError("`streaming` applies to a mixture. Give `datasets`, or use `dataset_streaming`.")
        if self.test_split_size and not self.has_rows:
            raise ValueError("`test_split_size` has no rows to hold out. Give `dataset_name`, or remove it.")
        if self.test_split_size and self.dataset_name and self.dataset_streaming:
            raise ValueError("A stream has no length for `test_split_size`. Remove that, or `dataset_streaming`.")
        self.dataset_name, self.eval_dataset_name = (
            name and os.path.expanduser(name) for name in (self.dataset_name, self.eval_dataset_name)
        )

    @property
    def has_rows(self) -> bool:
        return bool(self.dataset_name or self.datasets)

    @property
    def needs_prompts(self) -> bool:
        """Whether rows must have prompts. An environment or a harness can write its own."""
        return not (self.environment or self.harness)

    @property
    def goal(self) -> Goal:
        is_online = self.reward_funcs or self.reward_model_name_or_path or self.tools or not self.needs_prompts
        # Of the trainers that can do without sampling, only KTO can also sample.
        samples_task = is_task(self.dataset_name) and self.offline_goal == "labels"
        return "prompts" if is_online or samples_task else self.offline_goal

    def column_sources(self) -> dict[str, str]:
        """Return the renamings that the `*_column` options request, as in `{"prompt": "question"}`."""
        names = [each.name for each in dataclasses.fields(self) if each.name.endswith("_column")]
        return {name.removesuffix("_column"): source for name in names if (source := getattr(self, name))}

    def trainer_keywords(self) -> dict[str, Any]:
        """Return the constructor arguments that are specific to this kind of trainer."""
        return {}


@dataclass
class MiniLLMArguments(RunArguments):
    teacher_model_name_or_path: str | None = option(None, "The name or folder of the teacher model.")

    def trainer_keywords(self) -> dict[str, Any]:
        if not self.teacher_model_name_or_path:
            raise ValueError("There is no teacher to learn from. Name one with `--teacher_model_name_or_path`.")
        return {"teacher_model": self.teacher_model_name_or_path}


@dataclass
class PairArguments(RunArguments):
    chosen_column: str | None = option(None, "The column to use as `chosen`, the preferred completion.")
    rejected_column: str | None = option(None, "The column to use as `rejected`, the other completion of the pair.")


@dataclass
class KTOArguments(PairArguments):
    offline_goal: ClassVar[Goal] = "labels"

    completion_column: str | None = option(None, "The column to use as `completion`.")
    label_column: str | None = option(None, "The column to use as `label`: whether the completion is desirable.")


@dataclass
class OfflineArguments(RunArguments):
    """The options of a trainer that does not sample, and so has no flags for rewards or episodes."""

    solution_column: str | None = field(default=None, init=False)
    reward_funcs: list[str] | None = field(default=None, init=False)
    reward_model_name_or_path: str | None = field(default=None, init=False)
    tools: list[str] | None = field(default=None, init=False)
    environment: str | None = field(default=None, init=False)
    harness: str | None = field(default=None, init=False)


@dataclass
class DPOArguments(OfflineArguments, PairArguments):
    offline_goal: ClassVar[Goal] = "pairs"


@dataclass
class SFTArguments(OfflineArguments):
    offline_goal: ClassVar[Goal] = "imitation"

    completion_column: str | None = option(None, "The column to use as `completion`.")
    messages_column: str | None = option(None, "The column to use as `messages`, a whole conversation.")
