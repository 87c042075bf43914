"""A tiny model that has learnt to call tools, the games that it plays, and an oracle for episodes."""

import hashlib
import random
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_model

from tests.support.chats import chat_tokenizer
from tests.support.models import allowed_ids, flat, naive_scores, relative_error, tiny_model
from tests.support.training import make_trainer, samples_of, update
from umbel import ToolResult

NAMES = ("peek", "add", "guess", "hang", "fail", "quit", "huge", "step")
PLAYER = Path(__file__).with_name("player.safetensors")
SIZE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "max_position_embeddings": 1024}


def asking(*words):
    """Rows for `player`."""
    return [{"prompt": [{"role": "user", "content": word}], "number": number} for number, word in enumerate(words)]


def chat_model(family="hermes", name="llama", **overrides):
    tokenizer = chat_tokenizer(family)
    return tiny_model(name, **{"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} | overrides)


def player():
    """Under the "hermes" template, at a low temperature and whatever tools are on offer, it acts on the user's word.

    For one of `NAMES` it calls that tool with an `n` of 1, 2 or 3, and for "both" it calls `peek` and `add`. It calls
    again for as long as the result is "more", and then says "ok". To "hi" it says "hello".
    """
    model = chat_model(initializer_range=0.05, **SIZE)
    load_model(model, _stored_player())
    return model


def language_of(tokenizer):
    """A digest of what `player` has learnt to read and write."""
    return hashlib.sha256(repr([tokenizer.chat_template, sorted(tokenizer.get_vocab().items())]).encode()).hexdigest()


@cache
def _stored_player():
    with safe_open(PLAYER, "pt") as file:
        is_current = file.metadata()["language"] == language_of(chat_tokenizer())
    assert is_current, "The template or the vocabulary has changed. Run `python -m tests.support.train_player`."
    return PLAYER


def peek(n: int) -> str:
    """A.

    Args:
        n: A place.
    """
    return f"v{n}"


async def add(n: int) -> int:
    """A.

    Args:
        n: A number.
    """
    return n + 10


def tool(name, function, returns=None):
    """`function(n)` as a tool that `player` knows. It may be async."""
    function.__name__, function.__doc__ = name, peek.__doc__
    function.__annotations__ = {"n": int} | ({"return": returns} if returns else {})
    return function


class Guessing:
    """A secret from the global generator. It says "more" until it is guessed, at most twice."""

    def reset(self, **row):
        self.secret, self.guesses = random.randint(1, 3), []

    def guess(self, n: int) -> str:
        """A.

        Args:
            n: A guess.
        """
        self.guesses.append(n)
        return "more" if n != self.secret and len(self.guesses) < 3 else "over"

    def get_reward(self):
        return (self.guesses[-1:] == [self.secret]) + sum(self.guesses) / 10


class Scoring:
    """Rewards each guess, and ends the episode at a 3 or after three."""

    def reset(self, seed):
        self.count = 0

    def guess(self, n: int) -> ToolResult:
        """A.

        Args:
            n: A guess.
        """
        self.count += 1
        return ToolResult("more", reward=n / 2, done=n == 3 or self.count == 3)


class Talking:
    """A plain-text environment that any model can play. A reply decides its reward, and whether there is another."""

    def reset(self, seed):
        self.steps = 0
        return f"task {seed % 100}", {}

    def step(self, action):
        self.steps += 1
        number = sum(action.encode(errors="replace"))
        return f"seen {number % 10}", number % 7 / 4, self.steps > number % 4, False, {}


def talking(family="hermes"):
    """The options with which a random model's turns are short."""
    stops = [chat_tokenizer(family).eos_token_id, *range(150, 200)]
    return {"generation_kwargs": {"eos_token_id": stops}, "max_completion_length": 200}


def by_argument(completions, **_):
    calls = ([call for message in messages for call in message.get("tool_calls", ())] for messages in completions)
    return [float(sum(call["function"]["arguments"]["n"] for call in each)) for each in calls]


def agent_trainer(rows=None, rewards=None, model=None, family="hermes", extra=None, **options):
    """A `make_trainer` whose model is `player`. The keywords of agents go to the trainer."""
    keywords = {name: options.pop(name) for name in ("tools", "environment_factory", "harness") if name in options}
    if model is None:
        # A rate at which one update is far above rounding. It spoils the model for a second step.
        rate = 1.0 if options.get("max_steps", 1) == 1 else 0.003
        defaults = {"temperature": 0.4, "generation_kwargs": None, "max_completion_length": 400, "learning_rate": rate}
        options = defaults | options
    keywords |= {"processing_class": chat_tokenizer(family)} | (extra or {})
    return make_trainer(model=model or player(), rewards=rewards, rows=rows, extra=keywords, **options)


def played(*args, **options):
    """The samples of one step, and the trainer."""
    trainer = agent_trainer(*args, **options)
    trainer.train()
    return samples_of(trainer.rollouts[0]), trainer


def assert_one_step_matches(trainer, advantage_of=None, prompt_of=lambda ids, _: ids, tolerance=1e-4):
    """The default loss of one on-policy step, with each turn scored on its own after all that it read."""
    model, args, terms, tokens = trainer.start, trainer.args, [], 0
    for group in trainer.rollouts[0]:
        rewards = torch.tensor([each.reward for each in group.samples if each.reward is not None], dtype=torch.float64)
        for sample in (each for each in group.samples if each.transcript.ending != "crashed"):
            for number, (before, written) in enumerate(turn_ids(sample)):
                deviation = rewards.std().nan_to_num() + 1e-4
                centred = advantage_of(group, sample, number) if advantage_of else sample.reward - rewards.mean()
                turn = sample.transcript.turns[number]
                allowed = allowed_ids(sample.completion)[turn.start : turn.stop]
                logprobs, _ = naive_scores(model, prompt_of(before, number), written, args.temperature, allowed)
                terms.append(logprobs.sum() * centred / deviation)
                tokens += len(written)
    gradient = flat(torch.autograd.grad(sum(terms) / tokens, list(model.parameters())))
    assert relative_error(update(trainer.model, model), args.learning_rate * gradient) < tolerance


def turn_ids(sample):
    """For each turn, the ids that it read and those that it wrote."""
    starts = [(0, sample.prompt.ids), *((fork.start, tuple(fork.prompt.tolist())) for fork in sample.forks)]
    for turn in sample.transcript.turns:
        start, prompt = next(each for each in reversed(starts) if each[0] <= turn.start)
        yield prompt + sample.completion.ids[start : turn.start], sample.completion.ids[turn.start : turn.stop]
