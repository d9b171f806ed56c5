"""For the tests that need the sandbox."""

import shutil

import psutil
import pytest

from tests.support.waiting import is_running

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


def sandbox_processes(parent):
    """The running processes of the sandboxes that a process has started."""
    found = []
    for child in parent.children():
        if is_running(child) and child.name() == "bwrap":
            found += [child, *child.children(recursive=True)]
    return found


def processes_named(name):
    return [process for process in psutil.process_iter(["name"]) if process.info["name"] == name]
