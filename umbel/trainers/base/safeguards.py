"""Protecting a long run from non-finite gradients, from signals, and from a step that fails halfway."""

import logging
import os
import random
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Metrics

logger = logging.getLogger(__name__)

_SKIPS_TO_STOP = 10
_ECHO_SECONDS = 0.1  # A signal to a whole job arrives twice within this time, because the launcher forwards it too.


class GradientGuard:
    """The check that skips an optimizer step if its gradient is not finite. Every rank must check the same gradient."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._skipped = self._consecutive_skips = 0

    def allows(self, is_finite: bool) -> bool:
        self._consecutive_skips = 0 if is_finite else self._consecutive_skips + 1
        if is_finite:
            return True
        self._skipped += 1
        self._metrics.extreme("skipped_steps", "max", self._skipped)
        if self._consecutive_skips == _SKIPS_TO_STOP:
            raise FloatingPointError(
                f"The gradient was not finite for {_SKIPS_TO_STOP} steps in a row. None of them changed the weights. "
                "Check any loss of your own, or resume from an earlier checkpoint with a lower `learning_rate`."
            )
        logger.warning("The gradient is not finite, so this step leaves the weights as they are.")
        return False

    def watch_deepspeed(self, engine: Any) -> None:
        """Guard DeepSpeed's optimizer step.

        It runs inside the backward pass, and checks for overflow only under fp16.
        """
        step, zero = engine.step, engine.optimizer
        if engine.fp16_enabled() or not hasattr(zero, "has_overflow"):
            return

        def drop_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

        def guarded_step(*args: Any, **kwargs: Any) -> Any:
            if self.allows(not zero.has_overflow()):
                return step(*args, **kwargs)
            # The rest of DeepSpeed's step must still run, to clean up.
            with zero.optimizer.register_step_pre_hook(drop_gradients):
                return step(*args, **kwargs)

        engine.step = guarded_step


class Interrupted(KeyboardInterrupt, SystemExit):
    """The exception that ends a run after SIGINT.

    A script can catch it as a `KeyboardInterrupt`. If nothing catches it, Python exits without a traceback.
    """

    def __init__(self) -> None:
        SystemExit.__init__(self, 128 + signal.SIGINT)


class Termination:
    """A signal handler that defers SIGTERM and SIGINT until the current step has ended and been saved."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._signal, self._time = 0, 0.0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._signal, self._process = 0, os.getpid()
        numbers = [signal.SIGTERM]
        # Leave SIGINT alone if it is ignored or has another handler.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            numbers.append(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()  # Only the main thread can handle signals.
        previous = {number: signal.signal(number, self._note) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._signal == signal.SIGINT:  # The signal came after the last step, so no checkpoint is needed.
            raise Interrupted
        if self._signal:
            signal.raise_signal(self._signal)

    def is_due(self) -> bool:
        """Return whether any rank has received a signal. Every rank must call this."""
        number = max(self._ranks.gather(lambda: [self._signal]))
        if number and not self._signal:
            self._signal, self._time = number, time.monotonic()
        return bool(number)

    def exit(self) -> NoReturn:
        """Exit the process. `train` does not return, so that no script mistakes the run for a finished one."""
        # A launcher ends all ranks when one exits, so wait until the main rank has finished saving.
        self._ranks.run(lambda: None)
        name = signal.Signals(self._signal).name
        logger.warning("Stopped by %s, with a checkpoint saved. Resume with `resume_from_checkpoint=True`.", name)
        raise Interrupted if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    def _note(self, number: int, _frame: Any) -> None:
        is_ours = os.getpid() == self._process  # A reward function's forked workers inherit this handler.
        if is_ours and not self._signal:
            self._signal, self._time = number, time.monotonic()
            name = signal.Signals(number).name
            message = f"\nGot {name}. This step will end and be saved. Send it again to stop at once.\n"
            os.write(2, message.encode())  # The signal may have interrupted a `print`, which is not reentrant.
        elif number == signal.SIGINT and is_ours and time.monotonic() - self._time > _ECHO_SECONDS:
            raise KeyboardInterrupt
        elif number == signal.SIGTERM and (not is_ours or time.monotonic() - self._time > _ECHO_SECONDS):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


class Snapshot:
    """A copy of a trainer's `state_dict`, its memory budgets and the states of the random number generators."""

    def __init__(self, state: Mapping[str, Any], budgets: Mapping[str, Any], device: torch.device) -> None:
        self.state, self.budgets, self._device = _copied(state), budgets, device
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore_generators(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._device)


def _copied(value: Any) -> Any:
    """Copy containers and tensors, which a step may change in place. Samples are not copied."""
    if isinstance(value, Mapping):
        return {key: _copied(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_copied, value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) and value.flags.writeable else value
