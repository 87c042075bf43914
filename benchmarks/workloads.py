"""The benchmark's prompts and rewards. Both libraries get exactly these."""

import random
from dataclasses import dataclass

NAMES = ["Maya", "Tom", "Priya", "Omar", "Lena", "Carlos", "Yuki", "Sam"]
THINGS = ["apples", "pencils", "stickers", "marbles", "books", "shells"]


@dataclass(frozen=True)
class Workload:
    """32 completions a step, as 4 prompts × 8."""

    examples: int
    max_new_tokens: int
    flat_share: float = 0.0

    def rows(self, count: int) -> list[dict]:
        draw = random.Random(0)
        start = [{"role": "system", "content": "Solve the problem step by step, then state the final number."}]
        for _ in range(self.examples):
            question, solution = word_problem(draw)
            start += [{"role": "user", "content": question}, {"role": "assistant", "content": solution}]
        return [
            {
                "prompt": [*start, {"role": "user", "content": word_problem(draw)[0]}],
                "flat": number % 4 < 4 * self.flat_share,
            }
            for number in range(count)
        ]


WORKLOADS = {
    "few-shot": Workload(examples=2, max_new_tokens=64),
    "sparse": Workload(examples=2, max_new_tokens=64, flat_share=0.5),
    "long": Workload(examples=0, max_new_tokens=256),
}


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


def rewards(flat: list[bool]) -> list[float]:
    """Distinct within a group unless its row is flat, so that no other sample can be skipped."""
    return [0.0 if is_flat else float(place**2) for place, is_flat in enumerate(flat)]
