"""Where a trainer's metrics and completions go: to the run's files, the terminal and the trackers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, TrainingArguments

from umbel.report.console import print_completions
from umbel.report.files import LoggedCompletion, RunWriter
from umbel.report.jsonl import plain
from umbel.report.trackers import send_completions
from umbel.types import Group, Sample


class RunLog:
    """Every rank calls these methods with the same values, and only the main process acts."""

    def __init__(
        self, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase, reward_names: Sequence[str]
    ) -> None:
        self._args, self._tokenizer, self._reward_names = args, tokenizer, reward_names
        self._is_main = args.process_index == 0
        self._writer = RunWriter(Path(args.output_dir))

    def start(self, step: int) -> None:
        """Training begins or resumes after `step` steps."""
        if self._is_main:
            self._writer.start(step)

    def metrics(self, step: int, logs: Mapping[str, Any]) -> None:
        if self._is_main:
            self._writer.metrics(step, logs)

    def completions(self, step: int, split: str, groups: list[Group]) -> None:
        """`split` is "train", or an evaluation's metric prefix. The files get every completion, whatever is shown."""
        if not self._is_main or not groups:
            return
        logged = [self._describe(sample, number) for number, group in enumerate(groups) for sample in group.samples]
        self._writer.completions(step, split, logged)

        # Not every trainer's config has these two options.
        shown = _first_of_each_prompt(logged) if getattr(self._args, "log_unique_prompts", False) else logged
        if printed := shown[: getattr(self._args, "num_completions_to_print", None)]:
            print_completions(f"Step {step}, {split}: {len(printed)} of {len(logged)} completions", printed)
        send_completions(self._args.report_to or [], step, split, shown)

    def _describe(self, sample: Sample, group: int) -> LoggedCompletion:
        # With no reward functions, a hook may still give rewards of its own.
        names = self._reward_names or [f"reward_{number}" for number in range(len(sample.rewards))]
        advantage = sample.advantage.detach().cpu()
        own_tokens = torch.tensor(sample.loss_mask, dtype=torch.bool)
        values = {
            "group": group,
            "row": sample.prompt.index,
            "prompt": self._tokenizer.decode(list(sample.prompt.ids), skip_special_tokens=True),
            "completion": self._tokenizer.decode(list(sample.completion.ids), skip_special_tokens=True),
            "reward": sample.reward,
            "rewards": dict(zip(names, sample.rewards, strict=False)),
            "advantage": advantage[own_tokens].mean() if advantage.ndim else advantage,
            "token_advantages": advantage if advantage.ndim else None,
            "finished": sample.completion.finished,
            "length": sum(sample.loss_mask),
            "columns": {name: value for name, value in sample.prompt.row.items() if name != "prompt"},
            "extras": sample.extras,
        }
        return LoggedCompletion(**plain(values))


def _first_of_each_prompt(completions: list[LoggedCompletion]) -> list[LoggedCompletion]:
    first: dict[str, LoggedCompletion] = {}
    for one in completions:
        first.setdefault(one.prompt, one)
    return list(first.values())
