import pytest
import torch
from torch._dynamo.utils import counters

if not torch.backends.cuda.is_built():
    pytest.exit("The fake cards need a CUDA build of torch. Run `make test-cards`.", returncode=1)


@pytest.fixture(autouse=True)
def nothing_compiled():
    counters.clear()
