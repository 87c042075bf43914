import os
from dataclasses import dataclass

import pytest

from umbel import GRPOConfig
from umbel.scripts import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config


@dataclass
class Own:
    needed: int


ALIASES = "k0: &k0 [a, a, a, a, a, a, a, a, a, a]\n" + "".join(
    f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 10)}]\n" for n in range(1, 10)
)


@pytest.fixture
def parse(tmp_path):
    def parse(text, flags="", kinds=(ScriptArguments, GRPOConfig), encoding="utf-8", **options):
        (tmp_path / "run.yaml").write_text(text, encoding=encoding)
        return TrlParser(kinds).parse_args_and_config([*flags.split(), f"--config={tmp_path / 'run.yaml'}"], **options)

    return parse


def test_yaml_neither_makes_a_dict_of_a_text_nor_a_text_of_a_number(parse):
    (config,) = parse("use_cpu: true\nlr_scheduler_kwargs: {min_lr: 1e-7}\nrun_name: 1e3", "", (GRPOConfig,))
    assert (config.lr_scheduler_kwargs, config.run_name) == ({"min_lr": 1e-7}, "1e3")
    for text in ("{answer}", "[INST]"):
        with pytest.raises(ValueError, match=r"`dataset_name` in .* takes text.*single quotes"):
            parse(f"dataset_name: {text}", "", (ScriptArguments,))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_file(parse, encoding):
    text = "dataset_name: café.csv\nmax_steps: 3\nseed: 5\nshuffle_dataset: false\nneeded: 1"
    data, config, own = parse(text, "--max_steps 4 --bf16 --use_cpu", (ScriptArguments, GRPOConfig, Own), encoding)
    assert (data.dataset_name, config.max_steps, config.seed, own.needed) == ("café.csv", 4, 5, 1)
    assert (config.bf16, config.shuffle_dataset) == (True, False)


def test_values_are_read_as_their_flags_would_be(parse):
    text = """
        learning_rate: 1e-5
        save_strategy: no
        reward_weights: 1e-1
        scale_rewards: false
        generation_kwargs: {eos_token_id: [2, 5]}
        report_to: []
        max_prompt_length: null
    """
    config = parse(text)[1]
    assert (config.learning_rate, config.save_strategy, config.reward_weights) == (1e-5, "no", [0.1])
    assert (config.scale_rewards, config.generation_kwargs) == ("none", {"eos_token_id": [2, 5]})
    assert (config.report_to, config.max_prompt_length) == ([], None)


def test_a_nested_no_is_false_unless_quoted_and_dates_stay_strings(parse):
    text = "<<: {output_dir: 0010}\nuse_cpu: yes\nchat_template_kwargs: {date: 2024-05-03, country: 'no', think: no}"
    (config,) = parse(text, "", GRPOConfig)
    assert (config.output_dir, config.use_cpu) == ("0010", True)
    assert config.chat_template_kwargs == {"date": "2024-05-03", "country": "no", "think": False}


def test_the_env_section(parse, monkeypatch):
    monkeypatch.setenv("UMBEL_EXAMPLE", "old")
    parse("env:\n  UMBEL_EXAMPLE: 1")
    assert os.environ["UMBEL_EXAMPLE"] == "1"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("max_step: 3", "", "config file has 'max_step'.*Did you mean 'max_steps'"),
        ("config: other.yaml", "", "config file has 'config'"),
        ("", "--learning_rat=1", "command line has 'learning_rat'.*Did you mean 'learning_rate'"),
        ("max_steps: 1.5", "", "`max_steps` cannot be 1.5"),
        ("use_cpu: maybe", "", "`use_cpu` cannot be 'maybe'"),
        ("loss_type: dpo", "", "`loss_type` is 'dpo'. Choose from"),
        ("seed: 1\nmax_steps: [", "", "(?s)run.yaml is not valid YAML.*line 2"),
        ("seed: 1\nmax_steps: 2\nseed: 3", "", '(?s)duplicate key "seed".*line 3'),
        ("max_steps: 1\nmax-steps: 2", "", "has both 'max-steps' and 'max_steps'"),
        ('seed: 1\nrun_name: "Use \\boxed{}."', "", "line 2: .*Use single quotes"),
        ('output_dir: "runs\\new"', "", "line 1: .*Use single quotes"),
        ('run_name: "x \\neq \\Lambda"', "", "line 1: .*Use single quotes"),
        ('output_dir: "C:\\temp"', "", "line 1: .*Use single quotes"),
        pytest.param("seed: " + "[" * 5000, "", "nested too deeply", id="nested-thousands-deep"),
        pytest.param(ALIASES, "", "too large .* aliases are expanded", id="aliases"),
        ("seed: &a [*a]", "", "too deeply nested once its aliases"),
        ("- seed", "", "`option: value` on each line"),
        ("env: 3", "", "`NAME: value` on each line"),
    ],
)
def test_mistakes(parse, text, flags, message):
    with pytest.raises(ValueError, match=message):
        parse(text, flags)


@pytest.mark.parametrize("text", ["0010", "1.10", "2024-05-03", "12:30", "1_000", "no", "1e3", ".inf"])
def test_a_text_option_keeps_its_text(parse, text, monkeypatch):
    monkeypatch.setenv("UMBEL_TEST_NAME", "")
    (config,) = parse(f"output_dir: {text}\nmax_steps: 010\nenv:\n  UMBEL_TEST_NAME: {text}", "--use_cpu", GRPOConfig)
    assert (config.output_dir, config.max_steps) == (text, 10)
    assert os.environ["UMBEL_TEST_NAME"] == text


def test_unknown_options_can_be_had_back(parse):
    def rest(flags="--bar 2", **options):
        return parse("foo: 1", flags, ScriptArguments, **options)[1:]

    assert rest(return_remaining_strings=True) == (["--foo", "1", "--bar", "2"],)
    assert rest(return_remaining_strings=True, separate_remaining_strings=True) == (["--foo", "1"], ["--bar", "2"])
    assert rest("", fail_with_unknown_args=False) == ()


def test_peft_config():
    assert get_peft_config(ModelConfig()) is None
    lora = get_peft_config(ModelConfig(use_peft=True, lora_r=4, use_rslora=True, lora_target_modules=["all-linear"]))
    assert (lora.r, lora.lora_alpha, lora.use_rslora, lora.target_modules) == (4, 32, True, "all-linear")
    assert get_peft_config(ModelConfig(use_peft=True, lora_target_modules=["q_proj"])).target_modules == {"q_proj"}
    with pytest.warns(UserWarning, match="`lora_r=4` has no effect without `use_peft=True`"):
        ModelConfig(lora_r=4)


def test_quantization_config():
    assert get_quantization_config(ModelConfig()) is None
    assert get_quantization_config(ModelConfig(load_in_8bit=True)).load_in_8bit
    four = get_quantization_config(ModelConfig(load_in_4bit=True, dtype="bfloat16", use_bnb_nested_quant=True))
    expected = {"bnb_4bit_compute_dtype": "bfloat16", "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    assert expected.items() <= four.to_dict().items()
    with pytest.raises(ValueError, match="Choose one"):
        ModelConfig(load_in_4bit=True, load_in_8bit=True)
