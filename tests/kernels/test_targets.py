import json
import os
import subprocess
import sys

import pytest

SHARED_KIB = {80: 163, 89: 99, 90: 227, 120: 99}  # the most that one block may have on each compute capability


@pytest.mark.parametrize(
    "capability", [89, 90, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (80, 120))]
)
def test_every_kernel_compiles_for_the_card_and_fits_its_shared_memory(capability):
    command = [sys.executable, "-m", "tests.kernels.targets", str(capability)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    compiled = json.loads(done.stdout.splitlines()[-1])
    assert {name for name, _, _ in compiled} == {"_store", "_attend", "_merge", "_add", "_gradient"}
    assert [each for each in compiled if each[2] > SHARED_KIB[capability] * 1024] == []
