"""What runs inside a rank of `vllm.replica`: an engine, its refit, and a whole job around it."""

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.api import run_job
from nemo_rl.config.compose import compose
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.nn import pretrained
from nemo_rl.nn.lora import FACTORS
from nemo_rl.nn.weight_files import buckets
from tests.support import local, vllm
from tests.support.engines import stops

SETTINGS = vllm.SETTINGS | {"vllm_kwargs": vllm.SETTINGS["vllm_kwargs"] | {"max_num_seqs": 3}}


def start(folder, with_experts=False, ranks=1, in_flight=None, has_policy=False, **more):
    config = GenerationConfig(**SETTINGS | {"vllm_cfg": {"enforce_eager": True, "tensor_parallel_size": ranks}})
    model, options = pretrained.load_config(folder), (with_experts, in_flight, has_policy)
    return engine_spec(config, False, folder, model, "float32", stops(), 64, *options, **more).make()


def refit(engine, worker, stored_as, version=1, sleeps=True, trains_tower=False):
    """In small buckets, after the engine has lost its weights. Returns whether the base weights were sent."""
    if sleeps:
        engine.sleep()
    with_base = engine.start_refit() is not False
    weights = dict(worker.weights())
    factors = [(name, weights.pop(name)) for name in list(weights) if name.endswith(FACTORS)]
    base = pretrained.as_stored(stored_as, trains_tower)(weights.items()) if with_base else []
    for bucket in buckets([*factors, *base], 2**14):
        engine.load_weights(bucket)
    engine.finish_refit(version)
    return with_base


class _Sync(local.DirectSync):
    def to_generator(self, version):
        spec = self.spec
        refit(self.engines.worker, self.model.worker, spec.stored_as, version, not spec.in_flight, spec.trains_tower)


def grpo(overrides):
    runtime = local.Runtime()
    runtime.sync_class = _Sync
    with runtime.installed():
        run_job(compose(GRPOJob, overrides, {"policy": {"precision": "float32", "generation": SETTINGS}}))
