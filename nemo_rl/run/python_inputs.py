"""`PythonInputs`: what the caller of `nemo_rl.train` passes beside the config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.data.rows import MemoryRows

type Functions = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class PythonInputs:
    """The objects that the caller of `nemo_rl.train` has passed. The config has `<python>` in their place."""

    rows: Mapping[str, MemoryRows] = field(default_factory=dict)  # by their set's section, such as data.train.math
    processors: Functions = field(default_factory=dict)  # by their entries in the sets' `processor` keys
    rewards: Functions = field(default_factory=dict)  # by their entries in env.reward
    program: Functions = field(default_factory=dict)  # by their entries in env.tools, env.gym and the like
    functions: Functions = field(default_factory=dict)  # by their keys, such as loss_fn.function
    on_step: Callable[[dict[str, Any]], object] = lambda metrics: None
    owns_process: bool = False  # true for the command line, where a second Ctrl-C may end the process at once


NO_INPUTS = PythonInputs()
