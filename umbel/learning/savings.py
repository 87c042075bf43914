"""Applying the memory plan's choice of activation offloading and tiled MLPs to each training pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from umbel.config.base import BaseConfig
from umbel.learning.memory import OFFLOADING, TILING, MemoryPlan
from umbel.modeling.fast_paths import FastPaths, Obstacle
from umbel.modeling.layer_checks import check_compiled_layers, check_tiled_mlps
from umbel.modeling.layers import decoder_layers, wrapped_checkpoints
from umbel.modeling.offloading import Offloader
from umbel.modeling.target import Target
from umbel.modeling.tiling import dense_mlps, tiled_mlps
from umbel.scoring import Scorer
from umbel.utils.models import base_model


class Savings:
    """The ways in which the policy's checkpointed layers save memory. Creating it runs their start-up check."""

    def __init__(self, policy: Scorer, plan: MemoryPlan, args: BaseConfig, target: Target) -> None:
        self._policy, self._plan, self._target, self._base = policy, plan, target, base_model(policy.model)
        self._offloader = cache(Offloader)
        self._fallback = f"{type(self._base).__name__}'s MLPs are not tiled"
        for name in (OFFLOADING, TILING):
            if getattr(args, name) and not (args.gradient_checkpointing and decoder_layers(self._base)):
                raise ValueError(
                    f"`{name}=True` needs layers that transformers can checkpoint, and {type(self._base).__name__} has "
                    "none. Remove it."
                )
        if TILING in plan.thresholds:
            self._check_tiling()

    def applied(self) -> AbstractContextManager[None]:
        """Return a context for a forward pass. Its backward pass may run after the context has ended."""
        if not self._plan.thresholds:
            return nullcontext()
        return wrapped_checkpoints(decoder_layers(self._base), self._run_layer)

    def _check_tiling(self) -> None:
        base, target, is_expected = self._base, self._target, TILING in self._plan.expected
        obstacle = None
        if target.hooks_modules:
            obstacle = "ZeRO-3 would gather their weights for each tile"
        elif not any(map(dense_mlps, decoder_layers(base))):
            obstacle = "it has no dense MLP, and a mixture of experts routes the whole row at once"

        def check() -> None:
            check_tiled_mlps(base)
            if is_expected and self._policy.fast_paths["compiled_layers"]:
                routing = self._policy.replay.routing if self._policy.replay else None
                check_compiled_layers(base, target, self._policy.attention, True, routing, tiles=True)

        # A run that is not expected to tile does not list the path, and does not spend time on compiling it.
        paths = self._policy.fast_paths if is_expected else FastPaths()
        paths.check(TILING, check, self._fallback, obstacle and (Obstacle(obstacle) if is_expected else obstacle))
        if not paths[TILING]:
            del self._plan.thresholds[TILING]

    def _run_layer(
        self, layer: nn.Module, checkpointed: Callable[..., Any], function: Callable[..., Any], *args: Any, **rest: Any
    ) -> Any:
        if not args:  # A layer that takes its input by keyword gives the checkpoint nothing to save.
            return checkpointed(function, **rest)
        chosen = self._plan.choose(args[0].shape[-3:-1].numel() * self._policy.group.size)
        if TILING in chosen and self._may_tile(layer):
            function = partial(self._run_tiled, layer, function)
        if OFFLOADING in chosen:
            checkpointed = partial(self._offloader(args[0].device).run, checkpointed)
        return checkpointed(function, *args, **rest)

    def _run_tiled(self, layer: nn.Module, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        with tiled_mlps([layer], self._target.compiler if self._policy.fast_paths["compiled_layers"] else None):
            return function(*args, **keywords)

    def _may_tile(self, layer: nn.Module) -> bool:
        """Turn tiling off if FSDP2, which wraps the model only after start-up, would run collectives for each tile."""
        if not any(isinstance(each, FSDPModule) for mlp in dense_mlps(layer).values() for each in mlp.modules()):
            return True
        reason = "FSDP2 shards them apart from their layers. Use `TRANSFORMER_BASED_WRAP`"
        self._policy.fast_paths.turn_off(TILING, self._fallback, reason)
        del self._plan.thresholds[TILING]
        return False
