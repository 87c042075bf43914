"""Generation back ends: prompts as ids in, unpadded completions out."""

from umbel.generation.continuous import ContinuousBatching
from umbel.generation.decoder import SharedPromptDecoder
from umbel.generation.mixture import Mixture
from umbel.generation.plain import PlainGenerate
from umbel.generation.protocol import EngineError, GenerationBackend, Sampling
from umbel.generation.vllm.colocated import ColocatedVllm
from umbel.generation.vllm.servers import VllmServers
from umbel.generation.waves import WaveBudget

__all__ = [
    "ColocatedVllm",
    "ContinuousBatching",
    "EngineError",
    "GenerationBackend",
    "Mixture",
    "PlainGenerate",
    "Sampling",
    "SharedPromptDecoder",
    "VllmServers",
    "WaveBudget",
]
