"""The SFT cases. They cover each row format, and read the rows in order."""

from pathlib import Path

from datasets import Dataset
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from tests.support.chats import chat_tokenizer
from tests.support.models import tiny_model, tiny_tokenizer

WORDS = ["ox", "yak", "heron", "i", "wolverine", "moth", "kiwi", "sloth", "pony", "tortoise", "owl", "trout"]
TOOLS = [{"type": "function", "function": {"name": "say", "description": "Says."}}]
MARKED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def turns(word):
    texts = (f"say {word}", word, "more", f"{word} {word}")
    return [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]


def transcript(word):
    call = {"type": "function", "function": {"name": "say", "arguments": {"word": word}}}
    calling, result = {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "ok"}
    return [turns(word)[0], calling, result, turns(word)[1]]


def image_for(word):
    return Image.new("RGB", (24, 16), (20 * len(word), ord(word[0]), 90))


ROWS = {
    "text": lambda word: {"text": f"say {word} and {word}"},
    "strings": lambda word: {"prompt": f"say {word}:", "completion": f" {word} {word}"},
    "chat": lambda word: {"messages": turns(word)},
    "chat pair": lambda word: {"prompt": turns(word)[:1], "completion": turns(word)[1:]},
    "tools": lambda word: {"messages": transcript(word), "tools": TOOLS},
    "ids": lambda word: {"input_ids": (ids := [3, 4, *range(5, 7 + len(word))]), "labels": [-100, -100, *ids[2:]]},
    "images": lambda word: {"prompt": turns(word)[:1], "completion": turns(word)[1:2], "images": [image_for(word)]},
}
PACKED = {"packing": True, "max_length": 48, "per_device_train_batch_size": 2}
CASES = [
    *({"data": name} for name in ROWS),
    {"data": "chat", "assistant_only_loss": True},
    {"data": "chat pair", "assistant_only_loss": True},
    {"data": "strings", "completion_only_loss": False},
    {"data": "strings", "loss_type": "dft"},
    {"data": "strings", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    {"data": "strings", "max_length": 18},
    {"data": "text", "max_length": 12, "truncation_mode": "keep_end"},
    {"data": "text", "eos_token": "<s>"},
    {"data": "text", "model": "mixtral"},
    {"data": "text"} | PACKED,
    {"data": "strings"} | PACKED,
    {"data": "text"} | PACKED | {"packing_strategy": "bfd_split", "max_length": 16},
]


def build(library, folder: Path, plain: dict, case: dict):
    data, tokenizer = case.pop("data"), tiny_tokenizer()
    model, tokenizer.chat_template = AutoModelForCausalLM.from_pretrained(folder / case.pop("model", "llama")), MARKED
    if data == "tools":
        model = tiny_model(vocab_size=len(tokenizer := chat_tokenizer()))
    if data == "images":
        model, tokenizer = (
            kind.from_pretrained(folder / "sees") for kind in (AutoModelForImageTextToText, AutoProcessor)
        )
        # With a template that has no end-of-turn token, Umbel would add the EOS token, and TRL would not.
        tokenizer.chat_template = tokenizer.chat_template.replace("%} {% endfor", "%}</s>{% endfor")
    sizes = {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential", "learning_rate": 0.01}
    rows = Dataset.from_list(list(map(ROWS[data], WORDS)))
    return library.SFTTrainer(model, library.SFTConfig(**plain | sizes | case), None, rows, None, tokenizer)
