"""What is computed, counted in tokens and passes."""

import pytest
import torch

from tests.support.memory import largest_tensor
from tests.support.models import EOS, flat, relative_error, tiny_model
from tests.support.training import (
    assert_matches_oracle,
    forward_sizes,
    logged,
    make_trainer,
    scripted,
    sparse_reward,
    update,
)

EQUAL_ROWS = [{"prompt": letter * 10, "number": number} for number, letter in enumerate("cdefghijklmnopqr")]
EqualLengths = scripted(*([token] * 5 + [EOS] for token in (9, 10, 12, 13)))
GROUP_TOKENS = 10 + 4 * 5


def count_work(*args, **options):
    trainer = make_trainer(*args, **options)
    with forward_sizes(trainer.model) as policy, forward_sizes(trainer.ref_model or torch.nn.Identity()) as reference:
        trainer.train()
    return trainer, policy | {"reference": reference["no_grad"]}


def test_on_policy_at_beta_0_there_is_one_pass_and_no_reference():
    trainer, sizes = count_work(EqualLengths, rows=EQUAL_ROWS, per_device_train_batch_size=16, max_steps=2)
    assert trainer.ref_model is None
    assert sizes == {"training": [4 * GROUP_TOKENS] * 2, "no_grad": [], "reference": []}


def test_only_samples_of_later_steps_get_an_old_policy_pass():
    _, sizes = count_work(EqualLengths, rows=EQUAL_ROWS, steps_per_generation=4, max_steps=4)
    assert sum(sizes["no_grad"]) == 6 * GROUP_TOKENS


def test_the_reference_is_the_model_as_it_was_passed(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = type(tiny_model()).from_pretrained(tmp_path)
    model.lm_head.weight.data *= -2
    trainer, _ = count_work(model=model, beta=0.1, max_steps=2)

    first, second = logged(trainer, "kl")
    assert first == pytest.approx(0, abs=1e-9) and second > 1e-4
    assert torch.equal(flat(trainer.ref_model.parameters()), flat(trainer.start.parameters()))


@pytest.mark.parametrize("more", [{"gradient_accumulation_steps": 16}, {"steps_per_generation": 16, "max_steps": 2}])
def test_the_largest_pass_does_not_grow_with_accumulation_or_the_rollout(more):
    def largest(**options):
        _, sizes = count_work(EqualLengths, rows=EQUAL_ROWS, per_device_train_batch_size=4, beta=0.1, **options)
        return max(size for passes in sizes.values() for size in passes)

    bound = {"max_tokens_per_microbatch": 40}
    assert largest(**bound) == largest(**bound, **more) == GROUP_TOKENS
    assert largest(**more) <= 4 * 16  # by default, what four padded rows hold


def test_no_pass_holds_tokens_by_vocabulary():
    model, kind = tiny_model(vocab_size=8192, hidden_size=16), scripted([9] * 200, [10] * 200, [11] * 199)
    trainer = make_trainer(kind, model, beta=0.1, num_iterations=2)
    with largest_tensor() as largest:
        trainer.train()
    assert largest.elements <= 2**20 < 8 * 199 * 8192 / 12


class NeverSkips(EqualLengths):
    def select_samples(self, groups):
        return [sample for group in groups for sample in group.samples]


@pytest.mark.parametrize("filtering", [False, True])
def test_skipping_flat_groups_halves_the_tokens_and_keeps_the_update(filtering):
    options = {"rows": EQUAL_ROWS, "rewards": sparse_reward, "gradient_accumulation_steps": 2, "num_iterations": 2}
    full, full_sizes = count_work(NeverSkips, max_steps=4, **options)
    lean, lean_sizes = count_work(EqualLengths, max_steps=4, gradient_filtering=filtering, **options)

    assert relative_error(update(lean.model, lean.start), update(full.model, full.start)) < 1e-5
    for kind in ("training", "no_grad"):
        assert sum(lean_sizes[kind]) == sum(full_sizes[kind]) / 2 > 0
    assert logged(lean, "samples/kept_ratio") == [0.5] * 4


def test_a_filtered_sample_costs_no_reference_pass():
    _, sizes = count_work(EqualLengths, rows=EQUAL_ROWS, rewards=sparse_reward, gradient_filtering=True, beta=0.1)
    assert sizes["training"] == sizes["reference"] == [GROUP_TOKENS]


@pytest.mark.parametrize("term", [{"beta": 0.1}, {"entropy_coef": 0.1}, {"top_entropy_quantile": 0.5}])
def test_nothing_is_skipped_where_a_zero_advantage_can_matter(term):
    _, sizes = count_work(EqualLengths, rows=EQUAL_ROWS, rewards=sparse_reward, **term)
    assert sizes["training"] == [2 * GROUP_TOKENS]


def test_a_step_with_nothing_left_still_steps_the_optimizer():
    def only_at_first(completion_ids, trainer_state):
        return [float(ids[0]) * (trainer_state.global_step == 0) for ids in completion_ids]

    options = {"rows": EQUAL_ROWS, "rewards": only_at_first, "optim": "adamw_torch", "adam_epsilon": 1e-3}
    lean, sizes = count_work(EqualLengths, max_steps=3, **options)
    full, _ = count_work(NeverSkips, max_steps=3, **options)
    first, _ = count_work(EqualLengths, max_steps=1, **options)

    assert sizes["training"] == [2 * GROUP_TOKENS, 1, 1]
    assert relative_error(update(lean.model, lean.start), update(full.model, full.start)) < 1e-5
    assert relative_error(update(lean.model, lean.start), update(first.model, first.start)) > 0.5  # momentum went on


@pytest.mark.parametrize("tokens", [40, 25])
def test_importance_weights_cost_one_pass_in_each_stale_step(tokens):
    options = {"rows": EQUAL_ROWS, "num_iterations": 3, "max_steps": 3, "max_tokens_per_microbatch": tokens}
    _, plain = count_work(EqualLengths, **options)
    trainer, weighted = count_work(EqualLengths, importance_weighted_advantages=True, **options)

    assert weighted["no_grad"] == plain["no_grad"] * 3
    assert len(logged(trainer, "iw/ess")) == 2
    assert all(0.25 <= share < 1 for share in logged(trainer, "iw/ess"))
    assert_matches_oracle(trainer)


def test_importance_weights_are_free_of_dropout_noise():
    options = {"importance_weighted_advantages": True, "num_iterations": 2, "max_steps": 2, "learning_rate": 1e-9}
    trainer, _ = count_work(EqualLengths, tiny_model("gpt2-learned-positions"), disable_dropout=False, **options)
    assert logged(trainer, "iw/ess") == pytest.approx([1], abs=1e-6)
