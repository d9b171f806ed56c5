"""What `compat/ray_startup.py` assumes of Ray. These tests do not start Ray."""

import inspect
import os
import subprocess
from types import SimpleNamespace

import ray
from ray._private import ray_constants, services, worker
from ray._private.node import Node

from nemo_rl.compat import ray_startup


def test_the_constants_that_are_overridden_are_still_read():
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in inspect.getsource(worker)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    assert ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR.startswith("RAY_")  # so that the embedded Ray restores it


def test_a_head_node_still_starts_its_api_server_through_the_patched_method():
    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    parameters = list(inspect.signature(Node.start_api_server).parameters.values())[1:]
    assert all(parameter.kind is parameter.KEYWORD_ONLY for parameter in parameters)


def test_a_head_node_still_starts_the_autoscaler_through_the_patched_method():
    assert "self.start_monitor()" in inspect.getsource(Node.start_head_processes)


def test_the_raylet_gets_an_idle_dashboard_agent_and_finds_its_ports(monkeypatch, tmp_path):
    assert "utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    assert "_build_python_executable_command_memory_profileable(" in inspect.getsource(services.start_raylet)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    node = SimpleNamespace(get_session_dir_path=lambda: str(tmp_path), node_id=ray.NodeID.from_random().hex())
    with ray_startup._idle_dashboard_agent(node):
        dashboard_agent, other_agent = (
            services._build_python_executable_command_memory_profileable(kind, str(tmp_path))
            for kind in (ray_constants.PROCESS_TYPE_DASHBOARD_AGENT, ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT)
        )
    assert "-c" not in other_agent
    assert [file.read_text().strip() for file in tmp_path.iterdir()] == ["-1"] * 3
    ended = subprocess.run([*dashboard_agent, "agent.py", "--head"], input=b"", timeout=60)
    assert ended.returncode == 0  # when its input closes, as it does when the raylet dies


def test_a_node_still_starts_through_the_wrapped_methods():
    for method in ("start_head_processes", "start_ray_processes"):
        assert f"self.{method}()" in inspect.getsource(Node.__init__)
    assert {"check_alive", "allow_graceful", "wait"} <= inspect.signature(Node.kill_all_processes).parameters.keys()
    assert hasattr(Node, "get_gcs_client")
    assert '"_temp_dir"' in inspect.getsource(ray.init)


def test_ray_still_installs_a_sigterm_handler():
    assert "set_sigterm_handler" in inspect.getsource(ray.init)


def test_the_raylets_process_is_found_where_ray_keeps_it(monkeypatch):
    assert "self.all_processes[ray_constants.PROCESS_TYPE_RAYLET]" in inspect.getsource(Node.start_raylet)
    with subprocess.Popen(["true"]) as process:
        info = services.ProcessInfo(**dict.fromkeys(services.ProcessInfo._fields) | {"process": process})
    node = type("FakeNode", (), {"all_processes": {ray_constants.PROCESS_TYPE_RAYLET: [info]}})
    monkeypatch.setattr(worker, "_global_node", node)
    assert ray_startup.raylet_pid() == process.pid


def test_rays_defaults_can_be_read(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert ray_startup.temp_root() == str(tmp_path)
    assert ray_startup.default_object_store_bytes() > 0
