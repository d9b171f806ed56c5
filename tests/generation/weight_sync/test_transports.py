from contextlib import ExitStack

import pytest
import torch

from nemo_rl.generation.weight_sync import ipc
from nemo_rl.nn.lora import FACTORS
from tests.support import oracle
from tests.support.layouts import parse
from tests.support.ranks import master_weights
from tests.support.refit import Recorder, check_refit, refit
from tests.support.training import config


@pytest.mark.parametrize("transport", ["ipc", "gloo"])
@pytest.mark.parametrize("layout", ["dtensor dp2", "megatron pp2"])
def test_an_engine_that_goes_away_leaves_the_policy_able_to_refit_another(two_ranks, model_folder, layout, transport):
    two_ranks.build(config(model_folder(), **parse(layout)[1]))
    assert not refit(two_ranks, transport, Recorder(buckets=2))
    check_refit(two_ranks, transport, model_folder())


@pytest.mark.parametrize("layout", ["dtensor tp2", "megatron pp2"])
def test_an_adapter_travels_unmerged_and_if_asked_without_its_base(two_ranks, model_folder, layout):
    two_ranks.build(config(model_folder(), lora={"enabled": True}, **parse(layout)[1]))
    factors = {name: tensor for name, tensor in two_ranks.apply(master_weights)[0].items() if name.endswith(FACTORS)}
    base = {name: parameter.data for name, parameter in oracle.load(model_folder()).named_parameters()}
    for transport in ("ipc", "gloo"):
        first, later = Recorder(), Recorder()
        assert refit(two_ranks, transport, first)
        torch.testing.assert_close(first.weights, factors | base, rtol=0, atol=0)
        order = list(first.weights)
        assert all(order.index(name) < order.index(name.partition(".lora_")[0] + ".weight") for name in factors)
        assert refit(two_ranks, transport, later, with_base=False)
        torch.testing.assert_close(later.weights, factors, rtol=0, atol=0)


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_a_gpus_shared_buffer_is_allocated_without_expandable_segments(monkeypatch, variable):
    """torch keeps the allocator's settings without a GPU too, so only the allocation itself is a stand-in."""
    read, write = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings
    users = "max_split_size_mb:64,expandable_segments:True"
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv(variable, users)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: read())
    with ExitStack() as stack:
        stack.callback(write, read() or "expandable_segments:False")
        write(users)
        while_allocating, _ = ipc.allocate_shared(1024, torch.device("cuda"), stack)
        assert (while_allocating, read()) == ("max_split_size_mb:64,expandable_segments:False", users)
