import pytest

from tests.support.models import tiny_model, tiny_tokenizer


@pytest.fixture
def base(tmp_path):
    """The folder of a stored model."""
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")
