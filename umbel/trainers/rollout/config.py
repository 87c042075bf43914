"""The options that say how large a rollout is, and how often it is trained on."""

import math
from dataclasses import dataclass

from umbel.config.options import COUNT, needing, option
from umbel.config.sampling import SamplingConfig


class _Derived(int):
    """A size that we worked out, and must work out again when `dataclasses.replace` hands it back."""


@dataclass
class RolloutConfig(SamplingConfig):
    """How many completions are sampled at a time, and how often they are trained on."""

    _fixed_while_training = SamplingConfig._fixed_while_training | {
        *("num_generations", "generation_batch_size", "steps_per_generation", "num_iterations")
    }

    num_generations: int = option(8, "Completions for each prompt.", COUNT)
    num_generations_eval: int | None = option(
        None, "The same in evaluation. By default `num_generations`, or 1 if `eval_temperature` is 0.", COUNT
    )
    generation_batch_size: int | None = option(
        None, "Completions in a rollout, over all ranks. By default, those of one optimizer step.", COUNT
    )
    steps_per_generation: int | None = option(
        None, "The same size, counted in batches. By default, `gradient_accumulation_steps`.", COUNT
    )
    num_iterations: int = option(1, "How often each rollout is trained on.", COUNT)
    mask_truncated_completions: bool = option(False, "Give no loss to completions that the length limit cut short.")
    dynamic_sampling: bool = option(False, "Replace groups of equal rewards with groups from further prompts.")
    dynamic_sampling_max_rounds: int = option(3, "The most rounds of replacement.", COUNT, needing("dynamic_sampling"))

    def check(self) -> None:
        for name in ("generation_batch_size", "steps_per_generation"):
            if isinstance(getattr(self, name), _Derived):
                setattr(self, name, None)
        super().check()
        self._settle_rollout_size()
        batches, step = self.batches_per_rollout * self.num_iterations, self.gradient_accumulation_steps
        if 0 < self.max_staleness < (age := (step - math.gcd(batches, step) + batches - 1) // step):
            raise ValueError(
                f"A rollout serves up to {age + 1} steps, so its samples get {age} steps old even if none is sampled "
                f"ahead. Raise `max_staleness` to at least {age}, or use smaller rollouts."
            )

    @property
    def reuses_rollouts(self) -> bool:
        """Whether some rollout is trained on after the policy that sampled it has moved."""
        return self.gradient_accumulation_steps % (self.batches_per_rollout * self.num_iterations) != 0

    @property
    def batches_per_rollout(self) -> int:
        if self.generation_batch_size is not None:
            return max(self.generation_batch_size // self.global_batch_size, 1)
        return self.steps_per_generation or self.gradient_accumulation_steps

    slots_per_rollout = batches_per_rollout  # its released name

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
        # Sampling bounds its own memory, so it need never take less at once than it does in training.
        return max(super().eval_rows_at_once // self.eval_group_size, self.prompts_per_rollout)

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
