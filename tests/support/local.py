"""A command's whole job without Ray: real workers, in this process or on the test ranks."""

from contextlib import contextmanager
from importlib import import_module

from nemo_rl.compose import compose
from nemo_rl.config import GRPOJob, SFTJob
from nemo_rl.distributed.placement import Workers
from nemo_rl.workers import LocalGroup
from tests.support.ranks import OneRank, streamed_weights


def run(command, overrides, ranks=None):
    """Returns the policy's workers, if any were started."""
    started = [None]

    @contextmanager
    def start(shape, make_worker, make_engine):
        policy = started[0] = make_worker and (ranks or OneRank()).build(*make_worker.args)
        engine = make_engine and make_engine()

        def refit(version):
            engine.load_weights(policy.apply(streamed_weights)[0])
            engine.finish_refit(version)

        yield Workers(policy, LocalGroup(engine), refit)

    job = compose(SFTJob if command == "sft" else GRPOJob, ["policy.precision=float32", *overrides])
    import_module(f"nemo_rl.launch.{command}").run(job, start)
    return started[0]
