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
        self._padding = ~real
        self._layers: list[_Layer] = []
        self._calls = 0
        self._seat(owners)

    def prefill(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # Small half-precision products are slow on a CPU.
        dtype = torch.float32 if self._device.type == "cpu" else key.dtype
        prompt = [states[0, :, self._prompt_places].transpose(0, 1).to(dtype).contiguous() for states in (key, value)]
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
        width = self._padding.size(1)
        start = max(width + step + 1 - options.window, 0) if options.window else 0
        prompt_key, prompt_value = (states[:, :, start:] for states in layer.prompt)
        own_key, own_value = (states[:rows, :, max(start - width, 0) : step + 1] for states in layer.own)

        queries = query.reshape(rows, key.size(1), -1, query.size(-1)).to(own_key.dtype)
        on_prompt = options.cap(_scores(self._by_prompt(queries), prompt_key, options.scale))
        on_prompt.masked_fill_(self._padding[:, None, None, start:], -torch.inf)
        on_own = options.cap(_scores(queries, own_key, options.scale))
        weights = torch.cat([self._by_row(on_prompt), on_own], dim=-1).softmax(-1).to(own_value.dtype)
        prompt_weights, own_weights = weights.split([on_prompt.size(-1), on_own.size(-1)], dim=-1)
        output = self._by_row(self._by_prompt(prompt_weights) @ prompt_value) + own_weights @ own_value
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


def _scores(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """Attention scores in fp32. Some models' scores are large enough for half precision to distort the softmax."""
    if queries.is_cuda and queries.dtype != torch.float32:
        product = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        return product.unflatten(0, queries.shape[:2]).mul_(scale)
    return (queries @ keys.mT).float().mul_(scale)
