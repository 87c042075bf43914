"""What a script that was written for TRL does either works, or gets an error with the remedy."""

import importlib
import inspect
import pickle
import pydoc

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification, TrainerCallback, TrainingArguments

import umbel
from tests.support.distillation import make_distiller
from tests.support.dpo import make_dpo
from tests.support.feedback import make_kto
from tests.support.models import flat, tiny_config, tiny_model, tiny_tokenizer
from tests.support.sft import make_sft
from tests.support.training import ROWS, logged, make_config, make_trainer, spread_reward, train
from tests.support.trl_names import EXPORTS, NEGATED
from umbel import GRPOTrainer, Source, TrlParser
from umbel.cli import main


@pytest.mark.parametrize("name", NEGATED)
def test_every_negated_flag_of_trl_is_taken(name):
    parser = TrlParser(getattr(umbel, f"{name}Config"))
    for option in NEGATED[name]:
        for flag in (f"--no_{option}", f"--no-{option.replace('_', '-')}"):
            assert getattr(parser.parse_args([f"--{option}", "true", flag]), option) is False


def test_a_negated_flag_overrides_the_file_and_changes_no_default(tmp_path):
    def parsed(*flags):
        return TrlParser(umbel.ModelConfig).parse_args_and_config(flags)[0].use_peft

    (file := tmp_path / "run.yaml").write_text("use_peft: true")
    config = f"--config={file}"
    assert (parsed(), parsed(config), parsed(config, "--no_use_peft")) == (False, True, False)


@pytest.mark.parametrize("name", sorted(set(EXPORTS) - {*umbel.__all__, "scripts"}))
def test_importing_a_name_that_only_trl_has_says_what_to_do(name):
    with pytest.raises(ImportError, match=f"Umbel has no `{name}`, which TRL has. [A-Z]"):
        exec(f"from umbel import {name}")
    with pytest.raises(AttributeError, match="which TRL has"):
        getattr(umbel, name)


@pytest.mark.parametrize("module", ["trainer.grpo_trainer", "experimental.minillm", "rewards.format_rewards"])
def test_so_does_importing_one_of_its_modules(module):
    with pytest.raises(ImportError, match="from `umbel"):
        importlib.import_module(f"umbel.{module}")


def test_tools_that_inspect_the_package_are_not_disturbed():
    exec("from umbel import *", names := {})
    assert names.keys() - {"__builtins__"} == set(umbel.__all__) == set(dict(inspect.getmembers(umbel)))
    assert not hasattr(umbel, "import_utils") and pydoc.locate("umbel.import_utils") is None
    assert pickle.loads(pickle.dumps(umbel.GRPOConfig)) is umbel.GRPOConfig
    with pytest.raises(ImportError, match="cannot import name 'Nonsense'"):
        exec("from umbel import Nonsense")


ROLES = {
    "sft": make_sft,
    "grpo": lambda model: make_trainer(model=model),
    "dpo-reference": lambda model: make_dpo(extra={"ref_model": model}),
    "kto-reference": lambda model: make_kto(extra={"ref_model": model}),
    "teacher": make_distiller,
}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("loader", [AutoModelForSequenceClassification, AutoModel])
def test_a_model_without_a_language_model_head_is_refused(role, by_name, loader, tmp_path):
    model = loader.from_config(tiny_config(tie_word_embeddings=False))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{type(model).__name__}, which does not .* causal language model"):
        ROLES[role](str(tmp_path) if by_name else model)


def test_so_is_an_adapter_for_classification(tmp_path):
    tiny_model().save_pretrained(base := tmp_path / "base")
    classifier = AutoModelForSequenceClassification.from_pretrained(base)
    get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "adapter")
    for role in ROLES.values():
        with pytest.raises(ValueError, match="task type SEQ_CLS"):
            role(str(tmp_path / "adapter"))
    with pytest.raises(ValueError, match="task type SEQ_CLS"):
        make_sft(extra={"peft_config": LoraConfig(task_type="SEQ_CLS")})


def test_a_model_with_capped_attention_scores_loads_with_its_cap(tmp_path):
    tiny_model("gemma2-soft-caps").save_pretrained(tmp_path)
    model, ids = make_sft(str(tmp_path)).model.eval(), torch.arange(3, 20)[None]
    actual = model(ids).logits
    model.set_attn_implementation("eager")
    assert torch.equal(actual, model(ids).logits)


class Delegating(Source):
    def __init__(self, inner):
        self.inner = inner

    @property
    def batches_per_epoch(self):
        return self.inner.batches_per_epoch

    def take(self, version, batches):
        return self.inner.take(version, batches)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_wrapped_source_gives_the_same_run(staleness):
    class Wrapped(GRPOTrainer):
        def make_source(self):
            return Delegating(super().make_source())

    wrapped, plain = (train(kind, max_steps=2, max_staleness=staleness) for kind in (Wrapped, GRPOTrainer))
    assert torch.equal(flat(wrapped.model.parameters()), flat(plain.model.parameters()))
    assert logged(wrapped, "num_tokens") == logged(plain, "num_tokens") != []


INTRUDERS = {
    "config": make_config,
    "plain-config": lambda: TrainingArguments(use_cpu=True),
    "trainer": lambda: make_sft(bf16=True, gradient_accumulation_steps=3),
}


@pytest.mark.parametrize("intruder", INTRUDERS)
@pytest.mark.parametrize("make", [make_trainer, make_dpo])
def test_another_config_or_trainer_changes_nothing_at_any_time(make, intruder, tmp_path):
    def run(intrude):
        class Intruding(TrainerCallback):
            def on_step_end(self, *_, **__):
                intrude()

        options = {"max_steps": 2, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
        trainer = make(output_dir=tmp_path / str(id(intrude)), extra={"callbacks": [Intruding()]}, **options)
        intrude()
        trainer.train()
        intrude()
        trainer.save_model()
        return flat(trainer.model.parameters()), trainer.evaluate(trainer.train_dataset[:2])["eval_loss"]

    (weights, loss), (expected_weights, expected_loss) = run(INTRUDERS[intruder]), run(list)
    assert torch.equal(weights, expected_weights) and loss == expected_loss


def test_using_a_trainer_does_not_spoil_a_newer_config():
    first, config = make_trainer(), make_config(bf16=True)
    first.train()
    second = GRPOTrainer(tiny_model(), spread_reward, config, ROWS, processing_class=tiny_tokenizer())
    assert (first.accelerator.mixed_precision, second.accelerator.mixed_precision) == ("no", "bf16")


def test_the_entropy_coefficient_reads_as_adapted_and_adapts_from_what_is_set():
    class Resetting(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            seen.append(trainer.entropy_coef)
            if state.global_step == 2:
                trainer.entropy_coef = 0.02

    options = {"use_adaptive_entropy": True, "entropy_coef": 0.02, "entropy_coef_delta": 0.01, "entropy_target": 50.0}
    seen, trainer = [], make_trainer(max_steps=3, extra={"callbacks": [Resetting()]}, **options)
    trainer.train()
    assert seen == pytest.approx([0.03, 0.04, 0.03]) and seen == pytest.approx(logged(trainer, "entropy_coef"))


def wrong(completions, **_):
    return [0.0] * len(completions)


def well_formed(completions, **_):
    return [1.0] * len(completions)


@pytest.mark.parametrize("threshold", [1.0, 0.5])
def test_a_reward_for_the_format_cannot_pass_a_wrong_answer(threshold):
    options = {"rewards": [wrong, well_formed], "pass_k": [1], "pass_threshold": threshold}
    with pytest.raises(ValueError, match=r"'wrong', 'well_formed'.*`pass_reward`"):
        make_trainer(**options)
    assert make_trainer(**options, pass_reward="wrong").evaluate(ROWS[:2])["eval_pass@1"] == 0


def test_nor_can_a_column_of_a_hook():
    class Hooked(GRPOTrainer):
        def compute_rewards(self, samples):
            return torch.tensor([[0.0, 1.0]] * len(samples))

    with pytest.raises(ValueError, match="`pass_reward`"):
        make_trainer(Hooked, rewards=None, pass_k=[1]).evaluate(ROWS[:2])


def test_the_weight_of_a_single_reward_does_not_decide_a_pass():
    assert make_trainer(rewards=well_formed, reward_weights=[0.5], pass_k=[1]).evaluate(ROWS[:2])["eval_pass@1"] == 1


def test_umbel_eval_asks_which_reward_decides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("model")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "say ox"}')
    rewards = "tests.support.training.spread_reward tests.support.training.patchy_reward"
    flags = f"--model_name_or_path model --dataset_name rows.jsonl --reward_funcs {rewards} --max_completion_length 2"
    with pytest.raises(SystemExit, match="Set `pass_reward`"):
        main(["eval", *flags.split()])
