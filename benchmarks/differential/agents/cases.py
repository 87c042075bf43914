"""The test cases. The prompt is one word that tells the model what to do, as `tests.support.agents` describes."""

from dataclasses import dataclass, field, replace
from itertools import count


@dataclass(frozen=True)
class Case:
    """One comparison of the two libraries.

    Attributes:
        rows: The dataset. A string is a row's prompt, and a dict is a whole row.
        shows: Text that TRL's prompts or completions must contain, which confirms that the case tests what it should.
        keywords: Keyword arguments for the trainer.
        options: Options for the trainer's config.
        player: The name of the folder that holds the model and its tokenizer.
        differs: A description of how Umbel deliberately differs from TRL in this case.
        exempt: Prefixes of the names of the quantities that may differ.
    """

    rows: tuple[str | dict, ...] | None
    shows: str
    keywords: dict
    options: dict = field(default_factory=dict)
    player: str = "hermes"
    differs: str = ""
    exempt: tuple[str, ...] = ()


def documented(function):
    (argument,) = function.__annotations__.keys() - {"return"}
    function.__doc__ = f"A.\n\nArgs:\n    {argument}: A number."
    return function


def named(name, result=None, error=None):
    def tool(n: int) -> str:
        if error:
            raise error
        return result

    tool.__name__ = name
    return documented(tool)


def awaited(name):
    async def tool(n: int) -> str:
        return "later"

    tool.__name__ = name
    return documented(tool)


@documented
def peek(n: int) -> str:
    return f"v{n}"


@documented
async def add(n: int) -> int:
    return n + 10


@documented
def step(m: int) -> str:
    return "never"


@documented
async def hang(n: int) -> str:
    raise KeyError("late")


class Guessing:
    """An environment that replies "more" n % 3 times in its n-th episode.

    Its methods are deliberately not in alphabetical order.
    """

    episodes = count()

    def reset(self, **row):
        self.place, self.row, self.guesses = next(Guessing.episodes), row, 0

    @documented
    def quit(self, n: int) -> str:
        return f"bye {self.place}"

    @documented
    def guess(self, n: int) -> str:
        self.guesses += 1
        return "more" if self.guesses <= self.place % 3 else "over"

    @property
    def hidden(self) -> int:
        return 0

    def _private(self, n: int) -> int:
        return n


class Rewarding(Guessing):
    def get_reward(self):
        return self.guesses + self.place / 10


class Asking(Rewarding):
    """An environment whose `reset` returns the prompt's word, or the rest of that word."""

    def reset(self, **row):
        super().reset(**row)
        return row.get("rest") or ("guess", "quit")[self.place % 2]


class AskingInBlocks(Rewarding):
    def reset(self, **row):
        super().reset(**row)
        return [{"type": "text", "text": "ess"}]


class Awaiting:
    def reset(self, **row):
        self.place, self.row = next(Guessing.episodes), row

    @documented
    async def peek(self, n: int) -> str:
        return "v" * (1 + self.place)

    async def get_reward(self):
        return float(self.place**2)


def row(word: str, **columns) -> dict:
    return {"prompt": [{"role": "user", "content": word}], **columns}


def with_tools(words: str, shows: str, *tools, player: str = "hermes", **options) -> Case:
    """Return a case with stateless tools.

    Greedy completions of a prompt are then identical, so their gradients would cancel. With `delta=0.5`, only the
    negative advantages have a gradient.
    """
    return Case(tuple(words.split()), shows, {"tools": list(tools)}, {"delta": 0.5} | options, player)


def in_environment(rows, shows: str, factory, options=None, **keywords) -> Case:
    return Case(rows, shows, {"environment_factory": factory} | keywords, options or {})


def on_purpose(case: Case, differs: str, *exempt: str) -> Case:
    return replace(case, differs=differs, exempt=exempt)


ENDLESS, LONG = named("guess", "more"), named("huge", "x" * 300)
BLOCKS = [{"type": "text", "text": "one"}, {"type": "text", "text": " two"}]
BUDGETS = (20, 45, 70, 72, 100)  # a call has 45 tokens, and its result 26
TWO_KINDS = (row("guess", environment="game"), row("peek", environment="other"))

CASES = {
    "a plain tool": with_tools("peek hi", "'content': 'v", peek),
    "an async tool": with_tools("add hi", "'content': '1", add),
    "no call at all": with_tools("hi", "hello", peek),
    "two calls in a turn": with_tools("both peek", "'name': 'add', 'content'", peek, add),
    "an unknown tool": with_tools("quit peek", "not found", peek),
    "tools that raise": with_tools("fail hang", "late", named("fail", error=ValueError("it's off")), hang),
    "wrong arguments": with_tools("step peek", "unexpected keyword", step, peek),
    "results that are not text": with_tools("peek add", "{'a': 1}", named("peek", None), named("add", {"a": 1})),
    "an empty result": with_tools("peek", "'content': ''", named("peek", "")),
    "content blocks": with_tools("peek hi", "'text': ' two'", named("peek", BLOCKS)),
    **{
        f"{n} iterations": with_tools("guess peek hi", "guess", ENDLESS, peek, max_tool_calling_iterations=n)
        for n in (0, 1, 2)
    },
    "a result that is too long": with_tools("huge peek", "huge", LONG, peek),
    "the same, masking truncated ones": with_tools("huge peek", "huge", LONG, peek, mask_truncated_completions=True),
    "a result that fills the context": with_tools("huge", "huge", named("huge", "x" * 925), max_completion_length=1000),
    **{
        f"a budget of {n}": with_tools("guess peek hi", "hello", ENDLESS, peek, max_completion_length=n)
        for n in BUDGETS
    },
    "a truncated turn, masked": replace(
        with_tools("guess peek", "more", ENDLESS, peek, max_completion_length=100, mask_truncated_completions=True),
        exempt=("sequences",),  # TRL does not pass all of a masked completion to the model
    ),
    **{
        f"the loss {name}": with_tools("both peek hi", "hello", peek, add, loss_type=name)
        for name in ("grpo", "dr_grpo", "bnpo")
    },
    "the order of tools": with_tools("peek", "'content': 'v", step, peek, add),
    "whole schemas": with_tools("peek", "peek", step, peek, add, player="schemas", max_completion_length=8),
    "a thinking template": with_tools("peek", "reasoning_content", peek, player="qwen-xml"),
    "Llama's syntax": with_tools("peek", "'content': 'v", peek, player="llama"),
    "several rounds": in_environment(("guess", "quit"), "more", Guessing),
    "two steps, with a reference": in_environment(("guess", "quit"), "more", Guessing, {"max_steps": 2, "beta": 0.1}),
    "an environment beside tools": in_environment(("guess", "both"), "more", Guessing, tools=[peek, add]),
    "text from reset": in_environment((row("gu", rest="ess"), row("q", rest="uit")), "'guess'", Asking),
    "blocks from reset": in_environment(("gu",), "more", AskingInBlocks),
    "get_reward alone": in_environment(("guess", "quit"), "more", Rewarding, reward_funcs=None),
    "get_reward beside others": in_environment(("guess", "quit"), "more", Rewarding, {"reward_weights": [0.1]}),
    "async methods": in_environment(("peek",), "vvv", Awaiting),
    "a dict of factories": in_environment(TWO_KINDS, "vvv", {"game": Rewarding, "other": Awaiting}),
    "no prompt column": in_environment(({"rest": "guess"}, {"rest": "quit"}), "more", Asking),
    "no train_dataset": in_environment(None, "more", Asking),
    "evaluation": in_environment(("guess", "both"), "more", Rewarding, {"eval_strategy": "steps"}, tools=[peek, add]),
    "an async call before a plain one": on_purpose(
        with_tools("both", "later", awaited("peek"), named("add", "x")),
        "Results come in the order of their calls. TRL puts those of plain tools first.",
        *("messages", "ids", "sequences", "entropy", "update"),
    ),
    "a turn truncated just after its call": on_purpose(
        with_tools("guess", "tool_calls", ENDLESS, max_completion_length=44),
        "The call is not run. TRL runs it and discards the result.",
        "tools/call_frequency",
    ),
    "a result that takes all that is left": on_purpose(
        with_tools("guess", "more", ENDLESS, max_completion_length=71),
        "It is discarded, like a longer one. TRL keeps it, and counts the episode as truncated.",
        *("messages", "ids", "sequences", "completions/"),
    ),
    "a budget beyond the context": with_tools("peek", "", peek, max_completion_length=2000),
    "a template that rewrites thoughts": on_purpose(
        with_tools("peek", "", peek, player="thinking"), "It trains, where TRL refuses the template.", "error"
    ),
}
