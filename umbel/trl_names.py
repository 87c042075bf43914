"""Error messages that name a replacement for each name that TRL exports and Umbel does not have."""

import sys

_TOP_LEVEL = "Import trainers, configs and the helpers for scripts from `umbel` itself."
_REWARDS = "Import the reward functions from `umbel.rewards` itself."

REMEDIES = {
    "WeaveCallback": "Set `report_to='wandb'`, and `log_completions=True` or a `LogCompletionsCallback`.",
    "create_reference_model": "Leave `ref_model` out, since the trainer copies the model itself.",
    "prepare_multimodal_messages_vllm": "Pass rows with images to the trainer as they are. See docs/images.md.",
    # TRL's modules
    "trainer": _TOP_LEVEL,
    "scripts.utils": _TOP_LEVEL,
    "experimental": (
        "Import `AsyncGRPOTrainer`, `DistillationTrainer`, `KTOTrainer` and `MiniLLMTrainer` from `umbel` itself. For "
        "another method, subclass a trainer as docs/algorithms.md shows."
    ),
    "models": "Pass the model, or its name, to the trainer, which prepares it and its reference for every backend.",
    "extras": "To sample with vLLM, set `use_vllm=True`. The time of each phase is among the logged metrics.",
    "import_utils": "Use `importlib.util.find_spec` to check for a package.",
    "distributed": "Use `trainer.ranks` or `trainer.accelerator`.",
    **{f"rewards.{kind}_rewards": _REWARDS for kind in ("accuracy", "format", "other")},
}


def explanation(name: str) -> str | None:
    """Return the message for a dotted name below `umbel`, or None if TRL has no such name either."""
    remedy = REMEDIES.get(name)
    return remedy and f"Umbel has no `{name}`, which TRL has. {remedy}"


class _Finder:
    """An import finder that explains a failed import of one of TRL's names.

    `from umbel import X` discards the message of an `AttributeError`, and a module's `__getattr__` cannot raise
    `ImportError` without breaking `hasattr`. However, Python then looks for a module `umbel.X`, which calls this
    finder.
    """

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        package, _, name = fullname.partition(".")
        if package == "umbel" and (message := explanation(name)):
            raise ImportError(message, name=fullname)


def explain_failed_imports() -> None:
    """Install the finder after all others, so that it only sees imports that have already failed."""
    if _Finder not in sys.meta_path:
        sys.meta_path.append(_Finder)
