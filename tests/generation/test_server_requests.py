"""Requests to a vLLM server, against a stub that can be slow, hang, or refuse them as a paused vLLM does."""

import json
import select
import threading
import time
import traceback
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


class StubServer(ThreadingHTTPServer):
    request_queue_size = 1024


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        state.gets.append((self.path, dict(self.headers)))
        if self.path != "/metrics":
            return self.answer({"weight_version": "current"})
        state.tokens += state.is_generating
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(f"vllm:generation_tokens_total {state.tokens}\n".encode())

    def do_CONNECT(self):
        self.server.state.gets.append((self.path, dict(self.headers)))
        self.answer({}, 407)

    def do_POST(self):
        state, body = self.server.state, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions":
            state.may_answer.set()
            return self.answer({})
        state.requests.append(body)
        while not state.may_answer.wait(0.05):
            if select.select([self.connection], [], [], 0)[0]:
                return state.aborted.append(body)
        if state.drops_connections:
            return None
        return self.answer({}, 503) if len(state.requests) <= state.refusals else self.answer({"choices": [CHOICE]})

    def answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def state():
    with StubServer(("127.0.0.1", 0), Handler) as http:
        client = ServerClient(f"http://127.0.0.1:{http.server_port}", 30)
        server = VllmServer(client, None, TransferOptions("folder", Path(), 0))
        server.expect("current", SimpleNamespace(is_adapter=False))
        http.state = SimpleNamespace(server=server, client=client, requests=[], may_answer=threading.Event())
        vars(http.state).update(refusals=0, gets=[], aborted=[], tokens=0, is_generating=False, drops_connections=False)
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http.state
        http.state.may_answer.set()
        http.shutdown()


def open_stream(state, max_open):
    return ServerStream([state.server], SAMPLING, lambda _: None, Ranks(), max_open)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_request_that_a_pause_refuses_is_held_until_the_new_weights_are_in(state):
    state.refusals = 1
    with open_stream(state, 8) as stream:
        stream.resume(0)
        future = stream.submit(Request((7,), 0))
        wait_until(lambda: state.requests)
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


def test_a_pause_holds_back_the_requests_that_were_queued(state):
    with open_stream(state, 1) as stream:
        stream.resume(0)
        futures = [stream.submit(Request((7,), seed)) for seed in range(4)]
        wait_until(lambda: state.requests)
        stream.pause()
        assert len(state.requests) == 1
        stream.resume(1)
        assert [future.result().versions[0] for future in futures] == [0, 1, 1, 1]


def test_as_many_requests_are_open_as_the_limit_allows_and_cancelling_closes_them(state):
    with open_stream(state, 120) as stream:
        futures = [stream.submit(Request((token,), 0)) for token in range(125)]
        wait_until(lambda: len(state.requests) == 120)
        assert futures[121].cancel() and futures[0].cancel()
        wait_until(lambda: state.aborted and len(state.requests) > 120)
        assert [body["prompt"] for body in (*state.aborted, *state.requests[120:])] == [[0], [120]]
    wait_until(lambda: len(state.aborted) == 121)
    assert len(state.requests) == 121


def test_a_request_may_outlast_the_timeout_only_while_the_server_generates(state):
    state.client.timeout, state.is_generating = 0.5, True
    with pytest.raises(EngineError, match=f"{state.client.url} made no progress"), open_stream(state, 8) as stream:
        future = stream.submit(Request((7,), 0))
        wait_until(lambda: state.tokens >= 3)
        assert stream.step() and not future.done()
        state.is_generating = False
        future.result()
    wait_until(lambda: state.aborted)


def test_a_dropped_connection_names_the_server_and_is_not_retried(state):
    state.drops_connections = True
    state.may_answer.set()
    with pytest.raises(EngineError, match=f"{state.client.url} went away during /v1/completions"):
        state.server.generate([Prompt((7,), seed=0)], SAMPLING)
    assert len(state.requests) == 1


def test_a_call_that_gets_no_answer_times_out(state):
    state.client.timeout = 0.2
    with pytest.raises(EngineError, match=r"no progress with /v1/completions for 0\.2 s"):
        state.client.call("/v1/completions", {})


def test_proxies_and_credentials(state, monkeypatch, tmp_path):
    """The stub is also the proxy. Nothing ever connects to the other host."""
    (tmp_path / "netrc").write_text("default login me password private")
    proxy = state.client.url.replace("http://", "me:hunter2@")
    for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "", "NETRC": tmp_path / "netrc"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    ServerClient(state.client.url, 30).call("/weight_info")
    monkeypatch.setenv("VLLM_API_KEY", "key")
    ServerClient("http://vllm.invalid", 30).call("/weight_info")
    with pytest.raises(EngineError, match="Proxy Authentication Required") as raised:
        ServerClient("https://vllm.invalid", 30).call("/weight_info")

    seen = [(path, headers.get("Authorization"), "Proxy-Authorization" in headers) for path, headers in state.gets]
    assert seen == [
        ("/weight_info", None, False),
        ("http://vllm.invalid/weight_info", "Bearer key", True),
        ("vllm.invalid:443", None, True),
    ]
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
