"""Gymnasium environments for episodes' processes to import."""

import os
import string
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Toll(gymnasium.Env):
    """Say what is to happen. Each step costs 2, unless it is told otherwise."""

    action_space = spaces.Text(30, charset=string.ascii_lowercase + string.digits + "- ")
    observation_space = spaces.Text(50, charset=string.printable)

    def __init__(self, closed_file=None):
        self.closed_file = closed_file

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_played = False
        return f"seed {seed}, {options}", {}

    def step(self, action):
        reward = np.float32(-2)
        match action.split():
            case ["pay", amount]:
                reward = np.array([-float(amount)])
            case ["raise"]:
                raise RuntimeError("no such move")
            case ["exit"]:
                os._exit(1)
            case ["hang"]:
                time.sleep(600)
        self.is_played |= action == "win"
        return f"did {action}", reward, np.bool_(action == "win"), action == "stop", {}

    def close(self):
        if self.closed_file and getattr(self, "is_played", False):
            Path(self.closed_file).touch()


class Lamp(gymnasium.Env):
    """Its frame gets brighter with each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    action_space = observation_space = spaces.Discrete(3)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps, action, self.steps == 2, False, {}

    def render(self):
        return np.full((16, 16, 3), 100 * self.steps, np.uint8)


gymnasium.register("Lamp-v0", Lamp)
