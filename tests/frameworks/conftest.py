"""The frameworks' tracing and telemetry are off, and their default addresses lead to a port that must stay unused."""

import os
import select
import socket

import pytest

UNUSED = socket.create_server(("127.0.0.1", 0))
_URL = f"http://127.0.0.1:{UNUSED.getsockname()[1]}"
_ADDRESSES = ["OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "LANGSMITH_ENDPOINT", "LOGFIRE_BASE_URL"]
# The proxies catch any address that a package does not let us set.
_PROXIES = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]

os.environ |= dict.fromkeys([*_ADDRESSES, "OTEL_EXPORTER_OTLP_ENDPOINT", *_PROXIES], _URL)
os.environ |= dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1,localhost")
os.environ |= dict.fromkeys(["OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1")
os.environ |= dict.fromkeys(["LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2", "LOGFIRE_SEND_TO_LOGFIRE"], "false")
os.environ |= {"OTEL_SDK_DISABLED": "true", "GRADIO_ANALYTICS_ENABLED": "False"}


@pytest.fixture(autouse=True)
def _no_default_address_is_used():
    yield
    if select.select([UNUSED], [], [], 0)[0]:
        with UNUSED.accept()[0] as connection:
            pytest.fail(f"A package connected to a default address: {connection.recv(80).splitlines()[:1]}")
