"""Writes docs/options.md from the configs' own help: `python -m tools.options_page`."""

import dataclasses
from pathlib import Path

from umbel import (
    AsyncGRPOConfig,
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    MiniLLMConfig,
    RLOOConfig,
    SFTConfig,
)
from umbel.config.base import BaseConfig
from umbel.config.engines import EngineConfig
from umbel.config.episodes import EpisodeConfig
from umbel.config.rows import RowConfig
from umbel.config.sampling import SamplingConfig
from umbel.trainers.preference.config import PreferenceConfig
from umbel.trainers.rollout.config import RolloutConfig

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
SECTIONS = {
    "All trainers": BaseConfig,
    "SFT and DPO": RowConfig,
    "SFT": SFTConfig,
    "DPO and KTO": PreferenceConfig,
    "DPO": DPOConfig,
    "KTO": KTOConfig,
    "Sampling, rewards and logs": SamplingConfig,
    "Agents": EpisodeConfig,
    "Outside engines": EngineConfig,
    "Rollouts of GRPO and its subclasses": RolloutConfig,
    "GRPO and its subclasses": GRPOConfig,
    "RLOO": RLOOConfig,
    "AsyncGRPO": AsyncGRPOConfig,
    "MiniLLM": MiniLLMConfig,
    "Distillation": DistillationConfig,
}
OPENING = """# Options

Every config also has the fields of `transformers.TrainingArguments`. Each option is a flag of the
[command line](command-line.md) too. One that needs another draws a warning when it is set alone.
"""


def default_of(field):
    return field.default_factory() if field.default is dataclasses.MISSING else field.default


def options_page():
    lines = [OPENING]
    for title, config in SECTIONS.items():
        own = [field for field in dataclasses.fields(config) if field.name in config.__annotations__]
        rows = [
            f"| `{field.name}` | `{default_of(field)!r}` | {field.metadata['help'].replace('|', '&#124;')} |"
            for field in own
        ]
        lines += [f"## {title}\n", "| Option | Default | Meaning |\n|---|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(options_page())
