"""A save never mixes two models and never loses a file, wherever it is interrupted."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel.saving.folder import replacing_model

FULL = ("config.json", "model.safetensors", "tokenizer.json")
SHARDED = ("config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "tokenizer.json")


class Killed(BaseException):
    pass


def save(folder, names, text, writer):
    with replacing_model(folder, writer) as new:
        for name in names:
            (new / name).write_text(f"{text} {name}")


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file() and path.name[0] != "_"}


def model(names, text):
    return {name: f"{text} {name}" for name in names}


@given(st.sampled_from([FULL, SHARDED, ADAPTER]), st.sampled_from([FULL, SHARDED, ADAPTER]), st.integers(0, 12))
def test_a_kill_at_any_rename_loses_nothing_and_mixes_nothing(tmp_path_factory, first, second, moment):
    folder, replace, count = tmp_path_factory.mktemp("run"), os.replace, itertools.count()
    save(folder, first, "old", "one")

    def dying(*arguments):  # once it is killed, it does nothing more
        if next(count) >= moment:
            raise Killed
        replace(*arguments)

    with pytest.MonkeyPatch.context() as patched, suppress(Killed):
        patched.setattr(Path, "replace", lambda source, target: dying(source, target) or Path(target))
        save(folder, second, "new", "two")
    left = contents(folder)
    assert left in (model(first, "old"), model(second, "new")) or not any("config" in name for name in left)

    save(folder, second, "new", "three")
    assert contents(folder) == model(second, "new")
    assert [contents(each) for each in (folder / "_earlier").iterdir()] == [model(first, "old")]
    assert not (folder / "_saving").exists()


def test_a_writer_replaces_only_its_own_untouched_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save(tmp_path, SHARDED, "first", "one")
    save(tmp_path, FULL, "second", "one")
    assert contents(tmp_path) == model(FULL, "second") | {"notes.txt": "mine"} and not (tmp_path / "_earlier").exists()

    (tmp_path / "config.json").write_text("edited")
    save(tmp_path, FULL, "third", "one")
    (earlier,) = (tmp_path / "_earlier").iterdir()
    assert contents(earlier) == model(FULL, "second") | {"config.json": "edited"}


def test_a_file_that_only_shares_a_name_is_kept(tmp_path):
    (tmp_path / "config.json").write_text("my experiment")
    save(tmp_path, FULL, "new", "one")
    assert [contents(each) for each in (tmp_path / "_earlier").iterdir()] == [{"config.json": "my experiment"}]


def test_a_full_disk_is_named_and_leaves_the_earlier_model(tmp_path):
    save(tmp_path, FULL, "old", "one")
    with pytest.raises(OSError, match="the disk is full"), replacing_model(tmp_path, "one") as new:
        (new / "model.safetensors").write_text("ha")
        raise RuntimeError("[enforce fail at inline_container.cc:672] . unexpected pos 704 vs 598")
    assert contents(tmp_path) == model(FULL, "old") and not (tmp_path / "_saving").exists()
