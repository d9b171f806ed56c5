"""Advantage estimators, public as `nemo_rl.advantages`.

The classes compare the episodes of one group, and `with_advantages` says how they are called. `gae`, `returns` and
`whiten` work on the tokens of a whole step's batch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl import Batch, Episode, Group, UserError, floored

type Estimator = Callable[[Tensor, Sequence[Episode]], Any]

_EPSILON = 1e-6  # added to a standard deviation before dividing by it
_MIN_VARIANCE = 1e-8  # added to a variance in `whiten`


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


@dataclass(frozen=True)
class TurnReturns:
    """Credits each turn with the return from that turn on, compared with the other episodes' returns at the same turn.

    An episode with fewer turns takes part with the return of its last turn. So if all rewards come at the end, the
    advantages are those of `compare` alone.

    Args:
        compare: The estimator that compares the returns at one turn.
    """

    compare: GroupRelative = GroupRelative()

    def __call__(self, rewards: Tensor, episodes: Sequence[Episode]) -> list[Tensor]:
        by_episode = [(episode.turn_returns - episode.length_penalty).tolist() for episode in episodes]
        by_turn = []
        for turn in range(max(map(len, by_episode))):
            at_turn = [of_episode[min(turn, len(of_episode) - 1)] for of_episode in by_episode]
            by_turn.append(self.compare(torch.tensor(floored(at_turn, episodes))))
        advantages = []
        for of_turns, episode in zip(torch.stack(by_turn, dim=1), episodes, strict=True):
            lengths = torch.tensor(episode.turn_lengths, dtype=torch.long)
            advantages.append(of_turns[: len(lengths)].repeat_interleave(lengths))
        return advantages


@dataclass(frozen=True)
class Decoupled:
    """GDPO's estimator: it compares the values of each reward function separately, and adds up the weighted results.

    The length penalty counts as one more function. To finish GDPO, apply :func:`with_unit_deviation` to the step.

    Args:
        compare: The estimator that compares the values of one function.
    """

    compare: GroupRelative = GroupRelative()

    def __call__(self, rewards: Tensor, episodes: Sequence[Episode]) -> Tensor:
        scores = [episode.score for episode in episodes]
        terms = [(1.0, [-episode.length_penalty for episode in episodes])]
        for name in dict.fromkeys(name for score in scores for name in score.parts):
            weight = next((score.weights[name] for score in scores if name in score.weights), 1.0)
            sign = math.copysign(1, weight)  # so that `floored` lowers what a negative weight would raise
            terms.append((abs(weight), [sign * (score.parts.get(name) or 0.0) for score in scores]))
        weighted = [weight * self.compare(torch.tensor(floored(values, episodes))) for weight, values in terms]
        return torch.stack(weighted).sum(0)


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


def with_unit_deviation(groups: Sequence[Group]) -> list[Group]:
    """Divide the episodes' advantages, which must be numbers, by their standard deviation over all the groups."""
    scored = [episode.advantage for group in groups for episode in group.episodes if math.isfinite(episode.reward)]
    divisor = torch.tensor(scored, dtype=torch.float64).std().item() + _EPSILON if len(scored) > 1 else 1.0
    return [
        replace(group, episodes=tuple(replace(e, advantage=float(e.advantage or 0) / divisor) for e in group.episodes))
        for group in groups
    ]


def with_token_advantages(groups: Sequence[Group], batch: Batch) -> list[Group]:
    """Return the groups with each episode's part of a batch's column `advantage` as its advantage, for `run.log`.

    Args:
        groups: The groups whose episodes the batch has, in the same order.
        batch: The result of `run.to_batch`, with the advantages that were trained on.
    """
    counts = batch.spread(batch.episodes).bincount(minlength=sum(len(group.episodes) for group in groups))
    shares = iter(batch.per_target["advantage"].split(counts.tolist()))
    updated = []
    for group in groups:
        with_shares = tuple(replace(episode, advantage=next(shares).numpy()) for episode in group.episodes)
        updated.append(replace(group, episodes=with_shares))
    return updated


def gae(batch: Batch, rewards: Tensor, values: Tensor, gamma: float = 1.0, lam: float = 0.95) -> Tensor:
    """Return each target's advantage by generalized advantage estimation. Add `values` to get the critic's returns.

    The time steps of an episode are its targets, in the batch's order. The recursion thus skips tool results, and goes
    on from one sequence of a forked episode to the next. The value after an episode's last target is 0.

    Args:
        batch: Says which targets belong to which episode.
        rewards: The reward of each target.
        values: The critic's value at each target.
        gamma: The discount for each target.
        lam: GAE's lambda. At 0 an advantage rests on the next value alone, and at 1 on the remaining rewards alone.

    Raises:
        UserError: Unless `rewards` and `values` have one number for each target, and `gamma` and `lam` are from 0 to 1.
    """
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise UserError(f"gamma and lam must be from 0 to 1, but are {gamma} and {lam}.")
    rewards, values = torch.as_tensor(rewards), torch.as_tensor(values)
    for name, column in {"rewards": rewards, "values": values}.items():
        if column.shape != (batch.num_targets,):
            raise UserError(
                f"{name} has the shape {tuple(column.shape)}, but needs a number for each of the {batch.num_targets} "
                "targets. If you have a reward for each sequence, pass batch.on_last_targets(rewards)."
            )
    episode_of_target, order = batch.spread(batch.episodes).sort(stable=True)
    rewards, values = rewards[order].double(), values[order].double()
    discounts = gamma * (episode_of_target == _ahead(episode_of_target, 1, fill=-1)).double()  # 0 at an episode's end
    errors = rewards + discounts * _ahead(values, 1) - values
    return _discounted_sums(errors, lam * discounts)[order.argsort()].float()


def returns(batch: Batch, rewards: Tensor, gamma: float = 1.0) -> Tensor:
    """Return, for each target, the discounted sum of its episode's rewards from that target on.

    The arguments are as for :func:`gae`.
    """
    return gae(batch, rewards, torch.zeros(batch.num_targets), gamma, lam=1.0)


def whiten(advantages: Tensor) -> Tensor:
    """Shift and scale a tensor to the mean 0 and the sample standard deviation 1. Equal values become 0."""
    if len(advantages) < 2:
        return torch.zeros_like(advantages)
    variance, mean = torch.var_mean(advantages.double())
    return ((advantages - mean) / (variance + _MIN_VARIANCE).sqrt()).float()


def _discounted_sums(terms: Tensor, factors: Tensor) -> Tensor:
    """Solve `sums[t] = terms[t] + factors[t] * sums[t + 1]` without a loop over the tokens.

    After each round, `sums[t]` covers twice as many terms, and `factors[t]` is the discount to the first that it lacks.
    """
    sums = terms
    covered = 1
    while factors.any():
        sums = sums + factors * _ahead(sums, covered)
        factors = factors * _ahead(factors, covered)
        covered *= 2
    return sums


def _ahead(values: Tensor, steps: int, fill: int = 0) -> Tensor:
    """At each index t, `values[t + steps]`, or `fill` past the end."""
    return pad(values, (0, steps), value=fill)[steps:]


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
