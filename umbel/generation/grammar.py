"""Constrained sampling with llguidance, which computes the tokens that a grammar allows at each position."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.kernels.bitmasks import allows

_MAX_SHARED_MASKS = 4096


def grammar_vocabulary(tokenizer: Any) -> Any:
    """Build llguidance's index of a tokenizer, which takes about a second."""
    try:
        from llguidance.hf import from_tokenizer
    except ModuleNotFoundError as error:
        raise NotImplementedError(
            "Structured outputs and a forced `tool_choice` need llguidance. Add the `grammars` extra: in Umbel's "
            """folder, run `pip install ".[grammars]"`."""
        ) from error
    return from_tokenizer(tokenizer)


class Grammar:
    """A compiled grammar.

    Args:
        lark: The grammar in llguidance's Lark syntax. Each text that it matches must end with a stop token.
        vocabulary: The result of `grammar_vocabulary`.

    Attributes:
        source: The grammar after an empty `%llguidance` directive. xgrammar rejects that, so vLLM falls back to
            llguidance and computes the same masks as Umbel.
        mask_bytes: The size of a mask, which has one bit for each token id, with the lowest bit of a byte first.
    """

    def __init__(self, lark: str, vocabulary: Any) -> None:
        from llguidance import LLMatcher

        self.source = f"%llguidance {{}}\n{lark}"
        self.mask_bytes = -(-vocabulary.vocab_size // 32) * 4
        self._start = LLMatcher(vocabulary, self.source, log_level=0)
        if self._start.is_error():
            raise ValueError(f"The schema cannot be enforced: {_reason(self._start)}. Simplify it.")
        self._masks: dict[bytes, bytes] = {}

    def matcher(self) -> "Matcher":
        return Matcher(self, self._start.deep_copy())

    def masks_of(self, ids: Sequence[int]) -> NDArray[np.object_]:
        """Return the mask of each token that vLLM sampled under this grammar."""
        matcher = self.matcher()
        for token in ids:
            matcher.masks.append(mask := self.shared(matcher.state.compute_bitmask()))
            if not allows(mask, token):
                raise ValueError(
                    f"vLLM sampled token {token}, which the grammar does not allow. Check that it has the trainer's "
                    "tokenizer, and start it with `--structured-outputs-config.backend guidance`."
                )
            matcher.advance([token])
        return matcher.recorded(len(ids))

    def shared(self, mask: bytes) -> bytes:
        """Return an earlier mask that equals `mask`, if there is one. A completion repeats a few large masks."""
        if len(self._masks) >= _MAX_SHARED_MASKS:
            self._masks = {}
        return self._masks.setdefault(mask, mask)


class Matcher:
    """The progress of one completion through a grammar.

    Attributes:
        length: The number of tokens that it has consumed.
        masks: The mask of each position so far.
    """

    def __init__(self, grammar: Grammar, state: Any) -> None:
        self.grammar, self.state, self.length = grammar, state, 0
        self.masks: list[bytes] = []

    def advance(self, tokens: Sequence[int]) -> None:
        self.state.consume_tokens(list(tokens))
        self.length += len(tokens)

    def recorded(self, length: int) -> NDArray[np.object_]:
        """Return the masks of the first `length` tokens, or raise if the completion has left the grammar."""
        if self.state.is_error():
            raise ValueError(f"A completion could not follow its grammar: {_reason(self.state)}. Simplify the schema.")
        return np.array(self.masks[:length], dtype=object)


def fill_masks(matchers: Sequence[Matcher | None], table: NDArray[np.uint8]) -> None:
    """Write each matcher's next mask into its row of `table`, and record it. Rows without one allow every token."""
    from llguidance.numpy import fill_next_token_bitmask_par

    table[:] = 255
    if not (rows := [(row, each) for row, each in enumerate(matchers) if each]):
        return
    size = rows[0][1].grammar.mask_bytes
    words = np.empty((len(rows), size // 4), np.int32)
    fill_next_token_bitmask_par(_executor(), [(each.state, number) for number, (_, each) in enumerate(rows)], words)
    for (row, matcher), mask in zip(rows, words.view(np.uint8), strict=True):
        matcher.masks[matcher.length :] = [matcher.grammar.shared(mask.tobytes())]
        table[row, :size], table[row, size:] = mask[: table.shape[1]], 0  # A model's vocabulary is often padded.


@cache
def _executor() -> Any:
    from llguidance import LLExecutor

    return LLExecutor()


def _reason(state: Any) -> str:
    return state.get_error().partition("\n")[0][:300]
