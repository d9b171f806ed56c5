"""Managing the Python interpreter's global state around heavy libraries such as torch, transformers, Ray and W&B."""

import gc
import logging
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Speed up the imports in the block by pausing the garbage collector.

    Searching the growing heap for garbage takes a quarter of the time that torch and transformers need to load. If the
    block imports anything, the objects that exist at its end are left out of later searches too.
    """
    modules_before = len(sys.modules)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules_before:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def restoring_caller_state() -> Iterator[None]:
    """Leave the process of a user who calls our Python API as it was before the block.

    This restores the global state that the libraries change as they are imported and started: random generators,
    logging's record factory, exception hooks, `sys.path` and the environment.
    """
    import numpy as np  # not at the top, so that `--help` and child processes do not pay for it

    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(logging.setLogRecordFactory, logging.getLogRecordFactory())
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        stack.callback(setattr, threading, "excepthook", threading.excepthook)
        stack.callback(_set_import_path, list(sys.path))
        stack.callback(_set_environment, dict(os.environ))
        yield


def _set_import_path(folders: list[str]) -> None:
    sys.path[:] = folders


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
