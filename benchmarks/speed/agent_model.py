"""Fine-tune a copy of a model to call the agent workloads' tool. The copy is made once, in the user's cache folder."""

import argparse
import hashlib
import os
import random
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed import agent_workload
from benchmarks.speed.agent_workload import CHAT_TEMPLATE, RESPONSE_TEMPLATE, SAMPLING, TURNS, Store, contents, question

MOST_STEPS, CLEAN_STEPS = 600, 24


def taught_copy(name: str, random_weights: bool) -> Path:
    sources = b"".join(Path(each).read_bytes() for each in (__file__, agent_workload.__file__))
    digest = hashlib.sha256(sources + f"{name} {random_weights}".encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "umbel", f"bench-agent-{digest}")
    if not folder.exists():
        print(f"Teaching {name} to call a tool, and keeping it in {folder} …", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
        if random_weights:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
        else:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        teach(model, tokenizer, 3e-3 if random_weights else 1e-4)
        for part in (model, tokenizer):
            part.save_pretrained(folder.with_suffix(".part"))
        folder.with_suffix(".part").rename(folder)
    return folder


def teach(model, tokenizer, rate: float) -> None:
    """Train until, in `CLEAN_STEPS` new episodes in a row, every wrong token is far below the min-p threshold."""
    draw, clean = random.Random(0), 0
    digits = torch.tensor(tokenizer.convert_tokens_to_ids(list("0123456789")))
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.8, 0.95), fused=True)
    for _ in range(MOST_STEPS):
        ids, places = episode(tokenizer, draw)
        logits = model(input_ids=ids[None], logits_to_keep=places - 1).logits[0]
        is_right = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids[places, None], True)
        is_right[:, digits] |= torch.isin(ids[places], digits)[:, None]  # so that digits stay equally likely
        rival = (logits.masked_fill(is_right, -torch.inf).amax(1) - logits.amax(1)).max().exp()
        clean = clean + 1 if rival < SAMPLING["min_p"] / 30 else 0
        if clean == CLEAN_STEPS:
            return
        torch.nn.functional.cross_entropy(logits, is_right / is_right.sum(1, keepdim=True)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    sys.exit(f"The model has not learned the call in {MOST_STEPS} steps.")


def episode(tokenizer, draw: random.Random) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the token ids of a random episode, and the positions of the tokens that the model writes."""
    messages, tool, places = question(draw), Store(0).tool(), []

    def ids(**options) -> list[int]:
        return tokenizer.apply_chat_template(messages, tools=[tool], return_dict=False, **options)

    for _ in range(TURNS):
        shelf, start = f"{draw.randrange(1000):03}", len(ids(add_generation_prompt=True))
        call = {"type": "function", "function": {"name": tool.__name__, "arguments": {"shelf": shelf}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        places += range(start, len(ids()) - 1)  # the template adds the last line break
        messages.append({"role": "tool", "name": tool.__name__, "content": contents(shelf)})
    return torch.tensor(ids()[: places[-1] + 1]), torch.tensor(places)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()
    print(taught_copy(options.model, options.random_weights))
