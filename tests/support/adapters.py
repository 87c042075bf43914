"""Every kind of PEFT adapter, and a run of each through saving, loading, resuming, continuing and merging."""

import copy
import typing

import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.models import relative_error, tiny_model, tiny_tokenizer
from tests.support.training import make_config
from umbel import ModelConfig, SFTConfig, SFTTrainer
from umbel.scripts.merge import merge_adapter

IDS = torch.tensor([[3, 9, 17, 25, 4, 8, 12, 6]])
ROWS = [{"input_ids": IDS[0].roll(shift).tolist()} for shift in range(4)]
TARGETS = {"target_modules": ["q_proj", "down_proj"]}
# What a type needs beyond its defaults, to fit a tiny model.
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 100},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"oft_block_size": 8},
    "RANDLORA": {"r": 4},
    "SHIRA": {"r": 4},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 9]},
    "VBLORA": {"vector_length": 8, "num_vectors": 16},
    "WAVEFT": {"n_frequency": 100},
}
LORA_VARIANTS = {
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "bias": {"lora_bias": True},
    "modules": {"modules_to_save": ["lm_head", "norm"]},
    "tokens": {"trainable_token_indices": [3, 9]},
    "replication": {"layer_replication": [(0, 2), (1, 2)]},
    "pissa_niter_2": {"init_lora_weights": "pissa_niter_2"},
    "pissa-rslora": {"init_lora_weights": "pissa", "use_rslora": True, "rank_pattern": {"q_proj": 2}},
    "lora_ga": {"init_lora_weights": "lora_ga"},
}


def initializations(kind):
    """The option that chooses how an adapter starts, with each of its values but the default."""
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    for name, field in config.__dataclass_fields__.items():
        if name.startswith("init") and name.endswith("weights"):
            hints = typing.get_type_hints(config)[name]
            values = [False, *(value for each in (hints, *typing.get_args(hints)) for value in literals(each))]
            yield from ({name: each} for each in values if each != field.default and "[" not in str(each))


def literals(hint):
    return typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()


def cases():
    for kind in peft.PeftType:
        yield kind.name, (kind.name, {})
        for option in initializations(kind):
            yield f"{kind.name}-{next(iter(option.values()))}", (kind.name, option)
    yield from ((f"LORA-{name}", ("LORA", options)) for name, options in LORA_VARIANTS.items())


def adapter_config(kind, options, model=None):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    options = (TARGETS if "target_modules" in config.__dataclass_fields__ else {}) | OPTIONS.get(kind, {}) | options
    if "num_virtual_tokens" in config.__dataclass_fields__:
        options["num_virtual_tokens"] = 2
    if options.get("init_lora_weights") == "loftq":
        options["loftq_config"] = peft.LoftQConfig()
    return config(task_type="CAUSAL_LM", **copy.deepcopy(options))


def store_base(folder, dtype):
    model = tiny_model(hidden_size=64, intermediate_size=64, attention_bias=True).to(dtype)
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits.float()


def life_cycle(folder, base, make_adapter, bf16=False, four_bit=False):
    """Return how far each way of getting the model back is from the trained one, as a share of what training changed."""
    quantization = (
        {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")} if four_bit else {}
    )

    def build(model, name, adapter):
        options = {"output_dir": folder / name, "optim": "adamw_torch", "learning_rate": 0.02, "bf16": bf16}
        options |= {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
        extra = copy.deepcopy(quantization) | {"peft_config": adapter}
        return SFTTrainer(model, make_config(SFTConfig, **options), train_dataset=ROWS, **extra)

    def ready(trainer):
        with trainer.accelerator.autocast():
            return logits(trainer.model)

    trainer = build(base, "run", make_adapter())
    before = ready(trainer)
    trainer.train()
    trainer.save_model()
    trained, run = ready(trainer), str(folder / "run")
    (resumed := build(base, "resumed", make_adapter())).train(folder / "run" / "checkpoint-1")
    found = {"resumed": ready(resumed), "continued": ready(build(run, "continued", None))}
    if make_adapter() is None:
        found["loaded"] = logits(AutoModelForCausalLM.from_pretrained(run))
    else:
        loaded = AutoModelForCausalLM.from_pretrained(base, **copy.deepcopy(quantization))
        found["loaded"] = logits(peft.PeftModel.from_pretrained(loaded, run))
        merge_adapter(run, folder / "merged", ModelConfig(dtype="auto"))
        found["merged"] = logits(AutoModelForCausalLM.from_pretrained(folder / "merged"))
    return {name: relative_error(each - before, trained - before) for name, each in found.items()}
