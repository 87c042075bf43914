"""The health check, which scans a run's metrics for signs that the model is not learning, or learns the wrong thing."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from umbel.report.text import as_number, visible

RECENT_STEPS = 10

_NEARLY_ALL, _MOST, _MANY, _SOME = 0.9, 0.5, 0.25, 0.05
_COLLAPSED_SHARE, _COLLAPSED_NATS = 0.25, 0.3
_DIVERGED = 3  # as a multiple of the first loss
_LARGE_GAP, _NOTABLE_GAP = 0.25, 0.03  # nats per token; bf16 alone gives about 0.01

Entry = tuple[int, Mapping[str, Any]]  # a log's step, and its metrics


class Finding(NamedTuple):
    """One problem that the health check found. `kind` stays the same while the numbers in `text` change."""

    kind: str
    text: str


@dataclass(frozen=True)
class _Window:
    """Consecutive log entries, each with the number of steps that it covers."""

    logs: list[tuple[int, Mapping[str, Any]]]

    @property
    def steps(self) -> int:
        return sum(steps for steps, _ in self.logs)

    def values(self, name: str) -> list[float]:
        return [metrics[name] for _, metrics in self.logs if _is_number(metrics.get(name))]

    def mean(self, name: str) -> float:
        """Return the step-weighted mean of a metric, or NaN, which fails every comparison, if it was not logged."""
        known = [(steps, metrics[name]) for steps, metrics in self.logs if _is_number(metrics.get(name))]
        return sum(steps * value for steps, value in known) / sum(steps for steps, _ in known) if known else math.nan

    def between(self, prefix: str, suffix: str) -> list[str]:
        names = dict.fromkeys(name for _, metrics in self.logs for name in metrics)
        return [name[len(prefix) : -len(suffix)] for name in names if name.startswith(prefix) and name.endswith(suffix)]


def check_health(history: Sequence[Entry], options: Mapping[str, Any]) -> list[Finding]:
    """Return the problems found in the last ten or more steps of a run with these options."""
    logs, last_step = [], 0
    for step, metrics in history:
        if "step_time" in metrics and step > last_step:
            logs.append((step - last_step, metrics))
            last_step = step
    recent = _Window(_first_steps(logs[::-1])[::-1])
    first = _Window(_first_steps(logs[: len(logs) - len(recent.logs)] or logs[: len(logs) // 2]))
    checks: list[Callable[..., Iterator[Finding]]] = [_signal, _rewards, _truncation, _episodes, _drift]
    return [Finding(kind, visible(text)) for check in checks for kind, text in check(recent, first, options) if logs]


def health_summary(history: Sequence[Entry], findings: Sequence[Finding], has_finished: bool = True) -> str:
    logs = [(step, metrics) for step, metrics in history if "step_time" in metrics]
    steps = logs[-1][0] if logs else 0
    trend = ""
    for name in ("reward", "loss"):
        if not trend and (values := _Window(logs).values(name)):
            course = f"went from {as_number(values[0])} to" if len(values) > 1 else "was"
            trend = f" The {name} {course} {as_number(values[-1])}."
    count = f"{len(findings)} problem{'s' * (len(findings) > 1)}" if findings else "no problem"
    verdict = f"{count} found" if has_finished else f"the run stopped before its end, with {count} in its metrics"
    lines = [f"Health check after {steps} step{'s' * (steps != 1)}: {verdict}.{trend}"]
    return "\n".join([*lines, *(f"- {finding.text}" for finding in findings)])


def _signal(recent: _Window, first: _Window, options: Mapping[str, Any]) -> Iterator[Finding]:
    share, span = recent.mean("zero_gradient_ratio"), f"the last {recent.steps} step{'s' * (recent.steps > 1)}"
    if skipped := recent.values("skipped_steps"):
        yield Finding(
            "not finite",
            f"The gradient was not finite in {skipped[-1]:g} steps, which were skipped. Lower `learning_rate`, and "
            "check any loss or reward of your own for NaN and infinity.",
        )
    loss, before = recent.mean("loss"), min(first.values("loss")[:1], default=math.nan)
    # Skip trainers that sample, because a policy gradient loss can take any value, even a negative one.
    if not recent.values("completions/clipped_ratio") and before > 0 and loss > _DIVERGED * max(before, 1):
        yield Finding(
            "diverged",
            f"The loss has risen from {as_number(before)} to {as_number(loss)}, so training has diverged. Lower "
            "`learning_rate`, and start again or resume from an earlier checkpoint.",
        )
    rates = recent.values("learning_rate")
    if rates and not any(rates) and (recent.steps == len(recent.logs) or options.get("learning_rate") == 0):
        yield Finding(
            "no gradient",
            f"The learning rate was 0 in {span}, so the model learned nothing. Check `learning_rate` and "
            "`warmup_steps`.",
        )
    elif cause := _cause_of_no_signal(recent, first, options):
        yield Finding(cause.kind, f"In {span}, there was almost nothing to learn from. {cause.text}")
    elif share >= _NEARLY_ALL:
        yield Finding(
            "no gradient",
            f"The gradient was 0 in {share:.0%} of {span}, so the model learned almost nothing. Check that the rows "
            "have targets, and that any loss or `select_samples` of your own leaves something to train on.",
        )
    elif _wastes_prompts(recent, options):
        yield Finding(
            "wasted prompts",
            f"In {span}, {recent.mean('frac_reward_zero_std'):.0%} of the groups had zero variance, so they were "
            "sampled but gave no gradient. Unless the task is nearly solved, "
            + ("" if options.get("adaptive_prompts") else "set `adaptive_prompts=True`, and ")
            + "name a `difficulty_column` if the run is shorter than a few epochs.",
        )


def _has_teacher(options: Mapping[str, Any]) -> bool:
    """Return whether the run is a distillation, which learns from its teacher regardless of the rewards."""
    return "teacher_model_init_kwargs" in options


def _wastes_prompts(recent: _Window, options: Mapping[str, Any]) -> bool:
    is_idle = recent.mean("prompts/skipped_ratio") < _SOME and not options.get("difficulty_column")
    could_select = (options.get("adaptive_prompts") is False or is_idle) and (options.get("num_generations") or 1) > 1
    is_judged = could_select and recent.steps >= RECENT_STEPS and not _has_teacher(options)
    return is_judged and recent.mean("frac_reward_zero_std") > _MOST


def _cause_of_no_signal(recent: _Window, first: _Window, options: Mapping[str, Any]) -> Finding | None:
    clipped, reward = recent.mean("completions/clipped_ratio"), recent.mean("reward")
    if options.get("mask_truncated_completions") and clipped >= _NEARLY_ALL:
        return Finding(
            "masked",
            f"{clipped:.0%} of the completions were truncated, and `mask_truncated_completions` removes those from the "
            "loss. Raise `max_completion_length`, or turn that option off.",
        )
    if recent.mean("rewards/unscored_ratio") >= _NEARLY_ALL or recent.mean("episodes/ended/crashed") >= _NEARLY_ALL:
        return Finding("no reward", "Almost no completion got a reward. Fix the failures or the missing rewards below.")
    compares = (options.get("num_generations") or 1) > 1 and "reward_threshold" not in options
    has_zero_variance = recent.mean("frac_reward_zero_std") >= _NEARLY_ALL and not _has_teacher(options)
    if not (compares and has_zero_variance and recent.values("reward")):
        return None
    if recent.mean("reward_std") > _MANY * max(abs(reward), 1):
        return Finding(
            "zero variance",
            "Rewards differed between prompts, but the completions of a prompt got the same reward. Raise "
            "`temperature` or `num_generations`, or choose prompts that the model solves only sometimes, for example "
            "with `adaptive_prompts`.",
        )
    seen = f"Nearly every completion got the same reward, about {as_number(reward)}"
    names = recent.between("rewards/", "/mean")
    if len(names) > 1 and reward > 0 and (dead := [name for name in names if recent.mean(f"rewards/{name}/mean") == 0]):
        return Finding(
            "dead",
            f"{seen}, and the reward `{dead[0]}` was always 0. Unless 0 is its best value, try easier prompts, a "
            "reward for partial progress, or SFT first, and check that function on some completions.",
        )
    if reward > first.mean("reward") + _SOME or (reward >= _NEARLY_ALL and not reward < first.mean("reward") - _SOME):
        return Finding(
            "saturated",
            f"{seen}, so the reward is saturated. Either the task is solved and needs harder prompts, or the model has "
            "found a way to hack the reward. Read some completions, with `log_completions=True`.",
        )
    remedy = (
        f"{clipped:.0%} of them were truncated, so try a larger `max_completion_length`"
        if clipped >= _MOST
        else "Try easier prompts, a reward for partial progress, or SFT first"
    )
    return Finding("dead", f"{seen}. {remedy}. Check the reward function on some completions as well.")


def _rewards(recent: _Window, _: _Window, options: Mapping[str, Any]) -> Iterator[Finding]:
    names = recent.between("rewards/", "/std")
    is_judged = len(names) > 1 and recent.steps >= RECENT_STEPS and recent.mean("frac_reward_zero_std") < _NEARLY_ALL
    for name in names if is_judged else ():
        # A format reward that has reached 1 is the usual state of a healthy run.
        if not any(recent.values(f"rewards/{name}/std")) and recent.mean(f"rewards/{name}/mean") != 1:
            yield Finding(
                f"constant {name}",
                f"The reward `{name}` was {as_number(recent.mean(f'rewards/{name}/mean'))} for every completion, so "
                "only the other rewards train the model. If that is not its best value, check it on some completions.",
            )
    for name in recent.between("rewards/", "/failed_ratio"):
        if (share := recent.mean(f"rewards/{name}/failed_ratio")) >= _SOME:
            yield Finding(
                f"failing {name}",
                f"The reward `{name}` failed on {share:.0%} of the completions. Fix the error in the log, or raise "
                "`reward_retries` or `reward_timeout`.",
            )
    if (share := recent.mean("rewards/unscored_ratio")) >= _SOME:
        yield Finding(
            "unscored",
            f"No reward function returned a number for {share:.0%} of the completions, so those were not trained on. "
            "Make sure that some function applies to each row.",
        )


def _truncation(recent: _Window, _: _Window, options: Mapping[str, Any]) -> Iterator[Finding]:
    is_saturated = recent.mean("frac_reward_zero_std") >= _NEARLY_ALL and recent.mean("reward") >= _NEARLY_ALL
    if (share := recent.mean("completions/clipped_ratio")) >= _MANY:
        remedy = (
            "The reward does not notice that, so check it."
            if is_saturated
            else "Raise that limit, or check that the model writes its stop token."
        )
        length = options.get("max_completion_length")
        yield Finding(
            "truncated", f"{share:.0%} of the completions were truncated at `max_completion_length={length}`. {remedy}"
        )
    if (share := recent.mean("rows/empty_ratio")) > 0:
        yield Finding(
            "empty rows",
            f"{share:.1%} of the rows had no training signal: `max_length` truncated all their targets, or both sides "
            "of a pair were the same. Raise `max_length`, and run `umbel data` to see those rows.",
        )
    elif (share := recent.mean("rows/cut_ratio")) >= _MANY:
        yield Finding(
            "truncated rows",
            f"{share:.0%} of the rows were truncated at `max_length={options.get('max_length')}`. Raise it, or the "
            "model will seldom see how a reply ends.",
        )


def _episodes(recent: _Window, _: _Window, options: Mapping[str, Any]) -> Iterator[Finding]:
    if (share := recent.mean("tools/dropped_ratio")) >= _SOME:
        yield Finding(
            "dropped results",
            f"{share:.0%} of the tool results did not fit in their episode's token budget, so the model never read "
            "them. Raise `max_completion_length`, or shorten them with `max_tool_result_length`.",
        )
    if (share := recent.mean("episodes/policy_error_ratio")) >= _MANY:
        yield Finding(
            "policy errors",
            f"{share:.0%} of the episodes ended in an error after the policy's reply, and were penalized. Read the "
            "error in the log. If it is not the policy's fault, fix it, or raise `EnvironmentCrashError`.",
        )
    if (share := recent.mean("episodes/ended/crashed")) >= _SOME:
        yield Finding(
            "crashed",
            f"{share:.0%} of the episodes crashed for a reason outside the policy, and were not trained on. The log "
            "has the error.",
        )


def _drift(recent: _Window, first: _Window, options: Mapping[str, Any]) -> Iterator[Finding]:
    name = "sampling/surprisal" if recent.values("sampling/surprisal") else "entropy"
    entropy, before = recent.mean(name), first.mean(name)
    if recent.values("completions/clipped_ratio") and entropy < min(_COLLAPSED_SHARE * before, _COLLAPSED_NATS):
        yield Finding(
            "entropy",
            f"The entropy has collapsed from {before:.2g} to {entropy:.2g} nats per token, so the model hardly "
            "explores. Unless the task is solved, lower `learning_rate`, or raise `entropy_coef`, `epsilon_high` or "
            "`beta`.",
        )
    gap, before = (each.mean("sampling/sampling_logp_difference/mean") for each in (recent, first))
    if gap > _LARGE_GAP or (gap > _NOTABLE_GAP and gap > 2 * before):
        course = f"has grown from {before:.2g} to" if gap > 2 * before else "is"
        yield Finding(
            "sampler gap",
            f"The gap between the sampler's and the trainer's log-probabilities {course} {gap:.2g} nats per token, "
            "which can make training diverge. Lower `learning_rate` or `max_staleness`, and sample in the trainer's "
            "dtype.",
        )


def _first_steps(logs: list[tuple[int, Mapping[str, Any]]]) -> list[tuple[int, Mapping[str, Any]]]:
    """Return the shortest prefix of `logs` that covers `RECENT_STEPS` steps, or all of `logs` if none does."""
    steps = 0
    for count, (covered, _) in enumerate(logs, start=1):
        if (steps := steps + covered) >= RECENT_STEPS:
            return logs[:count]
    return logs


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
