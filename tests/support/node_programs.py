"""Episode code that tells on which node of a Ray cluster it runs. A node is known by the id of its raylet."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.bare_agent import ask


def raylet():
    return next(parent.pid for parent in psutil.Process().parents() if parent.name() == "raylet")


def variable(key: str) -> str:
    """Read an environment variable.

    Args:
        key: Its name.
    """
    return os.environ.get(key, "unset")


def wait_at(folder: str) -> str:
    """Leave a file, and wait until the folder is open. On the node that the folder dooms, hang with a child.

    Args:
        folder: Where.
    """
    node = raylet()
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    Path(folder, f"{node}-{os.getpid()}-{child.pid}.here").touch()
    if Path(folder, "doomed").read_text() == str(node):
        time.sleep(600)
    while not Path(folder, "open").exists():
        time.sleep(0.05)
    return str(node)


def kill_host() -> str:
    """Kill the process that plays this episode, whose child is the fork server."""
    psutil.Process().parents()[1].kill()
    time.sleep(600)


TOOLS = [variable, wait_at, kill_host]


def agent(base_url, api_key, row):
    return {"reward": len(ask(base_url, api_key)), "node": raylet()}


def turn_count(model_turns):
    return [len(turns) for turns in model_turns]
