"""The tasks of the comparison: the demo's task, and a miniature version that trains in seconds."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from examples import demo

PLACES = ["first", "second", "third"]
FILLERS = ["well", "so", "it", "is", "maybe", "about", "just", "then"]
WORDS = ["<pad>", "</s>", *"0123456789", *PLACES, *FILLERS]
END = WORDS.index("</s>")


@dataclass(frozen=True)
class Task:
    """A model, its data and its reward function.

    Attributes:
        model: A function that returns the model's name or path. It receives a folder in which it may cache a model.
        settings: The config options of every run.
        when_reused: Extra config options for the runs that reuse their rollouts.
    """

    model: Callable[[Path], str]
    reward: Callable[..., list[float]]
    train_rows: list[dict]
    held_out_rows: list[dict]
    settings: dict[str, Any]
    when_reused: dict[str, Any] = field(default_factory=dict)


def place_rows(count: int, seed: int) -> list[dict]:
    """Return rows such as "4 1 0 7 9 3 second", which asks for the second two-digit number, "0 7"."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        numbers = {place: " ".join(f"{draw.randrange(100):02}") for place in PLACES}
        asked = draw.choice(PLACES)
        rows.append({"prompt": " ".join([*numbers.values(), asked]), "answer": numbers[asked]})
    return rows


def correct(completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
    """Return 1 for each reply that ends with the EOS token and has exactly the right digits, and 0 for the others."""
    return [
        float(ids[-1] == END and re.findall(r"\d", completion) == expected.split())
        for completion, ids, expected in zip(completions, completion_ids, answer, strict=True)
    ]


def careless_reply(answer: str, draw: random.Random) -> list[str]:
    """Return a noisy reply. Each digit is random half of the time, and most replies continue past the answer."""
    words = [*draw.choices(FILLERS, k=draw.randint(1, 4))]
    words += [digit if draw.random() < 0.5 else str(draw.randrange(10)) for digit in answer.split()]
    while draw.random() < 0.85 and len(words) < 12:
        words.append(draw.choice([*FILLERS[:4], *"0123456789"]))
    return [*words, "</s>"]


def pretrained(folder: Path) -> str:
    """Return the path of a two-layer Llama pretrained on `careless_reply`, which can solve the task but seldom does."""

    def texts(step: int, draw: random.Random) -> list[tuple[list[str], list[str]]]:
        return [(row["prompt"].split(), careless_reply(row["answer"], draw)) for row in place_rows(32, 100 + step)]

    return pretrain(folder / "comparison-tiny-model", WORDS, texts)


def pretrain(stored: Path, words: list[str], texts: Callable[..., list[tuple[list[str], list[str]]]]) -> str:
    """Train a two-layer Llama, unless it is stored already. `texts` gives each step's prompts and replies."""
    if stored.exists():
        return str(stored)
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    special = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": END}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), initializer_range=0.1, **sizes, **special))
    steps, draw = 1200, random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for step in range(steps):
        pairs = texts(step, draw)
        ids = pad_sequence([torch.tensor(list(map(words.index, prompt + reply))) for prompt, reply in pairs], True)
        labels = ids.masked_fill((ids == 0) | (torch.arange(ids.size(1)) < len(pairs[0][0])), -100)
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(stored)
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>").save_pretrained(stored)
    return str(stored)


TASKS = {
    "tiny": Task(
        pretrained,
        correct,
        place_rows(1000, seed=0),
        place_rows(96, seed=1),
        demo.SETTINGS
        | {"learning_rate": 3e-3, "max_steps": 32, "eval_steps": 8, "per_device_eval_batch_size": 384}
        | {"use_cpu": True, "bf16": False},
    ),
    "demo": Task(
        lambda _: demo.MODEL,
        demo.correct,
        demo.coin_rows(150, seed=0),
        demo.coin_rows(24, seed=1),
        demo.SETTINGS | {"max_steps": 16, "eval_steps": 4},
        when_reused={"max_steps": 24, "eval_steps": 8},  # its steps are cheaper, so it gets more
    ),
}
