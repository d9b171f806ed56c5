"""What vLLM's own code does with our settings on a GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.ray import placement
from nemo_rl.runtime.ray.cluster import Node

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")]


@pytest.fixture(scope="module")
def apart():
    """Calls a function in another process, because importing vLLM changes torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


def threads_that_vllm_sets(on_gpus, users):
    from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, set_torch_threads_for_runtime

    node, asked = Node(None, 0, "node", "127.0.0.1", 16, ["0"] * on_gpus), []
    with patch.dict(os.environ, OMP_NUM_THREADS=users):
        (place,) = placement.place_generator(ClusterLayout(on_gpus, (1,), (1,)), [node])
        names = place.environment.keys() & {"OMP_NUM_THREADS", OMP_NUM_THREADS_SET_BY_VLLM}
        os.environ.update({name: place.environment[name] for name in names})
        with patch.multiple(torch, get_num_threads=lambda: 16, set_num_threads=asked.append):
            set_torch_threads_for_runtime()
    return asked


@pytest.mark.parametrize(("on_gpus", "users", "expected"), [(True, "", [1]), (True, "4", []), (False, "", [])])
def test_vllm_on_a_gpu_drops_our_threads_but_not_the_users(apart, on_gpus, users, expected):
    assert apart(threads_that_vllm_sets, on_gpus, users) == expected
