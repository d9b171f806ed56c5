"""peft still nests its wrappers and flattens the experts' factors as the export of an adapter expects."""

import peft
import pytest
import torch

from nemo_rl.compat.peft_experts import flat_factors, wrapper_of
from tests.support import oracle


@pytest.mark.parametrize(
    ("architecture", "is_transposed"), [("qwen3_moe", False), ("gpt_oss", True), ("llama4_text", True)]
)
def test_peft_computes_the_product_of_each_experts_factors(model_folder, architecture, is_transposed):
    model = oracle.load(model_folder(architecture))
    shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.ndim == 3}
    peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=3, target_modules=[], target_parameters=list(shapes)))
    for name, (count, rows, columns) in shapes.items():
        inputs, outputs = (rows, columns) if is_transposed else (columns, rows)
        down, up = torch.randn(count, 3, inputs), torch.randn(count, outputs, 3)
        wrapper = wrapper_of(model, name)
        down_weight, up_weight = flat_factors(wrapper, down, up, is_transposed)
        wrapper.load_state_dict(
            {"lora_A.default.weight": down_weight, "lora_B.default.weight": up_weight}, strict=False
        )
        torch.testing.assert_close(wrapper.get_delta_weight("default"), (up @ down).mT if is_transposed else up @ down)
