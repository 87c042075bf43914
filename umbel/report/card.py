"""Generating the model card, which is the README.md that is saved with a trained model."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from umbel.report.record import public_record
from umbel.report.text import as_number, visible

_PAPERS = {
    "GRPO": ("DeepSeekMath", "2402.03300"),
    "MiniLLM": ("MiniLLM", "2306.08543"),
    "KTO": ("KTO", "2402.01306"),
}
_ALWAYS_SHOWN = (
    "learning_rate",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "loss_type",
    "beta",
    "seed",
)
# These options control where and how often the run writes output, and say nothing about the model.
_HIDDEN_PREFIXES = (
    "vllm_",
    "log",
    "save_",
    "eval_steps",
    "hub_",
    "push_",
    "disable_tqdm",
    "use_cpu",
    "precompute_",
    "num_comp",
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_DATA_FILE = re.compile(r".*\.(jsonl?|[ct]sv|parquet)(\.gz)?", re.IGNORECASE)

_CARD = """\
---
{front_matter}---

# {name}

{summary}

## Usage

```python
{usage}
```

{tables}
"""
_USAGE = """\
{imports}

path = {name!r}  # this folder, or its id on the Hub
{reader} = Auto{kind}.from_pretrained(path)
model = {loader}.from_pretrained(path{options})"""


def card_of_record(
    record: Mapping[str, Any], folder: Path, name: str, dataset: str | None = None, tags: Sequence[str] = ()
) -> str:
    """Return the card of the model that was saved in `folder` with this record."""
    options, source, data = record["options"], record["model"], record["data"]["train"]
    changed = [each for each in record["changed_options"] if isinstance(options[each], int | float)]
    shown = [each for each in (*_ALWAYS_SHOWN, *changed) if each in options and not each.startswith(_HIDDEN_PREFIXES)]
    code = {kind: [each["name"] for each in sources] for kind, sources in record["code"].items()}
    source = source.get("base", source)
    return model_card(
        name=name,
        base_model=source["path"] or source["name"],
        method=record["algorithm"],
        dataset=dataset or data["path"] or data["name"],
        tags=tags,
        is_adapter=(folder / "adapter_config.json").exists() or any(folder.glob("*/adapter_config.json")),
        settings={each: options[each] for each in shown} | code | {"steps": record["step"]},
        metrics=record["metrics"],
        versions=record["versions"],
        system_prompt=public_record(record)["prompt_format"]["system_prompt"],
        reads_images=record["reads_images"],
        has_processor=any(folder.glob("*processor_config.json")),
    )


def model_card(
    *,
    name: str,
    base_model: str | None,
    method: str,
    dataset: str | None,
    tags: Sequence[str],
    is_adapter: bool,
    settings: Mapping[str, Any],
    metrics: Mapping[str, float],
    versions: Mapping[str, str],
    system_prompt: str | None = None,
    reads_images: bool = False,
    has_processor: bool = False,
) -> str:
    """Return a model card for the Hub. Cards get published, so local paths are reduced to their last component."""
    name, classifies = _public(name), method == "Reward"
    task = "image-text-to-text" if reads_images else "text-generation"
    front_matter = {
        "model_name": name,
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if classifies else task,
        # The Hub refuses a card whose `base_model` or `datasets` is not one of its ids.
        "base_model": base_model if base_model and _is_hub_id(base_model) else None,
        "datasets": [dataset] if dataset and _is_hub_id(dataset) else None,
        "tags": list(dict.fromkeys(["generated_from_trainer", "umbel", method.lower(), *tags])),
    }
    summary = (
        f"{'An adapter for' if is_adapter else 'A fine-tuned version of'} "
        f"{_code(_public(base_model)) if base_model else 'a language model'}, trained with Umbel"
        f"{f' on {_code(_public(dataset))}' if dataset else ''}. "
        f"The method is {_cited(method)}."
    )
    if system_prompt:
        summary += f" Prompt it as it was trained, with the system message {_code(system_prompt)}."
    tables = {
        "Settings": {key: _public(value) for key, value in settings.items()},
        "Last metrics": {key: as_number(value) for key, value in metrics.items()},
        "Versions": versions,
    }
    return _CARD.format(
        front_matter=yaml.safe_dump({key: value for key, value in front_matter.items() if value}, sort_keys=False),
        name=_code(name),
        summary=summary,
        usage=_usage(name, is_adapter, reads_images, has_processor, classifies),
        tables="\n\n".join(_table(title, rows) for title, rows in tables.items() if rows),
    )


def _cited(method: str) -> str:
    if method not in _PAPERS:
        return _code(method)
    paper, arxiv = _PAPERS[method]
    return f"{method}, from the {paper} paper ([arXiv:{arxiv}](https://arxiv.org/abs/{arxiv}))"


def _usage(name: str, is_adapter: bool, reads_images: bool, has_processor: bool, classifies: bool) -> str:
    kind = "Processor" if has_processor else "Tokenizer"
    task, options = ("SequenceClassification", ", num_labels=1") if classifies else ("CausalLM", "")
    reads_images = reads_images and not classifies
    if is_adapter and not reads_images:
        loader = f"AutoPeftModelFor{task}"
        imports = f"from peft import {loader}\nfrom transformers import Auto{kind}"
    else:  # PEFT has no auto class for vision-language models, but the transformers class loads adapters too
        loader = "AutoModelForImageTextToText" if reads_images else f"AutoModelFor{task}"
        imports = f"from transformers import {loader}, Auto{kind}"
    return _USAGE.format(imports=imports, name=name, loader=loader, reader=kind.lower(), kind=kind, options=options)


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not _DATA_FILE.fullmatch(name) and not os.path.exists(name)


def _public(value: Any) -> str:
    """Format a value as text, reducing any path in it to its last component."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_public(key)}: {_public(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_public, value)) + "]"
    text = str(value)
    if isinstance(value, Path) or not _is_hub_id(text):
        return PureWindowsPath(text).name or text  # this splits at either kind of slash
    return text


def _code(text: str) -> str:
    """Wrap text in a code span that it cannot end, so that any Markdown or HTML in it is inert."""
    return "`" + " ".join(visible(text).replace("`", "'").split()) + "`"


def _table(title: str, rows: Mapping[str, str]) -> str:
    cells = ([_code(text).replace("|", "\\|") for text in row] for row in rows.items())
    return "\n".join(
        [f"## {title}\n", "| Name | Value |", "|---|---|", *(f"| {key} | {text} |" for key, text in cells)]
    )
