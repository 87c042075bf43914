"""SFT's update against an oracle, its packing, and what it inherits."""

import dataclasses

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from transformers import AutoTokenizer, TrainingArguments

from tests.support.chats import chat_tokenizer
from tests.support.models import EOS, flat, tiny_model, tiny_tokenizer
from tests.support.sft import (
    PAIRS,
    TEXTS,
    assert_matches_sft_oracle,
    make_sft,
    naive_pairs,
    naive_step,
    recorded,
    train_sft,
)
from tests.support.training import forward_sizes, logged
from tests.support.trl_defaults import TRL_SFT_DEFAULTS
from tests.support.vision import OraclePrompt, image_rows, vision_model, vision_processor
from umbel import SFTConfig, SFTTrainer
from umbel.trainers.sft.packing import Piece, packed

CUTS = [
    {},
    {"max_tokens_per_microbatch": 1},
    {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
    {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True},
]
STRATEGIES = ["bfd", "bfd_split", "wrapped"]


@pytest.mark.parametrize("cut", CUTS, ids=str)
@pytest.mark.parametrize("loss_type", ["nll", "dft"])
def test_the_update_is_the_oracles_at_any_cut(cut, loss_type):
    trainer, rows = train_sft(loss_type=loss_type, max_steps=3, **cut), naive_pairs(PAIRS)
    assert_matches_sft_oracle(trainer, [rows[:4], rows[4:8], rows[8:]])
    assert logged(trainer, "num_tokens")[-1] == sum(len(prompt + completion) for prompt, completion, _ in rows)


@pytest.mark.parametrize("name", ["qwen3.5-delta-net", "gpt2-learned-positions", "qwen3-moe"])
def test_packed_rows_never_attend_to_each_other(name):
    trainer = train_sft(tiny_model(name), packing=True, max_length=64)
    assert max(map(len, trainer.steps[0])) > 1
    assert_matches_sft_oracle(trainer)


def test_an_adapter():
    assert_matches_sft_oracle(train_sft(extra={"peft_config": LoraConfig(target_modules="all-linear")}, max_steps=2))


def test_images():
    rows, processor = image_rows(), vision_processor()
    rows = [row | {"completion": [{"role": "assistant", "content": "owl"}]} for row in rows]
    trainer = train_sft(vision_model(), rows, {"processing_class": processor}, learning_rate=0.003)
    reply = processor.tokenizer.encode("owl </s>", add_special_tokens=False)
    assert_matches_sft_oracle(trainer, [[(OraclePrompt(processor, row, None), reply, [True] * 5) for row in rows]])


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=30), st.integers(1, 12))
def test_packing_keeps_every_token_once_and_overfills_nothing(strategy, rows, room):
    pieces = [Piece(row, 0, size if cuts else min(size, room), cuts) for row, (size, cuts) in enumerate(rows)]
    entries = packed(pieces, room, strategy)

    def tokens(pieces):
        return sorted((piece.row, place) for piece in pieces for place in range(piece.start, piece.stop))

    assert tokens(piece for entry in entries for piece in entry) == tokens(pieces)
    sizes = sorted(sum(piece.length for piece in entry) for entry in entries)
    assert sizes[0] > 0 and sizes[-1] <= room
    assert strategy == "wrapped" or len(sizes) < 2 or sizes[0] + sizes[1] > room


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("bfd", [["bbbbbbbb"], ["ccccc$", "d$"], ["aaa$"]]),
        ("bfd_split", [["bbbbbbbb"], ["ccccc$", "d$"], ["aaa$", "bb$"]]),
        ("wrapped", [["aaa$", "bbbb"], ["bbbbbb$", "c"], ["cccc$", "d$"]]),
    ],
)
@pytest.mark.parametrize("streams", [False, True])
def test_each_strategy_fills_entries_its_way(strategy, expected, streams):
    rows = Dataset.from_dict({"text": ["aaa", "b" * 10, "ccccc", "d"]})
    rows = rows.to_iterable_dataset() if streams else rows
    trainer = make_sft(rows=rows, packing=True, packing_strategy=strategy, max_length=8)
    decode = trainer.processing_class.decode
    found = [[decode([*s.prompt.ids, *s.completion.ids]) for s in entry] for entry in trainer.source.take(0, 1)]
    assert [[text.replace("</s>", "$") for text in entry] for entry in found] == expected


def test_a_packed_batch_is_one_pass_without_padding():
    trainer = make_sft(rows=[{"text": letter * 5} for letter in "cdefghijklmnopqr"], packing=True, max_length=24)
    with forward_sizes(trainer.model) as sizes:
        trainer.train()
    assert sizes["training"] == [16 * 5]


@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 40, "shuffle_dataset": True}], ids=str)
@pytest.mark.parametrize("streams", [False, True])
def test_a_resume_ends_on_the_same_weights(tmp_path, options, streams):
    rows = Dataset.from_list(PAIRS).to_iterable_dataset() if streams else PAIRS
    options = options | {"output_dir": tmp_path, "max_steps": 5, "train_sampling_strategy": "random"}
    unbroken = train_sft(rows=rows, save_strategy="steps", save_steps=2, **options)
    resumed = make_sft(rows=rows, **options)
    resumed.train(tmp_path / "checkpoint-2")
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))
    assert logged(resumed, "num_tokens")[-1] == logged(unbroken, "num_tokens")[-1]


def test_a_bad_row_that_shows_late_loses_no_step(tmp_path):
    rows = [{"input_ids": [3, 4, 5 + number]} for number in range(12)]
    options = {"output_dir": tmp_path, "max_steps": 3}
    with pytest.raises(ValueError, match="row 9 are"):
        train_sft(rows=iter([*rows[:9], {"input_ids": []}, *rows[10:]]), **options)
    (mended := make_sft(rows=iter(rows), **options)).train(True)
    assert len(mended.steps) == 1
    assert torch.equal(flat(mended.model.parameters()), flat(train_sft(rows=rows, max_steps=3).model.parameters()))


def test_rows_are_shuffled_in_each_epoch_and_a_stream_on_request():
    def orders(rows=PAIRS, **options):
        source = make_sft(rows=rows, **{"train_sampling_strategy": "random"} | options).source
        return [[sample.prompt.index for entry in source.take(0, 3) for sample in entry] for _ in range(2)]

    in_order, stream = list(range(11)), Dataset.from_list(PAIRS).to_iterable_dataset()
    assert in_order != (shuffled := orders())[0] != shuffled[1]
    assert orders(stream) == orders(train_sampling_strategy="sequential") == [in_order] * 2
    assert orders(stream, shuffle_dataset=True) == shuffled
    assert orders(train_sampling_strategy="sequential", shuffle_dataset=True) == [shuffled[0]] * 2


def test_an_evaluation_is_one_mean_over_all_targets():
    def compute_metrics(prediction):
        assert prediction.label_ids[0].tolist()[:5] == [*tiny_tokenizer().encode(" ox"), EOS, -100]
        return {"perplexity": np.exp(-prediction.predictions.sum() / (prediction.label_ids != -100).sum())}

    trainer = make_sft(extra={"compute_metrics": compute_metrics}, per_device_eval_batch_size=3)
    _, expected = naive_step(trainer.model, naive_pairs(PAIRS))
    expected["perplexity"], found = np.exp(expected["loss"]), trainer.evaluate(PAIRS)
    assert {name: found[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_eval_packing_decides_how_held_out_rows_are_cut():
    def cut_ratio(**options):
        trainer = make_sft(rows=TEXTS, packing=True, packing_strategy="bfd_split", max_length=8, **options)
        return trainer.evaluate(TEXTS)["eval_rows/cut_ratio"]

    assert (cut_ratio(), cut_ratio(eval_packing=False)) == (0, 1)


def test_long_rows_are_cut_and_counted():
    trainer = train_sft(rows=PAIRS[:4], max_length=9)
    assert (logged(trainer, "rows/cut_ratio"), logged(trainer, "rows/empty_ratio")) == ([0.75], [0.25])
    cut = [(p, c[: 9 - len(p)], m[: 9 - len(p)]) for p, c, m in naive_pairs(PAIRS[:4]) if len(p) < 9]
    assert_matches_sft_oracle(trainer, [cut])
    with pytest.warns(UserWarning, match="leaves out 1 of 4 rows, such as row 2"):
        assert_matches_sft_oracle(train_sft(rows=PAIRS[:4], max_length=9, packing=True), [cut])
    with pytest.raises(ValueError, match="No held-out row"):
        trainer.evaluate(PAIRS[2:3])
    (prompt, completion, _), *_ = recorded(make_sft(max_length=6, truncation_mode="keep_end").source.take(0, 1))
    assert [tiny_tokenizer().decode(each) for each in (prompt, completion)] == ["x:", " ox</s>"]


def test_the_router_loss_is_added():
    plain, balanced = (train_sft(tiny_model("qwen3-moe"), router_aux_loss_coef=coef) for coef in (0.0, 0.5))
    assert logged(balanced, "loss")[0] == pytest.approx(logged(plain, "loss")[0] + logged(balanced, "aux_loss")[0] / 2)


def test_a_loss_of_your_own_sees_the_rows_columns():
    class Weighted(SFTTrainer):
        def token_loss(self, samples, scores):
            return -scores.logprobs * torch.tensor([[sample.prompt.row["weight"]] for sample in samples])

    rows = [row | {"weight": 2.0} for row in PAIRS]
    doubled = train_sft(rows=rows, kind=Weighted, remove_unused_columns=False, learning_rate=0.015)
    assert torch.allclose(flat(doubled.model.parameters()), flat(train_sft().model.parameters()))


def test_a_template_from_a_tokenizer_brings_its_tokens(tmp_path):
    chat_tokenizer("plain").save_pretrained(tmp_path / "source")
    rows = [{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]}]
    options = {"rows": rows, "chat_template_path": str(tmp_path / "source"), "output_dir": tmp_path}
    assert_matches_sft_oracle(trainer := train_sft(**options))
    trainer.save_model()
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.eos_token == "<|im_end|>" and saved.eos_token_id in trainer.steps[0][0][0].completion.ids
    assert saved.eos_token_id in trainer.model.generation_config.eos_token_id
    again = make_sft(extra={"processing_class": trainer.processing_class}, **options)
    assert torch.equal(flat(again.model.parameters()), flat(trainer.start.parameters()))
    with pytest.raises(ValueError, match="brings tokens that the model lacks"):
        make_sft(extra={"peft_config": LoraConfig()}, **options)


def test_trls_fields_and_arguments(tmp_path):
    ours = {field.name: field.default for field in dataclasses.fields(SFTConfig)}
    assert {name: ours.get(name, "missing") for name in TRL_SFT_DEFAULTS} == TRL_SFT_DEFAULTS
    idle = {"padding_free": True, "pad_token": ":", "dataset_num_proc": 2, "loss_type": "chunked_nll"}
    same = train_sft(dataset_kwargs={"skip_prepare_dataset": True}, **idle)
    assert torch.equal(flat(same.model.parameters()), flat(train_sft().model.parameters()))

    args = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
    optimizer = {"optimizer_cls_and_kwargs": (torch.optim.Adagrad, {"lr": 0.5})}
    trainer = SFTTrainer(tiny_model(), args, None, PAIRS, None, tiny_tokenizer(), **optimizer)
    assert trainer.train().global_step == 1 and isinstance(trainer.optimizer.optimizer, torch.optim.Adagrad)
    for name in ("data_collator", "compute_loss_func", "preprocess_logits_for_metrics"):
        with pytest.raises(NotImplementedError, match=f"`{name}` is not supported. ."):
            make_sft(extra={name: print})
    for bad in ({"packing": True, "max_length": None}, {"dataset_kwargs": {"append": 1}}, {"eos_token": "<end>"}):
        with pytest.raises(ValueError, match=f"`{list(bad)[-1]}`"):
            make_sft(**bad)
