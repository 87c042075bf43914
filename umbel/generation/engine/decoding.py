"""The engine's loop, for one set of weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from transformers import PreTrainedModel

from umbel.generation.engine import graphs
from umbel.generation.engine.batch import Batch, Shape, groups_of
from umbel.generation.engine.choice import Chooser
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.prefill import run_prefills
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import Kernels, Runner
from umbel.generation.engine.scheduler import Scheduler
from umbel.generation.protocol import Sampling
from umbel.kernels.paged_plain import PagedAttention
from umbel.modeling.images import ImageReader, require_reader
from umbel.modeling.target import Target
from umbel.utils.models import vocabulary_size


class Decoding:
    """Add rows to `scheduler.waiting`, and call `advance` until they have come back.

    Args:
        without_graphs: Told why, if a step cannot be recorded. From then on, steps run eagerly.
        readers: For the model and then any teacher, if prompts may have images.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        target: Target,
        kernels: Kernels,
        limits: Limits,
        without_graphs: Callable[[Exception], None],
        readers: Sequence[ImageReader] = (),
    ) -> None:
        self.scheduler = Scheduler(limits)
        self._limits, self._without_graphs = limits, without_graphs
        self._runner = Runner(model, sampling, target, kernels, limits.page, readers)
        vocabulary = max(vocabulary_size(model), getattr(model.config.get_text_config(), "vocab_size", 0))
        self._chooser = Chooser(sampling, vocabulary, model.device)
        self._graphs = graphs.Graphs(model.device)
        self._batch: Batch | None = None

    @property
    def slot_bytes(self) -> int:
        return self._runner.slot_bytes

    def advance(self) -> list[Row]:
        """Fill the free places and take a few steps. Returns the rows that have ended."""
        scheduler = self.scheduler
        # While rows wait, a place that is left idle costs more than a look at the results does.
        steps = max(self._limits.steps // 2, 1) if scheduler.waiting and scheduler.running else self._limits.steps
        scheduler.make_room(steps)
        prefills = scheduler.admit()
        with self._runner.mode():
            self._fit_cache()
            if prefills:
                run_prefills(prefills, self._runner, self._chooser, self._limits)
            ended = scheduler.retire(also_waiting=any(row.is_done for each in prefills for row in each.rows))
            if scheduler.running:
                self._decode(scheduler.running, min(steps, max(row.left for row in scheduler.running)))
        return ended + scheduler.retire(also_waiting=False)

    def require_recordable(self) -> None:
        """Raise if a step makes the host wait. It needs a step to have run, and spoils the rows."""
        assert self._batch
        with self._runner.mode(), self._graphs.forbidding_waits():
            self._batch.step()

    def close(self) -> None:
        """Free the weights and the cache. The rows can go on under another `Decoding`."""
        self.scheduler.send_back_all()
        self._runner.close()
        self._graphs.close()

    def _fit_cache(self) -> None:
        """It doubles as rows grow, up to the budget and to what the rows here could ever need."""
        pages, states, room, slots = self.scheduler.pages, self.scheduler.states, self._runner.pages, self._runner.slots
        if pages.count > room:
            limit = pages.limit if pages.count <= pages.limit else pages.count * 5 // 4
            room = min(max(2 * pages.count, self._limits.first_pages), limit, self.scheduler.most_pages())
        if states and states.count > slots:
            slots = max(min(states.count * 3 // 2, states.limit), states.count)
        if (room, slots) != (self._runner.pages, self._runner.slots):
            self._runner.grow(room, slots)
            self._batch = None  # its graph reads the old cache

    def _decode(self, rows: list[Row], steps: int) -> None:
        for row in rows:
            if row.images and row.shift is None:
                positions = require_reader(self._runner.reader).positions(row.ids, row.images)
                row.shift = int(positions[0, -1]) + 1 - len(row.ids)
        groups = groups_of(rows)
        batch, taken = self._batch_for(Shape.of(rows, groups)), 0
        batch.load(rows, groups)
        if self._runner.kernels.graphs and batch.replay is None:
            self._graphs.warm_up(batch.step)
            batch.replay, taken = self._record(batch), 1
        for _ in range(taken, steps):
            (batch.replay or batch.step)()
        batch.unload(rows, steps)

    def _batch_for(self, needed: Shape) -> Batch:
        # Torch's attention pays for every page of a table, and Triton's only for those that are in use.
        least_pages = 1 if self._runner.kernels.attention is PagedAttention else 16
        shape = needed.rounded(self._limits.rows, least_pages) if self._limits.pads else needed
        batch = self._batch
        if batch is None or not (batch.shape.serves(needed, shape) if self._limits.pads else batch.shape == shape):
            if batch is not None and self._limits.pads and batch.shape.rows == shape.rows:
                shape = Shape(*map(max, shape, batch.shape))  # or two shapes could take turns
            batch = self._batch = Batch(shape, self._runner, self._chooser, self._limits)
        return batch

    def _record(self, batch: Batch) -> graphs.Step | None:
        try:
            return self._graphs.record(batch.step)
        except RuntimeError as error:
            self._runner.kernels = replace(self._runner.kernels, graphs=False)
            self._without_graphs(error)
            return None
