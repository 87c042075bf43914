"""Teach SmolLM2-135M-Instruct to look a value up with a tool, in a few minutes on a laptop.

python examples/agent.py

A supervised warm-up on six other tools teaches it how to write a call. RL teaches it to answer from the result.
Success is measured at temperature 1, on guests and room numbers that training never sees.
"""

import random
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from umbel import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).with_name("agent_chat.jinja")  # the model's own has no syntax for tools
GUESTS = {
    "train": ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo"],
    "held_out": ["Maria", "Noah", "Olivia", "Peter", "Rosa", "Sam", "Tina", "Victor", "Wendy", "Yusuf", "Zoe", "Omar"],
}
ROOMS = {"train": [room for room in range(100, 1000) if room % 7], "held_out": range(105, 1000, 7)}
# For the warm-up: a request, a tool, its argument and value, and a reply. No tool here has anything to report.
ERRANDS = [
    ("Put on Imagine.", "play", "song", "Imagine", "Enjoy the music."),
    ("Can I have some soup?", "order", "food", "soup", "Your soup is on its way."),
    ("Get me a taxi to Oslo.", "book", "city", "Oslo", "A taxi will be here soon."),
    ("Is the door locked?", "lock", "thing", "door", "The door is locked now."),
    ("Make the wall green.", "paint", "colour", "green", "It is green."),
    ("We are out of milk.", "buy", "item", "milk", "I bought some milk."),
]


class Hotel:
    """Its public methods are the tools. Rooms are drawn anew at each reset, so there is nothing to learn by heart."""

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
    """1 if the episode ended with an answer in words, and its only number is the guest's room."""
    rewards = []
    for transcript, hotel, name in zip(transcripts, environments, guest, strict=True):
        answer = transcript.messages[-1]["content"]
        has_answered = transcript.ending == "answered" and "tool_call" not in answer  # a broken call stays as text
        rewards.append(float(has_answered and re.findall(r"\d+", answer) == [str(hotel.rooms[name])]))
    return rewards


def warm_up(model, tokenizer, steps: int = 6) -> None:
    """Show the model how to write a call, and that words follow the result."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(steps):
        for request, name, argument, value, reply in ERRANDS[step % 3 :: 3]:
            schema = {"name": name, "description": f"Takes the {argument}.", "parameters": {"properties": [argument]}}
            call = {"function": {"name": name, "arguments": {argument: value}}}
            messages = [
                {"role": "user", "content": request},
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": "ok"},
                {"role": "assistant", "content": reply},
            ]
            chat = tokenizer.apply_chat_template(
                messages, tools=[{"function": schema}], return_assistant_tokens_mask=True, return_tensors="pt"
            ).to(model.device)
            labels = chat["input_ids"].where(chat["assistant_masks"].bool(), -100)
            model(chat["input_ids"], labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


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
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(config.device)
    warm_up(model, tokenizer)
    trainer = trainer_of(model)
    warmed = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    trainer.save_model()
    print(f"\nHeld-out success: {before:.2f} before, {warmed:.2f} after the warm-up, {after:.2f} after RL.")


if __name__ == "__main__":
    main()
