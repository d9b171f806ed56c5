"""Advantage estimators, public as `nemo_rl.advantages`. `with_advantages` says how an estimator is called."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nemo_rl import Episode, Group, UserError

type Estimator = Callable[[Tensor, Sequence[Episode]], Any]

_EPSILON = 1e-6  # added to a standard deviation before dividing by it


@dataclass(frozen=True)
class GroupRelative:
    """GRPO's estimator: each reward minus the mean of its group, divided by the group's standard deviation.

    Args:
        normalize: Whether to divide by the standard deviation.
        leave_one_out_mean: Whether an episode's baseline is the mean of the other episodes only, as in RLOO.
        leave_one_out_std: Whether the standard deviation is computed over the other episodes only.
    """

    normalize: bool = True
    leave_one_out_mean: bool = False
    leave_one_out_std: bool = False

    def __call__(self, rewards: Tensor, episodes: Sequence[Episode] = ()) -> Tensor:
        if len(rewards.unique()) < 2:  # exactly zero and not just nearly, so that the trainer can skip the group
            return torch.zeros(len(rewards))
        size = len(rewards)
        centred = rewards.double() - rewards.double().mean()
        advantages = centred * size / (size - 1) if self.leave_one_out_mean else centred
        if not self.normalize:
            return advantages.float()
        sum_of_squares = (centred**2).sum()
        if not self.leave_one_out_std:
            return (advantages / ((sum_of_squares / (size - 1)).sqrt() + _EPSILON)).float()
        # If all the other rewards are equal, their deviation is only rounding error, so the division is skipped.
        others_squares = sum_of_squares - centred**2 * size / (size - 1)
        normalized = advantages / ((others_squares / (size - 2)).sqrt() + _EPSILON)
        return torch.where(others_squares > 1e-12 * sum_of_squares, normalized, advantages).float()


def with_advantages(group: Group, estimator: Estimator) -> Group:
    """Return a copy of a group in which each episode has the advantage that an estimator gives it.

    The estimator gets each reward minus the episode's length penalty. An episode that no reward function applies to has
    the reward NaN. It is not passed to the estimator, and its advantage is 0.

    Args:
        group: A scored group, as `run.rollouts.take` returns it.
        estimator: A function `estimator(rewards, episodes)`, such as `GroupRelative()`. It gets a tensor of rewards and
            the matching episodes. For each episode, it returns a number or a tensor with a value per sampled token.

    Raises:
        UserError: Unless the estimator gives each episode a finite number, or a finite tensor of the right length.
    """
    scored = {index: episode for index, episode in enumerate(group.episodes) if math.isfinite(episode.reward)}
    advantages: dict[int, Any] = {}
    if scored:
        episodes = list(scored.values())
        rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float32)
        penalties = torch.tensor([episode.length_penalty for episode in episodes], dtype=torch.float32)
        advantages = dict(zip(scored, _checked(estimator(rewards - penalties, episodes), episodes), strict=True))
    updated = [replace(episode, advantage=advantages.get(index, 0.0)) for index, episode in enumerate(group.episodes)]
    return replace(group, episodes=tuple(updated))


def _checked(returned: Any, episodes: Sequence[Episode]) -> list[Any]:
    """What an estimator returned, as a float or an array for each episode."""
    try:
        tensors = [torch.as_tensor(value).detach().to("cpu", torch.float32) for value in returned]
    except (TypeError, ValueError, RuntimeError):
        tensors = []
    if len(tensors) != len(episodes):
        raise UserError(
            f"The advantage function must return a number or a tensor for each of the group's {len(episodes)} "
            f"episodes, but returned {returned!r:.120}."
        )
    for index, (advantage, episode) in enumerate(zip(tensors, episodes, strict=True)):
        if advantage.shape not in ((), (len(episode.sampled_tokens),)):
            raise UserError(
                f"The advantage function returned the shape {tuple(advantage.shape)} for episode {index}. Return one "
                f"number, or a value for each of its {len(episode.sampled_tokens)} sampled tokens."
            )
        if not advantage.isfinite().all():
            raise UserError(
                f"The advantage function returned a value that is not finite for episode {index}, in a group with the "
                f"rewards {[episode.reward for episode in episodes]}. If it divides by a deviation, add a small number."
            )
    return [advantage.numpy() if advantage.ndim else advantage.item() for advantage in tensors]
