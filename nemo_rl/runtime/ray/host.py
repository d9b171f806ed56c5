"""The Ray actor that holds one worker. It imports torch only with that worker, after its environment is set."""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from nemo_rl.base import ports, progress
from nemo_rl.base.imports import heavy_imports, hide_unneeded
from nemo_rl.runtime.ray import shared_memory

SIDE_THREAD = "side"  # the concurrency group that answers while the worker is busy
BACKGROUND_THREAD = "background"  # the one that waits for a save
VISIBLE_SECONDS = 10


@dataclass(frozen=True)
class Whereabouts:
    place: str  # the line of Python that the worker is at
    idle_seconds: float  # since its last progress


def survey_node() -> tuple[str, str, list[str], int | None]:
    """The id and address of the node that this task runs on, the task's GPUs, and its shared memory."""
    node, gpus = ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids()))
    return node, ray.util.get_node_ip_address(), gpus, shared_memory.size()


def sees(worker: object, state: object, folder: str, name: str) -> bool:
    """Whether this node sees a new file, given time for a network file system to show it."""
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not (seen := os.path.isdir(folder) and name in os.listdir(folder)) and time.monotonic() < deadline:
        time.sleep(0.5)
    return seen


class Host:
    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        hide_unneeded()
        self.worker: Any = None
        self.state: dict[str, Any] = {}
        self._thread: int | None = None

    def hold_port(self) -> int:
        return ports.hold(ray.util.get_node_ip_address())

    def build(self, environment: dict[str, str], factory: bytes) -> None:
        os.environ.update(environment)
        self._thread = threading.get_ident()
        progress.advance()
        with heavy_imports():
            make = pickle.loads(factory)
        self.worker = make()

    def call(self, method: str, *args: Any) -> Any:
        progress.advance()
        return getattr(self.worker, method)(*args)

    @ray.method(concurrency_group=BACKGROUND_THREAD)
    def call_aside(self, method: str) -> Any:
        return getattr(self.worker, method)()

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        progress.advance()
        return function(self.worker, self.state, *args)

    @ray.method(concurrency_group=SIDE_THREAD)
    def whereabouts(self) -> Whereabouts:
        if (frame := sys._current_frames().get(self._thread or 0)) is None:
            return Whereabouts("in no call", progress.idle_seconds())
        line = traceback.extract_stack(frame, limit=1)[0]
        place = f"in {line.name} ({Path(*Path(line.filename).parts[-3:])}:{line.lineno})"
        return Whereabouts(place, progress.idle_seconds())


# Ray names a process, and each line that it logs, after its actor's class.
class Policy(Host):
    pass


class Teacher(Host):
    pass


class Generator(Host):
    pass
