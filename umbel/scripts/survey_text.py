"""Formatting encoded rows and dataset summaries for the terminal."""

from collections.abc import Iterator
from itertools import groupby
from statistics import median
from typing import Any

import numpy as np
from rich.text import Text

from umbel.data.encoder import LABEL
from umbel.data.survey import Survey
from umbel.report.text import shorten, visible
from umbel.types import Sample, Sequence

_LONGEST_RUN, _MAX_SEQUENCES, _BINS, _BAR, _EXAMPLES = 2000, 6, 8, 40, 5
_MEANINGS = {
    "truncated": "longer than the length limit",
    "left out": "longer than the length limit",
    "empty": "nothing is left to learn from",
    "incomplete": "the chat template leaves out a part",
    "duplicated": "the same tokens as an earlier row",
}


def row_text(index: int, samples: list[Sample], survey: Survey) -> Text:
    """Format each sequence of a row, with its targets between « and », and in color if the terminal supports it."""
    text = Text()
    for sample in samples:
        names = (
            {True: ", desirable", False: ", undesirable"}
            if len(samples) == 1
            else {True: ", chosen", False: ", rejected"}
        )
        sequences = sample.sequences
        for number, sequence in enumerate(sequences[:_MAX_SEQUENCES], start=1):
            part = f", sequence {number} of {len(sequences)}" if len(sequences) > 1 else ""
            counts = f"{sequence.length:,} tokens" + f", {int(sequence.loss_mask.sum()):,} targets" * bool(
                sample.completion.length
            )
            outcome = "" if sample.completion.finished else f", {survey.outcome}"
            text.append(f"Row {index}{names.get(sample.extras.get(LABEL), '')}{part}: {counts}{outcome}\n", "bold")  # type: ignore[arg-type]
            text.append("  ")
            for run, is_target in _runs(sequence, survey.encoder.tokenizer):
                # The indent keeps a row's text from being mistaken for a heading.
                shown = visible(shorten(run, _LONGEST_RUN)).replace("\n", "\n  ")
                text.append(f"«{shown}»" if is_target else shown, "green" if is_target else "")
            text.append("\n\n")
    return text


def summary(survey: Survey, total: int | None) -> str:
    """Format the full summary. `total` is the number of rows in the dataset, if that is known."""
    count = len(survey.lengths)
    lines = [
        ("Rows", f"{count:,}" if count == total else f"the first {count:,}" + (f" of {total:,}" if total else "")),
        ("Layout", _layouts(survey)),
        ("Ignored columns", _ignored(survey) or "none"),
        ("Tokens", f"{_lengths(survey)}" + (f"; {survey.targets:,} targets in all" if survey.limit else "")),
    ]
    for kind, rows in survey.rows.items():
        examples = ", ".join(map(str, rows[:_EXAMPLES])) + ", …" * (len(rows) > _EXAMPLES)
        details = f" ({_MEANINGS[kind]}): row{'s' * (len(rows) > 1)} {examples}" if rows else ""
        lines.append((kind.capitalize(), f"{len(rows) / count:.1%}{details}"))
    table = [f"{name:<16} {value}" for name, value in lines]
    return visible("\n".join([*table, "", "Rows by token count", *_histogram(survey.lengths)]))


def short_summary(survey: Survey, total: int | None) -> str:
    """Format the summary that precedes training. `total` is the number of rows, or None for a stream."""
    count, size = len(survey.lengths), "a stream" if total is None else f"{total:,} row{'s' * (total != 1)}"
    shares = ", ".join(f"{len(rows) / count:.0%} {kind}" for kind, rows in survey.rows.items() if rows)
    lines = [
        f"Data: {size}, read as {_layouts(survey)}."
        + (f" Ignored columns: {_ignored(survey)}." if survey.ignored else ""),
        f"Tokens in {'a row' if count == total else f'a sample of {count} rows'}: {_lengths(survey)}."
        + (f" Rows: {shares}." if shares else "")
        + " `umbel data` shows the rows as they are trained.",
    ]
    return visible("\n".join(lines))


def _runs(sequence: Sequence, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """Yield the text of each run of target or non-target tokens. Image tokens are counted instead of decoded."""
    ids = np.concatenate([sequence.prompt, sequence.completion])
    kinds = np.concatenate([np.zeros(len(sequence.prompt), dtype=int), sequence.loss_mask])
    for span in sequence.images:
        kinds[span.start : span.stop][span.ids == span.token] = 2
    start = 0
    for kind, run in groupby(kinds.tolist()):
        part = ids[start : start + len(list(run))].tolist()
        start += len(part)
        if kind == 2:
            yield f"[{len(part)} image tokens]", False
        else:
            # SentencePiece would drop the space at the start of a run that is decoded alone.
            lead = ids[max(start - len(part) - 1, 0) : start - len(part)].tolist()
            before, whole = (tokenizer.decode(each, clean_up_tokenization_spaces=False) for each in (lead, lead + part))
            yield whole[len(before) :] if whole.startswith(before) else tokenizer.decode(part), bool(kind)


def _layouts(survey: Survey) -> str:
    shares = survey.layouts.most_common()
    return shares[0][0] if len(shares) == 1 else ", ".join(f"{name} ({count:,})" for name, count in shares)


def _ignored(survey: Survey) -> str:
    names = shorten(", ".join(map(repr, survey.ignored)), 400)
    return names + " (reward functions still get them)" * (
        bool(names) and not survey.limit and survey.encoder.keep_columns
    )


def _lengths(survey: Survey) -> str:
    return f"at least {min(survey.lengths):,}, median {median(survey.lengths):,.0f}, at most {max(survey.lengths):,}"


def _histogram(lengths: list[int]) -> Iterator[str]:
    low, width = min(lengths), (max(lengths) - min(lengths)) // _BINS + 1
    counts = np.bincount((np.array(lengths) - low) // width)
    for number, count in enumerate(counts.tolist()):
        start, bar = low + number * width, "#" * int(np.ceil(_BAR * count / counts.max()))
        yield f"  {start:>7,} to {start + width - 1:<7,} {bar:<{_BAR}} {count:,}"
