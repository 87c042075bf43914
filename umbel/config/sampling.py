"""The options of sampling, for any trainer that generates."""

import copy
import json
import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from transformers import GenerationConfig

from umbel.config.episodes import EpisodeConfig
from umbel.config.options import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, WHOLE, Rule, hint, option
from umbel.data.images import MOST_PIXELS
from umbel.rewards.calls import CallPolicy, OnFailure

# Keys of `generation_kwargs` that are another name for a field of ours.
_ALIASES = {"max_new_tokens": "max_completion_length"} | {
    name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "cache_implementation")
}
_RESERVED = {
    "num_return_sequences": "Set `num_generations`.",
    "max_length": "Set `max_completion_length`.",
    "num_beams": "Beam search does not sample from the policy. Remove it.",
    "prompt_lookup_num_tokens": "Assisted decoding takes one row at a time. Remove it.",
    **dict.fromkeys(
        ["return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states"],
        "Only token ids leave a back end. Use `rollout_func` to collect more.",
    ),
}
_LOGGING = Rule(lambda config: config.logs_completions, "`log_completions=True`")
_PASSING = Rule(lambda config: config.pass_k, "`pass_k`")


@dataclass
class SamplingConfig(EpisodeConfig):
    """How prompts are encoded and completions drawn, rewarded and logged."""

    _fixed_once_built = EpisodeConfig._fixed_once_built | {
        *("generation_kwargs", "generation_backend", "generation_memory_gb", "cache_implementation"),
        *("ds3_gather_for_generation", "reward_model_label", "reward_model_truncation"),
    }

    _fixed_while_training = EpisodeConfig._fixed_while_training | {"max_staleness"}

    max_prompt_length: int | None = option(None, "A longer prompt keeps only its last tokens, and is counted.", COUNT)
    max_image_pixels: int = option(MOST_PIXELS, "An image with more is refused before it is decoded.", COUNT)
    max_completion_length: int | None = option(
        512, "The most new tokens, in all of an episode's turns and results. None fills the model's context.", COUNT
    )
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "Keywords for `apply_chat_template`.")
    temperature: float = option(
        1.0,
        "Divides the logits, in sampling and in the loss.",
        Rule(POSITIVE.holds, "above 0; for greedy decoding, set `generation_kwargs={'do_sample': False}`"),
    )
    top_p: float = option(1.0, "Sample from the likeliest tokens that hold this much probability.", FRACTION)
    top_k: int | None = option(0, "Sample from this many likeliest tokens. 0 or None keeps all.", NON_NEGATIVE)
    min_p: float | None = option(None, "Drop tokens below this share of the likeliest one's probability.", FRACTION)
    repetition_penalty: float = option(1.0, "Above 1, discourages tokens of the prompt and the completion.", POSITIVE)
    generation_kwargs: dict[str, Any] | str | None = option(
        None, "Fields of `GenerationConfig`, which override those above. Unusual ones select the 'generate' back end."
    )
    generation_backend: Literal["auto", "decoder", "generate"] = option(
        "auto",
        "'decoder' is Umbel's engine, and 'generate' is `model.generate`. 'auto' prefers the engine.",
    )
    generation_memory_gb: float | None = option(
        None,
        "GiB for sampling's KV cache and logits. By default the memory plan sets it on a GPU, and it is 4 elsewhere.",
        POSITIVE,
        Rule(lambda c: not (c.use_vllm and c.vllm_mode == "server"), "a back end in this process; servers have flags"),
    )
    cache_implementation: str | None = option(None, "The cache of `model.generate`. It selects that back end.")
    ds3_gather_for_generation: bool = option(True, "Under sharding, sample from gathered weights. Only vLLM need not.")

    max_staleness: int = option(
        0, "Sample and reward ahead of training. No token is more than this many steps old when trained on.", WHOLE
    )

    reward_weights: list[float] | None = option(
        None,
        "A weight for each reward function. By default, all 1.",
        Rule(lambda weights: all(map(math.isfinite, weights)), "a list of finite numbers"),
    )
    reward_timeout: float | None = option(None, "Seconds after which a call of a reward function has failed.", POSITIVE)
    reward_retries: int = option(0, "How often a call that fails is made again.", WHOLE)
    reward_retry_delay: float = option(
        1.0,
        "Seconds before the first retry. Each further one waits twice as long.",
        NON_NEGATIVE,
        Rule(lambda config: config.reward_retries, "`reward_retries` above 0"),
    )
    reward_failure: OnFailure = option(
        "raise",
        "What happens when a call still fails. 'raise' saves and stops the run, 'skip' leaves its completions without "
        "a reward, and 'penalize' gives the completion that caused it the lower of 0 and its group's worst reward.",
    )
    reward_batch_size: int | None = option(None, "The most completions in one call. By default, a rank's all.", COUNT)
    reward_concurrency: int | None = option(
        None,
        "The most calls of one function at once, on each rank. By default 64 if it is async, and else 1.",
        COUNT,
        Rule(lambda config: config.reward_batch_size, "`reward_batch_size`"),
    )
    reward_model_label: str | None = option(None, "The name or number of the label that a reward model rewards.")
    reward_model_truncation: Literal["left", "right"] | None = option(
        None, "Which end to cut off an input that is too long for a reward model."
    )
    log_completions: bool = option(False, "At each log and evaluation, print completions and append them to files.")
    num_completions_to_print: int | None = option(None, "How many to print. By default, all.", NON_NEGATIVE, _LOGGING)
    log_unique_prompts: bool = option(False, "Show one completion of each prompt. The files get all.", needs=_LOGGING)
    log_multimodal: bool = option(True, "Keep a thumbnail of each logged image.", needs=_LOGGING)

    eval_temperature: float | None = option(
        None, "Evaluation samples at this one, and at 0 greedily. Its loss still uses `temperature`.", NON_NEGATIVE
    )
    eval_max_completion_length: int | None = option(None, "Evaluation's own `max_completion_length`.", COUNT)
    pass_k: list[int] | None = option(
        None,
        "An evaluation gives pass@k for each of these k.",
        Rule(lambda counts: all(map(COUNT.holds, counts)), "a list of whole numbers, each at least 1"),
    )
    pass_reward: str | None = option(
        None,
        "The name of the reward that decides a pass, or 'total' for the weighted sum. Needed with several rewards.",
        needs=_PASSING,
    )
    pass_threshold: float = option(
        1.0, "A completion passes if that reward is at least this.", Rule(math.isfinite, "finite"), _PASSING
    )

    def __post_init__(self) -> None:
        if isinstance(self.generation_kwargs, str):
            self.generation_kwargs = json.loads(self.generation_kwargs)
        for key, value in self._generation_kwargs().items():
            if key in _ALIASES:
                setattr(self, _ALIASES[key], value)
            elif key in _RESERVED and value and (value is True or value != 1):
                raise ValueError(f"`generation_kwargs` cannot hold {key!r}. {_RESERVED[key]}")
            elif key not in (known := vars(GenerationConfig())):
                raise ValueError(
                    f"`generation_kwargs` holds {key!r}, which `GenerationConfig` lacks.{hint(key, known)}"
                )
        super().__post_init__()

    def check(self) -> None:
        if self.top_k == -1:  # vLLM's spelling of "all"
            self.top_k = 0
        super().check()
        engine = "vLLM" if self.use_vllm else "Continuous batching" if self.use_transformers_continuous_batching else ""
        if engine and self.generation_backend != "auto":
            raise ValueError(f"{engine} and `generation_backend={self.generation_backend!r}` are both on. Choose one.")
        for name in ("temperature", "eval_temperature") if self.use_vllm else ():
            if (value := getattr(self, name)) and not 0.01 <= value <= 2:
                raise ValueError(f"vLLM samples at a `{name}` from 0.01 to 2, not {value}. Change it.")
        self._check_pass_k()
        if self.max_staleness and self.use_vllm and self.vllm_mode == "colocate":
            raise ValueError("`max_staleness` needs vLLM's servers or Umbel's own engine. Set `vllm_mode='server'`.")
        if self.max_staleness and self.teacher_share:
            raise ValueError(
                "A stale sample's ratio needs the student's own probabilities. Remove `teacher_mixed_alpha`."
            )
        unserved = sorted(self.generate_only_options())
        if self.use_transformers_continuous_batching and self.repetition_penalty != 1:
            unserved.append("repetition_penalty")
        if unserved and (engine or self.generation_backend == "decoder"):
            raise ValueError(
                f"{engine or 'The engine'} cannot serve {unserved}. Remove that, or let "
                "`generation_backend='auto'` choose the back end."
            )

    def _check_pass_k(self) -> None:
        k = max(self.pass_k or [1])
        if k > 1 and self.for_evaluation().is_greedy:
            raise ValueError(
                f"Greedy completions of a prompt are all alike, so there is no pass@{k}. Set `pass_k=[1]`."
            )
        if k > self.eval_group_size:
            name = "num_generations_eval" if hasattr(self, "num_generations_eval") else "num_generations"
            raise ValueError(
                f"pass@{k} needs {k} completions of each prompt, and an evaluation draws {self.eval_group_size}. Raise "
                f"`{name}`, or lower `pass_k`."
            )

    def for_evaluation(self) -> Self:
        """A copy that samples as an evaluation does."""
        own = copy.copy(self)
        own.max_completion_length = self.eval_max_completion_length or self.max_completion_length
        if self.eval_temperature is not None:
            own.temperature = self.eval_temperature or self.temperature
            own.generation_kwargs = self._generation_kwargs() | {"do_sample": self.eval_temperature > 0}
        return own

    @property
    def is_greedy(self) -> bool:
        return not self.generation_option("do_sample", True)

    @property
    def eval_group_size(self) -> int:
        """The completions of each prompt in an evaluation. Each trainer declares `num_generations` in its own way."""
        return getattr(self, "num_generations", 1)

    @property
    def logs_completions(self) -> bool:
        return self.log_completions

    @property
    def completion_budget(self) -> int | None:
        """The most tokens in all of an episode's turns and results."""
        return self.max_completion_length

    @property
    def turn_budget(self) -> int | None:
        return self.max_turn_length

    @property
    def requests_at_once(self) -> int:
        """Over all ranks, in training."""
        return self.global_batch_size * self.gradient_accumulation_steps

    @property
    def reward_policy(self) -> CallPolicy:
        limits = self.reward_timeout, self.reward_retries, self.reward_retry_delay
        return CallPolicy(*limits, self.reward_batch_size, self.reward_concurrency, self.reward_failure)

    @property
    def teacher_share(self) -> float:
        """In the distribution that is sampled from."""
        return 0.0

    def generate_only_options(self) -> dict[str, Any]:
        """The options that only `model.generate` understands."""
        served = {*_ALIASES, *_RESERVED, "do_sample", "eos_token_id", "pad_token_id", "bos_token_id", "use_cache"}
        options = {key: value for key, value in self._generation_kwargs().items() if key not in served}
        return options | ({"cache_implementation": self.cache_implementation} if self.cache_implementation else {})

    def generation_option(self, key: str, default: Any = None) -> Any:
        return self._generation_kwargs().get(key, default)

    def _generation_kwargs(self) -> dict[str, Any]:
        return dict(self.generation_kwargs or {})  # type: ignore[arg-type]
