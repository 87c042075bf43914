"""`Learner`, which splits samples into packs and runs them through the policy, the reference or a teacher."""

import logging
import threading
import traceback
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import ProcessorMixin, TrainerState

from umbel.config.base import BaseConfig
from umbel.config.options import require_choice
from umbel.config.sampling import SamplingConfig
from umbel.data.replies import reply_stop_ids
from umbel.learning.logs import RunLog
from umbel.learning.memory import MemoryPlan
from umbel.learning.models import Models
from umbel.learning.optimizer_state import OptimizerState
from umbel.learning.pack import Loss, Pack, Scores, as_sample, as_unit, check_reads, check_tokens, masked
from umbel.learning.parallelism import Parallelism
from umbel.learning.policy import load_options, prepare_policy, require_linear_head
from umbel.learning.reading import Reading
from umbel.learning.reference import Reference
from umbel.learning.savings import Savings
from umbel.learning.self_teacher import SelfTeacher
from umbel.learning.teacher import Teacher, TeacherSource, teachers_by_id
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.layers import decoder_layers, keeping_activations
from umbel.modeling.own_heads import HEADS_FILE, attach_heads, head_weights, load_heads, own_heads
from umbel.modeling.sharding import reshard
from umbel.modeling.towers import is_composite
from umbel.modeling.traits import context_length
from umbel.saving.model import SavedModel, write_model
from umbel.scoring import Packer, RowScore, Scorer
from umbel.scoring.packing import Size
from umbel.scoring.scorer import as_rows
from umbel.types import Sample, Sequence, spread
from umbel.utils.distributed import DeferredFailure, Ranks
from umbel.utils.models import base_model, disable_dropout, inference, settle_kernels, vocabulary_size

logger = logging.getLogger(__name__)

T = TypeVar("T")
Units: TypeAlias = list[list[Sample]]
Role: TypeAlias = Literal["policy", "reference", "teacher"]

_CPU_PACK_TOKENS = 1400  # On a CPU, a pack of more tokens is hardly faster and takes more memory.
_ALWAYS_REACHED = ("logprobs", "router_loss")
_REMEDIES = {
    "reference": "Build it with `beta` above 0 or a `ref_model`, or set `needs_reference` to True.",
    "teacher": "Pass `teacher_model`.",
}


class Learner:
    """The policy, the reference and the teachers, with their forward and backward passes.

    A learner has no optimizer and no checkpoints, so you can use it in a training loop of your own. It takes the same
    fast paths as the trainers, each of which holds one. On several processes, every rank builds one and calls its
    methods together, and gradients are synchronized with DDP.

    Args:
        model: A causal language model, or its name or folder.
        args: The options for loading, precision and memory. To sample with `Rollouts`, pass a `GRPOConfig`. Options
            for the optimizer, the loss, logging and saving belong to the trainers, and have no effect here.
        processing_class: The tokenizer, or the processor if prompts have images. Defaults to the model's tokenizer.
        quantization_config: How to quantize a model that is given by name.
        peft_config: The adapter to add and train.
        ref_model: A frozen model to score under, or its name or folder.
        needs_reference: Without a `ref_model`, keep a frozen copy of the policy as the reference. A config with
            `beta` above 0 has the same effect.
        teacher_model: Another frozen model with the same tokenizer, or a dict from which each row's `teacher_id` picks.
        heads: Modules by name, which run on the hidden state of each completion token and train with the model.
        trains: If False, the policy is frozen, and serves only for sampling and scoring.
        defers_placement: Leave the models where they are until `place` is called. Trainers use this.

    Attributes:
        model: The policy, with any adapter.
        metrics: The metrics of sampling, rewards and your own losses. Its `flush` returns them as a dict.
        ranks: This process among the data-parallel ones.
        memory: How the run divides the memory of its GPU. `print` shows it as a table.
    """

    def __init__(
        self,
        model: str | Path | nn.Module | Models,
        args: BaseConfig | None = None,
        processing_class: Any = None,
        *,
        quantization_config: Any = None,
        peft_config: Any = None,
        ref_model: str | Path | nn.Module | None = None,
        needs_reference: bool = False,
        teacher_model: TeacherSource | None = None,
        heads: Mapping[str, nn.Module] | None = None,
        trains: bool = True,
        defers_placement: bool = False,
    ) -> None:
        self.args = args = BaseConfig.given(args)
        if not isinstance(model, Models):
            given = processing_class, quantization_config, teacher_model
            samples, may_see_images = isinstance(args, SamplingConfig), isinstance(processing_class, ProcessorMixin)
            model = Models.load(
                model, args, *given, samples=samples, is_agent=may_see_images, peft_config=peft_config, trains=trains
            )
        self.models, self._trains, self._ref_model = model, trains, ref_model
        needs_reference = needs_reference or (not defers_placement and getattr(args, "uses_reference", False))
        self._has_reference = needs_reference or ref_model is not None
        self.model = self._prepared_policy(peft_config, heads)

        self.ranks = Ranks(args.process_index, args.world_size, args.device, args.rank_wait_timeout)
        self.log, self.failure = RunLog(args, self.ranks), DeferredFailure(self.ranks)
        self.metrics, self.stopwatch = self.log.metrics, self.log.stopwatch
        model.date.now = self.ranks.from_main(lambda: model.date.now)
        state = TrainerState()
        self.get_state: Callable[[], TrainerState] = lambda: state  # A trainer supplies its own.
        stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self.get_optimizers: Callable[[], Iterable[Any]] = lambda: stepped  # A trainer supplies its own.
        self.optimizer_state = OptimizerState()
        self._batch_size: int | None = None
        self._batch_size_binds = self._is_in_loss = False
        self._awaits_step, self._writer = threading.Event(), uuid.uuid4().hex
        if not defers_placement:
            hook = register_optimizer_step_post_hook(partial(_count_step, state, self._awaits_step, stepped))
            weakref.finalize(self, hook.remove)
            self.plan_memory()
            accelerator = _plain_accelerator(args)
            Parallelism(accelerator, args).place_frozen(self.model)  # Trainer would move the policy in the same way.
            self.place(accelerator)

    @property
    def version(self) -> int:
        """The policy's version: the number of steps that a `torch.optim.Optimizer` has taken on its gradients."""
        return self.get_state().global_step

    @property
    def fast_paths(self) -> FastPaths:
        """For each fast path of training and scoring, whether it is on, and if not, why."""
        named = [self.reference.scorer.fast_paths.of("reference")] if self.reference else []
        named += [self.teacher.fast_paths] if self.teacher else []
        return FastPaths({name: path for paths in (self.policy.fast_paths, *named) for name, path in paths.items()})

    def pack(
        self, units: Iterable[Any], loss: Loss, read: Collection[str] = (), temperature: float | None = None
    ) -> list[Pack]:
        """Split a step's samples into packs, and return this rank's share. Every rank passes the same units.

        Args:
            units: Each is a `Sample`, a `Sequence`, or a list of them that must stay in one pack, in order.
            loss: Maps a pack's samples and their `Scores` to that pack's part of the step's loss. The parts are
                summed, so divide by counts of the whole step.
            read: The fields of `Scores` that `loss` needs, besides `logprobs` and `mask`.
            temperature: Divides the policy's logits. Defaults to the config's sampling temperature, or 1.
        """
        check_reads(read)
        whole = list(filter(None, map(as_unit, units)))
        self._check_tokens(list(chain(*whole)), "policy", read)
        packs = self.split(self.own_share(whole), read=read)
        return self.pad_across_ranks(packs, Pack([], loss, read, temperature))

    def forward_backward(
        self, packs: list[Pack], wrapped: nn.Module | None = None, run: Callable[[Pack, bool], Tensor] | None = None
    ) -> Tensor:
        """Add the gradient of the packs' losses to the policy's parameters, and return this rank's part of the loss.

        If a pack runs out of GPU memory, all packs run again in smaller pieces. In your own loop, that requires the
        gradients to be None beforehand, as they are after `optimizer.zero_grad()`.

        Args:
            wrapped, run: A trainer passes the model as its distributed backend has wrapped it, and a function that
                runs one pack forward and backward. The function's second argument says whether to sync gradients.
        """
        if not packs or not all(isinstance(each, Pack) for each in packs):
            raise TypeError("`forward_backward` takes the result of `pack(samples, loss)`.")
        self.optimizer_state.to_device()  # Sampling may have ended in an error, or may not have ended yet.
        has_gradients = False
        if wrapped is None or run is None:
            wrapped, run = self._wrapped.train(), self._run_pack
            has_gradients = any(each.grad is not None for each in self.model.parameters())
            self._awaits_step.set()

        def discard_gradients() -> None:
            wrapped.zero_grad()
            if isinstance(wrapped, DistributedDataParallel):
                wrapped.require_forward_param_sync = False  # DDP has already broadcast its buffers in this step.

        with self.policy.active():
            if not self.parallelism.can_retry_after_oom:
                loss = self._run_packs(packs, lambda pack: run(pack, pack is packs[-1]), None)
            else:
                # Gradients sync only in a final empty pack, so one rank can retry its packs while the others wait.
                loss, undo = torch.zeros((), device=self.args.device), None if has_gradients else discard_gradients
                with self.failure.deferred():
                    loss = self._run_packs(packs, lambda pack: run(pack, self.ranks.size == 1), undo)
                if self.ranks.size > 1:
                    self.failure.raise_on_every_rank()
                    run(packs[-1].holding([]), True)
        self.failure.raise_on_every_rank()
        return loss

    def score(
        self,
        sequences: Iterable[Sample | Sequence],
        model: Role = "policy",
        read: Collection[str] = (),
        temperature: float | None = None,
        vocabulary: int | None = None,
    ) -> list[Scores]:
        """Score each completion on this rank, without gradient.

        Under sharding or context parallelism, every rank must call this.

        Args:
            model: "policy", "reference" or "teacher".
            read: The fields of `Scores` to compute, besides `logprobs` and `mask`.
            temperature: Divides the logits. Defaults to the temperature at which training scores that model.
            vocabulary: Normalize over only the token ids below this number.
        """
        if "router_loss" in read:
            raise ValueError("'router_loss' belongs to a whole pack, not to a sequence. Read it in a loss.")
        samples = list(map(as_sample, sequences))
        self._check_tokens(samples, model, read)
        named = self.score_by_name(samples, model, read, temperature, vocabulary)
        return [Scores.of(each, torch.tensor(sample.mask_array)) for sample, each in zip(samples, named, strict=True)]

    def save(self, folder: str | Path) -> None:
        """Save the model or its adapter, the tokenizer and any heads, and verify them. Every rank must call this."""
        models, options = self.models, getattr(self.args, "chat_template_kwargs", None)
        stops = reply_stop_ids(base_model(self.model), models.tokenizer, options)
        saved = SavedModel(
            self.model,
            [each for each in (models.processing_class, models.stored_processor) if each is not None],
            stops,
            None,
            heads=head_weights(self.model),
            load_options=load_options(self.args),
        )
        write = partial(write_model, saved, Path(folder), self._writer, verifies=True)
        self.ranks.run(write if self.args.should_save else lambda: None)

    # The remaining methods are for Umbel's trainers. The first two are steps of construction.

    def plan_memory(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Make the memory plan, or raise if the run cannot fit. Call this before the models move to the GPU."""
        parts: Any = {"teachers": list(teachers_by_id(self.models.teacher).values()), "samples": self.models.samples}
        parts["reference"] = self._has_reference if self._ref_model is None else self._ref_model
        parts |= {"optimizer": optimizer, "trains": self._trains}
        self.memory = self.ranks.run(lambda: MemoryPlan.for_run(self.model, self.args, **parts))

    def place(self, accelerator: Accelerator) -> None:
        """Move or shard the models, build the reference, and run the start-up checks of the fast paths."""
        args, model, vision = self.args, self.model, self.models.vision
        self.parallelism = parallelism = Parallelism(accelerator, args)
        parallelism.place_trained(model)
        self.reference = Reference(model, self._ref_model, args, parallelism, vision) if self._has_reference else None
        self._ref_model = None  # Only `reference` holds it from now on, so that it can be freed.
        self.teacher = None if self.models.teacher is None else Teacher(self.models.teacher, parallelism, vision)
        for each in (model, *([self.reference.scorer.model] if self.reference else [])) if args.has_fp32_head else ():
            require_linear_head(each)
        self.policy = parallelism.scorer(model, self._trains, vision, getattr(args, "routing_replay", False))
        self._savings = Savings(self.policy, self.memory, args, parallelism.target)
        # Ranks must divide the work in the same way, even if a start-up check narrowly failed on one of them.
        self._common_packer = Packer(all(self.ranks.gather(lambda: [self.policy.shares_prompts])))
        if args.privileged_column:
            self.teacher = SelfTeacher(self.policy, self.reference, parallelism)
            if self.reference and args.reference_updates:
                self.reference.require_fp32()
        if args.disable_dropout:
            disable_dropout(model)  # BigBird builds new layers in its first forward pass.
        parallelism.finish_placement(model)

    def make_room_to_sample(self) -> None:
        """Move the optimizer's state to the host if the plan says so. `optimizer_state.to_device` brings it back."""
        if self.memory.needs and self.memory.needs.offload_optimizer_for_sampling:
            self.optimizer_state.to_host(self.get_optimizers(), self.model)

    def scorer(self, role: Role) -> Scorer:
        """Return the scorer of the policy, the reference or the teacher, or raise if there is no such model."""
        require_choice("model", role, ("policy", "reference", "teacher"))
        if role == "policy":
            return self.policy
        if (holder := self.reference if role == "reference" else self.teacher) is None:
            raise ValueError(f"This trainer or learner has no {role}. {_REMEDIES[role]}")
        return holder.scorer

    @contextmanager
    def batch_size_limit(self, batch_size: int, binds: bool = False) -> Iterator[None]:
        """Limit packs by this batch size if there is no memory plan, or in any case if `binds` is true."""
        previous = self._batch_size, self._batch_size_binds
        self._batch_size, self._batch_size_binds = batch_size, binds
        try:
            yield
        finally:
            self._batch_size, self._batch_size_binds = previous

    def shares(self, units: list[T], sizes: Iterable[Iterable[Size]]) -> list[list[T]]:
        """Divide units among the ranks by the `sizes` of their sequences, and return each rank's share.

        The first rank of a context-parallel group gets the whole group's share, which its ranks compute together.
        """
        size = self.parallelism.group.size
        shares = self._common_packer.share(list(sizes), self.ranks.size // size)
        return [[] if rank % size else [units[n] for n in shares[rank // size]] for rank in range(self.ranks.size)]

    def own_share(self, units: Units) -> Units:
        """Return this rank's share of units that every rank holds."""
        sizes = ([Size.of(each) for sample in unit for each in sample.pairs] for unit in units)
        return self.shares(units, sizes)[self.ranks.rank]

    def split(self, units: Units, role: Role = "policy", read: Collection[str] = ()) -> list[Units]:
        """Split this rank's units into packs that fit the token budget, and return the units of each pack."""
        args, scorers = self.args, [self.scorer(role)]
        scorers += self.teacher.scorers.values() if self.teacher and "teacher" in read else ()
        packer = reduce(Packer.combined_with, (scorer.packer for scorer in scorers))
        pairs = self.teacher.longest_pairs if self.teacher and "teacher" in read else lambda sample: sample.pairs
        sequences = [[each for sample in unit for each in pairs(sample)] for unit in units]
        longest = max((each.length for unit in sequences for each in unit), default=0)
        padded = (self._batch_size or args.per_device_train_batch_size) * max(longest, args.row_length)
        padded *= self.parallelism.group.size
        planned = self.memory.pack_tokens or padded
        # The plan counts neither full logits nor attention masks, so with those a pack stays within a padded batch.
        is_lean = all(scorer.chunks_head and scorer.attends_in_linear_memory for scorer in scorers)
        planned = planned if is_lean and not self._batch_size_binds else min(planned, padded)
        budget = args.max_tokens_per_microbatch or planned
        is_small = args.device.type == "cpu" and not args.max_tokens_per_microbatch
        budget, enough = min(budget, self.memory.ceiling or budget), _CPU_PACK_TOKENS if is_small else None
        return [[units[number] for number in numbers] for numbers in packer.cut(sequences, budget, enough)]

    def pad_across_ranks(self, packs: list[Units], template: Pack) -> list[Pack]:
        """Fill `template` with each pack's units, and add empty packs until all ranks have the same number."""
        return [template.holding(units) for units in self._padded(packs) or [[]]]

    def count_tokens(self, samples: Iterable[Sample]) -> int:
        """Return the number of tokens that a forward pass over these samples computes."""
        sequences = [each for sample in samples for each in sample.pairs]
        return self.policy.packer.tokens(sequences) if sequences else 0

    def pack_loss(self, pack: Pack, wrapped: nn.Module) -> Tensor:
        """Run one pack forward and return its loss. `policy` must stay active until the backward pass has run."""
        reading = replace(self._reading("policy", [*pack.read, "heads"], pack.temperature), beta=pack.beta)
        with self.parallelism.autocast(), self._savings.applied(), self._keeping_activations(pack):
            named = reading(self.policy, pack.samples, wrapped, self.metrics)
        # Every pack must reach every parameter, whatever its loss does, so that all ranks run the same backward pass.
        reached = [each.sum() for name, each in named.items() if name in _ALWAYS_REACHED or name.startswith("heads/")]
        router_loss = named.pop("router_loss", None)
        loss = torch.stack(reached).sum() * 0
        if pack.samples:
            tables = as_rows(list(named.values()), [sample.completion.length for sample in pack.samples])
            mask = spread(pack.samples, [sample.mask_array for sample in pack.samples], loss.device).bool()
            is_retried = self.parallelism.can_retry_after_oom
            with self.failure.deferred(but=(torch.OutOfMemoryError,) if is_retried else ()):
                loss = loss + self._call_loss(pack, Scores.of(dict(zip(named, tables, strict=True)), mask, router_loss))
        return loss

    def evaluate_packs(self, packs: list[Pack]) -> None:
        """Run the packs without gradient, and log their total loss."""
        undo = None if self.parallelism.passes_are_collective else lambda: None
        with inference(self.model), self.policy.active(), self.failure.deferred() if undo else nullcontext():
            loss = self._run_packs(packs, partial(self.pack_loss, wrapped=self.model), undo)
            self.metrics.mean("loss", loss * self.ranks.size)
        reshard(self.model)
        self.failure.raise_on_every_rank()

    def score_by_name(
        self,
        samples: list[Sample],
        role: Role = "policy",
        read: Collection[str] = (),
        temperature: float | None = None,
        vocabulary: int | None = None,
        row_score: RowScore | None = None,
    ) -> list[dict[str, Tensor]]:
        """Do the work of `score` for samples that are known to be valid, and return a dict of CPU tensors for each."""
        scorer, is_collective = self.scorer(role), self.parallelism.passes_are_collective
        reading = replace(self._reading(role, read, temperature), vocabulary=vocabulary, row_score=row_score)
        if is_collective and self._is_in_loss:
            raise RuntimeError(
                "A sharded or context-parallel model cannot score from within a loss, which not all ranks run equally "
                "often. Score in an earlier hook, such as `compute_rewards`, and keep the result in `sample.extras`."
            )
        packs = self.split([[sample] for sample in dict.fromkeys(samples)], role, read)
        if not (packs := self._padded(packs) if is_collective else packs):
            return []
        with (
            self.stopwatch.phase("scoring"),
            self.ranks.sharing_weights() if is_collective else nullcontext(),
            self.reference.swapped_in() if self.reference and scorer is self.reference.scorer else nullcontext(),
        ):
            results, waiting = [], deque(packs)
            with inference(scorer.model), scorer.active(), self.parallelism.autocast():
                while waiting:
                    try:
                        results.append((pack := list(chain(*waiting[0])), reading(scorer, pack)))
                        waiting.popleft()
                    except torch.OutOfMemoryError as error:
                        if is_collective:
                            raise
                        self._recover_from_oom(error, waiting[0])
                        waiting = deque(self.split(list(chain(*waiting)), role, read))
            reshard(scorer.model)
            scores = dict(pair for each in results for pair in _for_each_sample(*each))
        return [scores[sample] for sample in samples]

    def score_reference(self, samples: Iterable[Sample]) -> None:
        """Set `ref_logprobs` on each sample that lacks them."""
        missing = [sample for sample in samples if sample.ref_logprobs is None]
        for sample, scores in zip(missing, self.score_by_name(missing, "reference"), strict=True):
            sample.ref_logprobs = scores["logprobs"]

    def _prepared_policy(self, peft_config: Any, heads: Mapping[str, nn.Module] | None) -> nn.Module:
        policy, name = self.models.policy, self.models.name
        if not self._trains:
            settle_kernels(policy.eval().requires_grad_(False))
            return policy
        policy = prepare_policy(policy, self.args, peft_config, self._ref_model, is_stored=bool(name))
        if heads:
            attach_heads(policy, heads)
        if heads and name and Path(name, HEADS_FILE).exists():
            load_heads(policy, Path(name))
        return policy

    @cached_property
    def _wrapped(self) -> nn.Module:
        """The policy with gradient checkpointing and DDP, which Trainer would set up."""
        if not self._trains:
            raise ValueError("This learner was built with `trains=False`, so it cannot compute gradients.")
        if self.args.mixed_precision == "fp16":
            raise NotImplementedError("fp16 needs a trainer's loss scaling. Use `bf16=True`, or train in fp32.")
        if self.args.gradient_checkpointing:
            base = base_model(self.model)  # Newer transformers has renamed the method.
            enable = getattr(base, "activation_checkpointing_enable", base.gradient_checkpointing_enable)
            enable(self.args.gradient_checkpointing_kwargs)
        if self.ranks.size == 1:
            return self.model
        return DistributedDataParallel(self.model, find_unused_parameters=is_composite(self.model))

    def _keeping_activations(self, pack: Pack) -> AbstractContextManager[None]:
        if not (self.memory.needs and self.parallelism.can_retry_after_oom and torch.is_grad_enabled()):
            return nullcontext()
        if not (layers := [each for each in decoder_layers(base_model(self.model)) if each.gradient_checkpointing]):
            return nullcontext()
        return keeping_activations(layers, self.memory.room_check(self.count_tokens(pack.samples)))

    def _run_pack(self, pack: Pack, syncs: bool) -> Tensor:
        wrapped = self._wrapped
        with wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) and not syncs else nullcontext():
            loss = self.pack_loss(pack, wrapped)
            (loss * self.ranks.size).backward()  # DDP averages gradients, but the step's loss is a sum.
        return loss.detach()

    def _run_packs(self, packs: list[Pack], run: Callable[[Pack], Tensor], undo: Callable[[], None] | None) -> Tensor:
        """Return the sum of `run` over the packs.

        If a pack runs out of memory, call `undo` and start again with smaller packs. All packs run again, because a
        failed backward pass has already added to some gradients.
        """
        while True:
            loss = torch.zeros((), device=self.args.device)
            try:
                with self.metrics.undone_on(torch.OutOfMemoryError):
                    for pack in packs:
                        loss += run(pack)
                return loss
            except torch.OutOfMemoryError as error:
                if undo is None:
                    # Under context parallelism, the samples of the pass may all belong to another rank.
                    budget = self.args.max_tokens_per_microbatch or self.memory.pack_tokens or 0
                    tokens = self.count_tokens(pack.samples) or budget
                    error.add_note(
                        "This step can neither run again nor be saved, because its gradients are shared with other "
                        "ranks or earlier passes. Resume from the last checkpoint with "
                        f"`max_tokens_per_microbatch={max(tokens // 2, 1)}`. If a single sample is longer than that, "
                        "also set `activation_offloading=True` and `tiled_mlp=True`."
                    )
                    raise
                undo()
                self._recover_from_oom(error, pack.units)
            packs = [each.holding(units) for each in packs for units in self.split(each.units, read=each.read) or [[]]]

    def _recover_from_oom(self, error: torch.OutOfMemoryError, units: Units) -> None:
        """Lower the memory use of later passes after these units ran out of memory, or raise if nothing can.

        First recompute every checkpointed layer, then halve the token limit, and for a single unit, offload or tile.
        """
        traceback.clear_frames(error.__traceback__)  # The frames hold the pass's activations.
        if self.memory.has_kept:
            logger.warning("A pack ran out of memory. It runs again, and from now on every layer is recomputed.")
            self.memory.stop_keeping()
            return
        tokens = self.count_tokens(chain(*units))
        if len(units) < 2:
            if torch.is_grad_enabled() and self.memory.save_more(tokens):
                return
            error.add_note(
                f"A single sample or unit of {tokens:,} tokens does not fit on the GPU. Lower `max_completion_length` "
                f"or `max_length`, or train an adapter on 4-bit weights. The memory plan was:\n{self.memory}"
            )
            raise error
        # A reference or a teacher may count a pack's tokens differently, so make sure that the limit falls.
        self.memory.ceiling = max(min(tokens, self.memory.ceiling or tokens) // 2, 1)
        logger.warning(
            "A pack of %d tokens ran out of memory. It runs again in smaller packs, and from now on a pack has at most "
            "%d tokens.",
            *(tokens, self.memory.ceiling),
        )

    def _padded(self, packs: list[Units]) -> list[Units]:
        """Add empty packs until all ranks have equally many. The ranks of a context-parallel group take turns."""
        counts, group, rank = self.ranks.gather(lambda: [len(packs)]), self.parallelism.group, self.ranks.rank
        most = max(sum(counts[first : first + group.size]) for first in range(0, len(counts), group.size))
        before = sum(counts[rank - group.rank : rank])
        return [*([] for _ in range(before)), *packs, *([] for _ in range(most - before - len(packs)))]

    def _check_tokens(self, samples: list[Sample], role: Role, read: Collection[str]) -> None:
        image_token = self.models.vision.token if self.models.vision else None
        for model in (self.scorer(each).model for each in ([role, "teacher"] if "teacher" in read else [role])):
            check_tokens(samples, vocabulary_size(model), context_length(base_model(model)), image_token)

    def _call_loss(self, pack: Pack, scores: Scores) -> Tensor:
        self._is_in_loss = True
        try:
            loss = pack.loss(pack.samples, scores)
        finally:
            self._is_in_loss = False
        if not isinstance(loss, Tensor) or loss.dim():
            raise ValueError(f"A pack's loss returned {loss!r:.80}. Return its part of the step's loss, as a scalar.")
        return loss

    def _reading(self, role: Role, read: Collection[str], temperature: float | None) -> Reading:
        check_reads(read)
        if temperature is not None and not temperature > 0:
            raise ValueError(f"`temperature` is {temperature!r}, but must be above 0.")
        if role != "policy" and {"heads", "teacher"} & set(read):
            raise ValueError(f"Only the policy has 'heads' and a 'teacher' to read, not the {role}. Leave those out.")
        if "teacher" in read:
            self.scorer("teacher")
        if role == "teacher" and self.teacher and len(self.teacher.scorers) > 1:
            raise ValueError("There are several teachers. Score under the policy, with `read=('teacher',)`.")
        usual = self.args.teacher_temperature if role == "teacher" else self.args.scoring_temperature
        return Reading(
            read,
            temperature or usual,
            teacher=self.teacher if "teacher" in read else None,
            teacher_temperature=self.args.teacher_temperature,
            heads=own_heads(self.model) if "heads" in read else {},
            replays_mask=role != "teacher" and self.args.replays_sampling_mask,
        )


def _count_step(
    state: TrainerState, awaits_step: threading.Event, stepped: weakref.WeakSet[Any], optimizer: Any, *_: Any
) -> None:
    stepped.add(optimizer)
    state.global_step += awaits_step.is_set()  # Several optimizers may share one step's gradients.
    awaits_step.clear()


def _plain_accelerator(args: BaseConfig) -> Accelerator:
    accelerator = Accelerator(cpu=args.use_cpu, mixed_precision=args.mixed_precision)
    if args.fsdp or args.deepspeed_plugin or accelerator.distributed_type in ("FSDP", "DEEPSPEED"):
        raise NotImplementedError(
            "Without a trainer, `Learner` runs on one process or under DDP. For FSDP2 or DeepSpeed, subclass "
            "`BaseTrainer` or `GRPOTrainer`."
        )
    return accelerator


def _for_each_sample(samples: list[Sample], named: dict[str, Tensor]) -> Iterator[tuple[Sample, dict[str, Tensor]]]:
    lengths = [sample.completion.length for sample in samples]
    parts = {name: each.cpu().split(lengths) for name, each in named.items()} if samples else {}
    for number, sample in enumerate(samples):
        mask = torch.tensor(sample.mask_array)
        yield sample, {name: masked(each[number], mask) for name, each in parts.items()}
