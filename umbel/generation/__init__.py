"""Generation backends, which take prompts as token ids and return unpadded completions.

`__all__` lists what you need to use Umbel's engine on its own. The other names are for the rest of Umbel.
"""

from umbel.generation.continuous import ContinuousBatching as ContinuousBatching
from umbel.generation.decoder import SharedPromptDecoder as SharedPromptDecoder
from umbel.generation.engine.engine import Engine
from umbel.generation.engine.rows import Request
from umbel.generation.mixture import Mixture as Mixture
from umbel.generation.plain import PlainGenerate as PlainGenerate
from umbel.generation.protocol import EngineError, Sampling
from umbel.generation.protocol import GenerationBackend as GenerationBackend
from umbel.generation.vllm.colocated import ColocatedVllm as ColocatedVllm
from umbel.generation.vllm.servers import VllmServers as VllmServers
from umbel.generation.waves import WaveBudget
from umbel.modeling.probe import UnsupportedModelError
from umbel.modeling.vision import Vision

__all__ = ["Engine", "EngineError", "Request", "Sampling", "UnsupportedModelError", "Vision", "WaveBudget"]
