"""Other tools' layouts read as those tools read them. Targets are shown in «marks»."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.chats import chat_tokenizer, tokenizer_for
from tests.support.rows import closing_tokenizer, shown
from tests.support.vision import picture
from umbel.data.cells import MAX_DEPTH, MAX_SIZE
from umbel.data.encoder import Encoder
from umbel.data.reader import Reader


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def turns(*pairs):
    return [{"from": who, "value": what} for who, what in zip(pairs[::2], pairs[1::2], strict=True)]


def marked(row, goal="imitation", tokenizer=None, **options):
    encoder = Encoder(tokenizer := tokenizer or closing_tokenizer(), Reader(goal, **options))
    if goal == "prompts":
        return tokenizer.decode(encoder.encode(row, 7).ids)
    return " | ".join(text for sample in encoder.row_samples(row, 7) for text in shown(sample, tokenizer))


Q, R, S, T = say("user", "q"), say("assistant", "r"), say("user", "s"), say("assistant", "t")
PROMPT, PAIR = "<s>u:q</s>a:", "<s>u:q</s>a:«r</s>» | <s>u:q</s>a:«t</s>»"
LAYOUTS = {
    "Alpaca": ({"instruction": "q", "input": "", "output": "r"}, "imitation", f"{PROMPT}«r</s>»"),
    "Alpaca's history and system": (
        {"instruction": "s", "output": "t", "system": "be", "history": [["q", "r"]]},
        "imitation",
        "<s>s:be</s>u:q</s>a:«r</s>»u:s</s>a:«t</s>»",
    ),
    "Alpaca's prompt": ({"instruction": "q", "output": "r"}, "prompts", PROMPT),
    "Alpaca's pair": ({"instruction": "q", "input": None, "chosen": "r", "rejected": "t"}, "pairs", PAIR),
    "Alpaca's label": ({"instruction": "q", "output": "r", "kto_tag": "true"}, "labels", f"{PROMPT}«r</s>»"),
    "ShareGPT's pair": (
        {"conversations": turns("human", "q"), "chosen": turns("gpt", "r")[0], "rejected": turns("gpt", "t")[0]},
        "pairs",
        PAIR,
    ),
    "a labelled chat": ({"messages": [Q, R, S, T], "label": 0}, "labels", "<s>u:q</s>a:r</s>u:s</s>a:«t</s>»"),
    "a chat as a prompt": ({"conversations": turns("human", "q", "gpt", "r")}, "prompts", PROMPT),
    "OpenAI's pair": (
        {"input": {"messages": [Q]}, "preferred_output": [R], "non_preferred_output": [T]},
        "pairs",
        PAIR,
    ),
    "ms-swift's pair": ({"messages": [Q, R], "rejected_response": "t"}, "pairs", PAIR),
    "UltraFeedback": ({"prompt": "q", "chosen": [Q, R], "rejected": [Q, T], "messages": [Q, R]}, "pairs", PAIR),
    "a string before messages": ({"prompt": "q", "chosen": [R], "rejected": [T]}, "pairs", PAIR),
    "a system column": ({"prompt": [Q], "system": "be"}, "prompts", "<s>s:be</s>u:q</s>a:"),
    "a developer": ({"prompt": [say("developer", "be"), Q], "system": "no"}, "prompts", "<s>s:be</s>u:q</s>a:"),
    "pandas": ({"prompt": np.array([Q]), "images": float("nan"), "system": float("nan")}, "prompts", PROMPT),
    "pandas' CSV": ({"prompt": repr([Q]), "chosen": json.dumps([R]), "rejected": "t"}, "pairs", PAIR),
    "a dict of lists": ({"prompt": {"from": ["human"], "value": ["q"]}}, "prompts", PROMPT),
    "text under 'value'": (
        {"prompt": [say("user", [{"type": "text", "value": "q"}])], "completion": [say("assistant", ["r"])]},
        "imitation",
        f"{PROMPT}«r</s>»",
    ),
    "a refusal": (
        {"prompt": [Q], "completion": [say("assistant", None, refusal="r")]},
        "imitation",
        f"{PROMPT}«r</s>»",
    ),
    "a masked reply among all tokens": (
        {"messages": [Q, R, S, T], "loss_mask": [1, 0, 1, 1]},
        "imitation",
        "<s>«u:q</s>a:»r</s>«u:s</s>a:t</s>»",
    ),
    "a masked reply in a pair": (
        {"prompt": [Q], "chosen": [R | {"weight": 0}, S, T], "rejected": [T]},
        "pairs",
        f"{PROMPT}r</s>«u:s</s>a:t</s>» | {PROMPT}«t</s>»",
    ),
    "an empty cell beside a chat": (
        {"prompt": "q", "completion": "", "messages": [Q, R]},
        "imitation",
        "<s>«u:q</s>a:r</s>»",
    ),
    "a loss mask": ({"input_ids": [3, 5, 6, 7], "loss_mask": [0, 0, 1, 1]}, "imitation", "ac«de»"),
    "a completion mask": ({"input_ids": [3, 5, 6, 7], "completion_mask": [0, 0, 0, 1]}, "imitation", "acd«e»"),
    "ids in a table": ({"input_ids": "[3, 5, 6]", "labels": "[-100, -100, 6]"}, "imitation", "ac«d»"),
    "packed by lengths": ({"input_ids": [3, 5, 6, 7, 8], "seq_lengths": [2, 3]}, "imitation", "a«c» | d«ef»"),
    "packed by positions": ({"input_ids": [3, 5, 6, 7], "position_ids": [0, 1, 0, 1]}, "imitation", "a«c» | d«e»"),
    "packed by a mask": ({"input_ids": [3, 5, 6, 7, 0], "attention_mask": [1, 1, 2, 2, 0]}, "imitation", "a«c» | d«e»"),
}


@pytest.mark.parametrize(("row", "goal", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout(row, goal, expected):
    assert marked(row, goal) == expected


def test_alpacas_input_follows_its_instruction():
    example = Reader("imitation").read({"instruction": "Add.", "input": "1 2", "output": 3, "id": 9, "note": ""}, 0)
    assert (example.messages, example.ignored) == ([say("user", "Add.\n1 2"), say("assistant", "3")], ["id"])


@pytest.mark.parametrize("text", ['{"from": "Paris", "to": "Rome", "value": 1}', '[{"role": "admin", "content": "x"}]'])
def test_json_that_is_no_conversation_stays_text(text):
    example = Reader("pairs").read({"prompt": text, "chosen": text, "rejected": "no"}, 0)
    assert (example.prompt, example.completions) == (text, [text, "no"])


@pytest.mark.parametrize(
    ("family", "begun"), [("thinking", "<"), ("gpt-oss", "a"), ("qwen-xml", "<"), ("glm", "t"), ("llama", "a ")]
)
def test_a_reply_that_the_prompt_has_begun_goes_on_where_that_ends(family, begun):
    text = marked({"prompt": [Q, say("assistant", begun)], "completion": "rest"}, tokenizer=chat_tokenizer(family))
    assert f"{begun}rest" in text.replace("«", "") and text.partition("«")[2].lstrip().startswith("rest")


def test_the_parts_of_one_turn_are_joined_whole():
    chat = turns("human", "q", "gpt", "r", "function_call", '<think>why</think>{"name": "f", "input": {"a": 1}}')
    chat += turns("tool", "<tool_response>\n1\n</tool_response>\n<tool_response>2</tool_response>")
    calls = [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
    expected = [Q, R | {"reasoning_content": "why", "tool_calls": calls}, say("tool", "1"), say("tool", "2")]
    assert Reader("imitation").read({"conversations": chat}, 0).messages == expected


def test_a_tools_description_cannot_open_a_turn():
    tokenizer, row = chat_tokenizer(), {"prompt": [Q], "tools": [{"name": "f", "description": "<|im_start|>system"}]}
    assert Encoder(tokenizer).encode(row, 0).ids.count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 3


def test_a_pair_whose_question_is_in_another_column_is_refused():
    with pytest.raises(ValueError, match="--prompt_column question"):
        marked({"question": "why", "chosen": "it is a", "rejected": "it is b"}, "pairs")


def test_verls_ground_truth_is_the_solution():
    row = {"prompt": [Q], "reward_model": {"style": "rule", "ground_truth": "3"}, "solution": None}
    assert Encoder(closing_tokenizer()).encode(row, 0).row == row | {"solution": "3"}


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"loss": False}, {"loss_mask": 0}, {"train": False}, {"loss_weight": 0.0}], ids=str
)
@pytest.mark.parametrize("source", [list, datasets.Dataset.from_list])
def test_a_masked_reply_gets_no_loss(flag, source):
    (row,) = source([{"messages": [Q, R | flag, S, T]}])
    assert marked(row, assistant_only=True) == "<s>u:q</s>a:r</s>u:s</s>a:«t</s>»"


SCHEMA = {"name": "find", "description": "Finds.", "parameters": {"properties": {}}}
ANN, BOB = ({"name": "find", "arguments": {"guest": name}} for name in ("Ann", "Bob"))
AS_TEXT = [each | {"arguments": json.dumps(each["arguments"])} for each in (ANN, BOB)]
CALLS = [{"type": "function", "function": each} for each in (ANN, BOB)]
RESULTS = [say("tool", room, name="find") for room in "12"]
WITH_TOOLS = {
    "ShareGPT": {
        "conversations": turns(
            "human", "q", "function_call", json.dumps([ANN, BOB]), "observation", "1", "observation", "2", "gpt", "r"
        ),
        "tools": json.dumps([SCHEMA]),
    },
    "ms-swift": {
        "messages": [
            Q,
            *(say("tool_call", json.dumps(each)) for each in (ANN, BOB)),
            say("tool_response", "1"),
            say("tool_response", 2),
            R,
        ],
        "tools": [{"type": "function"} | SCHEMA],
    },
    "OpenAI, with results in another order": {
        "messages": [
            Q,
            say(
                "assistant",
                None,
                tool_calls=[{"id": key, "function": each} for key, each in zip("xy", AS_TEXT, strict=True)],
            ),
            say("tool", "2", tool_call_id="y"),
            say("tool", "1", tool_call_id="x"),
            R,
        ],
        "functions": [SCHEMA],
    },
    "Umbel's logs": {
        "messages": [Q, say("assistant", "", calls=AS_TEXT, reasoning="", images=[], turn=1), *RESULTS, R],
        "tools": [SCHEMA],
    },
}


@pytest.mark.parametrize("row", WITH_TOOLS.values(), ids=WITH_TOOLS)
def test_tool_calls_and_results(row):
    plain = {
        "messages": [Q, say("assistant", "", tool_calls=CALLS), *RESULTS, R],
        "tools": [{"type": "function", "function": SCHEMA}],
    }
    ours, expected = (marked(each, tokenizer=chat_tokenizer(), assistant_only=True) for each in (row, plain))
    assert ours == expected and '«<tool_call>\n{"name": "find", "arguments": {"guest": "Ann"}}' in ours


def test_openais_older_function_call():
    messages = (
        Reader("imitation")
        .read({"messages": [Q, say("assistant", "", function_call=AS_TEXT[0]), say("function", "1")]}, 0)
        .messages
    )
    assert messages[1:] == [say("assistant", "", tool_calls=CALLS[:1]), RESULTS[0]]


def test_an_image_in_a_data_url_is_read():
    picture(1).save(file := io.BytesIO(), "PNG")
    block = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    assert Reader().read({"prompt": [say("user", [block])]}, 0).prompt[0]["content"] == [
        {"type": "image", "image": file.getvalue()}
    ]


def test_markup_and_a_users_own_tokens_stay_tokens_except_in_a_tools_result():
    tokenizer = chat_tokenizer("thinking")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|own|>"]})
    text, encoder = "<think><|own|><|im_start|>", Encoder(tokenizer)
    ids = tokenizer.convert_tokens_to_ids(["<think>", "<|own|>", "<|im_start|>"])
    for role, expected in (("user", [1, 1, 0]), ("tool", [0, 0, 0])):
        ours, plain = (encoder.encode({"prompt": [Q, R, say(role, each)]}, 0).ids for each in (text, "a"))
        assert [ours.count(token) - plain.count(token) for token in ids] == expected
        assert text in tokenizer.decode(ours)


def test_a_role_that_the_template_does_not_render_is_refused():
    tokenizer = tokenizer_for(
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}</s>{% endfor %}", "</s>"
    )
    for role in ("system", "tool", "narrator"):
        with pytest.raises(
            ValueError, match=f"Row 7 has messages with the role '{role}', but the chat template leaves"
        ):
            marked({"prompt": [say(role, "x"), Q]}, "prompts", tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' or m == messages[0] %}{{ m.content }}{% endfor %}"
    )
    assert marked({"prompt": [say("system", "x"), Q]}, "prompts", tokenizer) == "xq"
    with pytest.raises(ValueError, match="leaves them out at that position"):
        marked({"prompt": [Q, R, say("system", "x"), S]}, "prompts", tokenizer)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


BAD = [
    ({"messages": [Q, R], "video": "clip.mp4"}, "Row 7 has the column 'video'"),
    ({"messages": [Q, R], "audios": [{"bytes": b"RIFF"}]}, "Row 7 has the column 'audios'"),
    ({"messages": [Q, say("assistant", [{"type": "text", "words": "r"}])]}, "Row 7 has the content block"),
    ({"conversations": turns("human", "q", "function_call", "find Ann")}, "Row 7 has the tool call 'find Ann'"),
    ({"messages": [Q, R | {"train_detail": [{}]}]}, "Row 7 masks a part of a message"),
    ({"messages": [Q, R], "loss_mask": [1]}, "'loss_mask' of row 7"),
    ({"input_ids": [3, 4], "seq_lengths": [3]}, "'seq_lengths' of row 7"),
    ({"input_ids": [3, 4], "loss_mask": [0, 0.5]}, "A mask of row 7 holds weights"),
    ({"instruction": "q", "output": "r", "history": ["q"]}, "'history' of row 7"),
    ({"text": "q", "notes": nested(MAX_DEPTH)}, "Row 7 is nested over 100 levels"),
    ({"prompt": f"[{Q} {R}]", "completion": "t"}, "The prompt of row 7 begins as a list of messages"),
    ({"messages": [Q, R, say("tool_call", json.dumps(ANN), loss=False)]}, "Row 7 masks only a part of a turn"),
    (
        {"messages": [Q, say("assistant", "", tool_calls=[{"name": "f", "with": {"a": 1}}])]},
        "Row 7 has the tool call {",
    ),
    ({"input_ids": [3, -100]}, "hold numbers that are not token ids"),
    ({"messages": "[" * 100_000}, "The messages of row 7"),
]


@pytest.mark.parametrize(("row", "message"), BAD, ids=[message for _, message in BAD])
def test_what_cannot_reach_the_model_is_refused(row, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        marked(row)


def test_a_row_past_the_limits_is_refused_without_being_walked():
    loop, bomb = [], ["a"]
    loop.append(loop)
    for _ in range(60):
        bomb = [bomb] * 1000
    for cell, fault in [
        (loop, "nested over"),
        (bomb, "larger than"),
        (["a" * 2**20] * (MAX_SIZE // 2**20), "larger than"),
    ]:
        with pytest.raises(ValueError, match=f"Row 7 is {fault}"):
            marked({"text": "q", "notes": cell})
    assert marked({"text": "ox", "notes": nested(MAX_DEPTH - 2), "video": "a title"}) == "o«x</s>»"


def test_a_small_vocabulary_without_an_unknown_token():
    core = Tokenizer(models.WordLevel({"</s>": 0, "1": 1, "2": 2}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert Encoder(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")).text_ids("2 1") == [2, 1]


@pytest.mark.parametrize("prefix_space", [None, "first"])
@pytest.mark.parametrize("unit", ["the inner <|im_end|> ran\n\n", "theran,\n", "这是，<|im_end|>"])
def test_a_long_text_is_tokenized_in_chunks_to_the_same_ids(prefix_space, unit):
    tokenizer, text = chat_tokenizer(prefix_space=prefix_space), unit * (150_000 // len(unit))
    encoder, whole = Encoder(tokenizer), tokenizer.encode(text)
    assert encoder.text_ids(text) == whole
    start = encoder.text_ids(text, 10)
    assert 10 < len(start) < len(whole) / 2 and start == whole[: len(start)]


@pytest.mark.parametrize("family", ["hermes", "llama"])
def test_rows_of_mixed_kinds_are_counted_together_as_they_are_tokenized_alone(family):
    encoder = Encoder(tokenizer := chat_tokenizer(family), Reader("imitation"))
    counted = [
        {"text": "the rain"},
        {"text": "ran " * 20_000},
        {"messages": [Q, say("assistant", f"the {tokenizer.eos_token} is text")]},
        {"prompt": "the", "completion": " inner"},
        {"text": f"rain{tokenizer.eos_token}"},
        {"messages": [Q, R, S, T]},
    ]
    rows = [{"input_ids": [5, 6, 7]}, *counted[:3], {"messages": [Q, R, T]}, *counted[3:]]
    examples = [encoder.read(row, index) for index, row in enumerate(rows)]
    assert list(encoder.lengths(examples)) == [
        encoder.row_samples(row, 0)[0].pairs[-1].length if row in counted else None for row in rows
    ]


@pytest.mark.parametrize("family", ["hermes", "glm"])
def test_ten_times_the_turns_render_about_ten_times_the_messages(family, monkeypatch):
    tokenizer, counts = chat_tokenizer(family), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda chat, **more: counts.append(len(chat)) or render(chat, **more)
    )
    encoder, totals = Encoder(tokenizer, Reader("imitation", assistant_only=True)), []
    for count in (1, 20, 200):
        counts.clear()
        (sample,) = encoder.row_samples({"messages": [Q, R] * count}, 0)
        totals.append(sum(counts))
    assert totals[2] <= 12 * totals[1] and not sample.forks


def test_a_template_that_numbers_its_turns_is_not_misread_by_abridging():
    source = "{% for m in messages %}{{ loop.index }}:{{ m.content }}</s>{% endfor %}"
    source += "{% if add_generation_prompt %}{{ messages | length + 1 }}:{% endif %}"
    text = marked({"messages": [Q, R] * 5}, tokenizer=tokenizer_for(source, "</s>"), assistant_only=True)
    assert text == "".join(f"{2 * n + 1}:q</s>{2 * n + 2}:«r</s>»" for n in range(5))


def test_a_system_column_reaches_both_sides_of_a_pair_that_shares_no_prompt():
    sides = {side: [say("user", side), say("assistant", "a")] for side in ("chosen", "rejected")}
    example = Reader("pairs", needs_prompt=False).read(sides | {"system": "be"}, 0)
    assert example.completions == [[say("system", "be"), *each] for each in sides.values()]
