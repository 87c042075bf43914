"""Printing completions as a table in the terminal."""

from collections.abc import Callable, Sequence
from functools import partial

from rich.console import Console, Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from umbel.report.files import LoggedCompletion
from umbel.report.text import as_number, both_ends, shorten, visible
from umbel.report.transcripts import LoggedTranscript, body, heading, why_it_ended

_PROMPT_LIMIT, _COMPLETION_LIMIT, _MESSAGE_LIMIT = 600, 2000, 600  # characters
_MAX_MESSAGES = 20


def inert_text(console: Console, text: str, style: str = "") -> Text:
    """Return `text` in a form that prints literally. rich reads markup in a string, but not in a `Text`."""
    return Text(visible(text).encode(console.encoding, "backslashreplace").decode(console.encoding), style)


def print_completions(title: str, completions: Sequence[LoggedCompletion]) -> None:
    console = Console()
    cell = partial(inert_text, console)
    table = Table(title=cell(title), title_justify="left", show_lines=True, expand=True)
    table.add_column("Prompt", ratio=2, overflow="fold")
    table.add_column("Completion", ratio=3, overflow="fold")
    table.add_column("Scores", max_width=console.width // 3, overflow="fold")
    previous = None
    for one in completions:
        is_same = (one.prompt, one.images) == previous
        prompt = Text("(same)", "dim") if is_same else cell(shorten(one.prompt, _PROMPT_LIMIT))
        reply = _turns(one.transcript, cell) if one.transcript else cell(shorten(one.completion, _COMPLETION_LIMIT))
        table.add_row(prompt, reply, cell(_scores(one)))
        previous = one.prompt, one.images
    console.print(table)


def _turns(transcript: LoggedTranscript, cell: Callable[[str, str], Text]) -> Group:
    messages = transcript["messages"]
    shown = both_ends(messages, _MAX_MESSAGES)
    parts: list[Text | Padding] = []
    for position, message in enumerate(shown):
        if len(shown) < len(messages) and position == len(shown) // 2:
            parts.append(cell(f"[... {len(messages) - len(shown):,} messages ...]", "dim"))
        parts.append(cell(heading(message), "bold" if message["role"] == "assistant" else "bold cyan"))
        if text := shorten(body(message), _MESSAGE_LIMIT):
            parts.append(Padding.indent(cell(text, ""), 2))
    style = "red" if transcript["ending"] == "crashed" else "dim"
    return Group(*parts, cell(shorten(why_it_ended(transcript), _MESSAGE_LIMIT), style))


def _scores(one: LoggedCompletion) -> str:
    lines = []
    if one.reward is not None or one.rewards:
        lines.append(f"reward {as_number(one.reward)}")
        lines.extend(f"  {name} {as_number(value)}" for name, value in one.rewards.items())
    if one.reward is not None or one.advantage:
        lines.append(f"advantage {as_number(one.advantage)}")
    lines.append(f"length {one.length}" if one.finished else f"length {one.length}, truncated")
    return "\n".join(lines)
