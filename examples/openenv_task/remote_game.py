"""The game of server.py as an `env.environment`. Each episode has one session, and each turn the server's reward."""

import os
from collections import defaultdict
from typing import Any

from openenv_session import Session


class RemoteGame:
    def __enter__(self) -> None:
        self._session = Session(os.environ.get("OPENENV_URL", "http://127.0.0.1:8000"))

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def reset(self, seed: int, model_turns: list[dict[str, Any]]) -> str:
        """`seed` is a column of the data, so the episodes of a group play the same game."""
        self._turns = model_turns
        self._rewards: dict[int, float] = defaultdict(float)  # by turn
        self._is_over = False
        return self._session.request("reset", {"seed": seed})["observation"]["text"]

    def guess(self, number: int) -> str:
        """Try a number.

        Args:
            number: Your guess.
        """
        return self._step({"number": number})

    def get_reward(self) -> list[float]:
        return [self._rewards[turn] for turn in range(len(self._turns))]

    def _step(self, action: dict[str, Any]) -> str:
        if self._is_over:  # a server may go on paying for steps after `done`
            return "The game is over."
        result = self._session.request("step", action)
        self._rewards[len(self._turns) - 1] += result["reward"] or 0
        self._is_over = result["done"]
        return result["observation"]["text"]
