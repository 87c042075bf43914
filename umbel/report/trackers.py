"""Sending the run record and completions to the trackers, and rewards to a notebook's progress table."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.report.files import LoggedCompletion
from umbel.report.record import public_record
from umbel.report.text import as_number, as_text, visible

_LENGTH = "completions/mean_length"
_NOTEBOOK_COLUMNS = {"loss": "Training Loss", "reward": "Training Reward", _LENGTH: "Training Length"}


def send_record(trackers: Collection[str], record: Mapping[str, Any]) -> None:
    """Add the run record to the trackers' config, except for the options, which Trainer's callbacks already sent."""
    for tracker in _open(trackers):
        public = {name: each for name, each in public_record(record).items() if name not in ("options", "metrics")}
        tracker.config.update({"umbel_run": public}, allow_val_change=True)


def send_completions(
    trackers: Collection[str],
    step: int,
    split: str,
    completions: Sequence[LoggedCompletion],
    thumbnails: Mapping[str, Path] | None = None,
) -> bool:
    """Send a table of completions to each tracker that supports tables and has an open run.

    Return whether there was such a tracker.
    """
    if not (opened := list(_open(trackers))):
        return False
    rows = [_row(step, one) for one in completions]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    data = [[row.get(name) for name in columns] for row in rows]
    key = f"completions/{visible(split)}"[:100]  # wandb makes it part of a name of at most 128 characters
    # Trainer's callbacks use this axis too, so the trackers' own step counters are unaffected.
    axis = {"train/global_step": step}

    def table(tracker: Any) -> Any:
        if not thumbnails:
            return tracker.Table(columns=columns, data=data)
        images = {name: tracker.Image(str(path)) for name, path in thumbnails.items()}
        cells = ([images[name] for name in one.images] for one in completions)
        rows = [[*row, cell] for row, cell in zip(data, cells, strict=True)]
        return tracker.Table(columns=[*columns, "images"], data=rows)

    for tracker in opened:
        tracker.log({key: table(tracker), **axis})
    return True


def send_to_tensorboard(
    callbacks: Iterable[Any], step: int, split: str, completions: Sequence[LoggedCompletion]
) -> None:
    """Write completions as text through each of the trainer's callbacks that has a TensorBoard writer open."""
    for writer in filter(None, (getattr(callback, "tb_writer", None) for callback in callbacks)):
        # TensorBoard renders Markdown, which shows indented lines as they are.
        text = "    " + "\n\n".join(map(_text, completions)).replace("\n", "\n    ")
        writer.add_text(f"completions/{visible(split)}", text, step)
        writer.flush()


def show_in_notebook(callbacks: Iterable[Any], history: Sequence[Mapping[str, Any]], is_of_training: bool) -> None:
    """Add the reward and the completion length to the progress table that Trainer shows in a notebook.

    A table of steps gets a row for each training log. A table of epochs gets the latest values at each evaluation.
    """
    for tracker in filter(None, (getattr(callback, "training_tracker", None) for callback in callbacks)):
        columns, now = tracker.inner_table[0], history[-1]
        is_by_epoch = columns[0] == "Epoch"
        latest = next((entry for entry in reversed(history) if _LENGTH in entry), None)
        if latest is None or (is_of_training if is_by_epoch else latest is not now):
            continue
        # The first row must fill every column.
        row: dict[str, Any] = dict.fromkeys(columns if len(tracker.inner_table) == 1 else (), "No Log")
        row |= {title: latest[name] for name, title in _NOTEBOOK_COLUMNS.items() if name in latest}
        tracker.write_line(row | {columns[0]: int(now["epoch"]) if is_by_epoch else now["step"]})
        tracker.display()


def _text(one: LoggedCompletion) -> str:
    scores = {"reward": one.reward, **{f"rewards/{name}": value for name, value in one.rewards.items()}}
    numbers = ", ".join(f"{name} {as_number(value)}" for name, value in (scores | {"advantage": one.advantage}).items())
    heading = f"Group {one.group}, row {one.row}: {numbers}, length {one.length}{', truncated' * (not one.finished)}"
    parts = (heading, f"Prompt: {one.prompt}", f"Completion: {one.completion}")
    return visible("\n".join(part.replace("\n", "\n  ") for part in parts))


def _open(trackers: Collection[str]) -> Iterator[Any]:
    """Yield the module of each of these trackers that has a run open."""
    if "wandb" in trackers:
        import wandb

        if wandb.run is not None:
            yield wandb
    if "trackio" in trackers:
        import trackio

        if trackio.context_vars.current_run.get() is not None:
            yield trackio


def _row(step: int, one: LoggedCompletion) -> dict[str, Any]:
    """Return a table row. User-defined fields become text, because trackers require one type per column."""
    row = {
        "step": step,
        "group": one.group,
        "row": one.row,
        "prompt": visible(one.prompt),
        "completion": visible(one.completion),
        "reward": one.reward,
        **{f"rewards/{name}": value for name, value in one.rewards.items()},
        "advantage": one.advantage,
        "finished": one.finished,
        "length": one.length,
        **{f"columns/{name}": as_text(value) for name, value in one.columns.items()},
        **{f"extras/{name}": as_text(value) for name, value in one.extras.items()},
    }
    if one.transcript:
        row |= {"ending": one.transcript["ending"], "error": visible(one.transcript["error"] or "")}
    return {visible(name): value for name, value in row.items()}
