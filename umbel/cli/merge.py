"""`umbel merge`: merge an adapter into its base model."""

import argparse
from pathlib import Path
from typing import Any


def add_commands(commands: Any) -> None:
    summary = "merge a LoRA adapter into its base model, and save a model that `from_pretrained` and vLLM can load"
    parser = commands.add_parser("merge", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("adapter", metavar="ADAPTER", help="a run's `output_dir`, a checkpoint, or a name on the Hub")
    parser.add_argument(
        "--output_dir",
        metavar="FOLDER",
        type=Path,
        required=True,
        help="a new or empty folder, or the output of an earlier merge",
    )
    parser.add_argument(
        "--base_model_name_or_path", metavar="MODEL", help="the base model (default: the one in the adapter's config)"
    )
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    parser.add_argument(
        "--dtype",
        choices=dtypes,
        default="auto",
        help="the merged weights' dtype (default: the base's if it preserves the adapter's effect, or else float32)",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="run code that comes with the base model")
    qlora = parser.add_argument_group(
        "QLoRA", "If the adapter has no run record, repeat the quantization flags used in training."
    )
    qlora.add_argument("--load_in_4bit", action="store_true")
    qlora.add_argument("--load_in_8bit", action="store_true")
    qlora.add_argument("--bnb_4bit_quant_type", choices=["nf4", "fp4"], default="nf4")
    qlora.add_argument("--use_bnb_nested_quant", action="store_true")
    parser.set_defaults(run=_merge)


def _merge(options: argparse.Namespace) -> None:
    from umbel.report.text import visible
    from umbel.scripts.merge import merge_adapter
    from umbel.scripts.mistakes import exiting_on_mistakes
    from umbel.scripts.model_config import ModelConfig

    same = ("dtype", "load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    with exiting_on_mistakes():
        base = ModelConfig(options.base_model_name_or_path, **{name: getattr(options, name) for name in same})
        notes = merge_adapter(options.adapter, options.output_dir, base, options.trust_remote_code)
    print(visible("\n".join([*notes, f"The model is in {options.output_dir}."])))
