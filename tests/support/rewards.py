"""Reward functions, as a user would write them, for `env.reward=tests.support.rewards:NAME`."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path


def digits(completions):
    return [sum(map(str.isdigit, text)) / 6 for text in completions]


def largest_id(completion_ids):
    return [max(ids) + sum(ids) / 1000 for ids in completion_ids]


def rarely(completion_ids):
    return [float(sum(ids) % 4 == 0) for ids in completion_ids]


def given(rewards):
    """The column holds those of a whole group."""
    return rewards[0]


def obey(completions):
    """Each completion is an expression for its own reward."""
    return [eval(text) for text in completions]


def length(completions):
    return [len(text) for text in completions]


def _spin():
    """It holds the GIL for good, so no thread of this process could end it."""
    re.match("(a+)+$", "a" * 99 + "b")


def _spin_with_a_child(path):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(path + ".new").write_text(f"{os.getpid()} {child.pid}")
    os.rename(path + ".new", path)
    _spin()


def _meet(folder, name):
    """It returns only if another call runs at the same time."""
    Path(folder, name).touch()
    while len(os.listdir(folder)) < 2:
        time.sleep(0.01)
    return 1
