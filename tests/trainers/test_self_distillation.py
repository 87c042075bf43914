"""Self-distillation, in which the policy or its moving average teaches from a privileged prompt."""

import json

import pytest
import torch
from datasets import IterableDataset
from peft import LoraConfig

from tests.support.agents import chat_model
from tests.support.chats import chat_tokenizer
from tests.support.distillation import HINTED, assert_matches_self_distillation_oracle, make_self_distillation
from tests.support.models import flat, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, forward_sizes, update
from tests.support.vision import OraclePrompt, chat, image_rows, on_images, prompts_of, vision_processor

LORA = {"peft_config": LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)}
LONG = [*HINTED[:8], HINTED[8] | {"hinted": "ox " * 170}]
SAVING = {"gradient_checkpointing": True, "tiled_mlp": True, "activation_offloading": True}
CASES = {
    "itself": {},
    "itself-in-small-packs": {"max_tokens_per_microbatch": 1, "beta": 0.0} | SAVING,
    "average": {"teacher_ema_decay": 0.6, "beta": 0.3, "temperature": 0.7, "remove_unused_columns": True},
    "average-accumulated": {
        "teacher_ema_decay": 0.6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    },
    "initial-model": {"teacher_ema_decay": 1.0, "num_generations": 2, "max_tokens_per_microbatch": 60},
    "lora": {"extra": LORA},
    "lora-average": {"extra": LORA, "teacher_ema_decay": 0.6},
}
FURTHER = ("average-accumulated", "lora")


def trained(*arguments, **options):
    trainer = make_self_distillation(*arguments, **{"per_device_train_batch_size": 4} | options)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.exhaustive] * (each in FURTHER)) for each in CASES]
)
def test_the_update_is_the_oracles(name):
    trainer = trained(max_steps=3, **CASES[name])
    assert_matches_self_distillation_oracle(trainer)
    copied = set(trainer.teacher_model.parameters()) - set(trainer.model.parameters())
    trainable = [each for each in trainer.model.parameters() if each.requires_grad]
    assert len(copied) == (len(trainable) if trainer.args.teacher_ema_decay else 0)


def test_chats_with_a_teachers_prompt_as_messages_as_json_or_as_the_users_text():
    system, hinted = {"role": "system", "content": "be brief"}, chat("it is ox, so say it")
    cells = [hinted, json.dumps(hinted), hinted[0]["content"], hinted[0]["content"]]
    rows = [{"prompt": [system, *chat("say it")], "hinted": cell} for cell in cells]
    tokenizer = chat_tokenizer()

    def expected(sample):
        messages = hinted if sample.prompt.index < 2 else [system, *hinted]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    trainer = trained(chat_model(), rows, {"processing_class": tokenizer}, generation_kwargs=None)
    assert_matches_self_distillation_oracle(trainer, expected)
    assert rows[3]["prompt"][1]["content"] == "say it"


@pytest.mark.exhaustive
def test_the_teacher_sees_the_rows_image():
    rows = [row | {"hinted": "say ox or what"} for row in image_rows()[:3]]
    trainer = trained(**on_images(rows=rows, per_device_train_batch_size=3))

    def expected(sample):
        return OraclePrompt(vision_processor(), rows[sample.prompt.index] | {"prompt": chat("say ox or what")})

    assert_matches_self_distillation_oracle(trainer, expected, prompts_of())


def test_the_teachers_pass_keeps_to_the_token_budget():
    trainer = make_self_distillation(max_tokens_per_microbatch=60)
    with forward_sizes(trainer.model) as sizes:
        trainer.train()
    assert max(sizes["no_grad"]) <= 60 and len(sizes["no_grad"]) == len(sizes["training"])


@pytest.mark.exhaustive
def test_every_weight_trains_under_autocast():
    trainer = trained(bf16=True)
    assert all(
        update(layer, start).any()
        for layer, start in zip(*map(linear_layers, (trainer.model, trainer.start)), strict=True)
    )


def linear_layers(model):
    return [each for each in model.modules() if isinstance(each, torch.nn.Linear)]


@pytest.mark.parametrize("extra", [None, pytest.param(LORA, marks=pytest.mark.exhaustive)], ids=["full", "lora"])
def test_a_resume_within_a_rollout_ends_on_the_same_student_and_teacher(tmp_path, extra):
    options = {"teacher_ema_decay": 0.6, "steps_per_generation": 2, "max_steps": 3, "per_device_train_batch_size": 4}
    options |= {"output_dir": tmp_path, "extra": extra}
    unbroken, resumed = trained(save_strategy="steps", save_steps=1, **options), make_self_distillation(**options)
    resumed.train(tmp_path / "checkpoint-1")
    for name in ("model", "teacher_model"):
        assert torch.equal(*(flat(getattr(each, name).parameters()) for each in (resumed, unbroken)))


def test_evaluation_reads_the_teachers_prompts_and_other_prompts_need_none():
    trainer = make_self_distillation()
    assert trainer.evaluate(HINTED[:2])["eval_loss"] > 0.01
    assert trainer.evaluate([row | {"hinted": row["prompt"]} for row in ROWS[:2]])["eval_loss"] < 1e-6
    assert list(trainer.encode_prompt("ox").ids) == tiny_tokenizer().encode("ox")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": ROWS}, "Row 0 has no column 'hinted'"),
        ({"rows": [*HINTED, HINTED[0] | {"hinted": None}]}, "'hinted' of row 12 is empty"),
        ({"rows": [*HINTED, HINTED[0] | {"hinted": 7}]}, "must be a string(.|\n)*the teacher's prompt"),
        ({"rows": LONG, "max_prompt_length": 20}, "teacher's prompt in 'hinted' of row 8 has at least"),
        ({"extra": {"eval_dataset": ROWS}}, "no column 'hinted'"),
        ({"extra": {"teacher_model": "any"}}, "its own teacher"),
        ({"teacher_model_name_or_path": "any"}, "its own teacher"),
        ({"extra": {"harness": print}}, "`harness` builds its own prompts"),
        ({"max_completion_length": None}, "Set `max_completion_length`"),
        ({"teacher_ema_decay": 1.5}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused_before_training(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        make_self_distillation(**options)


def test_an_average_in_half_precision_is_refused():
    with pytest.raises(NotImplementedError, match="needs fp32 weights"):
        make_self_distillation(tiny_model().bfloat16(), teacher_ema_decay=0.99, fp32_master_weights=False)


def test_a_streams_prompts_are_checked_as_they_arrive():
    with pytest.raises(ValueError, match="teacher's prompt in 'hinted'"):
        trained(rows=IterableDataset.from_generator(lambda: iter(LONG[::-1])))
