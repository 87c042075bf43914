import asyncio
import copy
import signal
import time
from contextlib import contextmanager

import numpy as np
import pytest

from tests.engines.lasting import by_version, lasting, tokens_generated, wait_for_tokens
from tests.engines.test_servers import fails, rig_on
from tests.support.conformance import LONG_PROMPT, engine_model, naive_sampler_logprobs, results
from umbel import EngineError, Prompt
from umbel.generation import Request, Sampling
from umbel.generation.vllm import servers as servers_module
from umbel.generation.vllm.server import VllmServer


@pytest.fixture
def server(servers):
    return servers["untied"]


@contextmanager
def stopped(server):
    server.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.signal(signal.SIGCONT)
        time.sleep(1)  # it works off the requests that were left waiting


def test_each_token_is_drawn_by_the_version_that_it_records(server, tmp_path, monkeypatch):
    monkeypatch.setattr(servers_module, "_OPEN_REQUESTS", 3)  # so that some wait for their turn
    rig, sampling = rig_on([server], tmp_path), Sampling(200, temperature=0.8, repetition_penalty=1.2)
    wanted, models = [Request(LONG_PROMPT, seed) for seed in range(6)], [copy.deepcopy(rig.model)]
    with lasting(rig.backend, sampling) as stream:
        futures, cancelled = list(map(stream.submit, wanted[:4])), stream.submit(Request((9,), 0))
        for version in (1, 2):
            wait_for_tokens(server, 6)
            stream.pause()
            futures.append(stream.submit(wanted[3 + version]))
            cancelled.cancel()
            models.append(engine_model(seed=version))
            rig.model.load_state_dict(models[-1].state_dict())
            rig.backend.sync()
            drawn = tokens_generated(server.client)
            rig.backend.generate([Prompt((7,), seed=0)], Sampling(3))
            assert tokens_generated(server.client) == drawn + 3
            stream.resume(version)

        assert not rig.backend.sync()  # as an evaluation does
        with rig.backend.stream(Sampling(4)) as second:
            assert results(second, [Request((7,), 0)])[0].versions is None
        completions = [future.result() for future in futures]
        left_open = stream.submit(Request((9,), 0))
    assert "closed" in str(left_open.exception(0))

    for each in completions:
        assert (each.length, each.finished, each.versions.dtype) == (200, False, np.int32)
        scores = [naive_sampler_logprobs(model, LONG_PROMPT, each.ids, sampling) for model in models]
        assert each.logprobs == pytest.approx(by_version(scores, each.versions), abs=2e-3)
    assert {0, 1, 2} in [set(each.versions) for each in completions]
    assert set(completions[-1].versions) == {2}


def test_a_pause_catches_a_request_in_transit(server, tmp_path, monkeypatch):
    ask, in_transit = VllmServer._ask, []

    async def ask_late(*arguments):
        in_transit.append(arguments)
        await asyncio.sleep(0.5)
        return await ask(*arguments)

    with lasting(rig_on([server], tmp_path).backend, Sampling(500)) as stream:
        with monkeypatch.context() as patch:
            patch.setattr(VllmServer, "_ask", ask_late)
            futures = [stream.submit(Request((7,), seed)) for seed in range(8)]
            while len(in_transit) < 8:
                time.sleep(0.01)
            stream.pause()
        assert not any(future.done() for future in futures)
        for _ in range(3):  # some have drawn nothing when they are aborted
            stream.resume(0)
            stream.pause()
        assert server.client.call("/reset_prefix_cache", {})["success"]  # so nothing runs


def test_no_answer_of_other_weights_is_passed_on(server, tmp_path):
    rig = rig_on([server], tmp_path)
    with lasting(rig.backend, Sampling(2)) as stream:
        server.client.call("/update_weight_version", {"new_version": "default"})  # as after a restart
        stream.pause()
        assert rig.backend.sync()  # it had no request, so it only needs the weights
        stream.resume(1)
        assert list(stream.submit(Request((7,), 0)).result().versions) == [1, 1]

        server.client.call("/update_weight_version", {"new_version": "default"})
        future = stream.submit(Request((7,), 0))
        assert not rig.backend.sync()
        for call in (future.result, stream.step, stream.pause):
            with fails(server, "it was restarted"):
                call()


def test_new_weights_need_a_pause(server, tmp_path):
    rig = rig_on([server], tmp_path)
    with lasting(rig.backend, Sampling(2)), pytest.raises(RuntimeError, match="Call its `pause`"):
        rig.model.lm_head.weight.data.neg_()
        rig.backend.sync()


def test_a_server_that_was_left_paused_is_woken(server, tmp_path):
    server.client.call("/pause", {})
    assert rig_on([server], tmp_path, timeout=10).generate([Prompt((7,), seed=0)], Sampling(2))[0].length == 2


def test_a_server_that_hangs_fails_the_pause_and_the_requests(server, tmp_path):
    with lasting(rig_on([server], tmp_path, timeout=3).backend, Sampling(500)) as stream, stopped(server):
        future = stream.submit(Request((7,), 0))
        for call in (stream.pause, stream.step):
            with fails(server, "no progress"):
                call()
        assert isinstance(future.exception(0), EngineError)
