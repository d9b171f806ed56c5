"""A module reads its parameters and children from the private tables that we change."""

import pytest
import torch
from torch import nn

from nemo_rl.compat.torch_modules import parameter_slots, parameters_replaced, shallow_copy


def test_a_tensor_with_a_history_stands_in_for_a_parameter_within_the_block():
    layer = nn.Linear(1, 1, bias=False)
    [(module, name, weight)] = parameter_slots(nn.Sequential(layer))
    with pytest.raises(TypeError):
        layer.weight = 2 * weight
    with pytest.raises(ZeroDivisionError), parameters_replaced([(module, name, 2 * weight)]):
        layer(torch.ones(1)).backward()
        raise ZeroDivisionError
    assert layer.weight is weight
    assert weight.grad.item() == 2


def test_a_shallow_copy_leaves_the_module_as_it_was():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    assert shallow_copy(model, children={"0": torch.neg})(torch.ones(1)).item() == -1
    assert shallow_copy(model[0], parameters={"weight": torch.full((1, 1), 3.0)})(torch.ones(1)).item() == 3
    assert isinstance(model[0].weight, nn.Parameter)
