"""Images in the data of commands and mixtures."""

import json
from contextlib import contextmanager
from pathlib import Path

import datasets
import pytest
from huggingface_hub.utils import filter_repo_objects
from PIL import ImageFile

from tests.report.runs import page_data
from tests.scripts.test_runs import SMALL, weights
from tests.support.vision import chat, picture, vision_model, vision_processor
from umbel import DatasetMixtureConfig, get_dataset
from umbel.cli import main
from umbel.data.images import column_images, read_image
from umbel.data.rows import all_rows
from umbel.report import read_completions
from umbel.scripts.arguments import RunArguments
from umbel.scripts.sources import load_datasets

TABLE = "Prompt,Image\nwhat,pics/1.png\nwhat,pics\\2.png\nsay yak,\nwho,pics/1.png\n"
PICTURES = [[picture(1)], [picture(2)], [], [picture(1)]]
SAMPLING = "--max_completion_length 4 --num_generations 2 --per_device_train_batch_size 8 --logging_steps 1"
REWARDED = f"{SAMPLING} --reward_funcs scores.py:spread --log_completions"


@pytest.fixture(autouse=True)
def data(workspace):
    Path("data/pics").mkdir(parents=True)
    Path("data/train.csv").write_text(TABLE)
    Path("table").mkdir()
    Path("table/train.csv").write_text(TABLE.replace("pics", "../data/pics"))
    for seed in (1, 2):
        picture(seed).save(f"data/pics/{seed}.png")
    embedded = {"prompt": ["what", "what", "say yak", "who"], "Image": [picture(1), picture(2), None, picture(1)]}
    datasets.Dataset.from_dict(embedded).to_parquet("embedded/train.parquet")


def run(command, flags):
    for seed, name in enumerate(["seer", "seer-teacher"]):
        for part in (vision_model(seed=seed), vision_processor()):
            part.save_pretrained(name)
    main([command, *f"{SMALL} --model_name_or_path seer {flags}".split()])


def pushed(folder):
    names = [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")]
    return filter_repo_objects(names, ignore_patterns=["_*"])  # as Trainer's `push_to_hub` gives them


def pictures_of(rows):
    return [[read_image(each, 0, 10**6) for each in column_images(row)] for row in all_rows(rows)]


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("grpo", f"{REWARDED} --dataset_name data/train.csv"),
        ("grpo", f"{REWARDED} --dataset_name embedded --dataset_streaming"),
        ("kto", f"{REWARDED} --dataset_name embedded/train.parquet"),
        ("minillm", f"{SAMPLING} --log_completions --dataset_name table --teacher_model_name_or_path seer-teacher"),
    ],
)
def test_a_command_trains_on_pictures_and_reports_them(command, flags):
    run(command, flags)
    logged = {line["row"]: (line["prompt"], len(line["images"])) for line in read_completions("out")}
    assert logged == {0: ("u:[image]what a:", 1), 1: logged[0], 2: ("u:say yak a:", 0), 3: ("u:[image]who a:", 1)}
    assert len(list(Path("out/_completions/images").iterdir())) == 2 and page_data(Path("out"))["thumbnails"][0]
    assert not [name for name in pushed("out") if name.endswith(".jpg")]
    assert "AutoProcessor" in Path("out/README.md").read_text()


def test_kto_on_a_table_of_labelled_pictures():
    Path("data/labels.csv").write_text("prompt,photo,completion,label\n" + "what,pics/1.png,ox,1\nwhat,,yak,0\n" * 2)
    run("kto", "--dataset_name data/labels.csv --image_column photo")
    assert not weights("out").equal(weights("seer"))


def test_a_text_model_leaves_the_column_alone(caplog):
    run("grpo", f"{REWARDED} --dataset_name data/train.csv --model_name_or_path model")
    assert {line["columns"]["Image"] for line in read_completions("out")} == {"pics/1.png", "pics\\2.png", ""}
    assert "reads no images" in caplog.text
    with pytest.raises(SystemExit, match="takes text only"):
        run("grpo", f"{REWARDED} --dataset_name data/train.csv --model_name_or_path model --image_column Image")


@contextmanager
def no_decoding():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("An image was decoded."))
        yield


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("source", [None, "image"])
@pytest.mark.parametrize("name", ["table", "embedded"])
def test_a_data_set_is_loaded_without_decoding(name, source, streams):
    with no_decoding():
        rows, _ = load_datasets(RunArguments(name, dataset_streaming=streams, image_column=source), False)
        assert [row["prompt"] for row in all_rows(rows)] == list(map(chat, ["what", "what", "say yak", "who"]))
    assert pictures_of(rows) == PICTURES


@pytest.mark.parametrize("streams", [False, True])
def test_a_folder_of_pictures_with_metadata(streams):
    Path("data/pics/metadata.csv").write_text("file_name,question\n1.png,what\n2.png,who\n")
    rows, _ = load_datasets(RunArguments("data/pics", prompt_column="question", dataset_streaming=streams), False)
    assert ([row["prompt"] for row in rows], pictures_of(rows)) == ([chat("what"), chat("who")], PICTURES[:2])


def test_a_large_picture_in_a_data_set_is_refused_by_its_row():
    with pytest.raises(SystemExit, match="row 0 has 24 × 16 pixels"):
        run("grpo", f"{REWARDED} --dataset_name embedded --max_image_pixels 100")


def test_text_to_train_on_is_a_chat_if_the_evaluation_has_pictures():
    train, _ = load_datasets(RunArguments("feedback.csv", eval_dataset_name="data/train.csv"), True)
    assert train[0]["prompt"] == chat("say ox")


@pytest.mark.parametrize("streams", [False, True])
def test_a_mixture_of_paths_and_embedded_pictures(streams):
    Path("data/rows.jsonl").write_text(json.dumps({"prompt": "which", "images": ["pics/2.png", "pics/1.png"]}))
    parts = [{"path": "table"}, {"path": "embedded"}, {"path": "json", "data_files": "data/rows.jsonl"}]
    with no_decoding():
        rows = get_dataset(DatasetMixtureConfig(parts, streaming=streams))["train"]
        assert len(list(all_rows(rows))) == 9
    assert next(iter(rows))["image"].size == (24, 16)  # a script of one's own gets PIL images
    assert pictures_of(rows) == [*PICTURES, *PICTURES, [picture(2), picture(1)]]


@pytest.mark.parametrize("streams", [False, True])
def test_other_columns_of_pictures_stay_pictures(streams):
    columns = {"prompt": ["what"], "Image": [picture(1)], "mask": [picture(2)]}
    datasets.Dataset.from_dict(columns).to_parquet("masked/train.parquet")
    mixed = get_dataset(DatasetMixtureConfig([{"path": "masked", "columns": list(columns)}], streaming=streams))
    loaded, _ = load_datasets(RunArguments("masked", dataset_streaming=streams), False)
    assert [row["mask"].tobytes() for rows in (mixed["train"], loaded) for row in rows] == [picture(2).tobytes()] * 2


def test_a_mixture_finds_the_paths_in_blocks_and_names_a_missing_one():
    mixture = DatasetMixtureConfig([{"path": "json", "data_files": "data/rows.jsonl"}])
    Path("data/rows.jsonl").write_text(json.dumps({"prompt": chat([{"type": "image", "image": "pics/2.png"}])}))
    [row] = get_dataset(mixture)["train"]
    assert row["prompt"][0]["content"][0]["image"] == str(Path("data/pics/2.png").absolute())
    Path("data/pics/2.png").unlink()
    with pytest.raises(ValueError, match=r"row 0: The image 'pics/2.png' is missing"):
        get_dataset(mixture)
