import io
import struct
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image

from tests.support.vision import IMAGE, OraclePrompt, chat, picture, vision_processor
from umbel.data.encoder import Encoder
from umbel.data.images import read_image
from umbel.data.rows import RowCursor, all_rows
from umbel.modeling.vision import Vision

SLOT, WHAT = {"type": "image"}, {"type": "text", "text": "what"}


@pytest.fixture
def encoder():
    processor = vision_processor("qwen3-vl")
    return Encoder(processor.tokenizer, processor=processor, vision=Vision(processor, IMAGE))


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def claiming(width, height):
    """A PNG whose header states this size. Decoding it would fail."""
    data = saved(picture(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_every_way_to_give_an_image_is_the_same_prompt(encoder, tmp_path):
    image = picture(1)
    image.save(path := tmp_path / "é 1.png")
    rows = [
        *({"prompt": chat("what"), "image": each} for each in (image, path, str(path), saved(image))),
        {"prompt": chat("what"), "image": None, "images": [{"bytes": None, "path": str(path)}]},
        {"prompt": chat([SLOT | {"text": None}, WHAT | {"image": None}]), "images": [image]},
        {"prompt": chat([SLOT | {"image": image}, WHAT])},
        {"prompt": chat([SLOT | {"path": str(path)}, WHAT])},
    ]
    (key,) = {encoder.encode(row, 0).key for row in rows}
    assert key[0] == OraclePrompt(encoder.processor, rows[0])
    other = encoder.encode({"prompt": chat("what"), "image": picture(2)}, 0)
    assert other.ids == key[0] and other.key != key
    assert rows[0]["prompt"] == chat("what") and encoder.encode(rows[3], 0).row["image"] == image


def test_empty_blocks_are_filled_in_order_around_a_full_one(encoder):
    row = {"prompt": chat([SLOT, SLOT | {"image": picture(2)}, SLOT, WHAT]), "images": [picture(1), picture(3)]}
    (span,) = encoder.encode(row, 0).images
    assert all(np.array_equal(ours, picture(seed)) for ours, seed in zip(span.pixels, (1, 2, 3), strict=True))


def test_a_cut_before_the_image_moves_it(encoder):
    row = {"prompt": chat([WHAT, SLOT, WHAT]), "image": picture(1)}
    whole = encoder.encode(row, 0)
    encoder.max_length = len(whole.ids) - 4
    with pytest.warns(UserWarning, match="keep their last"):
        cut = encoder.encode(row, 0)
    assert cut.ids == whole.ids[4:] and cut.images[0].start == whole.images[0].start - 4


def test_an_image_is_read_as_a_viewer_shows_it():
    upright, turn = picture(1), Image.Exif()
    turn[0x0112] = 6
    grey = upright.convert("L")
    files = [
        (saved(upright.rotate(90, expand=True), exif=turn), upright),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), Image.new("RGB", (4, 4), "white")),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
        (saved(upright.convert("CMYK"), "TIFF"), upright),
    ]
    for data, expected in files:
        assert np.array_equal(read_image(data, 0, 10**6), expected)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"image": "nowhere.png"}, "'nowhere.png' of row 7 is missing"),
        ({"image": b"not a picture"}, "image of row 7 cannot be read"),
        ({"image": saved(picture(1, (200, 200)))[:300]}, "image of row 7 cannot be read"),
        ({"image": claiming(9000, 9000)}, "row 7 has 9000 × 9000 pixels, and `max_image_pixels`"),
        ({"image": claiming(10**5, 10**5)}, "row 7 has more pixels"),
        ({"image": "https://127.0.0.1/a.png"}, "row 7 is a URL"),
        ({"image": picture(1), "images": [picture(1)]}, "Row 7 has both"),
        ({"image": 5}, "row 7 is 5"),
        ({"image": picture(1), "prompt": "what"}, "must be a list of messages"),
        ({"image": picture(1), "prompt": chat([SLOT, SLOT, WHAT])}, "1 images, and its prompt has 2 places"),
        ({"image": picture(1), "prompt": chat([WHAT])}, "1 images, and its prompt has 0 places"),
        ({"image": picture(1), "prompt": chat("what <image><image>")}, "1 images, and its prompt has 2 places"),
        ({"prompt": chat("what <image>"), "image": None}, "Row 7 contains the placeholder"),
        ({"prompt": "what <image>"}, "Row 7 has the token that stands for an image"),
        ({"prompt": chat([{"type": "video"}])}, "Row 7 has a block of type 'video'"),
    ],
)
def test_a_bad_row_is_named(encoder, row, words):
    with pytest.raises((ValueError, TypeError, FileNotFoundError, NotImplementedError), match=words):
        encoder.encode({"prompt": chat("what")} | row, 7)


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"P", "PA", "I;16N"}))
def test_grey_is_grey_in_every_mode(mode):
    grey, scales = Image.new("RGB", (4, 4), (128, 128, 128)), {"I": 128 * 257, "F": 0.5, "1": 1}
    if mode[0] in "IF1":
        image = Image.new(mode, (4, 4), scales[mode[0]])
    else:
        image = grey.convert({"La": "LA", "RGBa": "RGBA"}.get(mode, mode)).convert(mode)
    assert np.abs(np.asarray(read_image(image, 0, 100)).astype(int) - (255 if mode == "1" else 128)).max() <= 2


def test_marks_in_the_text_say_where_the_images_go(encoder):
    marked = [*chat("<image>a"), {"role": "assistant", "content": "b"}, *chat("c<image>d")]
    texts = [[{"type": "text", "text": text}] for text in "acd"]
    blocks = [*chat([SLOT, *texts[0]]), marked[1], *chat([*texts[1], SLOT, *texts[2]])]
    ours, expected = (
        encoder.encode({"prompt": each, "images": [picture(1), picture(2)]}, 0) for each in (marked, blocks)
    )
    assert ours.key == expected.key and sum(len(span.pixels) for span in ours.images) == 2


def test_text_between_images_cannot_stand_for_one(encoder):
    def prompt(text):
        return encoder.encode(
            {"prompt": chat([SLOT, {"type": "text", "text": text}, SLOT]), "images": [picture(1)] * 2}, 0
        )

    assert prompt("<image></s>").ids.count(encoder.vision.token) == prompt("a").ids.count(encoder.vision.token)
    assert encoder.tokenizer.eos_token_id not in prompt("<image></s>").ids


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("column", ["image", "images"])
def test_a_data_sets_images_are_checked_before_they_are_decoded(encoder, column, streams):
    cells = [{"bytes": data, "path": None} for data in (saved(picture(1)), claiming(9000, 9000))]
    rows = datasets.Dataset.from_list(
        [{"prompt": chat("what"), column: cell if column == "image" else [cell]} for cell in cells]
    ).cast_column(column, datasets.Image() if column == "image" else datasets.List(datasets.Image()))
    rows = rows.to_iterable_dataset() if streams else rows

    with pytest.raises(ValueError, match="row 1 has 9000 × 9000"):
        encoder.check(all_rows(rows))
    ((index, row),) = RowCursor(rows, None).take(1)
    assert encoder.encode(row, index).row[column] in (picture(1), [picture(1)])
    assert "decode=True" in repr(rows.features)  # the user's own is as it was


def test_so_are_those_within_its_prompts(encoder):
    block = {"type": datasets.Value("string"), "image": datasets.Image()}
    message = {"role": datasets.Value("string"), "content": datasets.List(block)}
    row = {"prompt": chat([SLOT | {"image": {"bytes": claiming(9000, 9000), "path": None}}])}
    rows = datasets.Dataset.from_list([row], datasets.Features(prompt=datasets.List(message)))
    with pytest.raises(ValueError, match="row 0 has 9000 × 9000"):
        encoder.check(all_rows(rows))
