"""Selecting the files to upload to the Hub. A public repository gets no dataset rows and no local paths."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from umbel.report.files import METRICS_FILE, STARTS_FILE
from umbel.report.record import RECORD_FILE, public_record, without_paths
from umbel.saving.folder import ARGS_FILE, CARD_FILE, has_users_card, model_files

_LOGS = (METRICS_FILE, STARTS_FILE, "train_results.json", "eval_results.json", "all_results.json")


def stage_upload(model: Path, run: Path, is_private: bool) -> Path:
    """Return a new folder with a snapshot of the files to upload, so that training can continue during the upload.

    Args:
        model: The folder that the model was saved in, which is `run` itself or one of its checkpoints.
        run: The run's `output_dir`. A private repository gets all its files, and a public one only the metrics.
    """
    sources = {name: run / name for name in (_visible_files(run) if is_private else _LOGS) if (run / name).is_file()}
    if model != run:
        sources = {name: path for name, path in sources.items() if name not in model_files(run)}
    sources |= {name: model / name for name in model_files(model) if is_private or name != ARGS_FILE}
    if has_users_card(run):
        sources[CARD_FILE] = run / CARD_FILE
    staged = Path(tempfile.mkdtemp(prefix="_upload-", dir=run))
    for name, source in sources.items():
        (target := staged / name).parent.mkdir(parents=True, exist_ok=True)
        if not is_private and (source.name == RECORD_FILE or source.name.endswith("config.json")):
            target.write_text(_public_json(source), encoding="utf-8")
        elif source.suffix == ".safetensors":
            _link(source, target)
        else:
            shutil.copyfile(source, target)
    return staged


def _public_json(path: Path) -> str:
    document = json.loads(path.read_bytes())
    if path.name == RECORD_FILE:
        return json.dumps(public_record(document), indent=1)
    paths = {name: each for name, each in document.items() if name.endswith(("name_or_path", "_file", "cache_dir"))}
    return json.dumps(document | without_paths(paths), indent=2)


def _visible_files(run: Path) -> list[str]:
    tops = [path for path in run.iterdir() if not path.name.startswith(("_", ".", "checkpoint-"))]
    names = (path.relative_to(run).as_posix() for top in tops for path in (top, *top.rglob("*")))
    return [name for name in names if "/." not in name]


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, target)
