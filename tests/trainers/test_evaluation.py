import pytest
import torch
from datasets import Dataset

from tests.support.models import flat, naive_scores
from tests.support.oracle import Oracle
from tests.support.training import ROWS, episodes, logged, make_trainer, samples_of, train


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
        naive_scores(watched.model, *sample.tokens)[0].tolist(), abs=1e-4
    )


def test_an_empty_evaluation_set_is_refused():
    with pytest.raises(ValueError, match="at least one row"):
        make_trainer().evaluate([])
