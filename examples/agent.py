"""Teach SmolLM2-135M-Instruct to look up a value with a tool. This takes a few minutes on a laptop.

python examples/agent.py

A short supervised warm-up on six other tools teaches the model to write a tool call. GRPO then teaches it to answer
from the tool's result. Success is measured at temperature 1, on guests and room numbers that are not in the training
data.
"""

import random
import re
from pathlib import Path

from transformers import AutoTokenizer

from umbel import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).with_name("agent_chat.jinja")  # the model's own template does not support tools
GUESTS = {
    "train": ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo"],
    "held_out": ["Maria", "Noah", "Olivia", "Peter", "Rosa", "Sam", "Tina", "Victor", "Wendy", "Yusuf", "Zoe", "Omar"],
}
ROOMS = {"train": [room for room in range(100, 1000) if room % 7], "held_out": range(105, 1000, 7)}
# The warm-up data, as (request, tool, argument, value, reply). These tools only return "ok", so the warm-up does not
# teach the model to use a result.
ERRANDS = [
    ("Put on Imagine.", "play", "song", "Imagine", "Enjoy the music."),
    ("Can I have some soup?", "order", "food", "soup", "Your soup is on its way."),
    ("Get me a taxi to Oslo.", "book", "city", "Oslo", "A taxi will be here soon."),
    ("Is the door locked?", "lock", "thing", "door", "The door is locked now."),
    ("Make the wall green.", "paint", "colour", "green", "It is green."),
    ("We are out of milk.", "buy", "item", "milk", "I bought some milk."),
]


class Hotel:
    """An environment whose public methods are tools. Each reset assigns new rooms, so they cannot be memorized."""

    def reset(self, split: str, seed: int) -> None:
        draw = random.Random(seed)
        self.rooms = {guest: draw.choice(ROOMS[split]) for guest in GUESTS[split]}

    def find(self, guest: str) -> str:
        """Finds a guest's room.

        Args:
            guest: A first name.
        """
        return str(self.rooms.get(guest, "No such guest."))


def guest_rows(split: str, count: int) -> list[dict]:
    return [
        {"prompt": [{"role": "user", "content": f"Which room is {guest} in?"}], "guest": guest, "split": split}
        for guest in (GUESTS[split] * count)[:count]
    ]


def correct(transcripts, environments, guest, **_):
    """Return 1 for each episode that ends with a text answer whose only number is the guest's room, and 0 otherwise."""
    rewards = []
    for transcript, hotel, name in zip(transcripts, environments, guest, strict=True):
        answer = transcript.messages[-1]["content"]
        has_answered = transcript.ending == "answered" and "tool_call" not in answer  # a malformed call stays text
        rewards.append(float(has_answered and re.findall(r"\d+", answer) == [str(hotel.rooms[name])]))
    return rewards


def transcript(request: str, name: str, argument: str, value: str, reply: str) -> dict:
    schema = {"name": name, "description": f"Takes the {argument}.", "parameters": {"properties": [argument]}}
    messages = [
        {"role": "user", "content": request},
        {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {argument: value}}}]},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": reply},
    ]
    return {"messages": messages, "tools": [{"function": schema}]}


def warmed_up(tokenizer):
    """Return the model after SFT on a few transcripts, which show how to call a tool and then reply in words."""
    config = SFTConfig(
        output_dir="outputs/agent-warm-up",
        assistant_only_loss=True,
        per_device_train_batch_size=2,
        num_train_epochs=2,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        save_strategy="no",
        gradient_checkpointing=False,
    )
    rows = [transcript(*errand) for errand in ERRANDS]
    trainer = SFTTrainer(MODEL, config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    return trainer.model


def main() -> None:
    config = GRPOConfig(
        output_dir="outputs/agent",
        per_device_train_batch_size=32,  # 4 hotels × 8 episodes
        per_device_eval_batch_size=96,
        num_generations_eval=1,  # a group shares a seed, and each held-out episode should have its own hotel
        max_tool_calling_iterations=1,
        max_turn_length=40,
        max_completion_length=96,
        learning_rate=3e-5,
        max_steps=12,
        logging_steps=3,
        log_completions=True,
        num_completions_to_print=1,
        save_strategy="no",
        gradient_checkpointing=False,
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE.read_text()

    def trainer_of(model) -> GRPOTrainer:
        rows = guest_rows("train", 48), guest_rows("held_out", 96)
        return GRPOTrainer(model, correct, config, *rows, tokenizer, environment_factory=Hotel)

    before = trainer_of(MODEL).evaluate()["eval_reward"]
    trainer = trainer_of(warmed_up(tokenizer))
    warmed = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    trainer.save_model()
    print(f"\nHeld-out success: {before:.2f} before, {warmed:.2f} after the warm-up, {after:.2f} after RL.")


if __name__ == "__main__":
    main()
