import pytest

from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import plan_layout


def plan(node_gpus, cluster, size=1, apart=None):
    colocated = {} if apart is None else {"enabled": False, "resources": apart}
    generation = GenerationConfig(vllm_cfg={"tensor_parallel_size": size}, colocated=colocated)
    return plan_layout(ClusterConfig(**cluster), node_gpus, generation=generation)


@pytest.mark.parametrize(
    ("arguments", "policy", "generator", "gpus"),
    [
        (([0], {}), (1,), (1,), [0]),
        (([0, 8], {}), (8,), (8,), [8]),
        (([0, 8, 4], {"num_nodes": 2}, 2), (4, 4), (4, 4), [4, 4]),
        (([8], {"gpus_per_node": 0, "cpu_workers": 3}, 2), (3,), (2,), [0]),
        (([0, 0], {"num_nodes": 2, "cpu_workers": 4}), (2, 2), (1, 1), [0, 0]),
        (([8], {}, 1, {}), (4,), (4,), [8]),
        (([8, 8], {"num_nodes": 2}, 2, {"gpus_per_node": 2}), (6, 6), (2, 2), [8, 8]),
        (([8, 8, 8], {"num_nodes": 3}, 4, {"num_nodes": 1}), (8, 8, 0), (0, 0, 8), [8, 8, 8]),
        (([0, 0], {"num_nodes": 2}, 1, {"num_nodes": 1}), (1, 0), (0, 1), [0, 0]),
        (([0], {}, 1, {}), (1,), (1,), [0]),
    ],
)
def test_ranks_default_to_the_hardware_found_and_a_separate_generator_takes_its_part(
    arguments, policy, generator, gpus
):
    layout = plan(*arguments)
    assert (layout.policy, layout.generator, layout.gpus) == (policy, generator, gpus)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([8, 4], {"num_nodes": 2, "gpus_per_node": 8}), "only 4 GPUs are available on each of 2 nodes"),
        (([1], {"cpu_workers": 2}), "cpu_workers would be ignored"),
        (([0, 0], {"num_nodes": 2, "cpu_workers": 3}), "multiple of"),
        (([6], {}, 4), "must divide the generator's 6 GPUs"),
        (([1], {}, 1, {}), "the policy needs some"),
        (([8], {}, 1, {"num_nodes": 2}), "the run has 8 on each of 1"),
        (([0], {}, 1, {"gpus_per_node": 1}), "the run has 0 on each"),
    ],
)
def test_a_layout_that_cannot_be_had_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        plan(*arguments)


@pytest.mark.parametrize(
    ("node_gpus", "cluster", "apart", "gpus"),
    [([8], {}, None, [1]), ([0], {}, None, [0]), ([0], {}, {}, [0]), ([8], {"gpus_per_node": 0}, {}, [0])],
)
def test_the_local_runtime_has_one_rank_on_the_first_gpu_or_on_the_cpu(node_gpus, cluster, apart, gpus):
    layout = plan(node_gpus, {"runtime": "local", **cluster}, apart=apart)
    assert (layout.policy, layout.generator, layout.gpus) == ((1,), (1,), gpus)


@pytest.mark.parametrize(
    ("cluster", "fewest_ranks", "generation", "key"),
    [
        ({"num_nodes": 2}, 1, {}, "cluster.num_nodes=2"),
        ({"gpus_per_node": 2}, 1, {}, "cluster.gpus_per_node=2"),
        ({"gpus_per_node": 0, "cpu_workers": 2}, 1, {}, "cluster.cpu_workers=2"),
        ({"call_timeout_seconds": 5}, 1, {}, "cluster.call_timeout_seconds=5"),
        ({}, 2, {}, "2 ranks .*dtensor_cfg"),
        ({}, 1, {"vllm_cfg": {"tensor_parallel_size": 2}}, "vllm_cfg.tensor_parallel_size=2"),
        ({}, 1, {"vllm_cfg": {"refit_transport": "gloo"}}, "vllm_cfg.refit_transport=gloo"),
        ({}, 1, {"colocated": {"enabled": False}}, "colocated.enabled=false"),
    ],
)
def test_the_local_runtime_refuses_what_it_cannot_honour(cluster, fewest_ranks, generation, key):
    with pytest.raises(UserError, match=f"{key}.*cluster.runtime=ray"):
        plan_layout(ClusterConfig(runtime="local", **cluster), [8], fewest_ranks, GenerationConfig(**generation))
