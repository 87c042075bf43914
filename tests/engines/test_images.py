"""Images with real vLLM, and text-only training of checkpoints that have a vision tower."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM

from tests.engines.lasting import by_version, lasting, wait_for_tokens
from tests.support.models import tiny_tokenizer
from tests.support.training import assert_matches_oracle, logged, make_trainer, samples_of, train
from tests.support.vision import (
    AXES,
    IDS,
    IMAGE,
    OraclePrompt,
    chat,
    image_rows,
    oracle_prompts,
    picture,
    template,
    vision_model,
    vision_processor,
)
from umbel import EngineError, Prompt
from umbel.generation import Request, Sampling
from umbel.modeling.vision import Vision

ROWS = image_rows()
GAP = "sampling/sampling_logp_difference/max"
WIDE = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}  # as vLLM's kernels need
QWEN = WIDE | {"rope_parameters": AXES | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
QWEN3_5 = QWEN | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
ADAPTERS = ["--enable-lora", "--max-lora-rank", "8"]


def qwen_processor():
    """Return a processor with the official special tokens and a video processor, both of which vLLM expects."""
    marks = {"<image>": "image_pad", "<video>": "video_pad", "<boi>": "vision_start", "<eoi>": "vision_end"}
    marks = {ours: f"<|{theirs}|>" for ours, theirs in marks.items()}
    core = Tokenizer(models.BPE({marks.get(token, token): number for token, number in IDS.items()}, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(list(marks.values()))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    images, videos = transformers.Qwen2VLImageProcessor(**sizes), transformers.Qwen3VLVideoProcessor(**sizes)
    placeholder = marks["<boi>"] + marks["<image>"] + marks["<eoi>"]
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template(placeholder))


def served_processor():
    """A server resizes with torchvision, so its trainer does too."""
    processor = vision_processor()
    processor.image_processor = transformers.Idefics3ImageProcessor(**processor.image_processor.to_dict())
    return processor


def on_images(model, processor, adapter=None, **options):
    extra = {"processing_class": processor, "peft_config": adapter}
    steps = {"per_device_train_batch_size": 16, "max_steps": 2, "learning_rate": 0.003, "temperature": 0.8}
    return make_trainer(model=model, rows=ROWS, extra=extra, **{"use_vllm": True} | steps | options)


def assert_trains_as_oracle(trainer):
    trainer.train()
    assert_matches_oracle(trainer, oracle_prompts(trainer.processing_class, ROWS))
    assert max(logged(trainer, GAP)) < 2e-4


def lora(targets):
    return LoraConfig(target_modules=targets, r=4, init_lora_weights=False)


def prompt_of(processor, row):
    text = processor.apply_chat_template(
        chat([{"type": "image"}, {"type": "text", "text": "what"}]), tokenize=False, add_generation_prompt=True
    )
    ids, span = Vision(processor, IMAGE).encode(text, [np.asarray(row["image"])])
    return Prompt(ids, images=(span,))


@torch.no_grad()
def naive_logprobs(model, prompt, ids, temperature=1.0):
    """By the model's own forward pass, without the image token."""
    logits = model(torch.tensor([prompt + ids]), **prompt.inputs).logits[0, -len(ids) - 1 : -1]
    logits[:, IMAGE] = -torch.inf
    return (logits / temperature).log_softmax(-1)[range(len(ids)), list(ids)]


def assert_samples_from(trainer, prompts, rows, temperature=1.0):
    backend = trainer.sampler.backend
    backend.sync()
    completions = backend.generate(prompts, Sampling(6, temperature=temperature, barred_id=IMAGE))
    for row, completion in zip(rows, completions, strict=True):
        expected = naive_logprobs(
            trainer.model, OraclePrompt(trainer.processing_class, row), completion.ids, temperature
        )
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.fixture(scope="module")
def started(launch):
    """They start side by side, and while the engine in this process is tested."""
    images = launch(parts=(vision_model(seed=7, **WIDE), served_processor()), flags=ADAPTERS)
    # On a CPU, recurrent layers run only in bf16, and their states are cached only with chunked prefill.
    flags = [*ADAPTERS, "--language-model-only", "--dtype", "bfloat16", "--no-enable-prefix-caching"]
    text = launch(parts=(vision_model("qwen3.5", seed=7, **QWEN3_5), tiny_tokenizer()), flags=flags)
    yield {"images": images, "text": text}
    images.kill()
    text.kill()


class TestBothModes:
    @pytest.fixture(scope="class", params=["colocated", "server"])
    @classmethod
    def trainer(cls, request, started):
        if request.param == "server":
            trainer = on_images(vision_model(**WIDE), served_processor(), **started["images"].wait().options())
        else:
            trainer = on_images(vision_model(**WIDE), vision_processor())
        yield trainer
        trainer.close()

    def test_update_equals_the_oracles(self, trainer):
        assert_trains_as_oracle(trainer)
        assert [len(each.prompt.images) for each in samples_of(trainer.rollouts[0])[::4]] == [1, 1, 0, 1]

    def test_nothing_cached_outlives_the_tower(self, trainer):
        prompts = [prompt_of(trainer.processing_class, row) for row in ROWS[:2]]
        assert prompts[0].ids == prompts[1].ids
        assert_samples_from(trainer, prompts, ROWS[:2])
        trainer.model.model.vision_model.embeddings.patch_embedding.weight.data.neg_()
        assert_samples_from(trainer, prompts, ROWS[:2])

    def test_the_image_token_is_not_drawn_however_likely(self, trainer):
        processor, rows = trainer.processing_class, [ROWS[0], ROWS[2]] * 8
        pair = [prompt_of(processor, ROWS[0]), Prompt(tuple(OraclePrompt(processor, ROWS[2])))]
        trainer.model.lm_head.weight.data[IMAGE] *= 1000  # its logit is in the thousands, above 0 half the time
        assert_samples_from(trainer, [replace(each, seed=seed) for seed in range(8) for each in pair], rows, 2.0)

    def test_structured_outputs(self, trainer):
        processor, backend = trainer.processing_class, trainer.sampler.backend
        backend.sync()
        sampling = Sampling(8, (processor.tokenizer.eos_token_id,), regex="[xyz]{2,3}:", barred_id=IMAGE)
        for completion in backend.generate([prompt_of(processor, ROWS[0])] * 4, sampling):
            assert re.fullmatch("[xyz]{2,3}:</s>", processor.tokenizer.decode(completion.ids))

    def test_a_stream_draws_what_generate_does(self, trainer):
        backend, sampling = trainer.sampler.backend, Sampling(6, barred_id=IMAGE)
        prompts = [replace(prompt_of(trainer.processing_class, row), seed=3) for row in ROWS[:2]]
        backend.sync()
        with backend.stream(sampling) as stream:
            futures = [stream.submit(Request(each.ids, each.seed, images=each.images)) for each in prompts]
            for future, expected in zip(futures, backend.generate(prompts, sampling), strict=True):
                assert future.result().logprobs == pytest.approx(expected.logprobs, abs=2e-4)

    def test_ids_of_another_processor_are_refused(self, trainer):
        other = vision_processor()
        other.image_processor.do_image_splitting = False
        prompt = prompt_of(other, {"image": picture(1)})
        trainer.sampler.backend.sync()
        with pytest.raises(EngineError, match=rf"processor made {len(prompt.ids)}\. .*mm.processor.kwargs"):
            trainer.sampler.backend.generate([prompt], Sampling(2, barred_id=IMAGE))


def test_three_axis_positions_with_an_adapter_on_the_tower():
    trainer = on_images(vision_model("qwen3-vl", **QWEN), qwen_processor(), lora(["q_proj", "qkv", "linear_fc1"]))
    assert_trains_as_oracle(trainer)
    trainer.close()


def test_engine_options_that_turn_images_off_are_refused():
    with pytest.raises(ValueError, match="The rows have images, but `vllm_engine_kwargs`"):
        on_images(vision_model(**WIDE), vision_processor(), vllm_engine_kwargs={"language_model_only": True})


def test_a_server_gets_an_adapter_alone_unless_it_touches_the_tower(started, tmp_path):
    options = started["images"].wait().options() | {"output_dir": tmp_path}
    on_images(vision_model(**WIDE), served_processor(), **options).sampler.backend.sync()  # the adapters' base
    for targets, is_alone in [(["up_proj"], True), (["q_proj"], False)]:
        trainer = on_images(vision_model(**WIDE), served_processor(), lora(targets), **options)
        assert_trains_as_oracle(trainer)
        assert any(tmp_path.glob("_vllm_weights/*/adapter_config.json")) == is_alone
        trainer.close()


def test_a_request_with_an_image_goes_on_after_a_pause(started):
    server = started["images"].wait()
    trainer = on_images(vision_model(**WIDE), served_processor(), **server.options())
    backend, processor, models = trainer.sampler.backend, trainer.processing_class, [trainer.start, trainer.model]
    prompt = prompt_of(processor, ROWS[0])
    with lasting(backend, Sampling(150, barred_id=IMAGE)) as stream:
        future = stream.submit(Request(prompt.ids, 0, images=prompt.images))
        wait_for_tokens(server, 2)
        stream.pause()
        trainer.model.model.vision_model.embeddings.patch_embedding.weight.data.neg_()
        backend.sync()
        for _ in range(3):  # it may be aborted before its first token
            stream.resume(1)
            stream.pause()
        stream.resume(1)
        completion = future.result()
    scores = [naive_logprobs(model, OraclePrompt(processor, ROWS[0]), completion.ids) for model in models]
    assert set(completion.versions) == {0, 1}
    assert completion.logprobs == pytest.approx(by_version(scores, completion.versions), abs=2e-4)
    trainer.close()


def test_a_server_without_its_tower_is_refused_for_images(started):
    server = started["text"].wait()
    with pytest.raises(EngineError, match=rf"{server.url} takes no images.*--language-model-only"):
        on_images(vision_model("qwen3.5", **QWEN3_5), qwen_processor(), **server.options())


def test_text_trains_a_checkpoint_with_a_tower(started, tmp_path):
    """By name, as its text class, and by an adapter that also covers the tower. The check after each sync passes."""
    server, source = started["text"].wait(), tmp_path / "source"
    vision_model("qwen3.5", **QWEN3_5).save_pretrained(source)
    options = server.options() | {"output_dir": tmp_path, "max_steps": 2, "bf16": True}

    def gap(model, adapter=None, **more):
        trainer = train(model=model, extra={"peft_config": adapter}, **options | more)
        assert any(tmp_path.glob("_vllm_weights/*/adapter_config.json")) == bool(adapter)
        trainer.close()
        return max(logged(trainer, "sampling/sync_gap"))

    assert gap(AutoModelForCausalLM.from_pretrained(source)) < 0.1
    assert gap(str(source), learning_rate=0.0) < 0.1  # which leaves the adapter's base on the server
    assert gap(str(source), lora("all-linear"), learning_rate=0.003) < 0.1
