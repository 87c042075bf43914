from tests.support.models import flat
from umbel.modeling import sharding


def weights(model):
    """As one vector, whole even if the model is sharded."""
    return flat(map(sharding.whole, dict.fromkeys(sharding.named_tensors(model).values())))
