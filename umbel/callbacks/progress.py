"""`RichProgressCallback`, which prints the metrics as a table."""

from typing import Any

from rich.columns import Columns
from rich.console import Console
from rich.panel import Panel
from transformers import PrinterCallback, ProgressCallback

from umbel.learning.learner import Learner
from umbel.report.console import inert_text
from umbel.report.text import as_number
from umbel.trainers.base.callbacks import AttachedCallback


class RichProgressCallback(AttachedCallback, ProgressCallback):
    """A replacement for the trainer's progress display, which prints each log as a Rich panel above the bar."""

    def attach(self, trainer: Any, learner: Learner) -> None:
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [each for each in callbacks if type(each) not in (ProgressCallback, PrinterCallback)]

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not state.is_world_process_zero or not logs:
            return
        console = Console()
        lines = (f"{name} {as_number(each) if isinstance(each, float) else each}" for name, each in logs.items())
        cells = Columns([inert_text(console, line) for line in lines], padding=(0, 3))
        with console.capture() as output:
            console.print(Panel(cells, title=f"Step {state.global_step}", title_align="left"))
        # The bar's own `write` draws the bar again below the text.
        (print if self.training_bar is None else self.training_bar.write)(output.get(), end="")
