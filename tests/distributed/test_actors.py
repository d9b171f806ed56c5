"""Actor groups and refit on a real, embedded Ray with two logical GPUs."""

import os
from functools import partial

import pytest
import torch

from nemo_rl.distributed.cluster import Shape
from nemo_rl.distributed.placement import start_workers
from nemo_rl.distributed.refit import buckets, refit
from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Generator, Request
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.dtensor.worker import DTensorPolicyWorker
from tests.support import tiny
from tests.support.training import config

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


@pytest.fixture(scope="module")
def groups(model_folder):
    """The policy and the generator start from different weights."""
    make_worker = partial(DTensorPolicyWorker, config(model_folder("deepseek_v3", seed=1), precision="bfloat16"))
    make_engine = partial(
        TransformersEngine, model_folder("deepseek_v3"), "bfloat16", GenerationConfig(), tiny.tokenizer()
    )
    with start_workers(Shape(nodes=1, ranks_per_node=2, on_gpus=True), make_worker, make_engine) as started:
        yield started.policy, started.engines


def everywhere(group, function):
    return group.gather([group.submit(rank, function) for rank in range(group.size)])


def test_each_rank_shares_a_gpu_of_its_own_with_one_replica(groups):
    def gpu(worker, state):
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]

    policy, engines = (everywhere(group, gpu) for group in groups)
    assert policy == engines
    assert len(set(policy)) == 2


def test_g7_g8_after_a_refit_in_small_buckets_every_replica_has_the_policys_weights(groups):
    policy, engines = groups
    requests = [Request(tiny.tokens(4 + seed, seed), 2, 8, seed) for seed in range(3)]
    before = Generator(engines).generate(requests, Sampling())
    refit(policy, engines, version=5, bucket_bytes=4096)

    stream = everywhere(policy, lambda worker, _: {name: tensor.cpu() for name, tensor in worker.weights()})[0]
    for state in everywhere(engines, lambda engine, _: engine.model.state_dict()):
        assert all(torch.equal(state[name].cpu().float(), tensor.float()) for name, tensor in stream.items())
        assert torch.equal(state["lm_head.weight"], state["model.embed_tokens.weight"])
    after = Generator(engines).generate(requests, Sampling())
    assert after == [engines.call("generate", [request], Sampling())[0][0] for request in requests]
    assert after[0][0].policy_version == 5
    assert after[0][0].logprobs != before[0][0].logprobs


def test_a_bucket_is_bounded_unless_it_is_one_tensor():
    weights = [(str(index), torch.zeros(size)) for index, size in enumerate([3, 3, 3, 20, 1])]
    assert [list(bucket) for bucket in buckets(weights, limit=32)] == [["0", "1"], ["2"], ["3"], ["4"]]


def test_a_dead_actor_is_named(groups):
    """The last test here, as it leaves the group broken."""
    _, engines = groups
    calls = [engines.submit(0, lambda *_: None), engines.submit(1, lambda *_: os._exit(1))]
    with pytest.raises(UserError, match="Generator rank 1 died"):
        engines.gather(calls)
