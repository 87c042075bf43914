"""A breakdown of a step's time on a CPU, from timers around Umbel's own kernels."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from transformers import TrainerCallback

from umbel.generation import linear
from umbel.kernels.paged_plain import PagedAttention
from umbel.losses.head import _ChunkedHead

PARTS = {
    "decoding: linear layers": [],
    "decoding: attention": [(PagedAttention, "__call__")],
    "head": [(_ChunkedHead, "forward"), (_ChunkedHead, "backward")],
}


class Parts(TrainerCallback):
    """A callback that records the seconds that each step spends in each part. A prefill counts as decoding."""

    def __init__(self, trainer):
        self.steps, self._seconds = [], Counter()
        trainer.add_callback(self)

    @contextmanager
    def timing(self):
        prepack = linear._prepacked

        def timed_layer(*args, **kwargs):
            return self._timed("decoding: linear layers", prepack(*args, **kwargs))

        with ExitStack() as patches:
            patches.enter_context(patch.object(linear, "_prepacked", timed_layer))
            for part, places in PARTS.items():
                for owner, name in places:
                    patches.enter_context(patch.object(owner, name, self._timed(part, getattr(owner, name))))
            yield

    def on_step_end(self, *_, **__):
        self.steps.append({part: self._seconds.pop(part, 0.0) for part in PARTS})

    def _timed(self, part, function):
        def timed(*args):
            began = time.perf_counter()
            result = function(*args)
            self._seconds[part] += time.perf_counter() - began
            return result

        return timed
