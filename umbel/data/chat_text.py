"""Between text and ids, such that only a chat template can write a control token, and in bounded memory."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Where escaped text is encoded in two pieces. Letters and digits pass through `tojson`, `trim` and `repr` unchanged.
BREAK = "b" + secrets.token_hex(12)
_SURROGATE = re.compile("[\ud800-\udfff]")
# A tokenizer takes hundreds of bytes for each character, so a long text is encoded in chunks of about this many.
_CHUNK = 2**15
# No token spans a space between two words, nor goes on after a line break into a word.
_BOUNDARIES = re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\w)"), re.compile(r"(?<=\w)(?=[^\w\s<|])")


class ChatText:
    """Escapes messages before they are rendered, and encodes the rendering.

    Control tokens are the special tokens, and the other added tokens that `template_text` spells.
    """

    def __init__(self, tokenizer: Any, template_text: str) -> None:
        self._tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        added = tokenizer.added_tokens_decoder
        self._id_limit = max(len(tokenizer), max(added, default=0) + 1)
        self.controls: dict[str, int] = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or (len(token.content.strip()) > 1 and token.content in template_text)
        }
        self.special = {token.content for token in added.values() if token.special}
        self._spellings = {token_id: spelling for spelling, token_id in self.controls.items()}
        self._unfinished = tuple({spelling[:end] for spelling in self.controls for end in range(1, len(spelling))})
        self._control, self._longest = self.pattern_for(self.controls), max(map(len, self.controls), default=0)
        word, framed = self._ids("a"), tokenizer("a")["input_ids"]
        self._adds_space = self._ids("\na")[-len(word) :] != word
        start = next((place for place in range(len(framed)) if framed[place : place + len(word)] == word), 0)
        self.start_ids, self.end_ids = (
            (framed[:start], framed[start + len(word) :]) if word else (framed[:1], framed[1:])
        )

    @staticmethod
    def pattern_for(tokens: Iterable[str]) -> re.Pattern[str]:
        return re.compile(_any_of(tokens) or "(?!)")

    def controls_in(self, text: str) -> list[str]:
        return self._control.findall(text)

    def pieces(self, text: str) -> list[str]:
        """Split a text into control tokens, tags, words and single characters."""
        return re.findall(rf"{self._control.pattern}|</?\w+>|\w+|.", text, re.DOTALL)

    def escaped(self, value: Any, tokens: re.Pattern[str] | None = None) -> Any:
        """Return a copy of a message, or of any part of one, in which no text spells one of the `tokens`.

        By default, those are all the control tokens.
        """
        if isinstance(value, str):
            value, pattern = value if value.isascii() else _SURROGATE.sub("\ufffd", value), tokens or self._control
            return re.sub(f"(?s)(?={pattern.pattern}).", rf"\g<0>{BREAK}", value) if pattern.search(value) else value
        if isinstance(value, Mapping):
            is_image = value.get("type") == "image"
            return {
                self.escaped(key, tokens): item if is_image else self.escaped(item, tokens)
                for key, item in value.items()
            }
        if not isinstance(value, list | tuple):
            return value
        items = [self.escaped(item, tokens) for item in value]
        for block in items[:-1]:  # a spelling may begin in one block and end in the next
            text = block.get("text") if isinstance(block, dict) else None
            if isinstance(text, str) and text.endswith(self._unfinished):
                block["text"] += BREAK
        return items

    def with_start(self, ids: list[int]) -> list[int]:
        """Put the tokens that the tokenizer adds before a text, such as BOS, unless they are there already."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def encode(self, text: str, after: int | None, max_tokens: int | None = None) -> list[int]:
        """Return the ids of a text, or of the part of one that follows the token `after`. No special token is added.

        It may stop early, once it has more than `max_tokens`.
        """
        chunks = (chunk for piece in text.split(BREAK) for chunk in self._chunks(piece))
        first = next(chunks)
        if after is None:
            ids = self._ids(first)
        elif after in self._spellings:  # it may swallow white space, or have a space added behind it
            ids = self._ids(self._spellings[after] + first)
            ids = ids[ids.index(after) + 1 :]
        else:
            ids = self._ids_within_text(first)
        for chunk in chunks:
            if max_tokens is not None and len(ids) > max_tokens:
                break
            ids += self._ids_within_text(chunk)
        return ids

    def known(self, ids: list[int]) -> list[int]:
        """Without the ids that only a padded embedding has."""
        return [token_id for token_id in ids if 0 <= token_id < self._id_limit]

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(
            self.known(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def faithful_text(self, ids: list[int]) -> str | None:
        """The text of `ids`, unless ordinary tokens among them spell a control token."""
        text = self.decode(ids)
        written = [self._spellings[token_id] for token_id in ids if token_id in self._spellings]
        return text if self.controls_in(text) == written else None

    def shared_start(self, ids: list[int], text: str) -> tuple[int, str]:
        """How many of `ids` spell the start of the rendering `text`, and what is left of it."""
        plain = text.replace(BREAK, "")

        def differs(count: int) -> bool:
            # A character that is cut between its bytes says nothing yet.
            return not plain.startswith(self.decode(ids[:count]).rstrip("\ufffd"))

        longest = bisect_left(range(len(ids) + 1), True, key=differs) - 1
        within_controls = {at for match in self._control.finditer(text) for at in range(match.start() + 1, match.end())}
        for count in range(longest, 0, -1):
            start = self.decode(ids[:count])
            cut = _position_with_breaks(text, len(start))
            if plain.startswith(start) and not start.endswith("\ufffd") and cut not in within_controls:
                return count, text[cut:]
        return 0, text

    def _chunks(self, text: str) -> Iterator[str]:
        start = 0
        while len(text) - start > 2 * _CHUNK:
            low, high = start + _CHUNK, start + 2 * _CHUNK
            found = next(filter(None, (each.search(text, low, high) for each in _BOUNDARIES)), None)
            stop = found.start() if found else low
            around = self._control.finditer(text, stop - self._longest, stop + self._longest)
            stop = next((each.start() for each in around if each.start() < stop <= each.end()), stop)
            yield text[start:stop]
            start = stop
        yield text[start:]

    def _ids(self, text: str) -> list[int]:
        text = text if text.isascii() else _SURROGATE.sub("\ufffd", text)
        backend = self._backend
        if backend and not (backend.truncation or backend.padding or backend.encode_special_tokens):
            return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # it computes no offsets
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)

    def _ids_within_text(self, text: str) -> list[int]:
        """SentencePiece adds a space at the start, so put something there that does not merge with the text."""
        for lead in ("\n", "\x00", "0") if self._adds_space else ():
            lead_ids, ids = self._ids(lead), self._ids(lead + text)
            if lead_ids and ids[: len(lead_ids)] == lead_ids:
                return ids[len(lead_ids) :]
        return self._ids(text)


def _position_with_breaks(text: str, position: int) -> int:
    """The place in `text` that has `position` characters before it, breaks aside."""
    found = text.find(BREAK)
    while 0 <= found < position:
        position += len(BREAK)
        found = text.find(BREAK, found + len(BREAK))
    return position


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. It branches by letter, since vocabularies reserve thousands of tokens."""
    rests: dict[str, list[str]] = {}
    for word in words:
        rests.setdefault(word[:1], []).append(word[1:])
    branches = [re.escape(letter) + _any_of(rest) for letter, rest in rests.items() if letter]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)}){'?' if '' in rests else ''}"
