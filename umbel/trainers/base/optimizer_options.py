"""Making a resumed optimizer follow the script's options, instead of those in its checkpoint."""

from collections.abc import Collection
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

_GROUP_KEYS = {"weight_decay": "weight_decay", "adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def follow_options(optimizer: Any, scheduler: Any, fresh: list[dict[str, Any]], changed: Collection[str]) -> None:
    """Apply the options that have `changed`, as the `hyperparameters` were before the checkpoint was loaded.

    All others stay as they were saved, since a callback or a scheduler may have moved them.
    """
    scheduler, groups, is_changed = getattr(scheduler, "scheduler", scheduler), optimizer.param_groups, bool(changed)
    if "learning_rate" in changed and not hasattr(scheduler, "optimizer"):
        raise ValueError("This scheduler cannot take a new `learning_rate` on a resume. Restore the earlier value.")
    for group, wanted in zip(groups, fresh, strict=True):
        group.update({key: wanted[key] for name, key in _GROUP_KEYS.items() if name in changed and key in wanted})
        old, new = group.get("initial_lr"), wanted.get("initial_lr")
        if new is not None and old != new:
            group["lr"], group["initial_lr"], is_changed = group["lr"] * new / old if old else new, new, True
        elif "learning_rate" in changed:
            group["lr"] = wanted["lr"]
    if not is_changed:
        return
    if hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
    if isinstance(scheduler, LambdaLR):  # its length, warm-up or shape may be new as well
        for group, factor in zip(groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(scheduler.last_epoch)
    scheduler._last_lr = [group["lr"] for group in groups]
