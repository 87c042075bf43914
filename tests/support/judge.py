"""An OpenAI-compatible judge on 127.0.0.1, whose verdicts follow simple rules and whose faults are scripted."""

import functools
import json
import re
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def text_of(messages):
    return "".join(json.dumps(each.get("tool_calls", each["content"])) for each in messages)


def quality(text):
    return zlib.crc32(text.encode()) % 997


def scores(texts):
    """Each score is the share of the group that is worse, so a part of a group gets other scores."""
    return [100 * sum(quality(other) < quality(text) for other in texts) / len(texts) for text in texts]


def breaks_brittle(text):
    return quality(text) % 5 == 0 and "Hello." not in text and "No." not in text


class JudgeServer(ThreadingHTTPServer):
    """A criterion is met if its last word is in the response. "garble" spoils the verdict, and "huge" is rejected.

    `faults` is what the next requests get: a status, (status, headers), "hang", "drop", the bytes of a body, or a
    function from the verdict's label to a reply.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.faults, self.requests, self.key, self.delay = [], [], None, 0
        self.lock, self.open, self.most_open = threading.Lock(), 0, 0
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    @property
    def data(self):
        return [json.loads(each["messages"][1]["content"].splitlines()[0]) for each in self.requests]


shared_server = functools.cache(JudgeServer)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request | {"key": self.headers["Authorization"]})
            fault = server.faults.pop(0) if server.faults else None
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(1 if fault == "hang" else server.delay)
        with server.lock:
            server.open -= 1
        if fault not in ("hang", "drop"):
            with suppress(ConnectionError):
                self.send(*self.answer(request, fault))

    def answer(self, request, fault):
        if isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            return status, {"error": "scripted"}, headers
        if isinstance(fault, bytes):
            return 200, fault
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return 401, {"error": f"{str(self.headers['Authorization']).split()[-1]} is wrong"}
        if self.path != "/v1/chat/completions" or request["model"] not in ("judge", "brittle"):
            return 404, {"error": "not found"}
        system, user = (each["content"] for each in request["messages"])
        data, label = json.loads(user.splitlines()[0]), re.findall(r"VERDICT-\w+", user)[-1]
        responses = list(data["responses"].values()) if "responses" in data else [data["response"]]
        texts = list(map(text_of, responses))
        if "huge" in user or (request["model"] == "brittle" and any(map(breaks_brittle, texts))):
            return 400, {"error": f"too long: {texts}"}
        if "responses" in data:
            values = scores(texts)
        else:
            values = [each.split()[-1] in texts[0] for each in json.loads(system.splitlines()[1]).values()]
        # It quotes the policy before and after its verdict.
        quote = " ".join(str(each["content"]) for response in responses for each in response)
        verdict = "" if "garble" in user else f"**{label}** {json.dumps(dict(enumerate(values, 1)))}"
        choice = {"message": {"content": fault(label) if fault else f"{quote}\n{verdict}\n{quote}"}}
        choice["finish_reason"] = "length" if "ramble" in user else "stop"
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}

    def send(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
