"""The memory plan, which sets the budgets for packs and for sampling, and chooses how to save memory."""

import logging
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from umbel.config.base import BaseConfig
from umbel.learning.needs import Needs
from umbel.modeling.footprint import stored_bytes
from umbel.utils.memory import as_text, free_bytes, host_bytes, total_bytes

logger = logging.getLogger(__name__)

# These are the names of the options that the plan turns on where they are None. The first two are in order of cost.
OFFLOADING, TILING, OPTIMIZER = "activation_offloading", "tiled_mlp", "offload_optimizer_for_sampling"

_LONGEST_PASS = 2**26
_RESERVE = 0.06  # This share of the GPU is left for fragmentation, workspaces and CUDA graphs.
# Budgets are rounded down coarsely, so that a small change in free memory seldom changes them.
_TOKEN_STEP, _STEPS_OF_DEVICE = 256, 64
_LEFT_FREE = 0.25  # Activations that could be recomputed leave this share of the GPU to sampling and rewards.
# A pack with this many elements in its hidden states saturates a GPU, so a larger one would only take more memory.
_ENOUGH_ELEMENTS, _FEWEST_ENOUGH, _MOST_ENOUGH = 2**25, 16384, 65536


class MemoryPlan:
    """The division of a GPU's memory between the parts of a run. `print` shows it as a table.

    On other devices, `needs` is None and the plan sets no budgets.

    Args:
        free, total: The bytes of device memory that the run can use, and that the device has.
        host: The bytes of host memory that this rank can pin. By default they are not limited.

    Attributes:
        available: The free bytes, minus a reserve.
        pack_tokens: The maximum number of tokens in a forward pass, unless `max_tokens_per_microbatch` is set.
        generation_bytes: The memory budget for sampling, unless `generation_memory_gb` is set.
        ceiling: A further limit on the tokens in a pack, which is set once a pack has run out of memory.
        thresholds: For each of "activation_offloading" and "tiled_mlp" that the run may use, the number of tokens above
            which a training pass uses it.
        has_kept: Whether a layer has kept activations that gradient checkpointing could have recomputed.
    """

    def __init__(
        self, args: BaseConfig, needs: Needs | None = None, free: int = 0, total: int = 0, host: int | None = None
    ) -> None:
        self._args, self.needs, self._reserve, self._host = args, needs, int(_RESERVE * total), host
        self.available = free - self._reserve
        self.pack_tokens: int | None = None
        self.generation_bytes: int | None = None
        self.ceiling: int | None = None
        self.has_kept, self._may_keep, self._total = False, True, total
        self.thresholds = {name: 0 for name in (OFFLOADING, TILING) if getattr(args, name)}
        if args.device.type not in ("cuda", "cpu"):
            self.thresholds.pop(OFFLOADING, None)
        self._last_chosen: list[str] = []
        self._announced: set[str] = set()
        if needs is not None:
            self.needs = needs = self._with_options(needs)
            self.thresholds = self._thresholds(needs, self.available)
            enough = min(max(_ENOUGH_ELEMENTS // needs.policy.width, _FEWEST_ENOUGH), _MOST_ENOUGH)
            self.pack_tokens = max(self._most_tokens(needs, self.available, enough * needs.group), _TOKEN_STEP)
            room = self._room_to_sample(needs, self.available)
            self.generation_bytes = max(room - room % (total // _STEPS_OF_DEVICE), needs.least_budget)

    @classmethod
    def for_run(cls, policy: nn.Module, args: BaseConfig, **parts: Any) -> "MemoryPlan":
        """Make the plan for `args.device`, before the models are moved there. `parts` are the keywords of `Needs.of`.

        Raises:
            ValueError: If the run cannot fit.
        """
        given = policy, parts.get("reference"), *parts.get("teachers", ())
        models = [each for each in given if isinstance(each, nn.Module)]
        is_spread = any(len(set((getattr(each, "hf_device_map", None) or {}).values())) > 1 for each in models)
        if args.device.type != "cuda" or is_spread:
            return cls(args)
        resident = stored_bytes({each for model in models for each in model.parameters() if each.is_cuda})
        total = total_bytes(args.device)
        needs = Needs.of(policy, args, total, **parts)
        # Under ZeRO-3, only this rank's shard of the weights is loaded.
        resident = min(resident, sum(needs.lasting()[name] for name in ("weights", "reference", "teachers")))
        host = host_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        plan = cls(args, needs, free_bytes(args.device) + resident, total, host)
        plan.require_fit()
        return plan

    @property
    def peak(self) -> int:
        """The predicted peak of allocated bytes, if packs are full and every completion reaches its maximum length.

        It does not count activations that layers keep only because there is room.
        """
        if self.needs is None:
            return 0
        tokens, budget = self._budgets(self.needs)
        return self._in_pass(self.needs, tokens).peak(tokens, budget)

    @property
    def expected(self) -> list[str]:
        """The options that the longest possible pass or the sampling will use in order to save memory."""
        longest = self._longest_pass(self.needs) if self.needs else 1
        return self._used_by(longest) + [OPTIMIZER] * bool(self.needs and self.needs.offload_optimizer_for_sampling)

    def choose(self, tokens: int) -> list[str]:
        """Return the options with which a training pass over `tokens` tokens saves memory."""
        self._last_chosen = self._used_by(tokens)
        self._announce(self._last_chosen)
        return self._last_chosen

    def save_more(self, tokens: int) -> bool:
        """Turn on the next option after a pass of `tokens` tokens has run out of memory, if one is left."""
        for name, threshold in self.thresholds.items() if self._args.gradient_checkpointing else ():
            # Somewhat shorter samples would probably run out of memory too.
            if name not in self._last_chosen and threshold > tokens // 2:
                self.thresholds[name] = tokens // 2
                self._announced.add(name)
                logger.warning(
                    "A sample of %d tokens ran out of memory. It runs again with %s.", tokens, self._described(name)
                )
                return True
        return False

    def require_fit(self) -> None:
        """Raise unless the longest sample fits.

        If the user has set a budget and the failure is not certain, only warn.
        """
        if (needs := self.needs) is None:
            return
        self._require_host_memory(needs)
        needs = _using(needs, self.thresholds)
        if needs.least <= self.available:
            self._announce(self.expected)
            self._warn_of_long_rows(needs)
            return
        is_overruled = self._args.max_tokens_per_microbatch or self._explicit_generation_bytes()
        certain = sum(needs.lasting().values())
        certain += sum(needs.training(0).get(name, 0) for name in ("gradients", "optimizer state"))
        message = (
            f"This run needs at least {as_text(needs.least)} on each GPU, and {as_text(self.available)} is "
            f"available.\n\n{self._table(needs, needs.longest, needs.least_budget)}\n\n{self._remedies(needs)}"
        )
        if certain > self.available + self._reserve:
            raise ValueError(message)
        if not is_overruled:
            budget = "max_tokens_per_microbatch" if needs.trains else "generation_memory_gb"
            raise ValueError(f"{message}\nThese sizes are estimates. To try the run all the same, set `{budget}`.")
        logger.warning("%s\nIt goes ahead, because a memory budget was set explicitly.", message)

    def budget_now(self) -> int | None:
        """Return the memory budget of the next rollout. It is below the planned one only if that no longer fits."""
        if self.needs is None or self.generation_bytes is None or self._explicit_generation_bytes():
            return None
        # A sharded model's replica is already in memory at this point.
        copy = 0 if self.needs.sharding.weights < 1 else self.needs.engine_copy
        if self.generation_bytes > (room := free_bytes(self._args.device) - copy) > 0:
            self.generation_bytes = max(room - self._reserve, room // 2)
            logger.warning(
                "Something else has taken memory on the GPU, so sampling now gets %s.", as_text(self.generation_bytes)
            )
        return self.generation_bytes

    def room_check(self, tokens: int) -> Callable[[], bool]:
        """Return a function that says whether the next layer of a pass over `tokens` tokens may keep its activations.

        Keeping them saves their recomputation and changes no result, so it may depend on the memory that is free now.
        """
        args, device = self._args, self._args.device
        options = getattr(args, "activation_checkpointing_kwargs", None) or args.gradient_checkpointing_kwargs
        is_explicit = args.max_tokens_per_microbatch or set(options or ()) - {"use_reentrant"}
        if self.needs is None or is_explicit or self.ceiling or not self._may_keep or self._used_by(tokens):
            return lambda: False
        room = free_bytes(device) - _LEFT_FREE * self._total - sum(self.needs.training(tokens).values())
        limit = torch.cuda.memory_allocated(device) + room

        def has_room() -> bool:
            fits = room > 0 and torch.cuda.memory_allocated(device) < limit
            self.has_kept |= fits
            return fits

        return has_room

    def stop_keeping(self) -> None:
        """Recompute every checkpointed layer from now on."""
        self.has_kept = self._may_keep = False

    def state_dict(self) -> dict[str, int | None]:
        budgets = {name: getattr(self, name) for name in ("pack_tokens", "generation_bytes", "ceiling")}
        budgets |= {name: tokens for name, tokens in self.thresholds.items() if getattr(self._args, name) is None}
        return budgets | {"explicit_tokens": self._args.max_tokens_per_microbatch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Adopt a checkpoint's budgets if they fit, because other budgets would change the floating-point rounding."""
        is_unchanged = state.get("explicit_tokens") == self._args.max_tokens_per_microbatch
        self.ceiling = state.get("ceiling") if is_unchanged else None
        if self.ceiling:
            logger.warning(
                "A pack ran out of memory before this checkpoint was saved, so packs still have at most %d tokens. "
                "If that memory is free again, set `max_tokens_per_microbatch` to lift the bound.",
                self.ceiling,
            )
        if (needs := self.needs) is None or not state.get("pack_tokens"):
            return
        room, tokens, budget = self.available + self._reserve // 2, state["pack_tokens"], state["generation_bytes"]
        for name, most in self._thresholds(needs, room).items():
            if name in self.thresholds and state.get(name, most + 1) <= most:
                self.thresholds[name] = state[name]
        if tokens == self.pack_tokens or tokens <= self._most_tokens(needs, room, tokens):
            self.pack_tokens = tokens
        if budget <= self._room_to_sample(needs, room):
            self.generation_bytes = budget
        if self.pack_tokens != tokens or (needs.requests and self.generation_bytes != budget):
            logger.warning(
                "The GPU has less free memory than when the checkpoint was saved, so packs or the KV cache are "
                "smaller. The run goes on with the same data, but its results will differ by rounding."
            )

    def __str__(self) -> str:
        if self.needs is None:
            return "There is no memory plan, because the run is not on a single CUDA device."
        tokens, budget = self._budgets(self.needs)
        table = self._table(self._in_pass(self.needs, tokens), tokens, budget)
        return "\n".join([table, *(f"  It uses {self._described(name)}." for name in self.expected)])

    def _with_options(self, needs: Needs) -> Needs:
        """Apply the options that are set, and offload the optimizer's state if sampling would not fit beside it."""
        args, given = self._args, getattr(self._args, OPTIMIZER, None)
        explicit: dict[str, Any] = {name: bool(getattr(args, name)) and needs.trains for name in (OFFLOADING, TILING)}
        staying = replace(needs, offload_optimizer_for_sampling=False, **explicit)
        moving = replace(staying, offload_optimizer_for_sampling=True)
        if needs.sharding.casts or not needs.trains or not needs.sampling(0):
            return staying
        budget = max(self._explicit_generation_bytes(), needs.least_budget)
        is_tight = sum(staying.lasting().values()) + sum(staying.sampling(budget).values()) > self.available
        helps = is_tight and needs.optimizer_state and self._host_holds(moving, needs.longest)
        return moving if given or (given is None and helps) else staying

    def _thresholds(self, needs: Needs, room: int) -> dict[str, int]:
        """Give each option that is not set the most tokens that fit with only the cheaper options."""
        thresholds = {}
        for name in (OFFLOADING, TILING) if needs.trains and needs.checkpoints else ():
            given, leaner = getattr(self._args, name), _using(needs, [name])
            helps = sum(leaner.training(_LONGEST_PASS).values()) < sum(needs.training(_LONGEST_PASS).values())
            if given or (given is None and helps and self._host_holds(leaner, needs.longest)):
                thresholds[name], needs = 0 if given else self._most_tokens(needs, room, _LONGEST_PASS), leaner
        return thresholds

    def _used_by(self, tokens: int) -> list[str]:
        return [name for name, threshold in self.thresholds.items() if tokens > threshold]

    def _in_pass(self, needs: Needs, tokens: int) -> Needs:
        return _using(needs, self._used_by(tokens))

    def _longest_pass(self, needs: Needs) -> int:
        return max(self._budgets(needs)[0], getattr(self._args, "max_length", None) or 0)

    def _described(self, name: str) -> str:
        tokens = self.thresholds.get(name)
        return f"`{name}`" + (f" in passes of more than {tokens:,} tokens" if tokens else "")

    def _announce(self, names: list[str]) -> None:
        for name in names:
            if name not in self._announced and getattr(self._args, name) is None:
                self._announced.add(name)
                logger.warning("To fit on the GPU, the run uses %s.", self._described(name))

    def _host_holds(self, needs: Needs, tokens: int) -> bool:
        return self._host is None or sum(needs.on_host(tokens).values()) <= self._host

    def _require_host_memory(self, needs: Needs) -> None:
        """Raise if an option that is set needs too much host memory, and warn if only a row of `max_length` would."""
        longest = self._longest_pass(needs)
        for each, tokens, is_certain in (needs, needs.longest, True), (self._in_pass(needs, longest), longest, False):
            if self._host_holds(each, tokens):
                continue
            names = " and ".join(f"`{name}`" for name in (OFFLOADING, OPTIMIZER) if getattr(each, name))
            message = (
                f"With {names}, a pass of {tokens:,} tokens needs {as_text(sum(each.on_host(tokens).values()))} of "
                f"pinned host memory for each process, and {as_text(self._host or 0)} is free."
            )
            if is_certain:
                raise ValueError(f"{message} Free host memory, use shorter samples, or set {names} to False.")
            logger.warning("%s The layers that do not fit there will stay on the GPU.", message)

    def _warn_of_long_rows(self, needs: Needs) -> None:
        """Warn if a row of `max_length` tokens would not fit. This is no error, because all rows may be shorter."""
        limit = getattr(self._args, "max_length", None)
        if limit and needs.peak(limit, needs.least_budget) > self.available:
            logger.warning(
                "`max_length` is %d, but by the memory plan only a row of up to about %d tokens fits on the GPU. A "
                "longer one will stop the run. Lower `max_length` unless all rows are shorter than that.",
                *(limit, self._most_tokens(needs, self.available, limit)),
            )

    def _explicit_generation_bytes(self) -> int:
        return int((getattr(self._args, "generation_memory_gb", None) or 0) * 2**30)

    def _budgets(self, needs: Needs) -> tuple[int, int]:
        tokens = self._args.max_tokens_per_microbatch or self.pack_tokens or 0
        tokens = max(min(tokens, self.ceiling or tokens), needs.longest)
        return tokens, self._explicit_generation_bytes() or self.generation_bytes or 0

    @staticmethod
    def _most_tokens(needs: Needs, room: int, most: int) -> int:
        room -= sum(needs.lasting().values())
        sizes = range(0, most + 1, _TOKEN_STEP)
        return sizes[max(bisect_right(sizes, room, key=lambda tokens: sum(needs.training(tokens).values())) - 1, 0)]

    @staticmethod
    def _room_to_sample(needs: Needs, room: int) -> int:
        return room - sum(needs.lasting().values()) - needs.engine_copy

    def _table(self, needs: Needs, tokens: int, budget: int) -> str:
        phases = {"always": needs.lasting(), "training": needs.training(tokens), "sampling": needs.sampling(budget)}
        rows = [(when, what, size) for when, parts in phases.items() for what, size in parts.items() if size]
        rows += [("", "peak", needs.peak(tokens, budget)), ("", "available", self.available)]
        rows += [("host", what, size) for what, size in needs.on_host(tokens).items() if size]
        width = max(len(what) for _, what, _ in rows)
        return "\n".join(f"  {when:<8}  {what:<{width}}  {as_text(size):>11}" for when, what, size in rows)

    def _remedies(self, needs: Needs) -> str:
        fitting: dict[str, str] = {}
        for change, other in needs.alternatives():
            # Among the values of one option, the first that fits is the smallest change.
            if other.least <= self.available:
                kind = change.rstrip("`0123456789").partition(" on ")[0]
                fitting.setdefault(kind, f"  - {change}, which needs about {as_text(other.least)}")
        if not fitting:
            return "No single option would make it fit. Choose a smaller model, or free memory on the GPU."
        return "\n".join(["Any one of these would make it fit:", *fitting.values()])


def _using(needs: Needs, names: Iterable[str]) -> Needs:
    options: dict[str, Any] = dict.fromkeys(names, True)
    return replace(needs, **options)
