"""Run under torchrun: vLLM with two training processes."""

import sys
from contextlib import suppress
from pathlib import Path

import torch

from tests.engines.servers import Remote
from tests.engines.stale import outlive_a_server
from tests.engines.talks import talk
from tests.engines.test_servers import After
from tests.support.conformance import Rig, engine_model
from tests.support.models import flat, tiny_tokenizer
from tests.support.training import assert_matches_oracle, logged, samples_of, train
from umbel import Prompt
from umbel.generation import ColocatedVllm, Request, Sampling
from umbel.utils.distributed import Ranks


def run(**options):
    """One group, split between the ranks."""
    options = {"use_vllm": True, "per_device_train_batch_size": 2, "max_steps": 3, "learning_rate": 0.01} | options
    trainer = train(model=engine_model(), top_k=20, **options)
    trainer.close()
    if trainer.accelerator.is_main_process:  # the samples that other ranks recorded are replaced by its own
        assert_matches_oracle(trainer)
    return {
        "world": trainer.accelerator.num_processes,
        "weights": flat(trainer.model.parameters()),
        "gap": max(logged(trainer, "sampling/sampling_logp_difference/max")),
        "samples": [[sample.completion.ids for sample in samples_of(groups)] for groups in trainer.rollouts],
    }


def shared_streams(ranks):
    """How each use of a tensor-parallel stream ends on this rank."""
    model, sampling = engine_model(), Sampling(max_tokens=5)
    rig = Rig(ColocatedVllm(model, tiny_tokenizer(), torch.float32, ranks, tensor_parallel_size=2), model)

    def unequal_turns(stream):
        stream.submit(Request((9,), 0, 400))  # still running at the close
        cancelled, ids = stream.submit(Request((9,), 1, 400)), (7, 8 + ranks.rank)
        for turn in range(1 + 3 * ranks.rank):
            completion = stream.submit(request := Request(ids, turn)).result()
            rig.assert_logprobs([request], [completion], sampling)
            ids += (*completion.ids, 9)
            cancelled.cancel()
        return len(ids)

    def one_generates(stream):
        return [each.length for each in rig.backend.generate([Prompt((7,), seed=0)], sampling)] if ranks.rank else []

    def one_fails(stream, tokens=400):
        future = stream.submit(Request((9,), 0, tokens))
        stream.step()
        if not ranks.rank:
            raise ValueError("no such tool")
        with suppress(RuntimeError):  # the close must raise it all the same
            future.result()

    def ending(use):
        def work():
            with rig.stream(sampling) as stream:
                return use(stream)

        rig.backend.sync()
        try:
            return ranks.run(work)
        except (RuntimeError, ValueError) as error:
            return str(error)

    endings = {
        "while the other samples": ending(one_fails),
        "while the other closes": ending(lambda stream: one_fails(stream, tokens=1)),
        "unequal turns": ending(unequal_turns),
        "one generates": ending(one_generates),
        "is busy": rig.backend._engine.llm_engine.has_unfinished_requests(),
    }
    rig.backend.close()
    return endings


if __name__ == "__main__":
    folder, url, other_url = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    on_server = {"vllm_mode": "server", "vllm_server_base_url": url, "vllm_server_timeout": 10}
    modes = {"colocated": {}, "tensor-parallel": {"vllm_tensor_parallel_size": 2}, "server": on_server}
    results = {name: run(**options) for name, options in modes.items()}
    results["episodes"] = {name: talk(per_device_train_batch_size=4, **options) for name, options in modes.items()}

    rank = torch.distributed.get_rank()
    results["streams"] = shared_streams(Ranks(rank, 2))
    server = Remote(url, folder)
    results["stale"] = outlive_a_server(folder / "stale", [other_url, url], server.kill, server.restart)
    stop = After(1, lambda: rank or server.kill())
    try:
        run(extra={"callbacks": [stop]}, **on_server)
    except RuntimeError as error:
        results["failure"] = str(error)
    torch.save(results, folder / f"rank-{rank}.pt")
    torch.distributed.barrier()
