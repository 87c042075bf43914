"""Converting between text and token ids in bounded memory, so that only the chat template can emit control tokens."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress
from typing import Any

# A marker at which escaped text is split before encoding. It has only letters and digits, which pass through `tojson`,
# `trim` and `repr` unchanged.
BREAK = "b" + secrets.token_hex(12)
_SURROGATE = re.compile("[\ud800-\udfff]")
# A tokenizer needs hundreds of bytes per character, so long texts are encoded in chunks of about this length.
_CHUNK = 2**15
# Safe chunk boundaries: no token spans the space between two words, or a line break and the word after it.
_BOUNDARIES = re.compile(r"(?<=\w)(?= \w)"), re.compile(r"(?<=\S\n)(?=\w)"), re.compile(r"(?<=\w)(?=[^\w\s<|])")


class ChatText:
    """A tokenizer wrapper that escapes messages before they are rendered, and encodes the rendered text.

    Control tokens are the special tokens, plus any other added tokens that occur in `template_text`.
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
        try:
            word, framed, on_new_line = self._ids("a"), tokenizer("a")["input_ids"], self._ids("\na")
        except Exception:  # `tokenizers` raises this for a vocabulary that has neither "a" nor an unknown token
            word, framed, on_new_line = [], tokenizer("")["input_ids"], []
        self._adds_space = on_new_line[-len(word) :] != word
        start = next(
            (position for position in range(len(framed)) if framed[position : position + len(word)] == word), 0
        )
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
        """Return a copy of a message, or of a part of one, whose text cannot be encoded as any of `tokens`.

        `tokens` defaults to all control tokens.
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
        for block in items[:-1]:  # a control token's text may span two blocks
            text = block.get("text") if isinstance(block, dict) else None
            if isinstance(text, str) and text.endswith(self._unfinished):
                block["text"] += BREAK
        return items

    def with_start(self, ids: list[int]) -> list[int]:
        """Prepend the tokenizer's leading special tokens, such as BOS, unless `ids` already starts with them."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def encode(self, text: str, after: int | None, max_tokens: int | None = None) -> list[int]:
        """Encode `text` without adding special tokens. If `after` is given, encode it as the text after that token.

        Encoding may stop early once there are more than `max_tokens` ids.
        """
        chunks = (chunk for piece in text.split(BREAK) for chunk in self._chunks(piece))
        first = next(chunks)
        if after is None:
            ids = self._ids(first)
        elif after in self._spellings:  # a control token may strip or add the whitespace after it
            ids = self._ids(self._spellings[after] + first)
            ids = ids[ids.index(after) + 1 :]
        else:
            ids = self._ids_within_text(first)
        for chunk in chunks:
            if max_tokens is not None and len(ids) > max_tokens:
                break
            ids += self._ids_within_text(chunk)
        return ids

    def encode_each(self, texts: list[str], max_tokens: int | None = None) -> Iterator[list[int]]:
        """Yield what `encode` returns for each text by itself. The short texts are encoded together, on all cores."""
        is_short = [len(text) <= _CHUNK and BREAK not in text for text in texts]
        short = iter(self.encode_all(list(compress(texts, is_short))))
        for text, is_encoded in zip(texts, is_short, strict=True):
            yield next(short) if is_encoded else self.encode(text, None, max_tokens)

    def known(self, ids: list[int]) -> list[int]:
        """Drop the ids that are outside the tokenizer's vocabulary, which only a padded embedding has."""
        return [token_id for token_id in ids if 0 <= token_id < self._id_limit]

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(
            self.known(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def faithful_text(self, ids: list[int]) -> str | None:
        """Decode `ids`, or return None if some ordinary tokens among them spell out a control token."""
        text = self.decode(ids)
        written = [self._spellings[token_id] for token_id in ids if token_id in self._spellings]
        return text if self.controls_in(text) == written else None

    def shared_start(self, ids: list[int], text: str) -> tuple[int, str]:
        """Return how many of `ids` decode to a prefix of the rendered `text`, and the rest of that text."""
        plain = text.replace(BREAK, "")

        def differs(count: int) -> bool:
            # An incomplete multi-byte character is not a mismatch yet.
            return not plain.startswith(self.decode(ids[:count]).rstrip("\ufffd"))

        longest = bisect_left(range(len(ids) + 1), True, key=differs) - 1
        within_controls = {at for match in self._control.finditer(text) for at in range(match.start() + 1, match.end())}
        for count in range(longest, 0, -1):
            start = self.decode(ids[:count])
            split = _position_with_breaks(text, len(start))
            if plain.startswith(start) and not start.endswith("\ufffd") and split not in within_controls:
                return count, text[split:]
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

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """Encode each text by itself, without adding special tokens. A fast tokenizer does this on all cores."""
        texts = [text if text.isascii() else _SURROGATE.sub("\ufffd", text) for text in texts]
        backend = self._backend
        if backend and not (backend.truncation or backend.padding or backend.encode_special_tokens):
            # This method skips computing offsets.
            return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        return [self._tokenizer.encode(text, **options) for text in texts]

    def _ids(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def _ids_within_text(self, text: str) -> list[int]:
        """Encode text from the middle of a document, without the leading space that SentencePiece would add."""
        for lead in ("\n", "\x00", "0") if self._adds_space else ():
            lead_ids, ids = self._ids(lead), self._ids(lead + text)
            if lead_ids and ids[: len(lead_ids)] == lead_ids:
                return ids[len(lead_ids) :]
        return self._ids(text)


def _position_with_breaks(text: str, position: int) -> int:
    """Convert a position in the text without `BREAK` markers to the same position in `text`."""
    found = text.find(BREAK)
    while 0 <= found < position:
        position += len(BREAK)
        found = text.find(BREAK, found + len(BREAK))
    return position


def _any_of(words: Iterable[str]) -> str:
    """Return a regex that matches the longest of `words`.

    It is a trie, because vocabularies reserve thousands of tokens.
    """
    rests: dict[str, list[str]] = {}
    for word in words:
        rests.setdefault(word[:1], []).append(word[1:])
    branches = [re.escape(letter) + _any_of(rest) for letter, rest in rests.items() if letter]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)}){'?' if '' in rests else ''}"
