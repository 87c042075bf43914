"""Reading rows that another tool has tokenized, and possibly packed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from umbel.data.cells import structured

_IGNORED = -100


class Tokens(NamedTuple):
    """The token ids of one document, and whether each token is a target."""

    ids: NDArray[np.int32]
    mask: NDArray[np.bool_]


def read_tokens(
    take: Callable[[str], Any], index: int, completion_only: bool | None, assistant_only: bool
) -> list[Tokens]:
    """Return each document of a row without its padding. `take` returns the cell with a given name, or None."""
    ids = _array(given := take("input_ids"))
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise ValueError(f"The 'input_ids' of row {index} are {given!r:.80}. Give a list of token ids.")

    def column(name: str, is_needed: bool = False) -> NDArray[Any] | None:
        if (cell := take(name)) is None and not is_needed:
            return None
        if (values := _array(cell)).shape != ids.shape or values.dtype.kind not in "biuf":
            raise ValueError(f"Row {index} needs {name!r} with a number for each of its {len(ids)} 'input_ids'.")
        return values

    labels, attention, loss_mask = column("labels"), column("attention_mask"), column("loss_mask")
    mask = np.ones(len(ids), dtype=bool) if labels is None else labels != _IGNORED
    if labels is not None and (labels != ids)[mask].any():
        raise ValueError(f"The 'labels' of row {index} must be its own ids, unshifted, or {_IGNORED}.")
    flags = [loss_mask]
    if labels is None:
        flags.append(column("assistant_masks", assistant_only and loss_mask is None))
    if labels is None and completion_only is not False:
        flags.append(column("completion_mask", bool(completion_only) and loss_mask is None))
    for values in (each for each in flags if each is not None):
        if not np.isin(values, (0, 1)).all():
            raise ValueError(f"A mask of row {index} holds weights. A token is a target or not, so give 0 or 1.")
        mask &= values != 0

    # TRL marks the documents of a packed row with `seq_lengths`. Other tools use `position_ids` or a numbered attention
    # mask.
    is_start = np.zeros(len(ids), dtype=bool)
    if (positions := column("position_ids")) is not None:
        is_start[1:] |= positions[1:] <= positions[:-1]
    if attention is not None and attention.max() > 1:
        is_start[1:] |= attention[1:] != attention[:-1]
    if (cell := take("seq_lengths")) is not None:
        lengths = _array(cell)
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 1).any() or lengths.sum() != len(ids):
            raise ValueError(f"The 'seq_lengths' of row {index} must add up to its {len(ids)} 'input_ids'.")
        is_start[lengths.cumsum()[:-1]] = True
    is_real = np.ones(len(ids), dtype=bool) if attention is None else attention != 0
    documents = [indices[is_real[indices]] for indices in np.split(np.arange(len(ids)), np.flatnonzero(is_start))]
    if (ids[is_real] < 0).any() or (ids[is_real] >= 2**31).any():
        raise ValueError(
            f"The 'input_ids' of row {index} hold numbers that are not token ids. Put {_IGNORED} in 'labels' only."
        )
    if not is_real.any():
        raise ValueError(f"The 'attention_mask' of row {index} marks all its tokens as padding. Filter the row out.")
    return [Tokens(ids[indices].astype(np.int32), mask[indices]) for indices in documents if len(indices)]


def _array(cell: Any) -> NDArray[Any]:
    try:
        return np.asarray(structured(cell) if isinstance(cell, str) else cell)
    except ValueError:  # lists of different lengths
        return np.asarray(None)
