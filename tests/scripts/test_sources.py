import json
from pathlib import Path

import pytest

from umbel.scripts.arguments import KTOArguments, RunArguments
from umbel.scripts.sources import load_datasets


def message(role, content):
    return {"role": role, "content": content}


def write(path, *rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("column", ["question", "prompt"])
def test_a_data_set_with_splits(streams, column):
    for split in ("train", "test"):  # a folder loads as the hub's do
        write(f"set/{split}.jsonl", {column: split, "answer": "007"})
    options = {"prompt_column": column, "solution_column": "answer", "system_prompt": "be brief"}
    found = load_datasets(RunArguments("set", dataset_streaming=streams, **options), evaluates=True)
    assert [list(rows) for rows in found] == [
        [{"prompt": [message("system", "be brief"), message("user", split)], "solution": "007"}]
        for split in ("train", "test")
    ]


def test_files_for_training_and_evaluation():
    write("held.jsonl", {"question": "say owl"})
    train, held = load_datasets(
        RunArguments("prompts.csv", eval_dataset_name="held.jsonl", prompt_column="question"), False
    )
    assert (train[1], held) == ({"prompt": "say yak", "Answer": "007"}, [{"prompt": "say owl"}])


def test_feedback_as_a_chat():
    train, _ = load_datasets(
        KTOArguments("feedback.csv", as_chat=True, completion_column="reply", label_column="good"), False
    )
    assert train[1] == {
        "prompt": [message("user", "say yak")],
        "completion": "owl",
        "label": "false",
    }


@pytest.mark.parametrize(
    ("options", "evaluates", "cause"),
    [
        ({}, True, "--eval_dataset_name"),
        ({"dataset_config": "main"}, False, "`dataset_config` applies to no dataset"),
        ({"dataset_streaming": True}, False, "`dataset_streaming` applies to no dataset"),
        ({"system_prompt": "b"}, False, "Row 0 has a system message of its own"),
        ({"as_chat": True}, False, "Row 1 has no prompt"),
    ],
)
def test_options_that_cannot_be_honoured(options, evaluates, cause):
    write("chats.jsonl", {"prompt": [message("system", "a")]}, {"question": "q"})
    with pytest.raises(ValueError, match=cause):
        load_datasets(RunArguments("chats.jsonl", **options), evaluates)
