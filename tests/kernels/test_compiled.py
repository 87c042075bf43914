"""The compiled paths under `aot_eager`, which traces as the real compiler does."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from kernels._internals.layer.layer import _ACTIVE_KERNEL_FUNCS
from peft import LoraConfig
from torch._dynamo.utils import counters

from tests.kernels import ranks
from tests.kernels.stand_ins import dense_flex
from tests.support.attention import branching_sequences
from tests.support.launch import run_on_two_ranks
from tests.support.models import assert_scores_match, random_pairs, relative_error, tiny_model
from tests.support.training import assert_matches_oracle, make_trainer, train, update
from umbel.kernels import compiler, tree_flex, tree_plain
from umbel.kernels.attention import AttentionOptions
from umbel.modeling.target import Target
from umbel.scoring import Scorer
from umbel.tree import PrefixTree


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    "extra",
    [pytest.param({}, marks=pytest.mark.exhaustive), {"peft_config": LoraConfig(target_modules="all-linear")}],
    ids=["whole", "LoRA"],
)
def test_torch_compile_gives_the_oracles_update_on_a_cpu_too(extra):
    options = {"beta": 0.1, "gradient_checkpointing": True, "max_steps": 2, "max_tokens_per_microbatch": 30}
    trainer = train(extra=extra, torch_compile=True, torch_compile_backend="aot_eager", **options)
    assert all(
        trainer.fast_paths[name] for name in ("compiled_layers", "compiled_decoding", "reference/compiled_layers")
    )
    assert trainer.model_wrapped is trainer.model and graphs() > 0
    assert_matches_oracle(trainer)


def test_router_logits_leave_compiled_layers_and_all_layers_still_share_their_code():
    counts = []
    for layers in (2, 6):
        model = tiny_model("mixtral", router_aux_loss_coef=0.5, num_hidden_layers=layers, initializer_range=0.1)
        eager = train(model=copy.deepcopy(model))
        compiled = train(model=model, torch_compile=True, torch_compile_backend="aot_eager", num_draft_tokens=0)
        assert compiled.fast_paths["compiled_layers"]
        assert relative_error(update(compiled.model, compiled.start), update(eager.model, eager.start)) < 1e-4
        counts.append(graphs())
    assert counts[1] == counts[0] > 0


def test_a_users_hook_on_one_layer_runs():
    model = tiny_model("qwen3")
    scorer = Scorer(model, target=Target(model.device, compiler=compiler.Compiler("aot_eager")))
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * 3)
    assert_scores_match(scorer, random_pairs(3, [4], [2, 8]), 1.0)
    assert scorer.fast_paths["compiled_layers"]


def test_a_model_in_a_background_thread_is_not_disturbed_by_compiled_layers():
    """On a CPU, attention breaks a layer's graph. The judge runs in another thread exactly then."""
    judge, model, outputs = tiny_model("llama"), tiny_model("qwen3"), []
    scorer = Scorer(model, target=Target(model.device, compiler=compiler.Compiler("aot_eager")))
    attend = tree_plain._Block.attend

    def judging(*arguments):
        with ThreadPoolExecutor() as pool:
            outputs.append(pool.submit(lambda: (_ACTIVE_KERNEL_FUNCS.get(), judge(torch.tensor([[5, 6]])))).result())
        return attend(*arguments)

    with patch.object(tree_plain._Block, "attend", judging):
        assert_scores_match(scorer, random_pairs(3, [4], [2, 8]), 1.0)
    assert scorer.fast_paths["compiled_layers"] and [seen for seen, _ in outputs] == [None, None]


def test_a_compiler_that_gets_the_gradient_wrong_is_not_used(monkeypatch):
    def wrong(_, function, on_eager=None):
        def call(*args, **keywords):
            result = function(*args, **keywords)
            return 2 * result - result.detach() if torch.is_grad_enabled() else result

        return call

    monkeypatch.setattr(compiler.Compiler, "__call__", wrong)
    paths = make_trainer(torch_compile=True).fast_paths
    assert "differed from the plain path" in paths["compiled_layers"].reason and paths["compiled_decoding"]


@pytest.mark.parametrize(
    ("options", "width"),
    [
        (AttentionOptions(0.3), 24),
        (AttentionOptions(0.3, 150, 2.0), 24),
        (AttentionOptions(0.3, chunk=150, sinks=torch.linspace(0, 6, 14)), 24),
        (AttentionOptions(0.05, 150, two_way=True), 512),
    ],
    ids=["plain", "capped-window", "chunks-and-sinks", "wide-and-two-way"],
)
def test_the_real_flex_traces_once_for_all_trees(monkeypatch, options, width):
    """This covers only the forward pass, because FlexAttention has no backward pass on a CPU."""
    traced, counts = compiler.Compiler("aot_eager")(tree_flex._flex), []
    for seed, longest in enumerate([300, 2, 700, 40, 130]):
        tree = PrefixTree([*branching_sequences(seed, 5, longest), [-1] * longest])
        states = [torch.randn(1, len(tree), heads, width).transpose(1, 2) for heads in (14, 7, 7)]
        outputs = []
        for kernel in (traced, dense_flex):
            monkeypatch.setattr(tree_flex, "_kernel", kernel)
            outputs.append(tree_flex.FlexAttention(tree, torch.device("cpu"))(*states, options))
        torch.testing.assert_close(*outputs)
        counts.append(graphs())
    assert counts[0] > 0 and counts[1:] == counts[:1] * 4


@pytest.mark.parametrize("engine", [pytest.param("ddp", marks=pytest.mark.exhaustive), "fsdp2"])
def test_compiled_layers_on_two_ranks(tmp_path, engine):
    expected = ranks.run(1)["update"]
    for result in run_on_two_ranks("tests.kernels.ranks", tmp_path, engine):
        assert result["is_compiled"] and result["graphs"] <= 12  # not once for each layer
        assert relative_error(result["update"], expected) < 1e-4
