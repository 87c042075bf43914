"""The KV cache of one layer, either in the compute dtype or in int8."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class Int8(NamedTuple):
    """The fp32 values that an int8 KV cache needs besides its integers.

    A key is `integers * key scale * spread + center`, and a value is `integers * value scale`. Some models have a few
    key channels with a large bias or gain, which would otherwise use up the range of the integers.

    Attributes:
        key_scales, value_scales: The scale of each token and head, with shape `[pages, key heads, page size]`.
        center, spread: The offset and the scale of each key channel, with shape `[key heads, width]`. They never
            change while the cache exists.
    """

    key_scales: Tensor
    value_scales: Tensor
    center: Tensor
    spread: Tensor


class Pool(NamedTuple):
    """The KV cache of one layer. `keys` and `values` are `[pages, key heads, page size, width]`, and always finite."""

    keys: Tensor
    values: Tensor
    int8: Int8 | None = None

    @classmethod
    def like(cls, query: Tensor, key: Tensor, value: Tensor, pages: int, page: int, is_int8: bool = False) -> Self:
        """Create an empty cache for states like these, which are `[1, heads, tokens, width]`.

        An int8 cache takes the offsets and scales of its key channels from `query` and `key`.
        """
        dtype = torch.int8 if is_int8 else key.dtype
        keys, values = (each.new_zeros(pages, each.size(1), page, each.size(3), dtype=dtype) for each in (key, value))
        if not is_int8:
            return cls(keys, values)
        # The first token is an attention sink. It gets much of the attention, and its key is unlike the others.
        weights = F.pad(
            key.new_full((key.size(2) - 1, 1), 0.75 / (key.size(2) - 1), dtype=torch.float32), (0, 0, 1, 0), value=0.25
        )
        center = (key[0] * weights).sum(1)
        key_sizes = _log_size(((key[0] - center[:, None]).square() * weights).sum(1))
        query_sizes = _log_size(query[0].float().unflatten(0, (len(center), -1)).square().mean((1, 2)))
        # Scaling a channel down frees the integers' range for the others, but magnifies its error by its query's size.
        spread = (0.75 * key_sizes - 0.25 * query_sizes).exp()
        scales = (center.new_zeros(keys.shape[:3]) for _ in range(2))
        return cls(keys, values, Int8(next(scales), next(scales), center.contiguous(), spread.contiguous()))

    @property
    def paged(self) -> tuple[Tensor, ...]:
        """The tensors that have an entry for each page."""
        return self.keys, self.values, *(self.int8[:2] if self.int8 else ())

    def grown(self, pages: int) -> "Pool":
        """Return a copy with room for `pages` pages."""
        keys, values, *scales = (grown(each, pages) for each in self.paged)
        return Pool(keys, values, self.int8 and self.int8._replace(key_scales=scales[0], value_scales=scales[1]))

    def entries(self, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Return what `paged` stores for keys and values of shape `[tokens, key heads, width]`."""
        if self.int8 is None:
            return key, value
        states = (key.float() - self.int8.center) / self.int8.spread, value.float()
        scales = [(each.abs().amax(-1) / 127).clamp(min=1e-30) for each in states]
        integers = (each / scale[..., None] + 0.5 for each, scale in zip(states, scales, strict=True))
        return *(each.floor().to(torch.int8) for each in integers), *scales


def _log_size(squares: Tensor) -> Tensor:
    """Return the log of each channel's root mean square, relative to the other channels of its head."""
    logs = (squares + 1e-6 * squares.mean(-1, keepdim=True) + 1e-30).log() / 2
    return logs - logs.mean(-1, keepdim=True)


def grown(tensor: Tensor, size: int) -> Tensor:
    """Return `tensor` with zeros appended along its first dimension, up to `size`."""
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, size - len(tensor)))
