"""The options that set the size of a rollout, and how many times it is trained on."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from umbel.config.options import COUNT, NON_NEGATIVE, needing, option
from umbel.config.sampling import SamplingConfig


class _Derived(int):
    """A size that was derived from other options. It is derived again when `dataclasses.replace` passes it back."""


@dataclass
class RolloutConfig(SamplingConfig):
    """The options that set how many completions are sampled together, and how many times they are trained on."""

    _fixed_while_training = SamplingConfig._fixed_while_training | {
        *("num_generations", "generation_batch_size", "steps_per_generation", "num_iterations"),
        *("adaptive_prompts", "difficulty_column", "mixture_column", "mixture_weights"),
    }

    num_generations: int = option(
        8,
        "The number of completions to sample for each prompt. They form the group within which advantages are "
        "computed.",
        COUNT,
    )
    num_generations_eval: int | None = option(
        None,
        "The number of completions to sample for each prompt in evaluation. The default is `num_generations`, or 1 if "
        "`eval_temperature` is 0.",
        COUNT,
    )
    generation_batch_size: int | None = option(
        None,
        "The number of completions that are sampled together (one rollout), summed over all ranks. The default is the "
        "number of completions in one optimizer step.",
        COUNT,
    )
    steps_per_generation: int | None = option(
        None,
        "Another way to set `generation_batch_size`, as a number of batches of `per_device_train_batch_size` "
        "completions on each rank. The default is `gradient_accumulation_steps`.",
        COUNT,
    )
    num_iterations: int = option(1, "The number of times that each generation batch is trained on.", COUNT)
    mask_truncated_completions: bool = option(
        False, "Whether to exclude from the loss the completions that were truncated at the length limit."
    )
    dynamic_sampling: bool = option(
        False,
        "Whether to replace each zero-variance group, in which all completions have the same reward, with a group "
        "sampled from a new prompt, as in DAPO.",
    )
    dynamic_sampling_max_rounds: int = option(
        3,
        "The maximum number of rounds in which `dynamic_sampling` replaces groups. Zero-variance groups that remain "
        "after the last round are kept.",
        COUNT,
        needing("dynamic_sampling"),
    )
    adaptive_prompts: bool = option(
        False,
        "Whether to skip most of the rows whose recent groups had zero variance, before sampling from them. Every row "
        "is still revisited from time to time. This changes the training distribution.",
    )
    difficulty_column: str | None = option(
        None,
        "A column that sorts the rows into difficulty buckets. `adaptive_prompts` then tracks each bucket instead of "
        "each row, so it can also skip rows that it has never seen.",
        needs=needing("adaptive_prompts"),
    )
    mixture_column: str | None = option(
        None, "A column that says which dataset each row belongs to. Each dataset then gets its own metrics."
    )
    mixture_weights: dict[str, Any] | str | None = option(
        None,
        "The weight of each value of `mixture_column`, such as `{'math': 3, 'code': 1}`. Prompts are drawn from the "
        "datasets in these proportions, whatever their sizes.",
    )

    def check(self) -> None:
        for name in ("generation_batch_size", "steps_per_generation"):
            if isinstance(getattr(self, name), _Derived):
                setattr(self, name, None)
        super().check()
        self._settle_rollout_size()
        self._check_prompt_options()
        batches, step = self.batches_per_rollout * self.num_iterations, self.gradient_accumulation_steps
        if 0 < self.max_staleness < (age := (step - math.gcd(batches, step) + batches - 1) // step):
            raise ValueError(
                f"A rollout serves up to {age + 1} steps, so its samples get {age} steps old even if none is sampled "
                f"ahead. Raise `max_staleness` to at least {age}, or use smaller rollouts."
            )

    @property
    def reuses_rollouts(self) -> bool:
        """Whether any rollout is still trained on after an optimizer step has changed the policy that sampled it."""
        return self.gradient_accumulation_steps % (self.batches_per_rollout * self.num_iterations) != 0

    @property
    def batches_per_rollout(self) -> int:
        if self.generation_batch_size is not None:
            return max(self.generation_batch_size // self.global_batch_size, 1)
        return self.steps_per_generation or self.gradient_accumulation_steps

    @property
    def requests_at_once(self) -> int:
        return self.batches_per_rollout * self.global_batch_size

    @property
    def prompts_per_rollout(self) -> int:
        return self.requests_at_once // self.num_generations

    @property
    def eval_group_size(self) -> int:
        return self.num_generations_eval or (1 if self.eval_temperature == 0 else self.num_generations)

    @property
    def eval_rows_at_once(self) -> int:
        # Sampling limits its own memory use, so an evaluation can take at least as many prompts as a rollout.
        return max(super().eval_rows_at_once // self.eval_group_size, self.prompts_per_rollout)

    def _check_prompt_options(self) -> None:
        if self.adaptive_prompts and self.num_generations == 1:
            raise ValueError(
                "`adaptive_prompts` compares completions of one prompt. Set `num_generations` to at least 2."
            )
        if (weights := self.mixture_weights) is None:
            return
        values = list(weights.values()) if isinstance(weights, dict) else []
        if not (all(isinstance(each, Real) and NON_NEGATIVE.holds(each) for each in values) and any(values)):
            raise ValueError(
                f"`mixture_weights` is {weights!r}, but must map each dataset's name to a number of 0 or more, and not "
                "all to 0."
            )
        if not self.mixture_column:
            raise ValueError("`mixture_weights` needs `mixture_column`, which says which dataset a row belongs to.")

    def _settle_rollout_size(self) -> None:
        size = self.generation_batch_size or self.batches_per_rollout * self.global_batch_size
        if self.steps_per_generation is not None and self.steps_per_generation * self.global_batch_size != size:
            raise ValueError(
                f"`generation_batch_size={size}` and `steps_per_generation={self.steps_per_generation}` give different "
                "rollout sizes. Set only one of them."
            )
        unit = math.lcm(self.global_batch_size, self.num_generations)
        if size % unit:
            nearest = [count * unit for count in (size // unit, size // unit + 1) if count]
            name = "steps_per_generation" if self.steps_per_generation else "gradient_accumulation_steps"
            batches = " or ".join(str(near // self.global_batch_size) for near in nearest)
            raise ValueError(
                f"A rollout of {size} completions must divide both into groups of `num_generations` = "
                f"{self.num_generations} and into batches of `per_device_train_batch_size` × processes = "
                f"{self.global_batch_size}. Set `generation_batch_size` to {' or '.join(map(str, nearest))}"
                + ("." if self.generation_batch_size else f", or `{name}` to {batches}.")
            )
        self.generation_batch_size = self.generation_batch_size or _Derived(size)
        self.steps_per_generation = self.steps_per_generation or _Derived(size // self.global_batch_size)
