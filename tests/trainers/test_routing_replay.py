"""Routing replay: what the engine records, how routes travel, and what the trainer makes of them."""

import copy
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.techniques.routing import FAMILIES, measure
from tests.support.models import ARCHITECTURES, SHARED, naive_scores, tiny_model, tiny_tokenizer
from tests.support.routing import (
    Rerouting,
    assert_matches_replaying_oracle,
    assert_recorded_as_chosen,
    forced,
    make_replaying,
    moe_model,
    own_experts,
    recorded,
)
from tests.support.sampling import run_engine, varied_requests
from tests.support.training import logged, make_config, make_trainer, update
from umbel import Completion, GRPOTrainer, Learner, Prompt, Sequence
from umbel.episodes.chat import Context
from umbel.episodes.sequences import Reply, as_sample
from umbel.generation import Engine, EngineError, Request, Sampling, WaveBudget
from umbel.generation.engine.checks import EngineOptions, EngineProof
from umbel.generation.vllm.common import VllmRequest, with_routes
from umbel.generation.vllm.resumable import ResumableRequest
from umbel.kernels.compiler import graphs_compiled
from umbel.modeling.routing import Routing
from umbel.routes import Routes, experts_along
from umbel.scoring import Scorer
from umbel.transcript import Transcript

exhaustive = pytest.mark.exhaustive


def recording_engine(model, sampling, gibibytes=None, drafts=0, **options):
    proof = EngineProof(model, sampling, options=EngineOptions(drafts, routing=Routing.of(model)))
    return Engine(model, sampling, WaveBudget.for_model(model, gibibytes), proof=proof, **options)


def random_routes(keys, seed=0):
    """Routes for the tiny Qwen3-MoE, which has 2 layers and uses 2 of 4 experts."""
    experts = np.random.default_rng(seed).random((len(keys), 2, 4)).argsort()[..., :2]
    return Routes.of(keys, experts, 3)


@pytest.mark.parametrize(("name", "drafts"), [("qwen3-moe", 3), ("glm4-moe", 0)])
def test_the_engine_records_cached_preempted_and_drafted_tokens(name, drafts):
    model, sampling = moe_model(name), Sampling(100, temperature=0.1)
    wanted = [*varied_requests(8, group=4, longest=20), *(Request((9, 8, 7), seed, 1) for seed in range(9))]
    wanted += [Request((7, 8, 10 + seed), seed) for seed in range(6)]  # These outgrow the cache.
    with recording_engine(model, sampling, 1.2e-4, drafts, max_rows=6) as engine:
        pairs = run_engine(engine, wanted)
    assert engine.counts["preemptions"] and (engine.counts["tokens"] > engine.counts["passes"]) == bool(drafts)
    assert_recorded_as_chosen(model, pairs)
    assert pairs[0][1].routes[0].blocks[0] is pairs[1][1].routes[0].blocks[0]


def test_a_token_keeps_the_route_of_the_weights_that_sampled_after_it():
    old, new = moe_model(), moe_model(seed=1)
    model, requests = copy.deepcopy(old), [Request((7, 8, 9, 10), seed) for seed in range(3)]
    with recording_engine(model, Sampling(12), max_rows=2) as engine:
        futures = list(map(engine.submit, requests))
        engine.step(), engine.step()
        model.load_state_dict(new.state_dict())
        engine.load_weights(1)
        completions = [future.result() for future in futures]
    assert [int((each.versions == 0).sum()) for each in completions] == [3, 3, 1]
    for completion in completions:
        before, after = (own_experts(each, requests[0].ids, completion.ids) for each in (old, new))
        seam = 3 + (completion.versions == 0).sum()
        np.testing.assert_array_equal(np.sort(recorded(completion)), np.concatenate([before[:seam], after[seam:]]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-moe", {"max_tokens_per_microbatch": 30}),
        ("glm4-moe", {"gradient_checkpointing": True}),
        pytest.param("mixtral", {}, marks=exhaustive),
        pytest.param("gpt-oss-sinks", {"gradient_checkpointing": True}, marks=exhaustive),
        pytest.param(
            "qwen3-moe",
            {"extra": {"peft_config": LoraConfig(target_modules=["q_proj"], target_parameters=["gate.weight"])}},
            marks=exhaustive,
        ),
    ],
)
def test_the_update_is_the_oracles(name, options):
    (trainer := make_replaying(name, max_steps=2, **options)).train()
    assert_matches_replaying_oracle(trainer)
    assert logged(trainer, "routing/replayed_ratio") == [1, 1] and min(logged(trainer, "routing/changed_ratio")) > 0.5


@exhaustive
@pytest.mark.compiles
def test_compiled_layers_replay_with_the_same_graphs_for_all_layers_and_lengths():
    options = make_config(routing_replay=True, gradient_checkpointing=True, torch_compile_backend="aot_eager")
    learner, graphs = Learner(model := moe_model(), options, tiny_tokenizer()), [graphs_compiled()]
    for length in (9, 14, 23):
        sequence = Sequence([5, 6, 7], range(3, 3 + length))
        routes = random_routes([5, 6, 7, *range(3, 2 + length)])
        packs = learner.pack([replace(sequence, routes=(routes,))], lambda _, scores: scores.logprobs.sum())
        loss = learner.forward_backward(packs)
        graphs.append(graphs_compiled())
    with forced(model, np.concatenate(routes.blocks)):
        assert loss.item() == pytest.approx(naive_scores(model, (5, 6, 7), range(3, 26))[0].sum().item(), rel=1e-5)
    assert (
        learner.fast_paths["compiled_layers"] and graphs[-1] == graphs[1] <= graphs[0] + 2
    )  # attention splits a layer


@pytest.mark.parametrize("shares_prompts", [True, False], ids=["tree", "padded"])
def test_gradients_and_the_share_of_changed_routes_while_a_loss_scores_other_sequences(shares_prompts):
    model, naive = moe_model(), moe_model()
    learner = Learner(model, make_config(routing_replay=True, gradient_checkpointing=True), tiny_tokenizer())
    learner.policy.shares_prompts = shares_prompts
    pairs = [((5, 6, 7), (8, 9, 10, 11)), ((12, 6), (13, 14))]
    records = [random_routes([*prompt, *completion[:-1]]) for prompt, completion in pairs]

    def loss(_, scores):
        learner.score([Sequence([20] * 3, [21] * 8)])
        return scores.logprobs.sum()

    learner.forward_backward(
        learner.pack([[Sequence(*p, routes=(r,)) for p, r in zip(pairs, records, strict=True)]], loss)
    )
    changed = []
    for pair, record in zip(pairs, records, strict=True):
        experts, own = np.concatenate(record.blocks), []
        gates = [layer.mlp.gate for layer in naive.model.layers]
        hooks = [gate.register_forward_hook(lambda _, __, output, own=own: own.append(output[2])) for gate in gates]
        with forced(naive, experts):
            naive_scores(naive, *pair)[0].sum().backward()
        changed += (torch.stack(own, 1).sort().values.numpy() != np.sort(experts)).any(2).flatten().tolist()
        for hook in hooks:
            hook.remove()
    for ours, theirs in zip(model.parameters(), naive.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)
    assert learner.metrics.flush()["routing/changed_ratio"] == pytest.approx(np.mean(changed))


def test_tokens_from_an_edit_onward_are_routed_freely_with_a_warning(caplog):
    class Editing(Rerouting):
        def generate(self, prompts):
            samples = super().generate(prompts)
            for sample in samples:
                if len(ids := list(sample.completion.ids)) > 2:
                    sample.completion = replace(sample.completion, ids=[ids[0], 0, *ids[2:]])
            return samples

    (trainer := make_replaying(kind=Editing, max_steps=2)).train()
    assert_matches_replaying_oracle(trainer, lambda sample: recorded(sample.completion)[: len(sample.prompt.ids) + 1])
    assert 0 < logged(trainer, "routing/replayed_ratio")[0] < 1 and caplog.text.count("has no route for") == 1


def test_a_rollout_func_that_returns_only_ids_keeps_the_routes():
    def rollout(_, trainer, requests):
        samples = trainer.generate(requests)
        return {"prompt_ids": [s.prompt.ids for s in samples], "completion_ids": [s.completion.ids for s in samples]}

    (trainer := make_replaying(kind=GRPOTrainer, extra={"rollout_func": rollout})).train()
    assert (logged(trainer, "routing/replayed_ratio"), logged(trainer, "routing/changed_ratio")) == ([1], [0])


@pytest.mark.parametrize("options", [{}, pytest.param({"max_staleness": 1, "num_iterations": 1}, marks=exhaustive)])
def test_a_resumed_run_has_the_routes_of_its_checkpoint(tmp_path, options):
    options = options | {"output_dir": tmp_path, "max_steps": 2}
    unbroken, resumed = make_replaying(save_strategy="steps", save_steps=1, **options), make_replaying(**options)
    unbroken.train()
    resumed.train(tmp_path / "checkpoint-1")
    assert logged(resumed, "routing/replayed_ratio") == [1, 1]
    if "max_staleness" not in options:
        assert torch.equal(update(resumed.model, unbroken.start), update(unbroken.model, unbroken.start))


def test_each_turn_of_an_episode_keeps_its_routes_through_forks_cuts_and_pickling():
    turns = [([5, 6, 7], [8, 9]), ([5, 6, 7, 8, 9, 10], [11, 12]), ([5, 6, 20], [21, 22, 23])]
    records = [random_routes([*before, *ids[:-1]], seed) for seed, (before, ids) in enumerate(turns)]
    replies = [
        Reply(
            Context([], 0, {}, np.array(before)),
            Completion(ids, routes=(record,)),
            Context([], 0, {}, np.array(before + ids)),
            0,
        )
        for (before, ids), record in zip(turns, records, strict=True)
    ]
    sample = pickle.loads(pickle.dumps(as_sample(Prompt([5]), replies, Transcript([])).first_tokens(7)))
    first, second, third = (np.concatenate(each.blocks) for each in records)
    expected = [np.concatenate([first, second[4:]]), np.concatenate([first[:2], third[2:4]])]
    model = moe_model()
    scores = Learner(model, make_config(routing_replay=True), tiny_tokenizer()).score([sample])[0]
    parts = []
    for sequence, experts in zip(sample.sequences, expected, strict=True):
        with forced(model, experts):
            parts.append(naive_scores(model, sequence.prompt.tolist(), sequence.completion.tolist())[0])
    torch.testing.assert_close(scores.logprobs, torch.cat(parts) * scores.mask, rtol=0, atol=1e-4)


def test_each_token_gets_the_route_of_the_first_record_with_its_whole_prefix(monkeypatch):
    monkeypatch.setattr("umbel.routes._BLOCK_TOKENS", 2)
    draw = random.Random(0)
    for seed in range(200):
        keys, *texts = ([draw.choice((3, 3, 3, 4)) for _ in range(draw.randint(1, 8))] for _ in range(4))
        records, start = [random_routes(text, seed + n) for n, text in enumerate(texts)], draw.randint(0, 3)
        expected = []
        for place in range(start, len(keys)):
            fitting = [each for each in records if each.keys[: place + 1].tolist() == keys[: place + 1]]
            expected += [np.concatenate(each.blocks)[place].tolist() for each in fitting[:1]]
        found = experts_along(records, np.array(keys), start)
        assert ([] if found is None else found.tolist()) == expected


def test_vllms_routes_lose_their_dense_layers_and_may_end_early():
    routing, request = Routing((0, 1), (1, 2), 4, 2), VllmRequest((5, 6, 7), [0], 0, Sampling(4))
    whole = np.concatenate(random_routes(range(6)).blocks)
    given, completion = np.pad(whole, ((0, 0), (1, 0), (0, 0))), Completion((8, 9, 10, 11), False, (0,) * 4)
    uncaptured = given * (np.arange(6) != 2)[:, None, None]
    for experts, count in ((given, 6), (given[:4], 4), (uncaptured, 2)):
        assert recorded(with_routes(completion, request, experts, routing)).tolist() == whole[:count].tolist()
    assert with_routes(completion, request, None, routing).routes == ()
    with pytest.raises(EngineError, match="routes of shape"):
        with_routes(completion, request, whole, routing)

    resumable = ResumableRequest(request)
    resumable.extend(with_routes(completion.first_tokens(1), request, given[:3], routing), 0)
    rest = with_routes(Completion((9, 10, 11), False, (0,) * 3), resumable.rest(), 3 - given, routing)
    found = experts_along(resumable.extend(rest, 1).routes, np.arange(5, 11))
    assert found.tolist() == [*whole[:3].tolist(), *(3 - whole[3:]).tolist()]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("llama", {}, "not a mixture of experts"),
        ("llama4-chunks", {}, "declares no routers"),
        ("qwen3-moe", {"generation_backend": "generate"}, "select `model.generate`"),
        ("qwen3-moe", {"use_transformers_continuous_batching": True}, "select Continuous batching"),
    ],
)
def test_what_cannot_replay_is_refused(name, options, reason):
    with pytest.raises(ValueError, match=f"`routing_replay`.*{reason}"):
        make_trainer(model=tiny_model(name), routing_replay=True, **options)


def test_the_start_up_check_refuses_a_router_that_it_does_not_control():
    options = ARCHITECTURES["mixtral"].options
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("phimoe", **SHARED | options))
    with pytest.raises(ValueError, match="do not choose their experts with a top-k"):
        Scorer(model, replays_routes=True)


@pytest.mark.parametrize("family", [pytest.param(each, marks=[exhaustive] * (each != "mixtral")) for each in FAMILIES])
def test_in_bf16_the_largest_gap_falls_fivefold_and_the_routers_learn(family):
    free, replayed = (measure(family, each, completions=32) for each in (False, True))
    assert free["largest"] > 5 * replayed["largest"] and replayed["routers_learn"] and replayed["changed"] > 0
