"""Training on stale weights must never be silent: after each sync, the engine is compared with the trained model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from umbel.generation import EngineError, GenerationBackend, Sampling
from umbel.types import Prompt, Sample
from umbel.utils.seeds import derive_seed

_ROWS, _TOKENS = 4, 16  # long enough to get past an opening that every policy writes alike
_FP32_GAP, _HALF_PRECISION_GAP = 0.01, 0.25


def rounding_gap(dtypes: Sequence[torch.dtype]) -> float:
    """The mean difference in log-probability, in nats, that computing in `dtypes` can explain."""
    return _FP32_GAP if set(dtypes) == {torch.float32} else _HALF_PRECISION_GAP


@dataclass(frozen=True)
class Trial:
    """A few tokens from one engine."""

    engine: str
    remedy: str
    temperature: float
    samples: list[Sample]

    @classmethod
    def run(cls, engine: GenerationBackend, prompt: Prompt, sampling: Sampling) -> "Trial":
        """On a real prompt, since a policy changes most on those, and only one seen before shows a stale cache."""
        plain = Sampling(
            min(_TOKENS, sampling.max_tokens), temperature=sampling.temperature, barred_id=sampling.barred_id
        )
        prompts = [Prompt(prompt.ids, seed=derive_seed(prompt.seed, row), images=prompt.images) for row in range(_ROWS)]
        samples = list(map(Sample, prompts, engine.generate(prompts, plain)))
        return cls(engine.name, engine.stale_remedy, sampling.temperature, samples)


def check_trials(trials: list[Trial], score: Callable[[list[Sample]], list[Tensor]], limit: float) -> float:
    """Return the largest mean gap between an engine's and the trainer's log-probabilities, or raise above `limit`."""
    gaps = []
    for trial in trials:
        ours = torch.stack(score(trial.samples))
        theirs = torch.tensor([sample.completion.logprobs for sample in trial.samples])
        gaps.append((ours - theirs).abs().mean().item() * min(trial.temperature, 1))  # a low one magnifies rounding
        if not gaps[-1] <= limit:
            raise EngineError(
                f"{trial.engine} does not hold the trained weights: just after a sync, its log-probabilities differ "
                f"from the trainer's by {gaps[-1]:.3g} nats a token, and rounding explains {limit:g}. {trial.remedy} "
                "If the engine is quantised on purpose, raise `vllm_max_logprob_gap`."
            )
    return max(gaps)
