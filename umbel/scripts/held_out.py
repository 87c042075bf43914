"""Evaluation during a training command: its default schedule, and the summary that compares start, best and end."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from umbel.report.text import aligned, as_number, visible
from umbel.scripts.parser import TrlParser

_INTERVAL = 0.2
_DEFAULTS = {
    "eval_strategy": "With an evaluation set, the default is 'steps', and `eval_steps` is then a fifth of the run.",
    "eval_on_start": "With an evaluation set, it is on unless `eval_strategy` is 'no' or `eval_delay` is set.",
}
# Whether higher is better, in the order in which metrics are preferred for choosing the best evaluation.
_MEASURES = {"eval_reward": True, "eval_minillm/reverse_kl": False, "eval_loss": False}
_ALSO_SHOWN = ("eval_mean_token_accuracy", "eval_rewards/accuracies", "eval_completions/mean_length")


class TrainingParser(TrlParser):
    """A parser whose defaults evaluate at the start and at intervals if the options name an evaluation set."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for action in self.options_named(_DEFAULTS):
            action.default, action.help = None, f"{action.help} {_DEFAULTS[action.dest]}"

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Fill in the schedule before the config is built, because the config checks other options against it."""
        given, unknown = super().parse_known_args(args, namespace)
        has_set = given.eval_dataset_name or given.test_split_size or given.do_eval or given.eval_on_start
        if given.eval_strategy is None:
            follows_saves = given.load_best_model_at_end and given.save_strategy in ("steps", "epoch")
            given.eval_strategy = "no" if not has_set else given.save_strategy if follows_saves else "steps"
            if given.eval_strategy == "steps" and not given.eval_steps:
                given.eval_steps = given.save_steps if follows_saves else _INTERVAL
        if given.eval_on_start is None:
            given.eval_on_start = given.eval_strategy != "no" and not given.eval_delay
        return given, unknown


class _StartOnce(TrainerCallback):
    """Skip `eval_on_start` in a resumed run whose checkpoint already holds an evaluation."""

    _is_skipping = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if args.eval_on_start and state.global_step and _evaluations(state):
            args.eval_on_start, self._is_skipping = False, True

    def on_epoch_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        if self._is_skipping:  # The run's record and its checkpoints should show the option as it was given.
            args.eval_on_start, self._is_skipping = True, False

    on_train_end = on_epoch_begin


def prepare_evaluating(trainer: Trainer) -> None:
    """Make a resumed run continue the schedule of evaluations. Call this before `train`."""
    trainer.add_callback(_StartOnce())
    logging.getLogger("transformers.trainer_utils").addFilter(_drop_false_mismatch)


def _drop_false_mismatch(record: logging.LogRecord) -> bool:
    """Keep Trainer from warning that a fractional `eval_steps` differs from the checkpoint's number of steps."""
    text, count = re.subn(r"\n\teval_steps: 0\.\d+ \(from args\).*", "", str(record.msg))
    if count:
        record.msg = text
    return not count or "\n" in text


def finish_evaluating(trainer: Trainer) -> None:
    """Evaluate the trained model unless the schedule has, and print the results. Every rank calls this."""
    if trainer.eval_dataset is None:
        return
    state = trainer.state
    holds_best = trainer.args.load_best_model_at_end and state.best_model_checkpoint
    if state.global_step not in _evaluations(state) and not holds_best:
        trainer.evaluate()
    if not (found := _evaluations(state)):  # A subclass's `evaluate` may log nothing.
        return
    trainer.log_metrics("eval", {name: value for name, value in found[max(found)].items() if name != "step"})
    if len(found) > 1 and trainer.is_world_process_zero():
        print(visible(_summary(found, trainer.args)))


def _evaluations(state: TrainerState) -> dict[int, dict[str, float]]:
    return {entry["step"]: entry for entry in state.log_history if "eval_runtime" in entry}


def _summary(found: Mapping[int, Mapping[str, float]], args: TrainingArguments) -> str:
    names = {name: None for entry in found.values() for name in entry}
    measures = {name: True for name in names if name.startswith("eval_pass@")} | _MEASURES
    if args.metric_for_best_model:
        chosen = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        measures = {chosen: True} | measures | {chosen: bool(args.greater_is_better)}
    if not (shown := [name for name in measures if name in names]):
        return ""
    measure, sign = shown[0], 1 if measures[shown[0]] else -1

    def merit(step: int) -> float:
        value = found[step].get(measure, math.nan)
        return -math.inf if math.isnan(value) else sign * value

    start, end = min(found), max(found)
    steps = start, max(sorted(found), key=merit), end
    shown += [name for name in _ALSO_SHOWN if name in names and name not in shown]
    rows = [[name, *(as_number(found[step].get(name)) for step in steps)] for name in shown]
    table = aligned([["", "first" if start else "start", "best", "end"], ["step", *map(str, steps)], *rows])
    title = f"Evaluations, of which the best has the {'highest' if sign > 0 else 'lowest'} {measure}:"
    warning = [f"The run ended with a worse {measure} than it had at step {start}."] * (merit(end) < merit(start))
    return "\n".join([title, *table, *warning])
