"""A lower bound on a step's time: that of its linear layers alone, at this machine's best matmul throughput."""

import time
from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import TrainerCallback

from umbel.scoring import Scorer
from umbel.utils.classifiers import output_head

_WIDTHS = (576, 1536)


def _linear_layers(model):
    return {each for each in model.modules() if isinstance(each, torch.nn.Linear)}


class Products(TrainerCallback):
    """A callback that counts the FLOPs of the linear layers that Umbel runs, without attention or recomputation."""

    def __init__(self, trainer):
        self._device, self._steps, self._decoding, self._bulk = trainer.args.device, [], 0, 0
        for model in filter(None, (trainer.model, trainer.ref_model, getattr(trainer, "teacher_model", None))):
            model.register_forward_pre_hook(self._count, with_kwargs=True)
            for layer in _linear_layers(model) - _linear_layers(model.get_decoder()) - {output_head(model)}:
                layer.register_forward_pre_hook(self._count_tower)
        trainer.add_callback(self)

    @contextmanager
    def counting_heads(self):
        run = Scorer.run

        def counted(scorer, pairs, *args, **kwargs):
            tokens = sum(len(pair.completion) for pair in pairs)
            self._add_bulk(output_head(scorer.model).weight.numel() * tokens)
            return run(scorer, pairs, *args, **kwargs)

        with patch.object(Scorer, "run", counted):
            yield

    def _count(self, model, _args, inputs):
        head, tokens = output_head(model).weight.numel(), inputs["input_ids"].numel()
        body = sum(each.weight.numel() for each in _linear_layers(model.get_decoder()))
        if isinstance(inputs.get("logits_to_keep"), int):  # a decoding step
            self._decoding += 2 * (body + head) * tokens
        else:
            self._add_bulk(body * tokens)

    def _count_tower(self, layer, inputs):
        self._add_bulk(inputs[0].numel() * layer.out_features)

    def _add_bulk(self, multiplications):
        self._bulk += 2 * multiplications * (3 if torch.is_grad_enabled() else 1)

    def on_step_end(self, *_, **__):
        self._steps.append((self._decoding, self._bulk))
        self._decoding = self._bulk = 0

    def seconds(self, dtype):
        few, many = (self._rate(rows, dtype) for rows in (32, 2048))
        return [decoding / few + bulk / many for decoding, bulk in self._steps]

    def _rate(self, rows, dtype):
        weight, states = (
            torch.randn(size, _WIDTHS[0], dtype=dtype, device=self._device) for size in (_WIDTHS[1], rows)
        )

        def best_seconds(product):
            times = []
            for _ in range(20):
                began = time.perf_counter()
                product()[0, 0].item()
                times.append(time.perf_counter() - began)
            return min(times)

        seconds = min(best_seconds(lambda: states @ weight.T), best_seconds(lambda: weight @ states.T))
        return 2 * rows * weight.numel() / seconds
