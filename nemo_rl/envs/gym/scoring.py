"""The reward of each turn of a game, including the turns that were no steps.

Many games charge for every step, so a turn that takes no step must cost more than any step does. Otherwise the model
would learn to write nonsense, to run out of tokens or to crash the game. The driver keeps the tally, so that a crash
loses none of the rewards before it.
"""

import math
from dataclasses import dataclass, field

from nemo_rl.envs.gym.rules import Move
from nemo_rl.envs.reward_values import RewardValue
from nemo_rl.rollouts.scores import Score

MARGIN = 1.0  # by how much an unreadable action, and a game that is broken off, score below the worst honest play
MAX_UNREADABLE_IN_A_ROW = 3  # then the game is given up, as sampling more nonsense would only cost time


@dataclass
class Tally:
    """What the turns of one episode did. Turns are counted from 0."""

    max_turns: int
    step_rewards: dict[int, float] = field(default_factory=dict)  # by turn
    unreadable_turns: list[int] = field(default_factory=list)
    tool_turns: int = 0
    terminated: bool = False
    truncated: bool = False

    def add(self, turn: int, move: Move) -> None:
        if move.reward is None:
            self.unreadable_turns.append(turn)
        else:
            self.step_rewards[turn] = move.reward
        self.terminated, self.truncated = move.terminated, move.truncated

    @property
    def is_over(self) -> bool:
        """Whether the game itself has ended."""
        return self.terminated or self.truncated

    @property
    def is_given_up(self) -> bool:
        last_step = max(self.step_rewards, default=-1)
        return sum(turn > last_step for turn in self.unreadable_turns) >= MAX_UNREADABLE_IN_A_ROW

    @property
    def lost_turns(self) -> int:
        """How many turns the game was short of its limit when it was broken off. A turn that broke it off is one."""
        if self.is_over:
            return 0
        return self.max_turns - len(self.step_rewards) - len(self.unreadable_turns) - self.tool_turns

    @property
    def is_broken_off(self) -> bool:
        """Whether it ended otherwise than by its own rules or at the limit on turns."""
        return self.lost_turns > 0 or self.is_given_up

    def reward(self, turn_count: int, lowest_reward: float, invalid_action_reward: float | None) -> RewardValue:
        """Return the reward of each of the `turn_count` turns, of which there must be at least one.

        Args:
            turn_count: How many turns the model took.
            lowest_reward: The lowest reward that a step of this game is known to give, and at most 0.
            invalid_action_reward: The value of that key.
        """
        unreadable_reward = lowest_reward - MARGIN if invalid_action_reward is None else invalid_action_reward
        turns = [self.step_rewards.get(turn, 0.0) for turn in range(turn_count)]
        for turn in self.unreadable_turns:
            turns[turn] = unreadable_reward
        if self.is_broken_off:
            turns[-1] += self.lost_turns * lowest_reward - MARGIN
        if not self.is_over:  # then each call of a tool has taken the place of a step
            turns[-1] += self.tool_turns * lowest_reward
        metrics = {
            "game_reward": math.fsum(self.step_rewards.values()),
            "game_steps": float(len(self.step_rewards)),
            "invalid_actions": float(len(self.unreadable_turns)),
            "terminated": float(self.terminated),
        }
        return RewardValue(math.fsum(turns), tuple(turns), metrics)


@dataclass(frozen=True, kw_only=True)
class PendingScore(Score):
    """Stands for a game's score until its whole group has been played, whose steps may reveal a lower reward."""

    tally: Tally
