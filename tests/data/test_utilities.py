"""TRL's data and chat template utilities, against results that are written out."""

import logging
import random
import warnings

import pytest
from datasets import Dataset, DatasetDict

import umbel
from tests.support.chats import FAMILIES, chat_tokenizer
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.sft import recorded, train_sft
from umbel import chat_template_utils as templates


def said(role, content):
    return {"role": role, "content": content}


ASK, YES, NO = said("user", "q"), said("assistant", "yes"), said("assistant", "no")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def tagged_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{{ tools[0].name if tools }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ z }}.{% endfor %}"
        "{% if add_generation_prompt %}[a]<think>{% endif %}"
    )
    return tokenizer


def test_layouts_are_recognized_and_sharegpt_keys_are_renamed():
    shared = {"conversations": [{"from": "human", "value": "q", "weight": 0}], "id": 1}
    rows = [{"prompt": "q", "chosen": [YES]}, {"prompt": "q"}, {"messages": []}, shared]
    assert list(map(umbel.is_conversational, rows)) == [True, False, False, False]
    assert list(map(umbel.is_conversational_from_value, rows)) == [False, False, False, True]
    converted = Dataset.from_list([shared]).map(umbel.maybe_convert_to_chatml)
    assert list(converted) == [{"messages": [{"role": "human", "content": "q", "weight": 0}], "id": 1}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [ASK, YES], "id": 1}, {"text": "[u]q.[a]yes."}),
        ({"prompt": [ASK]}, {"prompt": "[u]q.[a]<think>"}),
        ({"prompt": [ASK, YES]}, {"prompt": "[u]q.[a]yes"}),
        ({"prompt": [ASK], "completion": [NO], "label": 0}, {"prompt": "[u]q.[a]", "completion": "no.", "label": 0}),
        (
            {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
            {"prompt": "[u]q.[a]", "chosen": "yes.", "rejected": "no."},
        ),
        ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, {"chosen": "[u]q.[a]yes.", "rejected": "[u]q.[a]no."}),
        (
            {"prompt": [ASK], "completion": [said("assistant", "<tool>")]},
            {"prompt": "[u]q.[a]", "completion": "<tool>."},
        ),
        ({"prompt": "q", "id": 1}, {"prompt": "q", "id": 1}),
    ],
)
def test_each_layout_is_rendered(row, expected):
    assert umbel.maybe_apply_chat_template(row, tagged_tokenizer()) == expected


def test_the_template_gets_tools_and_variables_and_bad_rows_are_refused():
    tokenizer, row = tagged_tokenizer(), {"messages": [ASK]}
    assert umbel.apply_chat_template(row, tokenizer, [{"name": "f"}], z=1) == {"text": "f[u]q1."}
    assert umbel.apply_chat_template(row | {"chat_template_kwargs": {"z": 2}}, tokenizer, z=1) == {"text": "[u]q2."}
    with pytest.raises(KeyError, match="Remove or rename"):
        umbel.apply_chat_template(row | {"prompt": [ASK]}, tokenizer)
    with pytest.raises(TypeError, match="list of messages"):
        umbel.apply_chat_template({"prompt": "q"}, tokenizer)


def test_a_prompt_is_extracted_unless_the_row_has_one_of_the_same_type():
    texts, chats = {"chosen": "it is blue", "rejected": "it is black"}, {"chosen": [ASK, YES], "rejected": [ASK, NO]}
    assert umbel.maybe_extract_prompt(texts) == {"prompt": "it is", "chosen": " blue", "rejected": " black"}
    assert umbel.maybe_extract_prompt(chats | {"prompt": "q"}) == {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}
    for row in (texts | {"prompt": "q"}, chats | {"prompt": [ASK]}, {"text": "q"}):
        assert umbel.maybe_extract_prompt(row) is row


def test_images_go_before_the_first_question():
    messages = [ASK, {"role": "assistant", "tool_calls": [CALL]}, ASK]
    text = {"type": "text", "text": "q"}
    expected = [said("user", [{"type": "image", "image": "cat"}, text]), messages[1], said("user", [text])]
    assert umbel.prepare_multimodal_messages(messages, ["cat"]) == expected and said("user", "q") == ASK
    with pytest.raises(ValueError, match="The row has 0 images, and its prompt has 1 places"):
        umbel.prepare_multimodal_messages([said("user", [{"type": "image"}])])


KINDS = {
    "table": lambda rows: rows,
    "splits": lambda rows: DatasetDict(train=rows),
    "stream": lambda rows: rows.to_iterable_dataset().map(dict),  # `map` makes it forget its columns
}


def listed(dataset):
    return list(dataset["train"] if isinstance(dataset, DatasetDict) else dataset)


@pytest.mark.parametrize("kind", KINDS)
def test_pairs_become_labeled_rows(kind):
    pairs = KINDS[kind](Dataset.from_dict({"prompt": ["p", "q"], "chosen": ["a", "b"], "rejected": ["c", "d"]}))
    unpaired = umbel.maybe_unpair_preference_dataset(pairs)
    expected = [("p", "a", True), ("q", "b", True), ("p", "c", False), ("q", "d", False)]
    assert listed(unpaired) == [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in expected]
    assert umbel.maybe_unpair_preference_dataset(unpaired) is unpaired


TOKENS = Dataset.from_dict({"input_ids": [[3, 4, 5, 6, 7], [8, 9], [], [10, 11, 12], [13]]})
PACKED = {
    "bfd": {"input_ids": [[3, 4, 5, 6], [10, 11, 12, 13], [8, 9]], "seq_lengths": [[4], [3, 1], [2]]},
    "bfd_split": {"input_ids": [[3, 4, 5, 6], [10, 11, 12, 7], [8, 9, 13]], "seq_lengths": [[4], [3, 1], [2, 1]]},
    "wrapped": {"input_ids": [[3, 4, 5, 6], [7, 8, 9, 10], [11, 12, 13]]},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strategy", PACKED)
def test_rows_are_packed(strategy, kind):
    assert listed(umbel.pack_dataset(KINDS[kind](TOKENS), 4, strategy)) == list(Dataset.from_dict(PACKED[strategy]))


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_packing_keeps_every_token_once_and_its_columns_aligned(strategy):
    draw, numbers = random.Random(0), iter(range(10**6))
    ids = [[next(numbers) for _ in range(draw.randint(0, 30))] for _ in range(200)]
    rows = Dataset.from_dict({"input_ids": ids, "labels": [[-each for each in row] for row in ids]})
    rows = rows.shuffle(seed=0).with_format("torch")
    result = list(umbel.pack_dataset(rows, 16, strategy, {"batch_size": 37}))
    assert all(len(row["labels"]) <= 16 and row["input_ids"].equal(-row["labels"]) for row in result)
    assert sorted(each for row in result for each in row["input_ids"].tolist()) == list(range(next(numbers)))


def test_sft_keeps_packed_rows_apart():
    (step,) = train_sft(rows=umbel.pack_dataset(TOKENS, 8), per_device_train_batch_size=2).steps
    assert sorted(prompt + rest for prompt, rest, _ in recorded(step)) == [[3, 4, 5, 6, 7], [8, 9], [10, 11, 12]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TOKENS, 4, "best"), "Choose one of"),
        ((TOKENS, 0), "positive"),
        ((TOKENS.add_column("id", [1] * 5), 4), "'id' does not hold lists"),
        ((TOKENS.add_column("tags", [[1]] * 5), 4), "'tags' differ in length"),
    ],
)
def test_packing_refuses_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        umbel.pack_dataset(*arguments)


@pytest.mark.parametrize(("multiple", "size"), [(None, 34), (8, 40)])
def test_a_template_is_cloned_with_its_tokens(multiple, size, tmp_path):
    source = tagged_tokenizer()
    source.add_special_tokens({"eos_token": "<end>"})
    source.add_tokens(["<extra_id_1>"])
    source.save_pretrained(tmp_path)
    model, tokenizer, added = umbel.clone_chat_template(tiny_model(), tiny_tokenizer(), str(tmp_path), multiple)
    assert added == list(range(32, size)) and len(tokenizer) == len(model.lm_head.weight) == size
    assert tokenizer.chat_template == source.chat_template and tokenizer.eos_token == "<end>"
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 32


def test_tool_calls_are_parsed_with_a_template_that_renders_them():
    assert [name for name in FAMILIES if not umbel.supports_tool_calling(chat_tokenizer(name))] == ["plain"]
    with pytest.raises(ValueError, match="does not render"):
        umbel.add_response_schema(chat_tokenizer("plain"))
    tokenizer = umbel.add_response_schema(chat_tokenizer())
    prefix = tokenizer.encode("<|im_start|>assistant\n")
    whole, broken = (f'<tool_call>{{"name": "add", "arguments": {{"a": 1{end}</tool_call>' for end in ("}}", ""))
    assert tokenizer.parse_response(tokenizer.encode(whole), prefix=prefix)["tool_calls"] == [CALL]
    assert templates.parse_response(tokenizer, tokenizer.encode(whole), prefix)["tool_calls"] == [CALL]
    assert templates.parse_response(tokenizer, tokenizer.encode(broken), prefix) == said("assistant", broken)


def test_a_training_template_is_never_patched():
    plain, rewriting = chat_tokenizer(), chat_tokenizer("thinking")
    assert list(map(templates.is_chat_template_prefix_preserving, (plain, rewriting))) == [True, False]
    with pytest.warns(UserWarning, match="unchanged"):
        assert umbel.get_training_chat_template(plain) == plain.chat_template
    for tokenizer in (plain, rewriting):
        tokenizer.chat_template += "{% generation %}{% endgeneration %}"
    assert umbel.get_training_chat_template(tokenizer=plain) is None
    assert umbel.get_training_chat_template(rewriting, require_prefix_preservation=False) is None
    with pytest.warns(UserWarning, match="unchanged"):
        umbel.get_training_chat_template(rewriting)


def test_zero_verbosity_leaves_only_errors(caplog, recwarn):
    caplog.set_level(logging.INFO)  # This also restores the level afterwards.
    umbel.init_zero_verbose()
    try:
        warnings.warn("hidden", stacklevel=1)
        logging.getLogger("script").warning("hidden")
        logging.getLogger("script").error("shown")
    finally:
        logging.captureWarnings(False)
    assert caplog.messages == ["shown"] and not recwarn
