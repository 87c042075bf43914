import json
from pathlib import Path

import pytest

from umbel import DatasetMixtureConfig, TrlParser, get_dataset
from umbel.data import Columns
from umbel.scripts.mixture import load_mixture


@pytest.fixture(autouse=True)
def folders(workspace):
    for name, first in (("low", 0), ("high", 100)):
        Path(name).mkdir()
        Path(name, "train.jsonl").write_text("".join(json.dumps({"a": first + n, "b": 0}) + "\n" for n in range(10)))


def test_a_mixture_from_yaml_holds_the_same_rows_out_each_time():
    Path("run.yaml").write_text(
        "datasets:\n- {path: low, columns: [a]}\n- {path: high, columns: [a]}\ntest_split_size: 0.2"
    )
    (config,) = TrlParser(DatasetMixtureConfig).parse_args_and_config(["--config", "run.yaml"])
    splits, again = get_dataset(config), get_dataset(config)
    assert (splits["train"].column_names, len(splits["test"])) == (["a"], 4)
    assert sorted([*splits["train"]["a"], *again["test"]["a"]]) == [*range(10), *range(100, 110)]


def test_fractions_and_streams():
    weighted = DatasetMixtureConfig([{"path": "low", "fraction": 0.75}, {"path": "high", "fraction": 0.25}])
    assert list(get_dataset(weighted)["train"]["a"]) == [*range(10), 100, 101, 102]
    streamed = get_dataset(DatasetMixtureConfig([{"path": "low"}, {"path": "high"}], streaming=True))["train"]
    assert [row["a"] for row in streamed] == [*range(10), *range(100, 110)]


@pytest.mark.parametrize("streaming", [False, True])
def test_each_dataset_gets_its_name_in_the_mixture_column(streaming):
    rows = load_mixture(DatasetMixtureConfig(["low", "high/train.jsonl"], streaming), Columns(), "source")["train"]
    assert [row["source"] for row in rows] == ["low"] * 10 + ["train"] * 10
    paths = ["low/train.jsonl", "high/train.jsonl"]
    rows = load_mixture(DatasetMixtureConfig(paths, streaming), Columns(), "source")["train"]
    assert {row["source"] for row in rows} == set(paths)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "lists none"),
        ({"datasets": [{"path": "low", "fraction": 1}, {"path": "high"}]}, "Give every dataset"),
        ({"datasets": [{"path": "low"}], "streaming": True, "test_split_size": 0.1}, "A stream has no length"),
    ],
)
def test_mistakes(config, message):
    with pytest.raises(ValueError, match=message):
        get_dataset(DatasetMixtureConfig(**config))
