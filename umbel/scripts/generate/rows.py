"""Turning a group of rewarded samples into the rows that `umbel generate` writes."""

import math
from collections.abc import Iterator
from typing import Any

from umbel.data.messages import is_conversation
from umbel.data.reader import LAYOUT_COLUMNS
from umbel.data.replies import reply_for_rewards
from umbel.rollouts.groups import SampleInfo
from umbel.rollouts.metrics import tallies
from umbel.rollouts.rollouts import Rollouts
from umbel.scripts.generate.options import GenerateArguments
from umbel.types import Sample

Row = dict[str, Any]

# A trainer would read these source columns instead of the new completion, or the new columns would replace them.
_RENAMED = {*LAYOUT_COLUMNS, "input_ids", "labels", "label", "completion", "chosen", "rejected"} - {"tools"}
_RENAMED |= {"row", "reward", "rewards", "finished", "passed", "pass_rate", "chosen_reward", "rejected_reward"}


def output_rows(
    source: Row, infos: list[SampleInfo], samples: list[Sample], run: GenerateArguments, rollouts: Rollouts
) -> Iterator[Row]:
    """Yield the rows to write for one `source` row and its group."""
    args, names = rollouts.args, rollouts.task.rewards.names

    def pass_rate(members: list[SampleInfo], size: int) -> float | None:
        tally = next(iter(tallies([members], size, args, names).values()), None) if args.pass_k else None
        return tally.pass_at(1) if tally else None

    rate, ends = pass_rate(infos, args.eval_group_size), run.pass_rate_range
    if ends and (rate is None or not ends[0] - 1e-9 <= rate <= ends[1] + 1e-9):
        return
    if run.keep == "rows":
        yield {**source, "pass_rate": rate}
        return

    rows: list[Row] = []
    for info, sample in zip(infos, samples, strict=True):
        if sample.has_crashed:
            continue
        row = {f"source_{name}" if name in _RENAMED else name: cell for name, cell in source.items()}
        row |= _exchange(sample, rollouts) | {"row": sample.prompt.index}
        row["finished"] = sample.completion.finished and not sample.has_failed
        if names:
            rewards = (None if math.isnan(each) else each for each in sample.rewards)
            row |= {"reward": sample.reward, "rewards": dict(zip(names, rewards, strict=True))}
        if args.pass_k:
            row |= {"passed": row["finished"] and pass_rate([info], 1) == 1, "pass_rate": rate}
        rows.append(row)
    if run.keep == "all":
        yield from rows
        return

    # Training on a truncated completion would teach the model to stop in the middle of a reply.
    ranked = sorted(
        (row for row in rows if row["finished"] and row["reward"] is not None), key=lambda row: -row["reward"]
    )
    if run.keep == "passed":
        yield from (row for row in ranked if row["passed"])
    elif run.keep == "best":
        yield from ranked[: run.num_best or 1]
    elif ranked := [row for row in ranked if row["prompt"] == ranked[0]["prompt"]]:
        best, worst = ranked[0], ranked[-1]
        if best["reward"] > worst["reward"]:
            own = ("completion", "reward", "rewards", "finished", "passed")
            sides = {"chosen": best["completion"], "rejected": worst["completion"]}
            sides |= {"chosen_reward": best["reward"], "rejected_reward": worst["reward"]}
            yield {name: cell for name, cell in best.items() if name not in own} | sides


def _exchange(sample: Sample, rollouts: Rollouts) -> Row:
    """Return the sample's prompt and completion, with the tools and template options that the policy saw."""
    prompt, args = sample.prompt.row["prompt"], rollouts.args
    if is_conversation(prompt) and prompt[-1]["role"] == "assistant" and sample.transcript is None:
        prompt = prompt[:-1]  # The completion begins with this prefill.
    row = {"prompt": prompt, "completion": reply_for_rewards(rollouts.learner.models.tokenizer, sample)}
    if sample.transcript and sample.transcript.tools:
        row["tools"] = sample.transcript.tools
    if args.chat_template_kwargs and not sample.prompt.row.get("chat_template_kwargs"):
        row["chat_template_kwargs"] = args.chat_template_kwargs
    return row
