"""Real workers that send their own process a signal, once, at a chosen point."""

import os
import signal
from pathlib import Path

import torch


def build(make, folder, role):
    """A file ROLE.METHOD.CALL.SIGNAL in `folder` strikes at that call of that method in some process of the role."""
    worker = make()
    for method in {path.name.split(".")[1] for path in Path(folder).glob(f"{role}.*")}:
        setattr(worker, method, _armed(getattr(worker, method), Path(folder), f"{role}.{method}"))
    return worker


def _armed(method, folder, name):
    calls = []

    def armed(*args):
        calls.append(None)
        for path in folder.glob(f"{name}.{len(calls)}.*"):
            path.unlink()
            os.kill(os.getpid(), signal.Signals[path.suffix[1:]])
        return method(*args)

    return armed


class Greedy(torch.optim.SGD):
    """It asks for more memory than there is, unless its parameters are those of the check at start."""

    def step(self):
        if len(self.param_groups[0]["params"]) > 2:
            torch.empty(2**60, dtype=torch.uint8)
