"""Episodes in each trainer and on each generation backend: the update, the work done, images, and resuming."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.agents import (
    Guessing,
    Talking,
    agent_trainer,
    asking,
    assert_one_step_matches,
    chat_model,
    played,
    talking,
    turn_ids,
)
from tests.support.chats import chat_tokenizer
from tests.support.distillation import assert_distils_as_oracle, distil
from tests.support.feedback import train_kto
from tests.support.models import EOS, flat, naive_scores, relative_error
from tests.support.training import (
    STOP_IDS,
    assert_matches_oracle,
    logged,
    make_config,
    make_trainer,
    samples_of,
    spread_reward,
    train,
    update,
)
from tests.support.vision import IMAGE, picture, vision_model, vision_processor
from umbel import KTOConfig, MicroBatch, Prompt, Sample, Sequence, Transcript
from umbel.data.limit import LengthLimit
from umbel.generation import Request
from umbel.generation.engine import decoding

BACKENDS = [{}, {"generation_backend": "generate"}, {"use_transformers_continuous_batching": True}]


def talked(family="hermes", name="llama", **options):
    options = talking(family) | {"environment_factory": Talking} | options
    return played(None, None, chat_model(family, name), family, **options)


def assert_drawn_after_these_ids(samples, model):
    for sample in samples:
        for turn, (before, written) in zip(sample.transcript.turns, turn_ids(sample), strict=True):
            expected = naive_scores(model, before, written)[0].tolist()
            assert sample.completion.logprobs[turn.start : turn.stop] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_gives_the_oracles_update_over_several_steps(backend):
    samples, trainer = talked(max_steps=3, num_iterations=2, beta=0.1, loss_type="grpo", **backend)
    assert len({len(sample.transcript.turns) for sample in samples}) > 1
    assert_drawn_after_these_ids(samples, trainer.start)
    assert_matches_oracle(trainer)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_keeps_each_episode_to_its_own_budget(backend):
    samples, _ = talked(max_completion_length=40, **backend)
    assert max(sample.completion.length for sample in samples) == 40


def test_the_end_of_turn_stops_a_turn_even_if_the_config_does_not_name_it():
    options = {"environment_factory": Guessing, "generation_kwargs": {"eos_token_id": [0]}}
    samples, _ = played(asking("guess", "guess"), **options)
    assert {sample.transcript.ending for sample in samples} == {"answered"}


def test_sampled_ids_are_never_encoded_again():
    samples, trainer = talked(per_device_train_batch_size=16)
    tokenizer = trainer.processing_class
    written = [list(ids) for sample in samples for _, ids in list(turn_ids(sample))[:-1]]
    assert any(tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) != ids for ids in written)
    assert not any(sample.forks for sample in samples)
    assert_drawn_after_these_ids(samples, trainer.start)


@pytest.mark.parametrize(("history", "forks"), [("auto", True), ("template", True), ("append", False)])
def test_a_template_that_rewrites_history_forks_the_episode(history, forks):
    options = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens_per_microbatch": 300}
    samples, trainer = talked("thinking", episode_history=history, **options)
    for sample in samples:
        assert len(sample.sequences) == (len(sample.transcript.turns) if forks else 1)
        thoughts = [
            trainer.processing_class.decode(before).count("<think>\n\n</think>") for before, _ in turn_ids(sample)
        ]
        assert set(thoughts) == {1} or not forks
    assert (logged(trainer, "episodes/forked_ratio")[0] > 0) == forks
    assert_drawn_after_these_ids(samples, trainer.start)
    assert_one_step_matches(trainer)


@pytest.mark.parametrize("name", ["llama", "qwen3.5-delta-net"])
def test_no_token_is_prefilled_twice_under_one_version_of_the_weights(name, monkeypatch):
    prefilled, run_prefills = Counter(), decoding.run_prefills

    def counting(prefills, *others):
        prefilled.update(tuple(each.ids[: end + 1]) for each in prefills for end in range(each.start, len(each.ids)))
        return run_prefills(prefills, *others)

    trainer = agent_trainer(
        None, None, chat_model(name=name), environment_factory=Talking, num_generations=8, **talking()
    )
    monkeypatch.setattr(decoding, "run_prefills", counting)
    trainer.train()
    samples = samples_of(trainer.rollouts[0])
    assert set(prefilled.values()) == {1} and max(len(sample.transcript.turns) for sample in samples) > 2
    # Only the last token of a turn is missing from the KV cache.
    others = sum(each.loss_mask.count(False) + len(each.transcript.turns) - 1 for each in samples)
    assert len(prefilled) <= len(samples[0].prompt.ids) + others


def test_evaluation_plays_episodes_and_repeats_itself():
    trainer = agent_trainer(None, None, chat_model(), environment_factory=Talking, **talking())
    first, second = (trainer.evaluate([{}, {}, {}]) for _ in range(2))
    assert first["eval_episodes/mean_turns"] > 1 and first["eval_reward"] == second["eval_reward"]


@pytest.mark.parametrize("alpha", [0.0, 0.3])
def test_minillm_distils_on_the_students_turns(alpha):
    extra = {"processing_class": chat_tokenizer(), "environment_factory": Talking}
    options = {"model": chat_model(), "rows": None, "extra": extra, "teacher_mixed_alpha": alpha} | talking()
    trainer = distil(chat_model(name="qwen2", seed=5), **options)
    assert logged(trainer, "episodes/mean_turns")[0] > 1
    assert_distils_as_oracle(trainer)


@pytest.mark.parametrize("family", ["hermes", "thinking"])
def test_online_kto_labels_whole_episodes(family):
    extra = {"processing_class": chat_tokenizer(family), "environment_factory": Talking}
    options = {
        "reward_threshold": 1.5,
        "loss_type": "apo_zero_unpaired",
        "beta": 0.5,
        "undesirable_weight": 1,
    } | talking()
    trainer = train_kto(chat_model(family), None, extra, chat_template_kwargs={"enable_thinking": False}, **options)
    rows, model, loss = trainer.steps[0], trainer.start, 0
    assert {row.extras["label"] for row in rows} == {True, False} and any(row.forks for row in rows) == (
        family != "hermes"
    )
    for row in rows:
        total = sum(naive_scores(model, *turn)[0].sum() for turn in turn_ids(row))
        chance = torch.sigmoid(trainer.args.beta * (total - total.detach()))
        loss = loss + (1 - chance if row.reward >= 1.5 else chance) / len(rows)
    gradient = flat(torch.autograd.grad(loss, list(model.parameters())))
    assert relative_error(update(trainer.model, model), -trainer.args.learning_rate * gradient) < 1e-4


class Showing:
    """An environment that shows an image at the start, and another after each reply."""

    def reset(self, seed):
        self.shown = 0
        return self._show()

    def step(self, action):
        return self._show(), len(action) / 4, self.shown > 2, False, {}

    def _show(self):
        self.shown += 1
        return [{"type": "image", "image": picture(self.shown)}, {"type": "text", "text": "what"}]


@pytest.mark.parametrize("name", ["smolvlm", "qwen3.5", "gemma3"])
def test_an_environment_may_show_images(name):
    processor = vision_processor(name)
    extra = {"processing_class": processor, "environment_factory": Showing}
    trainer = train(model=vision_model(name), rewards=None, rows=None, extra=extra, max_completion_length=200)
    samples = samples_of(trainer.rollouts[0])
    assert {len(sample.sequences) for sample in samples} == {2}

    class Prompt(tuple):
        barred = IMAGE

    def with_pixels(before, number):
        """The processor's own tensors for the images so far."""
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}] * (number + 1)
        text, pictures = (
            processor.apply_chat_template(messages, tokenize=False),
            list(map(picture, range(1, number + 2))),
        )
        inputs, prompt = processor(text=[text], images=[pictures], return_tensors="pt"), Prompt(before)
        kinds = (torch.tensor([before]) == IMAGE).long()
        others = {key: each for key, each in inputs.items() if key not in ("input_ids", "attention_mask")}
        prompt.inputs = {key: kinds if key.endswith("token_type_ids") else each for key, each in others.items()}
        return prompt

    assert_one_step_matches(trainer, prompt_of=with_pixels)


def test_images_are_kept_or_dropped_whole():
    extra = {"processing_class": vision_processor(), "environment_factory": Showing}
    trainer = train(model=vision_model(), rewards=None, rows=None, extra=extra, max_completion_length=25)
    assert logged(trainer, "episodes/ended/result_length")[0] > 0
    assert all(IMAGE not in sample.completion.ids and not sample.forks for sample in samples_of(trainer.rollouts[0]))


def test_an_image_for_a_model_of_text_is_an_error():
    with pytest.raises(NotImplementedError, match="takes text only"):
        talked(environment_factory=Showing)


def test_a_checkpoint_holds_the_transcripts_of_a_rollout_in_use(tmp_path):
    seen = []

    def run(resume):
        options = {"max_steps": 4, "num_iterations": 3, "save_strategy": "steps", "save_steps": 2} | talking()
        trainer = agent_trainer(None, None, chat_model(), environment_factory=Talking, output_dir=tmp_path, **options)
        token_loss = trainer.token_loss

        def recording(batch: MicroBatch):
            seen.extend(copy.deepcopy(vars(sample.transcript)) for sample in batch.samples)
            return token_loss(batch)

        trainer.token_loss = recording
        trainer.train(resume)
        return flat(trainer.model.parameters())

    whole = run(None)
    assert torch.allclose(run(tmp_path / "checkpoint-2"), whole, atol=1e-6)
    assert seen[16:32] == seen[32:] and isinstance(Transcript(**seen[32]).turns[0].reward, float)


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_rollout_func_reads_columns_and_calls_the_engine(backend):
    def rollout(prompts, trainer, rows, requests):
        with trainer.sampler.stream() as engine:
            futures = [engine.submit(Request(each.ids, each.seed, 1 + each.row["number"])) for each in requests]
            ids = [[*future.result().ids, EOS] for future in futures]
        return {"prompt_ids": [each.ids for each in requests], "completion_ids": ids, "n": [r["number"] for r in rows]}

    trainer = make_trainer(rewards=spread_reward, extra={"rollout_func": rollout}, **backend)
    trainer.train()
    for sample in samples_of(trainer.rollouts[0]):
        stopped = np.isin(sample.completion.ids[:-1], STOP_IDS).any()
        assert sample.extras["n"] == sample.prompt.index and (
            stopped or sample.completion.length == 2 + sample.prompt.index
        )
    assert_matches_oracle(trainer)


def test_ktos_max_length_holds_for_each_sequence_of_an_episode():
    parts = [Sequence(range(3, 3 + start), [7] * 4) for start in (2, 8, 12)]
    sample = Sample.from_sequences(Prompt([3]), parts)
    cut = [LengthLimit(make_config(KTOConfig, max_length=most), None).apply(sample) for most in (16, 10)]
    assert cut[0] is sample and [each.length for each in cut[1].pairs] == [6, 10]
