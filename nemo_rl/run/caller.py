"""What the caller of a job gives it besides the config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.client.workers import start_workers
from nemo_rl.data.in_memory import MemoryRows


@dataclass(frozen=True)
class PythonInputs:
    rows: Mapping[str, MemoryRows] = field(default_factory=dict)  # by config section
    rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # by their names in env.reward
    program: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # likewise, in env.tools and the rest
    on_step: Callable[[dict[str, Any]], object] = lambda _: None
    owns_process: bool = False  # whether a second Ctrl-C may end the process at once
    start_workers: Callable[..., Any] = start_workers
