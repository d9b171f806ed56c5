"""Each test fails when transformers no longer has a name that we use, or no longer needs a workaround."""

from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations import finegrained_fp8

from nemo_rl.compat import transformers_loading
from nemo_rl.nn import pretrained
from tests.support import towers

BLOCKS_OF_FOUR = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(4, 4)))


def test_the_conversion_of_stacked_experts_is_recorded(model_folder):
    folder = model_folder("qwen3_moe")
    with transformers_loading.recording_conversions() as conversions:
        model = AutoModelForCausalLM.from_pretrained(folder)
    assert conversions["model.norm.weight"].only_renames
    name = "model.layers.0.mlp.experts.gate_up_proj"
    stacked = conversions[name]
    assert stacked.stacks(len(model.get_parameter(name))) and stacked.only_concatenates_after_stacking
    assert [names[0].split(".")[-2] for names in stacked.sources_in_order] == ["gate_proj", "up_proj"]


def test_transformers_still_does_not_transpose_qwen3_vls_experts_back(tmp_path):
    config = pretrained.load_config(towers.save_model(tmp_path, "qwen3_vl_moe"))
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    stored = load_file(tmp_path / "model.safetensors")[name]
    model = towers.load(tmp_path)
    reverted = revert_weight_conversion(model, {name: model.get_parameter(name).detach()})[name]
    assert not torch.equal(reverted, stored)
    assert torch.equal(transformers_loading.as_published(config, name, reverted), stored)


def test_transformers_still_scales_a_short_last_block_wrongly():
    def first_row():
        operation = finegrained_fp8.Fp8Dequantize(BLOCKS_OF_FOUR)
        weight = torch.ones(4, 6).to(torch.float8_e4m3fn)
        return operation._dequantize_one(weight, torch.tensor([[1.0, 2.0]]), torch.float32)[0].tolist()

    assert first_row() == [1, 1, 1, 2, 2, 2]
    with transformers_loading.checked_fp8_dequantisation():
        assert first_row() == [1, 1, 1, 1, 2, 2]


def test_transformers_still_accepts_an_fp8_weight_without_scales():
    weights = {"weight": [torch.ones(4, 4).to(torch.float8_e4m3fn)]}
    with transformers_loading.checked_fp8_dequantisation() as unscaled_weights:
        finegrained_fp8.Fp8Dequantize(BLOCKS_OF_FOUR).convert(weights, full_layer_name="layer.weight")
    assert unscaled_weights == ["layer.weight"]
