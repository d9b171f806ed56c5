"""Starting a private Ray that stays on loopback. The workarounds here are for Ray 2.61."""

import faulthandler
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._common.utils import get_default_system_temp_dir
from ray._private import ray_constants
from ray._private.node import Node

from nemo_rl.base.streams import warn
from nemo_rl.errors import Stopped, UserError, first_line

_AGENT_SECONDS = 15
_LEAST_FREE_BYTES = 2**22
_VARIABLES = ("RAY_", "PYTHONBREAKPOINT")
_REAPER = """
import contextlib, signal, sys
sys.stdin.read()
for descriptor in sys.argv[1:]:
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(int(descriptor), signal.SIGKILL)
"""


@contextmanager
def embedded(gpus: int, start_seconds: float) -> Iterator[None]:
    with _leaving_no_trace(), _private_folder() as folder, ExitStack() as reaping:
        try:
            _start(gpus, start_seconds, folder)
            reaping.enter_context(_reaper())
            yield
        finally:
            ray.shutdown()


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Put back the handlers that `ray.init` replaces. Ray's would answer SIGTERM with a C++ stack and status 15."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTRAP)}
    was_terminated = False
    try:
        yield
    except SystemExit as exit_request:
        was_terminated = exit_request.code == signal.SIGTERM  # as Ray's handler raises it
        raise
    finally:
        for number, handler in handlers.items():  # Python does not see those that Ray's C++ sets
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
        if was_terminated:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def _private_folder() -> Iterator[str]:
    """For Ray's logs and sockets. Ray opens its own folder to all users, so that goes inside one that is closed.

    The logs are kept only after a failure. The names are short because a socket's path may have 107 bytes.
    """
    os.makedirs(temporary := get_default_system_temp_dir(), exist_ok=True)
    if shutil.disk_usage(temporary).free < _LEAST_FREE_BYTES:  # Ray's server would die, and Ray would wait for it
        raise UserError(f"The disk of {temporary} is full, and Ray keeps its logs there. Make room, or set RAY_TMPDIR.")
    parent = tempfile.mkdtemp(prefix="ray_", dir=temporary)
    has_failed = False
    try:
        yield os.path.join(parent, "r")
    except Exception as error:
        has_failed = not isinstance(error, Stopped)
        raise
    finally:
        if not has_failed:
            shutil.rmtree(parent, ignore_errors=True)


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Put back the variables and the fault handler that starting Ray changes."""
    variables, traced = dict(os.environ), faulthandler.is_enabled()
    try:
        with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):  # its variable was read when Ray was imported
            yield
    finally:
        for name in [name for name in os.environ if name.startswith(_VARIABLES)]:
            del os.environ[name]
        os.environ.update({name: value for name, value in variables.items() if name.startswith(_VARIABLES)})
        if not traced:
            faulthandler.disable()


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


def _start(gpus: int, seconds: float, folder: str) -> None:
    environment = {
        # Despite its name, this makes every Ray process bind to 127.0.0.1 on Linux too. Otherwise they
        # listen on all interfaces, and find their own address by connecting a socket to 8.8.8.8.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_task_events_report_interval_ms": "0",  # Ray would keep a record of each call, for its dashboard
        # On a busy machine Ray's own limits, of 30 or 60 seconds, are too short.
        "RAY_gcs_server_port_wait_time_s": str(math.ceil(seconds)),
        "RAY_worker_register_timeout_seconds": str(math.ceil(min(max(seconds, 60), 600))),
    }
    os.environ.update(environment)
    deadline = time.monotonic() + seconds
    while not _attempt(gpus, deadline, seconds, folder):
        pass


def _attempt(gpus: int, deadline: float, seconds: float, folder: str) -> bool:
    """False if the raylet gave up waiting for its agents, which it does after a time that cannot be set."""
    nodes: list[Any] = []
    start_head, start_raylet, begun = Node.start_head_processes, Node.start_ray_processes, time.monotonic()

    def noting(node: Node) -> None:
        nodes.append(node)
        start_head(node)

    def raylet_has_died() -> bool:
        raylets = [own for node in nodes for own in node.all_processes.get(ray_constants.PROCESS_TYPE_RAYLET, [])]
        return any(raylet.process.poll() is not None for raylet in raylets)

    def patiently(node: Node) -> None:
        """Ray itself waits 30 seconds for the raylet."""
        start_raylet(node)
        while not node.get_gcs_client().get_all_node_info():
            if time.monotonic() > deadline or raylet_has_died():
                raise RuntimeError("the raylet did not register")
            time.sleep(0.05)

    try:
        with (
            # The API server queries cloud metadata addresses as it starts, even with the dashboard and usage
            # statistics off. No option disables it, and nothing here needs it.
            patch.object(Node, "start_api_server"),
            patch.object(Node, "start_head_processes", noting),
            patch.object(Node, "start_ray_processes", patiently),
            keeping_signal_handlers(),
        ):
            ray.init(
                address="local", num_gpus=gpus, include_dashboard=False, logging_level=logging.ERROR, _temp_dir=folder
            )
        return True
    except Exception as error:  # Ray raises plain ones
        gave_up = raylet_has_died() and time.monotonic() - begun > _AGENT_SECONDS
        for node in nodes:
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        ray.shutdown()
        if time.monotonic() >= deadline:
            raise UserError(
                f"Ray did not start within cluster.start_timeout_seconds={seconds:g}. Raise that, or free the machine."
            ) from error
        if not gave_up:
            raise UserError(f"Ray did not start ({first_line(error)}).") from error
        warn("Ray's agents were too slow to start. Trying again.")
        return False
