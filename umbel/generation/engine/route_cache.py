"""The experts of every token in the KV cache, which the engine records for routing replay."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from umbel.generation.engine.pages import Chain
from umbel.generation.engine.rows import Row
from umbel.kernels.kv_pool import grown
from umbel.modeling.routers import take_choices
from umbel.modeling.routing import Routing
from umbel.utils.tensors import index_tensor


class RouteCache:
    """A table with the same pages as the KV cache.

    A token's route is written wherever its keys are. A cached prefix therefore keeps its routes, and a rejected draft's
    route is overwritten with its keys.
    """

    def __init__(self, routing: Routing, routers: list[nn.Module], page: int, device: torch.device) -> None:
        self.routers = routers
        self._table = torch.from_numpy(np.zeros((0, page, len(routers), routing.top_k), routing.dtype)).to(device)

    def grow(self, pages: int) -> None:
        if pages > len(self._table):
            self._table = grown(self._table, pages)

    def write(self, places: Tensor) -> None:
        """Store the choices of the latest forward pass. A CUDA graph can capture this."""
        self._table.flatten(0, 1)[places] = torch.stack(take_choices(self.routers), 1).to(self._table.dtype)

    def read(self, chains: Sequence[tuple[Row, Chain]]) -> None:
        """Give each row the routes in its chain of pages, with one host sync for all of them.

        A row keeps the routes that it already has, because its tokens were sampled with them. A recomputation may
        choose other experts.
        """
        numbers = list({page.number for _, chain in chains for page, _ in chain})
        pages = dict(zip(numbers, self._table[index_tensor(numbers, self._table.device)].cpu().numpy(), strict=True))
        for row, chain in chains:
            experts = np.concatenate([pages[page.number][:tokens] for page, tokens in chain])
            row.experts = experts if row.experts is None else np.concatenate([row.experts, experts[len(row.experts) :]])
