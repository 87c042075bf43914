"""Errors for overrides of TRL's and Trainer's methods that could not take effect in Umbel.

Umbel plans each step as a whole, so it never calls many of the methods that a TRL user is used to overriding, and it
gives two others different inputs. Each error names the hook to use instead.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any, NoReturn

from torch.utils.data import DataLoader
from transformers import Trainer

_GENERATE = "Override `generate`."
_SCORES = "Override `token_loss`, whose batch has the log-probabilities and entropies, or call `score`."
_SURROGATE = "Override `token_loss`."
_TOOL_LOOP = "Override `generate`, or pass a `harness` that runs your own tool loop."
_WEIGHT_SYNC = "Remove it, since Umbel sends the weights itself. Override `end_step` to run code after each step."
_COLUMNS = "Remove it, and select the columns with `dataset.select_columns` before you pass the dataset."
_ORDER = "Override `make_source`, or put the rows in your own order and set `shuffle_dataset=False`."
_HELD_OUT = "Override `evaluate_rows`, or pass the rows that you want as `eval_dataset`."
_ROWS = "Transform the rows with `dataset.map` before you pass them, or override `make_source`."
_REFERENCE = "Override `reference_totals`, which returns each completion's log-probability under the reference."
_PLAN = "Override `plan_step`, which gives each pack its loss function."
_PREFERENCE_LOSS = "Override `plan_step`, and pass your loss function to `pack_rows`."
_TELEMETRY = "Remove it, since Umbel sends no telemetry."

# The keys are the names of Umbel's trainers, and each entry also covers subclasses. The methods that TRL 1.20 lacks are
# from older versions. `{loss}` stands for the trainer's entry in `_LOSS_HOOKS`.
_NEVER_CALLED = {
    "BaseTrainer": {
        "prediction_step": "{loss} To measure something else, pass `compute_metrics` or override `evaluate_rows`.",
        "_prepare_inputs": "Override `plan_step`, which gets the data of a whole step.",
        "_prepare_input": "Override `plan_step`, which gets the data of a whole step.",
        "_get_num_items_in_batch": "Override `plan_step`, which decides what a step's loss is divided by.",
        **dict.fromkeys(("get_train_dataloader", "get_batch_samples", "_get_dataloader", "_get_train_sampler"), _ORDER),
        "_get_eval_sampler": _HELD_OUT,
        "_set_signature_columns_if_needed": _COLUMNS,
        "_remove_unused_columns": _COLUMNS,
        "_get_collator_with_removed_columns": _COLUMNS,
        "create_optimizer_and_scheduler": "Override `create_optimizer` and `create_scheduler`.",
        "call_model_init": "Pass `model_init`.",
        "_update_auto_batch_size": "Remove it, and set `max_tokens_per_microbatch` if memory is short.",
        "_send_telemetry": _TELEMETRY,
    },
    "GRPOTrainer": {
        "_generate_and_score_completions": (
            "Override `compute_advantages`, or `generate`, `compute_rewards` or `select_samples`."
        ),
        **dict.fromkeys(("_generate", "_generate_single_turn"), _GENERATE),
        "_tokenize_prompts": "Override `generate`, and build the prompts that you want with `encode_prompt`.",
        **dict.fromkeys(("_tool_call_loop", "_get_tool_suffix_ids"), _TOOL_LOOP),
        "_calculate_rewards": "Override `compute_rewards`.",
        **dict.fromkeys(("_compute_loss", "compute_liger_loss", "get_gamma_weights"), _SURROGATE),
        "get_off_policy_mask": "Override `token_loss` to apply your mask, and leave `off_policy_mask_threshold` unset.",
        "get_high_entropy_mask": "Override `token_loss` to apply your mask, and leave `top_entropy_quantile` at 1.",
        **dict.fromkeys(("_get_per_token_logps_and_entropies", "_get_per_token_logps"), _SCORES),
        **dict.fromkeys(("_chunked_logps", "_full_logits_logps"), _SCORES),
        "_get_last_hidden_state": "Override `token_loss`, and put 'hidden_states' in the class's `reads`.",
        "_log_metric": "Override `log_metric`.",
        "_log_completion_extra": "Override `compute_rewards`, and put the values in each sample's `extras`.",
        "_move_model_to_vllm": _WEIGHT_SYNC,
    },
    "AsyncGRPOTrainer": {
        "loop_cls": (
            "Override the trainer's `compute_advantages`, or `generate` in place of `generate_one`. A `harness` also "
            "runs ahead of its step. In place of `filter_prompt`, filter the dataset."
        ),
        **dict.fromkeys(("_init_lora_sync", "_sync_weight", "_sync_weight_lora", "_sync_weight_merged"), _WEIGHT_SYNC),
        "_streaming_iter": _WEIGHT_SYNC,
        "_log_step_metrics": "Override `end_step`, and call `log_metric` there.",
    },
    "MiniLLMTrainer": dict.fromkeys(("_compute_advantage", "_single_step_decomposition_loss"), _SURROGATE),
    "SFTTrainer": dict.fromkeys(("_prepare_dataset", "_reject_skip_prepare_without_labels"), _ROWS),
    "DPOTrainer": {
        **dict.fromkeys(("_prepare_dataset", "tokenize_row", "process_row"), _ROWS),
        **dict.fromkeys(("compute_ref_log_probs", "_compute_ref_log_probs", "_precompute_ref_logps"), _REFERENCE),
        **dict.fromkeys(("_compute_loss", "dpo_loss", "get_batch_loss_metrics"), _PREFERENCE_LOSS),
        **dict.fromkeys(("_get_per_token_logps_and_entropies", "concatenated_forward"), _PREFERENCE_LOSS),
    },
    "RewardTrainer": {"_prepare_dataset": _ROWS},
    "KTOTrainer": {
        "_prepare_dataset": _ROWS,
        **dict.fromkeys(("compute_ref_log_probs", "_compute_ref_log_probs", "_precompute_ref_logps"), _REFERENCE),
        **dict.fromkeys(("_compute_loss", "kto_loss", "get_batch_loss_metrics"), _PREFERENCE_LOSS),
        "_get_per_token_logps_and_entropies": _PREFERENCE_LOSS,
        "_compute_kl_logps": "Override `policy_totals`, which scores the mismatched pairs, or `plan_step`.",
    },
}
_LOSS_HOOKS = {
    "BaseTrainer": _PLAN,
    "GRPOTrainer": _SURROGATE,
    "SFTTrainer": _SURROGATE,
    "PreferenceTrainer": _PREFERENCE_LOSS,
}
_INPUTS = {"compute_loss": "an unpadded pack of samples", "training_step": "only the number of batches in the step"}


class _IfOverridden:
    """A descriptor for a boolean class attribute, which defaults to whether a subclass overrides any of these hooks.

    This default is the safe one for a subclass that declares nothing. Umbel's own overrides do not count.
    """

    def __init__(self, *hooks: str) -> None:
        self._hooks = hooks

    def __get__(self, trainer: Any, kind: type) -> bool:
        return any(is_replaced(kind if trainer is None else trainer, hook) for hook in self._hooks)


def if_overridden(*hooks: str) -> Any:
    """Return a class attribute's default, which is true if a user has overridden any of these hooks."""
    return _IfOverridden(*hooks)


def refuse_dead_overrides(trainer: Any) -> None:
    """Raise if a trainer or a trainer class overrides a method that Umbel never calls."""
    for name in _lineage(trainer):
        for method, remedy in _NEVER_CALLED.get(name, {}).items():
            if is_replaced(trainer, method):
                raise TypeError(
                    f"{_class_of(trainer).__name__} defines `{method}`, which has no such role in Umbel. "
                    f"{remedy.format(loss=_loss_hook(trainer))} If it is only a helper of your own, rename it."
                )


def inputs_for(trainer: Trainer, method: str, **inputs: Any) -> dict[str, Any]:
    """Return the `inputs` for `compute_loss` or `training_step`.

    If an override reads them as a padded batch, they raise an error that explains what to do.
    """
    if not is_replaced(trainer, method):
        return inputs
    return _explaining_dict(_no_batch(trainer, method))(inputs)


def require_pack(trainer: Trainer, inputs: Any, return_outputs: bool) -> None:
    """Raise if `compute_loss` is called with a padded batch, or is asked for the model's outputs."""
    if return_outputs or "pack" not in inputs:
        raise TypeError(_no_batch(trainer, "compute_loss"))


def require_row_loader(loader: DataLoader[Any]) -> None:
    """Raise unless an evaluation's loader yields the lists of numbered rows that `get_eval_dataloader` makes."""
    rows = getattr(loader, "dataset", None)
    if not (isinstance(rows, list) and isinstance(rows[0], tuple) and loader.collate_fn is list):
        raise TypeError(
            "Umbel builds its own batches, so an override of `get_eval_dataloader` or `get_test_dataloader` must "
            f"return the loader that `super()` makes. {_HELD_OUT}"
        )


def _no_batch(trainer: Trainer, method: str) -> str:
    return (
        f"In Umbel, `{method}` gets {_INPUTS[method]}, and no padded tensors or logits exist. An override can only "
        f"pass its inputs on to `super().{method}` and use the loss that this returns. {_loss_hook(trainer)}"
    )


@cache
def _explaining_dict(message: str) -> type[dict[str, Any]]:
    """Return a dict class that raises `message` when it is used as a padded batch.

    The class, not the instance, holds the message, because Trainer rebuilds its inputs as `type(inputs)(…)`.
    """

    class Inputs(dict[str, Any]):
        def __missing__(self, key: str) -> NoReturn:
            raise TypeError(f"There is no input {key!r}. {message}")

        def __iter__(self) -> Iterator[str]:  # Without this override, `**inputs` would not call `keys`.
            return super().__iter__()

        def keys(self) -> NoReturn:
            raise TypeError(message)

        def get(self, key: str, *_: Any) -> Any:
            return self[key]

        def pop(self, key: str, *_: Any) -> Any:
            return super().pop(key) if key in self else self[key]

    return Inputs


def is_replaced(trainer: Any, method: str) -> bool:
    """Return whether a subclass, a mixin or an assignment has replaced `method`.

    Patches that other libraries apply to `Trainer` itself do not count.
    """
    if not isinstance(trainer, type) and method in vars(trainer):
        return True
    owner = next((kind for kind in _class_of(trainer).__mro__ if method in vars(kind)), Trainer)
    return owner is not Trainer and not (_is_umbels(owner) and _is_umbels(inspect.getattr_static(owner, method)))


def _loss_hook(trainer: Any) -> str:
    return next(_LOSS_HOOKS[name] for name in _lineage(trainer) if name in _LOSS_HOOKS)


def _lineage(trainer: Any) -> list[str]:
    return [kind.__name__ for kind in _class_of(trainer).__mro__ if _is_umbels(kind)]


def _class_of(trainer: Any) -> type:
    return trainer if isinstance(trainer, type) else type(trainer)


def _is_umbels(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("umbel.")
