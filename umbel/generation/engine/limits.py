"""The limits on the engine's batch size and KV cache size."""

import math
from dataclasses import dataclass

from umbel.generation.waves import WaveBudget
from umbel.modeling.target import Target


@dataclass(frozen=True)
class Limits:
    """The engine's size limits, which follow from the memory budget and the kind of device.

    Attributes:
        page: The number of tokens in a KV cache page.
        pages: The maximum number of pages. Only a row that runs alone may exceed it.
        first_pages: The number of pages to allocate right away, if the current requests could need that many.
        rows: The maximum number of rows in a decoding step.
        prefill: The maximum number of tokens in one prefill pass.
        steps: The number of decoding steps between two host syncs.
        pads: Whether batch shapes are rounded up, so that they rarely change.
        states: The number of recurrent states that the cache holds. It is 0 for a model without recurrent layers.
        tokens: The maximum number of tokens in a decoding step, including drafts.
    """

    page: int
    pages: int
    first_pages: int
    rows: int
    prefill: int
    steps: int
    pads: bool
    states: int = 0
    tokens: int = 1024

    @classmethod
    def of(cls, budget: WaveBudget, target: Target, itemsize: float, slot_bytes: int = 0) -> "Limits":
        """Compute the limits for a budget.

        Prefills and a step's logits share up to a quarter of the budget, because they never exist at the same time. The
        KV cache gets the rest.

        Args:
            itemsize: The number of bytes per value in the KV cache.
            slot_bytes: The size of one sequence's recurrent states. If it is not 0, the states get half of the cache.
        """
        on_cpu, page = not target.is_accelerator, page_size(target)
        max_rows, max_prefill = (256, 2048) if on_cpu else (1024, 16384)
        rest = min(budget.total // 4, max(max_rows * budget.logits_row, max_prefill * budget.prefilled_token))
        page_bytes = math.ceil(page * budget.cached_token * itemsize / 4)
        cache = (budget.total - rest) // (2 if slot_bytes else 1)
        rows = min(max(rest // budget.logits_row, 1), max_rows)
        states = min(max(cache // slot_bytes, 4), 2 * rows + 2) if slot_bytes else 0
        return cls(
            page=page,
            pages=cache // page_bytes,
            first_pages=0 if on_cpu else 2**34 // page_bytes,  # growing the cache needs new CUDA graphs
            rows=min(rows, states * 3 // 4 or rows),
            prefill=min(max(rest // budget.prefilled_token, 16), max_prefill),
            steps=1 if on_cpu else 16,
            pads=not on_cpu,
            states=states,
            tokens=rows,
        )


def page_size(target: Target) -> int:
    return 64 if target.is_accelerator else 16
