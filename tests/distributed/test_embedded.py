"""A real Ray whose raylet is slow to start."""

import sys

import pytest

from tests.support import jobs

pytestmark = pytest.mark.slow

START = """
import sys, time
from ray._private import services
from nemo_rl.distributed.config import ClusterConfig
from nemo_rl.session.workers import start_workers
from nemo_rl.distributed.shape import Shape
from nemo_rl.errors import UserError

def late(command, kind, *arguments, start=services.start_ray_process, **options):
    delay = ["sh", "-c", 'sleep 32; exec "$@"', "sh"] * (kind == "raylet")
    return start([*delay, *command], kind, *arguments, **options)

services.start_ray_process = late
try:
    with start_workers(Shape(False, (1,), (0,)), None, None, ClusterConfig(start_timeout_seconds=float(sys.argv[1]))):
        print("started")
except UserError as error:
    print(error)
"""


def test_a_slow_start_is_waited_for():
    assert jobs.run(["300"], [sys.executable, "-c", START]).stdout.strip().endswith("started")


def test_a_start_that_passes_its_limit_is_one_message():
    assert "within cluster.start_timeout_seconds=2" in jobs.run(["2"], [sys.executable, "-c", START]).stdout
