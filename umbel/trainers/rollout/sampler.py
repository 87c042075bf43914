"""From a config to completions, by whichever back end it asks for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from umbel.data.prompts import PromptEncoder
from umbel.generation import Mixture, Sampling
from umbel.modeling.head import float32_head
from umbel.modeling.replica import Replica
from umbel.modeling.traits import context_length
from umbel.scoring import RowScore, Scorer
from umbel.trainers.base.passes import Passes
from umbel.trainers.rollout.backends import build_backend, compute_precision
from umbel.trainers.rollout.config import SamplingConfig
from umbel.trainers.rollout.engine_check import Trial, check_trials, rounding_gap
from umbel.types import Prompt, Sample
from umbel.utils.metrics import Metrics
from umbel.utils.models import as_ids, base_model, inference, stop_ids


def prompt_encoder(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, args: SamplingConfig, samples: bool = True
) -> PromptEncoder:
    """If the trainer `samples`, a prompt must leave room for its completion."""
    template_options: Any = args.chat_template_kwargs or {}
    room = _room(model, args) if samples else None
    return PromptEncoder(tokenizer, room, args.max_prompt_length, template_options, not args.remove_unused_columns)


def _room(model: nn.Module, args: SamplingConfig) -> int | None:
    context = _context(base_model(model), args)
    if context is None and args.max_completion_length is None:
        raise ValueError("This model states no context length to fill. Give `max_completion_length` a value.")
    room = None if context is None else context - (args.max_completion_length or 1)
    if room is not None and room < 1:
        raise ValueError(
            f"`max_completion_length={args.max_completion_length}` leaves no room for a prompt in the model's context "
            f"of {context} tokens. Lower it."
        )
    return room


class Sampler:
    """Draws completions from the model that `scorer` scores, as `args` asks, or from its `replica` if it is sharded."""

    def __init__(
        self,
        scorer: Scorer,
        tokenizer: PreTrainedTokenizerBase,
        args: SamplingConfig,
        passes: Passes,
        metrics: Metrics,
        replica: Replica | None,
    ) -> None:
        self._scorer = scorer
        self._model = replica.model if replica else base_model(scorer.model)
        self._tokenizer = tokenizer
        self._passes = passes
        self._replicas = [replica] if replica and not args.use_vllm else []  # vLLM takes a module at a time
        self._gathered = ExitStack()
        if self._replicas and not args.ds3_gather_for_generation:
            raise ValueError(
                "Sampling in this process needs the whole model on each device. Leave `ds3_gather_for_generation` on, "
                "or set `use_vllm=True`."
            )
        self._args = args
        self._metrics = metrics
        self._is_synced = False
        regex = args.vllm_structured_outputs_regex if args.use_vllm else None
        stops = as_ids(args.generation_option("eos_token_id")) or stop_ids(self._model, tokenizer)
        self.sampling = Sampling(
            max_tokens=args.max_completion_length or _context(self._model, args) or 0,
            stop_ids=stops + as_ids(tokenizer.eos_token_id if regex else None),  # a pattern ends with that token
            temperature=args.temperature,
            top_k=args.top_k or 0,
            top_p=args.top_p,
            min_p=args.min_p or 0.0,
            repetition_penalty=args.repetition_penalty,
            greedy=not args.generation_option("do_sample", True),
            regex=regex,
            min_p_first=args.use_vllm,
        )
        with self._gather():
            self.backend, self.fast_paths = build_backend(self._model, tokenizer, args, passes, self.sampling, replica)

    def mix_in(self, teacher: PreTrainedModel | Replica, share: float) -> None:
        """From now on, give `teacher` this share in each token's probability."""
        if isinstance(teacher, Replica):
            self._replicas.append(teacher)
            teacher = teacher.model
        self.sampling = replace(self.sampling, mixture=Mixture(teacher, share))
        with self._gather():
            built = build_backend(self._model, self._tokenizer, self._args, self._passes, self.sampling)
        self.backend, self.fast_paths = built

    @contextmanager
    def unmixed(self) -> Iterator[None]:
        sampling, self.sampling = self.sampling, replace(self.sampling, mixture=None)
        try:
            yield
        finally:
            self.sampling = sampling

    @property
    def renormalize(self) -> RowScore | None:
        """How to reproduce the back end's log-probabilities, if the temperature alone does not."""
        return self.sampling.renormalized_logprobs if self.backend.renormalizes and self.sampling.reshapes else None

    def sync(self, prompt: Prompt) -> None:
        """Bring the back end to the current weights, and try any engine that got new ones on `prompt`."""
        if not self._is_synced:
            self._gather()
        if self._args.use_vllm:
            sampling, ranks = self._sampling_for([prompt]), self._passes.ranks
            if trials := ranks.gather(lambda: [Trial.run(each, prompt, sampling) for each in self.backend.sync()]):
                self._check(trials)
        self._is_synced = True

    def rest(self) -> None:
        """From now on, the weights may change."""
        self._is_synced = False
        self._gathered.close()
        self.backend.rest()

    def __call__(self, prompts: Sequence[Prompt]) -> list[Sample]:
        if self._is_synced:
            return self._sample(prompts)
        self.sync(prompts[0])  # outside a rollout, as from a callback
        try:
            return self._sample(prompts)
        finally:
            self.rest()

    def _gather(self) -> ExitStack:
        for replica in self._replicas:
            self._gathered.enter_context(replica.filled())
        return self._gathered

    def _check(self, trials: list[Trial]) -> None:
        dtypes = [compute_precision(self._model, self._args), *getattr(self.backend, "dtypes", ())]
        limit = self._args.vllm_max_logprob_gap or rounding_gap(dtypes)
        gap = check_trials(
            trials, lambda samples: self._passes.score(self._scorer, samples, len(trials[0].samples)), limit
        )
        self._metrics.extreme("sampling/sync_gap", "max", gap)

    def _sample(self, prompts: Sequence[Prompt]) -> list[Sample]:
        with inference(self._model), float32_head(self._model) if self._scorer.fp32_head else nullcontext():
            completions = self.backend.generate(prompts, self._sampling_for(prompts))
        if self.backend.renormalizes and (self.sampling.greedy or self.sampling.regex):
            # The trainer cannot reproduce the distribution that these are of, so it could not compare with them.
            completions = [replace(completion, logprobs=None) for completion in completions]
        return [Sample(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]

    def _sampling_for(self, prompts: Sequence[Prompt]) -> Sampling:
        if self._args.max_completion_length is not None:
            return self.sampling
        if self.backend.limits_each_prompt:
            return replace(self.sampling, max_length=self.sampling.max_tokens)
        return replace(self.sampling, max_tokens=self.sampling.max_tokens - max(len(prompt.ids) for prompt in prompts))


def _context(model: PreTrainedModel, args: SamplingConfig) -> int | None:
    engine_limit = args.vllm_max_model_length if args.use_vllm and args.vllm_mode == "colocate" else None
    return min(filter(None, (context_length(model), engine_limit)), default=None)
