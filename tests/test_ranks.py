"""Objects travel between ranks through gloo, whatever the default process group is."""

import sys
from pathlib import Path

import torch

from tests.support.launch import run_on_two_ranks
from umbel.utils.distributed import Ranks


def test_objects_do_not_use_the_default_group(tmp_path):
    first, second = run_on_two_ranks("tests.test_ranks", tmp_path)
    assert first == [[0, 1], 0, ["0 to 0", "1 to 0"]] * 2
    assert second == [[0, 1], 0, ["0 to 1", "1 to 1"]] * 2


if __name__ == "__main__":
    torch.distributed.init_process_group("cuda:gloo")  # like NCCL's, this group takes no tensor on a CPU
    rank, results = torch.distributed.get_rank(), []
    for ranks in (Ranks(rank, 2), Ranks(rank, 2, timeout=300.0)):
        parcels = [f"{rank} to {other}" for other in range(2)]
        results += [ranks.gather(lambda: [rank]), ranks.from_main(lambda: rank), ranks.send(parcels)]
    torch.save(results, Path(sys.argv[1], f"rank-{rank}.pt"))
    torch.distributed.destroy_process_group()
