"""When weights are sent, and who has the GPUs."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.ppo import PPOJob
from nemo_rl.api import run_job
from nemo_rl.client.pool import WorkerPool
from nemo_rl.config.compose import compose
from nemo_rl.policy.worker import PolicyWorker
from tests.support import jobs, local


@pytest.fixture
def events(model_folder, tmp_path, monkeypatch):
    def run(shares_gpus, *overrides, failing_version=None):
        seen = []

        def note_calls(owner, method, name):
            original = getattr(owner, method)
            monkeypatch.setattr(owner, method, lambda *args: seen.append(name) or original(*args))

        class NotingSync(local.DirectSync):
            def __init__(self, model, engines, spec):
                super().__init__(model, engines, spec)
                self.shares_gpus = shares_gpus
                note_calls(engines.worker, "generate", "sample")
                note_calls(model.worker, "forward_backward", "train")
                note_calls(model.worker, "start_save", "save")

            def to_generator(self, version):
                seen.append(f"send {version}")
                return 1 / 0 if version == failing_version else super().to_generator(version)

            def to_policy(self):
                seen.append("reclaim")

        runtime = local.Runtime()
        runtime.sync_class = NotingSync
        job = compose(GRPOJob, [*jobs.tiny_job(model_folder(), tmp_path, 3), *overrides])
        with runtime.installed(), nullcontext() if failing_version is None else pytest.raises(ZeroDivisionError):
            run_job(job)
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


def test_a_critic_leaves_shared_gpus_to_the_engines_and_unused_memory_to_the_policy(
    model_folder, tmp_path, monkeypatch
):
    seen, start = [], WorkerPool.start

    class SharingSync(local.DirectSync):
        shares_gpus = True

        def to_generator(self, version):
            seen.append("refit")
            super().to_generator(version)

        def to_policy(self):
            seen.append("reclaim")

    def note_calls(method):
        original = getattr(PolicyWorker, method)

        def noting(worker, *arguments):
            seen.append(f"{worker.config.section} {method}")
            return original(worker, *arguments)

        monkeypatch.setattr(PolicyWorker, method, noting)

    def start_and_pretend(pool, *arguments):
        groups = start(pool, *arguments)
        pool.layout = replace(pool.layout, on_gpus=True)
        return groups

    for method in ("forward_backward", "release_unused_memory", "offload"):
        note_calls(method)
    monkeypatch.setattr(WorkerPool, "start", start_and_pretend)
    runtime = local.Runtime()
    runtime.sync_class = SharingSync
    with runtime.installed():
        run_job(compose(PPOJob, [*jobs.tiny_job(model_folder(), tmp_path, 2, "ppo"), "ppo.val_period=0"]))
    step = ["value offload", "refit", "reclaim", "policy release_unused_memory"]  # for the critic's forward pass
    step += ["value release_unused_memory", "policy forward_backward"]
    step += ["policy release_unused_memory", "value forward_backward"]
    assert [name for name, _ in groupby(seen)] == [*step, "value release_unused_memory", *step]
