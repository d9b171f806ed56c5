"""Refits between real Ray actors: four ranks of the policy, and two replicas."""

import os
import signal
from dataclasses import replace
from itertools import chain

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
from tests.support import oracle
from tests.support.engines import Asked, generate, stops
from tests.support.layouts import parse
from tests.support.training import config
from tests.support.workers import start_workers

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
    with start_workers(
        ClusterLayout(False, (4,), (2,)), WorkerSpec(config(model(0))), spec, ClusterConfig()
    ) as workers:
        yield workers


def rebuild(actors, folder, layout, **settings):
    sharding = {"dtensor_cfg": {"dp_shard_size": 2}} if "dtensor" in layout else {}
    worker = WorkerSpec(config(folder, **parse(layout, **sharding)[1], **settings))
    actors.policy.role = replace(actors.policy.role, make=worker.make)
    actors.policy.await_built(actors.policy.build())


def on_engines(actors, function):
    engines = actors.sampler.engines
    return engines.gather({rank: engines.submit(rank, function) for rank in range(engines.size)}, "a test")


def check_weights(actors, folder):
    for weights in on_engines(actors, lambda engine, _: engine.model.state_dict()):
        torch.testing.assert_close(weights, oracle.load(folder).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("seed", "layout"), [(1, "dtensor dp4"), (3, "megatron pp2 vp2 ep2"), (5, "megatron tp2 sp dp2")]
)
def test_every_engine_gets_every_weight_in_calls_that_do_not_count_buckets(
    actors, model, spec, monkeypatch, seed, layout
):
    calls, counts, submit = [], [], ActorMethod._remote
    monkeypatch.setattr(ActorMethod, "_remote", lambda *args, **kwargs: calls.append(1) or submit(*args, **kwargs))
    rebuild(actors, model(seed), layout)
    for transport in ("gloo", "ipc"):
        for bucket_bytes in (2**10, 2**30):  # as many buckets as tensors, and one for each stage
            on_engines(actors, lambda engine, _: [own.data.zero_() is None for own in engine.model.parameters()])
            engines, own = actors.sampler.engines, replace(spec, transport=transport)
            (sync := WeightSync(actors.policy, engines, own, 0, print, bucket_bytes)).to_generator(1)
            check_weights(actors, model(seed))
            calls.clear()
            sync.to_generator(2)
            counts.append(len(calls))
    assert counts == [4 + 3 * 2] * 4  # one for each rank; and an engine also starts and finishes


def test_a_lost_replica_alone_is_replaced_and_refitted_and_then_an_adapter_travels_alone(actors, model, spec):
    rebuild(actors, model(1), "dtensor dp4", lora=(adapter := LoRAConfig(enabled=True)))
    engines, said = actors.sampler.engines, []
    arguments = GenerationConfig(), False, model(0), pretrained.load_config(model(0)), "float32", stops(), 64
    engines.role = replace(engines.role, make=engine_spec(*arguments, adapter=adapter).make)
    engines.await_built(engines.build())
    sync = WeightSync(actors.policy, engines, replace(spec, transport="gloo"), 1, said.append)
    sampler, groups = Sampler(engines, recover=sync.recover), [Asked([5, 6], 2, 20, seed) for seed in range(4)]
    sync.to_generator(3)
    expected, before = generate(sampler, groups, Sampling()), on_engines(actors, lambda *_: os.getpid())
    os.kill(before[1], signal.SIGKILL)
    again = generate(sampler, groups, Sampling())
    sampler.close()
    for ours, theirs in zip(chain(*again), chain(*expected), strict=True):
        assert (ours.tokens, ours.versions) == (theirs.tokens, theirs.versions)
    after = on_engines(actors, lambda *_: os.getpid())
    assert after[0] == before[0] and after[1] != before[1] and "Replacing its replica (1 of 1)" in said[0]
    check_weights(actors, model(1))
    on_engines(actors, lambda engine, _: engine.model.model.norm.weight.zero_())
    sync.to_generator(4)
    assert on_engines(actors, lambda engine, _: bool(engine.model.model.norm.weight.any())) == [False, False]
