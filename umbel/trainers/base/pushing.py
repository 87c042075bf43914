"""Uploading to the Hub. This replaces Trainer's upload, which would send everything in `output_dir`."""

import logging
import shutil
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from transformers import Trainer, trainer
from transformers.utils import PushInProgress

from umbel.saving.hub import stage_upload

logger = logging.getLogger(__name__)

# These files of an earlier upload are deleted, or they could be loaded in place of the new weights.
_STALE = ["model*.safetensors*", "adapter_model.safetensors", "adapter_config.json"]


class PushingTrainer(Trainer):
    """The part of `BaseTrainer` that uploads models and checkpoints."""

    hub_model_id: str | None
    push_in_progress: PushInProgress | None
    _is_just_saved = False

    def init_hf_repo(self, token: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().init_hf_repo(token, *args, **kwargs)
        # `hub_private_repo` does not change a repository that already exists.
        if self._uploads_checkpoints and self.is_world_process_zero() and self._is_private(token) is False:
            raise ValueError(
                f"{self.hub_model_id} is public, and this `hub_strategy` uploads whole checkpoints, which hold rows of "
                "the dataset. Make the repository private, or use `hub_strategy='every_save'`."
            )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model and upload it.

        A public repository gets only the model, its card, the run record and the metrics.

        Args:
            card: Keyword arguments for `create_model_card`.
        """
        self._begin_push()
        if self.hub_model_id is None:
            self.init_hf_repo(token, **({} if private is None else {"private": private}))
        elif private and self.is_world_process_zero() and self._is_private(token) is False:
            raise ValueError(f"{self.hub_model_id} exists, and is public. Make it private on the Hub first.")
        if not self._is_just_saved:
            self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**card)
        self._finish_current_push()
        return self._upload_model(Path(self.args.output_dir), commit_message, token, revision, blocking)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        args, folder, running = self.args, Path(checkpoint_folder), self.push_in_progress
        is_busy = running is not None and not running.is_done()
        if not self.is_world_process_zero() or args.hub_strategy == "end" or (is_busy and not args.hub_always_push):
            return
        self._begin_push()
        message = f"Training in progress, step {self.state.global_step}"
        jobs = [self._upload_model(folder, message, None, None, blocking=False)]
        if self._uploads_checkpoints and self._is_private(None):
            destination = "last-checkpoint" if args.hub_strategy == "checkpoint" else folder.name
            jobs.append(self._upload(folder, f"{message}, checkpoint", None, None, False, path_in_repo=destination))
        self.push_in_progress = PushInProgress([*(running.jobs if running and is_busy else ()), *jobs])

    @property
    def _uploads_checkpoints(self) -> bool:
        return bool(self.args.push_to_hub) and self.args.hub_strategy in ("checkpoint", "all_checkpoints")

    def _is_private(self, token: str | None) -> bool | None:
        try:
            return bool(trainer.hf_api().repo_info(self.hub_model_id, token=token or self.args.hub_token).private)
        except Exception as error:  # If the Hub cannot be reached, the upload itself reports that.
            logger.warning("%s is treated as public, because looking it up failed: %s", self.hub_model_id, error)
            return None

    def _begin_push(self) -> None:
        """Notify the callbacks of a push, and keep trackio from publishing the logged completions in a new Space."""
        args = self.args
        if getattr(args, "logs_completions", False) and not args.hub_private_repo:
            args.trackio_static_space_id = getattr(args, "trackio_static_space_id", None) or False
        self.callback_handler.on_push_begin(args, self.state, self.control)

    def _upload_model(self, model: Path, message: Any, token: Any, revision: Any, blocking: bool) -> Any:
        staged = stage_upload(model, Path(self.args.output_dir), bool(self._is_private(token)))
        result = None
        try:
            result = self._upload(staged, message, token, revision, blocking, delete_patterns=_STALE)
            return result
        finally:
            if isinstance(result, Future):
                result.add_done_callback(lambda _: shutil.rmtree(staged, ignore_errors=True))
            else:
                shutil.rmtree(staged, ignore_errors=True)

    def _upload(self, folder: Path, message: Any, token: Any, revision: Any, blocking: bool, **options: Any) -> Any:
        return trainer.hf_api().upload_folder(
            repo_id=self.hub_model_id,
            folder_path=str(folder),
            commit_message=message,
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
            run_as_future=not blocking,
            **options,
        )
