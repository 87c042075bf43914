"""An HTTP request that another thread can break off. vLLM aborts a completion once its client has gone."""

import http.client
import socket
import threading
import urllib.request
from contextlib import suppress
from typing import Any


class Line:
    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._is_cut = False
        self._lock = threading.Lock()

    def cut(self) -> None:
        """The request fails with an `OSError`, now or as soon as it has connected."""
        with self._lock, suppress(OSError):  # it may have ended already
            self._is_cut = True
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)

    def attach(self, connected: socket.socket) -> None:
        with self._lock:
            if self._is_cut:
                raise ConnectionAbortedError("The request was cancelled.")
            self._socket = connected


class LineRequest(urllib.request.Request):
    line: Line | None = None


class LineHandler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Gives each request's socket to its line. urllib itself shows none until the answer has begun."""

    def do_open(self, http_class: Any, req: Any, **http_conn_args: Any) -> http.client.HTTPResponse:
        class Connection(http_class):
            def connect(self) -> None:
                super().connect()
                if line := getattr(req, "line", None):  # a redirected request has none
                    line.attach(self.sock)

        return super().do_open(Connection, req, **http_conn_args)
