"""An agent on Anthropic's client that can be held in mid-episode, on a Ray cluster."""

import os
from pathlib import Path

from tests.support.client_agents import with_messages
from tests.support.node_programs import raylet
from tests.support.waiting import until


def agent(base_url, api_key, row):
    """If the row `waits`, leave a file after the last turn, and return only when its `gate` is open."""
    reward = with_messages(base_url, api_key, row | {"stream": True})
    if row["waits"]:
        Path(row["gate"], f"{raylet()}-{os.getpid()}.here").touch()
        until(Path(row["gate"], "open").exists)
    return reward
