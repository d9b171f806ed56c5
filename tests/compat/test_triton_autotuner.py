import pytest

pytest.importorskip("triton")

import triton
from triton.runtime.autotuner import Autotuner

from nemo_rl.compat.triton_autotuner import disable_autotuning


def kernel(size):
    pass


def tuned_configs():
    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    return triton.autotune(configs, key=[])(triton.jit(kernel)).configs


def test_a_kernel_keeps_only_its_first_config(monkeypatch):
    assert len(tuned_configs()) == 2
    monkeypatch.setattr(Autotuner, "__init__", Autotuner.__init__)  # so that the patch is undone afterwards
    disable_autotuning.__wrapped__()
    assert [config.num_warps for config in tuned_configs()] == [2]
