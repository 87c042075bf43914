import os
from contextlib import ExitStack

import pytest

os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined

from tests.kernels.stand_ins import simulated_cuda


@pytest.fixture
def cuda():
    """Call it to make the CPU take a GPU's paths until the test ends."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(simulated_cuda(**options))
