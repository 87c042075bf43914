"""Generate docs/options.md from the help texts of the configs' fields. `make docs` runs this script."""

import dataclasses
from pathlib import Path

from umbel import (
    AsyncGRPOConfig,
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    KTOConfig,
    MiniLLMConfig,
    RewardConfig,
    RLOOConfig,
    SFTConfig,
)
from umbel.config.base import BaseConfig
from umbel.config.engines import EngineConfig
from umbel.config.episodes import EpisodeConfig
from umbel.config.rows import RowConfig, TemplateConfig
from umbel.config.sampling import SamplingConfig
from umbel.trainers.preference.config import PreferenceConfig
from umbel.trainers.rollout.config import RolloutConfig

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
SECTIONS = {
    "All trainers": BaseConfig,
    "SFT, DPO and reward models": RowConfig,
    "SFT and reward models": TemplateConfig,
    "SFT": SFTConfig,
    "DPO and KTO": PreferenceConfig,
    "DPO": DPOConfig,
    "KTO": KTOConfig,
    "Reward models": RewardConfig,
    "Sampling, rewards and logging": SamplingConfig,
    "Agents": EpisodeConfig,
    "vLLM and continuous batching": EngineConfig,
    "Rollouts in GRPO and its subclasses": RolloutConfig,
    "GRPO and its subclasses": GRPOConfig,
    "RLOO": RLOOConfig,
    "AsyncGRPO": AsyncGRPOConfig,
    "MiniLLM": MiniLLMConfig,
    "Distillation": DistillationConfig,
}
OPENING = """# Options

`make docs` generates this page from the configs. Every config also has the fields of `transformers.TrainingArguments`,
and every option is also a flag on the [command line](command-line.md). If you set an option that has no effect without
another option, Umbel warns you.

The options for sampling, agents and vLLM apply to every trainer that samples: GRPO, its subclasses and KTO. The
subclasses of GRPO are RLOO, AsyncGRPO, MiniLLM and Distillation, which also has MiniLLM's options. When an option
appears in several sections, the most specific section gives the trainer's default. The
[glossary](architecture.md#glossary) defines terms such as rollout, group and episode.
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
