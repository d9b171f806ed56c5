"""Which modules of a model are given the fused kernels. The plain twins stand in for those here."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from nemo_rl.nn.kernels.table import PLAIN
from nemo_rl.policy.dtensor.fusing import fuse
from tests.support import oracle, tiny

EXPECTED = {
    "llama": {"rms_norm": 5, "rope": 2, "swiglu": 2},
    "qwen3": {"rms_norm": 9, "rope": 2, "swiglu": 2},
    "gemma2": {"rms_norm": 9, "rope": 2, "geglu": 2},
    "cohere": {"swiglu": 2},  # its norm subtracts the mean, and its RoPE pairs neighbours
    "gpt_oss": {"rms_norm": 5},
    "gpt2": {},
}


def counting(calls):
    def counted(name):
        return lambda *args: calls.update([name]) or getattr(PLAIN, name)(*args)

    return replace(PLAIN, **{name: counted(name) for name in ("rms_norm", "rope", "swiglu", "geglu")})


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_only_what_computes_a_twin_is_replaced_and_only_in_that_model(model_folder, architecture):
    model, other = (oracle.load(model_folder(architecture)) for _ in range(2))
    tokens, calls = torch.tensor([tiny.tokens(9, 0), tiny.tokens(9, 1)]), Counter()
    fuse(model, counting(calls))
    actual, expected = (version(tokens, use_cache=False).logits for version in (model, other))
    assert oracle.error(actual, expected) < 1e-5
    assert calls == EXPECTED.get(architecture, calls)


def test_an_mlp_that_clamps_large_values_is_left_alone(model_folder):
    model, calls = oracle.load(model_folder()), Counter()
    model.model.layers[0].mlp.act_fn.forward = lambda gate: torch.nn.functional.silu(gate.clamp(max=10))
    fuse(model, counting(calls))
    model(torch.tensor([[5, 6]]))
    assert calls["swiglu"] == 1


def test_an_mlp_that_scales_its_input_is_left_alone(model_folder):
    model, calls = oracle.load(model_folder()), Counter()
    mlp = model.model.layers[0].mlp

    class Scaling(type(mlp)):
        def forward(self, states):
            return super().forward(states / 2)

    mlp.__class__ = Scaling
    fuse(model, counting(calls))
    model(torch.tensor([[5, 6]]))
    assert calls["swiglu"] == 1
