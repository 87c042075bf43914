"""The options of `SFTTrainer`."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from transformers import TrainingArguments

from umbel.config.options import Rule, option
from umbel.config.rows import RowConfig

_PACKING = Rule(lambda config: config.packing or config.eval_packing, "`packing=True`")


@dataclass
class SFTConfig(RowConfig):
    """TRL's `SFTConfig`, by the same names and defaults."""

    _fixed_once_built = RowConfig._fixed_once_built | {"chat_template_path", "eos_token"}
    _fixed_while_training = RowConfig._fixed_while_training | {
        *("dataset_text_field", "completion_only_loss", "assistant_only_loss", "packing", "packing_strategy")
    }

    learning_rate: float = option(2e-5, "The optimizer's initial learning rate.")
    loss_type: Literal["nll", "dft", "chunked_nll"] = option(
        "nll", "'dft' weights each token's loss by its probability. 'chunked_nll' is another name for 'nll'."
    )
    completion_only_loss: bool | None = option(
        None, "Train on no token of the prompt. By default, for rows with a `prompt` and a `completion`."
    )
    assistant_only_loss: bool = option(False, "Train on the assistant's turns alone.")
    dataset_text_field: str = option("text", "The column of plain texts.")
    chat_template_path: str | None = option(
        None, "A Jinja file to use as the chat template, or a tokenizer to take that and its special tokens from."
    )
    eos_token: str | None = option(None, "The token that ends a text, in place of the tokenizer's.")

    packing: bool = option(False, "Fill each entry of a batch with rows, up to `max_length`. They stay apart.")
    packing_strategy: Literal["bfd", "bfd_split", "wrapped"] = option(
        "bfd",
        "'bfd' cuts long rows short, 'bfd_split' keeps their rest as further rows, and 'wrapped' splits any row.",
        needs=_PACKING,
    )
    eval_packing: bool | None = option(None, "Whether an evaluation's rows are cut so too. By default, as `packing`.")
    shuffle_dataset: bool | None = option(
        False, "Shuffle a stream, and the rows before they are packed. Other data is shuffled in each epoch anyway."
    )

    remove_unused_columns: bool | None = option(True, "Leave a row's other columns out of what `token_loss` gets.")
    dataset_kwargs: dict[str, Any] | str | None = option(
        None,
        "Accepted for TRL's sake. Rows with `input_ids` are always taken as they are.",
        Rule(lambda given: set(given) <= {"skip_prepare_dataset"}, "a dict with no key but 'skip_prepare_dataset'"),
    )

    def check(self) -> None:
        super().check()
        if (self.packing or self.eval_packing) and self.max_length is None:
            raise ValueError("Packing fills each entry of a batch up to `max_length`. Give that a value.")

    @classmethod
    def given(cls, args: Any) -> Self:
        """As in TRL, plain `TrainingArguments` will do."""
        if type(args) is TrainingArguments:
            return cls(**{field.name: getattr(args, field.name) for field in fields(args) if field.init})
        return super().given(args)

    @property
    def is_sequential(self) -> bool:
        return self.train_sampling_strategy == "sequential"

    @property
    def shuffle_seed(self) -> int | None:
        is_ordered = self.is_sequential and not self.shuffle_dataset
        return None if is_ordered else self.seed if self.data_seed is None else self.data_seed

    @property
    def row_length(self) -> int:
        return (self.max_length or 0) if self.packing else 0
