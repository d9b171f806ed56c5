"""The public name of the math grader."""

from nemo_rl.rewards.math import is_correct

__all__ = ["is_correct"]
