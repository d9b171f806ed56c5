"""A command's whole job without Ray: real workers, in this process or on the test ranks."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

from nemo_rl.client.workers import Workers
from nemo_rl.config import ALGORITHMS, GRPOJob
from nemo_rl.config.compose import compose
from nemo_rl.generation.sampler import Sampler
from nemo_rl.run.api import run_job
from nemo_rl.runtime.protocol import LocalGroup
from tests.support.engines import refit
from tests.support.ranks import OneRank, streamed_weights


def starter(ranks=None, started=None, teacher_ranks=None):
    """A `start_workers`. It appends the policy's workers to `started`."""

    @contextmanager
    def start(shape, worker, spec, config=None, report=None, shared=None, teacher=None):
        teacher = teacher and (teacher_ranks or OneRank()).build(*teacher.make.args)
        policy = worker and (ranks or OneRank()).build(*worker.make.args)
        ([] if started is None else started).append(policy)
        engine = spec and spec.make()

        def give_weights(version):
            refit(engine, policy.apply(streamed_weights)[0], version)

        with closing(Sampler(LocalGroup(engine), in_flight=spec and spec.in_flight)) as sampler:
            yield Workers(policy, sampler, SimpleNamespace(shares_gpus=False, to_generator=give_weights), teacher)

    return start


def run(command, overrides, ranks=None, config_file=None, teacher_ranks=None):
    """Returns the policy's workers, if any were started."""
    job = compose(ALGORITHMS.get(command, GRPOJob), ["policy.precision=float32", *overrides], config_file)
    start = starter(ranks, started := [None], teacher_ranks)
    run_job("evaluation" if command == "eval" else command, job, start_workers=start)
    return started[-1]
