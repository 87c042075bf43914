"""The setup of the chat template and the EOS token that the model is trained with."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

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
        source = AutoTokenizer.from_pretrained(path, trust_remote_code=args.trust_remote_code)
        if not source.chat_template:
            raise ValueError(f"`chat_template_path` is {path!r}, whose tokenizer has no chat template. Name another.")
        _add_tokens(models, source, can_grow=not has_adapter and not args.shards_weights)
        tokenizer.chat_template, tokenizer.eos_token = source.chat_template, source.eos_token or tokenizer.eos_token
    if path and models.processor is not None:
        models.processor.chat_template = tokenizer.chat_template
    if args.eos_token is not None:
        if args.eos_token not in tokenizer.get_vocab():
            raise ValueError(f"`eos_token` is {args.eos_token!r}, which is not one token of this tokenizer. Name one.")
        tokenizer.eos_token = args.eos_token


def _add_tokens(models: Models, source: PreTrainedTokenizerBase, can_grow: bool) -> None:
    known = models.tokenizer.get_vocab()
    new = [token for token in source.added_tokens_decoder.values() if token.content not in known]
    grows = len(models.tokenizer) + len(new) > vocabulary_size(models.policy)
    if (new or grows) and not can_grow:
        raise ValueError(
            "The chat template brings tokens that the model lacks. Under an adapter or sharding "
            "they cannot be added here: add them to the tokenizer, call `resize_token_embeddings`, save "
            "both, and train from that folder. An adapter then needs the embeddings in `modules_to_save`."
        )
    models.tokenizer.add_tokens(new)
    if grows:
        model = base_model(models.policy)
        model.resize_token_embeddings(len(models.tokenizer), mean_resizing=model.device.type != "meta")
