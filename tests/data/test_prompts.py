import pytest

from tests.support.models import BOS, tiny_tokenizer
from umbel.data.encoder import Encoder

USER = {"role": "user", "content": "hi"}


def encoded(prompt, **options):
    tokenizer = tiny_tokenizer(adds_bos=True)
    return tokenizer.decode(Encoder(tokenizer, **options).encode({"prompt": prompt}, 0).ids)


def test_every_form_of_prompt_has_one_bos():
    assert encoded("hi") == encoded("<s>hi") == "<s>hi"
    assert encoded([USER]) == "<s>u:hi a:"


def test_template_options_and_a_reply_that_is_already_begun():
    assert encoded([USER], template_options={"opening": "well"}) == "<s>u:hi a:well"
    assert encoded([USER, {"role": "assistant", "content": "so"}]).rstrip() == "<s>u:hi a:so"


def test_long_prompts_keep_their_end_and_are_counted():
    encoder = Encoder(tiny_tokenizer(adds_bos=True), room=4, max_length=3)
    with pytest.warns(UserWarning, match="row 1 has 6 tokens") as warned:
        prompts = [encoder.encode({"prompt": text}, index) for index, text in enumerate(["x", "cdefg", "hijkl"])]
    assert [prompt.ids for prompt in prompts] == [(BOS, 26), (7, 8, 9), (12, 13, 14)]
    assert (encoder.cut, len(warned)) == (2, 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "x"}, r"Row 1 has no 'prompt' column, only \['question'\]"),
        ("x", "Row 1 is a str"),
        ({"prompt": ""}, "row 1 is empty"),
        ({"prompt": None}, "row 1 is empty"),
        ({"prompt": []}, "row 1 is empty"),
        ({"prompt": "?!"}, "row 1 is empty once tokenized"),
        ({"prompt": [1, 2]}, "must be a string, or a list of messages"),
        ({"prompt": "x", "image": b"png"}, "text only"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "text only"),
        ({"prompt": "x" * 21}, "row 1 has at least 21 tokens, but the model's context leaves 20"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        Encoder(tiny_tokenizer(), room=20).check([{"prompt": "fine"}, row])


def test_a_chat_without_a_template_names_the_remedy():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="give prompts as strings"):
        Encoder(tokenizer).check([{"prompt": [USER]}])
