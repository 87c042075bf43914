"""The same oracles on a CUDA device, and the paths that only it takes.

`make test-simulated` runs them on a simulated device. `make gpu-report` runs those marked `essential` on a real one.
"""

import warnings
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig
from torch._dynamo.utils import counters

from examples import own_loop
from tests.support.agents import Talking, assert_one_step_matches, chat_model, played, talking
from tests.support.attention import (
    branching_sequences,
    illustrated_sequences,
    paged_error,
    prefill_error,
    tree_errors,
    with_sinks,
)
from tests.support.cases import run_case
from tests.support.centering import assert_matches_centered_oracle
from tests.support.distillation import (
    assert_distils_as_oracle,
    assert_matches_divergence_oracle,
    make_distillation,
    make_distiller,
)
from tests.support.dpo import assert_matches_dpo_oracle, make_dpo
from tests.support.feedback import assert_matches_kto_oracle, make_kto
from tests.support.heads import head_errors, restricted_head_errors
from tests.support.models import (
    ARCHITECTURES,
    assert_scores_match,
    flat,
    naive_scores,
    random_pairs,
    relative_error,
    scored_rows,
    tiny_model,
    tiny_tokenizer,
)
from tests.support.oracle import Oracle
from tests.support.rloo import assert_matches_rloo_oracle, make_rloo
from tests.support.routing import assert_matches_replaying_oracle, assert_recorded_as_chosen, make_replaying
from tests.support.sampling import (
    PROMPTS,
    assert_drawn_as_alone,
    assert_follow_word_grammar,
    assert_greedy_matches,
    make_backend,
    requests,
    run_engine,
    varied_requests,
    word_grammar,
)
from tests.support.sft import assert_matches_sft_oracle, make_sft
from tests.support.training import (
    ROWS,
    assert_matches_oracle,
    episodes,
    logged,
    make_config,
    make_trainer,
    samples_of,
    spread_reward,
    train,
    update,
)
from tests.support.vision import READ_IMAGES, on_images, prompts_of
from umbel import AsyncGRPOConfig, AsyncGRPOTrainer, Learner, Rollouts
from umbel.cli import main
from umbel.generation import Engine, Request, Sampling, WaveBudget
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.tree_flex import FlexAttention
from umbel.kernels.tree_plain import BlockAttention
from umbel.kernels.tree_varlen import VarlenAttention
from umbel.losses.head import FusedHead, LogitTransform
from umbel.modeling.mixers import mixers
from umbel.modeling.target import Target
from umbel.scoring import Scorer
from umbel.types import Sequence

pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one visible CUDA device"),
    pytest.mark.usefixtures("every_layer_recomputed"),
]

IS_SIMULATED = torch.cuda.is_available() and torch.cuda.get_device_name() == "Simulated"
LONG_PAIRS = {"common": 70, "prompts": [1, 300], "completions": [1, 900, 1000, 30, 700]}


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def nothing_compiled():
    """All these models together would pass the limit on compilations."""
    torch.compiler.reset()


def paths_off(owner):
    return {name: path for name, path in owner.fast_paths.items() if not path and "varlen" not in name}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name):
    options = {"beta": 0.1, "num_iterations": 2, "max_steps": 2, "gradient_checkpointing": True, "use_cpu": False}
    trainer, architecture = train(model=tiny_model(name), **options), ARCHITECTURES[name]

    assert trainer.model.device.type == "cuda"
    assert bool(trainer.fast_paths["flex_attention"]) == architecture.shares_prompts
    assert bool(trainer.fast_paths["paged_attention"]) == (architecture.backend == "decoder")
    if architecture.backend == "decoder":
        assert list(paths_off(trainer)) == ["speculative_decoding"] * bool(mixers(trainer.model)), str(
            trainer.fast_paths
        )
    assert_matches_oracle(trainer)
    assert_greedy_matches(ARCHITECTURES[name].backend, tiny_model(name).cuda(), 4 if "long-rope" in name else 20)


@pytest.mark.parametrize("name", READ_IMAGES)
def test_images(name):
    trainer = train(**on_images(name, gradient_checkpointing=True, use_cpu=False))
    assert list(paths_off(trainer)) == ["speculative_decoding"] * bool(mixers(trainer.model))
    assert_matches_oracle(trainer, prompts_of(name, "cuda"))


@pytest.mark.parametrize(
    "name", ["vespo", "off-policy-mask", "adaptive-entropy", "weighted-quantile", "weighted-filtering-in-one-pack"]
)
def test_options(name):
    assert_matches_oracle(run_case(name, use_cpu=False))


@pytest.mark.compiles
@pytest.mark.parametrize("torch_compile", [pytest.param(None, marks=pytest.mark.essential), False])
def test_lora_with_and_without_compiling(torch_compile):
    adapter = {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)}
    trainer = train(extra=adapter, use_cpu=False, beta=0.1, gradient_checkpointing=True, torch_compile=torch_compile)
    assert trainer.fast_paths["cuda_graphs"] and bool(trainer.fast_paths["compiled_layers"]) == (torch_compile is None)
    assert_matches_oracle(trainer)


@pytest.mark.essential
@pytest.mark.parametrize("options", [{}, {"max_tokens_per_microbatch": 4096}], ids=["default", "explicit"])
def test_layers_keep_their_activations_if_there_is_room(options, monkeypatch):
    monkeypatch.setattr("umbel.learning.memory._LEFT_FREE", 0.25)
    trainer = make_trainer(use_cpu=False, gradient_checkpointing=True, torch_compile=False, **options)
    passes, projection = [], trainer.model.model.layers[0].self_attn.q_proj
    projection.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train()
    assert sum(passes) == (2 if options else 1)
    assert_matches_oracle(trainer)


SAVINGS = {"activation_offloading": True, "tiled_mlp": True, "offload_optimizer_for_sampling": True}


@pytest.mark.parametrize(
    "names",
    [
        *(pytest.param([each], marks=pytest.mark.exhaustive) for each in SAVINGS),
        pytest.param(SAVINGS, marks=pytest.mark.essential),
    ],
    ids="+".join,
)
def test_each_way_to_save_memory_gives_the_oracles_update(names, monkeypatch):
    monkeypatch.setattr("umbel.modeling.offloading._BLOCK_BYTES", 5000)
    options = {"use_cpu": False, "gradient_checkpointing": True, "max_steps": 2, "max_tokens_per_microbatch": 40}
    trainer = train(model=tiny_model(num_hidden_layers=3), **options, **dict.fromkeys(names, True))
    assert trainer.memory_plan.expected == list(names) and paths_off(trainer) == {}
    assert logged(trainer, "recompiles") == [0, 0]
    assert_matches_oracle(trainer)


@pytest.mark.skipif(IS_SIMULATED, reason="the simulated device has no races")
@pytest.mark.essential
def test_offloading_is_exact_when_copies_take_longer_than_layers():
    """Each layer's input has 128 MiB, and its MLP is narrow, so a missing wait would read an unfinished copy."""
    sizes = {"hidden_size": 2048, "intermediate_size": 16, "num_hidden_layers": 6, "initializer_range": 0.02}

    def gradient(offloads):
        options = {"gradient_checkpointing": True, "activation_offloading": offloads, "torch_compile": False}
        args = make_config(use_cpu=False, max_tokens_per_microbatch=2**14, **options)
        learner = Learner(tiny_model(**sizes), args, tiny_tokenizer())
        rows = torch.randint(3, 30, (768, 64), generator=torch.Generator().manual_seed(0)).tolist()
        packs = learner.pack([Sequence(row[:1], row[1:]) for row in rows], lambda _, scores: scores.logprobs.sum())
        learner.forward_backward(packs)
        return flat(each.grad for each in learner.model.parameters())

    assert relative_error(gradient(True), gradient(False)) < 1e-4


def test_routing_replay_with_every_way_to_save_memory():
    options = {"use_cpu": False, "gradient_checkpointing": True, "max_steps": 2, "num_draft_tokens": 2}
    trainer = make_replaying("glm4-moe", **options, **SAVINGS)
    syncs, train_on = [], trainer._train_on

    def watched(*args):
        results = []
        syncs.extend(host_syncs(lambda: results.append(train_on(*args))))
        return results[0]

    trainer._train_on = watched
    trainer.train()
    assert paths_off(trainer) == {} and logged(trainer, "routing/replayed_ratio") == [1, 1]
    assert_matches_replaying_oracle(trainer)
    # In fp32, torch's grouped matrix product waits for the device.
    assert not [each for each in syncs if "replay.py" in each or "routers.py" in each or "metrics.py" in each]
    with trainer.sampler.stream() as engine:
        assert_recorded_as_chosen(trainer.model, run_engine(engine, varied_requests(12, group=4, longest=40)))


def test_liger_layers():
    pytest.importorskip("liger_kernel")
    # Its rotary kernel is left out: that replaces a function for the whole process, and so for the oracle too.
    liger = {"use_liger_kernel": True, "liger_kernel_config": {"rope": False}}
    assert_matches_oracle(train(model=tiny_model("qwen3"), use_cpu=False, beta=0.1, **liger))


def test_episodes():
    assert_one_step_matches(
        played(None, None, chat_model(), environment_factory=Talking, use_cpu=False, **talking())[1]
    )


def test_requests_carry_over_from_one_version_to_the_next():
    trainer = train(use_cpu=False, max_staleness=2, max_steps=4, max_completion_length=100, learning_rate=0.0)
    assert max(logged(trainer, "sample/staleness_max")) == 2
    for sample in samples_of(trainer.rollouts[-1]):
        expected = naive_scores(trainer.model, sample.prompt.ids, sample.completion.ids)[0].tolist()
        assert sample.completion.logprobs == pytest.approx(expected, abs=1e-3)


# For each trainer: how to make it, its options, and how to compare it with its oracle
TRAINERS = {
    "grpo": (make_trainer, {"beta": 0.1, "entropy_coef": 0.1}, assert_matches_oracle),
    "rloo": (make_rloo, {}, assert_matches_rloo_oracle),
    "minillm": (make_distiller, {"gamma": 1.0, "teacher_mixed_alpha": 0.2}, assert_distils_as_oracle),
    "distillation": (make_distillation, {"beta": 0.5}, assert_matches_divergence_oracle),
    "sft": (make_sft, {}, assert_matches_sft_oracle),
    "sft-packed": (make_sft, {"packing": True, "max_length": 40}, assert_matches_sft_oracle),
    "dpo": (make_dpo, {}, assert_matches_dpo_oracle),
    "kto": (make_kto, {}, assert_matches_kto_oracle),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.essential] * (each in ("grpo", "dpo"))) for each in TRAINERS]
)
def test_every_trainer_takes_every_path_and_matches_its_oracle(name):
    make, options, assert_matches = TRAINERS[name]
    trainer = make(use_cpu=False, gradient_checkpointing=True, max_steps=2, **options)
    trainer.train()
    assert trainer.model.device.type == "cuda" and paths_off(trainer) == {}
    assert_matches(trainer)
    assert min(logged(trainer, "tokens_per_second/training")) > 0 and logged(trainer, "recompiles") == [0, 0]
    assert logged(trainer, "memory/peak_gb")[-1] == pytest.approx(torch.cuda.max_memory_allocated() / 2**30, rel=0.5)


@pytest.mark.parametrize("name", TRAINERS)
def test_every_trainer_resumes_in_bf16(name, tmp_path):
    make, options, _ = TRAINERS[name]
    options = options | {"use_cpu": False, "bf16": None, "gradient_checkpointing": True, "optim": "adamw_torch_fused"}
    options |= {"max_steps": 2, "learning_rate": 1e-3, "output_dir": tmp_path}
    unbroken, resumed = make(**options, save_strategy="steps", save_steps=1), make(**options)
    unbroken.train()
    resumed.train(tmp_path / "checkpoint-1")
    error = relative_error(update(resumed.model, unbroken.start), update(unbroken.model, unbroken.start))
    assert error <= (0 if IS_SIMULATED else 0.05)  # a GPU's atomic additions come in any order


@pytest.mark.parametrize("name", ["llama", "mistral-window", "gemma2-soft-caps"])
@pytest.mark.parametrize("pairs", [LONG_PAIRS, {"common": 0, "prompts": [40], "completions": [1000]}])
def test_long_rows_in_fp32_and_under_autocast(name, pairs):
    scorer = Scorer(tiny_model(name, max_position_embeddings=2048).cuda())
    assert_scores_match(scorer, random_pairs(**pairs), 1.0, tolerance=2e-4)
    with torch.autocast("cuda", torch.bfloat16):
        assert_scores_match(scorer, random_pairs(**pairs), 1.0, tolerance=0.1)


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_decoding_in_bf16_while_rows_finish(name):
    model, prompts = tiny_model(name).cuda(), requests(PROMPTS, 8)
    backend = make_backend("decoder", model)
    with torch.autocast("cuda", torch.bfloat16):
        completions = backend.generate(prompts, Sampling(max_tokens=60, stop_ids=(2, 5)))

    ours = torch.tensor([value for completion in completions for value in completion.logprobs]).double()
    exact = flat(naive_scores(model, p.ids, c.ids)[0] for p, c in zip(prompts, completions, strict=True))
    assert relative_error(ours, exact) < 0.03


@pytest.mark.parametrize(
    "precision", [{"bf16": None}, {"bf16": None, "fp16": True}, {"bf16": None, "torch_compile": False}]
)
def test_mixed_precision_stays_near_the_fp32_update(precision):
    trainer = train(use_cpu=False, beta=0.1, **precision)
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts)).train()
    assert trainer.fast_paths["varlen_attention" if "torch_compile" in precision else "flex_attention"]
    assert trainer.accelerator.mixed_precision == ("fp16" if "fp16" in precision else "bf16")
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 0.1


PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
ATTENTIONS = [
    (AttentionOptions(0.1), (16, 8), (128, 128)),
    (AttentionOptions(0.1, window=100), (7, 1), (80, 80)),
    (AttentionOptions(0.1, window=300, softcap=2.0), (2, 2), (256, 256)),
    (AttentionOptions(0.1), (2, 2), (192, 128)),
]


@PRECISIONS
@pytest.mark.parametrize("arguments", ATTENTIONS, ids=str)
@pytest.mark.essential
def test_paged_attention(arguments, dtype, tolerance):
    from umbel.kernels.paged_triton import TritonPagedAttention

    groups = [([64, 7] * 12, [*range(0, 700, 20), None]), ([], [5]), ([3], [None])]
    for int8 in (False, True):
        assert paged_error(TritonPagedAttention, groups, *arguments, dtype, "cuda", int8=int8) < tolerance


@PRECISIONS
@pytest.mark.parametrize("arguments", ATTENTIONS, ids=str)
def test_flex_attention(arguments, dtype, tolerance):
    for sequences in (branching_sequences(0, 8, 700), branching_sequences(1, 3, 5)):
        assert max(tree_errors(FlexAttention, sequences, *arguments, dtype, "cuda")) < tolerance


@pytest.mark.parametrize("arguments", ATTENTIONS[:2], ids=str)
def test_varlen_attention(arguments):
    assert max(tree_errors(VarlenAttention, branching_sequences(0, 8, 700), *arguments, torch.bfloat16, "cuda")) < 0.02


FURTHER_ATTENTIONS = {
    "chunks": (AttentionOptions(0.1, chunk=300), (10, 2), (128, 128)),
    "sinks": (AttentionOptions(0.1, window=128), (16, 2), (64, 64)),
    "two-way": (AttentionOptions(0.06, window=512, two_way=True), (8, 4), (256, 256)),
    "wide": (AttentionOptions(0.04), (8, 1), (512, 512)),
}


def further_attention(name):
    options, heads, widths = FURTHER_ATTENTIONS[name]
    return with_sinks(options, heads[0], "cuda") if name == "sinks" else options, heads, widths


@PRECISIONS
@pytest.mark.parametrize("name", FURTHER_ATTENTIONS)
def test_further_ways_to_attend_over_pages(name, dtype, tolerance):
    from umbel.kernels.paged_triton import TritonPagedAttention

    (options, *sizes), sequences = further_attention(name), illustrated_sequences(0, 2, 700)
    layers, groups = [options, replace(options, borrows_keys=True)], [([64, 7] * 12, [0, 300, None]), ([], [5])]
    assert prefill_error(TritonPagedAttention, sequences, layers, *sizes, dtype, "cuda") < tolerance
    assert paged_error(TritonPagedAttention, groups, options, *sizes, dtype, "cuda") < tolerance


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        *(pytest.param(BlockAttention, name, marks=pytest.mark.exhaustive) for name in FURTHER_ATTENTIONS),
        *product([FlexAttention], FURTHER_ATTENTIONS),
        *product([VarlenAttention], ("chunks", "sinks")),
    ],
)
def test_further_ways_to_attend_over_a_tree(kernel, name):
    sequences = illustrated_sequences(0, 4, 700)
    assert max(tree_errors(kernel, sequences, *further_attention(name), torch.bfloat16, "cuda")) < 0.02


@PRECISIONS
@pytest.mark.parametrize("barred", [None, 2100])
@pytest.mark.parametrize("teacher", [None, LogitTransform(2.0)])
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0, 0.7)])
def test_fused_head(transform, teacher, barred, dtype, tolerance):
    outputs = [0, 1, 4] if teacher else [0, 1]
    assert max(head_errors(FusedHead, transform, teacher, outputs, 2100, dtype, "cuda", barred)) < 3 * tolerance
    assert max(restricted_head_errors(FusedHead, transform, 1, 2100, dtype, "cuda")) < 3 * tolerance


@pytest.mark.parametrize(
    "gibibytes",
    [pytest.param(None, marks=pytest.mark.exhaustive), pytest.param(4e-4, marks=pytest.mark.essential)],
    ids=["roomy", "full"],
)
@pytest.mark.parametrize(
    "shaping", [{}, {"top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.4}], ids=str
)
def test_the_graphed_engine_draws_as_each_request_would_alone(shaping, gibibytes):
    model, sampling = tiny_model("gemma2-soft-caps").cuda(), Sampling(max_tokens=200, temperature=1.3, **shaping)
    with Engine(model, sampling, WaveBudget.for_model(model, gibibytes), max_rows=40) as engine:
        pairs = run_engine(engine, varied_requests(90, group=35, longest=200))
    assert list(paths_off(engine)) == ["speculative_decoding"] * bool(shaping)
    assert_drawn_as_alone(model, sampling, pairs)


@pytest.mark.essential
def test_graphed_drafts_draw_as_each_request_would_alone_while_the_cache_is_full():
    model, sampling = tiny_model("gemma2-soft-caps").cuda(), Sampling(max_tokens=150, temperature=0.1)
    with Engine(model, sampling, WaveBudget.for_model(model, 4e-4), num_draft_tokens=4) as engine:
        assert_drawn_as_alone(model, sampling, run_engine(engine, varied_requests(24, group=8, longest=150)))
    assert paths_off(engine) == {} and engine.counts["tokens"] > 1.5 * engine.counts["passes"]


@pytest.mark.essential
def test_graphed_steps_follow_grammars():
    model, sampling, grammar = tiny_model().cuda(), Sampling(max_tokens=40, stop_ids=(2,)), word_grammar()
    wanted = [Request(PROMPTS[n % 2], n, grammar=grammar if n % 3 else None) for n in range(20)]
    with Engine(model, sampling) as engine:
        assert_follow_word_grammar(model, sampling, run_engine(engine, wanted))
    assert paths_off(engine) == {}


def test_score_centering_with_a_replayed_mask():
    options = {
        "use_cpu": False,
        "use_vllm": False,
        "max_steps": 2,
        "max_staleness": 1,
        "top_k": 9,
        "num_draft_tokens": 2,
    }
    trainer = train(AsyncGRPOTrainer, config=AsyncGRPOConfig, vllm_importance_sampling_clip_min=0.9, **options)
    assert_matches_centered_oracle(trainer)
    assert paths_off(trainer) == {}


@pytest.mark.essential
def test_training_with_drafts_and_an_int8_cache_in_bf16():
    trainer = train(use_cpu=False, bf16=True, kv_cache_dtype="int8", num_draft_tokens=2, max_completion_length=24)
    assert paths_off(trainer) == {} and 0 < logged(trainer, "sampling/sampling_logp_difference/mean")[0] < 0.06


@pytest.mark.essential
def test_a_graph_outlives_earlier_ones_other_engines_and_the_allocators_cache():
    model, sampling = tiny_model().cuda(), Sampling(max_tokens=200)
    with Engine(model, sampling) as engine:
        requests = varied_requests(90, group=3, longest=200)
        futures = list(map(engine.submit, requests))
        while engine.step():
            with Engine(model, sampling, proof=engine.proof) as other:
                run_engine(other, varied_requests(2, group=2, longest=20))
            torch.cuda.empty_cache()
    assert_drawn_as_alone(
        model, sampling, [(each, future.result()) for each, future in zip(requests, futures, strict=True)]
    )


@pytest.mark.essential
def test_graphs_that_are_captured_without_a_warm_up():
    model, sampling, proof = tiny_model().cuda(), Sampling(max_tokens=60), None
    for _ in range(3):
        with Engine(model, sampling, proof=proof) as engine:
            assert_drawn_as_alone(model, sampling, run_engine(engine, varied_requests(40, group=4, longest=60)))
        proof = engine.proof
        torch.cuda.empty_cache()
    assert paths_off(engine) == {}


@pytest.mark.essential
def test_a_model_that_makes_the_host_wait_decodes_eagerly():
    model, sampling = tiny_model().cuda(), Sampling(max_tokens=20)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: (args[0].cpu().cuda(),))
    with Engine(model, sampling) as engine:
        assert_drawn_as_alone(model, sampling, run_engine(engine, varied_requests(8, group=4, longest=20)))
    assert list(paths_off(engine)) == ["cuda_graphs"]


def test_sampling_gives_its_memory_back():
    backend, allocated = make_backend("decoder", tiny_model().cuda()), []
    for rows in (4, 50):
        backend.generate(requests(PROMPTS, rows), Sampling(max_tokens=70))
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[1] <= allocated[0]


@pytest.mark.skipif(IS_SIMULATED, reason="the stand-ins for these kernels hold dense masks")
@pytest.mark.parametrize("compiles", [True, False], ids=["flex", "varlen"])
def test_memory_is_linear_in_tokens_at_32000(compiles):
    model = tiny_model(max_position_embeddings=40_000).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        scorer = Scorer(model, target=None if compiles else Target(model.device, torch.bfloat16))

    def peak(length):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with scorer.active():
            with torch.autocast("cuda", torch.bfloat16):
                logprobs, _ = scored_rows(scorer, [Sequence((3,) * 100, (token,) * length) for token in (4, 5)])
            logprobs.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    peak(500)  # compiling takes memory of its own
    assert peak(32_000) < 4.5 * peak(8000)


@pytest.mark.compiles
def test_other_lengths_compile_nothing_more():
    scorer, graphs = Scorer(tiny_model("qwen3", max_position_embeddings=4096).cuda()), []
    for length in (400, 20, 333, 512, 7, 129, 256, 61):
        assert_scores_match(scorer, random_pairs(9, [5, 40], [length, 3]), 1.0, tolerance=2e-4)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[-1] == graphs[0] > 0


def test_check(tmp_path, capsys):
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    main(["check", str(tmp_path)])
    text = capsys.readouterr().out
    assert text.count("off, because") == 1 and "peak memory" in text  # varlen, which flex replaces


def host_syncs(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{found.filename}:{found.lineno}" for found in caught if "called a synchronizing" in str(found.message)]


@pytest.mark.essential
def test_a_training_pass_never_waits_for_the_device():
    options = {"importance_weighted_advantages": True, "gradient_filtering": True, "off_policy_mask_threshold": 0.5}
    trainer = make_trainer(
        use_cpu=False, bf16=True, beta=0.1, entropy_coef=0.1, num_iterations=2, max_steps=4, **options
    )
    syncs, train_on = [], trainer._train_on  # the packs' passes, without sampling and scoring

    def watched(*args):
        results = []
        found = host_syncs(lambda: results.append(train_on(*args)))
        syncs.extend(found if trainer.state.global_step >= 2 else ())  # the compiler times its kernels at first
        return results[0]

    trainer._train_on = watched
    trainer.train()
    assert (trainer.state.global_step, syncs) == (4, [])


def test_decoding_waits_for_the_device_once_in_sixteen_tokens():
    backend = make_backend("decoder", tiny_model().cuda())

    def syncs(tokens):
        return host_syncs(lambda: backend.generate(requests(PROMPTS, 4), Sampling(max_tokens=tokens, top_k=30)))

    syncs(4)  # compiles
    assert 0 < len(syncs(65 + 160)) - len(syncs(65)) <= 2 * 160 // 16  # for the tokens and their log-probabilities


def test_a_loop_without_a_trainer_takes_the_trainers_fast_paths_and_update():
    options = {"use_cpu": False, "optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1.0, "max_steps": 2}
    (trainer := make_trainer(**options)).train()
    closed = []
    with patch.object(Rollouts, "close", lambda rollouts: closed.append(rollouts.fast_paths)):
        model = own_loop.train(tiny_model(), spread_reward, ROWS, make_config(**options), tiny_tokenizer())
    assert closed == [trainer.fast_paths] and model.device.type == "cuda"
    assert relative_error(update(model, trainer.start), update(trainer.model, trainer.start)) < 1e-2
