"""`torch.compile`, set up so that a function compiles once for all lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

# Training, scoring and decoding each compile a layer's code, for up to three models. torch's own limit is 8.
_MOST_VARIANTS = 64


@dataclass(frozen=True)
class Compiler:
    backend: str = "inductor"
    mode: str | None = None

    def __call__(self, function: F) -> F:
        return cast(F, _compiled(function, self.backend, self.mode))

    @staticmethod
    def is_available() -> bool:
        """False where the environment has made `torch.compile` do nothing."""
        return bool(_compiled(_one_if_compiled, "eager", None)(torch.zeros(())))


@cache
def _compiled(function: Callable[..., Any], backend: str, mode: str | None) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=True, backend=backend, mode=mode)

    def call(*args: Any, **kwargs: Any) -> Any:
        # At each call, since the settings are the thread's own, and checkpointed layers run again on another.
        # A layer is small enough for DDP to overlap, and DDP's splitting of graphs is nothing that a proof sees.
        # Unless told to look, the compiler would skip hooks that came later, such as those that collect router logits.
        limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)
        with torch._dynamo.config.patch(recompile_limit=limit, optimize_ddp=False, skip_nnmodule_hook_guards=False):
            return compiled(*args, **kwargs)

    return call


def _one_if_compiled(zero: torch.Tensor) -> torch.Tensor:
    return zero + torch.compiler.is_compiling()
