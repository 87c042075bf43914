from itertools import combinations
from statistics import fmean

import pytest
import torch
from datasets import Dataset

from tests.support.agents import Talking, agent_trainer, chat_model, talking
from tests.support.distillation import make_distiller
from tests.support.faulty import Faulty
from tests.support.feedback import make_kto
from tests.support.models import flat, naive_logits, naive_scores
from tests.support.oracle import Oracle
from tests.support.training import (
    ROWS,
    episodes,
    logged,
    make_config,
    make_trainer,
    patchy_reward,
    samples_of,
    spread_reward,
    train,
)
from umbel import KTOConfig, generation


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_every_prompt_counts_once_at_any_batch_size(batch_size):
    def run(size, rows):
        trainer = make_trainer(per_device_eval_batch_size=size, num_generations_eval=3, beta=0.1)
        metrics = trainer.evaluate(rows)
        return trainer, {name: value for name, value in metrics.items() if "second" not in name and "time" not in name}

    trainer, metrics = run(batch_size, Dataset.from_list(ROWS[:7]).to_iterable_dataset())
    assert [sample.prompt.index for sample in samples_of(trainer.rollouts[0])] == sorted(list(range(7)) * 3)
    assert metrics == pytest.approx(run(8, ROWS[:7])[1], abs=1e-5)


def test_loss_is_that_of_one_step_on_the_whole_set():
    trainer = make_trainer(per_device_train_batch_size=28, per_device_eval_batch_size=3)
    metrics = trainer.evaluate(ROWS[:7])
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts)).train()

    assert metrics["eval_loss"] == pytest.approx(oracle.losses[0], rel=1e-4)
    assert metrics["eval_entropy"] == pytest.approx(oracle.logs[0]["entropy"], rel=1e-4)


def test_compute_metrics_and_predict_see_every_completion():
    def compute_metrics(prediction):
        samples = samples_of(prediction.groups)
        assert [tuple(row[row != -100]) for row in prediction.predictions] == [s.completion.ids for s in samples]
        assert prediction.label_ids.tolist() == [sample.reward for sample in samples]
        return {"best": float(prediction.label_ids.max())}

    trainer = make_trainer(extra={"compute_metrics": compute_metrics, "eval_dataset": {"a": ROWS[:3], "b": ROWS[3:4]}})
    metrics, predicted = trainer.evaluate(), trainer.predict(ROWS[:3])

    assert metrics["eval_a_best"] == predicted.metrics["test_best"] == predicted.label_ids.max()
    assert len(predicted.predictions) == 12 and "eval_b_reward" in metrics


def test_evaluating_uses_the_current_weights_and_leaves_training_alone(tmp_path):
    options = {
        "max_steps": 4,
        "num_iterations": 2,
        "logging_steps": 2,
        "use_adaptive_entropy": True,
        "entropy_target": 9,
    }
    options |= {"disable_dropout": False, "generation_backend": "generate"}
    plain = train(**options)
    watched = train(extra={"eval_dataset": ROWS[:3]}, eval_strategy="steps", eval_steps=1, **options)

    assert torch.equal(flat(watched.model.parameters()), flat(plain.model.parameters()))
    assert logged(watched, "reward") == logged(plain, "reward")
    sample = watched.rollouts[-1][0].samples[0]
    assert sample.completion.logprobs == pytest.approx(
        naive_scores(watched.model, sample.prompt.ids, sample.completion.ids)[0].tolist(), abs=1e-4
    )


def test_an_empty_evaluation_set_is_refused():
    with pytest.raises(ValueError, match="at least one row"):
        make_trainer().evaluate([])


BACKENDS = {
    "engine": {},
    "generate": {"generation_backend": "generate"},
    "continuous": {"use_transformers_continuous_batching": True},
    "outside": {"use_vllm": True},
}
OWN = {"eval_temperature": 0.2, "eval_max_completion_length": 3}


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setattr(generation, "ColocatedVllm", lambda model, *_, **__: Faulty(model))
    return BACKENDS[request.param]


def drawn(trainer):
    return [sample.completion.ids for sample in samples_of(trainer.rollouts[-1])]


def test_it_samples_by_its_own_options_and_its_loss_is_still_trainings(backend):
    trainer = make_trainer(per_device_train_batch_size=12, **OWN, **backend)
    plain = make_trainer(per_device_train_batch_size=12, temperature=0.2, max_completion_length=3, **backend)
    metrics, _ = trainer.evaluate(ROWS[:3]), plain.evaluate(ROWS[:3])
    assert drawn(trainer) == drawn(plain) and max(map(len, drawn(trainer))) == 3

    # The gap between the two temperatures must not pass for an engine's error.
    trainer.args.use_vllm = False
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts)).train()
    assert metrics["eval_loss"] == pytest.approx(oracle.losses[0], abs=1e-5)
    assert metrics["eval_entropy"] == pytest.approx(oracle.logs[0]["entropy"], rel=1e-4)
    assert metrics.get("eval_sampling/importance_sampling_ratio/mean", 1) == 1


def test_temperature_0_is_greedy_and_draws_once(backend):
    trainer = make_trainer(eval_temperature=0, **backend)
    assert trainer.evaluate(ROWS[:3])["eval_loss"] == 0 and len(drawn(trainer)) == 3
    for sample in samples_of(trainer.rollouts[0]):
        assert (
            tuple(naive_logits(trainer.model, sample.prompt.ids, sample.completion.ids).argmax(-1).tolist())
            == sample.completion.ids
        )


@pytest.mark.parametrize("staleness", [0, 1])
def test_its_own_options_change_neither_training_nor_a_resume(tmp_path, staleness):
    options = {"max_steps": 3, "max_staleness": staleness}
    plain = train(**options)
    options |= OWN | {"pass_k": [2], "eval_strategy": "steps", "eval_steps": 1, "extra": {"eval_dataset": ROWS[:2]}}
    watched = train(output_dir=tmp_path, save_strategy="steps", save_steps=2, **options)
    resumed = make_trainer(output_dir=tmp_path, **options)
    resumed.train(tmp_path / "checkpoint-2")

    assert torch.equal(flat(watched.model.parameters()), flat(plain.model.parameters()))
    assert torch.equal(flat(resumed.model.parameters()), flat(plain.model.parameters()))
    assert logged(resumed, "eval_pass@2") == logged(watched, "eval_pass@2") and not logged(watched, "pass@2")
    assert logged(watched, "eval_completions/max_length") == [3] * 3


def test_an_episode_keeps_to_its_length():
    options = talking() | {"max_completion_length": 6, "eval_max_completion_length": 40}
    trainer = agent_trainer(model=chat_model(), environment_factory=Talking, **options)
    trainer.evaluate([{}] * 2)
    assert 6 < max(map(len, drawn(trainer))) <= 40
    trainer.train()
    assert max(map(len, drawn(trainer))) <= 6


@pytest.mark.parametrize(("name", "threshold"), [("total", 3.0), ("patchy_reward", 2.0)])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(name, threshold):
    def passes(sample):
        return (sample.reward if name == "total" else sample.rewards[1]) >= threshold

    options = {"pass_k": [1, 3], "pass_reward": name, "pass_threshold": threshold, "num_generations_eval": 5}
    trainer = make_trainer(rewards=[spread_reward, patchy_reward], **options)
    metrics = trainer.evaluate(ROWS[:6])
    for k in (1, 3):
        subsets = [each for group in trainer.rollouts[0] for each in combinations(map(passes, group.samples), k)]
        assert metrics[f"eval_pass@{k}"] == pytest.approx(fmean(map(any, subsets)))
    assert 0 < metrics["eval_pass@1"] < metrics["eval_pass@3"] < 1


def test_a_row_to_which_the_reward_does_not_apply_is_left_out_and_rounding_fails_no_one():
    def half(number, **_):
        return [[1, 0, None][each] for each in number]

    trainer = make_trainer(rewards=[half, half], reward_weights=[0.1, 0.9], pass_k=[1], pass_reward="total")
    assert trainer.evaluate(ROWS[:3])["eval_pass@1"] == 0.5


def test_other_trainers_have_it_too():
    options = OWN | {"pass_k": [2], "pass_threshold": 0.0, "num_generations": 2}
    online = make_kto(rows=ROWS, extra={"reward_funcs": spread_reward}, max_completion_length=8, **options)
    metrics = online.evaluate(ROWS[:2])
    assert (metrics["eval_pass@2"], metrics["eval_completions/max_length"]) == (1, 3)
    with pytest.warns(UserWarning, match="`pass_k` has no effect"):
        metrics = make_distiller(**options).evaluate(ROWS[:2])
    assert "eval_pass@2" not in metrics and metrics["eval_completions/max_length"] == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pass_k": [1, 5]}, "pass@5 needs 5 .* draws 4. Raise `num_generations_eval`"),
        ({"pass_k": [2], "config": KTOConfig}, "Raise `num_generations`"),
        ({"pass_k": [2], "eval_temperature": 0}, "all alike"),
        ({"pass_k": 4}, "must be a list"),
        ({"eval_temperature": 3, "use_vllm": True}, "`eval_temperature` from 0.01 to 2"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        make_config(**options)


def test_mistakes_show_before_the_first_step():
    with pytest.raises(ValueError, match="Did you mean 'spread_reward'"):
        make_trainer(pass_k=[1], pass_reward="spread")
    with pytest.raises(ValueError, match="`eval_max_completion_length=512` leaves no room"):
        make_trainer(eval_max_completion_length=512)
    with pytest.raises(ValueError, match="row 0 has at least 6 tokens"):
        train(eval_max_completion_length=510, extra={"eval_dataset": ROWS})


def test_the_progress_bar_is_there_while_the_first_batch_is_sampled():
    def reward(prompts):
        bar = next(
            each.prediction_bar for each in trainer.callback_handler.callbacks if hasattr(each, "prediction_bar")
        )
        seen.append((bar.n, bar.total))
        return [0] * len(prompts)

    seen, trainer = [], make_trainer(rewards=reward, disable_tqdm=False)
    trainer.evaluate(ROWS[:4])
    assert seen == [(0, 2), (1, 2)]
