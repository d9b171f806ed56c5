"""Ray and the workers start while the driver checks the job, and end with it if the job goes no further."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest

from nemo_rl import api
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from nemo_rl.run import early_start
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.ray import cluster
from tests.support import jobs, local
from tests.support.waiting import is_running, until


class RecordingRuntime(local.Runtime):
    """In place of a private Ray. It notes what happens to it."""

    def __init__(self):
        super().__init__()
        self.events = []

    def preload_model(self, name, modules):
        self.events.append(f"preload {name}")

    def preload_engines(self, name, modules):
        self.events.append(f"preload {name}'s engines")

    def start_model(self, name, spec, build=True):
        self.events.append(f"start {name}")
        return super().start_model(name, spec, build)

    @contextmanager
    def open(self, config, layout):
        self.events.append("open")
        try:
            yield self
        finally:
            self.events.append("close")


class WithoutModelCode:
    """What `early_start` sees of `sys` in a process that has just begun."""

    modules = ()


@pytest.fixture
def events(monkeypatch):
    runtime = RecordingRuntime()
    monkeypatch.setattr(early_start, "sys", WithoutModelCode)
    monkeypatch.setattr(cluster, "open_ray_runtime", runtime.open)
    with runtime.installed():
        yield runtime.events


@pytest.fixture
def overrides(model_folder, tmp_path):
    return [*jobs.tiny_job(model_folder(), tmp_path, steps=1), "grpo.val_period=0", "policy.precision=float32"]


def test_a_job_trains_on_the_runtime_that_was_opened_early(events, overrides, capsys):
    api.run_job(compose(GRPOJob, overrides))
    assert events == ["open", "preload policy", "preload policy's engines", "start policy", "close"]
    assert "Starting workers.\n" in capsys.readouterr().out  # a local model is not downloaded


def test_an_evaluation_starts_only_engines_early(events, overrides):
    assert api.run_evaluation(compose(GRPOJob, overrides)).metrics
    assert events == ["open", "preload policy's engines", "close"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("data.train.data_path=none.jsonl", "No data file"), ("env.on_other_nodes=true", "needs a cluster")],
)
def test_a_failed_check_closes_the_runtime_and_builds_nothing(events, overrides, tmp_path, mistake, message):
    with pytest.raises(UserError, match=message):
        api.run_job(compose(GRPOJob, [*overrides, mistake]))
    assert events == ["open", "preload policy", "preload policy's engines", "close"]
    assert not (tmp_path / "run").exists()


def test_a_restart_does_not_get_the_early_runtime_again(events, overrides):
    with early_start.starting_training(compose(GRPOJob, overrides)) as early:
        with early.take_runtime():
            pass
        assert events[-1] == "close"
        assert early.take_runtime() is None
    assert events.count("close") == 1


@pytest.mark.parametrize(
    ("settings", "on_cluster"), [(["dry_run=true"], False), (["cluster.runtime=local"], False), ([], True)]
)
def test_dry_runs_local_jobs_and_jobs_on_a_cluster_start_nothing_early(
    events, overrides, monkeypatch, settings, on_cluster
):
    layout = ClusterLayout(False, (1,), (1,), on_cluster=on_cluster)
    monkeypatch.setattr(early_start, "plan_cluster", lambda *_: layout)
    with early_start.starting_training(compose(GRPOJob, [*overrides, *settings])) as early:
        assert early.take_runtime() is None
    assert events == []


def test_the_commands_reach_the_early_start_without_the_heavy_libraries():
    code = "import sys, nemo_rl.cli.jobs, nemo_rl.cli.evaluate; print(*sys.modules)"
    assert not {"torch", "ray", "transformers"} & set(jobs.run(["-c", code], [sys.executable]).stdout.split())


# A job imports its reward among its checks. This one holds the job there until the test lets it go on, and then fails.
HELD_REWARD = """
import pathlib, time
while not pathlib.Path(__file__).with_name("go_on").exists():
    time.sleep(0.05)
raise ValueError("this reward is broken")
"""


def titles(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found.append(" ".join(process.cmdline()))
    return " ".join(found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("awaited", "signal_number", "status", "message"),
    [
        (("ray::Policy", "ray::Generator"), None, 1, r"Error: Cannot import .*this reward is broken\n"),
        (("agent/main.py --node-id",), signal.SIGINT, 130, r"Interrupted\.\n"),  # Ray itself is still starting
    ],
    ids=["a failed check", "ctrl-c"],
)
def test_a_job_that_ends_among_its_checks_leaves_nothing(overrides, tmp_path, awaited, signal_number, status, message):
    (tmp_path / "held.py").write_text(HELD_REWARD)
    with tempfile.TemporaryDirectory() as ray_folder:  # pytest's folders are too long for Ray's sockets
        with subprocess.Popen(
            [*jobs.SCRIPT, *overrides, f"env.reward={tmp_path}/held.py:reward"],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"RAY_TMPDIR": ray_folder},
            process_group=0,
        ) as driver:
            descendants = partial(psutil.Process(driver.pid).children, recursive=True)
            try:
                until(lambda: all(title in titles(descendants()) for title in awaited))
                started = descendants()
                if signal_number:
                    os.killpg(driver.pid, signal_number)
                    driver.wait(jobs.DEADLINE)
            finally:
                (tmp_path / "go_on").touch()
            errors = driver.communicate(timeout=jobs.DEADLINE)[1]
        assert driver.returncode == status
        assert re.fullmatch(message, errors, re.DOTALL)
        until(lambda: not any(map(is_running, started)), seconds=10)
        assert os.listdir(ray_folder) == []
    assert not (tmp_path / "run").exists()
