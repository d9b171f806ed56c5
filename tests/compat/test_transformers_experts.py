"""transformers' experts still multiply through `_grouped_linear`, once for each matrix, on rows sorted by expert."""

from functools import partial

import pytest
import torch

from nemo_rl.compat.transformers_experts import forward_with_terms, grouped_product
from nemo_rl.nn.experts import expert_layers
from tests.support import oracle


def product_with(matrices, rows, ends):
    return grouped_product(rows, matrices, ends)


@torch.no_grad()
def test_a_term_has_the_effect_of_a_change_to_its_matrix(model_folder):
    model = oracle.load(model_folder("gpt_oss"))  # with biases, and a gating of its own
    model.set_experts_implementation("eager")
    experts = expert_layers(model)[0]
    inputs = torch.randn(5, 32), torch.rand(5, 4).topk(2).indices, torch.rand(5, 2)
    changes = {name: 0.1 * torch.randn_like(getattr(experts, name)) for name in ("gate_up_proj", "down_proj")}
    terms = {name: partial(product_with, change) for name, change in changes.items()}
    found = forward_with_terms(experts, terms)(*inputs)
    for name, change in changes.items():
        getattr(experts, name).add_(change)
    assert oracle.error(found, experts(*inputs)) < 1e-5

    with pytest.raises(RuntimeError, match="multiplies by a matrix that is none of"):
        forward_with_terms(experts, {"down_proj": terms["down_proj"]})(*inputs)
