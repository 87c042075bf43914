"""Error messages that name a replacement for each name that TRL exports and Umbel does not have."""

import sys

_TEMPLATES = (
    "Pass conversations to the trainer as they are, since it applies the chat template itself. Elsewhere, call "
    "`tokenizer.apply_chat_template`."
)
_LAYOUTS = "Pass the rows to the trainer as they are, since it recognizes their layout itself. See docs/data.md."
_IMAGES = "Pass rows with an `image` or `images` column to the trainer as they are. See docs/images.md."
_TOOL_CALLS = "Remove the call. A trainer that gets `tools` works out how to parse calls, and raises if it cannot."
_VERBOSITY = "Call `transformers.logging.set_verbosity_error()`, or set `log_level` in the config."
_TOP_LEVEL = "Import trainers, configs and the helpers for scripts from `umbel` itself."
_REWARDS = "Import the reward functions from `umbel.rewards` itself."

REMEDIES = {
    "BEMACallback": "To average the weights, write a `transformers.TrainerCallback` that does so in `on_step_end`.",
    "LogCompletionsCallback": "Set `log_completions=True` in the config of a trainer that samples.",
    "RichProgressCallback": "Remove it, since the trainer shows a progress bar by default.",
    "SyncRefModelCallback": "Set `sync_ref_model=True` in the config.",
    "WeaveCallback": "Set `report_to='wandb'` and `log_completions=True` in the config.",
    "apply_chat_template": _TEMPLATES,
    "maybe_apply_chat_template": _TEMPLATES,
    "get_training_chat_template": "Remove the call, since `assistant_only_loss` works with any chat template.",
    "clone_chat_template": "Set `chat_template_path` in `SFTConfig` to the tokenizer whose template you want.",
    "add_response_schema": _TOOL_CALLS,
    "supports_tool_calling": _TOOL_CALLS,
    "create_reference_model": "Leave `ref_model` out, since the trainer copies the model itself.",
    "extract_prompt": _LAYOUTS,
    "maybe_extract_prompt": _LAYOUTS,
    "maybe_convert_to_chatml": _LAYOUTS,
    "is_conversational": _LAYOUTS,
    "is_conversational_from_value": _LAYOUTS,
    "unpair_preference_dataset": "Pass the pairs to `KTOTrainer` as they are, since it unpairs them itself.",
    "maybe_unpair_preference_dataset": "Pass the pairs to `KTOTrainer` as they are, since it unpairs them itself.",
    "pack_dataset": "Set `packing=True` in `SFTConfig`.",
    "prepare_multimodal_messages": _IMAGES,
    "prepare_multimodal_messages_vllm": _IMAGES,
    "init_zero_verbose": _VERBOSITY,
    "scripts.init_zero_verbose": _VERBOSITY,
    # TRL's modules
    "trainer": _TOP_LEVEL,
    "scripts.utils": _TOP_LEVEL,
    "experimental": (
        "Import `AsyncGRPOTrainer`, `DistillationTrainer`, `KTOTrainer` and `MiniLLMTrainer` from `umbel` itself. For "
        "another method, subclass a trainer as docs/algorithms.md shows."
    ),
    "data_utils": _LAYOUTS,
    "chat_template_utils": _TEMPLATES,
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
