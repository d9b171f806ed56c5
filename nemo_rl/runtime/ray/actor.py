"""The code that runs in Ray's processes: the actor that holds one worker, and two probes of a node.

`group.ActorGroup` is the driver's side. This module must not import torch: torch and OpenMP read some environment
variables only once, so torch is imported with the worker, after the actor has set its environment.
"""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import ray

from nemo_rl.base.interpreter import heavy_imports
from nemo_rl.base.worker_process import report_progress, reserve_port, seconds_since_progress
from nemo_rl.compat.hidden_imports import hide_unneeded
from nemo_rl.runtime.ray import shared_memory

# Ray's concurrency groups. Each gives the actor one more thread, which runs while the worker is busy.
STATUS_THREAD = "status"
BACKGROUND_THREAD = "background"  # runs `call_aside`, for example to wait for a save

FILE_VISIBLE_SECONDS = 10  # how long a network file system may take to show a new file on another node


@dataclass(frozen=True)
class RankStatus:
    """What a worker is doing. The driver asks when a call is late, to find the rank that holds up the others."""

    location: str  # the function and line of Python that it is running, worded for a message
    module: str  # the name of that function's module
    idle_seconds: float  # since the worker last called `report_progress`


@dataclass(frozen=True)
class NodeSurvey:
    """Facts about a node, which only a process on that node can find out."""

    node_id: str
    address: str
    gpus: list[str]  # the ids of the GPUs that Ray has reserved for the run
    shared_memory_bytes: int | None  # the size of /dev/shm, if there is one


def survey_node() -> NodeSurvey:
    """Describe the node that this task runs on."""
    return NodeSurvey(
        node_id=ray.get_runtime_context().get_node_id(),
        address=ray.util.get_node_ip_address(),
        gpus=[str(gpu) for gpu in ray.get_gpu_ids()],
        shared_memory_bytes=shared_memory.size(),
    )


def sees_file(worker: object, folder: str, name: str) -> bool:
    """Whether this node sees a file that the driver has just made, given time for a network file system to show it."""
    deadline = time.monotonic() + FILE_VISIBLE_SECONDS
    while not (os.path.isdir(folder) and name in os.listdir(folder)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.5)
    return True


class WorkerActor:
    """Holds one worker, and forwards calls to it. The worker itself knows nothing of Ray."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        hide_unneeded()
        self.worker: Any = None
        self.state: dict[str, Any] = {}  # what `apply_with_state` keeps between calls, such as a connection
        self._worker_thread: int | None = None

    def hold_port(self) -> int:
        """Reserve a free port of this node, for a process group's store."""
        return reserve_port(ray.util.get_node_ip_address())

    def preload(self, modules: Sequence[str]) -> None:
        """Import modules that `build` will need. Importing them must not touch a GPU."""
        self._worker_thread = threading.get_ident()
        with heavy_imports():
            for module in modules:
                import_module(module)

    def build(self, environment: dict[str, str], pickled_factory: bytes) -> None:
        """Build the worker. Its factory comes pickled, so that what it imports is imported under `heavy_imports`."""
        os.environ.update(environment)
        self._worker_thread = threading.get_ident()
        report_progress()
        with heavy_imports():
            make = pickle.loads(pickled_factory)
        self.worker = make()

    def call(self, method: str, *args: Any) -> Any:
        report_progress()
        return getattr(self.worker, method)(*args)

    @ray.method(concurrency_group=BACKGROUND_THREAD)
    def call_aside(self, method: str, *args: Any) -> Any:
        return getattr(self.worker, method)(*args)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        report_progress()
        return function(self.worker, *args)

    def apply_with_state(self, function: Callable[..., Any], *args: Any) -> Any:
        report_progress()
        return function(self.worker, self.state, *args)

    @ray.method(concurrency_group=STATUS_THREAD)
    def status(self) -> RankStatus:
        """Report what the worker is doing. This answers even while the worker is busy."""
        frame = sys._current_frames().get(self._worker_thread or 0)
        if frame is None:
            return RankStatus(location="in no call", module="", idle_seconds=seconds_since_progress())
        line = traceback.extract_stack(frame, limit=1)[0]
        short_path = Path(*Path(line.filename).parts[-3:])
        return RankStatus(
            location=f"in {line.name} ({short_path}:{line.lineno})",
            module=frame.f_globals.get("__name__", ""),
            idle_seconds=seconds_since_progress(),
        )
