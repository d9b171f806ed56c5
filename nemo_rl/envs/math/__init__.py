"""The math grader. `is_correct` is its public name."""

from nemo_rl.envs.math.grader import is_correct

__all__ = ["is_correct"]
