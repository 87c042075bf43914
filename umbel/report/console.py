"""Completions as a table in the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from umbel.report.files import LoggedCompletion
from umbel.report.text import as_number, shorten, visible

_PROMPT_LIMIT, _COMPLETION_LIMIT = 600, 2000  # characters


def print_completions(title: str, completions: Sequence[LoggedCompletion]) -> None:
    console = Console()

    def cell(text: str) -> Text:  # rich reads markup in a string, but not in a `Text`
        return Text(visible(text).encode(console.encoding, "backslashreplace").decode(console.encoding))

    table = Table(title=cell(title), title_justify="left", show_lines=True, expand=True)
    table.add_column("Prompt", ratio=2, overflow="fold")
    table.add_column("Completion", ratio=3, overflow="fold")
    table.add_column("Scores", max_width=console.width // 3, overflow="fold")
    previous = None
    for one in completions:
        is_same = (one.prompt, one.images) == previous
        prompt = Text("(same)", "dim") if is_same else cell(shorten(one.prompt, _PROMPT_LIMIT))
        table.add_row(prompt, cell(shorten(one.completion, _COMPLETION_LIMIT)), cell(_scores(one)))
        previous = one.prompt, one.images
    console.print(table)


def _scores(one: LoggedCompletion) -> str:
    lines = []
    if one.reward is not None or one.rewards:
        lines.append(f"reward {as_number(one.reward)}")
        lines.extend(f"  {name} {as_number(value)}" for name, value in one.rewards.items())
    if one.reward is not None or one.advantage:
        lines.append(f"advantage {as_number(one.advantage)}")
    lines.append(f"length {one.length}" if one.finished else f"length {one.length}, cut short")
    return "\n".join(lines)
