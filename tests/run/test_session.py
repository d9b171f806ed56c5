"""When weights are sent, and who has the GPUs."""

from contextlib import contextmanager, nullcontext

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.api import run_job
from nemo_rl.config.compose import compose
from tests.support import jobs, local


@pytest.fixture
def events(model_folder, tmp_path, monkeypatch):
    def run(shares_gpus, *overrides, failing_version=None):
        seen = []

        def noting(owner, method, name):
            own = getattr(owner, method)
            monkeypatch.setattr(owner, method, lambda *args: seen.append(name.format(*args)) or own(*args))

        @contextmanager
        def start(*args):
            with local.starter()(*args) as workers:
                workers.sync.shares_gpus, workers.sync.to_policy = shares_gpus, lambda: seen.append("reclaim")
                send = workers.sync.to_generator
                workers.sync.to_generator = lambda version: 1 / 0 if version == failing_version else send(version)
                noting(workers.sync, "to_generator", "send {}")
                noting(workers.sampler.engines.worker, "generate", "sample")
                noting(workers.policy.worker, "forward_backward", "train")
                noting(workers.policy.worker, "start_save", "save")
                yield workers

        job = compose(GRPOJob, [*jobs.tiny_job(model_folder(), tmp_path, 3), *overrides])
        with nullcontext() if failing_version is None else pytest.raises(ZeroDivisionError):
            run_job("grpo", job, start_workers=start)
        return ", ".join(name for name, before in zip(seen, [None, *seen], strict=False) if name != before)

    return run


def test_each_version_is_sent_once_and_only_if_it_samples(events):
    expected = "send 0, sample, train, send 1, sample, train, send 2, sample, train, save"
    assert events(False, "grpo.val_period=0") == expected


def test_shared_gpus_go_to_whoever_is_used_and_a_save_costs_no_second_refit(events):
    steps = [f"sample, reclaim, train, {'save, ' * (step > 1)}send {step}" for step in (1, 2, 3)]
    assert events(True, "grpo.val_period=1", "checkpointing.save_period=2") == f"send 0, {', '.join(steps)}, sample"


def test_the_policy_takes_the_gpus_back_to_save_after_a_failed_refit(events):
    assert events(True, "grpo.val_period=0", failing_version=1).endswith("train, send 1, reclaim, save")
