import pytest

from tests.engines.servers import Server

NCCL = [
    "--weight-transfer-config",
    '{"backend":"nccl"}',
    "--worker-extension-cls",
    "tests.engines.gloo.WorkerExtension",
]


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    started = []

    def start(**options):
        started.append(Server(tmp_path_factory.mktemp("server"), **options))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture(scope="session")
def servers(launch):
    """They start side by side. The untied one also takes weights by the NCCL routes."""
    started = {"tied": launch(tied=True), "untied": launch(flags=NCCL)}
    for server in started.values():
        server.wait()
    started["untied"].client.call("/collective_rpc", {"method": "install_gloo"})
    return started
