"""From rows of thumbs-up and thumbs-down data, or of pairs, to labelled token ids."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from umbel.types import Completion, Ids, Sample
from umbel.utils.prompts import PromptEncoder, encode_text, is_conversation
from umbel.utils.rows import all_rows, is_stream

LABEL = "label"
SOURCE_ROW = "\0row"

_SPELLINGS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True)
_SPELLINGS |= dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), False)


def read_label(value: Any, index: int) -> bool:
    spelling = str(value.item() if hasattr(value, "item") else value).strip().lower()
    if spelling not in _SPELLINGS:
        raise ValueError(
            f"The label of row {index} is {value!r:.80}. Give true or 1 for a desirable completion and false or 0 for "
            "an undesirable one. Turn scores or −1 into those first, and filter out rows without a label."
        )
    return _SPELLINGS[spelling]


def is_paired(row: Any) -> bool:
    return isinstance(row, Mapping) and {"chosen", "rejected"} <= row.keys() and LABEL not in row


def unpaired(dataset: Any) -> Any:
    """`dataset`, with each row of `chosen` and `rejected` as two labelled rows."""
    if is_stream(dataset):
        return _UnpairedStream(dataset)
    return _UnpairedRows(dataset) if len(dataset) and is_paired(dataset[0]) else dataset


@dataclass
class _UnpairedRows:
    pairs: Any

    def __len__(self) -> int:
        return 2 * len(self.pairs)

    def __getitem__(self, place: int) -> dict[str, Any]:
        return split_pair(self.pairs[place // 2], place // 2)[place % 2]


@dataclass
class _UnpairedStream:
    rows: Any

    def __iter__(self) -> Iterator[Any]:
        for index, row in enumerate(all_rows(self.rows)):
            yield from split_pair(row, index) if is_paired(row) else [row]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.rows, "set_epoch"):
            self.rows.set_epoch(epoch)


def split_pair(row: Any, index: int) -> list[dict[str, Any]]:
    """Without a prompt of its own, a pair's is whatever both sides begin with."""
    sides = [row.get("chosen"), row.get("rejected")] if isinstance(row, Mapping) else [None]
    if not (all(isinstance(side, str) for side in sides) or all(map(is_conversation, sides))):
        raise ValueError(
            f"Row {index} needs a 'chosen' and a 'rejected' that are both strings or both lists of messages."
        )
    chosen, rejected = row["chosen"], row["rejected"]
    prompt = row.get("prompt")
    opens_with_prompt = not isinstance(chosen, str) and chosen[0]["role"] != "assistant"
    if prompt is None or (opens_with_prompt and not is_conversation(prompt)):
        shared = _common_length(chosen, rejected)
        shared = len(chosen[:shared].rsplit(" ", 1)[0]) if isinstance(chosen, str) else min(shared, len(chosen) - 1)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif not isinstance(chosen, str) and chosen[: len(prompt)] == prompt == rejected[: len(prompt)]:
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    rest = {name: value for name, value in row.items() if name not in ("chosen", "rejected")}
    rest |= {"prompt": prompt, SOURCE_ROW: index}
    return [rest | {"completion": chosen, LABEL: True}, rest | {"completion": rejected, LABEL: False}]


@dataclass
class FeedbackEncoder:
    """Tokenises labelled rows, and refuses those that cannot be read, naming the row."""

    prompts: PromptEncoder

    def label(self, row: Any, index: int) -> bool:
        """Check all of `row` that needs no tokenizer, and return its label."""
        index = row.get(SOURCE_ROW, index) if isinstance(row, Mapping) else index
        prompt = self.prompts.prompt_of(row, index)
        if missing := [name for name in ("completion", LABEL) if name not in row]:
            raise ValueError(
                f"Row {index} has no {missing[0]!r} column, only {list(row)}. KTO learns from 'prompt', 'completion' "
                "and 'label', from 'chosen' and 'rejected', or from prompts alone if you pass `reward_funcs`."
            )
        completion = row["completion"]
        if not isinstance(completion, str) and (isinstance(prompt, str) or not is_conversation(completion)):
            raise TypeError(
                f"The completion of row {index} is {completion!r:.80}. It must be a string, or after a prompt of "
                "messages, a list of messages."
            )
        return read_label(row[LABEL], index)

    def encode(self, row: Any, index: int) -> Sample:
        """The sample's `extras` hold its label."""
        label, row = self.label(row, index), dict(row)
        index = row.pop(SOURCE_ROW, index)
        prompt = self.prompts.encode(row, index)
        ids = self._whole_text(row["prompt"], row["completion"], index)
        # The split is in the ids of the whole text, since a token may span the two parts.
        whole_prompt = self.prompts.tokenize(row["prompt"], index)
        split = max(_common_length(whole_prompt, ids), 1)
        prompt = replace(prompt, ids=ids[:split][-(self.prompts.max_length or split) :])
        return Sample(prompt, Completion(ids[split:]), extras={LABEL: label})

    def _whole_text(self, prompt: Any, completion: Any, index: int) -> Ids:
        tokenizer = self.prompts.tokenizer
        if not isinstance(prompt, str):
            reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
            return tuple(self.prompts.tokenize_chat(prompt + reply, index, is_complete=True))
        ids, end = encode_text(tokenizer, prompt + completion), tokenizer.eos_token_id
        return tuple(ids if end is None or ids[-1] == end else [*ids, end])


def _common_length(first: Any, second: Any) -> int:
    differing = (place for place, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))
