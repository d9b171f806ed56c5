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
    from megatron.core.optimizer import distrib_optimizer

    assert "torch.cuda.current_device()" in inspect.getsource(param_and_grad_buffer)
    assert ".cuda()" in inspect.getsource(language_module)
    assert "torch.cuda.FloatTensor" in inspect.getsource(distrib_optimizer)
    with megatron_cpu.patched_for_building(torch.device("cpu")):
        assert torch.nn.Parameter(torch.ones(1)).type() == "torch.cuda.FloatTensor"
        assert torch.ones(1).cuda().is_cpu


def test_the_names_that_are_replaced_on_a_cpu_exist():
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    assert {"_get_cuda_rng_state", "_set_cuda_rng_state"} <= vars(random).keys()
    assert hasattr(random.CudaRNGStatesTracker, "fork")
    assert hasattr(token_dispatcher, "maybe_move_tensor_to_cpu")
    assert {"dist_all_gather_func", "dist_reduce_scatter_func"} <= vars(param_and_grad_buffer).keys()


def test_the_layers_call_the_private_methods_that_are_replaced():
    from megatron.core.ssm.gated_delta_net import common
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.attention import Attention

    for layer in (ColumnParallelLinear, RowParallelLinear):
        assert "self._forward_impl(" in inspect.getsource(layer)
    assert "@jit_fuser\n    def _apply_output_gate(" in inspect.getsource(Attention)
    assert "not HAVE_FLA" in inspect.getsource(common)


def test_chunks_are_sorted_as_megatron_sorts_them():
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    from nemo_rl.compat.megatron_layers import sort_expert_chunks_without_a_loop

    assert "sort_chunks_by_idxs(" in inspect.getsource(token_dispatcher)
    sort_expert_chunks_without_a_loop()
    arguments = (torch.randn(6, 2), torch.tensor([1, 0, 3, 2]), torch.tensor([2, 0, 3, 1]), torch.randn(6))
    expected = moe_utils.sort_chunks_by_idxs(*arguments)
    torch.testing.assert_close(token_dispatcher.sort_chunks_by_idxs(*arguments), expected)


def test_the_distributed_optimizer_tells_the_span_of_a_master():
    from megatron.core.optimizer import DistributedOptimizer

    assert hasattr(DistributedOptimizer, "_get_model_param_range_map")
