"""Loading a run's models, without placing them yet, so that its data can be checked against them first."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from umbel.config.base import BaseConfig
from umbel.config.rows import RowConfig
from umbel.data.encoder import Encoder
from umbel.data.limit import LengthLimit
from umbel.data.reader import Reader
from umbel.data.template import ChatTemplate, RunDate
from umbel.learning.adapters import freezes_base
from umbel.learning.policy import empty_policy, load_options, load_policy, policy_tokenizer, require_separate_model
from umbel.learning.processor import StoredProcessor, holds_images
from umbel.learning.teacher import TeacherSource, load_teacher, teachers_by_id
from umbel.modeling.traits import context_length
from umbel.modeling.vision import Vision, image_token
from umbel.utils.classifiers import as_classifier
from umbel.utils.language_models import require_language_model
from umbel.utils.models import base_model
from umbel.utils.seeds import seeded


@dataclass(frozen=True)
class Models:
    """A run's models, with the tokenizer and the processor that turn rows into their inputs.

    Attributes:
        processing_class: The tokenizer or processor that the user gave. Defaults to the tokenizer, or to the processor
            if the rows have images.
        name: The name or folder from which the policy was loaded, if any.
        processor: The processor, if the model reads images.
        vision: The handling of images, which is set only if the rows may have images.
        stored_processor: The processor to save with the model, unless the user gave one.
        samples: Whether the trainer samples the completions that it trains on.
    """

    policy: nn.Module
    tokenizer: PreTrainedTokenizerBase
    processing_class: Any
    teacher: nn.Module | dict[str, nn.Module] | None
    name: str | None
    processor: Any = None
    vision: Vision | None = None
    stored_processor: StoredProcessor | None = None
    samples: bool = False
    date: RunDate = field(default_factory=RunDate)
    _templates: dict[str, ChatTemplate] = field(default_factory=dict)

    @classmethod
    def load(
        cls,
        model: str | Path | nn.Module | None,
        args: BaseConfig,
        processing_class: Any = None,
        quantization_config: Any = None,
        teacher_model: TeacherSource | None = None,
        teacher_processing_class: PreTrainedTokenizerBase | None = None,
        datasets: Iterable[Any] = (),
        samples: bool = False,
        is_agent: bool = False,
        peft_config: Any = None,
        trains: bool = True,
        loads_weights: bool = True,
    ) -> "Models":
        """Load the policy, its tokenizer and processor, and any teachers.

        Args:
            samples: Whether the run samples completions. If so, the image token is never sampled.
            is_agent: Whether the run plays episodes, which may receive images even if no row has any.
        """
        if model is None:
            raise ValueError("There is no model to train. Pass `model`, or a `model_init` that returns one.")
        for each in teachers_by_id(teacher_model).values():
            require_separate_model(model, each, "teacher_model")
        if teacher_model is None and teacher_processing_class is not None:
            raise ValueError("`teacher_processing_class` has no teacher. Pass `teacher_model` too, or remove it.")
        is_frozen = not trains or (peft_config is not None and freezes_base(peft_config))
        # A classifier's new head must be the same on every rank, and in a resumed run.
        with seeded(args.seed, "head") if args.trains_classifier else nullcontext():
            policy = (
                load_policy(model, args, quantization_config, is_frozen)
                if loads_weights
                else empty_policy(str(model), args)
            )
            if args.trains_classifier:
                policy = as_classifier(policy)
            else:
                require_language_model(policy, "model", peft_config)
        name = None if isinstance(model, nn.Module) else str(model)
        tokenizer, teacher = policy_tokenizer(processing_class, policy, name, args), None
        if teacher_model is not None:
            teacher = load_teacher(teacher_model, teacher_processing_class, tokenizer, args)
        given = tokenizer if processing_class is None else processing_class
        if args.trains_classifier or (token := image_token(base_model(policy))) is None:
            return cls(policy, tokenizer, given, teacher, name, samples=samples)

        has_images, stored, processor = holds_images(datasets), None, processing_class
        if is_agent and not has_images:
            has_images = None
        if not isinstance(processor, ProcessorMixin):
            stored = StoredProcessor.load([name, base_model(policy).name_or_path], tokenizer, load_options(args))
            if has_images:
                stored.require()
            elif not (is_agent and processing_class is None and stored.processor):
                has_images = False
            processor = stored.processor
        vision = Vision(processor, token, samples) if has_images is not False else None
        if vision and has_images is None and not _could_take_images(vision, teacher, args):
            vision = None
        given = processor if has_images and processing_class is None else given
        return cls(policy, tokenizer, given, teacher, name, processor, vision, stored, samples)

    def encoder(self, args: RowConfig, reader: Reader, limit: LengthLimit | None) -> Encoder:
        """Return an encoder with the config's current options, for a trainer that does not sample.

        Its samples will be truncated to `limit`.
        """
        return Encoder(
            self.tokenizer,
            reader,
            max_tokens=limit.tokens if limit and not limit.keeps_end else None,
            template_options=dict(args.chat_template_kwargs or {}),  # type: ignore[arg-type]
            max_image_pixels=args.max_image_pixels,
            **self.encoder_parts,
        )

    @property
    def encoder_parts(self) -> dict[str, Any]:
        """The keyword arguments that all of a run's encoders share."""
        return {"processor": self.processor, "vision": self.vision, "date": self.date, "templates": self._templates}

    @property
    def context(self) -> int | None:
        """The smallest context length among the policy and the teachers."""
        lengths = (context_length(base_model(each)) for each in (self.policy, *teachers_by_id(self.teacher).values()))
        return min(filter(None, lengths), default=None)


def _could_take_images(vision: Vision, teacher: Any, args: BaseConfig) -> bool:
    """Return whether the run could handle images. If not, a run that only might get images goes on with text alone."""
    if any(image_token(base_model(each)) != vision.token for each in teachers_by_id(teacher).values()):
        return False
    try:
        vision.example(0)
    except Exception:  # Each processor raises its own kinds of error.
        return False
    return not getattr(args, "use_transformers_continuous_batching", False)
