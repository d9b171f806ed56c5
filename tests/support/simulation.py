"""Simulating one rank after another in the same process."""

import os
from contextlib import nullcontext

from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from nemo_rl.policy import data_shard
from nemo_rl.policy.dtensor import sharding
from tests.support import heap


def prepare_process():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def on_simulated_gpu(function, setup, fault=nullcontext):
    from nemo_rl.compat.simulated_gpu.device import simulated_gpu

    _clear_sharding_prop_cache()  # all three hold the last case's process groups
    sharding._mesh.cache_clear()
    data_shard._context_group.cache_clear()
    heap.freeze_survivors()
    with simulated_gpu(setup.gpu, setup.rank, setup.ranks) as meter, fault():
        try:
            return function(setup, meter)
        except RuntimeError as error:  # which may hold what cannot be pickled
            raise RuntimeError(str(error)) from error
