"""Refits between real Ray actors: four ranks of the policy, and two replicas."""

import os
import signal
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from ray.actor import ActorMethod

from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.sampler import Sampler
from nemo_rl.generation.weight_sync.sync import WeightSync
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.start import open_runtime
from tests.support import oracle
from tests.support.engines import Asked, generate, stops
from tests.support.layouts import parse
from tests.support.training import config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(model_folder):
    return lambda seed: model_folder("qwen3_moe", num_hidden_layers=5, seed=seed, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def spec(model):
    settings = GenerationConfig(backend="transformers")
    return engine_spec(settings, False, model(0), pretrained.load_config(model(0)), "float32", stops(), 64)


@pytest.fixture(scope="module")
def actors(model, spec):
    """The policy's actors have no workers yet: each test builds them in its layout."""
    with open_runtime(ClusterConfig(), ClusterLayout(False, (4,), (2,))) as runtime:
        policy = runtime.start_model("policy", WorkerSpec(config(model(0))), build=False)
        engines = runtime.start_engines("policy", spec)
        engines.wait_until_built()
        yield SimpleNamespace(policy=policy, engines=engines)


def build_in_same_actors(group, make):
    group.role = replace(group.role, make=make)
    group.build()
    group.wait_until_built()


def rebuild(actors, folder, layout, **settings):
    sharding = {"dtensor_cfg": {"dp_shard_size": 2}} if "dtensor" in layout else {}
    worker = WorkerSpec(config(folder, **parse(layout, **sharding)[1], **settings))
    build_in_same_actors(actors.policy, worker.make)


def check_weights(actors, folder):
    for weights in actors.engines.apply(lambda engine: engine.model.state_dict()):
        torch.testing.assert_close(weights, oracle.load(folder).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("seed", "layout"), [(1, "dtensor dp4"), (3, "megatron pp2 vp2 ep2"), (5, "megatron tp2 sp dp2")]
)
def test_every_engine_gets_every_weight_in_calls_that_do_not_count_buckets(
    actors, model, spec, monkeypatch, seed, layout
):
    calls = []
    counts = []
    submit = ActorMethod._remote
    monkeypatch.setattr(ActorMethod, "_remote", lambda *args, **kwargs: calls.append(1) or submit(*args, **kwargs))
    rebuild(actors, model(seed), layout)
    for transport in ("gloo", "ipc"):
        for bucket_bytes in (2**10, 2**30):  # as many buckets as tensors, and one for each stage
            actors.engines.apply(lambda engine: [weight.data.zero_() is None for weight in engine.model.parameters()])
            sync = WeightSync(actors.policy, actors.engines, replace(spec, transport=transport), 0, print, bucket_bytes)
            sync.to_generator(1)
            check_weights(actors, model(seed))
            calls.clear()
            sync.to_generator(2)
            counts.append(len(calls))
    assert counts == [4 + 3 * 2] * 4  # one for each rank; and an engine also starts and finishes


def test_a_lost_replica_alone_is_replaced_and_refitted_and_then_an_adapter_travels_alone(actors, model, spec):
    adapter = LoRAConfig(enabled=True)
    rebuild(actors, model(1), "dtensor dp4", lora=adapter)
    engines = actors.engines
    said = []
    arguments = GenerationConfig(), False, model(0), pretrained.load_config(model(0)), "float32", stops(), 64
    build_in_same_actors(engines, engine_spec(*arguments, adapter=adapter).make)
    sync = WeightSync(actors.policy, engines, replace(spec, transport="gloo"), 1, said.append)
    sampler = Sampler(engines, recover=sync.recover)
    groups = [Asked([5, 6], 2, 20, seed) for seed in range(4)]
    sync.to_generator(3)
    expected = generate(sampler, groups, Sampling())
    before = actors.engines.apply(lambda _: os.getpid())
    os.kill(before[1], signal.SIGKILL)
    again = generate(sampler, groups, Sampling())
    sampler.close()
    for ours, theirs in zip(chain(*again), chain(*expected), strict=True):
        assert (ours.tokens, ours.versions) == (theirs.tokens, theirs.versions)
    after = actors.engines.apply(lambda _: os.getpid())
    assert after[0] == before[0] and after[1] != before[1] and "Replacing its replica (1 of 1)" in said[0]
    check_weights(actors, model(1))
    actors.engines.apply(lambda engine: engine.model.model.norm.weight.zero_())
    sync.to_generator(4)
    assert actors.engines.apply(lambda engine: bool(engine.model.model.norm.weight.any())) == [False, False]
