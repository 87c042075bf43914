import numpy as np
import pytest

from tests.support.models import tiny_tokenizer
from tests.support.rows import closing_tokenizer, shown
from umbel.data.encoder import Encoder
from umbel.data.reader import Reader, read_label

ASK = [{"role": "user", "content": "hi"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))


def texts(rows, **options):
    tokenizer = tiny_tokenizer(adds_bos=True)
    encoder = Encoder(tokenizer, Reader("labels"), **options)
    samples = [sample for index, row in enumerate(rows) for sample in encoder.row_samples(row, index)]
    return [
        (*(tokenizer.decode(list(ids)) for ids in (sample.prompt.ids, sample.completion.ids)), sample.extras["label"])
        for sample in samples
    ]


def test_the_usual_spellings_of_a_label():
    assert all(read_label(value, 0) is True for value in (True, 1, 1.0, "true", " TRUE ", "1", "yes", np.True_))
    assert all(read_label(value, 0) is False for value in (False, 0, 0.0, "false", "False", "0", "no", np.int64(0)))


@pytest.mark.parametrize("value", [-1, None, "", 0.7, 2, float("nan"), "maybe", [1]])
def test_any_other_label_names_its_row(value):
    with pytest.raises(ValueError, match="label of row 7"):
        read_label(value, 7)


def test_one_bos_one_eos_and_no_token_across_the_seam():
    rows = [{"prompt": "x", "completion": end, "label": 1} for end in ("y", "y</s>")]
    assert texts(rows) == [("<s>x", "y</s>", True)] * 2
    assert texts([{"prompt": "xa", "completion": "by", "label": 0}]) == [("<s>xa", "by</s>", False)]
    assert texts([{"prompt": "vwx", "completion": "y", "label": 1}], max_length=2) == [("wx", "y</s>", True)]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": ASK, "completion": YES, "label": True}, {"prompt": ASK, "completion": "no", "label": False}],
        [{"prompt": ASK, "chosen": YES, "rejected": NO}],
        [{"chosen": ASK + YES, "rejected": ASK + NO}],
        [{"prompt": ASK, "chosen": ASK + YES, "rejected": ASK + NO}],
        [{"prompt": "hi", "chosen": ASK + YES, "rejected": ASK + NO}],
    ],
)
@pytest.mark.parametrize("source", [list, iter])
def test_every_chat_format_gives_the_same_rows(rows, source):
    assert texts(source(rows)) == [("<s>u:hi a:", "yes </s>", True), ("<s>u:hi a:", "no </s>", False)]


def test_strings_without_a_prompt_part_at_a_word():
    expected = [("<s>it is", " good</s>", True), ("<s>it is", " grim</s>", False)]
    assert texts([{"chosen": "it is good", "rejected": "it is grim"}]) == expected


def test_an_error_in_a_pair_names_the_pairs_row():
    with pytest.raises(ValueError, match="prompt of row 1 is empty"):
        texts([{"chosen": "a b", "rejected": "a c"}, {"chosen": "x", "rejected": "y"}])


def test_a_script_without_spaces_keeps_its_whole_prompt():
    example = Reader("pairs").read({"chosen": "用户: 你好吗好", "rejected": "用户: 你好吗坏"}, 0)
    assert (example.prompt, example.completions) == ("用户: 你好吗", ["好", "坏"])


@pytest.mark.parametrize("source", [list, iter])
def test_joined_data_sets_whose_gaps_are_filled_with_none(source):
    def filled(messages):
        return [message | {"tool_calls": None} for message in messages]

    rows = [
        {"prompt": ASK, "completion": NO, "label": False, "chosen": None, "rejected": None},
        {"prompt": ASK, "completion": None, "label": None, "chosen": filled(ASK + YES), "rejected": filled(ASK + NO)},
    ]
    assert [row[1:] for row in texts(source(rows))] == [("no </s>", False), ("yes </s>", True), ("no </s>", False)]


def test_a_reply_that_the_prompt_has_begun():
    rows = [{"prompt": [*ASK, {"role": "assistant", "content": "oh"}], "completion": " yes", "label": True}]
    assert texts(rows) == [("<s>u:hi a:oh", " yes </s>", True)]


def test_a_template_that_moves_the_system_message_once_a_reply_follows():
    template = (
        "{% for m in messages if m.role != 'system' %}{{ m.role[0] }}:"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }} {% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    rows = [{"prompt": [{"role": "system", "content": "be very polite"}, *ASK], "completion": YES, "label": True}]
    assert texts(rows, template_options={"chat_template": template}) == [("u:be very polite hi a:", "yes </s>", True)]


def pair_texts(row):
    tokenizer = tiny_tokenizer(adds_bos=True)
    pair = Encoder(tokenizer, Reader("pairs")).row_samples(row, 0)
    return [tuple(tokenizer.decode(list(ids)) for ids in (sample.prompt.ids, sample.completion.ids)) for sample in pair]


def test_both_sides_of_a_pair_follow_the_prompts_own_tokens():
    row = {"prompt": "xa", "chosen": "by", "rejected": "z", "label": "a column of the user's own"}
    assert pair_texts(row) == [("<s>xa", "by</s>"), ("<s>xa", "z</s>")]


def test_a_chat_that_goes_on_past_the_other_side():
    row = {"chosen": ASK + YES + ASK + NO, "rejected": ASK + YES}
    pair = Encoder(tokenizer := closing_tokenizer(), Reader("pairs")).row_samples(row, 0)
    assert [shown(each, tokenizer) for each in pair] == [
        ["<s>u:hi</s>a:«yes</s>u:hi</s>a:no</s>»"],
        ["<s>u:hi</s>a:«yes</s>»"],
    ]
