"""SIGTERM and Ctrl-C: the first lets the step end and saves it, and a second ends the process."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from umbel.utils.distributed import Ranks

logger = logging.getLogger(__name__)

_ECHO_SECONDS = 0.1  # a signal to a whole job comes twice, since the launcher passes it on too


class Interrupted(KeyboardInterrupt, SystemExit):
    """A script can catch it as Ctrl-C. If none does, Python exits without a traceback."""

    def __init__(self) -> None:
        SystemExit.__init__(self, 128 + signal.SIGINT)


class Termination:
    """Holds a signal back until the step in progress has ended and been saved."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._signal, self._time = 0, 0.0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._signal = 0
        numbers = [signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # or it is ignored, or someone else's
            numbers.append(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()  # which alone gets signals
        previous = {number: signal.signal(number, self._note) for number in numbers if is_main}
        self._process = os.getpid()
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._signal == signal.SIGINT:  # after the last step, which no checkpoint needs to follow
            raise Interrupted
        if self._signal:
            signal.raise_signal(self._signal)

    def is_due(self) -> bool:
        """Whether any rank has had a signal. Every rank must ask."""
        number = max(self._ranks.gather(lambda: [self._signal]))
        if number and not self._signal:
            self._signal, self._time = number, time.monotonic()
        return bool(number)

    def exit(self) -> NoReturn:
        """`train` does not return, so that no script takes the run for finished."""
        self._ranks.run(lambda: None)  # a launcher ends all ranks when one exits, and the main one may still be saving
        name = signal.Signals(self._signal).name
        logger.warning("Stopped by %s, with a checkpoint saved. Resume with `resume_from_checkpoint=True`.", name)
        raise Interrupted if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    def _note(self, number: int, _frame: Any) -> None:
        is_ours = os.getpid() == self._process  # a reward function's forked workers inherit this handler
        if is_ours and not self._signal:
            self._signal, self._time = number, time.monotonic()
            name = signal.Signals(number).name
            message = f"\nGot {name}. This step will end and be saved. Send it again to stop at once.\n"
            os.write(2, message.encode())  # the signal may have come in the middle of a print
        elif number == signal.SIGINT and is_ours and time.monotonic() - self._time > _ECHO_SECONDS:
            raise KeyboardInterrupt
        elif number == signal.SIGTERM and (not is_ours or time.monotonic() - self._time > _ECHO_SECONDS):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
