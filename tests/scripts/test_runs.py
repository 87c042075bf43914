"""Whole runs: the commands, the examples and TRL's quick starts."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import umbel
from umbel import GRPOConfig, GRPOTrainer
from umbel.cli import main
from umbel.rewards import accuracy_reward
from umbel.scripts import run_training

ROOT = Path(__file__).parents[2]
SMALL = (
    "--model_name_or_path model --output_dir out --use_cpu --bf16 false --learning_rate 0.01 --max_steps 2 "
    "--per_device_train_batch_size 4 --gradient_accumulation_steps 1"
)
PROMPTS = "--dataset_name prompts.csv --prompt_column question --max_completion_length 4 --num_generations 2"
FLAGS = {
    "grpo": f"{SMALL} {PROMPTS} --reward_funcs scores.py:spread",
    "minillm": f"{SMALL} {PROMPTS} --teacher_model_name_or_path teacher",
    "kto": f"{SMALL} --dataset_name feedback.csv --completion_column reply --label_column good",
}
WITHOUT_EXAMPLE = {
    "sft": f"{SMALL} --dataset_name feedback.csv --completion_column reply --system_prompt brief",
    "dpo": f"{SMALL} --dataset_name pairs.csv --chosen_column better --rejected_column worse --loss_type ipo sft",
    "rloo": FLAGS["grpo"],
    "distillation": f"{FLAGS['minillm']} --beta 0.5",
}


def weights(folder):
    return torch.cat([tensor.flatten() for tensor in load_file(f"{folder}/model.safetensors").values()])


def grpo(flags=""):
    return run_training(GRPOTrainer, GRPOConfig, f"{FLAGS['grpo']} {flags}".split())


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_and_its_example_train_alike(command, monkeypatch):
    main([command, *FLAGS[command].split()])
    monkeypatch.setattr(sys, "argv", ["example", *FLAGS[command].split(), "--output_dir", "again"])
    runpy.run_path(ROOT / f"examples/{command}.py", run_name="__main__")
    assert torch.equal(weights("out"), weights("again")) and not torch.equal(weights("out"), weights("model"))
    assert Path("out/tokenizer.json").exists()


@pytest.mark.parametrize("command", WITHOUT_EXAMPLE)
def test_the_other_commands_train_and_report(command):
    main([command, *WITHOUT_EXAMPLE[command].split(), "--logging_steps", "1"])
    main(["report", "out"])
    assert not torch.equal(weights("out"), weights("model")) and "entropy" in Path("report.html").read_text()
    assert f"- {command}\n" in Path("out/README.md").read_text()


def test_self_distillation_from_a_table(capsys):
    Path("hints.csv").write_text("prompt,hinted\n" + "say ox,ox is it so say ox\n" * 4)
    flags = f"distillation {SMALL} --dataset_name hints.csv --max_completion_length 4 --teacher_prompt_column"
    with pytest.raises(SystemExit) as stop:
        main(f"{flags} hint --dry_run".split())
    assert "no column 'hint', only" in f"{stop.value} {capsys.readouterr().err}"
    main(f"{flags} hinted --teacher_ema_decay 0.9 --system_prompt be".split())
    assert not torch.equal(weights("out"), weights("model"))


@pytest.mark.parametrize(
    ("name", "text", "flags", "expected"),
    [
        ("a.csv", "My notes\n\nid,Text\n1,ox\n", "", "ox</s>"),
        ("a.csv", "body\nox\n", "--dataset_text_field body", "ox</s>"),
        ("a.json", '{"chat": CHAT}', "--messages_column chat --system_prompt be", "<s>s:be u:hi a:ho </s>"),
        ("a.json", '{"prompt": "hi", "messages": CHAT}', "--system_prompt be", "<s>s:be u:hi a:ho </s>"),
        ("a.json", '{"prompt": "x", "completion": "y", "chat": CHAT}', "--messages_column chat", "<s>u:hi a:ho </s>"),
        ("a.tsv", "id\tMessages\n1\tCHAT\n", "--system_prompt be", "<s>s:be u:hi a:ho </s>"),
    ],
)
def test_sft_reads_texts_and_chats_from_files(name, text, flags, expected):
    chat = '[{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]'
    Path(name).write_text(text.replace("CHAT", chat))
    trainer = run_training(umbel.SFTTrainer, umbel.SFTConfig, f"{SMALL} --dataset_name {name} {flags}".split())
    ((sample,),) = trainer.source.take(0, 1)
    assert trainer.processing_class.decode([*sample.prompt.ids, *sample.completion.ids]) == expected


@pytest.mark.parametrize("prompt", [None, "hi", [{"role": "user", "content": "hi"}]])
def test_a_system_prompt_goes_before_both_whole_chats_of_a_pair(prompt):
    chats = {
        side: [{"role": "user", "content": "hi"}, {"role": "assistant", "content": side}]
        for side in ("chosen", "rejected")
    }
    Path("a.json").write_text(json.dumps([chats | {"prompt": prompt}]))
    flags = f"{SMALL} --dataset_name a.json --system_prompt be".split()
    trainer = run_training(umbel.DPOTrainer, umbel.DPOConfig, flags)
    ((chosen, _),), decode = trainer.source.take(0, 1), trainer.processing_class.decode
    assert (decode(chosen.prompt.ids), decode(chosen.completion.ids)) == ("<s>s:be u:hi a:", "chosen </s>")


@pytest.mark.parametrize("command", ["sft", "dpo"])
def test_a_command_that_samples_nothing_takes_no_rewards(command):
    with pytest.raises(SystemExit, match="'reward_funcs', which is not an option"):
        main([command, *WITHOUT_EXAMPLE[command].split(), "--reward_funcs", "scores.py:spread"])


@pytest.mark.parametrize(
    ("example", "flags", "option", "value"),
    [
        ("dash", "--generation_batch_size 8", "gradient_filtering", True),
        ("trust_region", "", "num_iterations", 2),
        ("online_dpo", "", "loss_type", "grpo"),
        ("reinforce_plus_plus", "--num_generations 1", "num_generations", 1),
    ],
)
def test_the_other_examples_take_the_same_arguments(example, flags, option, value, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", *f"{FLAGS['grpo']} {flags}".split()])
    runpy.run_path(ROOT / f"examples/{example}.py", run_name="__main__")
    assert getattr(torch.load("out/training_args.bin", weights_only=False), option) == value
    assert not torch.equal(weights("out"), weights("model"))


def test_lora_on_chats_with_maths_answers_and_an_evaluation(capsys):
    trainer = grpo(
        "--use_peft --system_prompt brief --solution_column answer --eval_dataset_name prompts.csv "
        "--attn_implementation eager --reward_funcs accuracy_reward scores.py:spread"
    )
    assert trainer.state.log_history[-2]["eval_rewards/accuracy_reward/mean"] == 0
    assert "***** eval metrics" in capsys.readouterr().out
    assert trainer.model.config._attn_implementation == "eager"
    assert Path("out/adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    "how", ["--resume_from_checkpoint true", "--resume_from_checkpoint out/checkpoint-1", "--config run.yaml"]
)
def test_resuming(how):
    Path("run.yaml").write_text("resume_from_checkpoint: true")
    grpo("--save_steps 1")
    unbroken = weights("out")
    Path("out/checkpoint-2/trainer_state.json").unlink()
    resumed = grpo(f"{how} --logging_steps 1 --model_name_or_path teacher")  # the checkpoint's weights replace these
    assert resumed.state.global_step == 2 and torch.equal(weights("out"), unbroken)


def test_the_model_is_pushed_once(monkeypatch):
    pushes = []
    monkeypatch.setattr(GRPOTrainer, "init_hf_repo", lambda *_, **__: None)
    monkeypatch.setattr(GRPOTrainer, "push_to_hub", lambda *_, **__: pushes.append(weights("out")))
    grpo("--push_to_hub --save_strategy no")
    assert len(pushes) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset_name absent.csv", "no data file absent.csv"),
        ("--dataset_name \x1b[2J.csv", r"no data file \\u001b\[2J.csv"),
        ("--prompt_column problem", "line 2: There is no column 'problem'"),
        ("--prompt_column=", "no column 'prompt'.*--prompt_column"),
        ("--reward_funcs accuracy_reward", "--solution_column"),
        ("--per_device_train_batch_size 16", "has 4 rows"),
        ("--auto_find_batch_size", "is not supported"),
        ("--resume_from_checkpoint true", "holds no checkpoint"),
        ("--label_column good", "'label_column', which is not an option"),
        ("--config absent.yaml", "no config file"),
    ],
)
def test_a_mistake_ends_the_program_with_its_message(flags, cause):
    with pytest.raises(SystemExit, match=f"^Error: .*{cause}"):
        grpo(flags)


def test_which_errors_keep_their_traceback(monkeypatch):
    class Faulty(GRPOTrainer):
        def token_loss(self, batch):
            if self.state.global_step == self.args.seed:
                error = ValueError("cause")
                error.add_note("remedy")
                raise error
            return super().token_loss(batch)

    def fail_at(step):
        run_training(Faulty, GRPOConfig, FLAGS["grpo"].split(), seed=step)

    with pytest.raises(SystemExit, match=r"^Error: cause\nremedy"):
        fail_at(0)
    with pytest.raises(ValueError, match="cause"):
        fail_at(1)
    monkeypatch.setenv("UMBEL_TRACEBACK", "1")
    with pytest.raises(ValueError, match="cause"):
        fail_at(0)


def test_trls_grpo_quick_start():
    dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": "say one"}], "solution": "$1$"}])
    trainer = GRPOTrainer(model="model", reward_funcs=accuracy_reward, train_dataset=dataset)
    trainer.train()
    assert trainer.state.global_step == 3 and trainer.state.log_history[-1]["rewards/accuracy_reward/mean"] == 0


def test_trls_sft_quick_start():
    messages = [{"role": "user", "content": "say ox"}, {"role": "assistant", "content": "ox"}]
    trainer = umbel.SFTTrainer(model="model", train_dataset=Dataset.from_list([{"messages": messages}]))
    trainer.train()
    assert trainer.state.global_step == 3 and not torch.equal(weights("trainer_output/checkpoint-3"), weights("model"))


def test_trls_kto_quick_start():
    prompt, completion = [{"role": "user", "content": "say ox"}], [{"role": "assistant", "content": "ox"}]
    dataset = Dataset.from_list([{"prompt": prompt, "completion": completion, "label": n % 2 == 0} for n in range(8)])
    trainer = umbel.KTOTrainer(
        model=AutoModelForCausalLM.from_pretrained("model"),
        args=umbel.KTOConfig(output_dir="out"),
        processing_class=AutoTokenizer.from_pretrained("model"),
        train_dataset=dataset,
    )
    trainer.train()
    assert trainer.state.global_step == 3 and not torch.equal(weights("out/checkpoint-3"), weights("model"))


def test_the_manuals_yaml_and_script(monkeypatch):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/command-line.md").read_text(), re.DOTALL))
    Path("run.yaml").write_text(blocks["yaml"])
    Path("rewards.py").write_text(blocks["python"].partition("trainer =")[0])
    monkeypatch.setenv("WANDB_PROJECT", "")
    main(["grpo", "--config", "run.yaml", *f"{SMALL} {PROMPTS}".split()])
    assert Path("out/model.safetensors").exists()

    monkeypatch.setattr(sys, "argv", ["script", *f"{SMALL} {PROMPTS}".split()])
    exec(blocks["python"], names := {})
    assert names["trainer"].state.log_history[-1]["rewards/brevity/mean"] < 0
