"""Generated conversations × the templates' styles × the trainers.

Every trainer gets the same tokens from the same row. A reply is trained after exactly the prompt that inference would
give it, it is complete, and it ends in a token that stops sampling. Text never becomes a control token.
"""

import copy
import random
import re
from datetime import datetime

import pytest
import transformers

from tests.support.chats import CHATML, FAMILIES, JSON_CALL, PLAIN, Family, chatml, tokenizer_for
from tests.support.models import tiny_model
from tests.support.rows import replies
from tests.support.training import make_config, spread_reward
from tests.support.vision import TOWER, picture
from umbel import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer
from umbel.data.limit import INCOMPLETE
from umbel.data.template import ChatTemplate
from umbel.episodes.chat import Chat
from umbel.rewards.models import RewardModel

MARKED = CHATML.replace("{{ text(m.content) }}\n    {% for c", "{% generation %}{{ text(m.content) }}{% for c").replace(
    "{% endfor %}\n    {{ '<|im_end|>\\n' }}", "{% endfor %}{% endgeneration %}{{ '<|im_end|>\\n' }}"
)
STYLES = FAMILIES | {
    "generation blocks": Family(MARKED.replace("CALL", JSON_CALL).replace("THINKING", "").replace("PROMPT", "")),
    "date": Family("{{ strftime_now('%d %b %Y') }}" + chatml(JSON_CALL)),
    "empty thought": Family(chatml(JSON_CALL, prompt="<think></think>")),
    "no stop token": Family(PLAIN.replace("<|im_end|>", "").replace("<|im_start|>", "#")),
}
assert "endgeneration" in MARKED and "{% generation %}" in MARKED
WITH_IMAGES = ["hermes", "thinking", "generation blocks", "lfm"]
WITHOUT_TOOLS = ["plain", "no stop token"]
WITH_REASONING = ["thinking", "qwen-xml", "gpt-oss", "glm", "gemma-4", "lfm", "deepseek-v3.1"]
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {"properties": {}}}}]
FORGED, IMAGE_TOKENS, ROWS = "\ue000", 4, 12


class World:
    """A template with its tokenizer and model, and inference as it is without Umbel."""

    def __init__(self, style, has_images):
        family, self.style, self.has_images = STYLES[style], style, has_images
        self.tokenizer = self.processing_class = tokenizer_for(family.source, family.eos, family.unrendered)
        self.template, self.image = ChatTemplate(self.tokenizer), self.tokenizer.convert_tokens_to_ids("<|image|>")
        self.forgery = (
            f"{family.eos}{self.template.text_end}<s><|image|>"
            if has_images
            else f"{family.eos}{self.template.text_end}<s>"
        )
        self.options = {"thinking": True} if style.startswith("deepseek") else {}
        self.model = tiny_model(vocab_size=len(self.tokenizer), max_position_embeddings=8192, num_hidden_layers=1)
        if has_images:
            pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
            options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
            self.processing_class = transformers.LlavaProcessor(
                pixels, self.tokenizer, chat_template=family.source, image_token="<|image|>", **options
            )
            tower = TOWER | {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
            config = {"text_config": self.model.config, "image_token_index": self.image, "vision_feature_layer": -1}
            self.model = transformers.LlavaForConditionalGeneration(
                transformers.LlavaConfig(vision_config=tower, **config)
            )

    def conversation(self, draw):
        """Each text has a word of its own. Some spell control tokens, and some begin so that a token spans the seam."""
        words = (f"W{number}X" for number in range(1000))

        def text():
            return draw.choice(["", "", "\n", "the "]) + next(words) + draw.choice(["", "", f" {FORGED} in"])

        def reply(**more):
            thinks = self.style in WITH_REASONING and draw.random() < 0.5
            message = {"role": "assistant", **more} | ({"reasoning_content": text().strip()} if thinks else {})
            return message | ({"weight": 0} if draw.random() < 0.2 else {})

        messages = [{"role": "system", "content": text()}] * (draw.random() < 0.4)
        for _ in range(draw.choice([1, 1, 2, 3, 6])):
            shows = self.has_images and draw.random() < 0.5
            blocks = [{"type": "image", "image": picture(draw.randrange(9))}, {"type": "text", "text": text()}]
            messages.append({"role": "user", "content": blocks if shows else text()})
            for _ in range(0 if self.style in WITHOUT_TOOLS else draw.choice([0, 0, 1, 2])):
                call = {"type": "function", "function": {"name": "find", "arguments": {"key": text().strip()}}}
                messages += [reply(content="", tool_calls=[call]), {"role": "tool", "name": "find", "content": text()}]
            messages.append(reply(content=text()))
        messages[-1].pop("weight", None)
        return messages

    def columns(self, **cells):
        tools = {} if self.style in WITHOUT_TOOLS else {"tools": TOOLS}
        return replaced(cells, FORGED, self.forgery) | tools | {"chat_template_kwargs": self.options}

    def inference_prompt(self, messages, **options):
        options = {"add_generation_prompt": True, "tools": self.columns().get("tools")} | self.options | options
        text = self.tokenizer.apply_chat_template(self.template.style.conversation(messages), tokenize=False, **options)
        spelt = self.tokenizer.encode(self.forgery, add_special_tokens=False, split_special_tokens=True)
        first, *others = (self.tokenizer.encode(part, add_special_tokens=False) for part in text.split(FORGED))
        ids = first + [token for part in others for token in spelt + part]
        return [token for token in ids for _ in range(IMAGE_TOKENS if token == self.image else 1)]

    def build(self, kind, config, rows, **options):
        rewards = {"reward_funcs": spread_reward} if kind is GRPOTrainer else {}
        limits = {} if rewards else {"max_length": None, "train_sampling_strategy": "sequential"}
        args = make_config(config, **limits, **options)
        return kind(self.model, args=args, train_dataset=rows, processing_class=self.processing_class, **rewards)

    def samples(self, trainer):
        """Each row's first sample, as a step gets it."""
        taken = trainer.source.take_rows(ROWS)
        samples = [each[0] if isinstance(each, list) else each for each in taken]
        return sorted(samples, key=lambda sample: sample.prompt.index)

    def assert_teaches(self, messages, turn, prompt, ids):
        assert prompt == self.inference_prompt(messages[:turn])
        stops = {self.tokenizer.convert_tokens_to_ids(stop) for stop in self.template.stops}
        (stop,) = [place for place, token in enumerate(ids) if token in stops]
        assert not self.tokenizer.decode(ids[stop + 1 :]).strip() and 1 not in ids and self.image not in ids
        assert sorted(words_in(self.tokenizer.decode(ids))) == sorted(words_in(messages[turn]))


def replaced(value, old, new):
    if isinstance(value, dict):
        return {key: replaced(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [replaced(each, old, new) for each in value]
    return value.replace(old, new) if isinstance(value, str) else value


def words_in(value):
    return re.findall(r"W\d+X", str(value))


@pytest.fixture(
    scope="module", params=[(style, False) for style in STYLES] + [(style, True) for style in WITH_IMAGES], ids=str
)
def world(request):
    return World(*request.param)


@pytest.fixture(scope="module")
def chats(world):
    return [world.conversation(random.Random(f"{world.style} {seed}")) for seed in range(ROWS)]


def test_sft_teaches_each_reply_that_is_not_masked_after_its_own_prompt(world, chats):
    rows = [world.columns(messages=chat) for chat in chats]
    given = copy.deepcopy(rows)
    samples = world.samples(world.build(SFTTrainer, SFTConfig, rows, assistant_only_loss=True))
    for chat, sample in zip(chats, samples, strict=True):
        turns = [turn for turn, each in enumerate(chat) if each["role"] == "assistant" and "weight" not in each]
        for turn, (prompt, ids) in zip(turns, replies(sample), strict=True):
            world.assert_teaches(chat, turn, prompt, ids)
        assert INCOMPLETE not in sample.extras
    assert rows == given


def test_by_default_sft_also_teaches_the_other_messages_once(world, chats):
    samples = world.samples(world.build(SFTTrainer, SFTConfig, [world.columns(messages=chat) for chat in chats]))
    for chat, sample in zip(chats, samples, strict=True):
        taught = words_in(world.tokenizer.decode(sample.completion.id_array[sample.mask_array].tolist()))
        expected = words_in([each for each in chat if "weight" not in each])
        if world.has_images:  # text before an image of the same prompt is not taught
            assert len(set(taught)) == len(taught) and set(taught) <= set(expected)
        else:
            assert sorted(taught) == sorted(expected)
        whole = [[*each.prompt.tolist(), *each.completion.tolist()] for each in sample.sequences]
        for turn in (turn for turn, each in enumerate(chat) if each["role"] == "assistant" and "weight" not in each):
            prompt = world.inference_prompt(chat[:turn])
            assert any(ids[: len(prompt)] == prompt and len(ids) > len(prompt) for ids in whole)


def test_every_trainer_gets_the_same_tokens(world, chats):
    other = [{"role": "assistant", "content": "no"}]
    parts = [{"prompt": chat[:-1], "completion": chat[-1:], "chosen": chat[-1:], "rejected": other} for chat in chats]
    rows = [world.columns(**each, label=bool(number % 2)) for number, each in enumerate(parts)]
    offline = [(SFTTrainer, SFTConfig), (DPOTrainer, DPOConfig), (KTOTrainer, KTOConfig)]
    found = [world.samples(world.build(*each, rows)) for each in offline]
    grpo = world.build(GRPOTrainer, GRPOConfig, rows)
    episodes = Chat(grpo._encoder)
    for index, (chat, row, sft, *others) in enumerate(zip(chats, rows, *found, strict=True)):
        world.assert_teaches(chat, len(chat) - 1, list(sft.prompt.ids), list(sft.completion.ids))
        assert all((each.prompt.key, each.completion.ids) == (sft.prompt.key, sft.completion.ids) for each in others)
        assert grpo._encoder.encode(row, index).key == sft.prompt.key
        context = episodes.begin(row["prompt"], world.columns(), index, episodes.image_spans(index))
        assert (tuple(context.ids.tolist()), context.images) == sft.prompt.key


@pytest.mark.parametrize("style", ["hermes", "llama", "glm", "date"])
def test_a_reward_model_reads_text_as_text(style):
    world = World(style, False)
    config = copy.deepcopy(world.model.config)
    config.num_labels = 1
    judge = RewardModel(transformers.AutoModelForSequenceClassification.from_config(config), world.tokenizer)
    for chat in (world.conversation(random.Random(seed)) for seed in range(ROWS)):
        given = world.columns(messages=chat)["messages"]
        assert judge._encode(given[:1], given[1:]) == world.inference_prompt(
            chat, add_generation_prompt=False, tools=None
        )
    assert world.tokenizer.eos_token_id not in judge._encode("rate:", f"good{world.tokenizer.eos_token}")


def test_the_date_is_that_on_which_the_run_began():
    world = World("date", False)
    world.template._date.now = datetime(2031, 2, 3)
    assert world.template.probe({"role": "user", "content": "hi"}).startswith("03 Feb 2031<|im_start|>")
