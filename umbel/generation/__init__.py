"""Generation back ends: prompts as ids in, unpadded completions out."""

from umbel.generation.decoder import SharedPromptDecoder
from umbel.generation.plain import PlainGenerate
from umbel.generation.protocol import GenerationBackend, Sampling
from umbel.generation.waves import WaveBudget

__all__ = ["GenerationBackend", "PlainGenerate", "Sampling", "SharedPromptDecoder", "WaveBudget"]
