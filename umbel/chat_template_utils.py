"""TRL's functions for inspecting and copying chat templates. They probe a template, so they need no list of models."""

import itertools
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase

from umbel.data.probe_messages import ARGUMENT, ASKING, CALLING, RESULT, RETURNING, TOOLS
from umbel.data.template import ChatTemplate
from umbel.episodes.turn_format import TurnFormat
from umbel.trainers.sft.template import copy_template, missing_tokens, template_source


def clone_chat_template(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    source_tokenizer_path: str,
    resize_to_multiple_of: int | None = 64,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, list[int]]:
    """Give a model and its tokenizer the chat template, added tokens and EOS token of another tokenizer, in place.

    Args:
        source_tokenizer_path: The name or folder of the other tokenizer.
        resize_to_multiple_of: The embeddings are resized to the new vocabulary, rounded up to a multiple of this. The
            tokenizer gets a placeholder token for each spare row.

    Returns:
        The model, the tokenizer, and the ids of the new tokens, including the placeholders.
    """
    source = template_source(source_tokenizer_path)
    tokens = missing_tokens(tokenizer, source)
    copy_template(tokenizer, source)
    model.config.eos_token_id = tokenizer.eos_token_id
    if model.can_generate():
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    rows = model.resize_token_embeddings(len(tokenizer), resize_to_multiple_of).num_embeddings
    known = tokenizer.get_vocab()
    unused = (name for number in itertools.count() if (name := f"<extra_id_{number}>") not in known)
    placeholders = list(map(AddedToken, itertools.islice(unused, rows - len(tokenizer))))
    tokenizer.add_tokens(placeholders)
    return model, tokenizer, tokenizer.convert_tokens_to_ids([token.content for token in tokens + placeholders])


def supports_tool_calling(processing_class: Any) -> bool:
    """Return whether the chat template of a tokenizer or processor renders tool calls and their results."""
    text = _turn_format(processing_class).template.with_call
    return ARGUMENT in text and RESULT in text


def add_response_schema(processing_class: Any) -> Any:
    """Set the tokenizer's `response_template`, so that its `parse_response` finds reasoning and tool calls.

    This returns `processing_class`. Umbel's trainers choose the same response template without this call.
    """
    turns = _turn_format(processing_class)
    turns.require_tools()
    turns.template.tokenizer.response_template = turns.response_template
    return processing_class


def parse_response(tokenizer: Any, ids: list[int], prefix: list[int], tools: list[Any] | None = None) -> dict[str, Any]:
    """Parse the `ids` that were sampled after `prefix` into a message. A malformed tool call stays in its content."""
    # Without tools, `parse` would not look for calls.
    return _turn_format(tokenizer).parse(list(map(int, ids)), prefix, tools or TOOLS)


def has_generation_markers(chat_template: str | Mapping[str, str]) -> bool:
    """Return whether a chat template, or the default among several named ones, has a `{% generation %}` block."""
    return "endgeneration" in (chat_template["default"] if isinstance(chat_template, Mapping) else chat_template)


def is_chat_template_prefix_preserving(processing_class: Any) -> bool:
    """Return whether appending a tool result leaves the rendering of the earlier messages unchanged."""
    probe = _turn_format(processing_class).template.probe
    before = probe(ASKING, CALLING)
    return bool(before) and probe(ASKING, CALLING, RETURNING, add_generation_prompt=True).startswith(before)


def get_training_chat_template(
    processing_class: Any = None, tokenizer: Any = None, require_prefix_preservation: bool = True
) -> str | None:
    """Return None if the chat template has `{% generation %}` blocks and preserves prefixes, as TRL does.

    Otherwise, warn and return the template unchanged, where TRL returns a patched one. Umbel's trainers need neither
    property.

    Args:
        tokenizer: An older name of `processing_class`.
    """
    if (owner := tokenizer if processing_class is None else processing_class) is None:
        raise TypeError("Pass a tokenizer or a processor as `processing_class`.")
    source = _turn_format(owner).template.tokenizer.get_chat_template(owner.chat_template)
    needs_prefixes = require_prefix_preservation and supports_tool_calling(owner)
    if has_generation_markers(source) and (not needs_prefixes or is_chat_template_prefix_preserving(owner)):
        return None
    warnings.warn(
        "`get_training_chat_template` returns the template unchanged, because tools and `assistant_only_loss` work "
        "with any template in Umbel. Remove the call. Outside the trainers, `return_assistant_tokens_mask` still needs "
        "a template with `{% generation %}` blocks.",
        stacklevel=2,
    )
    return source


def _turn_format(processing_class: Any) -> TurnFormat:
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    parts = processing_class.chat_template, tokenizer.eos_token, getattr(tokenizer, "response_template", None)
    return _probed(tokenizer, None if processing_class is tokenizer else processing_class, repr(parts))


@lru_cache(maxsize=4)  # A reward function may parse every completion, and probing renders many conversations.
def _probed(tokenizer: Any, processor: Any, _settings: str) -> TurnFormat:
    return TurnFormat(ChatTemplate(tokenizer, processor, has_images=processor is not None))
