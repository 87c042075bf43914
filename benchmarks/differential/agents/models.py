"""The tiny models for the test cases. Each is saved with a response template that both libraries can parse with."""

from pathlib import Path

import torch

from benchmarks.differential.agents.cases import peek
from tests.support.agents import SIZE, chat_model, player
from tests.support.chats import chat_tokenizer, turn_format

BY_HEART = {"thinking": True, "qwen-xml": True, "llama": False}  # whether each family's template has reasoning


def save_players(folder: Path) -> None:
    save(player(), chat_tokenizer(), folder / "hermes")
    verbose = chat_tokenizer()
    verbose.chat_template = verbose.chat_template.replace("t.function.description", "t | tojson")
    save(player(), verbose, folder / "schemas")
    for family, thinks in BY_HEART.items():
        save(one_game_by_heart(family, thinks), chat_tokenizer(family), folder / family)


def save(model, tokenizer, folder: Path) -> None:
    tokenizer.response_template = turn_format(tokenizer).response_template
    for part in (model, tokenizer):
        part.save_pretrained(folder)


def one_game_by_heart(family: str, thinks: bool, steps: int = 120):
    first, second = ({"reasoning_content": thought} if thinks else {} for thought in ("let me see", "so"))
    call = {"type": "function", "function": {"name": "peek", "arguments": {"n": 2}}}
    messages = [
        {"role": "user", "content": "peek"},
        {"role": "assistant", "content": "", "tool_calls": [call], **first},
        {"role": "tool", "name": "peek", "content": peek(2)},
        {"role": "assistant", "content": "ok", **second},
    ]
    ids = chat_tokenizer(family).apply_chat_template(messages, tools=[peek], return_tensors="pt")["input_ids"]
    model = chat_model(family, initializer_range=0.05, **SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(steps):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
