"""vLLM 0.35 and 0.36 refuse a request with status 503 while they are paused. A stand-in server injects that fault."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from umbel import EngineError, Prompt
from umbel.generation import Request, Sampling
from umbel.generation.vllm.client import ServerClient
from umbel.generation.vllm.server import TransferOptions, VllmServer
from umbel.generation.vllm.server_stream import ServerStream
from umbel.utils.distributed import Ranks

SAMPLING = Sampling(50, stop_ids=(1,))
CHOICE = {"index": 0, "finish_reason": "stop", "token_ids": [5, 1], "logprobs": {"token_logprobs": [-1.0, -2.0]}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"weight_version": "current"})

    def do_POST(self):
        state, body = self.server.state, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions":
            state.may_answer.set()
            return self.answer({})
        state.requests.append(body)
        state.may_answer.wait(30)
        return self.answer({}, 503) if len(state.requests) <= state.refusals else self.answer({"choices": [CHOICE]})

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def state():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        client = ServerClient(f"http://127.0.0.1:{http.server_port}", 30)
        server = VllmServer(client, None, TransferOptions("folder", Path(), 0))
        server.expect("current", SimpleNamespace(is_adapter=False))
        http.state = SimpleNamespace(server=server, client=client, requests=[], may_answer=threading.Event())
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http.state
        http.shutdown()


def test_a_request_that_a_pause_refuses_is_held_until_the_new_weights_are_in(state):
    state.refusals = 1
    with ServerStream([state.server], SAMPLING, lambda _: None, Ranks(), 8) as stream:
        stream.resume(0)
        future = stream.submit(Request((7,), 0))
        stream.pause()
        assert len(state.requests) == 1 and not future.done()
        stream.resume(1)
        completion = future.result()
    assert state.requests[0] == state.requests[1]
    assert (completion.ids, list(completion.versions)) == ((5, 1), [1, 1])


def test_at_any_other_time_it_is_sent_again(state):
    state.refusals = 2
    state.may_answer.set()
    assert state.server.generate([Prompt((7,), seed=0)], SAMPLING)[0].ids == (5, 1) and len(state.requests) == 3


def test_a_server_that_stays_unavailable_is_an_error(state):
    state.refusals, state.client.timeout = 10**6, 0.5
    state.may_answer.set()
    with pytest.raises(EngineError, match=r"status 503|no progress"):
        state.server.generate([Prompt((7,), seed=0)], SAMPLING)
