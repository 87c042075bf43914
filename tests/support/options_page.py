"""Writes docs/options.md from the configs' own help: `python -m tests.support.options_page`."""

import dataclasses
from pathlib import Path

from umbel import AsyncGRPOConfig, GRPOConfig, KTOConfig, MiniLLMConfig
from umbel.trainers.base.config import BaseConfig
from umbel.trainers.rollout.config import RolloutConfig
from umbel.trainers.rollout.engine_config import EngineConfig
from umbel.trainers.rollout.episode_config import EpisodeConfig
from umbel.trainers.rollout.sampling_config import SamplingConfig

PAGE = Path(__file__).parents[2] / "docs" / "options.md"
SECTIONS = {
    "All trainers": BaseConfig,
    "Sampling, rewards and logs": SamplingConfig,
    "Agents": EpisodeConfig,
    "Outside engines": EngineConfig,
    "Rollouts of GRPO and MiniLLM": RolloutConfig,
    "GRPO and MiniLLM": GRPOConfig,
    "AsyncGRPO": AsyncGRPOConfig,
    "MiniLLM": MiniLLMConfig,
    "KTO": KTOConfig,
}
OPENING = """# Options

Every config also has the fields of `transformers.TrainingArguments`. Each option is a flag of the
[command line](command-line.md) too. One that needs another draws a warning when it is set alone.
"""


def options_page():
    lines = [OPENING]
    for title, config in SECTIONS.items():
        own = [field for field in dataclasses.fields(config) if field.name in config.__annotations__]
        rows = [
            f"| `{field.name}` | `{field.default!r}` | {field.metadata['help'].replace('|', '&#124;')} |"
            for field in own
        ]
        lines += [f"## {title}\n", "| Option | Default | Meaning |\n|---|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(options_page())
