"""Training on images gives the update of an oracle that runs each sequence alone, on its processor's own outputs."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoProcessor, ProcessorMixin

from tests.support.distillation import assert_distils_as_oracle, distil
from tests.support.feedback import assert_matches_kto_oracle, make_kto, train_kto
from tests.support.models import tiny_config, tiny_model, tiny_tokenizer
from tests.support.training import assert_matches_oracle, make_trainer, samples_of, spread_reward, train, update
from tests.support.vision import (
    IMAGE,
    READ_IMAGES,
    OraclePrompt,
    assert_sampled_as_alone,
    chat,
    image_rows,
    on_images,
    picture,
    prompts_of,
    vision_model,
    vision_processor,
)
from umbel import GRPOTrainer, Prompt, Sequence
from umbel.modeling import vision
from umbel.modeling.probe import UnsupportedModelError
from umbel.modeling.target import Target
from umbel.rewards.models import RewardModel
from umbel.scoring import Scorer

ROWS = image_rows()
FEEDBACK = [
    row | {"completion": word, "label": row["number"] % 2}
    for row, word in zip(ROWS, ["ox", "i", "yak", "owl"], strict=True)
]


@contextmanager
def tiles_encoded(model):
    counts = []

    def record(_module, args, keywords):
        counts.append(len(keywords["pixel_values"]))

    with model.model.vision_model.register_forward_pre_hook(record, with_kwargs=True):
        yield counts


@pytest.mark.parametrize("name", READ_IMAGES)
def test_update_equals_the_oracles(name):
    options = {"beta": 0.1, "temperature": 0.8, "num_iterations": 2, "max_steps": 2, "gradient_checkpointing": True}
    trainer = train(**on_images(name, **options))

    assert all(trainer.fast_paths[path] for path in ("prefix_tree", "reference/prefix_tree", "chunked_head", "engine"))
    assert_sampled_as_alone(trainer, name)
    assert_matches_oracle(trainer, prompts_of(name))


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma3"])
def test_the_plain_paths_give_the_same(name, monkeypatch):
    def refuse(*_, **__):
        raise UnsupportedModelError("a test says so")

    monkeypatch.setattr("umbel.scoring.paths.check_tree_layout", refuse)
    trainer = train(**on_images(name, generation_backend="generate"))
    assert not trainer.fast_paths["prefix_tree"]
    assert_sampled_as_alone(trainer, name)
    assert_matches_oracle(trainer, prompts_of(name))


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-two-way"])
def test_a_cramped_engine_and_small_packs_keep_images_whole(name, monkeypatch):
    monkeypatch.setattr(vision, "_CACHE_BYTES", 0)
    trainer = train(**on_images(name, generation_memory_gb=1e-4, max_tokens_per_microbatch=20))
    assert_sampled_as_alone(trainer, name)
    assert_matches_oracle(trainer, prompts_of(name))


@pytest.mark.parametrize("name", ["smolvlm", "qwen3.5"])
def test_generate_with_an_image_in_every_row(name):
    trainer = train(**on_images(name, rows=ROWS[:2], per_device_train_batch_size=8, generation_backend="generate"))
    assert_sampled_as_alone(trainer, name)


def test_kto_takes_pairs_that_begin_with_their_image():
    asked = chat([{"type": "image", "image": picture(1)}, {"type": "text", "text": "what"}])
    pair = {side: [*asked, {"role": "assistant", "content": side[0]}] for side in ("chosen", "rejected")}
    trainer = train_kto(**on_images(rows=[pair], per_device_train_batch_size=2))
    prompts = [(row.prompt.ids, len(row.prompt.images)) for row in trainer.steps[0]]
    assert prompts == [(OraclePrompt(vision_processor(), ROWS[0]), 1)] * 2


def test_an_image_is_encoded_once_for_its_group_in_each_pass():
    trainer = make_trainer(**on_images(rows=ROWS[:2], per_device_train_batch_size=8))
    tiles = sum(OraclePrompt(vision_processor(), row).inputs["pixel_values"].size(1) for row in ROWS[:2])
    with tiles_encoded(trainer.model) as counts:
        trainer.train()
    assert counts == [tiles, tiles]


def test_the_image_token_is_never_drawn_however_likely():
    model = vision_model()
    model.lm_head = torch.nn.Linear(32, 96)
    model.lm_head.bias.data[IMAGE] = 30
    for backend in ("decoder", "generate"):
        trainer = make_trainer(**on_images(model=model, generation_backend=backend))
        trainer.train()
        assert not any(IMAGE in sample.completion.ids for sample in samples_of(trainer.rollouts[0]))
        assert_sampled_as_alone(trainer)
        assert_matches_oracle(trainer, prompts_of())


@pytest.mark.parametrize("options", [{}, {"freeze_vision_tower": True}, {"lora": True}])
def test_a_trained_or_frozen_tower(options):
    options = dict(options)
    adapter = LoraConfig(target_modules=["q_proj"], init_lora_weights=False) if options.pop("lora", False) else None
    trainer = train(**on_images(extra={"peft_config": adapter}, **options))
    pairs = zip(trainer.model.named_parameters(), trainer.start.parameters(), strict=True)
    assert any("vision_model" in name and not torch.equal(now, old) for (name, now), old in pairs) == (not options)
    assert_matches_oracle(trainer, prompts_of())


@pytest.mark.parametrize("options", [{}, {"precompute_ref_log_probs": True}])
@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl"])
def test_kto(name, options, tmp_path):
    options = options | {"per_device_train_batch_size": 4, "max_steps": 2, "output_dir": tmp_path}
    trainer, processor = train_kto(**on_images(name, rows=FEEDBACK, **options)), vision_processor(name)
    step = [
        (
            OraclePrompt(processor, row, None),
            processor.tokenizer.encode(row["completion"] + " </s>"),
            bool(row["label"]),
        )
        for row in FEEDBACK
    ]
    assert_matches_kto_oracle(trainer, [step, step])


def test_kto_that_samples():
    extra = {"reward_funcs": spread_reward, "eval_dataset": ROWS[:2]}
    options = {"per_device_train_batch_size": 4, "reward_threshold": 1.0, "max_completion_length": 5}
    trainer, prompt_of = train_kto(**on_images(extra=extra, **options)), prompts_of()
    rows = [(prompt_of(row), row.completion.ids, row.extras["label"]) for row in trainer.steps[0]]
    assert_matches_kto_oracle(trainer, [rows])


@pytest.mark.parametrize("backend", ["decoder", "generate"])
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_minillm_with_a_teacher_that_sees_the_images(name, backend):
    options = on_images(name, teacher_mixed_alpha=0.3, generation_backend=backend)
    assert_distils_as_oracle(distil(vision_model(name, seed=5), **options), prompt_of=prompts_of(name))


def test_a_run_resumes_in_the_middle_of_a_rollout(tmp_path):
    options = {"num_iterations": 2, "max_steps": 3, "output_dir": tmp_path}
    unbroken = train(**on_images("gemma3", save_strategy="steps", save_steps=1, **options))
    resumed = make_trainer(**on_images("gemma3", **options))
    resumed.train(tmp_path / "checkpoint-1")
    assert torch.equal(update(resumed.model, resumed.start), update(unbroken.model, unbroken.start))


def test_a_model_by_name_brings_its_processor_and_is_saved_with_it(tmp_path):
    for part in (vision_model(), vision_processor()):
        part.save_pretrained(tmp_path / "source")
    seen = []

    def reward(image, prompts, completion_ids, **_):
        seen.append((image[0], prompts[0]))
        return spread_reward(completion_ids)

    options = on_images(model=str(tmp_path / "source"), extra={"processing_class": None})
    trainer = train(**options, rewards=reward)
    assert isinstance(trainer.processing_class, ProcessorMixin)
    assert_matches_oracle(trainer, prompts_of())
    assert seen[0] == (picture(1), chat([{"type": "image", "image": picture(1)}, {"type": "text", "text": "what"}]))
    trainer.save_model(str(tmp_path / "saved"))
    assert AutoProcessor.from_pretrained(tmp_path / "saved").image_seq_len == 4

    on_text = make_trainer(**options | {"rows": [ROWS[2]] * 4})
    assert on_text.encode_prompt(chat("say yak")).ids == OraclePrompt(vision_processor(), ROWS[2])
    assert on_text.processing_class("ox")["input_ids"]  # still the tokenizer


def test_a_hook_may_add_a_turn_but_not_move_an_image():
    class TwoTurns(GRPOTrainer):
        def generate(self, prompts):
            return super().generate([replace(each, ids=self.change(each.ids)) for each in prompts])

    trainer = make_trainer(TwoTurns, **on_images("qwen3-vl"))
    trainer.change = lambda ids: (*ids, 9, 10)
    trainer.train()
    assert all(sample.prompt.ids[-2:] == (9, 10) for sample in samples_of(trainer.rollouts[0]))
    trainer.change = lambda ids: (9, *ids)
    with pytest.raises(ValueError, match="no longer has its images in their place"):
        trainer.train()


def test_an_images_tokens_are_never_read_without_its_pixels():
    trainer = make_trainer(**on_images())
    ids = trainer.encode_prompt(chat([{"type": "image", "image": picture(1)}])).ids
    for blind in (lambda: trainer.score([Sequence(ids, [9])]), lambda: trainer.generate([Prompt(ids)])):
        with pytest.raises(ValueError, match="Give its `images` too"):
            blind()


def test_a_rollout_func_says_which_images_it_sampled_from():
    def other_image(prompts, trainer):
        for messages in prompts:
            messages[0]["content"][0]["image"] = picture(2)
        samples = trainer.generate(list(map(trainer.encode_prompt, prompts)))
        ids = {"prompt_ids": [s.prompt.ids for s in samples], "completion_ids": [s.completion.ids for s in samples]}
        return ids | ({"prompt_images": [s.prompt.images for s in samples]} if says else {})

    options, says = on_images(rows=ROWS[:1], per_device_train_batch_size=4, extra={"rollout_func": other_image}), False
    with pytest.raises(ValueError, match="'prompt_images'"):
        train(**options)
    says = True
    assert_matches_oracle(train(**options), lambda _: OraclePrompt(vision_processor(), ROWS[1]))


def test_a_reward_model_reads_the_text_alone():
    judge = RewardModel(AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1)), tiny_tokenizer())
    blocks, reply = [{"type": "image", "image": picture(1)}, {"type": "text", "text": "what"}], chat("ox")
    with pytest.warns(UserWarning, match="not its images"):
        assert judge([chat(blocks)], [reply]) == judge([chat("what")], [reply])


def test_a_stream_takes_images_if_it_shows_them_or_the_processor_is_given(tmp_path):
    for part in (vision_model(), vision_processor()):
        part.save_pretrained(tmp_path)

    def takes_images(rows, processor=None):
        trainer = make_trainer(**on_images(model=str(tmp_path), rows=rows, extra={"processing_class": processor}))
        return trainer.sampler.sampling.barred_id == IMAGE

    assert takes_images(Dataset.from_list(ROWS[:2]).to_iterable_dataset())
    assert not takes_images(Dataset.from_list([{"prompt": "ox"}]).to_iterable_dataset())
    assert takes_images(iter(ROWS), vision_processor()) and not takes_images(iter(ROWS))


def test_a_processor_that_cannot_be_loaded_is_saved_all_the_same(tmp_path):
    for part in (vision_model("gemma3"), vision_processor("gemma3")):
        part.save_pretrained(tmp_path / "source")
    file = tmp_path / "source" / "processor_config.json"
    with patch.object(AutoProcessor, "from_pretrained", side_effect=ImportError("no torchvision")):
        make_trainer(model=str(tmp_path / "source")).save_model(str(tmp_path / "saved"))
        with pytest.raises(ValueError, match="no torchvision"):
            make_trainer(model=str(tmp_path / "source"), rows=ROWS)
    assert (tmp_path / "saved" / file.name).read_text() == file.read_text()


def test_zero_3_refuses_a_model_that_runs_a_layer_for_each_image():
    model, target = vision_model("llava"), Target(torch.device("cpu"), hooks_modules=True)
    sight = vision.Vision(vision_processor("llava"), IMAGE)
    assert Scorer(model, target=target, vision=sight).shares_prompts
    projector = model.model.multi_modal_projector
    projector.forward = lambda images: torch.stack([type(projector).forward(projector, each) for each in images])
    with pytest.raises(NotImplementedError, match="once for each image"):
        Scorer(model, target=target, vision=sight)


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (make_trainer, {"use_transformers_continuous_batching": True}, "takes no images"),
        (make_trainer, {"max_image_pixels": 383}, "row 0 has 24 × 16 pixels"),
        (make_trainer, {"max_prompt_length": 5}, "would truncate the images of row 0"),
        (make_trainer, {"model": tiny_model()}, "Row 0 holds an image, but this trainer takes text only"),
        (make_trainer, {"beta": 0.1, "extra": {"ref_model": tiny_model(vocab_size=96)}}, "does not read them"),
        (make_kto, {"rows": FEEDBACK, "max_length": 8}, "would truncate its images"),
    ],
)
def test_what_cannot_take_images_says_so(make, options, words):
    with pytest.raises((ValueError, NotImplementedError), match=words):
        make(**on_images(**options)).train()
