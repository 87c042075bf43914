"""Finding the models that a run has saved."""

from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from umbel.report.record import read_latest_record, read_record
from umbel.saving.folder import holds_model
from umbel.trainers.checkpoints.folder import MANIFEST_FILE, RunFolder, fault_of


def saved_models(name: str) -> tuple[dict[str, int | None], list[str]]:
    """Return the step of each checkpoint of a run and then of its final model, and a note on each that is skipped."""
    run = Path(name)
    latest = read_latest_record(run)
    steps: dict[str, int | None] = {}
    notes = []
    for folder in [*RunFolder(run).checkpoints(), *[run] * holds_model(run)]:
        fault = None if folder == run else _fault(folder)
        record = None if fault else read_record(folder)
        if record and latest and record["id"] != latest["id"]:
            fault = "another run saved it"
        if fault:
            notes.append(f"Skipping the model in {folder}, because {fault}.")
        elif folder == run:
            steps[name] = record["step"] if record else None
        else:
            steps[str(folder)] = int(folder.name.rpartition("-")[2])
    if not steps.keys() - {name}:
        message = (
            f"`--all_checkpoints` found no complete checkpoint in {name}. Pass the `output_dir` of a run as "
            "`--model_name_or_path`, or remove the flag."
        )
        raise ValueError("\n".join([message, *notes]))
    return steps, notes


def _fault(folder: Path) -> str | None:
    # `save_only_model` writes no manifest. Trainer's state is the last file of any save, so it marks completion.
    is_model_only = (folder / TRAINER_STATE_NAME).exists() and not (folder / MANIFEST_FILE).exists()
    fault = None if is_model_only else fault_of(folder)
    return fault or (None if holds_model(folder) else "it has no weights that `from_pretrained` can load")
