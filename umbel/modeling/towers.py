"""The parts of a multimodal model: its language model, its image encoder and the projector between them."""

from torch import nn

from umbel.modeling.own_heads import is_own_head
from umbel.utils.classifiers import output_head
from umbel.utils.models import base_model

_PROJECTORS = ("merger", "projector", "connector")  # some models keep the projector inside the encoder


def is_composite(model: nn.Module) -> bool:
    config = base_model(model).config
    return config.get_text_config() is not config


def beside_language_model(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters outside the language model, which a forward pass on text alone never uses."""
    base = base_model(model)
    own = {each for part in (base.get_decoder(), output_head(base)) for each in part.parameters()}
    return [each for name, each in base.named_parameters() if each not in own and not is_own_head(name)]


def image_encoder_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the image encoder's parameters, including those of adapters and excluding those of the projector.

    The list is empty if the model has no image encoder.
    """
    base = base_model(model)
    if not is_composite(base) or (encoder := base.get_encoder(modality="image")) in (base, base.base_model):
        return []
    return [each for name, each in encoder.named_parameters() if not any(word in name for word in _PROJECTORS)]
