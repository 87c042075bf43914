"""The sampling options of every trainer that generates completions."""

import copy
import json
import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from transformers import GenerationConfig

from umbel.config.episodes import EpisodeConfig
from umbel.config.options import COUNT, FRACTION, NON_NEGATIVE, POSITIVE, WHOLE, Rule, hint, option, require_choice
from umbel.data.images import MOST_PIXELS
from umbel.generation.engine.draft_count import MAX_DRAFTS
from umbel.rewards.calls import CallPolicy, OnFailure

# Keys of `generation_kwargs` that are aliases of this config's own fields.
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
        "Generation backends return only token ids. Use `rollout_func` to collect more.",
    ),
}
_LOGGING = Rule(lambda config: config.logs_completions, "`log_completions=True`")
_PASSING = Rule(lambda config: config.pass_k, "`pass_k`")


@dataclass
class SamplingConfig(EpisodeConfig):
    """The options for encoding prompts, and for sampling, rewarding and logging completions."""

    _fixed_once_built = EpisodeConfig._fixed_once_built | {
        *("generation_kwargs", "generation_backend", "generation_memory_gb", "cache_implementation"),
        *("ds3_gather_for_generation", "reward_model_label", "reward_model_truncation"),
        *("num_draft_tokens", "kv_cache_dtype", "worker_processes", "worker_memory_gb", "routing_replay"),
        "offload_optimizer_for_sampling",
    }

    _fixed_while_training = EpisodeConfig._fixed_while_training | {"max_staleness"}

    max_prompt_length: int | None = option(
        None,
        "The maximum number of tokens in a prompt. A longer prompt keeps only its last tokens, and is counted in the "
        "metric `prompts/cut`. With None, a prompt that is too long for the model's context raises an error.",
        COUNT,
    )
    max_image_pixels: int = option(
        MOST_PIXELS,
        "The maximum number of pixels in an image. A larger image raises an error before it is decoded.",
        COUNT,
    )
    max_completion_length: int | None = option(
        512,
        "The maximum number of tokens in a completion. In a multi-turn episode, this covers all turns and tool results "
        "together. With None, a completion may fill the model's context.",
        COUNT,
    )
    chat_template_kwargs: dict[str, Any] | str | None = option(
        None, "Extra keyword arguments for the tokenizer's `apply_chat_template`, such as `enable_thinking`."
    )
    temperature: float = option(
        1.0,
        "The sampling temperature. A policy-gradient loss computes its log-probabilities at the same temperature.",
        Rule(POSITIVE.holds, "above 0; for greedy decoding, set `generation_kwargs={'do_sample': False}`"),
    )
    top_p: float = option(
        1.0,
        "Top-p filtering: sample from the smallest set of most likely tokens whose probabilities add up to this value. "
        "1 keeps all tokens.",
        FRACTION,
    )
    top_k: int | None = option(
        0, "Top-k filtering: sample from this many most likely tokens. 0 or None keeps all tokens.", NON_NEGATIVE
    )
    min_p: float | None = option(
        None,
        "Min-p filtering: exclude tokens whose probability is below this fraction of the most likely token's.",
        FRACTION,
    )
    repetition_penalty: float = option(
        1.0,
        "The penalty for tokens that already appear in the prompt or the completion. Values above 1 discourage "
        "repetition, and 1 applies no penalty.",
        POSITIVE,
    )
    generation_kwargs: dict[str, Any] | str | None = option(
        None,
        "Fields of `GenerationConfig`, which override the corresponding options, such as `temperature` and `top_p`. A "
        "field that Umbel's engine does not support, such as `stop_strings`, selects the 'generate' backend.",
    )
    generation_backend: Literal["auto", "decoder", "generate"] = option(
        "auto",
        "The generation backend to use without vLLM or continuous batching. 'decoder' is Umbel's engine, and "
        "'generate' is `model.generate`. 'auto' uses Umbel's engine if it supports the model and the sampling options.",
    )
    generation_memory_gb: float | None = option(
        None,
        "The memory budget for the KV cache and the logits during sampling, in GiB. By default it is derived from the "
        "free memory on a GPU, and is 4 on other devices.",
        POSITIVE,
        Rule(
            lambda c: not (c.use_vllm and c.vllm_mode == "server"),
            "a generation backend in this process. Set a vLLM server's memory with its own flags",
        ),
    )
    offload_optimizer_for_sampling: bool | None = option(
        None,
        "Whether to move the optimizer's state to host memory during each rollout, which leaves more of the GPU to the "
        "KV cache. By default it is on if sampling would not fit otherwise.",
        needs=Rule(
            lambda c: (
                not c.offload_optimizer_for_sampling
                or (
                    c.device.type == "cuda"
                    and not c.deepspeed_plugin
                    and (not c.use_vllm or (c.vllm_mode == "colocate" and c.vllm_enable_sleep_mode))
                )
            ),
            "a CUDA device on which sampling alternates with training, and an optimizer that DeepSpeed does not manage",
        ),
    )
    num_draft_tokens: int | None = option(
        None,
        "The number of draft tokens per step for speculative decoding in Umbel's engine. Drafts come from n-grams in "
        "the prompts and completions, and do not change what is sampled. 0 turns them off. By default, the engine "
        "chooses the number for each batch.",
        Rule(lambda count: type(count) is int and 0 <= count <= MAX_DRAFTS, f"a whole number from 0 to {MAX_DRAFTS}"),
    )
    kv_cache_dtype: str = option(
        "auto",
        "The dtype of the KV cache. 'auto' is the compute dtype. 'int8' takes about half the memory of bf16 in Umbel's "
        "engine. Any other value, such as 'fp8', is passed to colocated vLLM.",
    )
    routing_replay: bool = option(
        False,
        "Whether a mixture of experts trains each token on the experts that the sampler chose for it. The router's "
        "current scores still weight those experts, so it keeps learning. This needs Umbel's engine or vLLM.",
    )
    cache_implementation: str | None = option(
        None, "The KV cache implementation for `model.generate`. Setting it selects the 'generate' backend."
    )
    ds3_gather_for_generation: bool = option(
        True,
        "Whether to gather the whole model on each device for sampling under FSDP2 or ZeRO-3. It can be turned off "
        "only with `use_vllm=True`.",
    )

    max_staleness: int = option(
        0,
        "The maximum staleness of a sample. A sample's staleness is the number of optimizer steps between sampling its "
        "first token and training on it. Above 0, later batches are sampled and rewarded while earlier ones train. 0 "
        "is synchronous training.",
        WHOLE,
    )

    reward_weights: list[float] | None = option(
        None,
        "The weight of each reward function in the total reward. By default, every weight is 1.",
        Rule(lambda weights: all(map(math.isfinite, weights)), "a list of finite numbers"),
    )
    reward_timeout: float | None = option(
        None,
        "The time limit in seconds for one call to a reward function. A call that takes longer counts as failed.",
        POSITIVE,
    )
    reward_retries: int = option(
        0, "The number of times to retry a call to a reward function that raised an error or timed out.", WHOLE
    )
    reward_retry_delay: float = option(
        1.0,
        "The number of seconds to wait before the first retry of a reward function. The delay doubles with each "
        "further retry.",
        NON_NEGATIVE,
        Rule(lambda config: config.reward_retries, "`reward_retries` above 0"),
    )
    reward_failure: OnFailure | None = option(
        None,
        "What to do when a call to a reward function still fails after its retries. 'raise' saves a checkpoint and "
        "stops the run. 'skip' leaves the call's completions without a reward. 'penalize' gives the completion that "
        "caused the failure the lower of 0 and the worst reward in its group. The default is 'penalize' with "
        "`worker_processes`, and otherwise 'raise'.",
    )
    reward_batch_size: int | None = option(
        None,
        "The maximum number of completions in one call to a reward function. By default, one call receives all of a "
        "rank's completions.",
        COUNT,
    )
    reward_concurrency: int | None = option(
        None,
        "The maximum number of concurrent calls to each reward function on each rank. The default is 64 for async "
        "functions, 1 for others, and `worker_processes` for functions that run in worker processes.",
        COUNT,
        Rule(lambda config: config.reward_batch_size, "`reward_batch_size`"),
    )
    worker_processes: int = option(
        0,
        "The number of worker processes on each rank that run reward functions and tools. A call that times out, "
        "crashes or uses too much memory then ends only its worker. With 0, they run in the trainer's process. Worker "
        "processes are not a security boundary.",
        WHOLE,
    )
    worker_memory_gb: float | None = option(
        None,
        "The maximum resident memory in GiB of one worker process and the processes that it starts. A worker that "
        "exceeds it is killed, and its call fails. None sets no limit.",
        POSITIVE,
        Rule(lambda config: config.worker_processes, "`worker_processes` above 0"),
    )
    reward_model_label: str | None = option(
        None, "For a reward model with several labels, the name or index of the label whose log-odds are the reward."
    )
    reward_model_truncation: Literal["left", "right"] | None = option(
        None,
        "The side from which to truncate an input that is too long for a reward model. With None, such an input raises "
        "an error, or only causes a warning if the reward model uses rotary position embeddings.",
    )
    log_completions: bool = option(
        False,
        "Whether to print completions at each logging step and evaluation, and append them to files in `output_dir`.",
    )
    num_completions_to_print: int | None = option(
        None,
        "The number of completions that `log_completions` prints each time. By default, it prints all of them.",
        NON_NEGATIVE,
        _LOGGING,
    )
    log_unique_prompts: bool = option(
        False,
        "Whether `log_completions` shows only one completion of each prompt. The files still receive every completion.",
        needs=_LOGGING,
    )
    log_multimodal: bool = option(
        True, "Whether `log_completions` saves a thumbnail of each image in the logged samples.", needs=_LOGGING
    )

    eval_temperature: float | None = option(
        None,
        "The sampling temperature in evaluation, where 0 means greedy decoding. The default is `temperature`. The "
        "evaluation loss is always computed at `temperature`.",
        NON_NEGATIVE,
    )
    eval_max_completion_length: int | None = option(
        None,
        "The maximum number of tokens in a completion during evaluation. The default is `max_completion_length`.",
        COUNT,
    )
    pass_k: list[int] | None = option(
        None,
        "The values of k for which an evaluation reports pass@k.",
        Rule(lambda counts: all(map(COUNT.holds, counts)), "a list of whole numbers, each at least 1"),
    )
    pass_reward: str | None = option(
        None,
        "The name of the reward that decides whether a completion passes for pass@k, or 'total' for the weighted sum "
        "of all rewards. It is required if there are several rewards.",
        needs=_PASSING,
    )
    pass_threshold: float = option(
        1.0,
        "The lowest value of `pass_reward` at which a completion passes for pass@k.",
        Rule(math.isfinite, "finite"),
        _PASSING,
    )

    def __post_init__(self) -> None:
        self._read_generation_kwargs()
        super().__post_init__()

    def _read_generation_kwargs(self) -> None:
        """Check `generation_kwargs`, and copy the keys that are aliases to this config's own fields."""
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

    def check(self) -> None:
        if self.top_k == -1:  # vLLM uses -1 to turn top-k filtering off
            self.top_k = 0
        super().check()
        engine = "vLLM" if self.use_vllm else "Continuous batching" if self.use_transformers_continuous_batching else ""
        if engine and self.generation_backend != "auto":
            raise ValueError(f"{engine} and `generation_backend={self.generation_backend!r}` are both on. Choose one.")
        for name in ("temperature", "eval_temperature") if self.use_vllm else ():
            if (value := getattr(self, name)) and not 0.01 <= value <= 2:
                raise ValueError(f"vLLM samples at a `{name}` from 0.01 to 2, not {value}. Change it.")
        self._check_pass_k()
        self._check_engine_options(engine)
        if self.max_staleness and self.use_vllm and self.vllm_mode == "colocate":
            raise ValueError("`max_staleness` needs vLLM servers or Umbel's engine. Set `vllm_mode='server'`.")
        if self.max_staleness and self.teacher_share:
            raise ValueError(
                "`max_staleness` needs the student's own sampling probabilities for its importance ratio. Remove "
                "`teacher_mixed_alpha`."
            )
        unsupported = sorted(self.generate_only_options())
        if self.use_transformers_continuous_batching and self.repetition_penalty != 1:
            unsupported.append("repetition_penalty")
        if unsupported and (engine or self.generation_backend == "decoder"):
            raise ValueError(
                f"{engine or 'The engine'} does not support {unsupported}. Remove that, or let "
                "`generation_backend='auto'` choose the backend."
            )

    def _check_engine_options(self, engine: str) -> None:
        dtype, is_colocated = self.kv_cache_dtype, self.use_vllm and self.vllm_mode == "colocate"
        if dtype not in ("auto", "int8") and not is_colocated:
            if self.use_vllm:
                raise ValueError(
                    f"`kv_cache_dtype` cannot reach a vLLM server. Start it with `--kv-cache-dtype {dtype}`."
                )
            require_choice("kv_cache_dtype", dtype, ("auto", "int8"))
        if dtype != "auto" and "kv_cache_dtype" in (self.vllm_engine_kwargs or ()):
            raise ValueError("`kv_cache_dtype` is also set in `vllm_engine_kwargs`. Remove one of them.")
        uses_generate = self.generation_backend == "generate" or self.generate_only_options()
        for name in self.engine_only_options() if engine or uses_generate else ():
            raise ValueError(
                f"`{name}={getattr(self, name)!r}` needs Umbel's engine, but the other options select "
                f"{engine or '`model.generate`'}. Remove it"
                + (
                    ", or choose a value that vLLM supports, such as 'fp8'."
                    if is_colocated and name == "kv_cache_dtype"
                    else "."
                )
            )
        if self.routing_replay and not self.use_vllm and (engine or uses_generate):
            raise ValueError(
                "`routing_replay` needs Umbel's engine or vLLM, which record each token's experts, but the other "
                f"options select {engine or '`model.generate`'}. Remove it, or them."
            )
        if self.num_draft_tokens and self.repetition_penalty != 1:
            raise ValueError("`num_draft_tokens` does not work with a `repetition_penalty`. Remove one of them.")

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
        """Return a copy of this config in which the evaluation's sampling options replace those of training."""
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
        """The number of completions of each prompt in an evaluation.

        `num_generations` is declared by subclasses, so it may be missing here.
        """
        return getattr(self, "num_generations", 1)

    @property
    def logs_completions(self) -> bool:
        return self.log_completions

    @property
    def completion_budget(self) -> int | None:
        """The maximum number of tokens in all the turns and tool results of an episode."""
        return self.max_completion_length

    @property
    def turn_budget(self) -> int | None:
        return self.max_turn_length

    @property
    def requests_at_once(self) -> int:
        """The number of completions that are sampled together in training, summed over all ranks."""
        return self.global_batch_size * self.gradient_accumulation_steps

    @property
    def reward_policy(self) -> CallPolicy:
        limits = self.reward_timeout, self.reward_retries, self.reward_retry_delay
        on_failure = self.reward_failure or ("penalize" if self.worker_processes else "raise")
        return CallPolicy(*limits, self.reward_batch_size, self.reward_concurrency, on_failure)

    @property
    def teacher_share(self) -> float:
        """The teacher's weight in the mixture distribution from which tokens are sampled."""
        return 0.0

    def engine_only_options(self) -> list[str]:
        """Return the names of the options that are set and that only Umbel's engine supports."""
        return ["num_draft_tokens"] * bool(self.num_draft_tokens) + ["kv_cache_dtype"] * (self.kv_cache_dtype == "int8")

    def generate_only_options(self) -> dict[str, Any]:
        """Return the sampling options that only `model.generate` supports."""
        supported = {*_ALIASES, *_RESERVED, "do_sample", "eos_token_id", "pad_token_id", "bos_token_id", "use_cache"}
        options = {key: value for key, value in self._generation_kwargs().items() if key not in supported}
        return options | ({"cache_implementation": self.cache_implementation} if self.cache_implementation else {})

    def generation_option(self, key: str, default: Any = None) -> Any:
        return self._generation_kwargs().get(key, default)

    def _generation_kwargs(self) -> dict[str, Any]:
        return dict(self.generation_kwargs or {})  # type: ignore[arg-type]
