"""Encoding the privileged prompts that the teacher sees in self-distillation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from umbel.data.cells import is_blank
from umbel.data.encoder import Encoder
from umbel.data.messages import is_broken_chat, listed_messages
from umbel.data.reader import Example


@dataclass
class TeacherEncoder(Encoder):
    """An encoder that reads a row with `column` in place of its prompt.

    The row's images, system message and template options apply to this prompt too.
    """

    column: str = ""

    def read(self, row: Any, index: int, is_stored: bool = True) -> Example:
        prompt = self._prompt(row, index)
        try:
            return replace(super().read({**row, "prompt": prompt}, index, is_stored), layout="teacher's prompt")
        except Exception as error:
            error.add_note(f"This is the teacher's prompt, in the column {self.column!r}.")
            raise

    def _prompt(self, row: Mapping[str, Any], index: int) -> Any:
        if self.column not in row:
            raise ValueError(
                f"Row {index} has no column {self.column!r}, only {list(row)!r:.400}. Add the teacher's prompt to "
                "every row, or change `teacher_prompt_column`."
            )
        if is_blank(cell := row[self.column]):
            raise ValueError(f"The {self.column!r} of row {index} is empty. Fill it in or filter the row out.")
        is_text = isinstance(cell, str) and not listed_messages(cell) and not is_broken_chat(cell)
        if not is_text or isinstance(own := self.reader.read(row, index).prompt, str):
            return cell
        # In a chat, a text replaces that of the user's last message, so that both prompts use the chat template.
        if not (places := [place for place, message in enumerate(own) if message["role"] == "user"]):
            raise ValueError(f"The chat of row {index} has no user message. Give its {self.column!r} as messages.")
        last = own[places[-1]]
        images = [] if isinstance(last["content"], str) else [b for b in last["content"] if b["type"] != "text"]
        own[places[-1]] = last | {"content": [*images, {"type": "text", "text": cell}] if images else cell}
        return own

    def _require_room(self, length: int, index: int) -> None:
        if self.room is not None and length > self.room:
            raise ValueError(
                f"The teacher's prompt in {self.column!r} of row {index} has at least {length} tokens, but the model's "
                f"context leaves {self.room} after reserving space for the completion. Shorten it, filter the row "
                "out, or lower `max_completion_length`. `max_prompt_length` does not truncate a teacher's prompt."
            )
