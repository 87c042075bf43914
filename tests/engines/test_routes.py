"""Routing replay with real vLLM. Its CPU build has no Triton, and so cannot record routes itself."""

import json
from unittest.mock import patch

import numpy as np
import pytest
from pydantic import TypeAdapter

from tests.support.conformance import engine_model
from tests.support.models import tiny_model
from tests.support.routing import recorded
from tests.support.training import make_trainer
from umbel import EngineError, Prompt
from umbel.generation import Sampling, VllmServers
from umbel.generation.vllm.client import ServerClient
from umbel.generation.vllm.server import TransferOptions
from umbel.modeling.routing import Routing
from umbel.utils.distributed import Ranks


def test_colocated_vllm_is_asked_for_routes_and_its_refusal_names_the_option():
    with pytest.raises(ValueError, match=r"(?s)requires Model Runner V2.*`routing_replay` starts vLLM"):
        make_trainer(model=tiny_model("qwen3-moe", head_dim=32), use_vllm=True, routing_replay=True)


def test_a_server_needs_its_flag_and_its_encoding_of_routes_is_read(servers, tmp_path):
    from vllm.config import AuxOutputConfig
    from vllm.utils.serial_utils import numpy2base64

    def connect():
        transfer = TransferOptions("folder", tmp_path, 0)
        return VllmServers(engine_model(tied=True), [servers["tied"].url], 30, transfer, Ranks(), routing=routing)

    routing, experts = Routing((0,), (1,), 8, 2), np.arange(16, dtype=np.uint8).reshape(4, 2, 2) % 7
    with pytest.raises(EngineError, match="without `--enable-return-routed-experts`"):
        connect()

    # The real answers get what a server with the flag would add, in vLLM's own encodings.
    call, call_async = ServerClient.call, ServerClient.call_async

    def with_flag(client, path, *args, **keywords):
        answer = call(client, path, *args, **keywords)
        if path.startswith("/server_info"):
            enabled = TypeAdapter(AuxOutputConfig).dump_json(AuxOutputConfig(enable_return_routed_experts=True))
            assert answer["vllm_config"]["aux_output_config"].keys() == json.loads(enabled).keys()
            answer["vllm_config"]["aux_output_config"] = json.loads(enabled)
        return answer

    async def with_experts(client, path, *args, **keywords):
        answer = await call_async(client, path, *args, **keywords)
        for choice in answer["choices"] if path == "/v1/completions" else ():
            assert choice["routed_experts"] is None
            choice["routed_experts"] = numpy2base64(experts)
        return answer

    with patch.object(ServerClient, "call", with_flag), patch.object(ServerClient, "call_async", with_experts):
        (backend := connect()).sync()
        (completion,) = backend.generate([Prompt((7, 8, 9), seed=0)], Sampling(2))
        backend.close()
    assert recorded(completion).tolist() == experts[:, 1:].tolist()
    assert completion.routes[0].keys.tolist() == [7, 8, 9, completion.ids[0]]
