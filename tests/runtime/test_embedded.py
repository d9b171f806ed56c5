"""Starting a private Ray: slowly, on a full disk, or under a signal."""

import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import ray

from nemo_rl.errors import Stopped, UserError
from nemo_rl.run.stopping import StopRequest
from nemo_rl.runtime.ray.embedded import embedded_ray
from tests.support import jobs

START = """
import sys, time
from ray._private import services
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.start import open_runtime
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.errors import UserError

def late(command, kind, *arguments, start=services.start_ray_process, **options):
    delay = ["sh", "-c", 'sleep 32; exec "$@"', "sh"] * (kind == "raylet")
    return start([*delay, *command], kind, *arguments, **options)

services.start_ray_process = late
try:
    with open_runtime(ClusterConfig(start_timeout_seconds=float(sys.argv[1])), ClusterLayout(False, (1,), (0,))):
        print("started")
except UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_slow_start_is_waited_for():
    assert jobs.run(["300"], [sys.executable, "-c", START]).stdout.strip().endswith("started")


@pytest.mark.slow
def test_a_start_that_passes_its_limit_is_one_message():
    assert "within cluster.start_timeout_seconds=2" in jobs.run(["2"], [sys.executable, "-c", START]).stdout


def test_a_full_temporary_disk_is_named_before_ray_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(UserError, match=r"is full.*RAY_TMPDIR"), embedded_ray(0, 10):
        pass


def test_a_sigterm_that_rays_handler_gets_during_its_start_reaches_ours(monkeypatch):
    def init(**_):
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))  # as Ray does
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(Stopped) as stop, StopRequest(None, True).ending_at_once(None), embedded_ray(0, 10):
        pass
    assert stop.value.status == 143
