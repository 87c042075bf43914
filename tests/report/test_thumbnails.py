"""Which thumbnails a page is given."""

import base64
import shutil
from pathlib import Path

from tests.report.runs import completion, page_data, started, thumbnail
from umbel.report import thumbnails
from umbel.report.thumbnails import THUMBNAILS_FOLDER


def on_the_page(run, *steps):
    writer = started(run)
    writer.metrics(1, {})
    for step, names in enumerate(steps, start=1):
        writer.completions(step, "train", [completion(images=names)])
    return page_data(run)["thumbnails"][0]


def test_format_2_makes_a_page_that_holds_its_thumbnail(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("run_format_2"), tmp_path / "run")
    [path], [held] = (run / THUMBNAILS_FOLDER).iterdir(), page_data(run)["thumbnails"]
    assert held == {path.name: "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()}


def test_no_name_or_link_leads_out_of_the_run(tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    own, private = thumbnail(run, 0), other / THUMBNAILS_FOLDER / thumbnail(other, 255)
    (run / THUMBNAILS_FOLDER / private.name).symlink_to(private)
    names = [own, private.name, str(private), f"../../../{private.relative_to(tmp_path)}", "\0", 7, ["x"]]
    assert list(on_the_page(run, names)) == [own]

    (tmp_path / "linked/_completions").mkdir(parents=True)
    (tmp_path / "linked" / THUMBNAILS_FOLDER).symlink_to(private.parent)
    assert on_the_page(tmp_path / "linked", [private.name]) == {}


def test_what_is_missing_or_no_thumbnail_is_left_out(tmp_path):
    names = [thumbnail(tmp_path, shade) for shade in range(4)]
    missing, text, huge, _ = (tmp_path / THUMBNAILS_FOLDER / name for name in names)
    missing.unlink()
    text.write_text("words")
    huge.write_bytes(huge.read_bytes() + bytes(2**20))
    assert list(on_the_page(tmp_path, names)) == names[3:]


def test_of_too_many_the_latest_are_kept(tmp_path, monkeypatch):
    names = [thumbnail(tmp_path, shade) for shade in range(5)]
    sizes = list(map(len, on_the_page(tmp_path, names).values()))
    monkeypatch.setattr(thumbnails, "_BUDGET", 2 * max(sizes))
    assert set(on_the_page(tmp_path, *([name] for name in names))) == set(names[3:])
