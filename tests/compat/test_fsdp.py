"""The names and habits of FSDP2 and DTensor that our workarounds rely on.

tests/policy/test_speed_paths.py and test_budget.py run the workarounds for deferred reductions and failed passes.
"""

import importlib
import inspect

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from nemo_rl.compat import fsdp
from nemo_rl.nn.process_group import join_process_group

on_torch_2_14 = pytest.mark.skipif(torch.__version__ < "2.14", reason="it concerns torch 2.14")


@pytest.fixture
def mesh():
    join_process_group(torch.device("cpu"))
    return init_device_mesh("cpu", (1,))


def test_a_shard_is_reached_while_its_storage_is_freed(mesh):
    tensor = distribute_tensor(torch.ones(3, 2), mesh, [Shard(0)])
    assert fsdp.shard_slices(tensor) == (slice(0, 3), slice(0, 2))
    storage = tensor.to_local().untyped_storage()
    storage.resize_(0)
    assert fsdp.local_tensor(tensor).untyped_storage() is storage


@on_torch_2_14
def test_an_abandoned_pass_leaves_no_gradient_in_the_gathered_parameters(mesh):
    layer = fully_shard(torch.nn.Linear(2, 1, bias=False), mesh=mesh)
    layer.set_requires_gradient_sync(False)
    layer(torch.ones(2)).backward()
    assert fsdp.abandon_pass(layer)
    layer.set_requires_gradient_sync(True)
    layer(torch.ones(2)).backward()
    assert layer.weight.grad.full_tensor().tolist() == [[1, 1]]


@on_torch_2_14
def test_the_optional_calls_and_the_silenced_logger_exist():
    assert hasattr(FSDPModule, "set_reduce_scatter_unused_params")
    assert hasattr(FSDPModule, "reset_iter_state")
    redistribute = importlib.import_module("torch.distributed.tensor._redistribute")
    assert "logger.warning(" in inspect.getsource(redistribute)
