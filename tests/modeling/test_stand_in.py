"""A stand-in passes the same start-up checks as its model, and needs only the memory of one weight."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.composites import COMPOSITES, store_composite
from tests.support.models import ARCHITECTURES, naive_logits, tiny_model
from umbel.modeling.probe import probed
from umbel.modeling.stand_in import use_stand_in
from umbel.scoring import Scorer
from umbel.utils.models import load_causal_lm

CPU = torch.device("cpu")


def verdicts(model):
    return {name: bool(path) for name, path in Scorer(model).fast_paths.items()}


@pytest.mark.parametrize("name", [*ARCHITECTURES, *COMPOSITES])
def test_the_same_paths_pass_without_a_weight_being_read(name, tmp_path):
    model = tiny_model(name) if name in ARCHITECTURES else load_causal_lm(store_composite(name, tmp_path), {})
    expected = verdicts(model)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    use_stand_in(model, CPU)
    assert verdicts(model) == expected


def test_a_fault_in_one_deep_layer_still_shows():
    model = tiny_model(num_hidden_layers=24)
    use_stand_in(model, CPU)
    assert verdicts(model)["prefix_tree"]
    model.model.layers[17].mlp.register_forward_hook(lambda _module, _args, output: output + output.cumsum(1) / 50)
    use_stand_in(model, CPU)
    assert not verdicts(model)["prefix_tree"]


def test_its_memory_does_not_grow_with_the_layers_and_its_adapter_has_an_effect():
    def held(layers):
        model = get_peft_model(
            tiny_model(num_hidden_layers=layers), LoraConfig(target_modules=["v_proj"])
        ).base_model.model
        use_stand_in(model, CPU)
        made = probed(model)
        assert probed(made) is made and made is not model
        adapter = made.model.layers[0].self_attn.v_proj.lora_A.default.weight
        assert torch.autograd.grad(naive_logits(made, [5, 6], [7]).sum(), adapter)[0].any()
        storages = (each.untyped_storage() for each in made.parameters() if each.ndim > 1)
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    assert held(2) == held(12)
