"""Starting a private Ray that stays on loopback. The workarounds here are for Ray 2.61."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

_REAPER = """
import contextlib, signal, sys
sys.stdin.read()
for descriptor in sys.argv[1:]:
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(int(descriptor), signal.SIGKILL)
"""


@contextmanager
def embedded(gpus: int) -> Iterator[None]:
    with ExitStack() as reaping:
        try:
            _start(gpus)
            reaping.enter_context(_reaper())
            yield
        finally:
            ray.shutdown()


def _reaper() -> subprocess.Popen[bytes]:
    """A process that kills the raylet's children once its input closes, which it does when the driver dies.

    Ray's two agents would live on for a minute, trying to report the raylet's death.
    """
    node: Any = ray._private.worker._global_node
    descriptors = []
    for child in psutil.Process(node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid).children():
        with suppress(AttributeError, OSError):  # only Linux has these, and elsewhere Ray reaps by itself
            descriptors.append(os.pidfd_open(child.pid))
    command = [sys.executable, "-I", "-S", "-c", _REAPER, *map(str, descriptors)]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors, start_new_session=True)
    for descriptor in descriptors:
        os.close(descriptor)
    return reaper


def _start(gpus: int) -> None:
    environment = {
        # Despite its name, this makes every Ray process bind to 127.0.0.1 on Linux too. Otherwise they
        # listen on all interfaces, and find their own address by connecting a socket to 8.8.8.8.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_task_events_report_interval_ms": "0",  # Ray would keep a record of each call, for its dashboard
    }
    os.environ.update(environment)
    ray_constants.ENABLE_RAY_CLUSTER = False  # the variable was read when Ray was imported
    # The API server queries cloud metadata addresses as it starts, even with the dashboard and usage
    # statistics off. No option disables it, and nothing here needs it.
    with patch.object(Node, "start_api_server"):
        ray.init(address="local", num_gpus=gpus, include_dashboard=False, logging_level=logging.ERROR)
