"""The model runner, which holds the engine's copy of each model and its KV cache."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.generation.engine.draft_count import StepCost
from umbel.generation.engine.pages import BLANK, SCRAP
from umbel.generation.engine.projections import SharedInputs, fused_projections
from umbel.generation.engine.route_cache import RouteCache
from umbel.generation.linear import prepacked_linears
from umbel.generation.protocol import Sampling
from umbel.kernels import attention_op
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.compiler import Compiler
from umbel.kernels.kv_pool import Pool, grown
from umbel.kernels.paged_plain import PagedAttention, Segments
from umbel.kernels.recurrent_slots import Pieces, SlotRecurrence
from umbel.modeling.attention import Routed, routed_attention
from umbel.modeling.experts import experts_in, grouped_mm_syncs, pinned_experts
from umbel.modeling.head import keeping_logits
from umbel.modeling.images import ImageReader, require_reader
from umbel.modeling.layers import compiled_layers, decoder_layers
from umbel.modeling.routers import keeping_choices
from umbel.modeling.routing import Routing
from umbel.modeling.target import Target
from umbel.modeling.towers import is_composite
from umbel.modeling.traits import context_length
from umbel.modeling.twin import twin
from umbel.types import ImageSpan
from umbel.utils.models import vocabulary_size
from umbel.utils.tensors import index_tensor

_TYPICAL_ROWS = 32
_CALIBRATION_TOKENS, _CALIBRATION_SPAN = 128, 8192
# A KV cache above this size is returned to the driver when it is freed. Otherwise long-lived tensors, such as the
# optimizer's state, would be allocated in its blocks and leave them too fragmented for the next rollout.
_LARGE_CACHE_BYTES = 2**33


@dataclass(frozen=True)
class Kernels:
    """The fast paths that a decoding step uses. The defaults work on any device.

    Attributes:
        projections: The linear layers to fuse.
        drafts: The number of draft tokens in each step, or None to choose it for each batch from `costs`.
        int8: Whether the KV cache is stored in int8.
        routing: The model's routing, if each token's experts are recorded.
        on_eager: A function that is called whenever Dynamo runs a layer without compiling it.
        on_capture: A function that is called after each CUDA graph capture, with the error or None.
        captured: The steps that have been captured before. They have nothing left to compile, and contain no host sync.
    """

    attention: type[PagedAttention] = PagedAttention
    projections: SharedInputs = frozenset()
    compiler: Compiler | None = None
    graphs: bool = False
    drafts: int | None = 0
    costs: Sequence[StepCost] = ()
    int8: bool = False
    routing: Routing | None = None
    on_eager: Callable[[], None] = lambda: None
    on_capture: Callable[[Exception | None], None] = lambda _: None
    captured: set[Hashable] = field(default_factory=set, init=False, compare=False)


class Slots(NamedTuple):
    """The slots from which each sequence in a forward pass reads its recurrent states, and to which it writes them."""

    pieces: Pieces
    sources: Tensor
    targets: Tensor


class ForwardInputs(NamedTuple):
    """The inputs of one forward pass, as a flat list of tokens.

    `positions`, `places`, `levels` and `lasts` are the arguments of `PagedAttention`.

    Attributes:
        position_ids: The position ids for the model, if images make them differ from `positions`.
        images: The images whose tokens are in `tokens`.
    """

    tokens: Tensor
    positions: Tensor
    places: Tensor
    levels: Sequence[Segments]
    lasts: Tensor | None = None
    slots: Slots | None = None
    position_ids: Tensor | None = None
    images: Sequence[ImageSpan] = ()


@dataclass
class _Copy:
    model: PreTrainedModel
    reader: ImageReader | None
    experts: list[nn.Module]
    pools: list[Pool] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)


class Runner:
    """The runner of the model's forward pass, and of any teacher's. Call it inside `mode()`.

    Args:
        readers: The image readers of the model and then of the teacher, if prompts may have images.

    Attributes:
        pages: The number of KV cache pages that the tensors have room for.
        slots: The number of recurrent state slots that the tensors have room for.
        routes: The experts of the cached tokens, if they are recorded.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        target: Target,
        kernels: Kernels,
        page: int,
        readers: Sequence[ImageReader] = (),
    ) -> None:
        self.device, self.kernels, self.reader = model.device, kernels, next(iter(readers), None)
        self._sampling, self._target, self._page = sampling, target, page
        self._changes = ExitStack()
        with self.mode():
            sources = (model, sampling.mixture.teacher) if sampling.mixture else (model,)
            self._copies = [self._copy(each, readers[n] if readers else None) for n, each in enumerate(sources)]
        self.pages = self.slots = 0
        self.routes: RouteCache | None = None
        if routing := kernels.routing:
            self.routes = RouteCache(routing, routing.routers(self._copies[0].model), page, self.device)
            self._changes.enter_context(keeping_choices(self.routes.routers))

    @property
    def slot_bytes(self) -> int:
        """The size of one sequence's recurrent states. It is known only after the first forward pass."""
        return sum(pool[0].nbytes for each in self._copies for pool in each.states)

    @property
    def has_run(self) -> bool:
        """Whether a forward pass has run, and so has allocated the KV cache."""
        return bool(self._copies[0].pools or self._copies[0].states)

    @contextmanager
    def mode(self) -> Iterator[None]:
        """Set the device, grad mode and autocast. These are thread-local, and any thread may step the engine."""
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with on_device, torch.inference_mode(False), torch.no_grad(), self._target.autocast():
            yield

    def logits(self, feed: ForwardInputs, keep: Tensor | int = 0) -> Tensor:
        """Return the next-token logits for the tokens at the indices `keep`, or for all tokens by default."""
        attention = self.kernels.attention(feed.positions, feed.places, feed.levels, feed.lasts)
        own = self._forward(self._copies[0], feed, attention, keep)
        if self.routes:
            self.routes.write(feed.places)
        if (barred := self._sampling.barred_id) is not None:
            own[:, barred : barred + 1] = -torch.inf
        if (mixture := self._sampling.mixture) is None:
            return own
        feed = feed._replace(tokens=feed.tokens if feed.images else mixture.readable(feed.tokens))
        return mixture.logits(own, self._forward(self._copies[1], feed, attention, keep), self._sampling.temperature)

    def calibrate(self, has_states: bool) -> None:
        """Run the first forward pass on fixed random tokens, from whose keys an int8 cache takes its channel scales.

        A real prompt would make each completion depend on the other requests. The positions are spread out, because
        rotary embeddings rotate a channel's bias by an angle that depends on the position.
        """
        models, draw = [each.model for each in self._copies], np.random.default_rng(0)
        span = min(context_length(model) or _CALIBRATION_SPAN for model in models)
        count, vocabulary = min(_CALIBRATION_TOKENS, span), min(map(vocabulary_size, models))
        pages, places = -(-count // self._page), np.arange(count)
        ids = draw.integers(vocabulary // 8, vocabulary // 2, count)
        ids -= ids == self._sampling.barred_id
        spread = np.sort(draw.choice(min(span, _CALIBRATION_SPAN), count, replace=False))
        tokens, positions, position_ids, source, target, *level = (
            index_tensor(each, self.device)
            for each in (
                ids,
                places,
                [spread],
                [BLANK],
                [SCRAP],
                [places],
                [range(pages)],
                [np.arange(pages + 1) * self._page],
            )
        )
        slots = Slots(Pieces([count], self.device), source, target) if has_states else None
        self.grow(pages, 2 * has_states)
        with self.mode():
            feed = ForwardInputs(
                tokens, positions, positions, [Segments(*level)], slots=slots, position_ids=position_ids
            )
            self.logits(feed, keep=target)

    def grow(self, pages: int, slots: int) -> None:
        """Enlarge the cache one layer at a time, so that the old and the new cache never both exist in full."""
        for each in self._copies:
            for number, pool in enumerate(each.pools if pages > self.pages else ()):
                each.pools[number] = pool.grown(pages)
            for number, states in enumerate(each.states if slots > self.slots else ()):
                each.states[number] = grown(states, slots)
        if self.routes:
            self.routes.grow(pages)
        self.pages, self.slots = pages, slots

    def close(self) -> None:
        self._changes.close()  # a patched `forward` forms a reference cycle, which would delay freeing the memory
        held = sum(states.nbytes for each in self._copies for pool in each.pools for states in pool.paged)
        self._copies, self.routes = [], None
        if self.device.type == "cuda" and held > _LARGE_CACHE_BYTES:
            torch.cuda.empty_cache()

    def _copy(self, source: PreTrainedModel, reader: ImageReader | None) -> _Copy:
        model = twin(source)
        if not is_composite(model):
            # With a pad token, some models do a host sync to look for padding. Some configs refuse a plain assignment.
            vars(model.config)["pad_token_id"] = None
        self._changes.enter_context(routed_attention(model))
        self._changes.enter_context(keeping_logits(model))
        kernels = self.kernels
        if kernels.projections:
            self._changes.enter_context(fused_projections(model, source, kernels.projections))
        if kernels.compiler:
            self._changes.enter_context(compiled_layers(decoder_layers(model), kernels.compiler, kernels.on_eager))
        else:
            self._changes.enter_context(prepacked_linears(model, _TYPICAL_ROWS))
        return _Copy(model, reader, experts_in(model))

    def _forward(self, own: _Copy, feed: ForwardInputs, attention: PagedAttention, keep: Tensor | int) -> Tensor:
        calls, latest = count(), dict[int | None, Pool]()

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            if not options.borrows_keys:
                if (number := next(calls)) == len(own.pools):  # a layer's KV sizes are known only once it is called
                    own.pools.append(Pool.like(query, key, value, self.pages, self._page, self.kernels.int8))
                latest[options.window] = own.pools[number]
            options = require_reader(own.reader).options(options) if feed.images else options
            return attention(query, key, value, latest[options.window], options)

        recurrence = SlotRecurrence(*feed.slots, own.states, self.slots) if feed.slots else None
        routed = Routed(attention_op.attend, recurrence, feed.positions.clamp(min=0))
        inputs = routed.inputs(feed.tokens[None], feed.position_ids)
        images = require_reader(own.reader).inputs(feed.images, feed.tokens[None]) if feed.images else {}
        is_step, dtype = isinstance(keep, int), self._target.precision or own.model.dtype
        dense = is_step and bool(own.experts) and grouped_mm_syncs(self.device, dtype)
        with attention_op.serving(attend), pinned_experts(own.experts, dense):
            return own.model(**inputs, **images, logits_to_keep=keep).logits[0]
