import pytest

from nemo_rl.distributed.cluster import Shape, _shape
from nemo_rl.distributed.config import ClusterConfig
from nemo_rl.errors import UserError


@pytest.mark.parametrize(
    ("settings", "node_gpus", "expected"),
    [
        ({}, [0], Shape(1, 1, False)),
        ({}, [0, 8], Shape(1, 8, True)),
        ({"num_nodes": 2}, [0, 8, 4], Shape(2, 4, True)),
        ({"gpus_per_node": 0, "cpu_workers": 3}, [8], Shape(1, 3, False)),
        ({"num_nodes": 2, "cpu_workers": 4}, [0, 0], Shape(2, 2, False)),
    ],
)
def test_ranks_default_to_the_hardware_found(settings, node_gpus, expected):
    assert _shape(ClusterConfig(**settings), node_gpus) == expected


@pytest.mark.parametrize(
    ("settings", "node_gpus", "message"),
    [
        ({"num_nodes": 2, "gpus_per_node": 8}, [8, 4], "only 4 GPUs are available on each of 2 nodes"),
        ({"cpu_workers": 2}, [1], "cpu_workers would be ignored"),
        ({"num_nodes": 2, "cpu_workers": 3}, [0, 0], "multiple of"),
    ],
)
def test_a_shape_that_cannot_be_had_is_refused(settings, node_gpus, message):
    with pytest.raises(UserError, match=message):
        _shape(ClusterConfig(**settings), node_gpus)
