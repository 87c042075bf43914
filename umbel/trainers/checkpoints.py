"""Finding the checkpoint to resume from."""

import json
import logging
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

logger = logging.getLogger(__name__)


def last_whole_checkpoint(output_dir: Path) -> Path | None:
    """Trainer writes its own state last, so a checkpoint in which that cannot be read was cut short."""
    folders = {folder.name.rpartition("-")[2]: folder for folder in output_dir.glob(f"{PREFIX_CHECKPOINT_DIR}-*")}
    for step in sorted(filter(str.isdecimal, folders), key=int, reverse=True):
        try:
            json.loads((folders[step] / TRAINER_STATE_NAME).read_bytes())
        except (OSError, ValueError):
            logger.warning("Passing over %s, which was not saved to the end.", folders[step])
        else:
            return folders[step]
    return None
