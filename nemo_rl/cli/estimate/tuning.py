"""Triton's autotuner where there is no GPU to time a kernel on."""

from functools import cache
from typing import Any

from triton.runtime.autotuner import Autotuner


@cache
def take_first_settings() -> None:
    """From now on, a kernel that is defined with several settings gets only the first."""
    build = Autotuner.__init__

    def with_one(tuner: Any, *args: Any, **kwargs: Any) -> None:
        build(tuner, *args, **kwargs)
        tuner.configs = tuner.configs[:1]

    setattr(Autotuner, "__init__", with_one)  # noqa: B010
