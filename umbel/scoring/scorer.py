"""One forward pass from token pairs to log-probabilities, on the fastest path that the model is proven to allow."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.losses.head import chunked_logprobs, logprobs_and_entropy
from umbel.losses.regularizers import router_balance_loss
from umbel.modeling.attention import routed_attention
from umbel.modeling.head import float32_head, head_product, linear_head, measure_logit_transform, replaced_head
from umbel.modeling.layout import SharedLayout
from umbel.modeling.probe import UnsupportedModelError, own_logits, probe_pairs, require_same_logits, run_probe
from umbel.modeling.traits import require_plain_attention, rope_switch_length
from umbel.scoring.logits import RowScore, score_rows
from umbel.scoring.packing import Packer
from umbel.scoring.padded import PaddedLayout
from umbel.types import TokenPair
from umbel.utils.models import base_model, compute_dtype, index_tensor

logger = logging.getLogger(__name__)

T = TypeVar("T")


class TokenScores(NamedTuple):
    """All but the router loss are fp32 `[pairs, completion tokens]`, padded with zeros."""

    logprobs: Tensor
    entropy: Tensor
    row_scores: Tensor | None = None
    router_loss: Tensor | None = None


class Scorer:
    """Scores completions under `model`, which must already be on its device.

    Attributes:
        shares_prompts: Whether the model passed the probe of the shared-prompt layout.
        chunks_head: Whether it passed the probe of the chunked head.
        packer: Cuts pairs into forward passes that suit this model.
    """

    def __init__(self, model: nn.Module, temperature: float = 1.0, fp32_head: bool = False) -> None:
        self.model = model
        self._base = base_model(model)
        self._temperature = temperature
        self.fp32_head = fp32_head
        self._transform = self._probe(measure_logit_transform, "holds all its logits at once")
        self.chunks_head = self._transform is not None
        self.shares_prompts = bool(self._probe(_prove_shared_layout, "is scored on padded rows, prompts repeated"))
        self.packer = Packer(self.shares_prompts, rope_switch_length(self._base))

    def active(self) -> AbstractContextManager[None]:
        """Call `score`, and run the backward pass of its result, inside this context."""
        return routed_attention(self._base) if self.shares_prompts else nullcontext()

    def score(
        self,
        pairs: Sequence[TokenPair],
        wrapped: nn.Module | None = None,
        router_loss: bool = False,
        row_score: RowScore | None = None,
    ) -> TokenScores:
        """Score the completions in one forward pass, through `wrapped` if an engine such as DDP wraps the model."""
        device = self._base.device
        # A completion's last token predicts nothing, so only the router has a use for it.
        fed = pairs if router_loss else [TokenPair(prompt, completion[:-1]) for prompt, completion in pairs]
        layout = (SharedLayout if self.shares_prompts else PaddedLayout)(fed, device)
        places = _predicting_places(pairs, layout.places, device)
        inputs = layout.inputs()
        if hasattr(self._base.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = router_loss

        with ExitStack() as hooks:
            read_head = hooks.enter_context(self._scoring_head(pairs, places, row_score))

            def to_scores(_module: nn.Module, _args: Any, output: Any) -> TokenScores:
                logprobs, entropy, *row_scores = (_pad(values, pairs) for values in read_head(output))
                balance = self._router_loss(output, layout.token_counts()) if router_loss else None
                return TokenScores(logprobs, entropy, row_scores[0] if row_scores else None, balance)

            # DDP and FSDP follow the forward's result to find what the backward pass will reach.
            hooks.enter_context(self.model.register_forward_hook(to_scores, prepend=True))
            return TokenScores(*(wrapped or self.model)(**inputs))

    @contextmanager
    def _scoring_head(
        self, pairs: Sequence[TokenPair], places: Tensor, row_score: RowScore | None
    ) -> Iterator[Callable[[Any], tuple[Tensor, ...]]]:
        """Yield a function from the model's output to the flat log-probabilities, entropies and any row scores."""
        targets = index_tensor([token for pair in pairs for token in pair.completion], places.device)

        def rows(states: Tensor, to_logits: Callable[[Tensor], Tensor]) -> list[Tensor]:
            return [score_rows(states, to_logits, pairs, row_score)] if row_score else []

        def from_logits(output: Any) -> tuple[Tensor, ...]:
            logits = output.logits.flatten(0, 1)[places].float()
            return *logprobs_and_entropy(logits / self._temperature, targets), *rows(logits, torch.clone)

        if (transform := self._transform) is None:
            with float32_head(self._base) if self.fp32_head else nullcontext():
                yield from_logits
            return

        head = linear_head(self._base)
        results: list[tuple[Tensor, ...]] = []

        def from_hidden(hidden: Tensor) -> tuple[Tensor, ...]:
            dtype = torch.float32 if self.fp32_head else compute_dtype(hidden)
            hidden = hidden.flatten(0, 1).index_select(0, places.to(hidden.device)).to(dtype)
            tempered = replace(transform, temperature=self._temperature)
            scores = chunked_logprobs(hidden, head.weight, targets.to(hidden.device), head.bias, tempered)
            return *scores, *rows(hidden, lambda part: transform(head_product(head, part, dtype).float()))

        def collect(_module: nn.Module, _args: Any, result: tuple[Tensor, ...]) -> Tensor:
            results.append(result)
            return result[0].new_empty(1, 0, head.out_features)  # the model goes on with the logits of no tokens

        with replaced_head(head, from_hidden), head.register_forward_hook(collect):
            yield lambda _: results.pop()

    def _router_loss(self, output: Any, token_counts: Tensor) -> Tensor:
        top_k = self._base.config.get_text_config().num_experts_per_tok
        return router_balance_loss(
            [logits for logits in output.router_logits if logits is not None], top_k, token_counts
        )

    def _probe(self, probe: Callable[[PreTrainedModel], T], consequence: str) -> T | None:
        try:
            return run_probe(self._base, probe)
        except UnsupportedModelError as reason:
            logger.warning("%s %s, because %s.", type(self._base).__name__, consequence, reason)
            return None


def _prove_shared_layout(model: PreTrainedModel) -> bool:
    require_plain_attention(model)
    pairs = probe_pairs(model)
    layout = SharedLayout(pairs, model.device)
    with routed_attention(model):
        logits = model(**layout.inputs()).logits[0, _predicting_places(pairs, layout.places, model.device)]
    require_same_logits(model, logits, own_logits(model, pairs))
    return True


def _predicting_places(pairs: Sequence[TokenPair], places: list[list[int]], device: torch.device) -> Tensor:
    """Where the token before each completion token stands."""
    rows = (row[len(pair.prompt) - 1 : pair.length - 1] for pair, row in zip(pairs, places, strict=True))
    return index_tensor([place for row in rows for place in row], device)


def _pad(values: Tensor, pairs: Sequence[TokenPair]) -> Tensor:
    lengths = [len(pair.completion) for pair in pairs]
    width = max(lengths)
    cells = [row * width + column for row, length in enumerate(lengths) for column in range(length)]
    table = values.new_zeros(len(pairs) * width).index_copy(0, index_tensor(cells, values.device), values)
    return table.view(len(pairs), width)
