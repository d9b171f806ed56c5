# /// script
# requires-python = ">=3.12"
# dependencies = ["openenv>=0.10,<0.11"]
# ///
"""An OpenEnv server with a guessing game: `uv run examples/openenv_task/server.py [--port N]`.

The comment above has uv give this script a virtual environment of its own.
"""

import argparse
import os
import random
from typing import Any

# OpenEnv's optional web page is made with Gradio, which reports its use unless told not to. This server has no such
# page, because it calls `create_fastapi_app`. The variable also covers a copy of this file that calls `create_app`.
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

import uvicorn
from openenv.core.env_server import (  # type: ignore[import-not-found]
    Action,
    Environment,
    Observation,
    State,
    create_fastapi_app,
)

HIGHEST = 9
MAX_SESSIONS = 256  # no fewer than env.max_concurrent_episodes


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    """A guess earns the share of the numbers that it newly settles, so the rewards of a won game add up to 1."""

    SUPPORTS_CONCURRENT_SESSIONS = True  # each session has its own object

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Hint:
        self._state = State(episode_id=episode_id)
        self._secret = random.Random(seed).randint(1, HIGHEST)
        self._candidates = set(range(1, HIGHEST + 1))
        return Hint(text=f"Find my number. It is between 1 and {HIGHEST}.")

    def step(self, action: Guess, timeout_s: float | None = None, **_: Any) -> Hint:
        self._state.step_count += 1
        if action.number < self._secret:
            text, settled = "higher", {number for number in self._candidates if number <= action.number}
        elif action.number > self._secret:
            text, settled = "lower", {number for number in self._candidates if number >= action.number}
        else:
            text, settled = "right", set(self._candidates)
        self._candidates -= settled
        return Hint(text=text, reward=len(settled) / HIGHEST, done=not self._candidates)

    @property
    def state(self) -> State:
        return self._state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    app = create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=MAX_SESSIONS)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port)
