"""Users' code for episodes: tools, environments, simulated users, agents and their rewards."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def echo(text: str, times: int = 1) -> str:
    """Repeat a text.

    Args:
        text: What to repeat.
        times: How often.
    """
    return text * times


def misbehave(how: str, file: str = "") -> str:
    """Go wrong.

    Args:
        how: In which way.
        file: Gets the ids of this process and of a child.
    """
    if file:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        Path(file).write_text(f"{os.getpid()} {child.pid}\n")
    if how == "hang":
        re.match(r"(a+)+b", "a" * 100)  # which holds the GIL
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exit":
        sys.exit(3)
    if how == "surrogate":
        return "\ud800\ufdd1"
    raise KeyError(how)


_threads = threading.Barrier(2)
_tasks = asyncio.Barrier(2)


def meet() -> int:
    """Return once another call has come."""
    return _threads.wait(30) * 0


async def meet_async() -> int:
    """Return once another call has come."""
    return await asyncio.wait_for(_tasks.wait(), 30) * 0


TOOLS = [add, echo, misbehave, meet, meet_async]


class Tally:
    def __enter__(self):
        self._thread = threading.get_ident()
        self._total = 0
        self._file = None
        return self

    def __exit__(self, *_):
        if self._file:
            Path(self._file).write_text(str(self._total))

    def reset(self, start=0, file=None, **_):
        self._total = start
        self._file = file
        return f" Start at {start}."

    def add(self, a: int, b: int) -> int:
        """Add to the total.

        Args:
            a: The first.
            b: The second.
        """
        assert threading.get_ident() == self._thread
        self._total += a + b
        return self._total

    async def get_reward(self):
        return self._total


def two_more_turns(messages, **columns):
    asked = sum(message["role"] == "user" for message in messages)
    return None if asked == 3 else f"{columns.get('follow_up', 'go on')} {asked}"


def early_or_late(model_turns):
    """Each episode of three turns earns 1: in its first turn if that says yes, and otherwise in its last."""
    says_yes = ["yes" in turns[0]["content"] for turns in model_turns]
    return [{"reward": [early, 0, not early], "early": early} for early in says_yes]


def agrees(completions, **_):
    """The turns that say yes, and a little for each result."""
    return [
        sum(("yes" in message["content"]) + 0.25 * (message["role"] == "tool") for message in messages)
        for messages in completions
    ]


def wordy(completions, **_):
    return [sum(len(message["content"]) for message in messages) / 100 for messages in completions]


SCHEMA = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}


def ask(base_url, api_key, messages):
    """The model's next message, without a client that takes time to import."""
    body = json.dumps({"messages": messages, "tools": [SCHEMA]}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


def asks_until_three(base_url, api_key, row):
    """An agent that answers each call, and each other turn with the row's `follow_up`, in which {} quotes the turn."""
    messages = [{"role": "user", "content": "hi"}]
    while (message := ask(base_url, api_key, messages))["content"] != "3":
        calls = message.get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "x" * 200} for call in calls]
        messages += [message, *(results or [{"role": "user", "content": row["follow_up"].format(message["content"])}])]
    return 1


class Slow:
    """Row 0 lasts until the run has logged so many steps."""

    def reset(self, number, folder):
        metrics, steps = Path(folder, "run/metrics.jsonl"), int(Path(folder, "steps").read_text())
        while number == 0 and not (metrics.exists() and metrics.read_text().count("train/loss") >= steps):
            time.sleep(0.02)


def counts_turns(model_turns):
    """Turn n gets the reward n."""
    return [list(range(1, len(turns) + 1)) for turns in model_turns]
