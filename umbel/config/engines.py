"""The options of the external generation backends: vLLM, and the continuous batching of transformers."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

from transformers import ContinuousBatchingConfig

from umbel.config.base import BaseConfig
from umbel.config.options import COUNT, POSITIVE, Rule, hint, option
from umbel.generation.vllm.server import TransferKind

_BATCHING = Rule(lambda c: c.use_transformers_continuous_batching, "`use_transformers_continuous_batching=True`")
_VLLM = Rule(lambda c: c.use_vllm, "`use_vllm=True`")
_COLOCATED = Rule(lambda c: c.use_vllm and c.vllm_mode == "colocate", "`use_vllm=True` and `vllm_mode='colocate'`")
_SERVER = Rule(lambda c: c.use_vllm and c.vllm_mode == "server", "`use_vllm=True` and `vllm_mode='server'`")
_ADDRESS = Rule(lambda c: _SERVER.holds(c) and not c.vllm_server_base_url, f"{_SERVER.words}, and no base URL")
_SET_BY_UMBEL = {
    *("model", "dtype", "load_format", "generation_config", "logprobs_mode", "worker_extension_cls", "max_model_len"),
    *("distributed_executor_backend", "enable_sleep_mode", "tensor_parallel_size", "gpu_memory_utilization"),
    *("model_impl", "trust_remote_code", "kv_cache_memory_bytes"),
}
_PORT = Rule(lambda port: 0 < port < 2**16, "a port number")


@dataclass
class EngineConfig(BaseConfig):
    """The options that select and configure an external generation backend."""

    _fixed_once_built = BaseConfig._fixed_once_built | {
        *("use_transformers_continuous_batching", "use_transformers_paged", "transformers_continuous_batching_config"),
        *("use_vllm", "vllm_mode", "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_gpu_memory_utilization"),
        *("vllm_max_model_length", "vllm_tensor_parallel_size", "vllm_engine_kwargs", "vllm_server_base_url"),
        *("vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_weight_transfer", "vllm_weights_dir"),
        "vllm_group_port",
    }

    use_transformers_continuous_batching: bool = option(
        False, "Whether to sample with the continuous batching of transformers instead of Umbel's engine."
    )
    use_transformers_paged: bool = option(False, "An older name for `use_transformers_continuous_batching`.")
    transformers_continuous_batching_config: dict[str, Any] | str | None = option(
        None,
        "Fields of transformers' `ContinuousBatchingConfig` to override. By default, the KV cache is sized to fit the "
        "requests.",
        needs=_BATCHING,
    )

    use_vllm: bool = option(False, "Whether to sample with vLLM instead of Umbel's engine.")
    vllm_mode: Literal["colocate", "server"] = option(
        "colocate",
        "Where vLLM runs: 'colocate' runs it in the training process, and 'server' sends requests to separate vLLM "
        "servers.",
        needs=_VLLM,
    )
    vllm_structured_outputs_regex: str | None = option(
        None, "A regular expression that completions must match. vLLM enforces it with structured outputs.", needs=_VLLM
    )
    vllm_max_logprob_gap: float | None = option(
        None,
        "After each weight sync, vLLM samples a short completion and the trainer scores it. The run stops if their "
        "log-probabilities differ by more than this value on average. The default is 0.01 if both compute in fp32, and "
        "0.25 otherwise.",
        Rule(lambda gap: gap > 0, "above 0"),
        _VLLM,
    )

    vllm_model_impl: str = option(
        "vllm", "The model implementation that colocated vLLM uses: 'vllm' or 'transformers'.", needs=_COLOCATED
    )
    vllm_enable_sleep_mode: bool = option(
        False,
        "Whether colocated vLLM frees the GPU memory of its weights and KV cache while the model trains.",
        needs=_COLOCATED,
    )
    vllm_gpu_memory_utilization: float = option(
        0.3,
        "The fraction of each GPU's memory that colocated vLLM may use.",
        Rule(lambda share: 0 < share <= 1, "above 0, up to 1"),
        _COLOCATED,
    )
    vllm_max_model_length: int | None = option(
        None,
        "The maximum combined length of a prompt and its completion in colocated vLLM, in tokens. The default is the "
        "longest sequence that fits in the KV cache.",
        COUNT,
        _COLOCATED,
    )
    vllm_tensor_parallel_size: int = option(
        1,
        "The number of ranks that share one colocated vLLM instance through tensor parallelism. It must divide the "
        "number of training processes.",
        COUNT,
        _COLOCATED,
    )
    vllm_engine_kwargs: dict[str, Any] | str | None = option(
        None, "Extra keyword arguments for `vllm.LLM` in colocate mode, such as `max_num_seqs`.", needs=_COLOCATED
    )

    vllm_server_base_url: str | None = option(
        None,
        "The base URL of the vLLM server, or several URLs separated by commas. It takes the place of "
        "`vllm_server_host` and `vllm_server_port`.",
        needs=_SERVER,
    )
    vllm_server_host: str = option(
        "0.0.0.0", "The host of the vLLM server. The default means the local machine.", needs=_ADDRESS
    )
    vllm_server_port: int = option(8000, "The port of the vLLM server.", _PORT, _ADDRESS)
    vllm_server_timeout: float = option(
        240.0,
        "The number of seconds for which a vLLM server may be unreachable, or produce no token, before the run stops.",
        POSITIVE,
        _SERVER,
    )
    vllm_weight_transfer: TransferKind = option(
        "auto",
        "How updated weights are sent to the vLLM servers: over 'nccl', or through a shared 'folder'. 'auto' uses NCCL "
        "if the trainer and the server both support it and `vllm_weights_dir` is not set.",
        needs=_SERVER,
    )
    vllm_weights_dir: str | None = option(
        None,
        "The folder through which weights are sent to the vLLM servers, which must see it under the same path. The "
        "default is a folder in `output_dir`.",
        needs=_SERVER,
    )
    vllm_group_port: int = option(
        51216,
        "The port on the trainer's machine for the NCCL group that sends weights to the first vLLM server. Each "
        "further server uses the next port.",
        _PORT,
        _SERVER,
    )

    def __post_init__(self) -> None:
        self.use_transformers_continuous_batching |= self.use_transformers_paged
        if isinstance(self.vllm_server_base_url, list | tuple):
            self.vllm_server_base_url = ",".join(self.vllm_server_base_url)
        super().__post_init__()

    def check(self) -> None:
        super().check()
        if self.use_vllm and self.use_transformers_continuous_batching:
            raise ValueError("`use_vllm` and `use_transformers_continuous_batching` are both on. Choose one.")
        if _COLOCATED.holds(self) and self.world_size % self.vllm_tensor_parallel_size:
            raise ValueError(
                f"`vllm_tensor_parallel_size={self.vllm_tensor_parallel_size}` must divide the {self.world_size} "
                "training processes. Change either."
            )
        if self.vllm_weights_dir and self.vllm_weight_transfer == "nccl":
            raise ValueError("`vllm_weights_dir` is for sending weights through a folder, not by NCCL. Remove one.")
        if ours := sorted(_SET_BY_UMBEL & set(self.vllm_engine_kwargs or ())):
            raise ValueError(
                f"`vllm_engine_kwargs` cannot hold {ours[0]!r}, which Umbel or another option sets. Remove it."
            )
        known = [field.name for field in dataclasses.fields(ContinuousBatchingConfig)]
        for key in self.transformers_continuous_batching_config or ():
            if key not in known or key in ("seed", "return_logprobs"):
                raise ValueError(f"`transformers_continuous_batching_config` cannot hold {key!r}.{hint(key, known)}")
        self.server_urls()

    def server_urls(self) -> list[str]:
        host = "127.0.0.1" if self.vllm_server_host == "0.0.0.0" else self.vllm_server_host
        listed = self.vllm_server_base_url or f"http://{f'[{host}]' if ':' in host else host}:{self.vllm_server_port}"
        urls = [url.strip().rstrip("/").removesuffix("/v1") for url in listed.split(",")]
        for url in urls:
            if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname or urls.count(url) > 1:
                raise ValueError(f"The vLLM server {url!r} must be named once, by a URL like 'http://127.0.0.1:8000'.")
        return urls
