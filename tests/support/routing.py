"""Routing replay by its definition: each family's gate written out by hand, on given experts."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import ATTENTION, EXPERTS, SHARED, naive_logits, relative_error, tiny_model
from tests.support.oracle import Oracle
from tests.support.training import episodes, logged, make_trainer, samples_of, update
from umbel import GRPOTrainer
from umbel.routes import Routes

# Its first layer is dense, and its routers take three top-k's.
GLM = {"n_routed_experts": 8, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1, "num_hidden_layers": 3}


def moe_model(name="qwen3-moe", seed=0):
    if name != "glm4-moe":
        return tiny_model(name, seed)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model("glm4_moe", **SHARED | ATTENTION | EXPERTS | GLM)
    ).eval()


def gates(model):
    return [each for each in model.modules() if type(each).__name__.endswith("Router")]


def recorded(completion):
    (record,) = completion.routes
    return np.concatenate(record.blocks).astype(int)


@torch.no_grad()
def own_experts(model, prompt, completion):
    """The sorted `[tokens, layers, k]` experts that the model chooses for every token but the last."""
    chosen = []
    with ExitStack() as hooks:
        for gate in gates(model):
            hooks.enter_context(gate.register_forward_hook(lambda _, __, output: chosen.append(output[2])))
        naive_logits(model, prompt, completion)
    return torch.stack(chosen, 1).sort().values.cpu().numpy()


def assert_recorded_as_chosen(model, pairs):
    for request, completion in pairs:
        assert completion.routes[0].keys.tolist() == [*request.ids, *completion.ids[:-1]]
        np.testing.assert_array_equal(np.sort(recorded(completion)), own_experts(model, request.ids, completion.ids))


@contextmanager
def forced(model, experts):
    """Give the first tokens of one sequence these `[tokens, layers, k]` experts."""

    def force(layer, gate, _, output):
        logits, _, own = output
        ids = torch.cat([torch.tensor(experts[:, layer], device=own.device), own[len(experts) :]])
        is_glm = hasattr(gate, "routed_scaling_factor")
        weights = (logits.sigmoid() if is_glm else logits.softmax(-1)).gather(1, ids)
        if getattr(gate, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        return logits, weights * (gate.routed_scaling_factor if is_glm else 1), ids

    with ExitStack() as hooks:
        for layer, gate in enumerate(gates(model)):
            hooks.enter_context(gate.register_forward_hook(partial(force, layer)))
        yield


class Rerouting(GRPOTrainer):
    """In fp32, the sampler and the trainer agree. This moves each recorded route on by one expert, so they do not."""

    def generate(self, prompts):
        samples, count = super().generate(prompts), gates(self.model)[0].num_experts
        for sample in samples:
            moved = Routes.of(sample.completion.routes[0].keys, (recorded(sample.completion) + 1) % count, 0)
            sample.completion = replace(sample.completion, routes=(moved,))
        return samples


def make_replaying(name="qwen3-moe", kind=Rerouting, **options):
    return make_trainer(kind, moe_model(name), **{"routing_replay": True, "beta": 0.1, "num_iterations": 2} | options)


class ReplayingOracle(Oracle):
    def scores(self, model, episode):
        if model is self.reference:
            return super().scores(model, episode)
        with forced(model, episode.experts):
            return super().scores(model, episode)


def assert_matches_replaying_oracle(trainer, experts_of=lambda sample: recorded(sample.completion)):
    rollouts = episodes(trainer.rollouts)
    for groups, real in zip(rollouts, trainer.rollouts, strict=True):
        for episode, sample in zip([each for group in groups for each in group], samples_of(real), strict=True):
            episode.experts = experts_of(sample)
    oracle = ReplayingOracle(trainer.start, trainer.args, rollouts).train()
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 1e-4
    assert logged(trainer, "loss") == pytest.approx(oracle.losses, rel=1e-3, abs=2e-5)
    assert all(
        update(*pair).any()
        for pair in zip(gates(trainer.model), gates(trainer.start), strict=True)
        if pair[0].weight.requires_grad
    )
