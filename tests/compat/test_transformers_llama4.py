import inspect

import torch

from nemo_rl.compat.transformers_llama4 import is_llama4_experts, use_grouped_experts
from nemo_rl.nn.experts import sorted_by_expert
from tests.support import oracle


def test_llama4s_experts_still_take_no_routing_and_the_grouped_form_computes_the_same(model_folder):
    model = oracle.load(model_folder("llama4_text"))
    block = next(module for module in model.modules() if is_llama4_experts(getattr(module, "experts", None)))
    assert len(inspect.signature(block.experts.forward).parameters) == 1
    hidden_states = torch.randn(2, 5, model.config.hidden_size)
    expected = block(hidden_states)
    use_grouped_experts(block, block.experts, sorted_by_expert)
    torch.testing.assert_close(block(hidden_states), expected, rtol=1e-4, atol=1e-5)
