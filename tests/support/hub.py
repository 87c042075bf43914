"""Stand-ins for the services that a run sends files and metrics to. They keep all that they get."""

from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace


class Hub:
    def __init__(self, monkeypatch, is_private=None):
        self.files, self.is_private = {}, is_private
        monkeypatch.setattr("transformers.trainer.hf_api", lambda: self)

    def create_repo(self, name, private=None, **_):
        self.is_private = bool(private) if self.is_private is None else self.is_private
        return SimpleNamespace(repo_id=f"me/{name}")

    def repo_info(self, *_, **__):
        return SimpleNamespace(private=self.is_private)

    def upload_folder(self, folder_path, path_in_repo="", run_as_future=False, **_):
        for path in filter(Path.is_file, Path(folder_path).rglob("*")):
            self.files[Path(path_in_repo, path.relative_to(folder_path)).as_posix()] = path.read_bytes()
        (done := Future()).set_result(None)
        return done if run_as_future else None

    def holding(self, text):
        return sorted(name for name, content in self.files.items() if str(text).encode() in content)
