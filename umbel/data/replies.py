"""Finding the token that ends a sampled reply, and decoding the reply for reward functions and logs."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from umbel.data.images import blocks
from umbel.data.messages import is_conversation
from umbel.types import Ids, Sample
from umbel.utils.models import stop_ids

_TAG = r"(<(seed:)?(think|thinking|thought|reasoning|answer)>|\[THINK\]|<\|begin_of_thought\|>)"
_UNCLOSED = re.compile(_TAG + r"(?!.*(</|\[/|<\|end)).*", re.DOTALL)
_AT_THE_END = re.compile(_TAG + r"\s*\Z")
_OPENING_TOKENS, _ANCHOR_CHARACTERS = 48, 8
_MARK = "zqxj"


def reply_stop_ids(model: Any, tokenizer: PreTrainedTokenizerBase, template_options: Any = None) -> Ids:
    """Return the tokens at which a saved model must stop: its own EOS tokens, and those that end a turn."""
    return stop_ids(model, tokenizer) + end_of_turn_ids(tokenizer, dict(template_options or {}))


def end_of_turn_ids(tokenizer: PreTrainedTokenizerBase, template_options: Mapping[str, Any]) -> Ids:
    """Return the added token that the chat template writes after a reply, if there is one.

    For a template without an end-of-turn token, this is the token that opens the next turn.
    """
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    question, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}
    for messages in ([question, reply], [question, reply, question]):
        with suppress(TemplateError, TypeError, ValueError):  # the template is missing, or rejects these messages
            text = tokenizer.apply_chat_template(messages, **{**template_options, "tokenize": False})
            if ending := text.partition(_MARK)[2].lstrip():
                tokens = [token for token in added if token.strip() and ending.startswith(token)]
                return (added[max(tokens, key=len)],) if tokens else ()
    return ()


def reply_for_rewards(tokenizer: PreTrainedTokenizerBase, sample: Sample) -> str | list[dict[str, Any]]:
    """Return the policy's output as reward functions receive it.

    The result is a string for a string prompt, and a list with one complete assistant message for a chat prompt. For an
    episode, it is all the messages after the prompt.
    """
    if sample.transcript is not None:
        return sample.transcript.messages
    ids = sample.completion.id_array[sample.mask_array].tolist()
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if not is_conversation(sample.prompt.row.get("prompt")):
        return text
    if ids and getattr(tokenizer, "response_template", None):
        with suppress(KeyError, TypeError, ValueError):  # a model may write anything, such as half a tool call
            parsed = tokenizer.parse_response(ids, prefix=sample.prompt.id_array.tolist())
            return [{"role": "assistant", **parsed, "content": parsed.get("content") or ""}]
    return [{"role": "assistant", "content": _opening(tokenizer, sample) + text}]


def reply_for_logs(tokenizer: PreTrainedTokenizerBase, sample: Sample) -> str:
    """Decode the whole turn, and mark the parts that an environment wrote."""
    text = _opening(tokenizer, sample)
    for is_own, run in groupby(zip(sample.completion.ids, sample.loss_mask, strict=True), key=lambda pair: pair[1]):
        part = tokenizer.decode([token for token, _ in run], skip_special_tokens=True)
        text += part if is_own else f"[environment: {part}]"
    return text


def _opening(tokenizer: PreTrainedTokenizerBase, sample: Sample) -> str:
    """Return the start of the reply that a chat prompt already contains: a prefill, or the template's open tag."""
    messages: Any = sample.prompt.row.get("prompt")
    if not is_conversation(messages):
        return ""
    if messages[-1]["role"] == "assistant":
        content = messages[-1].get("content") or ""
        return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    ending = tokenizer.decode(sample.prompt.id_array[-_OPENING_TOKENS:].tolist(), skip_special_tokens=True)
    # Only a tag after the last message counts, because the message itself may mention one.
    texts = [block.get("text") or "" for block in blocks(messages[-1:])] or [str(messages[-1].get("content"))]
    anchor = "".join(texts).strip()[-_ANCHOR_CHARACTERS:]
    _, found, after = ending.partition(anchor) if anchor and ending.count(anchor) == 1 else ("", "", "")
    return tag[0] if (tag := _UNCLOSED.search(after) if found else _AT_THE_END.search(ending)) else ""
