"""The engine's main loop, for one version of the weights."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from umbel.generation.engine.batch import Batch, Shape, groups_of, padded_rows
from umbel.generation.engine.choice import Chooser
from umbel.generation.engine.draft_count import DraftCount
from umbel.generation.engine.drafts import Drafter
from umbel.generation.engine.graphs import Graphs, HostSyncError
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.prefill import run_prefills
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import Kernels, Runner
from umbel.generation.engine.scheduler import Scheduler
from umbel.generation.protocol import EngineError, Sampling
from umbel.kernels.paged_plain import PagedAttention
from umbel.modeling.images import ImageReader, require_reader
from umbel.modeling.target import Target
from umbel.utils.models import vocabulary_size

_MAX_GRAPHS = 128
_CAPTURE_ATTEMPTS = 8  # consecutive failures before the engine stops capturing


class Decoding:
    """The decoding loop. Add rows to `scheduler.waiting`, and call `advance` until it has returned them all.

    Args:
        readers: The image readers of the model and then of any teacher, if prompts may have images.

    Attributes:
        counts: The number of "tokens" that decoding steps have sampled, and of "passes", one for each row in a step.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        target: Target,
        kernels: Kernels,
        limits: Limits,
        readers: Sequence[ImageReader] = (),
    ) -> None:
        self.scheduler = Scheduler(limits, lists_released=bool(kernels.routing))
        self._limits, self._kernels = limits, kernels
        self._runner = Runner(model, sampling, target, kernels, limits.page, readers)
        vocabulary = max(vocabulary_size(model), getattr(model.config.get_text_config(), "vocab_size", 0))
        self._chooser = Chooser(sampling, vocabulary, model.device)
        self._graphs = Graphs(model.device)
        self._batches: list[Batch] = []
        self._attempts_left = _CAPTURE_ATTEMPTS if kernels.graphs else 0
        self._drafter = Drafter(limits.pages * limits.page, model.device, kernels.compiler)
        self._draft_count = DraftCount(kernels.costs)
        self.counts = Counter[str]()
        if kernels.int8:
            self._runner.calibrate(bool(limits.states))

    @property
    def slot_bytes(self) -> int:
        return self._runner.slot_bytes

    def advance(self) -> list[Row]:
        """Admit waiting rows, run a few decoding steps, and return the rows that have finished."""
        scheduler = self.scheduler
        # While rows are waiting, an idle slot in the batch costs more than an extra host sync.
        steps = max(self._limits.steps // 2, 1) if scheduler.waiting and scheduler.running else self._limits.steps
        scheduler.make_room(steps)
        prefills = scheduler.admit()
        if drafts := self._drafts_for(scheduler.running):
            scheduler.offer_room(steps * (1 + drafts))
        with self._runner.mode():
            self._read_routes()  # This comes first, because the next pass may overwrite a preempted row's pages.
            self._fit_cache()
            if prefills:
                run_prefills(prefills, self._runner, self._chooser, self._limits)
            if self._runner.routes:  # A row that is still waiting may have sampled from a prefill.
                scheduler.released += [(row, each.chain) for each in prefills for row in each.rows if not row.own]
            ended = scheduler.retire(also_waiting=any(row.is_done for each in prefills for row in each.rows))
            if scheduler.running:
                self._decode(scheduler.running, min(steps, max(row.left for row in scheduler.running)), drafts)
        ended += scheduler.retire(also_waiting=False)
        self._read_routes()
        if self._kernels.drafts != 0:
            self._drafter.note_ended(ended)
        return ended

    def preempt_all(self) -> None:
        """Preempt all running rows, and read their routes from the cache before it is freed."""
        self.scheduler.preempt_all()
        self._read_routes()

    def close(self) -> None:
        """Free the engine's weights and the KV cache. Unfinished rows can continue in another `Decoding`."""
        self.scheduler.preempt_all()
        self._batches.clear()
        self._graphs.close()
        self._runner.close()

    def _read_routes(self) -> None:
        if self._runner.routes and self.scheduler.released:
            self._runner.routes.read(self.scheduler.released)
            self.scheduler.released.clear()

    def _drafts_for(self, rows: list[Row]) -> int:
        if any(row.matcher for row in rows):  # Each draft would need a mask, which only the host can compute.
            return 0
        if self._kernels.drafts is not None or not rows:
            return self._kernels.drafts or 0
        limits = self._limits
        size = padded_rows(len(rows), limits.rows) if limits.pads else len(rows)
        limit = min(limits.tokens // size, max(row.left for row in rows)) - 1
        return self._draft_count.choose(
            size, [len(row.ids) - row.start for row in rows], [row.start for row in rows], limit
        )

    def _fit_cache(self) -> None:
        """Grow the KV cache by doubling, up to the budget and to the most that the current rows could need."""
        pages, states, room, slots = self.scheduler.pages, self.scheduler.states, self._runner.pages, self._runner.slots
        if pages.count > room:
            at_least = 2 * room if self._limits.pads else 0  # each reallocation needs new CUDA graphs
            limit = pages.limit if pages.count <= pages.limit else pages.count * 5 // 4
            room = min(
                max(2 * pages.count, self._limits.first_pages), limit, max(self.scheduler.max_pages_needed(), at_least)
            )
        if states and states.count > slots:
            slots = max(min(states.count * 3 // 2, states.limit), states.count)
        if (room, slots) != (self._runner.pages, self._runner.slots):
            self._runner.grow(room, slots)
            self._batches.clear()  # their CUDA graphs point to the old cache

    def _decode(self, rows: list[Row], steps: int, drafts: int) -> None:
        for row in rows:
            if row.images and row.shift is None:
                positions = require_reader(self._runner.reader).positions(row.ids, row.images)
                row.shift = int(positions[0, -1]) + 1 - len(row.ids)
        groups = groups_of(rows)
        batch, taken = self._batch_for(Shape.of(rows, groups, drafts)), 0
        batch.load(rows, groups)
        if self._attempts_left and batch.replay is None:
            taken = self._capture(batch)
        for step in range(taken, steps):
            if step and batch.shape.has_grammars:
                batch.follow_grammars(rows)
            (batch.replay or batch.step)()
        kept = batch.unload(rows)
        self._draft_count.record(steps, kept)
        self.counts.update(tokens=sum(kept), passes=kept[0])

    def _batch_for(self, needed: Shape) -> Batch:
        """Return a batch that holds `needed`. Padded batches and their CUDA graphs last until the cache grows."""
        # The PyTorch attention reads every entry of a page table, whereas the Triton kernel reads only those in use.
        min_pages = 1 if self._kernels.attention is PagedAttention else 16
        pads = self._limits.pads
        shape = needed.rounded(self._limits.rows, min_pages) if pads else needed
        for batch in self._batches:
            if batch.shape.serves(needed, shape) if pads else batch.shape == shape:
                return batch
        if not pads or len(self._graphs) >= _MAX_GRAPHS:
            self._batches.clear()
            self._graphs.close()
        # The new batch replaces any earlier one with as many rows and drafts, which keeps the number of shapes small.
        for earlier in [
            each for each in self._batches if (each.shape.rows, each.shape.kind) == (shape.rows, shape.kind)
        ]:
            shape = Shape(*map(max, shape, earlier.shape))  # type: ignore[arg-type]
            self._batches.remove(earlier)
        self._batches.append(Batch(shape, self._runner, self._chooser, self._limits, self._drafter))
        return self._batches[-1]

    def _capture(self, batch: Batch) -> int:
        """Capture the batch's step as a CUDA graph, and return the number of warm-up steps that this ran.

        After a failure, the steps run eagerly. If another thread may have caused the failure, the next batch tries
        again.
        """
        # Every rollout captures its graphs again, and a warm-up takes as long as twenty replays. The thread is part of
        # the key because each thread creates its own cuBLAS handle.
        sampling = replace(self._chooser.sampling, max_tokens=1, max_length=None, stop_ids=())
        key = batch.shape, sampling, threading.get_ident()
        if is_new := key not in self._kernels.captured or not self._runner.has_run:
            self._graphs.warm_up(batch.step)
        try:
            batch.replay, self._attempts_left = self._graphs.capture(batch.step, is_new), _CAPTURE_ATTEMPTS
        except EngineError:
            raise
        except RuntimeError as error:
            self._batches = [batch]  # the failure destroyed the other batches' graphs
            self._attempts_left = (
                0 if isinstance(error, HostSyncError | torch.OutOfMemoryError) else self._attempts_left - 1
            )
            self._kernels.captured.clear()
            self._kernels.on_capture(error)
        else:
            self._kernels.captured.add(key)
            self._kernels.on_capture(None)
        return int(is_new)
