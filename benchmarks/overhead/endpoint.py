"""Measure the time that the harness endpoint adds to a turn, and count the episodes lost under a limit on open files.

A turn's added time is its round trip, as the client sees it, less the time that the sampler took.
"""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from unittest.mock import patch

import aiohttp
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from umbel import GRPOConfig, GRPOTrainer
from umbel.episodes.driver import Driver
from umbel.utils.calls import lasting_loop

TOKENIZER, EPISODES, TURNS, FILES = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 4, 1024
ROUTES = {"Chat completions": "chat/completions", "Responses": "responses", "Messages": "v1/messages"}
QUESTION = {"role": "user", "content": "Think it through, and say what comes next. " * 5}


def request_for(route: str, history: list[dict]) -> dict:
    return (
        {"input": history, "max_output_tokens": 2} if route == "responses" else {"messages": history, "max_tokens": 2}
    )


def reply_in(response: dict) -> list[dict]:
    return response.get("output") or [response["choices"][0]["message"] if "choices" in response else response]


class Player:
    """A harness that times its turns, and counts the episodes that are in flight."""

    def __init__(self) -> None:
        self.start("")

    def start(self, route: str) -> None:
        self.route, self.round_trips, self.counts = route, [], Counter()

    async def play(self, row, base_url):
        counts, history = self.counts, []
        counts["running"] += 1
        counts["most"] = max(counts["most"], counts["running"])
        try:
            async with aiohttp.ClientSession(raise_for_status=True) as session:
                for _ in range(TURNS):
                    history.append(QUESTION)
                    began = time.perf_counter()
                    async with session.post(f"{base_url}/{self.route}", json=request_for(self.route, history)) as reply:
                        history += reply_in(await reply.json())
                    self.round_trips.append(time.perf_counter() - began)
        finally:
            counts["running"] -= 1
        counts["finished"] += 1
        return 0.0


def endpoint_cpu_seconds() -> float:
    """Return the CPU time of the thread that runs the endpoint and the episodes."""

    async def clock() -> float:
        return time.thread_time()

    return asyncio.run_coroutine_threadsafe(clock(), lasting_loop("episodes")).result()


def measure(concurrency: int | None, episodes: int) -> None:
    """Print a row of the table for each API."""
    tokenizer, player, sampling, sample = AutoTokenizer.from_pretrained(TOKENIZER), Player(), [], Driver.sample

    async def timed_sample(self, request):
        began = time.perf_counter()
        completion = await sample(self, request)
        sampling.append(time.perf_counter() - began)
        return completion

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    rows = [{"number": number} for number in range(episodes // 8)]
    with tempfile.TemporaryDirectory() as folder, patch.object(Driver, "sample", timed_sample):
        options = {"use_cpu": True, "bf16": False, "save_strategy": "no", "max_steps": 1, "disable_tqdm": True}
        config = GRPOConfig(
            folder,
            num_generations=8,
            per_device_train_batch_size=episodes,
            max_completion_length=1024,
            harness_concurrency=concurrency,
            **options,
        )
        trainer = GRPOTrainer(model, None, config, rows, processing_class=tokenizer, harness=player.play)
        for name, route in ROUTES.items():
            player.start(route)
            sampling.clear()
            cpu = endpoint_cpu_seconds()
            trainer.train()
            cpu = (endpoint_cpu_seconds() - cpu) / len(sampling)
            added = statistics.mean(player.round_trips) - statistics.mean(sampling)
            lost = episodes - player.counts["finished"]
            cells = [name, episodes, player.counts["most"], lost, f"{1e3 * cpu:.1f}", f"{1e3 * added:.1f}"]
            print(f"\nRESULT {json.dumps(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    if job := parser.parse_args().job:
        torch.set_num_threads(1)
        hard = FILES if job["is_hard"] else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, hard))
        for concurrency in job["concurrencies"]:
            measure(concurrency, 64 if concurrency == 1 else EPISODES)
        return
    print("| Limit | API | Episodes | In flight | Lost | Endpoint CPU time per turn (ms) | Added time per turn (ms) |")
    print("|---" * 7 + "|")
    # A process that has lowered its hard limit cannot raise it again, so each limit gets its own process.
    for is_hard, concurrencies in ((True, [1, None, 240]), (False, [None])):
        job = json.dumps({"is_hard": is_hard, "concurrencies": concurrencies})
        output = subprocess.check_output([sys.executable, "-m", __spec__.name, "--job", job], text=True)
        for part in output.split("\nRESULT ")[1:]:
            cells = [f"{FILES} {'hard' if is_hard else 'soft'}", *json.loads(part.splitlines()[0])]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
