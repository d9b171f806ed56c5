"""A Ray cluster of two nodes on loopback, in a process of its own that runs until its input closes."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from tests.support.jobs import ROOT
from tests.support.waiting import is_running, until

CLUSTER_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # a head with an API server would report that reporting is off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run pytest` each job would install the project anew
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@contextmanager
def two_nodes(folder, *options, prefix=()):
    """Gives the cluster's `address` and, with --jobs, that of its API server as `url`."""
    # With this file in its home, the API server does not query cloud metadata addresses.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    command = [*prefix, sys.executable, "-m", "tests.support.cluster", str(folder / "ready"), *options]
    # A submitted job joins the cluster that last wrote its address into Ray's temporary folder, and tests run side
    # by side. The folder holds sockets, so its path must be shorter than pytest's.
    folders = {"HOME": str(folder), "RAY_TMPDIR": tempfile.mkdtemp(prefix="ray_", dir="/tmp")}
    environment = os.environ | CLUSTER_ENVIRONMENT | folders
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, env=environment)
    try:
        until(lambda: (folder / "ready").exists() or process.poll() is not None, seconds=300)
        yield json.loads((folder / "ready").read_text())
    finally:
        process.communicate(timeout=120)


@contextmanager
def joined(nodes):
    """The block in which this process is a driver on a cluster from `two_nodes`."""
    import ray
    from ray._private import ray_constants

    with (
        patch.dict(os.environ, CLUSTER_ENVIRONMENT | {"RAY_ADDRESS": nodes["address"]}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # the variable was read at import
    ):
        try:
            yield
        finally:
            ray.shutdown()


def find_raylets():
    """In a driver that started `two_nodes` and has connected: the processes of its own node and of the other."""
    import ray

    by_node = {}
    for process in psutil.Process().children(recursive=True):
        if is_running(process) and process.name() == "raylet":
            (node,) = (word for word in process.cmdline() if word.startswith("--node_id="))
            by_node[node.removeprefix("--node_id=")] = process
    driver_raylet = by_node.pop(ray.get_runtime_context().get_node_id())
    return driver_raylet, *by_node.values()


def kill_node(raylet):
    """End all its processes at the same moment, as a power cut would."""
    processes = [raylet, *raylet.children(recursive=True)]
    for signal_number in signal.SIGSTOP, signal.SIGKILL:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


if __name__ == "__main__":
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    parser = argparse.ArgumentParser()
    parser.add_argument("file")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--jobs", action="store_true")
    arguments = parser.parse_args()
    cluster = Cluster()
    port = _free_port()
    with nullcontext() if arguments.jobs else patch.object(Node, "start_api_server"):
        for node in range(2):
            cluster.add_node(
                num_cpus=1,
                num_gpus=arguments.gpus,
                include_dashboard=arguments.jobs,
                dashboard_port=port,
                dashboard_agent_listen_port=_free_port(),
                # A node empties this folder to unpack a job, which the other may be running from already.
                runtime_env_dir_name=f"runtime_resources_{node}",
            )
    Path(arguments.file + ".new").write_text(
        json.dumps({"address": cluster.address, "url": f"http://127.0.0.1:{port}"})
    )
    os.rename(arguments.file + ".new", arguments.file)
    sys.stdin.read()
    cluster.shutdown()
