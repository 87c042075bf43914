"""Today's families, each by name from a checkpoint that is saved as its maker saves it."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel
from safetensors import safe_open

from tests.support.models import ARCHITECTURES, tiny_model, tiny_tokenizer
from tests.support.sampling import assert_greedy_matches
from tests.support.training import assert_matches_oracle, forward_sizes, make_trainer, samples_of, train
from tests.support.vision import vision_model

TEXT = ["qwen3-next-delta-net", "gpt-oss-sinks", "lfm2-convolution", "granite4-mamba2", "falcon-h1-mamba2"]
COMPOSITE = ["qwen3.5", "qwen3-vl", "mistral3", "gemma3", "gemma4", "llama4", "smolvlm"]
ROWS = [{"prompt": f"a long start that all share: {word}"} for word in ("ox", "yak")]


@pytest.fixture(scope="module", params=[*(name for name in TEXT if ARCHITECTURES[name].shares_prompts), *COMPOSITE])
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    model = tiny_model(request.param) if request.param in TEXT else vision_model(request.param)
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(folder)
    return folder


def as_its_maker_loads(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def stored_names(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


def test_the_update_is_the_oracles_and_each_token_is_forwarded_once(source, tmp_path):
    trainer = make_trainer(model=str(source), rows=ROWS, beta=0.1, learning_rate=0.003, gradient_checkpointing=True)
    with forward_sizes(trainer.model) as sizes:
        trainer.train()

    assert all(trainer.fast_paths[path] for path in ("prefix_tree", "chunked_head", "engine"))
    assert_matches_oracle(trainer)
    fed = [(*each.prompt.ids, *each.completion.ids[:-1]) for each in samples_of(trainer.rollouts[0])]
    assert sizes["training"] == [len({ids[: length + 1] for ids in fed for length in range(len(ids))})]

    trainer.save_model(str(tmp_path))
    assert type(as_its_maker_loads(tmp_path)) is type(as_its_maker_loads(source)) is type(trainer.model)
    assert stored_names(tmp_path) == stored_names(source)


def test_greedy_decoding_is_the_models_own(source):
    assert_greedy_matches("decoder", as_its_maker_loads(source), max_tokens=24)


def test_a_saved_adapter_changes_the_source_model(source, tmp_path):
    adapter = LoraConfig(target_modules=["q_proj", "v_proj"], r=2, task_type="CAUSAL_LM")
    trainer = train(model=str(source), rows=ROWS, extra={"peft_config": adapter})
    trainer.save_model(str(tmp_path))

    model, ids = as_its_maker_loads(source), torch.tensor([[5, 6, 7, 9]])
    before = model(input_ids=ids).logits
    after = PeftModel.from_pretrained(model, tmp_path)(input_ids=ids).logits
    assert (after - before).abs().max() > 1e-5
    torch.testing.assert_close(after, trainer.model.eval()(input_ids=ids).logits)
