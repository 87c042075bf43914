"""The decoder's key-value cache: one copy of each prompt, and a preallocated row for each completion."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from umbel.generation.waves import pad_left
from umbel.modeling.attention import AttentionOptions
from umbel.modeling.layout import SharedLayout
from umbel.utils.models import index_tensor


@dataclass
class _Layer:
    """Keys and values, each `[prompts or rows, key heads, tokens, width]`."""

    prompt: list[Tensor]
    own: list[Tensor]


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
        self._padding = real.float().log()[:, None, None]  # to add to the scores
        self._layers: list[_Layer] = []
        self._calls = 0
        self._seat(owners)

    def prefill(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # In fp32: some models' scores are large enough for half precision to distort the softmax.
        prompt = [states[0, :, self._prompt_places].transpose(0, 1).float().contiguous() for states in (key, value)]
        own = [states.new_empty(len(self._owners), states.size(1), self._capacity, states.size(3)) for states in prompt]
        self._layers.append(_Layer(prompt, own))
        return self._layout.attention(query, key, value, options)

    def decode(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        step, number = divmod(self._calls, len(self._layers))
        self._calls += 1
        layer, rows = self._layers[number], len(query)
        for cached, new in zip(layer.own, (key, value), strict=True):
            cached[:rows, :, step] = new[:, :, 0]

        # Prompts end in the same column, so a window starts at the same place in every row.
        width = self._padding.size(-1)
        start = max(width + step + 1 - options.window, 0) if options.window else 0
        prompt_key, prompt_value = (states[:, :, start:] for states in layer.prompt)
        own_key, own_value = (states[:rows, :, max(start - width, 0) : step + 1] for states in layer.own)

        queries = query.reshape(rows, key.size(1), -1, query.size(-1)).float() * options.scale
        output, own_normalizer = _attend(options.cap(queries @ own_key.mT), own_value)
        if start < width:
            scores = options.cap(self._by_prompt(queries) @ prompt_key.mT).add_(self._padding[..., start:])
            on_prompt, normalizer = map(self._by_row, _attend(scores, prompt_value))
            output = output.lerp(on_prompt, (normalizer - own_normalizer).sigmoid())  # each part by its mass
        return output.reshape(rows, 1, query.size(1), -1).to(query.dtype)

    def keep(self, order: list[int]) -> None:
        """Go on with the rows `order`, in that order. Only rows that change place are copied."""
        if moves := [(place, row) for place, row in enumerate(order) if place != row]:
            targets, sources = index_tensor(moves, self._device).T
            filled = self._calls // len(self._layers)
            for layer in self._layers:
                for states in layer.own:
                    states[targets, :, :filled] = states[sources, :, :filled]

        owners = [self._owners[row] for row in order]
        live = sorted(set(owners))
        if len(live) <= len(self._padding) // 2:  # by halves, so that the copying stays linear
            kept = index_tensor(live, self._device)
            self._padding = self._padding[kept]
            for layer in self._layers:
                layer.prompt = [states[kept] for states in layer.prompt]
            owners = [live.index(owner) for owner in owners]
        self._seat(owners)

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
        """`[rows, key heads, queries, n]` to `[prompts, key heads, seats × queries, n]`."""
        return values.index_select(0, self._rows).unflatten(0, (-1, self._seats_each)).transpose(1, 2).flatten(2, 3)

    def _by_row(self, values: Tensor) -> Tensor:
        """The inverse of `_by_prompt`."""
        return values.unflatten(2, (self._seats_each, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._seats)


def _attend(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The output over these keys alone, and the logarithm of its softmax's denominator."""
    weights = scores.softmax(-1)
    return weights @ values, scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
