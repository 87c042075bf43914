"""Logging completions to the run's files, the terminal and the trackers."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedTokenizerBase

from umbel.config.sampling import SamplingConfig
from umbel.data.prompt_text import prompt_for_logs
from umbel.data.replies import reply_for_logs
from umbel.learning.logs import RunLog
from umbel.report.console import print_completions
from umbel.report.files import LoggedCompletion
from umbel.report.jsonl import plain
from umbel.report.thumbnails import store_thumbnail, thumbnail_name
from umbel.report.trackers import send_completions, send_to_tensorboard
from umbel.report.transcripts import logged_transcript, transcript_text
from umbel.rollouts.groups import SampleInfo, whole_groups
from umbel.types import ImageSpan, Sample
from umbel.utils.distributed import Ranks
from umbel.utils.secrets import mask_known


class CompletionLog:
    """A writer of sampled completions to the run's logs.

    Every rank calls these methods with the same values, but only the main rank receives the tokens and writes them.
    """

    def __init__(
        self,
        args: SamplingConfig,
        tokenizer: PreTrainedTokenizerBase,
        reward_names: Sequence[str],
        log: RunLog,
        ranks: Ranks,
    ) -> None:
        self._args, self._tokenizer, self._reward_names = args, tokenizer, reward_names
        self._log, self._ranks = log, ranks
        self._latest: list[list[SampleInfo]] = []
        self._unsent: list[tuple[int, str, list[LoggedCompletion]]] = []

    def keep(self, groups: list[list[SampleInfo]]) -> None:
        """Keep these groups for the next log entry."""
        self._latest = groups if self._args.log_completions else []

    def write_latest(self, step: int) -> None:
        self.write(step, "train", self._latest)
        self._latest = []

    def write(self, step: int, split: str, infos: list[list[SampleInfo]]) -> None:
        """Write all the completions to the run's files, and show those that the config selects.

        `split` is "train", or an evaluation's metric prefix.
        """
        if not infos or not self._args.logs_completions:
            return
        if not (groups := whole_groups(self._ranks, infos, is_wanted=self._ranks.is_main)):
            return
        samples = [(sample, number) for number, group in enumerate(groups) for sample in group.samples]
        spans = {span for sample, _ in samples for span in sample.prompt.images}
        names = {span: list(map(thumbnail_name, span.pixels)) for span in spans}
        thumbnails = self._store_thumbnails(names)
        logged = [self._describe(sample, number, names) for sample, number in samples]
        self._log.writer.completions(step, split, logged)

        shown = _first_of_each_prompt(logged) if self._args.log_unique_prompts else logged
        if printed := shown[: self._args.num_completions_to_print]:
            print_completions(f"Step {step}, {split}: {len(printed)} of {len(logged)} completions", printed)
        send = partial(send_completions, self._args.report_to or [], step, split, shown, thumbnails)
        if not send():  # After training, the trackers open again only when the evaluation's metrics are logged.
            self._log.for_trackers.append(send)
        self._unsent.append((step, split, shown))

    def send_to_tensorboard(self, callbacks: Sequence[object]) -> None:
        """Send the completions written since the last call. Call this after a log, which opens TensorBoard's writer."""
        while self._unsent:
            send_to_tensorboard(callbacks, *self._unsent.pop(0))

    def _store_thumbnails(self, names: Mapping[ImageSpan, list[str]]) -> dict[str, Path]:
        if not self._args.log_multimodal:
            return {}
        images = (pair for span in names for pair in zip(names[span], span.pixels, strict=True))
        return {name: store_thumbnail(self._log.writer.folder, name, pixels) for name, pixels in images}

    def _name_image(self, image: Image.Image) -> str:
        """Return the name of an image from a tool or an environment, and store its thumbnail."""
        name = thumbnail_name(pixels := np.asarray(image.convert("RGB")))
        if self._args.log_multimodal:
            store_thumbnail(self._log.writer.folder, name, pixels)
        return name

    def _describe(self, sample: Sample, group: int, image_names: Mapping[ImageSpan, list[str]]) -> LoggedCompletion:
        # Without reward functions, a hook may still return rewards, which have no names.
        names = self._reward_names or [f"reward_{number}" for number in range(len(sample.rewards))]
        advantage = sample.advantage.detach().cpu()
        own_tokens = torch.tensor(sample.mask_array)
        transcript = logged_transcript(sample.transcript, self._name_image) if sample.transcript else None
        values = {
            "group": group,
            "row": sample.prompt.index,
            "prompt": prompt_for_logs(self._tokenizer, sample.prompt),
            "completion": transcript_text(transcript) if transcript else reply_for_logs(self._tokenizer, sample),
            "reward": sample.reward,
            "rewards": dict(zip(names, sample.rewards, strict=False)),
            "advantage": advantage[own_tokens].mean() if advantage.ndim else advantage,
            "token_advantages": advantage if advantage.ndim else None,
            "finished": sample.completion.finished,
            "length": int(own_tokens.sum()),
            "columns": {name: value for name, value in sample.prompt.row.items() if name != "prompt"},
            "extras": sample.extras,
            "images": [name for span in sample.prompt.images for name in image_names[span]],
            "transcript": transcript,
            "given_prompt": sample.prompt.row.get("prompt"),
        }
        return LoggedCompletion(**mask_known(plain(values)))


def _first_of_each_prompt(completions: list[LoggedCompletion]) -> list[LoggedCompletion]:
    first: dict[tuple[str, ...], LoggedCompletion] = {}
    for one in completions:
        first.setdefault((one.prompt, *one.images), one)
    return list(first.values())
