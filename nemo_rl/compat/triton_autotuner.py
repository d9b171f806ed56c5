"""Turning off Triton's autotuner, for the simulated GPU and for tests that run kernels on the CPU.

Triton 3.8 times each candidate config of a kernel on the GPU, and has no switch that skips the timing. The timing is
skipped only for a kernel that has a single config.
"""

from functools import cache
from typing import Any

from triton.runtime.autotuner import Autotuner


@cache
def disable_autotuning() -> None:
    """Make each kernel that is defined from now on keep only its first config. This cannot be undone."""
    original_init = Autotuner.__init__

    def init_with_first_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
        original_init(tuner, *args, **kwargs)
        tuner.configs = tuner.configs[:1]

    setattr(Autotuner, "__init__", init_with_first_config)  # noqa: B010
