"""The names and habits of Megatron-Core that our patches rely on."""

import inspect
import io
import pickle

import pytest
import torch

from nemo_rl.compat import megatron_cpu
from nemo_rl.compat.megatron_import import import_megatron


@pytest.fixture(scope="module", autouse=True)
def megatron():
    import_megatron()


def test_a_pickled_tensor_does_not_name_megatron():
    import megatron.core

    assert "torch.storage._load_from_bytes =" in inspect.getsource(megatron.core)
    assert b"megatron" not in pickle.dumps(torch.ones(1))
    saved = io.BytesIO()
    torch.save(torch.ones(1), saved)
    assert torch.storage._load_from_bytes(saved.getvalue()).item() == 1


def test_megatron_still_needs_cuda_where_it_is_patched():
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.models.common.language_module import language_module

    assert "torch.cuda.current_device()" in inspect.getsource(param_and_grad_buffer)
    assert ".cuda()" in inspect.getsource(language_module)
    with megatron_cpu.patched_for_building(torch.device("cpu")):
        assert torch.ones(1).cuda().is_cpu


def test_the_names_that_are_replaced_on_a_cpu_exist():
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.tensor_parallel import random

    assert {"_get_cuda_rng_state", "_set_cuda_rng_state"} <= vars(random).keys()
    assert hasattr(random.CudaRNGStatesTracker, "fork")
    assert {"dist_all_gather_func", "dist_reduce_scatter_func"} <= vars(param_and_grad_buffer).keys()


def test_the_layers_call_the_private_method_that_is_replaced():
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    for layer in (ColumnParallelLinear, RowParallelLinear):
        assert "self._forward_impl(" in inspect.getsource(layer)


def test_the_marks_on_parameters_are_read():
    from megatron.core.distributed import finalize_model_grads, param_and_grad_buffer

    assert "sum_gradients_across_tp_domain" in inspect.getsource(inspect.getmodule(finalize_model_grads))
    assert "getattr(param, 'allreduce', True)" in inspect.getsource(param_and_grad_buffer)


def test_a_pipeline_transfer_asks_for_shapes_through_the_method_that_is_replaced():
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    assert "self._communicate_shapes(" in inspect.getsource(P2PCommunicator._communicate)


def test_a_bucket_group_has_the_state_that_is_read_and_set():
    from megatron.core.distributed import param_and_grad_buffer

    source = inspect.getsource(param_and_grad_buffer)
    for name in ("param_to_index", "param_gather_dispatched", "intra_distributed_optimizer_instance_rank"):
        assert f"self.{name} =" in source
