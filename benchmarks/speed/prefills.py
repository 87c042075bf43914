"""The number of tokens that Umbel's engine prefills in each step's episodes, compared with the minimum."""

from contextlib import contextmanager
from unittest.mock import patch

from transformers import TrainerCallback

from umbel.episodes.driver import Driver
from umbel.generation.engine import decoding


class Prefills(TrainerCallback):
    """A callback that counts prefilled tokens.

    The minimum has one token for each distinct prefix, except for the tokens that decoding has already put in the KV
    cache.
    """

    def __init__(self, trainer):
        self._steps, self._turns, self._prefilled = [], [], 0
        trainer.add_callback(self)

    @contextmanager
    def counting(self):
        run_prefills, sample = decoding.run_prefills, Driver.sample

        def counted(prefills, *args):
            self._prefilled += sum(len(each.ids) - each.start for each in prefills)
            return run_prefills(prefills, *args)

        async def recorded(driver, request):
            completion = await sample(driver, request)
            self._turns.append((request.ids, completion.id_array))
            return completion

        with patch.object(decoding, "run_prefills", counted), patch.object(Driver, "sample", recorded):
            yield

    def on_step_end(self, *_, **__):
        self._steps.append((self._prefilled, self._turns))
        self._turns, self._prefilled = [], 0

    def steps(self) -> list[dict]:
        return [
            {"prefilled": prefilled, "needed": needed_tokens(turns), "read": sum(len(read) for read, _ in turns)}
            for prefilled, turns in self._steps
        ]


def needed_tokens(turns) -> int:
    tree, needed = {}, 0
    for read, written in turns:
        node = tree
        for place, token in enumerate([*read.tolist(), *written[:-1].tolist()]):  # the last token is never fed back
            needed += place < len(read) and token not in node
            node = node.setdefault(token, {})
    return needed
