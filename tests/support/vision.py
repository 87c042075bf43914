"""Tiny random models that read images, with their makers' own processors, and prompts for the oracles."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from PIL import Image
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.models import ATTENTION, DELTA_NET, GEMMA4, LLAMA4, MIXED_WINDOWS, SHARED, TOKENS, naive_scores
from tests.support.training import samples_of

MARKS = ["<image>", "<boi>", "<eoi>", "<video>", "<audio>", "<boa>", "<eoa>", "<global-img>", "<break>", "\n"]
MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IDS = {token: number for number, token in enumerate(TOKENS + MARKS)}
IMAGE = IDS["<image>"]
TEXT = SHARED | {"vocab_size": len(IDS)}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"initializer_range": 0.2}
QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.2}
QWEN_IDS = {
    "video_token_id": IDS["<video>"],
    "vision_start_token_id": IDS["<boi>"],
    "vision_end_token_id": IDS["<eoi>"],
}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}


def template(placeholder):
    """Like many of a processor, it passes over content that is not in blocks."""
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% for b in m.content %}"
        f"{{% if b.type == 'image' %}}{placeholder}{{% elif b.type == 'text' %}}{{{{ b.text }}}}{{% endif %}}"
        "{% endfor %} {% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )


def vision_tokenizer(**names):
    core = Tokenizer(models.BPE(IDS, [("a", "b")]))
    core.decoder = decoders.Fuse()
    core.add_special_tokens([mark for mark in MARKS if mark != "\n"])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    names = {"image_token": "<image>"} | names
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=names, model_input_names=inputs, **special
    )


def without_video(kind):
    """A video processor needs torchvision, which the tests do without."""
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


def smolvlm_processor():
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    tokenizer = vision_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<fake_token_around_image>", "<end_of_utterance>"]})
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template("<image>"))


def qwen_processor():
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    tokenizer = vision_tokenizer(video_token="<video>", vision_start_token="<boi>", vision_end_token="<eoi>")
    kind = without_video(transformers.Qwen3VLProcessor)
    return kind(images, tokenizer, None, chat_template=template("<boi><image><eoi>"))


def gemma3_processor():
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    tokenizer = vision_tokenizer(boi_token="<boi>", eoi_token="<eoi>")
    return transformers.Gemma3Processor(images, tokenizer, template("<boi>"), image_seq_length=4)


def gemma4_processor():
    if Version(transformers.__version__) < Version("5.27"):
        pytest.importorskip("torchvision", reason="older transformers needs it for this processor")
    images = transformers.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    names = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "audio", "boa", "eoa")}
    kind = without_video(transformers.Gemma4Processor)
    return kind(None, images, vision_tokenizer(**names), None, template("<image>"))


class RowsProcessor(transformers.ProcessorMixin):
    """For Mistral 3, whose own processor needs torchvision: a token for 8 × 8 pixels, and a break after each row."""

    def __init__(self, image_processor, tokenizer, chat_template):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(self, text, images=None, **options):
        output = self.image_processor(images[0], return_tensors="pt") if images else {}
        first, *others = text[0].split("<image>")
        for (height, width), rest in zip(output.get("image_sizes", ()), others, strict=True):
            first += "<break>".join(["<image>" * (width // 8)] * (height // 8)) + "<eoi>" + rest
        return {**self.tokenizer([first], **options), **output}


def pixtral_processor():
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=8)
    return RowsProcessor(images, vision_tokenizer(), template("<image>"))


def llava_processor():
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, vision_tokenizer(), chat_template=template("<image>"), **options)


@dataclass(frozen=True)
class Family:
    """A model type whose config has a part for text and one for images. Without a processor, only text is tried."""

    model_type: str
    text: dict
    tower: dict
    processor: object = None
    options: dict = field(default_factory=dict)


GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
GEMMA4_TOWER |= {"position_embedding_size": 64}
GEMMA4_IDS = {f"{name}_token_id": IDS[f"<{name}>"] for name in ("boi", "eoi", "video", "audio", "boa")}
GEMMA4_TEXT = GEMMA4 | {"vocab_size": len(IDS) + 1, "vocab_size_per_layer_input": len(IDS) + 1}

FAMILIES = {
    "smolvlm": Family(
        "idefics3",
        ATTENTION | {"model_type": "llama", "vocab_size": 96},
        TOWER | {"image_size": 16, "patch_size": 4},
        smolvlm_processor,
        {"scale_factor": 2, "pad_token_id": 0},
    ),
    "qwen3-vl": Family(
        "qwen3_vl",
        ATTENTION | {"rope_parameters": AXES},
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        qwen_processor,
        QWEN_IDS,
    ),
    "qwen3.5": Family("qwen3_5", DELTA_NET | {"rope_parameters": AXES}, QWEN_TOWER, qwen_processor, QWEN_IDS),
    "gemma3": Family(
        "gemma3",
        ATTENTION | MIXED_WINDOWS | {"query_pre_attn_scalar": 8, "sliding_window": 6},
        TOWER | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
        gemma3_processor,
        {"mm_tokens_per_image": 4, "boi_token_index": IDS["<boi>"], "eoi_token_index": IDS["<eoi>"]},
    ),
    "gemma4": Family("gemma4", GEMMA4_TEXT, GEMMA4_TOWER, gemma4_processor, GEMMA4_IDS),
    "gemma4-two-way": Family(
        "gemma4",
        GEMMA4_TEXT | {"use_bidirectional_attention": "vision", "sliding_window": 72},
        GEMMA4_TOWER,
        gemma4_processor,
        GEMMA4_IDS,
    ),
    "mistral3": Family(
        "mistral3",
        ATTENTION | {"model_type": "mistral", "sliding_window": None},
        TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 8},
        pixtral_processor,
    ),
    "llava": Family(
        "llava",
        ATTENTION | {"model_type": "llama"},
        TOWER | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8, "num_hidden_layers": 2},
        llava_processor,
    ),
    "llama4": Family(
        "llama4",
        LLAMA4,
        TOWER
        | {"image_size": 16, "patch_size": 4, "intermediate_size": 64, "vision_output_dim": 24}
        | {"projector_input_dim": 24, "projector_output_dim": 24},
    ),
}
READ_IMAGES = [name for name, family in FAMILIES.items() if family.processor]


def vision_model(name="smolvlm", seed=0, **text):
    family = FAMILIES[name]
    parts = {"text_config": TEXT | family.text | text, "vision_config": dict(family.tower)}
    config = AutoConfig.for_model(family.model_type, **parts, **family.options, initializer_range=0.2)
    config.image_token_id = IMAGE
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.dim() > 1 and not parameter.any():  # as Gemma's projector starts, no image would matter
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()


def vision_processor(name="smolvlm"):
    return FAMILIES[name].processor()


def picture(seed, size=(24, 16)):
    blocks = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size)


def chat(content):
    return [{"role": "user", "content": content}]


def image_rows():
    """Equal words with different images, a text row, and two images with text between them."""
    between = [{"type": "image"}, {"type": "text", "text": "or"}, {"type": "image"}, {"type": "text", "text": "which"}]
    rows = [
        {"prompt": chat("what"), "image": picture(1)},
        {"prompt": chat("what"), "image": picture(2)},
        {"prompt": chat("say yak"), "image": None},
        {"prompt": chat(between), "images": [picture(3, (16, 40)), picture(1)]},
    ]
    return [row | {"number": number} for number, row in enumerate(rows)]


class OraclePrompt(tuple):
    """The ids that the processor itself makes of a row, with its other outputs as `inputs`."""

    def __new__(cls, processor, row, barred=IMAGE, device="cpu"):
        images = row.get("images") or ([row["image"]] if row.get("image") else [])
        content = row["prompt"][0]["content"]
        if isinstance(content, str):
            content = [*({"type": "image"} for _ in images), {"type": "text", "text": content}]
        text = processor.apply_chat_template(chat(content), tokenize=False, add_generation_prompt=True)
        inputs = dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))
        prompt = super().__new__(cls, inputs.pop("input_ids")[0].tolist())
        del inputs["attention_mask"]
        prompt.inputs = {name: each.to(device) for name, each in inputs.items() if isinstance(each, torch.Tensor)}
        prompt.barred = barred
        return prompt


def oracle_prompts(processor, rows, device="cpu"):
    """For `assert_matches_oracle`."""

    def prompt_of(sample):
        prompt = OraclePrompt(processor, rows[sample.prompt.index], device=device)
        assert prompt == sample.prompt.ids
        return prompt

    return prompt_of


def on_images(name="smolvlm", extra=None, **options):
    """The keywords for any of the tests' trainers."""
    defaults = {
        "model": vision_model(name),
        "rows": image_rows(),
        "per_device_train_batch_size": 16,
        "learning_rate": 0.003,
    }
    return defaults | {"extra": {"processing_class": vision_processor(name)} | (extra or {})} | options


def prompts_of(name="smolvlm", device="cpu"):
    return oracle_prompts(vision_processor(name), image_rows(), device)


@torch.no_grad()
def assert_sampled_as_alone(trainer, name="smolvlm"):
    prompt_of = prompts_of(name)
    for sample in samples_of(trainer.rollouts[0]):
        expected, _ = naive_scores(trainer.start, prompt_of(sample), sample.completion.ids, trainer.args.temperature)
        torch.testing.assert_close(torch.tensor(sample.completion.logprobs), expected, rtol=0, atol=3e-4)
