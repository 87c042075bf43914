import csv
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.vision import chat, picture
from umbel.data import Columns, read_rows
from umbel.data.images import column_images, read_image
from umbel.data.reader import Reader

ROWS = [
    {"prompt": "Café; 3, or 4?", "solution": "007", "label": "false"},
    {"prompt": 'Say "no"\nand go', "solution": "NA", "label": " 1"},
]


def table(rows=ROWS, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(tmp_path / name, columns)

    return read


SAVINGS = {
    "clean": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank-lines": lambda text: f"\n \n{text}\n\n",
    "no-last-newline": str.rstrip,
    "capitals-and-spaces": lambda text: text.replace("prompt", " Prompt ").replace("label", "LABEL"),
}
CLEAN = {"a.csv": table(), "a.TSV": table(delimiter="\t"), "a.jsonl": lines(), "a.json": json.dumps(ROWS, indent=1)}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", CLEAN)
def test_however_a_file_was_saved(read, name, saving):
    assert read(name, SAVINGS[saving](CLEAN[name])) == ROWS


LAYOUTS = {
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "excel-hint.csv": "sep=:\n" + table(delimiter=":"),
    "rows-of-commas.csv": f",,\n{table()},,\n",
    "titled.csv": "My rows,,\n,,\n" + table(),
    "titled.tsv": "Exported on May 3, 2024\n\n" + table(delimiter="\t"),
    "versioned.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "index.csv": table([{"": str(number), **row} for number, row in enumerate(ROWS)]),
    "margin.csv": table([{**row, "": ""} for row in ROWS]),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "joined.jsonl": f"\ufeff{lines(ROWS[:1])}\ufeff{lines(ROWS[1:])}",
    "lines.json": lines(),
    "list.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(read, name):
    assert read(name, LAYOUTS[name]) == ROWS


def test_a_lone_chat_is_a_row_and_not_a_list_of_rows(read):
    rows = [{"prompt": [{"role": "user", "content": "hi"}]}]
    assert read("a.jsonl", lines(rows)) == rows


def test_a_lone_row_with_a_list_of_objects_is_a_row(read):
    rows = [{"prompt": "hi", "tools": [{"name": "saw"}]}]
    assert read("a.jsonl", lines(rows)) == rows


@pytest.mark.parametrize("cells", [['"Hello', "there", 'bye"'], ['"Hello" in French?', '"Yes"', 'say "a" or "b"']])
def test_quotes_in_a_typed_tsv_file_are_text(read, cells):
    assert read("a.tsv", "prompt\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells)) == [
        {"prompt": cell, "label": "1"} for cell in cells
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It’s a café", "cp1252"),
        ("Сколько будет", "cp1251"),
        ("二たす二は", "shift_jis"),
        ("法国的首都", "gbk"),
        ("żółw", "cp1250"),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_text_in_a_legacy_code_page_is_refused_with_its_line(read, name, text, encoding):
    good = (table if name == "a.csv" else lines)([{"prompt": "café"}] * (2000 - (name == "a.csv")))
    with pytest.raises(ValueError, match=r"line 2001: This is not UTF-8 text.*CSV UTF-8"):
        read(name, good.encode() + lines([{"prompt": text}]).encode(encoding))


@pytest.mark.parametrize("text", ["a\\frac{1}{2}", "\fracial\textern\n\tan \rhodes", "\b\f\t"])
def test_json_that_a_program_wrote_is_not_taken_for_latex(read, text):
    assert read("a.jsonl", lines([{"prompt": text}])) == [{"prompt": text}]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "r"}},
        {"messages": [{"role": "user", "content": "q"}], "tools": [{"name": "saw"}], "images": []},
        {"input_ids": [1, 2], "labels": [1, 2]},
        {"instruction": "q", "output": "r", "history": [["a", "b"]]},
        {"text": "q", "meta": {"source": "web"}},
    ],
    ids=lambda row: " ".join(row),
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_file_of_one_row(read, name, row):
    assert read(name, json.dumps(row)) == [row]


def test_a_dotted_path_leads_into_a_column(read):
    rows = [{"prompt": "q", "Reward_Model": {"ground_truth": "3"}, "answers": '["x", "y"]', "a.b": 1}]
    columns = Columns({"solution": "reward_model.ground_truth", "label": "answers.1", "chosen": "a.b"})
    (row,) = read("a.jsonl", lines(rows), columns)
    assert (row["solution"], row["label"], row["chosen"], row["reward_model"]) == ("3", "y", 1, {"ground_truth": "3"})
    with pytest.raises(ValueError, match="line 1: The column 'Reward_Model' has no 'truth'"):
        read("a.jsonl", lines(rows), Columns({"solution": "reward_model.truth"}))


def test_alpacas_input_stays_with_an_instruction_that_is_named_as_the_prompt(read):
    rows = read("a.csv", "instruction,input\nAdd.,1 2\nGreet.,\n", Columns({"prompt": "instruction"}))
    assert [row["prompt"] for row in rows] == ["Add.\n1 2", "Greet."] and Reader().read(rows[0], 0).ignored == []


@pytest.mark.parametrize("content", [table().encode("utf-16")[:-1], bytes(range(256))])
def test_what_is_not_whole_text_is_refused(read, content):
    with pytest.raises(ValueError, match="Save it again as UTF-8"):
        read("a.csv", content)


@pytest.mark.parametrize(
    ("name", "content", "cells"),
    [
        ("a.tsv", 'prompt\n"one\ntwo"\n"3\n4"\n', [["one\ntwo"], ["3\n4"]]),
        ("a.tsv", 'prompt\n"Hello" in French?\nb\n', [['"Hello" in French?'], ["b"]]),
        ("a.tsv", 'prompt\tlabel\n"a\t1\nb\t2\t\nc"\t3', [['"a', "1"], ["b", "2"], ['c"', "3"]]),
        ("a.tsv", "prompt\tanswer, short\na, b\tc\n", [["a, b", "c"]]),
        ("a.csv", "prompt;solution;price, EUR\nq;1;2,5\n", [["q", "1", "2,5"]]),
        ("a.csv", "question,answer\na,b\nc,solution\n", [["a", "b"], ["c", "solution"]]),
    ],
)
def test_tables_that_could_be_read_in_two_ways(read, name, content, cells):
    assert [list(row.values()) for row in read(name, content)] == cells


def test_very_many_columns(read):
    row = {"prompt": "a"} | {f"c{number}": "1" for number in range(100_000)}
    assert read("a.csv", table([row])) == [row]


def test_a_long_cell(read):
    assert read("a.csv", "prompt\n" + "a" * 200_000) == [{"prompt": "a" * 200_000}]


FAULTS = [
    ("a.csv", 'prompt,label\n"a\nb",1\nc, d,1\n', "a.csv, line 4: The row has 3 cells.*names 2.*quotes"),
    ("a.csv", "sep=,\nprompt,label\na\n", "line 3: The row has 1 cells, but the header on line 2"),
    ("a.csv", "My rows,\nquestion,answer\na,1\n", "line 2: .*'My rows'.*Put the header first"),
    ("a.json", json.dumps({"prompt": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}), "one object of columns"),
    ("a.json", json.dumps({"prompt": ["a", "b"], "label": [1, 0]}), "one object of columns"),
    ("a.json", json.dumps({"columns": ["prompt"], "index": [0], "data": [["a"]]}), "orient='records'"),
    ("a.json", json.dumps({"label": "v1", "data": ROWS}), "Save a list of rows"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"splits or numbered rows, \['train', 'test'\]"),
    ("a.jsonl", '{"prompt": "a"}\n{"prompt": "\\frac{1}{2}"}', r"line 2: JSON reads \\frac as a control character"),
    ("a.json", '[{"prompt": "2 \\times 3"}]', "line 1: .*Write each backslash twice"),
    ("a.jsonl", '{"prompt": "\\sqrt{2}"}', "line 1: .*Write each backslash twice"),
    ("a.csv", "prompt,price\na,1\nb,2\nTotal,3\n", "line 4: This looks like a row of totals"),
    ("a.csv", b"PK\x03\x04\x14\xff", "is an Excel workbook"),
    pytest.param("a.json", "[" * 100_000, "line 1: .*nested too deeply", id="nested-thousands-deep"),
    ("a.csv", 'prompt,label\na,1\n"b,1\nc,0\n', "line 3: A cell opens with a double quote"),
    ("a.csv", "prompt,prompt\na,b\n", "line 1: Two columns are named 'prompt'"),
    ("a.csv", "prompt,Prompt\na,b\n", "Two of the columns .* read as 'prompt'"),
    ("a.csv", "prompt,label\n", "holds no rows"),
    ("a.jsonl", "", "holds no rows"),
    ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}\n', "line 3: .*not valid JSON"),
    ("a.jsonl", '{"prompt": "a"}\n"b"\n', "line 2: 'b' is not a row"),
    ("a.json", '[{"prompt": "a"}, 7]', "item 2 of the list: 7 is not a row"),
    ("a.parquet", "prompt\na\n", "not a .parquet file"),
    ("a.xlsx", "", r"Save it as one of \.jsonl"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS)
def test_a_fault_names_its_place_and_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="no data file"):
        read_rows(tmp_path / "a.csv")


def test_named_columns_take_the_place_of_any_others(read):
    columns = Columns({"prompt": "question", "solution": "answer"}, expected=["unit"])
    rows = read("a.csv", "Question,solution,answer,Unit,Note\nq,working,3,cm,n\n", columns)
    assert rows == [{"prompt": "q", "solution": "3", "unit": "cm", "Note": "n"}]
    swap = Columns({"chosen": "rejected", "rejected": "chosen"})
    assert read("a.csv", "chosen,rejected\na,b\n", swap) == [{"chosen": "b", "rejected": "a"}]
    with pytest.raises(ValueError, match=r"line 2: There is no column 'answer' .* only \['question'\]"):
        read("a.jsonl", '{"question": "q", "answer": "3"}\n{"question": "q"}', columns)


# In a table, a carriage return is a line ending like any other.
CELLS = st.text(st.sampled_from(",;\t|\"'\n 0") | st.characters(codec="utf-8", exclude_characters="\r"), max_size=12)


@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": CELLS.filter(str.strip), "solution": CELLS}), min_size=1),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_any_rows_survive_every_format(tmp_path_factory, rows, encoding, newline):
    folder = tmp_path_factory.mktemp("rows")
    texts = {"a.csv": table(rows), "b.csv": table(rows, ";"), "a.tsv": table(rows, "\t"), "a.jsonl": lines(rows)}
    for name, text in (texts | {"a.json": json.dumps(rows)}).items():
        (folder / name).write_text(text, encoding=encoding, newline=newline)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    assert [read_rows(path) for path in folder.iterdir()] == [rows] * 6


@pytest.fixture
def pictures(tmp_path):
    """Their paths in full. The files lie beside the data, which is not in the current folder."""
    (tmp_path / "pics").mkdir()
    for name in ("a.png", "b c.JPG"):
        picture(1).save(tmp_path / "pics" / name)
    return str(tmp_path / "pics/a.png"), str(tmp_path / "pics/b c.JPG")


@pytest.mark.parametrize("cell", ["pics/a.png", r"pics\a.png", r".\pics\a.png", " ./pics/a.png ", '"pics/a.png"', "{}"])
@pytest.mark.parametrize("name", ["image", " Image", "IMAGE"])
def test_an_images_path_leads_from_the_files_folder(read, pictures, name, cell):
    rows = [{"prompt": "text", name: ""}, {"prompt": "what", name: cell.format(pictures[0])}]
    expected = [{"prompt": "text", "image": None}, {"prompt": "what", "image": pictures[0]}]
    assert read("a.csv", table(rows)) == read("a.jsonl", lines(rows)) == expected


def test_lists_of_images(read, pictures):
    both = ["pics/a.png", r"pics\b c.JPG"]
    rows = [{"prompt": "p", "Images": cell} for cell in (json.dumps(both), repr(both), both[0], "", "[]")]
    expected = [list(pictures), list(pictures), [pictures[0]], [], []]
    assert [row["images"] for row in read("a.tsv", table(rows, "\t"))] == expected
    assert read("a.json", json.dumps([{"prompt": "p", "images": both}]))[0]["images"] == list(pictures)


@pytest.mark.parametrize("key", ["image", "path", "url"])
def test_a_path_in_a_prompts_block(read, pictures, key):
    text = {"type": "text", "text": "pics/a.png"}
    rows = read("a.jsonl", lines([{"Prompt": chat([{"type": "image", key: "pics/a.png"}, text])}]))
    assert rows == [{"prompt": chat([{"type": "image", key: pictures[0]}, text])}]


def test_images_in_parquet_as_datasets_writes_them(tmp_path, pictures):
    cells = [picture(2), None, {"bytes": None, "path": "pics/a.png"}]
    features = datasets.Features(Image=datasets.Image(), images=datasets.List(datasets.Image()))
    stored = datasets.Dataset.from_dict({"Image": cells, "images": [None, [picture(3)], []]}, features)
    pyarrow.parquet.write_table(stored.data.table, tmp_path / "a.parquet")
    found = [[read_image(each, 0, 10**6) for each in column_images(row)] for row in read_rows(tmp_path / "a.parquet")]
    assert found == [[picture(2)], [picture(3)], [picture(1)]]


def test_another_column_as_the_image(read, pictures):
    rows = [{"prompt": "p", "Photo": "pics/a.png", "image": "other.png"}, {"prompt": "text"}]
    columns = Columns({"image": "photo"})
    assert read("a.jsonl", lines(rows), columns) == [{"prompt": "p", "image": pictures[0]}, {"prompt": "text"}]
    with pytest.raises(ValueError, match=r"no column 'photo' to take the image from, only \['prompt'\]"):
        read("a.jsonl", lines(rows[1:]), columns)


def test_a_text_column_named_image_stays_as_it_is(read, caplog):
    rows = [{"prompt": "p", "Image": "python:3.11", "IMAGES": "[two]"}]
    assert read("a.csv", table(rows)) == rows
    rows = [{"prompt": "p", "Image": "cat.png"}]
    assert read("a.csv", table(rows), Columns(expected=["Image"])) == rows and not caplog.text
    assert read("a.csv", table(rows), Columns(finds_images=False)) == rows and "reads no images" in caplog.text


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("a.png", "'a.png' is missing. Give its path from the data file's folder"),
        (r"C:\pics\a.png", "on a Windows drive"),
        ("pics\b c.JPG", "one backslash begins an escape"),
        ("pics/a.png; pics/b c.JPG", "several as a JSON list"),
        ("[pics/a.png]", "is not a JSON list"),
    ],
)
def test_a_bad_image_cell_names_its_line(read, pictures, cell, cause):
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: .*{cause}"):
        read("a.jsonl", lines([{"prompt": "text"}, {"prompt": "p", "Image": cell}]))


def test_two_columns_for_one_image(read, pictures):
    with pytest.raises(ValueError, match=r"line 2: Two of the columns \['image', 'Image'\]"):
        read("a.csv", "prompt,image,Image\np,pics/a.png,pics/a.png\n")
