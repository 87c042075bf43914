"""The shared-prompt decoder: each prompt is prefilled and cached once, and finished rows leave the batch."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.generation.cache import SharedCache
from umbel.generation.linear import prepacked_linears
from umbel.generation.mixture import Mixture
from umbel.generation.protocol import GenerationBackend, Sampling
from umbel.generation.waves import WaveBudget, pad_left
from umbel.modeling.attention import routed_attention, routed_inputs
from umbel.modeling.layout import SharedLayout
from umbel.modeling.probe import UnsupportedModelError, own_logits, probe_pairs, require_same_logits, run_probe
from umbel.modeling.traits import require_plain_attention, rope_switch_length
from umbel.types import Completion, Ids, Prompt, TokenPair
from umbel.utils.models import index_tensor, inference

# Learning which rows have finished makes the host wait for an accelerator, so it asks only now and then.
_ACCELERATOR_CHECK_INTERVAL = 8


class SharedPromptDecoder(GenerationBackend):
    """A completion depends on its prompt and seed alone, not on the batch, the wave or the rank that drew it.

    Raises:
        UnsupportedModelError: If the decoder does not reproduce the model's own logits.
    """

    name = "decoder"

    def __init__(self, model: PreTrainedModel, budget: WaveBudget, teacher: PreTrainedModel | None = None) -> None:
        for each in (model, teacher) if teacher else (model,):
            run_probe(each, _prove_decoding)
        self._model = model
        self._budget = budget

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        waves = self._budget.waves(prompts, sampling.max_tokens, shares_prompts=True)
        with ExitStack() as modes:
            for model in (self._model, sampling.mixture.teacher) if sampling.mixture else (self._model,):
                modes.enter_context(inference(model))
                modes.enter_context(routed_attention(model))
                modes.enter_context(prepacked_linears(model, len(prompts)))
            return [completion for wave in waves for completion in self._sample(wave, sampling)]

    def _sample(self, prompts: list[Prompt], sampling: Sampling) -> list[Completion]:
        device, limit = self._model.device, sampling.max_tokens
        ids, mixture = [prompt.ids for prompt in prompts], sampling.mixture
        batch = _MixedBatch(self._model, ids, sampling, mixture) if mixture else _Batch(self._model, ids, limit)
        draws = torch.stack([_uniform(prompt.seed, limit) for prompt in prompts]).to(device, non_blocking=True)
        history, _ = pad_left(ids, device)
        start = history.size(1)
        history = torch.cat([history, history.new_zeros(len(prompts), limit)], dim=1)
        logprobs = torch.zeros(len(prompts), limit, device=device)
        stop_ids = index_tensor(sampling.stop_ids, device)
        processors = sampling.processors()
        check_interval = 1 if device.type == "cpu" else _ACCELERATOR_CHECK_INTERVAL

        live = torch.arange(len(prompts), device=device)
        stopped = torch.zeros(len(prompts), dtype=torch.bool, device=device)
        logits = batch.prefill()
        for step in range(limit):
            seen = history[live, : start + step] if sampling.repetition_penalty != 1 else None
            shaped = processors(seen, logits)
            tokens = shaped.argmax(-1) if sampling.greedy else _draw(shaped, draws[live, step])
            history[live, start + step] = tokens
            logprobs[live, step] = (logits / sampling.temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
            stopped |= (tokens[:, None] == stop_ids).any(-1)
            if step + 1 == limit:
                break
            if (step + 1) % check_interval == 0 and any(flags := stopped.tolist()):
                if not (order := _fill_gaps(flags)):
                    break
                kept = batch.keep(order)
                live, stopped, tokens = live[kept], stopped[kept], tokens[kept]
            logits = batch.step(tokens)

        rows = zip(history[:, start:].tolist(), logprobs.tolist(), strict=True)
        return [sampling.completion(ids, row_logprobs) for ids, row_logprobs in rows]


class _Batch:
    """The rows being decoded. Each forward pass returns their next fp32 logits."""

    def __init__(self, model: PreTrainedModel, prompts: list[Ids], max_tokens: int) -> None:
        self._model = model
        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
        self._owners = [numbers[prompt] for prompt in prompts]
        self._layout = SharedLayout([TokenPair(prompt, ()) for prompt in numbers], model.device)
        self._cache = SharedCache(self._layout, self._owners, max_tokens - 1, model.device)
        self._positions = index_tensor([[len(prompt)] for prompt in prompts], model.device)

    def prefill(self) -> Tensor:
        ends = index_tensor([places[-1] for places in self._layout.places], self._model.device)
        logits = self._model(**self._layout.inputs(self._cache.prefill), logits_to_keep=ends).logits
        return logits[0, index_tensor(self._owners, logits.device)].float()

    def step(self, tokens: Tensor) -> Tensor:
        logits = self._model(**routed_inputs(tokens[:, None], self._positions, self._cache.decode)).logits
        self._positions = self._positions + 1
        return logits[:, 0].float()

    def keep(self, order: list[int]) -> Tensor:
        self._cache.keep(order)
        kept = index_tensor(order, self._model.device)
        self._positions = self._positions[kept]
        return kept


class _MixedBatch(_Batch):
    """The same rows under the model and a teacher."""

    def __init__(self, model: PreTrainedModel, prompts: list[Ids], sampling: Sampling, mixture: Mixture) -> None:
        super().__init__(model, prompts, sampling.max_tokens)
        self._mixture = mixture
        self._temperature = sampling.temperature
        self._taught = _Batch(mixture.teacher, prompts, sampling.max_tokens)

    def prefill(self) -> Tensor:
        return self._mixture.logits(super().prefill(), self._taught.prefill(), self._temperature)

    def step(self, tokens: Tensor) -> Tensor:
        taught = self._taught.step(self._mixture.readable(tokens))
        return self._mixture.logits(super().step(tokens), taught, self._temperature)

    def keep(self, order: list[int]) -> Tensor:
        self._taught.keep(order)
        return super().keep(order)


def _uniform(seed: int, count: int) -> Tensor:
    """Draws in (0, 1]. Leaving 0 out means that a token of probability 0 is never chosen."""
    return 1 - torch.rand(count, generator=torch.Generator().manual_seed(seed))


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    cumulative = logits.softmax(-1).cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])
    return tokens[:, 0].clamp(max=logits.size(-1) - 1)  # NaN logits land past the end; they are reported later


def _fill_gaps(stopped: list[bool]) -> list[int]:
    """The live rows, with the last ones moved into the gaps so that all others keep their place."""
    live = [row for row, has_stopped in enumerate(stopped) if not has_stopped]
    return [live.pop() if stopped[place] else place for place in range(len(live))]


def _prove_decoding(model: PreTrainedModel) -> None:
    require_plain_attention(model)
    if rope_switch_length(model) is not None:
        raise UnsupportedModelError("its rotary frequencies change with the sequence's length")
    pairs = probe_pairs(model)
    completions = index_tensor([pair.completion for pair in pairs], model.device)
    with routed_attention(model):
        batch = _Batch(model, [pair.prompt for pair in pairs], completions.size(1))
        logits = [batch.prefill(), *(batch.step(tokens) for tokens in completions.T[:-1])]
    require_same_logits(model, torch.stack(logits, dim=1).flatten(0, 1), own_logits(model, pairs))
