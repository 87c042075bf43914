"""Teach SmolVLM-256M-Instruct to count the shapes in an image. This runs on a laptop.

python examples/vision.py
"""

import random

from PIL import Image, ImageDraw
from transformers import AutoProcessor

from umbel import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 256  # Each image is one small tile. The processor's default of 17 large tiles would need a GPU.
COLORS = ["red", "blue", "green", "orange", "purple"]
QUESTION = "How many shapes are there? Reply with a digit."


def draw_shapes(count: int, draw: random.Random) -> Image.Image:
    image, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // 3
    pen = ImageDraw.Draw(image)
    for place in draw.sample(range(9), count):
        left, top = (cell * part + draw.randint(6, 22) for part in divmod(place, 3))
        draw.choice([pen.ellipse, pen.rectangle])((left, top, left + 56, top + 56), fill=draw.choice(COLORS))
    return image


def shape_rows(count: int, seed: int) -> list[dict]:
    draw, answers = random.Random(seed), [number % 5 + 1 for number in range(count)]
    prompt = [{"role": "user", "content": QUESTION}]
    return [{"prompt": prompt, "image": draw_shapes(answer, draw), "answer": str(answer)} for answer in answers]


def with_shuffled_images(rows: list[dict]) -> list[dict]:
    images = random.Random(0).sample([row["image"] for row in rows], len(rows))
    return [row | {"image": image} for row, image in zip(rows, images, strict=True)]


def correct(completions, answer, **_):
    """Return 1 for each reply that is the right digit and nothing else, and 0 otherwise."""
    return [float(reply[0]["content"].strip(" .") == digit) for reply, digit in zip(completions, answer, strict=True)]


def main() -> None:
    tile = {"longest_edge": SIDE}
    processor = AutoProcessor.from_pretrained(
        MODEL, do_image_splitting=False, size=tile, max_image_size=tile, image_seq_len=16
    )
    config = GRPOConfig(
        output_dir="outputs/vision",
        per_device_train_batch_size=40,  # 5 images × 8 completions
        per_device_eval_batch_size=80,
        max_completion_length=6,
        learning_rate=3e-6,
        max_steps=30,
        logging_steps=5,
        save_strategy="no",
        gradient_checkpointing=False,
        freeze_vision_tower=True,
    )
    held_out = shape_rows(60, seed=1)
    trainer = GRPOTrainer(MODEL, correct, config, shape_rows(200, seed=0), held_out, processor)

    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    shuffled = trainer.evaluate(with_shuffled_images(held_out), metric_key_prefix="shuffled")["shuffled_reward"]
    trainer.save_model()
    print(f"\nHeld-out accuracy: {before:.2f} before, {after:.2f} after, {shuffled:.2f} with the images shuffled.")


if __name__ == "__main__":
    main()
