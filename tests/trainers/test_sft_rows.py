"""Which tokens each kind of row trains on. Those are shown in «marks»."""

import json
import warnings

import pytest
from datasets import Dataset

from tests.support.agents import chat_model
from tests.support.chats import FAMILIES, chat_tokenizer, turn_format
from tests.support.models import tiny_tokenizer
from tests.support.rows import closing_tokenizer, replies, shown
from tests.support.sft import assert_matches_sft_oracle, make_sft, train_sft
from tests.support.vision import IMAGE, picture, vision_model, vision_processor
from umbel.data.encoder import Encoder
from umbel.data.limit import INCOMPLETE
from umbel.data.reader import Reader

CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "qrst", strict=True)]
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {"properties": {}}}}]


def call(**arguments):
    return {"type": "function", "function": {"name": "find", "arguments": arguments}}


def transcript(*calls):
    asking = {"role": "assistant", "content": None, "tool_calls": list(calls)}
    return [CHAT[0], asking, {"role": "tool", "name": "find", "content": "RESULT"}, {**CHAT[1], "content": "ANSWER"}]


def sample_of(row, tokenizer, formatting_func=None, **options):
    losses = options.get("completion_only_loss"), options.get("assistant_only_loss", False)
    reader = Reader("imitation", options.get("dataset_text_field", "text"), formatting_func, *losses)
    return Encoder(tokenizer, reader).row_samples(row, 7)[0]


def marked(row, tokenizer=None, **options):
    return shown(sample_of(row, tokenizer := tokenizer or closing_tokenizer(), **options), tokenizer)


SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]
IDS = {"input_ids": [3, 5, 6, 7]}
ONLY_TURNS = {"assistant_only_loss": True}


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "ox"}, {}, "o«x</s>»"),
        ({"text": "ox</s>", "messages": None}, {}, "o«x</s>»"),
        ({"body": "ox"}, {"dataset_text_field": "body"}, "o«x</s>»"),
        ({"word": "ox"}, {"formatting_func": lambda row: f"say {row['word']}"}, "s«ay ox</s>»"),
        ({"prompt": "say:", "completion": " ox"}, {}, "say:« ox</s>»"),
        ({"prompt": "say a", "completion": "b"}, {}, "say a«b</s>»"),
        ({"prompt": "say:", "completion": " ox"}, {"completion_only_loss": False}, "s«ay: ox</s>»"),
        ({"messages": CHAT}, {}, "<s>«u:q</s>a:r</s>u:s</s>a:t</s>»"),
        ({"messages": json.dumps(CHAT)}, ONLY_TURNS, "<s>u:q</s>a:«r</s>»u:s</s>a:«t</s>»"),
        ({"messages": CHAT[:3]}, ONLY_TURNS, "<s>u:q</s>a:«r</s>»"),
        ({"conversations": SHAREGPT}, ONLY_TURNS, "<s>u:q</s>a:«r</s>»"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, "<s>u:q</s>a:«r</s>u:s</s>a:t</s>»"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, ONLY_TURNS, "<s>u:q</s>a:«r</s>»u:s</s>a:«t</s>»"),
        ({"prompt": CHAT[:3], "completion": "t"}, ONLY_TURNS, "<s>u:q</s>a:r</s>u:s</s>a:«t</s>»"),
        ({"prompt": CHAT[:2], "completion": "t"}, ONLY_TURNS, "<s>u:q</s>a:r«t</s>»"),
        ({"conversations": SHAREGPT, "system": "be"}, ONLY_TURNS, "<s>s:be</s>u:q</s>a:«r</s>»"),
        ({"body": "ox", "messages": CHAT}, {"dataset_text_field": "body"}, "o«x</s>»"),
        ({"messages": [CHAT[0], {**CHAT[1], "content": [{"type": "text", "text": "r"}]}]}, {}, "<s>«u:q</s>a:r</s>»"),
        (IDS, {}, "a«cde»"),
        (IDS | {"labels": [-100, 5, -100, 7]}, {}, "a«c»d«e»"),
        (IDS | {"assistant_masks": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0]}, {}, "ac«d»"),
        (IDS | {"completion_mask": [0, 0, 0, 1]}, {"completion_only_loss": True}, "acd«e»"),
    ],
)
def test_the_targets_of_each_kind(row, options, expected):
    assert marked(row, **options) == [expected]


def test_a_templates_own_marks_decide_except_that_the_stop_token_is_always_a_target():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s> {% endfor %}"
    )
    assert marked({"messages": CHAT}, tokenizer, **ONLY_TURNS) == ["u:q</s> a:«r</s>» u:s</s> a:«t</s>»"]
    assert marked({"prompt": CHAT[:3], "completion": CHAT[3:]}, tokenizer, **ONLY_TURNS) == [
        "u:q</s> a:r</s> u:s</s> a:«t</s>»"
    ]


def test_each_turn_keeps_reasoning_that_later_history_drops():
    chat = [each | ({"reasoning_content": f"why {each['content']}"} if n % 2 else {}) for n, each in enumerate(CHAT)]
    first, second = marked({"messages": chat}, tokenizer := chat_tokenizer("thinking"), **ONLY_TURNS)
    assert first.endswith("assistant\n«<think>\nwhy r\n</think>\n\nr<|im_end|>\n»")
    assert second.count("«") == 1 and "why r" not in second and "«<think>\nwhy t" in second
    rows, extra = [{"messages": chat}], {"processing_class": tokenizer}
    assert_matches_sft_oracle(train_sft(chat_model(), rows, extra, **ONLY_TURNS))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"plain"}))
def test_a_transcript_teaches_what_an_episode_reads_back(family):
    tokenizer, row = chat_tokenizer(family), {"messages": transcript(call(guest="Ann")), "tools": TOOLS}
    form, turns = turn_format(tokenizer), replies(sample_of(row, tokenizer, **ONLY_TURNS))
    turns = [(ids[: 1 + next(n for n, id_ in enumerate(ids) if id_ in form.stop_ids)], read) for read, ids in turns]
    assert len(turns) == 2 and not any("RESULT" in tokenizer.decode(ids) for ids, _ in turns)
    assert all(set(ids) & set(form.stop_ids) for ids, _ in turns)
    calling, answering = (form.parse(ids, prefix, TOOLS) for ids, prefix in turns)
    assert [each["function"] for each in calling["tool_calls"]] == [call(guest="Ann")["function"]]
    assert answering["content"] == "ANSWER"


def test_calls_are_the_same_from_arrow_and_as_openai_writes_them():
    rows = [{"messages": transcript(each), "tools": TOOLS} for each in (call(guest="Ann"), call(room=3))]
    as_text = {"function": {"name": "find", "arguments": '{"guest": "Ann"}'}}
    others = [Dataset.from_list(rows)[0], {"messages": transcript(as_text), "tools": json.dumps(TOOLS)}]
    tokenizer = chat_tokenizer()
    assert [marked(row, tokenizer) for row in others] == [marked(rows[0], tokenizer)] * 2
    with_null = {"function": {"name": "find", "arguments": '{"guest": null}'}}
    assert '{"guest": null}' in marked({"messages": transcript(with_null)}, tokenizer)[0]
    with pytest.raises(ValueError, match="Row 7 has tool calls, but the chat template leaves them out"):
        marked(rows[0], chat_tokenizer("plain"))


def test_what_a_template_drops_is_said():
    thinking = [CHAT[0], {**CHAT[1], "content": "<think>why</think>r"}]
    with pytest.raises(ValueError, match="turns thinking off"):
        marked({"messages": thinking}, chat_tokenizer("deepseek-v3"))
    with pytest.warns(UserWarning, match="leaves out part of some rows"):
        assert (
            INCOMPLETE in sample_of({"messages": [CHAT[0], {**CHAT[1], "reasoning": "why"}]}, chat_tokenizer()).extras
        )
    with warnings.catch_warnings(action="error"):
        assert "why" in marked({"messages": thinking}, chat_tokenizer(), **ONLY_TURNS)[0]
    with pytest.warns(UserWarning, match="the role 'narrator'"):
        marked({"messages": [*CHAT[:3], {**CHAT[3], "role": "narrator"}]})
    with pytest.raises(ValueError, match="or some of them"):
        marked({"messages": transcript(call(a=1), call(a=2)), "tools": TOOLS}, chat_tokenizer("gpt-oss"))


def test_a_pairs_calls_are_read_alike():
    sides = [call(guest="Ann"), call(room=3)]
    row = {"prompt": CHAT[:1], "chosen": transcript(sides[0])[1:2], "rejected": transcript(sides[1])[1:2]}
    filled = Dataset.from_list([row, row | {"chosen": row["rejected"]}])[0]
    chosen, _ = Encoder(tokenizer := chat_tokenizer(), Reader("pairs")).row_samples(filled, 0)
    assert '"arguments": {"guest": "Ann"}}' in tokenizer.decode(chosen.completion.ids)
    with pytest.raises(ValueError, match="leaves them out"):
        Encoder(chat_tokenizer("plain"), Reader("pairs")).row_samples(row, 0)


def test_a_template_file_and_an_end_token(tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}:{% endfor %}", encoding="utf-8-sig")
    rows = [{"messages": CHAT}, {"text": "ox"}]
    trainer = make_sft(rows=rows, chat_template_path=str(tmp_path / "chat.jinja"), eos_token="<s>")
    shown = [trainer.processing_class.decode(entry[0].completion.id_array) for entry in trainer.source.take(0, 1)]
    assert shown == [":r:<s>s:t:<s>", "x<s>"]


@pytest.mark.parametrize("options", [{}, ONLY_TURNS], ids=str)
def test_an_image_in_a_later_turn_loses_no_earlier_reply(options):
    blocks = [{"type": "image"}, {"type": "text", "text": "s"}]
    chat = [{**each, "content": blocks} if each["role"] == "user" else each for each in CHAT]
    rows, processor = [{"messages": chat, "images": [picture(1), picture(2)]}], vision_processor()
    trainer = train_sft(vision_model(), rows, {"processing_class": processor}, **options)
    first, second = trainer.steps[0][0][0].sequences
    lead = "" if options else "s a:"
    assert [processor.tokenizer.decode(each.completion) for each in (first, second)] == [
        f"{lead}r </s>",
        f"{lead}t </s>",
    ]
    assert (second.prompt == IMAGE).sum() == 2 * (first.prompt == IMAGE).sum() > 0
    with pytest.raises(ValueError, match="would truncate its images"):
        train_sft(vision_model(), rows, {"processing_class": processor}, max_length=5)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("ox", {}, "Row 1 is a str"),
        ({"question": "ox"}, {}, r"Row 1 has only the columns \['question'\]"),
        ({"text": ""}, {}, "The text of row 1 is ''"),
        ({"text": "ox", "image": picture(1)}, {}, "Row 1 holds an image"),
        ({"messages": "ox"}, {}, "The messages of row 1 is 'ox'"),
        ({"messages": transcript({"name": "find", "arguments": "{"})}, {}, "Row 1 has the tool call"),
        ({"prompt": "ox", "completion": 3}, {}, "The completion of row 1 is 3"),
        ({"messages": CHAT}, {"completion_only_loss": True}, "which row 1 lacks"),
        ({"text": "ox"}, ONLY_TURNS, "row 1 has strings"),
        ({"messages": CHAT[:1]}, ONLY_TURNS, "Row 1 has no reply"),
        ({"messages": [CHAT[0], {"role": "assistant", "text": "r"}]}, {}, "A message of row 1 has only"),
        ({"messages": [CHAT[0], {**CHAT[1], "weight": 0.5}]}, {}, "has the 'weight' 0.5"),
        (IDS, ONLY_TURNS, "Row 1 needs 'assistant_masks'"),
        (IDS | {"labels": [5, 6, 7, -100]}, {}, "unshifted"),
        ({"input_ids": "3 4"}, {}, "The 'input_ids' of row 1"),
    ],
)
def test_a_bad_row_is_refused_before_training(row, options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        make_sft(rows=[{"prompt": CHAT[:1], "completion": CHAT[1:2]}, row], **options)
