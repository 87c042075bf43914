"""The update equals the oracle's for every option and every cut."""

import pytest
import torch

from tests.support.cases import OPTION_CASES, run_case
from tests.support.models import flat, relative_error, tiny_model
from tests.support.oracle import Oracle
from tests.support.training import assert_matches_oracle, episodes, logged, make_trainer, samples_of, train, update
from umbel import GRPOTrainer

# One step trains on its rollout twice. Umbel computes each sample once, and doubles its weight.
TWICE_IN_A_STEP = {"steps_per_generation": 1, "num_iterations": 2, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("name", OPTION_CASES)
def test_each_option_over_stale_steps(name):
    trainer = run_case(name)
    oracle = assert_matches_oracle(trainer)
    assert max(log.get("drift", 0) for log in oracle.logs) > 0.2, "the ratios must leave the clipping range"

    if name != "dapo":  # an option that changed nothing here would pass whatever Umbel did with it
        plain = make_trainer(**OPTION_CASES[name].without_option).args
        without = Oracle(trainer.start, plain, episodes(trainer.rollouts)).train()
        assert relative_error(update(without.model, trainer.start), update(oracle.model, trainer.start)) > 2e-3


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
@pytest.mark.parametrize(
    "cut",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 12},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "gradient_checkpointing": True},
        {"per_device_train_batch_size": 12, "max_tokens_per_microbatch": 1},
        {"per_device_train_batch_size": 12, "max_tokens_per_microbatch": 30, "generation_memory_gb": 1e-5},
    ],
)
def test_any_cut_samples_and_learns_the_same(loss_type, cut):
    options = {"loss_type": loss_type, "beta": 0.1, "max_steps": 3}
    whole, pieces = train(per_device_train_batch_size=12, **options), train(**cut, **options)

    assert_matches_oracle(pieces)
    assert relative_error(update(pieces.model, pieces.start), update(whole.model, whole.start)) < 1e-4


@pytest.mark.parametrize(
    ("steps_per_generation", "accumulation", "iterations"), [(4, 2, 1), (2, 2, 1), (2, 4, 1), (3, 2, 2), (1, 2, 3)]
)
def test_rollouts_that_span_or_share_steps(steps_per_generation, accumulation, iterations):
    trainer = train(
        rows=[{"prompt": "say " + "xyz"[number % 3] * (number % 5 + 1)} for number in range(24)],
        per_device_train_batch_size=4,
        steps_per_generation=steps_per_generation,
        gradient_accumulation_steps=accumulation,
        num_iterations=iterations,
        beta=0.1,
        max_steps=4,
    )
    assert_matches_oracle(trainer)


def test_logged_kl_and_entropy_are_means_over_the_steps_tokens():
    trainer = train(
        per_device_train_batch_size=2, gradient_accumulation_steps=4, num_iterations=3, beta=0.1, max_steps=3
    )
    oracle = assert_matches_oracle(trainer)
    for name in ("kl", "entropy"):
        assert logged(trainer, name) == pytest.approx([log[name] for log in oracle.logs], rel=1e-3, abs=1e-6)


def padded_router_loss(model, samples):
    """Return the load-balancing loss that transformers computes for these samples as one padded batch."""
    rows = [sample.prompt.ids + sample.completion.ids for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    mask = torch.arange(ids.size(1)) < torch.tensor([[len(row)] for row in rows])
    return model(input_ids=ids, attention_mask=mask.long(), output_router_logits=True).aux_loss


def test_router_loss_is_the_models_own_on_padded_rows():
    model = tiny_model("mixtral", router_aux_loss_coef=0.5)
    trainer = train(model=model, rewards=lambda prompts: [1.0] * len(prompts))

    own = padded_router_loss(trainer.start, samples_of(trainer.rollouts[0]))
    gradients = torch.autograd.grad(0.5 * own, list(trainer.start.parameters()), materialize_grads=True)

    assert logged(trainer, "aux_loss") == pytest.approx([own.item()], rel=1e-5)
    assert relative_error(update(trainer.model, trainer.start), -0.03 * flat(gradients)) < 1e-3


@pytest.mark.parametrize("schedule", [{}, TWICE_IN_A_STEP], ids=["once", "twice"])
def test_each_packs_router_loss_is_weighted_by_its_share_of_the_steps_samples(schedule):
    packs = []

    class Recording(GRPOTrainer):
        def token_loss(self, batch):
            packs.append(batch.samples)
            return super().token_loss(batch)

    model = tiny_model("mixtral", router_aux_loss_coef=0.5)
    trainer = train(Recording, model, lambda prompts: [1.0] * len(prompts), max_tokens_per_microbatch=24, **schedule)
    assert sum(map(len, packs)) == 8 and len(set(map(len, packs))) > 1, "the packs must differ in size"

    loss = 0.5 * sum(padded_router_loss(trainer.start, samples) * len(samples) / 8 for samples in packs)
    gradients = torch.autograd.grad(loss, list(trainer.start.parameters()), materialize_grads=True)
    assert logged(trainer, "loss") == pytest.approx([loss.item()], rel=1e-3)
    assert relative_error(update(trainer.model, trainer.start), -0.03 * flat(gradients)) < 1e-3


@pytest.mark.parametrize("quantile", [1.0, 0.5])
def test_the_entropy_bonus_counts_a_sample_as_often_as_the_step_holds_it(quantile):
    assert_matches_oracle(train(entropy_coef=0.3, top_entropy_quantile=quantile, **TWICE_IN_A_STEP))


def test_bf16_compute_keeps_fp32_weights_and_stays_near_the_fp32_update():
    trainer = train(bf16=True, beta=0.1)
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts)).train()

    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}
    assert 1e-3 < relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 0.1
