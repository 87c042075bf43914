"""Measure speculative decoding and the int8 KV cache on a real model.

`accepted` counts tokens per pass, and compares the ids with and without drafts. `speed` times the default against no
drafts. `int8` measures the log-probability gap after a long context.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from umbel.generation import Engine, Request, Sampling
from umbel.generation.engine.rows import Row
from umbel.generation.waves import cache_itemsize

# The number of prompts, of questions in each, and of completions of each, and the length limit
SHAPES = [(1, 8, 1, 640), (1, 8, 2, 640), (2, 1, 8, 192), (6, 1, 8, 48)]


def sample(engine: Engine, prompts: list[list[int]], group: int) -> list:
    with engine:
        futures = [engine.submit(Request(ids, group * n + i)) for n, ids in enumerate(prompts) for i in range(group)]
        return [future.result() for future in futures]


def as_prompts(tokenizer, texts: list[str]) -> list[list[int]]:
    chats = ([{"role": "user", "content": text}] for text in texts)
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


def accepted(model, tokenizer, texts: list[str]) -> None:
    prompts = as_prompts(tokenizer, texts[:6])
    for temperature in (1.0, 0.6):
        sampling = Sampling(256, (tokenizer.eos_token_id,), temperature)
        drafted = sample(engine := Engine(model, sampling, num_draft_tokens=4), prompts, 8)
        plain = sample(Engine(model, sampling, num_draft_tokens=0), prompts, 8)
        pairs = enumerate(zip(drafted, plain, strict=True))
        margins = [
            margin(model, prompts[n // 8], n, temperature, a.ids, b.ids) for n, (a, b) in pairs if a.ids != b.ids
        ]
        tokens, passes = engine.counts["tokens"], engine.counts["passes"]
        print(
            f"Temperature {temperature}: {tokens / passes:.2f} tokens per pass over {tokens:,} tokens. {len(margins)} "
            f"of {len(plain)} completions differ, by at most {max(margins, default=0):.1e} in cumulative probability.",
            flush=True,
        )


@torch.no_grad()
def margin(model, prompt: list[int], seed: int, temperature: float, first: tuple, second: tuple) -> float:
    """Return how far rounding must have moved the cumulative distribution where two completions first differ."""
    at = next(at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    logits = model(torch.tensor([[*prompt, *first[:at]]], device=model.device), logits_to_keep=1).logits[0, 0]
    ends = (logits.double() / temperature).softmax(-1).cumsum(-1)
    uniform = float(Row(prompt, seed, at + 1).uniform(at + 1)[at])
    return max(
        max(float(ends[token - 1]) - uniform, uniform - float(ends[token]), 0) for token in (first[at], second[at])
    )


def speed(model, tokenizer, texts: list[str]) -> None:
    proofs = [Engine(model, Sampling(1), num_draft_tokens=drafts).proof for drafts in (0, None)]
    for temperature in (1.0, 0.6):
        for count, questions, group, longest in SHAPES:
            sampling, seconds = Sampling(longest, (tokenizer.eos_token_id,), temperature), []
            chats = as_prompts(tokenizer, ["\n\n".join(texts[n * questions :][:questions]) for n in range(count)])
            for proof in proofs:
                began = time.perf_counter()
                completions = sample(engine := Engine(model, sampling, proof=proof), chats, group)
                seconds.append(time.perf_counter() - began)
            length = max(each.length for each in completions)
            print(
                f"Temperature {temperature}, {count} × {group} rows of up to {length} tokens: "
                f"{seconds[0]:.1f} s without drafts, and {seconds[0] / seconds[1]:.2f}× as fast by default, at "
                f"{engine.counts['tokens'] / engine.counts['passes']:.2f} tokens per pass.",
                flush=True,
            )


@torch.no_grad()
def int8(model, tokenizer, texts: list[str]) -> None:
    prompt = tokenizer.encode("\n\n".join(texts[:200]))[:1872]
    completions = sample(Engine(model, Sampling(128), kv_cache_dtype="int8"), [prompt], 3)
    gaps = []
    for each in completions:
        logits = model(torch.tensor([[*prompt, *each.ids[:-1]]], device=model.device), logits_to_keep=128).logits
        gaps.append(logits[0].float().log_softmax(-1)[range(128), each.ids].cpu() - torch.tensor(each.logprobs))
    print(f"The mean gap up to token {len(prompt) + 128:,} is {torch.cat(gaps).abs().mean():.4f} nats.", end=" ")
    print(f"The cache takes {cache_itemsize(model, model.dtype, True) / 2:.1%} of the bytes of bf16.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accepted", "speed", "int8"])
    parser.add_argument("questions", type=Path, help="a JSONL file whose rows have a `question`, such as GSM8K's")
    parser.add_argument("--skip", type=int, default=0, help="the number of rows to skip")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    texts = [json.loads(line)["question"] for line in options.questions.read_text().splitlines()[options.skip :]]
    globals()[options.measure](model, AutoTokenizer.from_pretrained(options.model), texts)


if __name__ == "__main__":
    main()
