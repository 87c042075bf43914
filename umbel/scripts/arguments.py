"""The options of a script that say what to train on, and with which rewards and tools."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

from umbel.config.options import check_options, option
from umbel.data.reader import Goal
from umbel.scripts.mixture import DatasetMixtureConfig


@dataclass
class ScriptArguments:
    """TRL's `ScriptArguments`, by the same names and defaults."""

    dataset_name: str | None = option(
        None, "A data set on the hub or in a folder, or a JSONL, JSON, CSV, TSV or Parquet file."
    )
    dataset_config: str | None = option(None, "The subset of a data set on the hub.")
    dataset_train_split: str = option("train", "Its split to train on.")
    dataset_test_split: str = option("test", "Its split to evaluate on.")
    dataset_streaming: bool = option(False, "Stream it, in place of downloading it. That needs `max_steps`.")
    ignore_bias_buffers: bool = option(False, "Not supported.", refused="Set `ddp_broadcast_buffers=False`.")

    def __post_init__(self) -> None:
        check_options(self)


@dataclass
class RunArguments(DatasetMixtureConfig, ScriptArguments):
    """What every trainer's command takes, beyond its config and `ModelConfig`."""

    offline_goal: ClassVar[Goal] = "prompts"  # what the trainer reads from rows, unless it has rewards to sample for

    eval_dataset_name: str | None = option(None, "A file or data set to evaluate on. By default, `dataset_name`.")
    prompt_column: str | None = option(None, "The column to use as `prompt`.")
    solution_column: str | None = option(None, "The column to use as `solution`, which the accuracy rewards read.")
    image_column: str | None = option(None, "The column to use as `image`: each row's image, or a list of them.")
    as_chat: bool = option(False, "Make each string prompt a user's message, for the model's chat template.")
    system_prompt: str | None = option(None, "A system message to put before each prompt. It implies `as_chat`.")
    reward_funcs: list[str] | None = option(
        None,
        "Each is a built-in reward, `file.py:function`, `module.function`, or the name or folder of a reward model.",
    )
    reward_model_name_or_path: str | None = option(None, "A reward model, which goes before `reward_funcs`.")
    tools: list[str] | None = option(
        None, "Each is `file.py:name` of a function, a `Tool`, a `ToolSource` such as `MCPTools`, or a list of those."
    )
    environment: str | None = option(None, "`file.py:name` of an environment's class or factory, or a dict of those.")
    harness: str | None = option(None, "`file.py:name` of a function that runs an episode through an endpoint.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.datasets and self.dataset_name:
            raise ValueError("`datasets` and `dataset_name` each give the training rows. Remove one.")
        if not self.datasets and (self.streaming or self.test_split_size):
            raise ValueError("`streaming` and `test_split_size` apply to a mixture. Give `datasets`, or remove them.")
        self.dataset_name, self.eval_dataset_name = (
            name and os.path.expanduser(name) for name in (self.dataset_name, self.eval_dataset_name)
        )

    @property
    def has_rows(self) -> bool:
        return bool(self.dataset_name or self.datasets)

    @property
    def needs_prompts(self) -> bool:
        """An environment or a harness may write its own."""
        return not (self.environment or self.harness)

    @property
    def goal(self) -> Goal:
        is_online = self.reward_funcs or self.reward_model_name_or_path or self.tools or not self.needs_prompts
        return "prompts" if is_online else self.offline_goal

    def column_sources(self) -> dict[str, str]:
        """What the options that end in `_column` ask for, as in `{"prompt": "question"}`."""
        names = [each.name for each in dataclasses.fields(self) if each.name.endswith("_column")]
        return {name.removesuffix("_column"): source for name in names if (source := getattr(self, name))}

    def trainer_keywords(self) -> dict[str, Any]:
        """Those that only this kind of trainer takes."""
        return {}


@dataclass
class MiniLLMArguments(RunArguments):
    teacher_model_name_or_path: str | None = option(None, "The name or folder of the model to learn from.")

    def trainer_keywords(self) -> dict[str, Any]:
        if not self.teacher_model_name_or_path:
            raise ValueError("There is no teacher to learn from. Name one with `--teacher_model_name_or_path`.")
        return {"teacher_model": self.teacher_model_name_or_path}


@dataclass
class PairArguments(RunArguments):
    chosen_column: str | None = option(None, "The column to use as `chosen`, the better of a pair.")
    rejected_column: str | None = option(None, "The column to use as `rejected`, the worse of a pair.")


@dataclass
class KTOArguments(PairArguments):
    offline_goal: ClassVar[Goal] = "labels"

    completion_column: str | None = option(None, "The column to use as `completion`.")
    label_column: str | None = option(None, "The column to use as `label`: whether the completion is desirable.")


@dataclass
class OfflineArguments(RunArguments):
    """A trainer that samples nothing has no flags for rewards or episodes."""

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
