"""Check that the data utilities, chat template utilities and `BEMACallback` of Umbel and TRL give the same results.

Each library runs all the cases in one process. A case may differ only if it names a deliberate difference, each of
which docs/from-trl.md lists. Two errors count as equal.
"""

import argparse
import copy
import importlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.differential.run import PLAIN, TOLERANCE
from tests.support.models import flat, relative_error, tiny_model, tiny_tokenizer

WORDS = ["the", "sky", "sea", "is", "blue", "black", "42", "naïve", "日本", "so,", "why?"]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
NUMBERS = {name: {"type": "integer", "description": "A number."} for name in "ab"}
PARAMETERS = {"type": "object", "properties": NUMBERS, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": PARAMETERS}}]
REPLIES = [
    "It is 3.<|im_end|>",
    "<think>\nOne and two.\n</think>\n\nIt is 3.<|im_end|>",
    '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call><|im_end|>',
]
AVERAGES = [
    {"update_freq": 1},
    {"update_freq": 2, "update_after": 1, "multiplier": 2.0, "min_ema_multiplier": 0.3},
    {"update_freq": 3, "ema_power": 0.3, "bias_power": 0.6, "lag": 2},
]


def random_rows(draw, count):
    """Yield rows of every standard layout, as strings and as messages, and ShareGPT rows."""

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 5)))

    def turns(*roles):
        return [{"role": role, "content": text()} for role in roles]

    for _ in range(count):
        chat = turns(*["system"] * draw.randint(0, 1), *["user", "assistant"] * draw.randint(0, 2), "user")
        good, bad = turns("assistant"), turns("assistant")
        for whole, prompt, chosen, rejected in (
            ("messages", chat, good, bad),
            ("text", text(), *(f" {text()}." for _ in "ab")),
        ):
            yield {whole: prompt + chosen, "id": 1}
            yield {"prompt": prompt}
            yield {"prompt": prompt + chosen}
            yield {"prompt": prompt, "completion": chosen}
            yield {"prompt": prompt, "completion": rejected, "label": False}
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}
            yield {"chosen": prompt + chosen, "rejected": prompt + rejected}
        yield {"prompt": chat, "chat_template_kwargs": {"enable_thinking": False}}
        yield {"conversations": [{"from": each["role"], "value": each["content"]} for each in chat + good]}


def splits_a_word(row):
    """Return whether the two strings of a pair first differ anywhere but at the start of a word."""
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(row["chosen"], row["rejected"], strict=False))
    return isinstance(row["chosen"], str) and list(shared)[-1:] != [(" ", " ")]


def row_cases(library, rows):
    for row in rows:
        for name in ("is_conversational", "is_conversational_from_value", "maybe_convert_to_chatml"):
            yield name, partial(getattr(library, name), copy.deepcopy(row)), None
        reason = "word boundary" if "chosen" in row and "prompt" not in row and splits_a_word(row) else None
        yield "maybe_extract_prompt", partial(library.maybe_extract_prompt, row), reason
        if "chosen" in row and "prompt" not in row:
            yield "extract_prompt", partial(library.extract_prompt, row), reason
        for count in range(3) if "messages" in row else ():
            prepare = partial(library.prepare_multimodal_messages, row["messages"], list(range(1, count + 1)))
            yield "prepare_multimodal_messages", prepare, None


def listed(function, *arguments):
    result = function(*arguments)
    return list(result["train"] if isinstance(result, DatasetDict) else result)


def dataset_cases(library, rows, draw):
    for keys, kind in itertools.product(({"prompt", "chosen", "rejected"}, {"prompt", "completion"}), (str, list)):
        dataset = Dataset.from_list(
            [row for row in rows if row.keys() == keys and isinstance(row["prompt"], kind)] * 30
        )
        for given in (dataset, DatasetDict(train=dataset)):
            yield (
                "maybe_unpair_preference_dataset",
                partial(listed, library.maybe_unpair_preference_dataset, given),
                None,
            )
        for given in (dataset, dataset.to_iterable_dataset()) if "chosen" in keys else ():
            yield "unpair_preference_dataset", partial(listed, library.unpair_preference_dataset, given), None
    ids = [[draw.randrange(1000) for _ in range(draw.randint(0, 40))] for _ in range(2500)]
    dataset = Dataset.from_dict({"input_ids": ids, "completion_mask": [[each % 2 for each in row] for row in ids]})
    for given, length, strategy, more in itertools.product(
        (dataset, dataset.to_iterable_dataset()),
        (7, 32, 128),
        ("bfd", "bfd_split", "wrapped"),
        (None, {"batch_size": 64}),
    ):
        yield "pack_dataset", partial(listed, library.pack_dataset, given, length, strategy, more), None


def template_cases(library, folder, rows):
    utilities = importlib.import_module(f"{library.__name__}.chat_template_utils")

    def cloned(path, multiple):
        model = AutoModelForCausalLM.from_pretrained(folder / "model")
        model, tokenizer, added = library.clone_chat_template(model, tiny_tokenizer(), str(path), multiple)
        ends = model.config.eos_token_id, model.generation_config.eos_token_id, tokenizer.eos_token
        return added, tokenizer.get_vocab(), tokenizer.chat_template, ends, model.config.vocab_size

    def parsed(tokenizer, reply):
        tokenizer = library.add_response_schema(tokenizer)
        prefix = tokenizer.apply_chat_template([{"role": "user", "content": "Add."}], add_generation_prompt=True)
        return utilities.parse_response(tokenizer, tokenizer.encode(reply), prefix["input_ids"], TOOLS)

    for path in sorted((folder / "tokenizers").iterdir()):
        tokenizer = AutoTokenizer.from_pretrained(path)
        for row, tools in itertools.product(rows, (None, TOOLS)):
            yield "maybe_apply_chat_template", partial(library.maybe_apply_chat_template, row, tokenizer, tools), None
        calling = {
            "prompt": [{"role": "user", "content": "Add."}],
            "completion": [{"role": "assistant", "content": "", "tool_calls": [CALL]}],
        }
        yield "apply_chat_template", partial(library.apply_chat_template, calling, tokenizer, TOOLS), None
        for name in ("supports_tool_calling", "is_chat_template_prefix_preserving"):
            reason = "adapted probe" if path.name in ("deepseek-v3", "mistral") else None
            yield name, partial(getattr(utilities, name), tokenizer), reason
        yield "has_generation_markers", partial(utilities.has_generation_markers, tokenizer.chat_template), None
        for multiple in (64, None):
            yield "clone_chat_template", partial(cloned, path, multiple), None
        # TRL parses only the published templates that it knows.
        for reply in REPLIES if path.name.startswith("Qwen") else ():
            yield "parse_response", partial(parsed, tokenizer, reply), None


def averaged_update(library, folder, options):
    config = library.SFTConfig(**PLAIN | {"output_dir": str(folder / library.__name__), "max_steps": 7})
    rows, callbacks = Dataset.from_list([{"text": "the sky is blue"}] * 8), [library.BEMACallback(**options)]
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    start = flat(model.parameters())
    library.SFTTrainer(
        model, config, train_dataset=rows, processing_class=tiny_tokenizer(), callbacks=callbacks
    ).train()
    return (flat(AutoModelForCausalLM.from_pretrained(Path(config.output_dir, "bema")).parameters()) - start).tolist()


def run_all(library_name, folder):
    library, draw, results = importlib.import_module(library_name), random.Random(0), []
    rows = list(random_rows(draw, 50))
    for name, call, reason in itertools.chain(
        row_cases(library, rows),
        dataset_cases(library, rows, draw),
        template_cases(library, folder, rows[:160]),
        (("BEMACallback", partial(averaged_update, library, folder, options), None) for options in AVERAGES),
    ):
        try:
            results.append({"name": name, "reason": reason, "value": call()})
        except Exception as error:
            results.append({"name": name, "reason": reason, "error": repr(error)})
    (folder / f"{library_name}.json").write_text(json.dumps(results))


def agree(ours, theirs):
    if "error" in ours or "error" in theirs:
        return "error" in ours and "error" in theirs
    if ours["name"] == "BEMACallback":
        return relative_error(torch.tensor(ours["value"]), torch.tensor(theirs["value"])) < TOLERANCE
    return ours["value"] == theirs["value"]


def compare(trl_python, folder, names):
    from tests.support.chats import FAMILIES, chat_tokenizer  # TRL's environment cannot import it

    tiny_model().save_pretrained(folder / "model")
    for family in FAMILIES:
        chat_tokenizer(family).save_pretrained(folder / "tokenizers" / family)
    for name in names:
        AutoTokenizer.from_pretrained(name).save_pretrained(folder / "tokenizers" / Path(name).name)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for library, python in (("umbel", sys.executable), ("trl", trl_python)):
        command = [python, "-m", "benchmarks.differential.utilities", "--run", library, str(folder)]
        if (done := subprocess.run(command, capture_output=True, text=True, check=False, env=offline)).returncode:
            sys.exit(f"{library} failed:\n{done.stderr[-3000:]}")

    counts = {}
    for ours, theirs in zip(
        *(json.loads((folder / f"{each}.json").read_text()) for each in ("umbel", "trl")), strict=True
    ):
        same = "both raise" if "error" in ours else "equal"
        verdict = same if agree(ours, theirs) else ours["reason"] or "FAIL"
        (count := counts.setdefault(ours["name"], Counter()))[verdict] += 1
        if verdict == "FAIL" and count[verdict] <= 3:
            print(f"Umbel: {ours!s:.600}\nTRL:   {theirs!s:.600}\n")
    for name, count in counts.items():
        print(f"{name}: {', '.join(f'{number} {verdict}' for verdict, number in count.items())}")
    return all(count["equal"] and not count["FAIL"] for count in counts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--trl-python", help="the Python of an environment that has TRL")
    mode.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--tokenizers", nargs="+", default=[], help="published tokenizers, such as Qwen/Qwen3-0.6B")
    arguments = parser.parse_args()
    if arguments.run:
        run_all(arguments.run[0], Path(arguments.run[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(not compare(arguments.trl_python, Path(temporary), arguments.tokenizers))
