"""TRL's callbacks on Umbel's trainers."""

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import GenerationConfig, ProgressCallback

from tests.support.averaging import Weights, naive_bema, run_with_callbacks, saved_average
from tests.support.dpo import make_dpo
from tests.support.models import EOS, flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.sft import PAIRS, make_sft
from tests.support.training import make_trainer
from umbel import BEMACallback, LogCompletionsCallback, RichProgressCallback, SyncRefModelCallback
from umbel.report import read_completions


@pytest.mark.parametrize(
    ("options", "has_adapter"),
    [
        ({"update_freq": 1}, True),
        ({"update_freq": 2, "update_after": 1, "multiplier": 2, "min_ema_multiplier": 0.24}, False),
    ],
)
def test_the_saved_average_follows_its_formula_and_leaves_the_model_alone(options, has_adapter, tmp_path):
    extra = {"callbacks": [weights := Weights(), BEMACallback(**options)]}
    extra |= {"peft_config": LoraConfig(target_modules=["q_proj"], init_lora_weights=False)} if has_adapter else {}
    (trainer := make_sft(extra=extra, max_steps=6, output_dir=tmp_path)).train()
    if has_adapter:
        loaded = PeftModel.from_pretrained(tiny_model(), tmp_path / "bema", is_trainable=True)
        actual = flat(each for each in loaded.parameters() if each.requires_grad)
    else:
        actual = saved_average(tmp_path)
    start, *_, last = weights.history
    assert relative_error(actual - start, naive_bema(weights.history, **options) - start) < 1e-4
    assert torch.equal(flat(each for each in trainer.model.parameters() if each.requires_grad).double(), last)


def test_a_resumed_run_has_the_same_average_and_completions(tmp_path):
    logged = run_with_callbacks(tmp_path, tiny_model())
    average = saved_average(tmp_path)
    (tmp_path / "bema" / "model.safetensors").unlink()
    assert run_with_callbacks(tmp_path, tiny_model(), tmp_path / "checkpoint-3") == logged != []
    assert torch.equal(saved_average(tmp_path), average)


def test_an_average_that_cannot_be_made_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="will save nothing"):
        make_sft(extra={"callbacks": [BEMACallback()]}, output_dir=tmp_path).train()
    assert not (tmp_path / "bema").exists()
    for options in ({"update_freq": 0}, {"ema_power": -1}, {"lag": 0, "multiplier": 0}):
        with pytest.raises(ValueError, match=r"update_freq|lag"):
            BEMACallback(**options)


def naive_completion(model, prompt, count):
    tokenizer = tiny_tokenizer()
    ids, new = tokenizer.encode(prompt), []
    while len(new) < count and EOS not in new:
        new.append(model(torch.tensor([ids + new])).logits[0, -1].argmax().item())
    return tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.parametrize("make", [make_sft, make_dpo, make_trainer])
def test_completions_are_the_policys_and_do_not_change_the_run(make, tmp_path, capsys):
    pairs = [{"chosen": f"say {word} yes", "rejected": f"say {word} no"} for word in ("ox", "heron", "i")]
    rows = pairs if make is make_dpo else [{"prompt": row["chosen"][:-4], "completion": "a"} for row in pairs]
    trainer, plain = (make(extra={"eval_dataset": rows}, output_dir=tmp_path / name, max_steps=2) for name in "ab")
    trainer.add_callback(LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=5), num_prompts=2, freq=2))
    trainer.train()
    plain.train()
    assert torch.equal(flat(trainer.model.parameters()), flat(plain.model.parameters()))
    logged = [
        (each["step"], each["split"], each["prompt"], each["completion"]) for each in read_completions(tmp_path / "a")
    ]
    assert logged == [(2, "samples", text, naive_completion(plain.model, text, 5)) for text in ("say ox", "say heron")]
    assert "Step 2, samples: 2 of 2 completions" in capsys.readouterr().out


@pytest.mark.parametrize("replay", ["sampling_mask_replay", "routing_replay"])
def test_completions_are_logged_beside_a_replay(replay, tmp_path):
    options = {"extra": {"eval_dataset": PAIRS[:1]}, "top_k": 5, "output_dir": tmp_path, replay: True}
    trainer = make_trainer(model=tiny_model("qwen3-moe"), **options)
    trainer.add_callback(LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=2), freq=1))
    trainer.train()
    assert [each["split"] for each in read_completions(tmp_path)] == ["samples"]


def test_a_pairs_prompt_is_read_as_dpo_reads_it(tmp_path):
    rows = [{"instruction": "say it", "system": "be brief", "chosen": "so yes", "rejected": "so no"}]
    trainer = make_dpo(extra={"eval_dataset": rows}, output_dir=tmp_path)
    trainer.add_callback(LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=2), freq=1))
    trainer.train()
    (prompt,) = {str(each["prompt"]) for each in read_completions(tmp_path)}
    assert "be brief" in prompt and "say it" in prompt


def test_completions_that_cannot_be_sampled_are_refused_before_the_first_step():
    with pytest.raises(ValueError, match="`eval_dataset`"):
        LogCompletionsCallback(make_sft())
    for rows, beams, message in (([{"text": "ox"}], 1, "no 'prompt' column"), (PAIRS, 2, "Beam search")):
        trainer = make_sft(extra={"eval_dataset": rows})
        trainer.add_callback(LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=2, num_beams=beams)))
        with pytest.raises(ValueError, match=message):
            trainer.train()
        assert not trainer.steps


def test_the_rich_display_replaces_the_default_and_keeps_names_inert(capsys):
    trainer = make_sft(extra={"callbacks": [rich := RichProgressCallback()]}, disable_tqdm=False)
    trainer.train()
    trainer.log({"[red]x\x1b[2J": 0.123456})
    assert [each for each in trainer.callback_handler.callbacks if isinstance(each, ProgressCallback)] == [rich]
    output = capsys.readouterr().out
    assert f"loss {trainer.state.log_history[0]['loss']:.4g}" in output and "Step 1" in output
    assert r"[red]x\u001b[2J 0.1235" in output and "\x1b" not in output


@pytest.mark.filterwarnings("ignore:.*no effect")
def test_the_reference_follows_the_policy_also_after_a_resume(tmp_path):
    def run(resume):
        options = {"ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.25, "save_strategy": "steps", "save_steps": 1}
        trainer = make_dpo(extra={"callbacks": [weights := Weights()]}, max_steps=2, output_dir=tmp_path, **options)
        trainer.add_callback(SyncRefModelCallback(trainer.ref_model, trainer.accelerator))
        trainer.train(resume)
        return flat(trainer.ref_model.parameters()), weights.history

    reference, (start, first, second) = run(None)
    assert relative_error(reference - start, 0.75 * 0.25 * (first - start) + 0.25 * (second - start)) < 1e-3
    assert torch.equal(run(tmp_path / "checkpoint-1")[0], reference)
    with pytest.raises(ValueError, match=r"Pass `trainer\.ref_model`"):
        make_dpo(extra={"callbacks": [SyncRefModelCallback(tiny_model(), None)]}).train()
