"""Episode code that tells on which node of a Ray cluster it runs. A node is known by the id of its raylet."""

import os
import random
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


def kill_host(folder: str) -> str:
    """In the one episode that draws the lowest number: kill the host, whose child is the fork server.

    Args:
        folder: Where four episodes leave their numbers.
    """
    number = f"{random.random():.15f}"
    Path(folder, f"{number}.drawn").touch()
    while len(drawn := sorted(Path(folder).glob("*.drawn"))) < 4:
        time.sleep(0.05)
    if drawn[0].stem == number:
        psutil.Process().parents()[1].kill()
        time.sleep(600)
    time.sleep(2)  # so that the host's other episode is running when it dies
    return "spared"


TOOLS = [variable, wait_at, kill_host]


def agent(base_url, api_key, row):
    return {"reward": len(ask(base_url, api_key)), "node": raylet()}


def turn_count(model_turns):
    return [len(turns) for turns in model_turns]
