"""What the trainers do with their data over a whole run: streams, dates, packing, truncation and logs."""

import gc
import json
import random
import weakref
from datetime import datetime, timedelta

import pytest
import torch
from datasets import Dataset
from PIL import Image

from tests.support.agents import asking, peek, player
from tests.support.chats import chat_tokenizer
from tests.support.dpo import make_dpo
from tests.support.feedback import FEEDBACK, make_kto
from tests.support.models import EOS, flat, relative_error, tiny_model
from tests.support.rows import closing_tokenizer, replies, shown
from tests.support.sft import PAIRS, TEXTS, make_sft, train_sft
from tests.support.training import ROWS, logged, make_trainer, samples_of, update
from tests.support.vision import chat, picture, vision_model, vision_processor
from umbel.data import image_spans, read_rows
from umbel.data.chat_text import ChatText

DPO_ROWS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in PAIRS]
SMALL = {"per_device_train_batch_size": 2}
STREAMED = {
    "SFT": (make_sft, TEXTS[:8], SMALL),
    "packed SFT": (make_sft, [{"text": "ox"}] * 16, SMALL | {"packing": True, "max_length": 6}),
    "DPO": (make_dpo, DPO_ROWS[:8], SMALL),
    "KTO": (make_kto, FEEDBACK[:8], SMALL),
    "GRPO": (make_trainer, ROWS[:9], {}),
    "GRPO that reuses rollouts": (make_trainer, ROWS[:4], {"num_iterations": 2}),
    "stale GRPO": (make_trainer, ROWS[:8], {"max_staleness": 2}),
}


@pytest.mark.parametrize(("make", "rows", "options"), STREAMED.values(), ids=STREAMED)
def test_a_pass_over_a_stream_is_an_epoch_also_after_a_resume(tmp_path, make, rows, options):
    def run(checkpoint=None):
        stream = Dataset.from_list(rows).to_iterable_dataset()
        trainer = make(rows=stream, max_steps=10, save_strategy="epoch", output_dir=tmp_path, **options)
        trainer.train(checkpoint)
        return trainer

    unbroken = run()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (10, 4, 8)]
    assert [int(epoch) for epoch in logged(unbroken, "epoch")[:10]] == [0, 0, 0, 1, 1, 1, 1, 2, 2, 2]
    resumed = run(tmp_path / "checkpoint-4")
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))
    assert [int(epoch) for epoch in logged(resumed, "epoch")] == [int(epoch) for epoch in logged(unbroken, "epoch")]


def test_a_stream_that_its_owner_shuffled_is_shuffled_anew_in_each_epoch():
    stream = Dataset.from_list(TEXTS).to_iterable_dataset().shuffle(seed=0)
    source = make_sft(rows=stream, train_sampling_strategy="random").source
    first, second = ([entry[0].completion.ids for entry in source.take(0, 3)] for _ in range(2))
    assert first != second and sorted(first) == sorted(second)


@pytest.mark.parametrize("own_reference", [False, True])
@pytest.mark.parametrize("keeps_cache", [False, True])
def test_a_run_keeps_its_date_when_it_resumes_on_another_day(tmp_path, monkeypatch, own_reference, keeps_cache):
    def build(day, folder):
        tokenizer = closing_tokenizer()
        tokenizer.chat_template = "{{ strftime_now('%A') | lower }}" + tokenizer.chat_template
        monkeypatch.setattr("umbel.data.template.datetime", type("Clock", (), {"now": lambda: start + timedelta(day)}))
        rows = [row | {"prompt": chat(row["prompt"])} for row in DPO_ROWS]
        extra = {"processing_class": tokenizer} | ({"ref_model": tiny_model(seed=5)} if own_reference else {})
        options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "precompute_ref_log_probs": True}
        return make_dpo(rows=rows, extra=extra, output_dir=folder, **options)

    start = datetime(2031, 2, 3)
    (unbroken := build(0, tmp_path)).train()
    assert unbroken.processing_class.decode(unbroken.source.take(0, 1)[0][0].prompt.ids).startswith("monday")
    resumed = build(1, tmp_path if keeps_cache else tmp_path / "other")
    if own_reference and not keeps_cache:
        with pytest.raises(ValueError, match="Set `precompute_ref_cache_dir`"):
            resumed.train(tmp_path / "checkpoint-1")
        return
    resumed.train(tmp_path / "checkpoint-1")
    assert relative_error(update(resumed.model, resumed.start), update(unbroken.model, unbroken.start)) < 1e-4


def count_encodings(monkeypatch):
    texts, encode = [], ChatText.encode_all
    monkeypatch.setattr(ChatText, "encode_all", lambda self, batch: texts.extend(batch) or encode(self, batch))
    return texts


def test_a_resume_does_not_pack_again_unless_the_rows_have_changed(tmp_path, monkeypatch):
    options = {"packing": True, "max_length": 40, "output_dir": tmp_path, "max_steps": 2} | SMALL
    train_sft(rows=TEXTS * 30, save_strategy="steps", save_steps=1, **options)
    for rows, is_packed_again in [(TEXTS * 30, False), (TEXTS[::-1] * 30, True)]:
        resumed, encoded = make_sft(rows=rows, **options), count_encodings(monkeypatch)
        resumed.train(tmp_path / "checkpoint-1")
        assert (len(encoded) > 20) == is_packed_again
        monkeypatch.undo()


def test_a_long_document_is_not_tokenized_again_for_each_of_its_pieces(monkeypatch):
    trainer = make_sft(rows=[{"text": "ox " * 400}], packing=True, packing_strategy="wrapped", max_length=8)
    encoded = count_encodings(monkeypatch)
    assert len(trainer.source.take(0, 1000)) == 151 and len(encoded) <= 2


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_packing_never_cuts_a_row_to_a_length_that_it_no_longer_has(strategy):
    def rows(draw):
        return Dataset.from_list(TEXTS).with_transform(
            lambda batch: {"text": ["i" * draw.randrange(9) + text for text in batch["text"]]}
        )

    trainer = train_sft(
        rows=rows(random.Random(0)), packing=True, packing_strategy=strategy, max_length=512, max_steps=3
    )
    assert {sample.completion.ids[-1] for step in trainer.steps for entry in step for sample in entry} == {EOS}
    with pytest.raises(ValueError, match="random transform"):
        train_sft(rows=rows(random.Random(0)), packing=True, packing_strategy=strategy, max_length=14, max_steps=9)


LONG = "say " * 10
EMPTIED = {
    "SFT": (make_sft, {"prompt": LONG, "completion": "ox"}),
    "SFT on all tokens": (make_sft, {"messages": [*chat(LONG), {"role": "assistant", "content": "ox"}]}),
    "DPO": (make_dpo, {"prompt": "say", "chosen": f"{LONG}ox", "rejected": f"{LONG}no"}),
    "KTO": (make_kto, {"prompt": LONG, "completion": "ox", "label": True}),
}


@pytest.mark.parametrize(("make", "row"), EMPTIED.values(), ids=EMPTIED)
def test_truncation_that_removes_the_signal_is_counted_and_is_an_error_in_most_rows(make, row):
    short = json.loads(json.dumps(row).replace(LONG, "i"))
    with pytest.raises(
        ValueError, match=r"leaves 3 of the 4 rows that were checked without a training signal.*Raise `max_length`"
    ):
        make(rows=[short, row, row, row], max_length=20)
    with pytest.raises(ValueError, match="leaves 24 of the 32 rows"):
        make(
            rows=iter([short, row, row, row] * 50), max_length=20, max_steps=20, per_device_train_batch_size=32
        ).train()
    trainer = make(rows=[short, short, short, row], max_length=20, per_device_train_batch_size=4)
    trainer.train()
    assert logged(trainer, "rows/empty_ratio") == logged(trainer, "rows/cut_ratio") == [0.25]


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
@pytest.mark.parametrize("ld_alpha", [None, 0.3])
def test_dpo_scores_nothing_of_a_masked_reply(loss_type, ld_alpha):
    """A masked reply at the end adds no target, and so changes nothing. One at the start is part of the prompt."""
    ask, yes, no = *chat("say"), *({"role": "assistant", "content": text} for text in ("yes", "no no"))
    masked = [yes | {"weight": 0}, ask | {"weight": 0}]
    rows = [
        {"prompt": [ask], "chosen": [*masked, yes], "rejected": [*masked, no]},
        {"prompt": [ask, yes, ask], "chosen": [yes], "rejected": [no]},
    ]
    options = {"extra": {"processing_class": closing_tokenizer()}, "loss_type": loss_type, "ld_alpha": ld_alpha}
    ours, expected = (make_dpo(rows=[row], **options) for row in rows)
    ours.train(), expected.train()
    assert relative_error(update(ours.model, ours.start), update(expected.model, expected.start)) < 1e-5


@pytest.mark.parametrize("with_tools", [False, True])
def test_sft_on_a_runs_own_log_teaches_the_tokens_that_were_sampled(tmp_path, with_tools):
    extra = {"processing_class": (tokenizer := chat_tokenizer())} | ({"tools": [peek]} if with_tools else {})
    options = {
        "max_completion_length": 200,
        "temperature": 0.1,
        "generation_kwargs": None,
        "log_completions": True,
        "num_completions_to_print": 0,
    }
    sampler = make_trainer(
        model=player(), rows=asking(*["peek" if with_tools else "hi"] * 2), extra=extra, output_dir=tmp_path, **options
    )
    sampler.train()
    rows = read_rows(tmp_path / "_completions" / "train.jsonl")
    taught = make_sft(player(), rows, {"processing_class": tokenizer}).source.take(0, 2)
    for sampled, (sample,) in zip(samples_of(sampler.rollouts[0]), taught, strict=True):
        assert [text.replace("\n»", "»\n").strip() for text in shown(sample, tokenizer)] == shown(sampled, tokenizer)
        assert len(replies(sample)) == 1 + with_tools
    for change, fault in [({"finished": False}, "incomplete"), ({"given_prompt": None}, "an earlier release")]:
        with pytest.raises(ValueError, match=f"Row 0 .*{fault}"):
            make_sft(player(), [rows[0] | change], {"processing_class": tokenizer})


@pytest.mark.parametrize("make", [make_trainer, make_sft, make_dpo, make_kto])
def test_an_evaluation_holds_no_decoded_photo_for_long(tmp_path, monkeypatch, make):
    cells = {"prompt": chat("what"), "completion": "ox", "chosen": "ox", "rejected": "no", "label": True}
    rows = [cells | {"image": str(tmp_path / f"{number}.png")} for number in range(12)]
    for number, row in enumerate(rows):
        picture(number).save(row["image"])
    trainer = make(
        model=vision_model(), rows=rows, extra={"processing_class": vision_processor()}, per_device_eval_batch_size=4
    )
    decoded, held, read, evaluate = [], [], image_spans.read_image, trainer.evaluate_step

    def reading(*args, **keywords):
        decoded.append(weakref.ref(image := read(*args, **keywords)))
        return image

    def counting(data):
        gc.collect()
        arrays = [
            each
            for each in gc.get_objects()
            if type(each) is image_spans.Pixels and each._arrays and each._sources[0] in paths
        ]
        held.append(len(arrays) + sum(isinstance(each(), Image.Image) for each in decoded))
        evaluate(data)

    paths = [row["image"] for row in rows]
    monkeypatch.setattr(image_spans, "read_image", reading)
    trainer.evaluate_step = counting
    assert "eval_loss" in trainer.evaluate(rows) and len(decoded) >= 12 and held == [0]
