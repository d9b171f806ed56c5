"""The driver's time and memory for one episode of 100, 200 and 400 turns: `uv run benchmarks/long_episodes.py`.

The model is a script that calls a tool in each turn, so nothing but the driver's own work is measured. Time is the
CPU time of the driver's process. Memory is the peak of what Python and NumPy allocate there, in a run of its own.
"""

import argparse
import http.client
import json
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parents[1]))

TURNS = (100, 200, 400)
SCHEMA = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}


def look(page: int) -> str:
    """Read a page.

    Args:
        page: Its number.
    """
    return f"Page {page} says: " + "nothing new, " * 15


def agent(base_url: str, api_key: str, row: dict[str, Any]) -> float:
    connection = http.client.HTTPConnection(urlsplit(base_url).netloc)
    messages = [{"role": "user", "content": "hi"}]
    while True:
        body = json.dumps({"messages": messages, "tools": [SCHEMA]})
        connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        message = json.load(connection.getresponse())["choices"][0]["message"]
        messages.append(message)
        if "tool_calls" not in message:
            return 1
        messages.append({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": look(1)})


def user(messages: list[Any]) -> str | None:
    return None if messages[-1]["content"] == "3" else look(1)


def measure(folder: str, key: str, code: str, repeats: int) -> None:
    """Print time and memory for episodes in which the config key `key` names the function `code` of this file."""
    from tests.support.scripted import call, player

    config = {
        key: f"{__file__}:{code}",
        "grpo.max_rollout_turns": max(TURNS),
        "policy.max_total_sequence_length": 2**18,
    }
    seconds = []
    peaks = []
    with player(folder, config) as play:
        play.engine.keeps_prompts = False
        for turns in TURNS:
            turn = "Go on, please." if code == "user" else call("look", page=1)
            script = [turn] * (turns - 1) + ["3"]
            times = []
            for _ in range(repeats):
                start = time.process_time()
                episode = play(*script)
                times.append(time.process_time() - start)
                if (episode.interaction.turns, len(episode.branches)) != (turns, 1):
                    raise RuntimeError(f"the episode ended early or forked: {episode.stop_reason}")
            seconds.append(min(times))
            tracemalloc.start()
            play(*script)
            peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
            tracemalloc.stop()
    print(
        f"{key}: {', '.join(f'{value:.2f}' for value in seconds)} s ({seconds[-1] / seconds[0]:.1f}x); "
        f"{', '.join(f'{value:.1f}' for value in peaks)} MiB ({peaks[-1] / peaks[0]:.1f}x)"
    )


def main() -> None:
    from tests.support import tool_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest of so many runs counts")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        tool_model.save_model(folder, positions=2**18)
        for key, code in ("env.tools", "look"), ("env.user", "user"), ("env.agent", "agent"):
            measure(folder, key, code, repeats)


if __name__ == "__main__":
    main()
