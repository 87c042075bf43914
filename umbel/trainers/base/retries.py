"""Running a step's packs, and running them again in smaller pieces if one runs out of memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from umbel.learning.learner import Learner
from umbel.learning.pack import Pack
from umbel.utils.metrics import Metrics


def run_packs(
    packs: list[Pack],
    run: Callable[[Pack], Tensor],
    undo: Callable[[], object] | None,
    passes: Learner,
    metrics: Metrics,
) -> tuple[Tensor, list[Pack]]:
    """Return the sum of what `run` returns for each pack, and the packs that ran.

    A backward pass that fails has already added to some gradients, so all the packs start again.

    Args:
        undo: Discards what `run` has done so far. None says that this rank cannot start again by itself.
    """
    while True:
        loss = torch.zeros((), device=passes.args.device)
        try:
            with metrics.undone_on(torch.OutOfMemoryError):
                for pack in packs:
                    loss += run(pack)
            return loss, packs
        except torch.OutOfMemoryError as error:
            if undo is None:
                error.add_note(
                    "This rank shares each pass with the others, so it can neither run the pack again nor save. Resume "
                    f"from the last checkpoint with `max_tokens_per_microbatch={passes.tokens(pack.samples) // 2}`."
                )
                raise
            undo()
            passes.halve_after(error, pack.units)
        packs = [each.holding(units) for each in packs for units in passes.cut(each.units, read=each.read) or [[]]]
