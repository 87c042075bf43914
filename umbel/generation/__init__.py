"""Generation back ends: prompts as ids in, unpadded completions out."""

from umbel.generation.continuous import ContinuousBatching
from umbel.generation.decoder import SharedPromptDecoder
from umbel.generation.engine.engine import Engine
from umbel.generation.engine.rows import Request
from umbel.generation.mixture import Mixture
from umbel.generation.plain import PlainGenerate
from umbel.generation.protocol import EngineError, GenerationBackend, Sampling
from umbel.generation.vllm.colocated import ColocatedVllm
from umbel.generation.vllm.servers import VllmServers
from umbel.generation.waves import WaveBudget
from umbel.modeling.probe import UnsupportedModelError
from umbel.modeling.vision import Vision

__all__ = [
    "ColocatedVllm",
    "ContinuousBatching",
    "Engine",
    "EngineError",
    "GenerationBackend",
    "Mixture",
    "PlainGenerate",
    "Request",
    "Sampling",
    "SharedPromptDecoder",
    "UnsupportedModelError",
    "Vision",
    "VllmServers",
    "WaveBudget",
]
