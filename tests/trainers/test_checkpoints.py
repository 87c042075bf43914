import json
import re
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import flat, tiny_model
from tests.support.training import ROWS, WithEnvironment, logged, make_trainer, scripted, sparse_reward, train
from umbel.trainers.checkpoints.state import STATE_FILE, load_state

FORMAT_1 = Path(__file__).parent / "checkpoint_format_1"
REUSED = {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
SCENARIOS = {
    "later-epoch": {"model": "gpt2-learned-positions", "disable_dropout": False, "generation_backend": "generate"},
    "mid-rollout": REUSED | {"num_iterations": 2, "importance_weighted_advantages": True, "gradient_filtering": True},
    "moving-reference": REUSED | {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 2},
    "dynamic-stream": REUSED | {"stream": True, "rewards": sparse_reward, "dynamic_sampling": True},
    "adaptive-entropy": {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1},
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_resume_from_any_step_ends_on_the_same_weights(name, tmp_path):
    def make(**more):
        options = SCENARIOS[name] | {"max_steps": 7, "shuffle_dataset": True, "optim": "adamw_torch"} | more
        rows = Dataset.from_list(ROWS[:7]).to_iterable_dataset() if options.pop("stream", False) else ROWS[:7]
        model = tiny_model(options.pop("model", "llama"))
        return make_trainer(WithEnvironment, model, rows=rows, learning_rate=1e-3, output_dir=tmp_path, **options)

    unbroken = make(save_strategy="steps", save_steps=1)
    unbroken.train()
    for step in range(1, 7):
        resumed = make()
        resumed.train(resume_from_checkpoint=tmp_path / f"checkpoint-{step}")
        assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters())), step
        assert logged(resumed, "num_tokens") == logged(unbroken, "num_tokens")


def test_a_checkpoint_cut_short_is_passed_over(tmp_path):
    options = {"output_dir": tmp_path, "max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    unbroken = train(**options)
    (tmp_path / "checkpoint-3" / "trainer_state.json").unlink()
    state = tmp_path / "checkpoint-2" / "trainer_state.json"
    state.write_text(state.read_text()[:100])

    resumed = make_trainer(**options)
    resumed.train(resume_from_checkpoint=True)
    assert len(resumed.rollouts) == 2
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))


def test_a_checkpoint_that_cannot_be_resumed_says_why(tmp_path):
    with pytest.raises(ValueError, match="holds no checkpoint"):
        make_trainer(output_dir=tmp_path / "mistyped").train(resume_from_checkpoint=True)
    train(output_dir=tmp_path, save_strategy="steps", save_steps=1)
    folder = tmp_path / "checkpoint-1"

    with pytest.raises(ValueError, match="trained with num_generations = 4"):
        make_trainer(num_generations=2).train(folder)
    for name in (STATE_FILE, "umbel_manifest.json"):
        text = (folder / name).read_text()
        (folder / name).write_text(re.sub(r'"format_version": \d', '"format_version": 9', text))
        with pytest.raises(ValueError, match="Upgrade Umbel"):
            make_trainer().train(folder)
        (folder / name).write_text(text)
    (folder / "optimizer.pt").unlink()
    with pytest.raises(ValueError, match=r"optimizer.pt is missing.*pass the folder as `model`"):
        make_trainer().train(folder)


def test_tokens_are_stored_as_tensors(tmp_path):
    def size(length):
        options = {"output_dir": tmp_path / str(length), "save_strategy": "steps", "save_steps": 1}
        train(scripted([9] * length, [10] * length), num_iterations=2, **options)
        state = tmp_path / str(length) / "checkpoint-1" / STATE_FILE
        assert json.loads(state.read_text())["format_version"] == 6
        return state.stat().st_size

    assert size(200) < size(2) + 200


def test_format_1_opens_whole():
    _, state = load_state(FORMAT_1)
    source, place = state["source"], state["source"]["place"]
    kept, dropped = place["rollout"]["samples"]

    assert (place["cursor"], source["prompts"], source["tokens"], place["dealt"]) == ([1, 2], 9, 77, 5)
    assert (state["entropy"], place["rollout"]["units"]) == ({"coef": 0.25, "is_low": True}, [[0]])
    assert (kept.prompt.ids, kept.prompt.row, kept.prompt.index, kept.prompt.seed) == ((3, 4), {"prompt": "ab"}, 1, 7)
    assert (kept.completion.ids, kept.completion.logprobs, kept.loss_mask) == ((9, 2), (-1, -2), (False, True))
    assert (kept.rewards, kept.reward, kept.advantage.item(), kept.policy_version) == ((1,), 1, 0.5, 4)
    assert [part.tolist() for part in (kept.old_logprobs, kept.ref_logprobs, kept.extras["t"])] == [
        [-1, -2],
        [-3, -4],
        [5],
    ]
    assert (dropped.reward, dropped.completion.finished, dropped.old_logprobs) == (None, False, None)


def test_format_2_opens_whole():
    shape, state = load_state(FORMAT_1.with_name("checkpoint_format_2"))
    sample = state["previous"]
    sequences = [(each.prompt.tolist(), each.completion.tolist(), each.images) for each in sample.sequences]
    assert sequences == [([3, 4], [9, 2], ()), ([5], [6], ())] and sample.loss_mask == (True, True, False)
    assert (shape, sample.prompt.row, sample.prompt.seed) == ({"trainer": "KTO"}, {"prompt": "a"}, 7)


def test_the_saved_model_loads_with_its_configs_unchanged(tmp_path):
    model = tiny_model()
    model.generation_config.update(do_sample=True, temperature=0.3, top_k=2)
    trainer = train(model=model, gradient_checkpointing=True)
    trainer.save_model(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)

    assert torch.equal(flat(loaded.parameters()), flat(trainer.model.parameters()))
    assert (loaded.generation_config.temperature, loaded.generation_config.top_k) == (0.3, 2)
    assert (loaded.config.use_cache, loaded.config._attn_implementation) == (True, "sdpa")
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == trainer.processing_class.chat_template


def test_a_saved_model_gets_a_card_that_never_replaces_a_users_readme(tmp_path):
    trainer = train(epsilon=0.3, max_steps=2)
    trainer.save_model(tmp_path / "new")
    card = (tmp_path / "new" / "README.md").read_text()
    assert all(part in card for part in ("2402.03300", "`epsilon` | `0.3`", "`steps` | `2`", "`reward`"))

    (tmp_path / "README.md").write_text("My notes")
    trainer.save_model(tmp_path)
    assert (tmp_path / "README.md").read_text() == "My notes"
