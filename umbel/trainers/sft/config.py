"""The options of `SFTTrainer`."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from transformers import TrainingArguments

from umbel.config.options import Rule, option
from umbel.config.rows import TemplateConfig
from umbel.trainers.sft.packing import Strategy

_PACKING = Rule(lambda config: config.packing or config.eval_packing, "`packing=True`")


@dataclass
class SFTConfig(TemplateConfig):
    """The options of `SFTTrainer`, with the names and defaults of TRL's `SFTConfig`."""

    _fixed_while_training = TemplateConfig._fixed_while_training | {
        *("dataset_text_field", "completion_only_loss", "assistant_only_loss", "packing", "packing_strategy")
    }

    learning_rate: float = option(2e-5, "The initial learning rate of the optimizer.")
    loss_type: Literal["nll", "dft", "chunked_nll"] = option(
        "nll",
        "The loss. 'nll' is the standard negative log-likelihood, and 'chunked_nll' is another name for it. 'dft' "
        "(dynamic fine-tuning) weights each token's loss by the token's probability.",
    )
    completion_only_loss: bool | None = option(
        None,
        "Whether to exclude the prompt's tokens from the loss. By default, this is on for rows that have a `prompt` "
        "and a `completion`.",
    )
    assistant_only_loss: bool = option(
        False, "Whether to compute the loss only on the assistant's turns of a conversation."
    )
    dataset_text_field: str = option("text", "The name of the dataset column that contains plain text.")

    packing: bool = option(
        False,
        "Whether each entry of a batch holds as many rows as fit in `max_length` tokens, instead of one row. Packed "
        "rows never attend to each other.",
    )
    packing_strategy: Strategy = option(
        "bfd",
        "How rows are packed. 'bfd' (best-fit decreasing) truncates rows that are longer than `max_length`. "
        "'bfd_split' splits those rows and keeps all their tokens. 'wrapped' keeps the rows in order, and splits a row "
        "wherever an entry is full.",
        needs=_PACKING,
    )
    eval_packing: bool | None = option(
        None,
        "Whether to pack the evaluation dataset too, with the same truncation and splitting. The default is the value "
        "of `packing`.",
    )
    shuffle_dataset: bool | None = option(
        False,
        "Whether to shuffle a streaming dataset, and to shuffle the rows before packing. Other datasets are shuffled "
        "in each epoch in either case, unless `train_sampling_strategy` is 'sequential'.",
    )

    remove_unused_columns: bool | None = option(
        True,
        "Whether to drop the dataset columns that training does not use. Set it to False to read them in a custom "
        "`token_loss`.",
    )
    dataset_kwargs: dict[str, Any] | str | None = option(
        None,
        "Accepted for compatibility with TRL, and ignored. Rows that have `input_ids` are always used without further "
        "preparation.",
        Rule(lambda given: set(given) <= {"skip_prepare_dataset"}, "a dict with no key but 'skip_prepare_dataset'"),
    )

    def check(self) -> None:
        super().check()
        if (self.packing or self.eval_packing) and self.max_length is None:
            raise ValueError("Packing fills each entry of a batch up to `max_length`. Give that a value.")

    @classmethod
    def given(cls, args: Any) -> Self:
        """Return `args` as an `SFTConfig`. As in TRL, plain `TrainingArguments` are accepted too."""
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
