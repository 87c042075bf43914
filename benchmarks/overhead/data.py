"""Measure the cost of turning rows into tokens: reading files, packing, and scaling to ten times the input.

No model runs. Each time is the best of three runs. Memory is the peak that tracemalloc reports, which covers Python
objects and arrays.
"""

import asyncio
import json
import random
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from umbel import Completion, Prompt, SFTConfig
from umbel.data import read_rows
from umbel.data.encoder import Encoder
from umbel.data.reader import Reader
from umbel.episodes.chat import Chat
from umbel.episodes.episode import Episode
from umbel.episodes.rules import Rules
from umbel.learning.models import Models
from umbel.modeling.vision import Vision
from umbel.trainers.sft.entries import Entries
from umbel.utils.distributed import Ranks

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = "the a heron counts seven stones beside river while evening light falls over 12 quiet fields".split()  # noqa: SIM905
DRAW = random.Random(0)


def words(count: int) -> str:
    return " ".join(DRAW.choices(WORDS, k=count))


def chat(turns: int, length: int = 60) -> list[dict[str, Any]]:
    return [{"role": role, "content": words(length)} for _ in range(turns) for role in ("user", "assistant")]


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def reading(folder: Path) -> None:
    print("Reading JSONL, as a multiple of the time of json.loads on each line")
    files = {
        "100,000 short prompts": [{"prompt": words(8), "solution": "3"} for _ in range(100_000)],
        "10,000 chats of 8 messages": [{"messages": chat(4)} for _ in range(10_000)],
        "200 documents of 100 kB": [{"text": "\n".join(words(17) for _ in range(1000))} for _ in range(200)],
    }
    for name, rows in files.items():
        (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        plain = seconds(lambda: list(map(json.loads, path.read_text().splitlines())))
        print(f"  {name:<32} {seconds(partial(read_rows, path)) / plain:.2f}×")


def pack(models: Models, rows: list[Any], folder: Path, **options: Any) -> int | None:
    args = SFTConfig(folder, use_cpu=True, bf16=False, packing=True, **options)
    return Entries(models, args).source(rows, Ranks()).batches_per_epoch


def packing(models: Models, folder: Path) -> None:
    print("Packing 2,000 rows, in ms per row beyond tokenizing them with transformers")
    tokenizer, chats = models.tokenizer, [chat(1) for _ in range(2000)]
    cases = {
        "texts": ([{"text": words(120)} for _ in chats], {}),
        "prompts and completions": ([{"prompt": words(60), "completion": f" {words(60)}"} for _ in chats], {}),
        "chats": ([{"messages": each} for each in chats], {}),
        "chats, assistant only": ([{"messages": each} for each in chats], {"assistant_only_loss": True}),
        "chats of 4 turns, assistant only": ([{"messages": chat(4, 15)} for _ in chats], {"assistant_only_loss": True}),
    }

    def tokenize(rows: list[Any]) -> None:
        for row in rows:
            tokenizer.apply_chat_template(row["messages"]) if "messages" in row else tokenizer("".join(row.values()))

    for name, (rows, options) in cases.items():
        whole, plain = seconds(partial(pack, models, rows, folder, **options)), seconds(partial(tokenize, rows))
        print(f"  {name:<32} {(whole - plain) / 2:.3f} (tokenizing takes {plain / 2:.3f})")


def play(episode_chat: Chat, observations: list[Any]) -> None:
    """Play an episode in which the policy always gives the same reply."""
    limits = dict.fromkeys(Rules.__dataclass_fields__) | {"history": "auto", "episode_tokens": 2**30}
    episode = Episode(Prompt([0]), episode_chat, Rules(**limits), False)  # type: ignore[arg-type]
    reply = Completion([*episode_chat.tokenizer.encode(words(30)), episode_chat.format.stop_ids[0]])

    async def draw(_: Any) -> Completion:
        return reply

    async def converse() -> None:
        episode.draw, context = draw, episode.begin(chat(1)[:1])
        for observation in observations:
            context = episode.extend((await episode.reply(context)).after, [{"role": "user", "content": observation}])  # type: ignore[arg-type]

    asyncio.run(converse())
    episode.sample()


def scaling(models: Models, folder: Path) -> None:
    print("Ten times the work, as a multiple of the time and of the memory")
    processor = AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False, size={"longest_edge": 512})
    token = processor.tokenizer.convert_tokens_to_ids("<image>")

    def encoder(has_images: bool, goal: Any) -> Encoder:
        parts = {"processor": processor, "vision": Vision(processor, token)} if has_images else {}
        reader = Reader(goal, assistant_only=goal == "imitation")
        return Encoder(processor.tokenizer if has_images else models.tokenizer, reader, **parts)

    def screens(count: int) -> list[Any]:
        return [
            [{"type": "image", "image": Image.new("RGB", (640, 480), (n % 256, n // 256, 0))}] for n in range(count)
        ]

    def with_screens(count: int) -> list[Any]:
        return [
            each | {"content": screen} if n % 2 == 0 else each
            for screen in screens(count)
            for n, each in enumerate(chat(1))
        ]

    sft, seeing_sft, agent, seeing_agent = (
        encoder(each, goal) for goal in ("imitation", "prompts") for each in (False, True)
    )
    cases: dict[str, tuple[int, Callable[[int], Callable[[], object]]]] = {
        "rows in SFT's packing": (
            500,
            lambda n: partial(pack, models, [{"messages": chat(1)} for _ in range(n)], folder),
        ),
        "turns in SFT": (50, lambda n: partial(sft.row_samples, {"messages": chat(n)}, 0)),
        "screenshots in SFT": (10, lambda n: partial(seeing_sft.row_samples, {"messages": with_screens(n)}, 0)),
        "turns in an episode": (50, lambda n: partial(play, Chat(agent), [words(60) for _ in range(n)])),
        "screenshots in an episode": (10, lambda n: partial(play, Chat(seeing_agent), screens(n))),
    }
    for name, (count, work) in cases.items():
        few, many = work(count), work(10 * count)
        times, peaks = (seconds(few), seconds(many)), (peak_bytes(few), peak_bytes(many))
        (few_seconds, many_seconds), (few_bytes, many_bytes) = times, peaks
        time_part = f"{many_seconds / few_seconds:.1f}× of {few_seconds:.3f} s"
        print(f"  {f'{count} {name}':<32} {time_part}, {many_bytes / few_bytes:.1f}× of {few_bytes / 2**20:.1f} MiB")


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        args = SFTConfig(folder, use_cpu=True, bf16=False)
        models = Models.load(TEXT_MODEL, args, AutoTokenizer.from_pretrained(TEXT_MODEL), loads_weights=False)
        reading(folder)
        packing(models, folder)
        scaling(models, folder)


if __name__ == "__main__":
    main()
