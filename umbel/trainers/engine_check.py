"""Training on stale weights must never be silent: after each sync, the engine is compared with the trained model."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from umbel.generation import EngineError, GenerationBackend, Sampling
from umbel.scoring import Scorer
from umbel.types import Prompt, TokenPair
from umbel.utils.models import inference
from umbel.utils.seeds import derive_seed

_ROWS, _TOKENS = 4, 16  # long enough to get past an opening that every policy writes alike
_FP32_GAP, _HALF_PRECISION_GAP = 0.01, 0.25


def rounding_gap(dtypes: Sequence[torch.dtype]) -> float:
    """The mean difference in log-probability, in nats, that computing in `dtypes` can explain."""
    return _FP32_GAP if set(dtypes) == {torch.float32} else _HALF_PRECISION_GAP


def check_engine(engine: GenerationBackend, scorer: Scorer, prompt: Prompt, sampling: Sampling, limit: float) -> float:
    """Return the mean gap over a few tokens after `prompt`, and raise if it is above `limit`.

    A real prompt, since a policy changes most on those, and only one that the engine has seen shows a stale cache.
    """
    plain = Sampling(min(_TOKENS, sampling.max_tokens), temperature=sampling.temperature)
    completions = engine.generate([replace(prompt, seed=derive_seed(prompt.seed, row)) for row in range(_ROWS)], plain)
    pairs = [TokenPair(prompt.ids, completion.ids) for completion in completions]
    theirs = torch.tensor([completion.logprobs for completion in completions])
    with inference(scorer.model), scorer.active():
        (passes,) = scorer.packer.pack(pairs, budget=len(prompt.ids) + _ROWS * _TOKENS)
        ours = torch.cat([scorer.score([pairs[row] for row in rows]).logprobs for rows in passes])
    # A low temperature magnifies rounding.
    gap = (ours.cpu() - theirs).abs().mean().item() * min(sampling.temperature, 1)
    if not gap <= limit:
        raise EngineError(
            f"{engine.name} does not hold the trained weights: just after a sync, its log-probabilities differ from "
            f"the trainer's by {gap:.3g} nats a token, and rounding explains {limit:g}. {engine.stale_remedy} If the "
            "engine is quantised on purpose, raise `vllm_max_logprob_gap`."
        )
    return gap
