"""Real vLLM servers on the loopback interface."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.conformance import engine_model
from tests.support.launch import free_port
from tests.support.models import tiny_tokenizer
from umbel import EngineError
from umbel.generation.vllm.client import ServerClient

ROOT = Path(__file__).parents[2]
UMBEL_SERVE = ["-m", "umbel", "serve"]
STOCK_SERVE = ["-m", "vllm.entrypoints.cli.main", "serve"]
SMALL = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(2**27), "--host", "127.0.0.1"]
SMALL += ["--distributed-executor-backend", "uni"]  # a process less to start


class Server:
    """Serves other weights than those that the tests train, so that only a sync can make it right."""

    def __init__(self, folder, tied=False, flags=(), command=UMBEL_SERVE, environment=None, parts=None):
        for part in parts or (engine_model(tied, seed=7), tiny_tokenizer(for_grammars=True)):
            part.save_pretrained(folder)
        self.port, self.log = free_port(), folder / "server.log"
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = ServerClient(self.url, timeout=2)
        self._command = [sys.executable, *command, str(folder), "--port", str(self.port), *SMALL, *flags]
        # Servers share two cores with the tests, so none may claim them.
        sharing = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        self._environment = os.environ | sharing | (environment or {})
        self._environment.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait(self):
        deadline = time.monotonic() + 400
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(EngineError):
                self.client.wait_until_up()
                return self
        raise AssertionError(self.log.read_text()[-4000:])

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def options(self, *others):
        return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": [s.url for s in (self, *others)]}


class Remote:
    """How another process kills a test's `Server` and has it restarted, through files in `folder`."""

    def __init__(self, url, folder):
        self.url, self._pid, self._order = url, folder / "server.pid", folder / "restart"

    def kill(self):
        os.killpg(int(self._pid.read_text()), signal.SIGKILL)

    def restart(self):
        self._order.touch()
        ServerClient(self.url, timeout=300).wait_until_up()

    @contextmanager
    def obeyed_by(self, server):
        """In the process that owns `server`, and so will end it."""
        done = threading.Event()

        def obey():
            while not done.wait(0.1):
                if self._order.exists():
                    self._order.unlink()
                    server.kill()
                    server.start()
                    self._pid.write_text(str(server.process.pid))

        self._pid.write_text(str(server.process.pid))
        (thread := threading.Thread(target=obey)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
