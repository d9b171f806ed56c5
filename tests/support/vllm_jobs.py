"""What runs inside a rank of `vllm.replica`: an engine, its refit, and a whole job around it."""

from contextlib import contextmanager
from types import SimpleNamespace

from nemo_rl.api import run_job
from nemo_rl.base.workers import LocalGroup
from nemo_rl.compose import compose
from nemo_rl.config import GRPOJob
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_files import buckets
from nemo_rl.session.workers import Workers
from tests.support import vllm
from tests.support.engines import stops
from tests.support.ranks import OneRank

SETTINGS = vllm.SETTINGS | {"vllm_kwargs": vllm.SETTINGS["vllm_kwargs"] | {"max_num_seqs": 3}}


def start(folder, with_experts=False, ranks=1, in_flight=None, has_policy=False):
    config = GenerationConfig(**SETTINGS | {"vllm_cfg": {"enforce_eager": True, "tensor_parallel_size": ranks}})
    model = pretrained.load_config(folder)
    return engine_spec(config, False, folder, model, "float32", stops(), 64, with_experts, in_flight, has_policy).make()


def refit(engine, worker, stored_as, version=1, sleeps=True):
    """In small buckets, after the engine has lost its weights."""
    if sleeps:
        engine.sleep()
    engine.start_refit()
    for bucket in buckets(pretrained.as_stored(stored_as)(worker.weights()), 2**14):
        engine.load_weights(bucket)
    engine.finish_refit(version)


def grpo(overrides):
    @contextmanager
    def start_workers(shape, worker, spec, *_):
        policy, engine = OneRank().build(*worker.make.args), spec.make()
        sync = SimpleNamespace(
            shares_gpus=False,
            to_generator=lambda version: refit(engine, policy.worker, spec.stored_as, version, not spec.in_flight),
        )
        sampler = Sampler(LocalGroup(engine), in_flight=spec.in_flight)
        yield Workers(policy, sampler, sync)
        sampler.close()

    job = compose(GRPOJob, overrides, {"policy": {"precision": "float32", "generation": SETTINGS}})
    run_job("grpo", job, start_workers=start_workers)
