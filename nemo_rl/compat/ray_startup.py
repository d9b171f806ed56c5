"""Workarounds for how Ray 2.61 starts, and every use of Ray's private names. `runtime/ray/` uses them."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray
from ray._common.utils import get_default_system_temp_dir
from ray._private import ray_constants, services, utils
from ray._private.node import Node

from nemo_rl.compat.patching import replaced

_raylet: Any = ray._raylet  # Ray's compiled module, whose type stub lacks the names that are used here

# The stand-in for the dashboard's agent. Its input is a pipe that closes when the raylet dies. It must outlast a
# Ctrl-C, because the raylet exits when an agent does.
_IDLE_AGENT_SCRIPT = "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.stdin.read()"
_DASHBOARD_AGENT_PORTS = (
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
)
_UNUSED_PORT = -1


def disable_uv_run_hook() -> None:
    """Keep Ray from copying the working folder and reinstalling the project for its workers under `uv run`.

    An environment variable turns this off too, but Ray reads the variable only when Ray is imported.
    """
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


@contextmanager
def staying_on_loopback() -> Iterator[None]:
    """Make a Ray that is started in the block bind to 127.0.0.1. The caller restores the environment.

    Otherwise Ray's processes listen on all interfaces, and find their address by connecting a socket to 8.8.8.8.
    The environment variable's name mentions only Windows and macOS, but it works on Linux too.
    """
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"  # for the processes that Ray starts
    with replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):  # this process read the variable when it imported Ray
        yield


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Put back the signal handlers that `ray.init` replaces.

    On SIGTERM, Ray's handlers print a C++ stack and exit with status 15.
    A SIGTERM that reaches Ray's handler inside the block is raised again for the restored handler.
    """
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTRAP)}
    was_terminated = False
    try:
        yield
    except SystemExit as exit_request:
        was_terminated = exit_request.code == signal.SIGTERM  # Ray's handler calls sys.exit with the signal's number
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            # All are set again, even if they look unchanged: Python does not see the handlers that Ray's C++ sets.
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)
        if was_terminated:
            signal.raise_signal(signal.SIGTERM)


class StartAttempt:
    """One call of `ray.init` that starts a new Ray on this machine. It differs from a plain call in these ways.

    - Ray's API server is not started. It queries cloud metadata addresses as it starts, even with the dashboard and
      usage statistics off. No option disables it, and nothing here needs it.
    - The autoscaler's monitor is not started. One machine has nothing to scale, and the monitor delays Ray's shutdown
      by a second. `ray start` has an option for this, but `ray.init` has none.
    - An idle process stands in for the dashboard's agent, which takes a second to start and only collects metrics.
      The raylet refuses to run without such a process.
    - The raylet, Ray's daemon on a node, has until `deadline` (a value of `time.monotonic`) to register. Ray itself
      allows a fixed 30 seconds.
    - The processes of a failed start can be inspected and killed. Ray keeps no public handle on them.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._node: Any = None

    def init(self, folder: str, **options: Any) -> None:
        """Start Ray, with its logs and sockets in `folder`. `options` go to `ray.init`.

        The caller restores the environment.
        """
        start_head_processes = Node.start_head_processes
        start_ray_processes = Node.start_ray_processes

        def skip(node: Node, **_: Any) -> None:
            pass

        def remember_node_and_start_head(node: Node) -> None:
            self._node = node
            start_head_processes(node)

        def start_raylet_and_wait(node: Node) -> None:
            with _idle_dashboard_agent(node):
                start_ray_processes(node)
            while not node.get_gcs_client().get_all_node_info():
                if time.monotonic() > self._deadline or self.raylet_has_died():
                    raise RuntimeError("the raylet did not register")
                time.sleep(0.02)

        with (
            replaced(Node, "start_api_server", skip),
            replaced(Node, "start_monitor", skip),
            replaced(Node, "start_head_processes", remember_node_and_start_head),
            replaced(Node, "start_ray_processes", start_raylet_and_wait),
            keeping_signal_handlers(),
        ):
            ray.init(address="local", _temp_dir=folder, **options)

    def raylet_has_died(self) -> bool:
        """Whether the raylet was started and has exited."""
        return self._node is not None and any(raylet.poll() is not None for raylet in _raylets(self._node))

    def kill_processes(self) -> None:
        """Kill whatever a failed `init` has left running."""
        if self._node is not None:
            children = self._children_of_raylet()
            self._node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
            _kill(children)

    def shut_down(self) -> None:
        """End Ray, however far `init` has come.

        `ray.shutdown` alone knows nothing of an interrupted `init`. It also misses an agent or a worker that is still
        starting, which would go on looking for Ray and writing logs.
        """
        children = self._children_of_raylet()
        try:
            ray.shutdown()
        finally:
            self.kill_processes()
            _kill(children)

    def _children_of_raylet(self) -> list[psutil.Process]:
        for raylet in _raylets(self._node) if self._node is not None else []:
            if raylet.poll() is None:  # once a process has been waited for, its id may be reused
                return psutil.Process(raylet.pid).children()
        return []


def raylet_pid() -> int:
    """The process id of the raylet that this process has started."""
    return _raylets(ray._private.worker._global_node)[0].pid


def temp_root() -> str:
    """The folder under which Ray keeps its temporary files: RAY_TMPDIR, or the system's."""
    return get_default_system_temp_dir()


def default_object_store_bytes() -> int:
    """The size of the object store that Ray would start on this machine."""
    return utils.resolve_object_store_memory(utils.estimate_available_memory())


@contextmanager
def _idle_dashboard_agent(node: Node) -> Iterator[None]:
    """Make a raylet that is started in the block run `_IDLE_AGENT_SCRIPT` in place of the dashboard's agent."""
    python_command = services._build_python_executable_command_memory_profileable

    def command_of(component: str, *args: Any, **kwargs: Any) -> list[str]:
        if component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
            return [sys.executable, "-I", "-S", "-c", _IDLE_AGENT_SCRIPT]  # which ignores the arguments that follow
        return python_command(component, *args, **kwargs)

    os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # noqa: SIM112
    for port_name in _DASHBOARD_AGENT_PORTS:  # the raylet waits until the agent has published these
        _raylet.persist_port(node.get_session_dir_path(), node.node_id, port_name, _UNUSED_PORT)
    with (
        replaced(services, "_build_python_executable_command_memory_profileable", command_of),
        # Ray would import the dashboard's web server here, only to find out whether it is installed.
        replaced(utils, "get_dashboard_dependency_error", lambda: None),
    ):
        yield


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _raylets(node: Any) -> list[Any]:
    """The node's raylet processes, as `subprocess.Popen` objects."""
    return [info.process for info in node.all_processes.get(ray_constants.PROCESS_TYPE_RAYLET, [])]
