"""Run a module on the simulated device, with its layers traced: `python -m tests.simulated.run umbel grpo …`."""

from tests.simulated import plugin  # noqa: I001 - it must load before torch

import runpy
import sys

if __name__ == "__main__":
    sys.argv.pop(0)
    with plugin.stand_ins(compiles=True):
        runpy.run_module(sys.argv[0], run_name="__main__")
