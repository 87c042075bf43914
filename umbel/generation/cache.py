"""The decoder's key-value cache: one copy of each prompt, and a row for each completion."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from umbel.generation.own_tokens import OwnTokens
from umbel.generation.waves import pad_left
from umbel.modeling.attention import AttentionOptions
from umbel.modeling.layout import SharedLayout
from umbel.utils.models import index_tensor


@dataclass
class _Layer:
    """The prompts' keys and values are each `[key heads, prompts, tokens, width]`."""

    prompt: list[Tensor]
    own: OwnTokens


class SharedCache:
    """Provides the `Attention` of the prefill and of each decoding step.

    Args:
        layout: The distinct prompts.
        owners: For each row, the number of its prompt.
        capacity: How many tokens a row may append.
    """

    def __init__(self, layout: SharedLayout, owners: list[int], capacity: int, device: torch.device) -> None:
        self._layout = layout
        self._capacity = capacity
        self._device = device
        self._prompt_places, real = pad_left(layout.places, device)
        self._padding = real.float().log()[:, None]  # to add to the scores
        self._layers: list[_Layer] = []
        self._calls = 0
        self._seat(owners)

    def prefill(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # In fp32: some models' scores are large enough for half precision to distort the softmax.
        prompt = [states[0, :, self._prompt_places].float().contiguous() for states in (key, value)]
        self._layers.append(_Layer(prompt, OwnTokens(key, value, len(self._owners), self._capacity)))
        return self._layout.attention(query, key, value, options)

    def decode(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        layer, rows = self._layers[self._calls % len(self._layers)], len(query)
        self._calls += 1
        layer.own.append(key, value)

        # Prompts end in the same column, so a window starts at the same place in every row.
        width = self._padding.size(-1)
        start = max(width + layer.own.length - options.window, 0) if options.window else 0
        queries = query.reshape(rows, key.size(1), -1, query.size(-1)).float() * options.scale
        scores = options.cap(layer.own.scores(queries, max(start - width, 0)))
        if start < width:
            # The whole prompt then competes with the row's own tokens as a single key.
            value, score = self._attend_to_prompts(queries, layer.prompt, start, options)
            weights = torch.cat([score, scores], dim=-1).softmax(-1)
            output = layer.own.mix(weights[..., 1:]).addcmul_(weights[..., :1], value)
        else:
            output = layer.own.mix(scores.softmax(-1))
        return output.view(rows, 1, query.size(1), -1).to(query.dtype)

    def keep(self, order: list[int]) -> None:
        """Go on with the rows `order`, in that order. Only rows that change place are copied."""
        if moves := [(place, row) for place, row in enumerate(order) if place != row]:
            targets, sources = index_tensor(moves, self._device).T
            for layer in self._layers:
                layer.own.move(targets, sources)

        owners = [self._owners[row] for row in order]
        live = sorted(set(owners))
        if len(live) <= len(self._padding) // 2:  # by halves, so that the copying stays linear
            kept = index_tensor(live, self._device)
            self._padding = self._padding[kept]
            for layer in self._layers:
                layer.prompt = [states.index_select(1, kept) for states in layer.prompt]
            owners = [live.index(owner) for owner in owners]
        self._seat(owners)

    def _attend_to_prompts(
        self, queries: Tensor, prompt: list[Tensor], start: int, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Each row's output over its prompt alone, and the logarithm of that softmax's denominator."""
        keys, values = (states[:, :, start:] for states in prompt)
        scores = options.cap(self._by_prompt(queries) @ keys.mT).add_(self._padding[..., start:])
        weights = scores.softmax(-1)
        normalizer = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log_()
        return self._by_row(weights @ values), self._by_row(normalizer)

    def _seat(self, owners: list[int]) -> None:
        """Give each row a seat in a `[prompts, seats]` grid, in which a prompt's queries form one matrix."""
        self._owners = owners
        self._seats_each = max(Counter(owners).values())
        taken: Counter[int] = Counter()
        seats = []
        for owner in owners:
            seats.append(owner * self._seats_each + taken[owner])
            taken[owner] += 1
        row_in_seat = {seat: row for row, seat in enumerate(seats)}
        grid = range(len(self._padding) * self._seats_each)
        self._seats = index_tensor(seats, self._device)
        self._rows = index_tensor([row_in_seat.get(seat, 0) for seat in grid], self._device)

    def _by_prompt(self, values: Tensor) -> Tensor:
        """`[rows, key heads, queries, n]` to `[key heads, prompts, seats × queries, n]`."""
        seated = values.transpose(0, 1).index_select(1, self._rows)
        return seated.view(len(seated), len(self._padding), -1, seated.size(-1))

    def _by_row(self, values: Tensor) -> Tensor:
        """The inverse of `_by_prompt`."""
        return (
            values.view(len(values), len(self._rows), -1, values.size(-1)).transpose(0, 1).index_select(0, self._seats)
        )
