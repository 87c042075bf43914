"""Reading a checkpoint of format version 1, which had the same fields for every trainer, and tokens as JSON."""

from typing import Any

from umbel.types import Completion, Prompt, Sample


def from_format_1(progress: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Convert to the shape and the state of format version 2. Each trainer reads only the keys that it knows."""
    extra = progress.get("extra", {})
    place = {"cursor": progress["cursor"], "dealt": progress["dealt"], "rollout": _rollout(progress["rollout"])}
    return progress["shape"], {
        "source": {"place": place, "prompts": progress["prompts"], "tokens": progress["tokens"]},
        "entropy": {"coef": progress["entropy_coef"], "is_low": progress["entropy_is_low"]},
        "texts": {"place": {"cursor": extra.get("texts", (0, 0))}},
        "tokens": progress["tokens"],
        "previous": Sample(Prompt([0]), Completion(extra["previous"])) if extra.get("previous") else None,
    }


def _rollout(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    if stored is None:
        return None
    return {
        "samples": [_sample(**sample) for group in stored["groups"] for sample in group],
        "members": [list(range(len(group))) for group in stored["groups"]],
        "units": [[number] for number, is_kept in enumerate(stored["kept"]) if is_kept],
    }


def _sample(prompt: dict[str, Any], completion: dict[str, Any], rewards: list[float], **rest: Any) -> Sample:
    return Sample(Prompt(**prompt), Completion(**completion), rewards=tuple(rewards), **rest)
