"""Writing a self-contained HTML report on one or more runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from umbel.report.curves import chart_sections, collect_curves
from umbel.report.extremes import collect_extremes, completion_logs
from umbel.report.files import METRICS_FILE, read_completions, read_metrics
from umbel.report.overview import as_duration, differences, run_overview
from umbel.report.text import visible
from umbel.report.thumbnails import page_thumbnails
from umbel.utils.files import write_atomically


def write_report(runs: Sequence[Path], output: Path) -> None:
    """Write an HTML page that compares `runs`. Each is the `output_dir` of a run that has logged at least once."""
    if not runs:
        raise ValueError("There is no run to report on. Give the `output_dir` of at least one.")
    for run in runs:
        _require_metrics(Path(run))
    folders = list(dict.fromkeys(Path(os.path.abspath(run)) for run in runs))
    logs = completion_logs([collect_extremes(read_completions(folder)) for folder in folders])
    curves, overviews = [], []
    for folder in folders:
        lines = list(read_metrics(folder))
        curves.append(collect_curves(lines))
        overviews.append(run_overview(folder, lines, curves[-1]))
    data = {
        "runs": _names(folders),
        "sections": chart_sections(curves),
        "logs": logs,
        "thumbnails": page_thumbnails(folders, logs),
    }
    has_sampled = bool(logs) or any("completions/mean_length" in each for each in curves)
    templates = Environment(loader=PackageLoader("umbel.report", "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html").render(
        data=data,
        has_sampled=has_sampled,
        runs=list(zip(_names(folders), overviews, strict=True)),
        differences=differences([each.record for each in overviews if each.record]),
        as_duration=as_duration,
    )
    try:
        write_atomically(Path(output), page)
    except OSError as error:
        if error.strerror is None:  # the message already says what to do
            raise
        raise OSError(f"The report cannot be written to {output}: {error.strerror}. Choose another file.") from error


def _require_metrics(run: Path) -> None:
    if not run.is_dir():
        raise NotADirectoryError(f"{visible(str(run))} is not a folder. Give the `output_dir` of a run.")
    if next(read_metrics(run), None) is None:
        raise ValueError(
            f"{visible(str(run))} has no {METRICS_FILE} written by Umbel. Give the `output_dir` of a run, not "
            "one of its checkpoints, and wait until it has trained for `logging_steps` steps."
        )


def _names(folders: Sequence[Path]) -> list[str]:
    """Return each folder's name, or the paths below their common parent if two folders have the same name."""
    if len({folder.name for folder in folders}) == len(folders):
        return [visible(folder.name) for folder in folders]
    common = os.path.commonpath([folder.parent for folder in folders])
    return [visible(str(folder.relative_to(common))) for folder in folders]
