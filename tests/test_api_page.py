"""The API reference is current and whole, and the docstrings behind it fit their code."""

import inspect
import re

from tools import api_page as page


def test_the_page_is_current():
    assert page.PAGE.read_text(encoding="utf-8") == page.api_page(), "Run `make docs`."


def test_every_public_name_has_a_docstring():
    assert [value.__name__ for value in page.public_names() if not page.docstring(value)] == []


def test_each_name_has_one_heading_and_each_link_leads_to_one():
    text = page.api_page()
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    anchors = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
    assert len(set(anchors)) == len(anchors) and set(re.findall(r"]\(#(.*?)\)", text)) <= set(anchors)
    assert {value.__name__ for value in page.public_names()} <= set(titles)


def test_docstrings_describe_only_arguments_that_exist():
    def unknown(value):
        parts = (block for heading, block in page.blocks(page.docstring(value)) if heading == "Args")
        described = {name.lstrip("*") for part in parts for names, _ in page.entries(part) for name in names}
        if not described:
            return set()
        return described - inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.keys()

    methods = [each for kind in filter(inspect.isclass, page.public_names()) for each in page.members(kind).values()]
    values = [*page.public_names(), *map(page.function_of, methods)]
    assert {value.__qualname__: unknown(value) for value in values if unknown(value)} == {}


def test_a_docstring_becomes_markdown_that_shows_its_text():
    text = "A <b>\nor *c* in `<d>`.\n\n    x → y\n\nArgs:\n    e, f: See\n        docs/kto.md: all of it.\n    g: _H."
    assert list(page.markdown(text)) == [
        r"A \<b> or \*c\* in `<d>`.",
        "```text\nx → y\n```",
        "Arguments:\n\n- `e`, `f`: See [kto.md](kto.md): all of it.\n- `g`: \\_H.",
    ]
