"""A wrapper around `torch.compile` that compiles a function once for all sequence lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch.fx.experimental import _config as shape_config

F = TypeVar("F", bound=Callable[..., Any])

# Training, scoring and decoding each compile a layer's code, for up to three models. torch's default limit is 8.
_RECOMPILE_LIMIT = 64
_INDUCTOR_OPTIONS = {"triton.mix_order_reduction": False}  # its guard on the token count causes recompilations


@dataclass(frozen=True)
class Compiler:
    """A `torch.compile` backend and mode.

    Attributes:
        combines_kernels: Whether Inductor combines independent kernels into one launch, which helps when they are
            small.
        specializes_floats: Whether Python floats are compiled in as constants. Otherwise they become CPU tensors, and
            arithmetic on them needs a C++ compiler, whose first use takes about a minute.
    """

    backend: str = "inductor"
    mode: str | None = None
    combines_kernels: bool = False
    specializes_floats: bool = False

    def __call__(self, function: F, on_eager: Callable[[], None] | None = None) -> F:
        """Compile `function`. `on_eager` is called after each call that Dynamo runs without compiling."""
        compiled = _compiled(function, self)

        def call(*args: Any, **kwargs: Any) -> Any:
            result, was_compiled = compiled(*args, **kwargs)
            if on_eager and not was_compiled:
                on_eager()
            return result

        return cast(F, call)

    @staticmethod
    def is_available() -> bool:
        """Return False if the environment has switched `torch.compile` off."""
        return _compiled(torch.neg, Compiler("eager"))(torch.zeros(()))[1]


def graphs_compiled() -> int:
    """Return the number of graphs that Dynamo has compiled in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@cache
def _compiled(function: Callable[..., Any], compiler: Compiler) -> Callable[..., tuple[Any, bool]]:
    def traced(*args: Any, **kwargs: Any) -> tuple[Any, bool]:
        return function(*args, **kwargs), torch.compiler.is_compiling()

    # Dynamo caches per code object, so each function needs its own copy of the wrapper's code.
    own = FunctionType(traced.__code__.replace(), traced.__globals__, closure=traced.__closure__)
    settings: dict[str, Any] = {"mode": compiler.mode}
    if compiler.backend == "inductor":
        from torch._inductor import list_mode_options

        options = _INDUCTOR_OPTIONS | {"combo_kernels": compiler.combines_kernels}
        settings = {"options": list_mode_options(compiler.mode or "default") | options}
    compiled = torch.compile(own, dynamic=True, backend=compiler.backend, **settings)

    def call(*args: Any, **kwargs: Any) -> tuple[Any, bool]:
        # These settings are per thread, and checkpointed layers run again on autograd's thread.
        # DDP's graph splitting is off: a layer is small enough to overlap, and no start-up check would cover it.
        # Without hook guards, Dynamo would skip hooks that are added later.
        # Duck sizing would tie two sizes together that are equal in the first call by chance.
        limit = max(torch._dynamo.config.recompile_limit, _RECOMPILE_LIMIT)
        with (
            torch._dynamo.config.patch(
                recompile_limit=limit,
                optimize_ddp=False,
                skip_nnmodule_hook_guards=False,
                specialize_float=compiler.specializes_floats,
            ),
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled(*args, **kwargs)

    return call
