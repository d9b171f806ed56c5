"""The tiny models of the other tests are too narrow for oneDNN. These are wide enough."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nemo_rl.nn.cpu_layers import FEW_ROWS, LEAST_WEIGHTS, use_cpu_layers
from nemo_rl.runtime.config import CPU_SETTINGS

WIDTH, VOCABULARY, PAD = 260, 300, 3


def tied_model():
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH, PAD), nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)
    model = nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY, bias=False))
    model[-1].weight = model[0].weight
    assert model[1].weight.numel() >= LEAST_WEIGHTS
    return model


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, FEW_ROWS // 2), (3, FEW_ROWS)])
@pytest.mark.parametrize("way", ["plain", "recomputed", "frozen"])
def test_values_and_the_gradients_of_two_passes_are_torchs(monkeypatch, shape, way):
    monkeypatch.setattr("nemo_rl.nn.cpu_layers.GRADIENT_BLOCK", 128)
    model = tied_model()
    model[0].requires_grad_(way != "frozen")
    exact = copy.deepcopy(model).double()
    use_cpu_layers(model)
    for _ in range(2):
        ids, direction = torch.randint(2 * PAD, shape), torch.randn(*shape, VOCABULARY)
        actual = checkpoint(model, ids, use_reentrant=False) if way == "recomputed" else model(ids)
        expected = exact(ids)
        actual.backward(direction)
        expected.backward(direction.double())
        with torch.no_grad():
            assert torch.equal(model(ids), actual)
        assert (actual - expected).norm() <= 1e-5 * expected.norm()
    for parameter, reference in zip(model.parameters(), exact.parameters(), strict=True):
        assert (
            parameter.grad is None
            if reference.grad is None
            else (parameter.grad - reference.grad).norm() <= 1e-5 * reference.grad.norm()
        )


def test_an_output_may_be_changed_in_place():
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    use_cpu_layers(model)
    model(torch.ones(1, 2, WIDTH)).mul_(3).sum().backward()
    assert torch.equal(model.weight.grad, torch.full((WIDTH, WIDTH), 6.0))


@pytest.mark.slow
def test_a_workers_memory_does_not_grow_with_the_sizes_that_it_has_seen():
    program = """
import psutil, torch
from nemo_rl.nn.cpu_layers import product
weight, sizes = torch.ones(1536, 576), []
for rows in range(465, 65, -1):
    product(product(torch.ones(rows, 576), weight), weight.T)
    sizes.append(psutil.Process().memory_info().rss / 2**20)
print(sizes[-1] - sizes[50])
"""
    environment = os.environ | CPU_SETTINGS | {"OMP_NUM_THREADS": "1"}
    assert float(subprocess.check_output([sys.executable, "-c", program], env=environment)) < 50
