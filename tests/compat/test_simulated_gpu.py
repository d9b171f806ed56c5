"""The private names that the simulated GPU relies on. The slow tests in tests/cli/estimate/ run real workers on it."""

import sys

import pytest
import torch
from torch.distributed.tensor import _sharding_prop

from nemo_rl.compat.simulated_gpu import patch
from tests.support import jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build of torch")

FORWARD_AND_BACKWARD = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import torch
from nemo_rl.cli.estimate.gpus import GPUS
from nemo_rl.compat.simulated_gpu.device import simulated_gpu

with simulated_gpu(GPUS["h100"]) as meter:
    layer = torch.nn.Linear(8, 8, bias=False, device="cuda")
    loss = layer(torch.zeros(4, 8, device="cuda")).sum()
    loss.backward()
    loss.item()
    counts = meter.take()
assert layer.weight.grad.is_cuda
assert counts.flops == 2 * (2 * 4 * 8 * 8) and counts.waits == {"item": 1}, counts
"""


@pytest.mark.slow
def test_every_patch_of_torch_and_triton_applies_and_backward_needs_no_driver():
    jobs.run(["-c", FORWARD_AND_BACKWARD], [sys.executable])


def test_dtensor_still_searches_for_strided_shards():
    assert hasattr(_sharding_prop, "_propagate_use_strided_shard_flag")


def test_patching_a_name_that_is_gone_is_an_error():
    with pytest.raises(AttributeError):
        patch(torch.cuda, "no_such_function", None)
