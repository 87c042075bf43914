"""Tools from a real MCP server."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from mcp import MCPError

from tests.support.agents import asking, assert_one_step_matches, by_argument, played
from umbel import EnvironmentCrashError, MCPTools
from umbel.episodes import mcp_connection

COMMAND = (sys.executable, Path(__file__).parents[1] / "support/mcp_server.py")


class Calls:
    """Each call is made on an event loop of its own."""

    def __init__(self, source):
        self.source, self.tools = source, {tool.name: tool for tool in source.tools()}

    def start(self, tool, limit=60, **arguments):
        return asyncio.wait_for(self.tools[tool].function(**arguments), limit)

    def __call__(self, tool, limit=60, **arguments):
        return asyncio.run(self.start(tool, limit, **arguments))

    def time_out(self, tool, **arguments):
        with pytest.raises(TimeoutError):
            self(tool, 0.3, **arguments)


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


def is_running(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


@pytest.fixture(scope="module")
def call():
    with closing(MCPTools(*COMMAND, env={"GIVEN": "yes"}, cwd=COMMAND[1].parent)) as source:
        yield Calls(source)


@contextmanager
def http_server(port=0):
    with subprocess.Popen([*COMMAND, "http", str(port)], stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


def test_a_trainer_learns_with_its_tools_and_outlives_the_bad_ones():
    source = MCPTools(*COMMAND, only=["peek", "fail", "quit", "huge"])
    options = {"num_generations": 3, "per_device_train_batch_size": 12, "tool_concurrency": 1}
    samples, trainer = played(asking("peek", "fail", "quit", "huge"), by_argument, tools=[source], **options)
    for sample in samples:
        word, transcript = sample.prompt.row["prompt"][0]["content"], sample.transcript
        assert transcript.ending == {"quit": "crashed", "huge": "result_length"}.get(word, "answered")
        if word == "peek":
            [call] = transcript.messages[0]["tool_calls"]
            assert transcript.messages[1]["content"] == f"v{call['function']['arguments']['n']}"
        if word == "fail":
            assert "no such owl" in transcript.messages[1]["content"]
    assert_one_step_matches(trainer)
    assert len(samples) == 12 and source._worker is None


def test_every_page_of_tools_is_listed(call):
    assert len(call.tools) == 11
    function = call.tools["add"].schema["function"]
    assert (function["description"], function["parameters"]["required"]) == ("Add two numbers.", ["a", "b"])


def test_text_and_images(call):
    assert call("add", a=1, b=2) == "3"
    assert call("place", name="GIVEN") == f"{COMMAND[1].parent.resolve()}\nyes"
    text, image = call("picture")
    assert (text, image["type"]) == ({"type": "text", "text": "see"}, "image")
    assert (image["image"].size, image["image"].getpixel((0, 0))) == ((3, 2), (255, 0, 0))


def test_errors_and_a_time_out_leave_the_server_running(call):
    pid = call("pid")
    with pytest.raises(RuntimeError, match="no such owl"):
        call("fail")
    with pytest.raises(RuntimeError, match="valid integer"):
        call("add", a="owl", b=2)
    with pytest.raises(UnicodeEncodeError):
        call("place", name="\ud800")
    hung, slow = together(call.start("wait", 0.2, seconds=60), call.start("wait", seconds=0.5))
    assert (type(hung), slow, call("pid")) == (TimeoutError, "done", pid)


def test_a_result_of_100_mb(call):
    assert len(call("huge", limit=30)) == 10**8


def test_an_exit_crashes_only_the_calls_in_flight(call):
    for error in together(call.start("wait", seconds=60), call.start("quit")):
        assert isinstance(error, EnvironmentCrashError) and "exited" in str(error) and "goodbye" in str(error)
    first, second = together(call.start("pid"), call.start("pid"))
    assert first == second and is_running(first)


def test_an_exit_between_calls_costs_none(call):
    pid = call("pid")
    call("quit", after=0.1)
    while is_running(pid):
        time.sleep(0.05)
    time.sleep(0.1)
    assert call("pid") != pid


@pytest.mark.parametrize("tools", [["block_the_server"], ["block_a_thread"] * 2])
def test_a_stuck_server_is_replaced(call, tools, monkeypatch):
    monkeypatch.setattr(mcp_connection, "_CHECK_SECONDS", 0.5)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    pid = call("pid")
    for tool in tools:
        call.time_out(tool)
    assert call("pid") != pid and not is_running(pid)


def test_closing_ends_the_server_and_a_call_starts_it_again(call):
    async def close():
        await asyncio.sleep(0.2)
        await asyncio.to_thread(call.source.close)

    pid = call("pid")
    error, _ = together(call.start("wait", seconds=60), close())
    assert isinstance(error, EnvironmentCrashError) and not is_running(pid)
    call.time_out("wait", seconds=60)  # which must not cancel the start
    assert call("pid") != pid


def test_a_stuck_server_ends_with_the_interpreter():
    program = f"""
import asyncio, contextlib
from umbel.episodes.mcp import MCPTools
pid, block = MCPTools(*{list(map(str, COMMAND))}, only=["pid", "block_the_server"]).tools()
print(asyncio.run(pid.function()))
with contextlib.suppress(TimeoutError):
    asyncio.run(asyncio.wait_for(block.function(), 0.3))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120, check=True)
    assert not is_running(done.stdout) and "Traceback" not in done.stderr


def test_a_server_of_an_older_protocol():
    program = """
import json, sys
results = {
    "initialize": {"protocolVersion": "2025-03-26", "capabilities": {}, "serverInfo": {"name": "", "version": ""}},
    "tools/list": {"tools": [{"name": "read", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [
        {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}},
        {"type": "audio", "data": "", "mimeType": "audio/wav"},
    ]},
}
for request in map(json.loads, sys.stdin):
    is_known = request["method"] in results and not request.get("params", {}).get("arguments")
    reply = {"result": results[request["method"]]} if is_known else {"error": {"code": -32601, "message": "unknown"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
    with closing(MCPTools(sys.executable, "-c", program)) as source:
        call = Calls(source)
        assert call.tools["read"].schema["function"]["parameters"] == {"type": "object", "properties": {}}
        assert call("read") == "inside\n[audio]"
        with pytest.raises(MCPError, match="unknown"):
            call("read", extra=1)


def test_over_http():
    with http_server() as port:
        call = Calls(MCPTools(url=f"http://127.0.0.1:{port}/mcp", only=["quit", "add", "wait", "huge"]))
        assert list(call.tools) == ["quit", "add", "wait", "huge"]
        call.time_out("wait", seconds=60)
        assert len(call("huge", limit=30)) == 10**8
        with pytest.raises(EnvironmentCrashError):
            call("quit")
    with http_server(port), closing(call.source):
        assert call("add", a=1, b=2) == "3"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (MCPTools("./no such program"), "FileNotFoundError.*a string of its own"),
        (MCPTools(sys.executable, "-c", "import absent"), "exited.*No module named 'absent'"),
        (MCPTools(sys.executable, "-c", "import sys; sys.stdin.read()", start_timeout=0.3), "`start_timeout`, 0.3 s"),
        (MCPTools(*COMMAND, only=["ad"]), "no tool 'ad'. Choose `only` from add, "),
    ],
)
def test_a_server_that_cannot_serve(source, cause):
    with pytest.raises((ConnectionError, ValueError), match=f"(?s){cause}"):
        source.tools()


def test_an_address_that_does_not_answer():
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unserved.getsockname()[1]}/mcp"
        with pytest.raises(ConnectionError, match=f"(?s)`http://{address}` failed with ConnectError.*Start it"):
            MCPTools(url=f"http://me:secret@{address}?key=secret").tools()


def test_mistaken_arguments_and_a_missing_package(monkeypatch):
    with pytest.raises(ValueError, match="either a command"):
        MCPTools()
    with pytest.raises(ValueError, match="either a command"):
        MCPTools("python", headers={})
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match="Add the `mcp` extra"):
        MCPTools("python")


class Gateway(BaseHTTPRequestHandler):
    """Answers each call with the next of its `statuses`, and then with its `content`."""

    def log_message(self, *_):
        pass

    def reply(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(text)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        arguments, head = request.get("params", {}).get("arguments", {}), {"jsonrpc": "2.0", "id": request.get("id")}
        self.server.calls += request["method"] == "tools/call"
        results = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {},
                "serverInfo": {"name": "", "version": ""},
            },
            "tools/list": {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": arguments.get("content", [{"type": "text", "text": "fine"}])},
        }
        if "id" not in request:
            self.reply(202, {})
        elif statuses := arguments.get("statuses", [])[self.server.calls - 1 :]:
            self.reply(
                statuses[0],
                head | {"error": {"code": -32603, "message": "No."}},
                arguments.get("kind", "application/json"),
            )
        elif request["method"] in results:
            self.reply(200, head | {"result": results[request["method"]]})
        else:
            self.reply(200, head | {"error": {"code": -32601, "message": "Unknown."}})


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr(mcp_connection, "_RETRY_SECONDS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        server.calls = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with closing(MCPTools(url=f"http://127.0.0.1:{server.server_port}/mcp")) as source:
            yield Calls(source)
        server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        *(({"statuses": [status]}, EnvironmentCrashError) for status in (401, 403, 404, 500, 502, 504)),
        ({"statuses": [429] * 4}, EnvironmentCrashError),
        ({"statuses": [200], "kind": "text/html"}, EnvironmentCrashError),
        ({"content": 3}, EnvironmentCrashError),
        ({"statuses": [200]}, MCPError),
        ({"statuses": [400]}, MCPError),
    ],
)
def test_an_outage_is_a_crash_and_a_tools_own_error_is_not(gateway, arguments, error):
    with pytest.raises(error):
        gateway("echo", **arguments)
    assert gateway("echo") == "fine"


def test_a_busy_server_is_asked_again(gateway):
    assert gateway("echo", statuses=[429, 503, 429]) == "fine"


def test_an_image_that_pillow_cannot_read_does_not_fail_the_call(gateway):
    data = base64.b64encode(b"<svg/>").decode()
    content = [{"type": "image", "data": data, "mimeType": kind} for kind in ("image/svg+xml", "image/heic")]
    assert gateway("echo", content=content) == "<svg/>\n[image/heic]"
