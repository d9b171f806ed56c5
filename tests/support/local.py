"""A command's whole job without Ray: real workers, in this process or on the test ranks."""

from contextlib import contextmanager
from importlib import import_module

from nemo_rl.base.workers import LocalGroup
from nemo_rl.compose import compose
from nemo_rl.config import GRPOJob, SFTJob
from nemo_rl.distributed.placement import Workers
from nemo_rl.generation.driver import Generator
from tests.support.engines import refit
from tests.support.ranks import OneRank, streamed_weights


def run(command, overrides, ranks=None, config_file=None):
    """Returns the policy's workers, if any were started."""
    started = [None]

    @contextmanager
    def start(shape, worker, spec, *_):
        policy = started[0] = worker and (ranks or OneRank()).build(*worker.make.args)
        engine = spec and spec.make()

        def give_weights(version):
            refit(engine, policy.apply(streamed_weights)[0], version)

        yield Workers(policy, Generator(LocalGroup(engine)), give_weights, reclaim=lambda: None)

    job = compose(SFTJob if command == "sft" else GRPOJob, ["policy.precision=float32", *overrides], config_file)
    import_module(f"nemo_rl.launch.{command}").run(job, start)
    return started[0]
