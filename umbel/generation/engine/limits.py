"""How much the engine takes on at once."""

from dataclasses import dataclass

from umbel.generation.waves import WaveBudget
from umbel.modeling.target import Target


@dataclass(frozen=True)
class Limits:
    """Sizes, worked out from the memory budget and the kind of device.

    Attributes:
        page: The tokens in a page.
        pages: In the cache. Only a row that runs alone may take more.
        first_pages: The cache grows to this many at once, if the work may need them.
        rows: In a step.
        prefill: The tokens in one forward pass over prompts.
        steps: Taken before the host looks at the results, which makes it wait for an accelerator.
        pads: Whether a step's shapes are rounded up, so that they seldom change.
        states: For a recurrent model, how many sequences' states the cache holds.
    """

    page: int
    pages: int
    first_pages: int
    rows: int
    prefill: int
    steps: int
    pads: bool
    states: int = 0

    @classmethod
    def of(cls, budget: WaveBudget, target: Target, itemsize: int, slot_bytes: int = 0) -> "Limits":
        """A prefill and a step's logits use up to a quarter of the budget in turn, and the KV cache gets the rest.

        If a sequence's recurrent states take `slot_bytes`, those get half of the cache.
        """
        on_cpu, page = not target.is_accelerator, page_size(target)
        most_rows, most_prefill = (256, 2048) if on_cpu else (1024, 16384)
        rest = min(budget.total // 4, max(most_rows * budget.logits_row, most_prefill * budget.prefilled_token))
        page_bytes = page * budget.cached_token * itemsize // 4
        cache = (budget.total - rest) // (2 if slot_bytes else 1)
        rows = min(max(rest // budget.logits_row, 1), most_rows)
        states = min(max(cache // slot_bytes, 4), 2 * rows + 2) if slot_bytes else 0
        return cls(
            page=page,
            pages=cache // page_bytes,
            first_pages=0 if on_cpu else 2**32 // page_bytes,  # growing it costs a new graph
            rows=min(rows, states * 3 // 4 or rows),
            prefill=min(max(rest // budget.prefilled_token, 16), most_prefill),
            steps=1 if on_cpu else 16,
            pads=not on_cpu,
            states=states,
        )


def page_size(target: Target) -> int:
    return 64 if target.is_accelerator else 16
