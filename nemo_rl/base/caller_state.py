"""Leaving the process that calls `nemo_rl.train` as it was found."""

import logging
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def restoring_caller_state() -> Iterator[None]:
    """Put back the global state that Ray, W&B, torch and transformers change as they are imported and started."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(logging.setLogRecordFactory, logging.getLogRecordFactory())
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        stack.callback(setattr, threading, "excepthook", threading.excepthook)
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.callback(_set_environment, dict(os.environ))
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
