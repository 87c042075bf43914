"""The benchmark's prompts and rewards. Both libraries get exactly these."""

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
    """A step has 32 completions in 4 batches of 8, or under SFT and DPO, `step_rows` rows.

    Attributes:
        examples: Worked problems before each question. They are the same in every prompt unless `own_examples`.
        flat_share: Of groups whose rewards are all equal.
        brief: A prompt of a few words in place of a word problem, so that there is next to nothing to share.
        pictures: A short question about a picture, for a model that reads images.
        tools: "plain" or "async", for episodes of several turns with a tool of that kind.
        step_rows: Pairs under DPO, and with `packing`, rows of up to `PACKED_TOKENS`.
        batch_size: Of both libraries.
        also_unpadded: TRL also runs with batches of one row, which spares it nearly all padding.
    """

    method: str = "GRPO"
    examples: int = 0
    max_new_tokens: int = 64
    group_size: int = 8
    flat_share: float = 0.0
    own_examples: bool = False
    brief: bool = False
    pictures: bool = False
    tools: str | None = None
    step_rows: int = COMPLETIONS
    batch_size: int = 8
    also_unpadded: bool = False
    packing: bool = False

    @property
    def is_supervised(self) -> bool:
        return self.method in ("SFT", "DPO")

    def rows(self, steps: int, gsm8k: str | None = None) -> list[dict]:
        draw, count = random.Random(0), steps * COMPLETIONS // self.group_size
        if self.method == "DPO":
            return [preference(draw) for _ in range(steps * self.step_rows)]
        if self.method == "SFT":  # about four fill a packed row, and those of the timed steps should be full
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
        if self.pictures:
            question = [turn("user", "Describe the shapes in this picture, and then count them.")]
            return [{"prompt": question, "image": picture(draw), "flat": False} for _ in range(count)]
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
    "SFT": Workload("SFT", step_rows=16, batch_size=4, also_unpadded=True),
    "SFT-packed": Workload("SFT", step_rows=4, batch_size=1, packing=True),
    "images": Workload(max_new_tokens=32, pictures=True),
    "agent": Workload(max_new_tokens=agent_workload.MOST_TOKENS, tools="plain"),
    "agent-async": Workload(max_new_tokens=agent_workload.MOST_TOKENS, tools="async"),
}


def turn(role: str, content: str) -> dict:
    return {"role": role, "content": content}


def picture(draw: random.Random) -> Image.Image:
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
    """A question and an answer about as long, and as varied in length, as GSM8K's."""
    questions, solutions = zip(*(word_problem(draw) for _ in range(draw.choice([1, 2, 2, 3, 4]))), strict=True)
    return " ".join(questions[: 1 + len(questions) // 4]), " ".join(solutions)


def preference(draw: random.Random) -> dict:
    """A prompt of 370 to 700 tokens with examples of its own, and replies of 25 to 75 with no start in common."""
    examples = worked_examples(draw, draw.randint(3, 6))
    (question, solution), (_, wrong) = word_problem(draw), word_problem(draw)
    guess = f"I would rather not work it out, but a fair guess for a market like that is {draw.randint(10, 200)}."
    replies = {"chosen": solution, "rejected": draw.choice([guess, f"Let me see. {wrong}", f"{guess} {wrong}"])}
    prompt = [SYSTEM, *examples, turn("user", question)]
    return {"prompt": prompt} | {side: [turn("assistant", text)] for side, text in replies.items()}


def demonstration(draw: random.Random) -> dict:
    """A chat of 120 to 400 tokens, most of them the reply's."""
    question, answer = several_problems(draw)
    more = [word_problem(draw)[1] for _ in range(draw.choice([0, 0, 1, 2]))]
    return {"prompt": [SYSTEM, turn("user", question)], "completion": [turn("assistant", " ".join([answer, *more]))]}


def read_gsm8k(path: str, count: int) -> list[tuple[str, str]]:
    return [(row["question"], row["answer"]) for row in map(json.loads, Path(path).read_text().splitlines()[:count])]


def rewards(flat: list[bool]) -> list[float]:
    """Distinct within a group unless its row is flat, so that no other sample can be skipped."""
    return [0.0 if is_flat else float(place**2) for place, is_flat in enumerate(flat)]
