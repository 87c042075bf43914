"""The prompts and rewards of the speed benchmark. Both libraries get exactly the same ones."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.speed import agent_workload

NAMES = ["Maya", "Tom", "Priya", "Omar", "Lena", "Carlos", "Yuki", "Sam"]
THINGS = ["apples", "pencils", "stickers", "marbles", "books", "shells"]
SYSTEM = {"role": "system", "content": "Solve the problem step by step, then state the final number."}
COMPLETIONS = 32  # in a step
PACKED_TOKENS = 1024


@dataclass(frozen=True)
class Workload:
    """The shape of one optimizer step: 32 completions in 4 batches of 8, or `step_rows` rows if nothing is sampled.

    Attributes:
        examples: The number of worked problems before each question. All prompts share the same ones, unless
            `own_examples` is set. A pair has its own, and this many more than usual.
        flat_share: The fraction of zero-variance groups, in which all rewards are equal.
        brief: Whether a prompt is a few words instead of a word problem, which leaves almost no prefix to share.
        images: Whether a prompt is a short question about an image, for a vision-language model.
        tools: "plain" or "async" for multi-turn episodes with a synchronous or an async tool.
        step_rows: The number of rows in a step. It counts pairs in DPO and for a reward model, and with `packing` it
            counts entries of up to `PACKED_TOKENS` tokens.
        batch_size: The `per_device_train_batch_size` of both libraries.
        also_unpadded: Whether TRL also runs with a batch size of 1, which avoids nearly all of its padding.
    """

    method: str = "GRPO"
    examples: int = 0
    max_new_tokens: int = 64
    group_size: int = 8
    flat_share: float = 0.0
    own_examples: bool = False
    brief: bool = False
    images: bool = False
    tools: str | None = None
    step_rows: int = COMPLETIONS
    batch_size: int = 8
    also_unpadded: bool = False
    packing: bool = False

    @property
    def is_supervised(self) -> bool:
        return self.method in ("SFT", "DPO", "Reward")

    def rows(self, steps: int, gsm8k: str | None = None) -> list[dict]:
        draw, count = random.Random(0), steps * COMPLETIONS // self.group_size
        if self.method in ("DPO", "Reward"):
            return [preference(draw, self.examples) for _ in range(steps * self.step_rows)]
        if self.method == "SFT":  # about four rows fill a packed entry, and every timed entry should be full
            return [demonstration(draw) for _ in range(steps * self.step_rows * (6 if self.packing else 1))]
        if self.method == "KTO":
            problems = read_gsm8k(gsm8k, count) if gsm8k else [several_problems(draw) for _ in range(count)]
            return [
                {
                    "prompt": [SYSTEM, turn("user", question)],
                    "completion": [turn("assistant", answer)],
                    "label": bool(n % 2),
                }
                for n, (question, answer) in enumerate(problems)
            ]
        if self.images:
            question = [turn("user", "Describe the shapes in this picture, and then count them.")]
            return [{"prompt": question, "image": random_image(draw), "flat": False} for _ in range(count)]
        if self.tools:
            return [{"prompt": agent_workload.question(draw), "flat": False} for _ in range(count)]
        if self.brief:
            stories = (f"Tell a story about {draw.choice(NAMES)}'s {draw.choice(THINGS)}." for _ in range(count))
            return [{"prompt": [turn("system", "Write."), turn("user", story)], "flat": False} for story in stories]
        common = worked_examples(draw, self.examples)
        return [
            {
                "prompt": [
                    SYSTEM,
                    *(worked_examples(draw, self.examples) if self.own_examples else common),
                    turn("user", word_problem(draw)[0]),
                ],
                "flat": number % 4 < 4 * self.flat_share,
            }
            for number in range(count)
        ]


WORKLOADS = {
    "few-shot": Workload(examples=2),
    "sparse": Workload(examples=2, flat_share=0.5),
    "long": Workload(max_new_tokens=256),
    "MiniLLM": Workload("MiniLLM", group_size=4, flat_share=1.0),
    "KTO": Workload("KTO", group_size=1),
    "DPO": Workload("DPO", step_rows=8, batch_size=2, also_unpadded=True),
    "reward": Workload("Reward", examples=2, step_rows=8, batch_size=2, also_unpadded=True),
    "SFT": Workload("SFT", step_rows=16, batch_size=4, also_unpadded=True),
    "SFT-packed": Workload("SFT", step_rows=4, batch_size=1, packing=True),
    "images": Workload(max_new_tokens=32, images=True),
    "agent": Workload(max_new_tokens=agent_workload.MOST_TOKENS, tools="plain"),
    "agent-async": Workload(max_new_tokens=agent_workload.MOST_TOKENS, tools="async"),
}


def turn(role: str, content: str) -> dict:
    return {"role": role, "content": content}


def random_image(draw: random.Random) -> Image.Image:
    image = Image.new("RGB", (512, 512), "white")
    for _ in range(draw.randint(2, 6)):
        left, top = draw.randrange(400), draw.randrange(400)
        ImageDraw.Draw(image).ellipse((left, top, left + 100, top + 100), fill=tuple(draw.choices(range(200), k=3)))
    return image


def word_problem(draw: random.Random) -> tuple[str, str]:
    name, things = draw.choice(NAMES), draw.choice(THINGS)
    boxes, each, given = draw.randint(3, 9), draw.randint(12, 30), draw.randint(10, 35)
    question = (
        f"{name} buys {boxes} boxes of {things} at the market, and each box holds {each} {things}. On the way home, "
        f"{name} gives {given} of them to a friend. How many {things} does {name} have left?"
    )
    total = boxes * each
    solution = (
        f"At first {name} has {boxes} * {each} = {total} {things}. After giving some to the friend, "
        f"{total} - {given} = {total - given} are left. The answer is {total - given}."
    )
    return question, solution


def worked_examples(draw: random.Random, count: int) -> list[dict]:
    problems = [word_problem(draw) for _ in range(count)]
    return [each for question, solution in problems for each in (turn("user", question), turn("assistant", solution))]


def several_problems(draw: random.Random) -> tuple[str, str]:
    """Return a question and an answer whose lengths are distributed roughly like GSM8K's."""
    questions, solutions = zip(*(word_problem(draw) for _ in range(draw.choice([1, 2, 2, 3, 4]))), strict=True)
    return " ".join(questions[: 1 + len(questions) // 4]), " ".join(solutions)


def preference(draw: random.Random, more_examples: int = 0) -> dict:
    """Return a DPO row with a prompt of 370 to 700 tokens, and two replies of 25 to 75 that start differently.

    Each of `more_examples` adds about 100 tokens to the prompt.
    """
    examples = worked_examples(draw, draw.randint(3, 6) + more_examples)
    (question, solution), (_, wrong) = word_problem(draw), word_problem(draw)
    guess = f"I would rather not work it out, but a fair guess for a market like that is {draw.randint(10, 200)}."
    replies = {"chosen": solution, "rejected": draw.choice([guess, f"Let me see. {wrong}", f"{guess} {wrong}"])}
    prompt = [SYSTEM, *examples, turn("user", question)]
    return {"prompt": prompt} | {side: [turn("assistant", text)] for side, text in replies.items()}


def demonstration(draw: random.Random) -> dict:
    """Return an SFT row of 120 to 400 tokens, most of which are in the reply."""
    question, answer = several_problems(draw)
    more = [word_problem(draw)[1] for _ in range(draw.choice([0, 0, 1, 2]))]
    return {"prompt": [SYSTEM, turn("user", question)], "completion": [turn("assistant", " ".join([answer, *more]))]}


def read_gsm8k(path: str, count: int) -> list[tuple[str, str]]:
    return [(row["question"], row["answer"]) for row in map(json.loads, Path(path).read_text().splitlines()[:count])]


def rewards(flat: list[bool]) -> list[float]:
    """Return rewards that differ within each group, so that only rows marked `flat` have samples to skip."""
    return [0.0 if is_flat else float(place**2) for place, is_flat in enumerate(flat)]
