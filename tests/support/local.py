"""Jobs and sessions without Ray: real workers, in this process or on the test ranks.

Unlike the product's local runtime, this allows several ranks, and leaves the workers open for a test to look at.
"""

from contextlib import contextmanager, nullcontext

from nemo_rl import api
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.client import pool
from nemo_rl.client.model import Model
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.compat.patching import replaced
from nemo_rl.config.compose import compose
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.local import LocalGroup
from tests.support.engines import refit
from tests.support.ranks import OneRank, streamed_weights

WITH_REWARD_PROCESSES = "cluster.runtime=ray"  # `Runtime` takes Ray's place


class Lasting:
    """A group of workers that exists already, and that outlives the session for a test to look at."""

    def __init__(self, group):
        self.group = group

    def __getattr__(self, name):
        return getattr(self.group, name)

    def build(self):
        pass

    wait_until_built = close = build


class DirectSync:
    """In place of `WeightSync`, for an engine in this process."""

    shares_gpus = False

    def __init__(self, model, engines, spec):
        self.model, self.engines, self.spec = model, engines, spec

    def to_generator(self, version):
        refit(self.engines.worker, self.model.apply(streamed_weights)[0], version)

    def recover(self, lost):
        raise lost


class Runtime:
    """Starts each model on the test ranks that are given for its name, or else in this process."""

    sync_class = DirectSync

    def __init__(self, **ranks_by_name):
        self.ranks_by_name, self.models = ranks_by_name, {}

    def start_model(self, name, spec, build=True):
        ranks = self.ranks_by_name.get(name) or OneRank()
        self.models[name] = ranks.build(spec.config, spec.with_reference, spec.seed)
        return Lasting(self.models[name])

    def start_engines(self, name, spec):
        return Lasting(LocalGroup(spec.make()))

    def check_shared_folder(self, folder, group):
        pass

    def connect_weight_sync(self, model, engines, spec, max_restarts, report):
        return self.sync_class(model, engines, spec)

    def open(self, config, layout):
        return nullcontext(self)

    @contextmanager
    def installed(self):
        with replaced(pool, "open_runtime", self.open), replaced(pool, "connect_weight_sync", self.connect_weight_sync):
            yield self


def without_ray(monkeypatch):
    """For the rest of a test, every job and session runs on a `Runtime`."""
    runtime = Runtime()
    monkeypatch.setattr(pool, "open_runtime", runtime.open)
    monkeypatch.setattr(pool, "connect_weight_sync", runtime.connect_weight_sync)


def run(command, overrides, ranks=None, config_file=None, teacher_ranks=None):
    """A command's whole job. Returns the policy's workers, if any were started.

    A job of one rank has cluster.runtime=local, so its rewards run in this process. To test reward processes, give
    `WITH_REWARD_PROCESSES` among the overrides.
    """
    defaults = ["policy.precision=float32"]
    if all(given is None or isinstance(given, OneRank) for given in (ranks, teacher_ranks)):
        defaults.append("cluster.runtime=local")
    job = compose(ALGORITHMS.get(command, GRPOJob), [*defaults, *overrides], config_file)
    with Runtime(policy=ranks, teacher=teacher_ranks).installed() as runtime:
        (api.run_evaluation if command == "eval" else api.run_job)(job)
    return runtime.models.get("policy")


def model_on(workers, config):
    """The `Model` of workers that a test has built."""
    with Runtime().installed():
        worker_pool = pool.WorkerPool(ClusterConfig(), ClusterLayout(False, (workers.size,), (0,)), print)
    return Model(config, ModelInfo.open(config), workers, worker_pool, seed=0)
