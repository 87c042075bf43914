"""Every way of getting a model back gives the trained one's logits, or the combination is refused before training."""

from itertools import product

import pytest
import torch

from tests.support.adapters import adapter_config, cases, life_cycle, store_base

CASES = dict(cases())
# Only these may be refused, so that the test cannot pass by refusing everything.
NEVER = {"PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE", "ADALORA", "LILY"}
NEVER |= {"FROD", "ADAPTION_PROMPT", "POLY", "XLORA", "SHADOW", "TINYLORA-False", "LORA-bias-without-one"}
QLORA = {"LORA", "LORA-False", "LORA-gaussian", "LORA-eva", "LORA-dora", "LORA-rslora", "LORA-modules", "IA3", "OFT"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        bf16: store_base(tmp_path_factory.mktemp("base"), torch.bfloat16 if bf16 else torch.float32)
        for bf16 in (False, True)
    }


def limits(bf16):
    # In bf16, a merge may round by 5% of the adapter's effect, and an initialization rounds the base that it rewrites.
    return {"resumed": 1e-3, "continued": 0.05, "loaded": 0.05, "merged": 0.1} if bf16 else {}


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_full_fine_tuning(tmp_path, bases, bf16):
    assert life_cycle(tmp_path, bases[bf16], lambda: None, bf16) == {"resumed": 0, "continued": 0, "loaded": 0}


def combinations():
    for name, bf16, four_bit in product(CASES, (False, True), (False, True)):
        marks = [pytest.mark.exhaustive] if bf16 != four_bit and name not in QLORA else []
        label = f"{name}-{'bf16' if bf16 else 'fp32'}-{'4-bit' if four_bit else 'plain'}"
        yield pytest.param(name, bf16, four_bit, marks=marks, id=label)


@pytest.mark.parametrize(("name", "bf16", "four_bit"), list(combinations()))
def test_an_adapter(tmp_path, bases, name, bf16, four_bit):
    if four_bit:
        pytest.importorskip("bitsandbytes")
    try:
        errors = life_cycle(tmp_path, bases[bf16], lambda: adapter_config(*CASES[name]), bf16, four_bit)
    except NotImplementedError:
        assert {name, CASES[name][0]} & NEVER or (four_bit and name not in QLORA)
        assert not (tmp_path / "run" / "metrics.jsonl").exists()
        return
    assert {way: error for way, error in errors.items() if not error < limits(bf16).get(way, 2e-3)} == {}
