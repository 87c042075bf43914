"""Training on images gives the update of an oracle that runs each sequence alone, on its processor's own outputs."""

import pytest

from tests.support.training import assert_matches_oracle, train
from tests.support.vision import READ_IMAGES, image_rows, oracle_prompts, vision_model, vision_processor

ROWS = image_rows()


def train_on_images(name="smolvlm", rows=ROWS, model=None, extra=None, **options):
    extra = {"processing_class": vision_processor(name)} | (extra or {})
    return train(
        model=model or vision_model(name), rows=rows, extra=extra, **{"per_device_train_batch_size": 16} | options
    )


@pytest.mark.parametrize("name", READ_IMAGES)
def test_update_equals_the_oracles(name):
    options = {"beta": 0.1, "temperature": 0.8, "num_iterations": 2, "max_steps": 2, "gradient_checkpointing": True}
    trainer = train_on_images(name, learning_rate=0.003, **options)

    assert all(trainer.fast_paths[path] for path in ("prefix_tree", "reference/prefix_tree", "chunked_head", "engine"))
    assert_matches_oracle(trainer, oracle_prompts(vision_processor(name), ROWS))
