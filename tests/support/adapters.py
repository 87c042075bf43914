"""Every kind of PEFT adapter, and a run of each through saving, loading, resuming, continuing and merging."""

import copy
import importlib
import typing

import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.models import relative_error, tiny_model, tiny_tokenizer
from tests.support.training import make_config
from umbel import ModelConfig, SFTConfig, SFTTrainer
from umbel.scripts.merge import merge_adapter
from umbel.utils.models import base_model, inference, keep_4_bit_layout
from umbel.utils.seeds import seeded

IDS = torch.tensor([[3, 9, 17, 25, 4, 8, 12, 6]])
ROWS = [{"input_ids": IDS[0].roll(shift).tolist()} for shift in range(4)]
TARGETS = {"target_modules": ["q_proj", "down_proj"]}
# What a type needs beyond its defaults, to fit a tiny model.
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 100},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 8},
    "ROAD": {"group_size": 8},
    "BEFT": {"target_modules": ["q_proj"]},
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
    "bias": {"lora_bias": True, "target_modules": ["q_proj"]},
    "bias-without-one": {"lora_bias": True},
    "all-biases": {"bias": "all"},
    "modules": {"modules_to_save": ["lm_head", "norm"]},
    "tokens": {"trainable_token_indices": [3, 9]},
    "replication": {"layer_replication": [(0, 2), (1, 2)]},
    "pissa_niter_2": {"init_lora_weights": "pissa_niter_2"},
    "pissa-rslora": {"init_lora_weights": "pissa", "use_rslora": True, "rank_pattern": {"q_proj": 2}},
    "lora_ga": {"init_lora_weights": "lora_ga"},
}


# These start from statistics that a function of PEFT's gathers on the loaded model.
PREPROCESSED = {
    "corda": ("CordaConfig", "corda", "preprocess_corda"),
    "astra": ("AstraConfig", "astra", "preprocess_astra"),
    "lora_ga": ("LoraGAConfig", "loraga", "preprocess_loraga"),
}


def preprocessed(base, adapter):
    name, model = adapter.init_lora_weights, AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    ids = torch.randint(3, 30, (16, 32), generator=torch.Generator().manual_seed(0))

    def run():
        for row in ids[:, None]:
            loss = model(input_ids=row, labels=row).loss
            if loss.requires_grad and name == "lora_ga":
                loss.backward()

    _, module, function = PREPROCESSED[name]
    with seeded(0):
        getattr(importlib.import_module(f"peft.tuners.lora.{module}"), function)(model, adapter, run)
    model.zero_grad()
    return model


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
    for kind in (each for each in peft.PeftType if each.name != "ADAMSS"):  # whose config needs scikit-learn
        yield kind.name, (kind.name, {})
        for option in initializations(kind) if kind.name != "ADALORA" else ():
            yield f"{kind.name}-{next(iter(option.values()))}", (kind.name, option)
    yield from ((f"LORA-{name}", ("LORA", options)) for name, options in LORA_VARIANTS.items())


def adapter_config(kind, options):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    options = (TARGETS if "target_modules" in config.__dataclass_fields__ else {}) | OPTIONS.get(kind, {}) | options
    if "num_virtual_tokens" in config.__dataclass_fields__:
        options["num_virtual_tokens"] = 2
    if options.get("init_lora_weights") == "loftq":
        options["loftq_config"] = peft.LoftQConfig()
    if (name := options.get("init_lora_weights")) in PREPROCESSED:
        options[f"{name}_config"] = getattr(peft.tuners.lora.config, PREPROCESSED[name][0])()
    return config(task_type="CAUSAL_LM", **copy.deepcopy(options))


def store_base(folder, dtype):
    model = tiny_model(hidden_size=64, intermediate_size=64, attention_bias=True).to(dtype)
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits.float()


def exact_logits(model):
    """Compute in fp32 on the weights as they are, so that only a difference in the weights shows."""
    model = copy.deepcopy(base_model(model))
    vars(model).pop("forward", None)  # accelerate's autocast
    for tensor in filter(torch.is_floating_point, (*model.parameters(), *model.buffers())):
        tensor.data = tensor.data.float()
    for module in (each for each in model.modules() if hasattr(each, "compute_dtype")):
        module.compute_dtype = torch.float32
    for module in (each for each in model.modules() if hasattr(each, "get_base_weight")):  # PEFT dequantizes to bf16
        module.get_base_weight = lambda get=module.get_base_weight: get().float()
    with inference(model):
        return model(input_ids=IDS).logits


def life_cycle(folder, base, make_adapter, bf16=False, four_bit=False):
    """Return how far each way of getting the model back is from the trained one, relative to what training did."""

    def quantization():
        return (
            {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
            if four_bit
            else {}
        )

    def build(model, name, adapter):
        options = {"output_dir": folder / name, "optim": "adamw_torch", "learning_rate": 0.02, "bf16": bf16}
        options |= {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
        if getattr(adapter, "init_lora_weights", None) in PREPROCESSED and not four_bit:
            model = preprocessed(model, adapter)
        config = make_config(SFTConfig, **options)
        return SFTTrainer(model, config, train_dataset=ROWS, peft_config=adapter, **quantization())

    trainer, run = build(base, "run", make_adapter()), str(folder / "run")
    before = exact_logits(trainer.model)
    trainer.train()
    trainer.save_model()
    (resumed := build(base, "resumed", make_adapter())).train(folder / "run" / "checkpoint-1")
    found = {"resumed": resumed.model, "continued": build(run, "continued", None).model}
    if make_adapter() is None:
        found["loaded"] = AutoModelForCausalLM.from_pretrained(run)
    else:
        found["loaded"] = peft.PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(base, **quantization()), run
        )
        keep_4_bit_layout(found["loaded"])
        merge_adapter(run, folder / "merged", ModelConfig(dtype="auto"))
        found["merged"] = AutoModelForCausalLM.from_pretrained(folder / "merged")
    trained = exact_logits(trainer.model)
    errors = {name: relative_error(exact_logits(model) - before, trained - before) for name, model in found.items()}
    if "merged" in found:  # a merge rounds in proportion to the adapter's whole effect, with its initialization
        keep_4_bit_layout(alone := AutoModelForCausalLM.from_pretrained(base, **quantization()))
        plain = exact_logits(alone)
        errors["merged"] = min(errors["merged"], relative_error(exact_logits(found["merged"]) - plain, trained - plain))
    return errors
