"""The trainer's side of an outside engine. Real vLLM is in `tests/engines`; here a faulty one is put in its place."""

import gc
import socket
import subprocess
import sys

import pytest
import torch

from tests.support.faulty import Faulty
from tests.support.models import naive_scores, relative_error, tiny_model
from tests.support.oracle import Oracle
from tests.support.training import WithEnvironment, assert_matches_oracle, episodes, logged, make_trainer, train, update
from umbel import EngineError, losses
from umbel.generation import Sampling
from umbel.rollouts import sampler

RATIO = "sampling/importance_sampling_ratio"


@pytest.fixture
def faulty(monkeypatch):
    return lambda **faults: monkeypatch.setattr(
        sampler, "build_backend", lambda model, *_: (Faulty(model, **faults), {})
    )


@pytest.mark.parametrize("loss_type", ["dapo", "vespo"])
@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_engine_correction_in_each_mode(faulty, mode, loss_type):
    faulty(noise=0.4)
    bounds = {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.4}
    options = {"use_vllm": True, "vllm_max_logprob_gap": 1.0, "vllm_importance_sampling_mode": mode, **bounds}
    schedule = {"num_iterations": 2, "max_steps": 4, "max_tokens_per_microbatch": 30, "per_device_train_batch_size": 16}
    trainer = train(WithEnvironment, loss_type=loss_type, beta=0.1, **options, **schedule)
    corrections = [log["corrections"] for log in assert_matches_oracle(trainer).logs]

    assert torch.cat(corrections).min() == pytest.approx(0.7 if "truncate" in mode else 0)
    summaries = {
        "min": torch.min,
        "mean": torch.mean,
        "max": torch.max,
        "ess": lambda w: w.mean() ** 2 / (w * w).mean(),
    }
    for name, summary in summaries.items():
        assert logged(trainer, f"{RATIO}/{name}") == pytest.approx([summary(w).item() for w in corrections], abs=1e-3)
    assert all(0.1 < mean < 0.3 for mean in logged(trainer, "sampling/sampling_logp_difference/mean"))


@pytest.mark.parametrize("model", ["llama", "gemma2-soft-caps", "bloom-alibi"])
@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.7}, {"min_p": 0.2}, {"repetition_penalty": 2.0}], ids=str)
def test_equal_weights_give_a_correction_of_1_under_any_cut(faulty, model, cut):
    faulty()
    trainer = train(model=tiny_model(model), use_vllm=True, temperature=0.8, max_steps=2, **cut)
    assert logged(trainer, f"{RATIO}/min") + logged(trainer, f"{RATIO}/max") == pytest.approx([1] * 4, abs=1e-3)


def test_the_engine_correction_can_be_turned_off(faulty):
    faulty(noise=0.4)
    trainer = train(use_vllm=True, vllm_max_logprob_gap=1.0, vllm_importance_sampling_correction=False)
    assert assert_matches_oracle(trainer).logs[0]["corrections"].unique().tolist() == [1]


def test_top_k_by_hand():
    logits, token, mask = torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.tensor([0]), torch.ones(1, 1)
    ours = Sampling(1, top_k=2).renormalized_logprobs(logits, token[None], token)
    assert losses.engine_correction(ours[None], torch.tensor([[0.5 / 0.8]]).log(), mask).item() == pytest.approx(1)
    assert losses.engine_correction(ours[None], torch.full((1, 1), torch.nan), mask).item() == 1


def test_an_engine_that_ignores_a_sync_stops_the_run_before_it_is_sampled_from(faulty):
    faulty(is_deaf=True)
    trainer = make_trainer(use_vllm=True, max_steps=5)
    with pytest.raises(EngineError, match="The engine does not hold the trained weights"):
        trainer.train()
    assert len(trainer.rollouts) == 1


@pytest.mark.parametrize("flag", ["use_transformers_continuous_batching", "use_transformers_paged"])
def test_continuous_batching_trains(flag):
    trainer = train(max_steps=2, top_k=5, off_policy_mask_threshold=0.02, **{flag: True})
    assert trainer.sampler.backend.name == "continuous"
    assert_matches_oracle(trainer)
    sample = max(trainer.rollouts[0][0].samples, key=lambda sample: sample.advantage)
    assert sample.completion.logprobs == pytest.approx(
        naive_scores(trainer.start, sample.prompt.ids, sample.completion.ids)[0].tolist(), abs=1e-3
    )


def test_continuous_batching_under_mixed_precision():
    trainer = train(use_transformers_continuous_batching=True, bf16=True, gradient_checkpointing=True)
    oracle = Oracle(trainer.start, trainer.args, episodes(trainer.rollouts)).train()

    assert (trainer.model.dtype, trainer.model.training) == (torch.float32, True)
    assert relative_error(update(trainer.model, trainer.start), update(oracle.model, trainer.start)) < 0.1


def test_a_server_that_is_down_is_named_after_a_bounded_wait():
    with socket.socket() as reserved:  # bound and not listening, so the port is ours and refuses
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        with pytest.raises(EngineError, match=f"http://127.0.0.1:{port} did not answer within 1 s.*umbel serve"):
            make_trainer(use_vllm=True, vllm_mode="server", vllm_server_port=port, vllm_server_timeout=1)


def test_a_missing_vllm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ImportError, match=r"\[vllm\]"):
        make_trainer(use_vllm=True)


def test_the_command_line_answers_without_loading_torch():
    code = "import sys, umbel.cli; sys.modules['torch'] = None; umbel.cli.main(['serve', '--help'])"
    assert "--host" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_the_engine_is_closed_when_its_trainer_is_collected(faulty, monkeypatch):
    faulty()
    closed = []
    monkeypatch.setattr(Faulty, "close", lambda self: closed.append(self))
    train(use_vllm=True)
    gc.collect()
    assert len(closed) == 1
