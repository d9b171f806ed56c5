"""Running a private Ray on this machine, for a run that has no cluster.

It listens only on loopback, and leaves no processes, files or environment variables behind. The parts that need Ray's
internals are in `compat/ray_startup.py`.

The "raylet" is Ray's daemon on a node, and the "agents" are two helper processes that it starts.
"""

import faulthandler
import logging
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil
import ray

from nemo_rl.base.streams import warn
from nemo_rl.compat import python_syscalls, ray_startup
from nemo_rl.errors import Stopped, UserError, first_line

_AGENT_WAIT_SECONDS = 15  # how long the raylet waits for its agents before it exits. No setting changes it
_MIN_FREE_DISK_BYTES = 2**22
_RAY_VARIABLE_PREFIXES = ("RAY_", "PYTHONBREAKPOINT")  # the environment variables that starting Ray sets

# Waits until its input closes, and then kills the processes whose pidfds it was given as arguments.
_REAPER_SCRIPT = f"""
import ctypes, signal, sys
sys.stdin.read()
for descriptor in sys.argv[1:]:
    ctypes.CDLL(None).syscall({python_syscalls.PIDFD_SEND_SIGNAL}, int(descriptor), signal.SIGKILL, None, 0)
"""


@contextmanager
def embedded_ray(gpus: int, start_seconds: float) -> Iterator[None]:
    """Start Ray with `gpus` GPUs, and shut it down when the block ends.

    Raises:
        UserError: Ray fails to start, takes longer than `start_seconds`, or has no disk space for its logs.
    """
    with (
        _restoring_process_state(),
        ray_startup.staying_on_loopback(),
        _private_folder() as folder,
        ExitStack() as after_shutdown,
    ):
        attempt = _start(gpus, start_seconds, folder)
        try:
            after_shutdown.enter_context(_start_reaper())
            yield
        finally:
            attempt.shut_down()


@contextmanager
def _restoring_process_state() -> Iterator[None]:
    """Put back the environment variables and the fault handler that starting Ray changes."""
    earlier_variables = _ray_variables()
    had_fault_handler = faulthandler.is_enabled()
    try:
        yield
    finally:
        for name in _ray_variables():
            del os.environ[name]
        os.environ.update(earlier_variables)
        if not had_fault_handler:
            faulthandler.disable()


def _ray_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_RAY_VARIABLE_PREFIXES)}


@contextmanager
def _private_folder() -> Iterator[str]:
    """A folder for Ray's logs and sockets. It is removed at the end, unless the run has failed.

    Ray opens its folder to all users, so the folder lies inside another that only this user can enter. The names are
    short because a socket's path may have at most 107 bytes.
    """
    temp_root = ray_startup.temp_root()
    os.makedirs(temp_root, exist_ok=True)
    if shutil.disk_usage(temp_root).free < _MIN_FREE_DISK_BYTES:  # Ray's server would die, and Ray would wait for it
        raise UserError(f"The disk of {temp_root} is full, and Ray keeps its logs there. Make room, or set RAY_TMPDIR.")
    parent = tempfile.mkdtemp(prefix="ray_", dir=temp_root)
    has_failed = False
    try:
        yield os.path.join(parent, "r")
    except Exception as error:
        has_failed = not isinstance(error, Stopped)
        raise
    finally:
        if not has_failed:
            shutil.rmtree(parent, ignore_errors=True)


def _start_reaper() -> subprocess.Popen[bytes]:
    """Start a process that kills the raylet's children when its stdin closes, as it does even if the driver dies.

    Without it, Ray's agent for runtime environments would live on for a minute, trying to report the raylet's death.
    """
    descriptors = []
    for child in psutil.Process(ray_startup.raylet_pid()).children():
        with suppress(OSError):  # only Linux has pidfds, and elsewhere Ray reaps by itself
            descriptors.append(python_syscalls.pidfd_open(child.pid))
    command = [sys.executable, "-I", "-S", "-c", _REAPER_SCRIPT, *map(str, descriptors)]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors, start_new_session=True)
    for descriptor in descriptors:
        os.close(descriptor)
    return reaper


def _start(gpus: int, start_seconds: float, folder: str) -> ray_startup.StartAttempt:
    """Start Ray, and try again for as long as the only fault is that its agents are slow."""
    worker_seconds = min(max(start_seconds, 60), 600)
    os.environ.update(
        {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_task_events_report_interval_ms": "0",  # Ray would keep a record of each call, for its dashboard
            # Ray would start a Python process for each core and wait for them all, however few the run needs.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # On a busy machine, Ray's default limits of 30 or 60 seconds are too short.
            "RAY_gcs_server_port_wait_time_s": str(math.ceil(start_seconds)),
            "RAY_worker_register_timeout_seconds": str(math.ceil(worker_seconds)),
        }
    )
    deadline = time.monotonic() + start_seconds
    while True:
        attempt = ray_startup.StartAttempt(deadline)
        began = time.monotonic()
        try:
            attempt.init(folder, num_gpus=gpus, include_dashboard=False, logging_level=logging.ERROR)
            return attempt
        except Exception as error:  # Ray raises plain exceptions
            agents_were_slow = attempt.raylet_has_died() and time.monotonic() - began > _AGENT_WAIT_SECONDS
            attempt.kill_processes()
            ray.shutdown()
            if time.monotonic() >= deadline:
                raise UserError(
                    f"Ray did not start within cluster.start_timeout_seconds={start_seconds:g}. Raise that, or free "
                    "the machine."
                ) from error
            if not agents_were_slow:
                raise UserError(f"Ray did not start ({first_line(error)}).") from error
            warn("Ray's agents were too slow to start. Trying again.")
        except BaseException:  # Ctrl-C or SIGTERM
            attempt.shut_down()
            raise
