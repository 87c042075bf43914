"""`Sampler`, which holds the generation backend and keeps its weights and options current."""

import random
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from umbel.config.sampling import SamplingConfig
from umbel.data.replies import end_of_turn_ids
from umbel.generation import Mixture, Sampling
from umbel.generation.protocol import Batches
from umbel.generation.stream import Stream, WithoutLogprobs
from umbel.learning.learner import Learner
from umbel.modeling.head import float32_head
from umbel.modeling.replica import Replica
from umbel.modeling.vision import images_fault
from umbel.rollouts.backends import WeightCheck, build_backend, rounding_gap, verify_weights
from umbel.scoring import RowScore
from umbel.types import Ids, Prompt, Sample, Unset
from umbel.utils.models import as_ids, base_model, inference, stop_ids
from umbel.utils.seeds import derive_seed


class Sampler:
    """The generation backend with the config's sampling options.

    It samples from the policy, or from a replica if the policy is sharded.

    Attributes:
        context: The maximum number of tokens in a prompt and its completion together.
        backend: The generation backend.
        close: A function that shuts the backend down. It also runs on garbage collection and at exit.
        is_evaluating: Whether the current session is an evaluation.
        around_sync: A context manager that pauses open requests while the weights change, or None if none is needed.
    """

    def __init__(self, learner: Learner, args: SamplingConfig, context: int | None) -> None:
        tokenizer = learner.models.tokenizer
        replica = learner.parallelism.replica(learner.model)
        self.args, self.context, self._learner, self._metrics = args, context, learner, learner.metrics
        self._model = replica.model if replica else base_model(learner.model)
        self.tokenizer = tokenizer
        self._ends_of_turn: dict[str, tuple[int, ...]] = {}  # The key is the chat template, which a script may change.
        self._seed_uses: dict[int, int] = {}
        teacher = learner.teacher.sampled_from if learner.teacher and args.teacher_share else None
        self._teacher = teacher.model if isinstance(teacher, Replica) else teacher
        # vLLM receives the weights one module at a time, so its replica is never filled as a whole.
        self._replicas = [each for each in (replica, teacher) if isinstance(each, Replica) and not args.use_vllm]
        if self._replicas and not args.ds3_gather_for_generation:
            raise ValueError(
                "Sampling in this process needs the whole model on each device. Leave `ds3_gather_for_generation` on, "
                "or set `use_vllm=True`."
            )
        self._gathered = ExitStack()
        self._is_synced = self._is_in_session = self.is_evaluating = False
        self.around_sync: Callable[[], AbstractContextManager[None]] | None = None
        routing = learner.policy.replay.routing if learner.policy.replay else None
        if args.routing_replay != bool(routing):
            raise ValueError("The learner was built with another value of `routing_replay`. Give both the same config.")
        built = build_backend(
            self._model, tokenizer, args, learner.parallelism, self.sampling, replica, learner.models.vision, routing
        )
        self.backend, self.fast_paths = built
        # Where replay is only the default, a backend that cannot report the mask gives a warning at the first step.
        if args.replays_sampling_mask and getattr(args, "sampling_mask_replay", None) and not self.backend.has_stream:
            raise ValueError(
                "`sampling_mask_replay` needs Umbel's engine or vLLM, which report the tokens that their filters keep. "
                "Remove it, or the options that select another generation backend."
            )
        self.close = weakref.finalize(self, self.backend.close)

    @property
    def options(self) -> SamplingConfig:
        """The config, or during an evaluation, a copy with the evaluation's temperature and completion length."""
        return self.args.for_evaluation() if self.is_evaluating else self.args

    @property
    def sampling(self) -> Sampling:
        """The sampling options, from the config's current values."""
        args, tokenizer = self.options, self.tokenizer
        regex = args.vllm_structured_outputs_regex if args.use_vllm else None
        if (template := repr((tokenizer.chat_template, args.chat_template_kwargs))) not in self._ends_of_turn:
            self._ends_of_turn[template] = end_of_turn_ids(tokenizer, dict(args.chat_template_kwargs or {}))  # type: ignore[arg-type]
        usual_stops = tuple(dict.fromkeys(stop_ids(self._model, tokenizer) + self._ends_of_turn[template]))
        stops = as_ids(args.generation_option("eos_token_id")) or usual_stops
        if args.teacher_share and self._teacher is None:
            raise ValueError("`teacher_mixed_alpha` was 0 when the trainer was built. Build it with a value above 0.")
        mixes = self._teacher and not self.is_evaluating and args.teacher_share
        return Sampling(
            max_tokens=args.max_completion_length or self.context or 0,
            # A completion that matches the regex ends with the EOS token.
            stop_ids=stops + as_ids(tokenizer.eos_token_id if regex else None),
            temperature=args.temperature,
            top_k=args.top_k or 0,
            top_p=args.top_p,
            min_p=args.min_p or 0.0,
            repetition_penalty=args.repetition_penalty,
            greedy=args.is_greedy,
            regex=regex,
            min_p_first=args.use_vllm,
            mixture=Mixture(self._teacher, args.teacher_share) if mixes else None,
            barred_id=self._learner.models.vision.token if self._learner.models.vision else None,
            top_logprobs=0 if args.is_greedy else args.top_logprobs,
            reports_filtered=args.replays_sampling_mask,
        )

    @property
    def renormalize(self) -> RowScore | None:
        """The function that maps logits to the backend's log-probabilities, or None if the temperature suffices."""
        sampling = self.sampling
        is_replayed = sampling.reports_filtered and self.backend.has_stream
        return (
            sampling.renormalized_logprobs
            if self.backend.renormalizes and sampling.reshapes and not is_replayed
            else None
        )

    def check_images(self, prompts: Sequence[Prompt]) -> None:
        """Raise if a prompt's image tokens do not match its images."""
        if not (vision := self._learner.models.vision):
            return
        for prompt in prompts:
            if fault := images_fault(prompt.id_array, prompt.images, vision.token):
                raise ValueError(f"A prompt of row {prompt.index} {fault}")

    @contextmanager
    def stream(self, *prompts: Prompt, stop_ids: Ids = ()) -> Iterator[Stream]:
        """Open a stream for requests that arrive at any time and share the KV cache.

        Every rank must call this together.

        Args:
            prompts: Prompts with which to verify the weight sync to vLLM. They are needed only outside a rollout.
            stop_ids: Stop tokens in addition to the usual ones.
        """
        with self.ready(prompts), self.open_stream(self.stream_sampling(stop_ids)) as stream:
            yield stream

    def stream_sampling(self, stop_ids: Ids) -> Sampling:
        sampling = self.sampling
        return replace(sampling, stop_ids=tuple(dict.fromkeys(sampling.stop_ids + stop_ids)), max_length=self.context)

    def open_stream(self, sampling: Sampling, batch: Sequence[Prompt] = ()) -> Stream:
        """Open a stream, which may advance only within `ready`.

        Args:
            batch: All the requests that the stream will get, if they are known in advance and are only needed together.
        """
        if batch and self.backend.prefers_batches:
            # Pass the prompts themselves, because a `Request` keeps only half the bits of a seed.
            limits = self._sampling_for(batch)
            stream: Stream = Batches(lambda *_: self.backend.generate(batch, limits), limits, keeps_order=True)
        else:
            stream = self.backend.stream(sampling)
        return WithoutLogprobs(stream) if self.hides_logprobs(sampling) else stream

    @property
    def is_remote(self) -> bool:
        return self.args.use_vllm and self.args.vllm_mode == "server"

    def keep_policy_to_this_thread(self) -> RemovableHandle:
        """Make the policy raise if another thread calls it, because it could be in the middle of a training pass."""
        policy, own = base_model(self._learner.model), threading.current_thread()

        def check(module: Any, _: Any) -> None:
            # The sampler's copy of the model shares this hook.
            if module is policy and threading.current_thread() is not own:
                raise RuntimeError(
                    "Under `max_staleness`, rewards and tools run while the model trains, so they cannot call it. Set "
                    "`is_thread_safe = False` on a reward function, or `tools_in_main_thread=True`."
                )

        return policy.register_forward_pre_hook(check)

    def expect(self, requests: Sequence[Prompt]) -> None:
        """Start counting the uses of these requests' seeds.

        A hook that uses one again, such as for a second turn, must get different random draws.
        """
        self._seed_uses = dict.fromkeys((request.seed for request in requests), 0)

    @contextmanager
    def session(self, evaluates: bool = False) -> Iterator[None]:
        """Open a block that holds every `sync` and all the sampling for one version of the weights.

        If `evaluates` is true, the evaluation's options apply, and no teacher is mixed in.
        """
        if self._is_in_session:
            yield
            return
        self.is_evaluating, self._is_in_session = evaluates, True
        try:
            try:
                yield
                sampled = self._is_synced
            finally:
                self._is_synced = self._is_in_session = self.is_evaluating = False
                self._seed_uses = {}
                self._gathered.close()
            self.backend.rest()
        finally:
            # After an error, the KV cache may still fill the GPU. The next training pass then restores the state.
            with suppress(torch.OutOfMemoryError):
                self._learner.optimizer_state.to_device()
        if sampled and (counts := self.backend.counts) is not None:
            self._metrics.mean("sampling/preemptions", counts["preemptions"])
            if self.fast_paths["speculative_decoding"]:
                self._metrics.ratio("sampling/tokens_per_pass", counts["tokens"], counts["passes"])
            counts.clear()

    def sync(self, *prompts: Prompt) -> None:
        """Give the backend the current weights, and verify each updated vLLM instance on one of `prompts`."""
        # A prompt with images checks the vision tower too.
        prompt = next((each for each in prompts if each.images), prompts[0])
        with self._learner.stopwatch.phase("syncing"), self._learner.parallelism.autocast():
            if not self._is_synced:
                self._learner.make_room_to_sample()
                for replica in self._replicas:
                    self._gathered.enter_context(replica.filled())
                if self.backend.budget and (planned := self._learner.memory.budget_now()):
                    self.backend.budget = replace(self.backend.budget, total=planned)
            if self.args.use_vllm:
                sampling, ranks = self._sampling_for([prompt]), self._learner.ranks
                with (self.around_sync or nullcontext)():
                    checks = ranks.gather(
                        lambda: [WeightCheck.run(each, prompt, sampling) for each in self.backend.sync()]
                    )
                if checks:
                    self._check_weights(checks)
        self._is_synced = True

    def _check_weights(self, checks: list[WeightCheck]) -> None:
        learner = self._learner

        def score(samples: list[Sample]) -> list[Tensor]:
            scores = learner.ranks.run(
                lambda: learner.score_by_name(learner.ranks.share(samples), temperature=self.options.temperature)
            )
            return learner.ranks.gather(lambda: [each["logprobs"] for each in scores])

        dtypes = [self.args.precision or self._model.dtype, *getattr(self.backend, "dtypes", ())]
        if self.args.kv_cache_dtype != "auto":
            dtypes.append(torch.float8_e4m3fn)
        gap = verify_weights(checks, score, self.args.vllm_max_logprob_gap or rounding_gap(dtypes))
        self._metrics.extreme("sampling/sync_gap", "max", gap)

    @contextmanager
    def ready(self, prompts: Sequence[Prompt]) -> Iterator[None]:
        """Make sure that the backend has the current weights, and set the model up for sampling within this block."""
        head = float32_head if self.args.has_fp32_head else nullcontext
        # Outside a rollout, such as in a callback, no session is open yet.
        with nullcontext() if self._is_synced else self.session():
            if not self._is_synced:
                self.sync(*prompts or [Prompt(self.sampling.stop_ids[:1] or (0,))])
            with self._learner.parallelism.autocast(), inference(self._model), head(self._model):
                yield

    def hides_logprobs(self, sampling: Sampling) -> bool:
        """Return whether to drop the backend's log-probabilities, because the trainer cannot reproduce them."""
        is_off_policy = self.is_evaluating and sampling.temperature != self.args.temperature
        return is_off_policy or (self.backend.renormalizes and bool(sampling.greedy or sampling.regex))

    def seeded(self, prompt: Prompt) -> Prompt:
        """Return the prompt with a seed that this rollout has not used yet."""
        if isinstance(prompt.seed, Unset):
            # Within a hook, the global generator is seeded by the request. Outside a hook, ranks may share its state.
            return replace(prompt, seed=derive_seed(random.getrandbits(63), self._learner.ranks.rank))
        if (uses := self._seed_uses.get(prompt.seed)) is not None:
            self._seed_uses[prompt.seed] += 1
        return replace(prompt, seed=derive_seed(prompt.seed, "again", uses)) if uses else prompt

    def _sampling_for(self, prompts: Sequence[Prompt]) -> Sampling:
        sampling = self.sampling
        if self.options.max_completion_length is not None:
            return sampling
        return replace(sampling, max_tokens=sampling.max_tokens - max(len(prompt.id_array) for prompt in prompts))
