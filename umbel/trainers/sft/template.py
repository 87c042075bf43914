"""The setup of the chat template and the EOS token that the model is trained with."""

from pathlib import Path

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from umbel.config.rows import TemplateConfig
from umbel.data.files import read_text
from umbel.learning.models import Models
from umbel.utils.models import base_model, vocabulary_size


def set_template(models: Models, args: TemplateConfig, has_adapter: bool) -> None:
    """Apply `chat_template_path` and `eos_token`. This changes the tokenizer, which is saved with the model."""
    tokenizer, path = models.tokenizer, args.chat_template_path
    if path and (Path(path).is_file() or Path(path).suffix in (".jinja", ".j2", ".txt")):
        tokenizer.chat_template = read_text(Path(path))
    elif path:
        source = template_source(path, args.trust_remote_code)
        _take_template(models, source, can_grow=not has_adapter and not args.shards_weights)
    if path and models.processor is not None:
        models.processor.chat_template = tokenizer.chat_template
    if args.eos_token is not None:
        if args.eos_token not in tokenizer.get_vocab():
            raise ValueError(f"`eos_token` is {args.eos_token!r}, which is not one token of this tokenizer. Name one.")
        tokenizer.eos_token = args.eos_token


def template_source(path: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    source = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    if not source.chat_template:
        raise ValueError(f"The tokenizer {path!r} has no chat template to copy. Name another.")
    return source


def missing_tokens(tokenizer: PreTrainedTokenizerBase, source: PreTrainedTokenizerBase) -> list[AddedToken]:
    known = tokenizer.get_vocab()
    return [token for token in source.added_tokens_decoder.values() if token.content not in known]


def copy_template(tokenizer: PreTrainedTokenizerBase, source: PreTrainedTokenizerBase) -> None:
    """Give `tokenizer` the chat template, the added tokens and the EOS token of `source`."""
    tokenizer.add_tokens(missing_tokens(tokenizer, source))
    tokenizer.chat_template, tokenizer.eos_token = source.chat_template, source.eos_token or tokenizer.eos_token


def _take_template(models: Models, source: PreTrainedTokenizerBase, can_grow: bool) -> None:
    new = missing_tokens(models.tokenizer, source)
    grows = len(models.tokenizer) + len(new) > vocabulary_size(models.policy)
    if (new or grows) and not can_grow:
        raise ValueError(
            "The chat template brings tokens that the model lacks. Under an adapter or sharding "
            "they cannot be added here: add them to the tokenizer, call `resize_token_embeddings`, save "
            "both, and train from that folder. An adapter then needs the embeddings in `modules_to_save`."
        )
    copy_template(models.tokenizer, source)
    if grows:
        model = base_model(models.policy)
        model.resize_token_embeddings(len(models.tokenizer), mean_resizing=model.device.type != "meta")
