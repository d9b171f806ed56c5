"""The forms in which the user's code may give an episode its reward: a number, a list by turn, and dicts of either.

A reward function, an environment's `get_reward` and an agent all use these forms. They are read in the process of the
user's code, so only plain numbers reach the driver.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nemo_rl.base.failure import Failure
from nemo_rl.errors import first_line
from nemo_rl.rollouts.scores import MAX_REWARD

MODEL_TURNS = "model_turns"  # the parameter through which the user's code can ask for the model's messages


class UnusableReward(Exception):
    """The user's code has returned something that is no reward. `failure.cause` follows the code's name."""

    def __init__(self, cause: str, kind: str) -> None:
        super().__init__(cause)
        self.failure = Failure(cause, kind)


@dataclass(frozen=True)
class RewardValue:
    """What one piece of the user's code has given one episode."""

    total: float
    turns: tuple[float, ...] | None = None  # they add up to `total`. None if the reward is for the whole episode
    metrics: Mapping[str, float] = field(default_factory=dict)  # the further numbers of its dicts

    def check_length(self, turn_count: int, advice: str) -> None:
        """Raise `UnusableReward` if this is a list, and not one of `turn_count` numbers."""
        if self.turns is not None and len(self.turns) != turn_count:
            raise UnusableReward(
                f"returned a list of length {len(self.turns)}, but the model took {turn_count} "
                f"{'turn' if turn_count == 1 else 'turns'}. {advice}",
                "list length",
            )

    def with_length(self, turn_count: int) -> Self:
        """Fit a list to an episode that a limit has ended: missing turns get 0, and extra ones count for the last."""
        if self.turns is None or not turn_count:
            return self
        padded = self.turns + (0.0,) * (turn_count - len(self.turns))
        return replace(self, turns=(*padded[: turn_count - 1], math.fsum(padded[turn_count - 1 :])))


def is_reward_form(result: Any) -> bool:
    """Whether `read_reward` knows the type of `result`. Its content may still be unusable."""
    return isinstance(result, Mapping | list | tuple) or hasattr(result, "__float__")


def read_reward(result: Any, source: str = "") -> RewardValue:
    """Read a number, or a list with one for each turn. The whole and each item may be a dict with the key `reward`.

    A dict's other numbers become metrics. If several turns have a number of the same name, the metric is their mean.

    Raises:
        UnusableReward: With a message that has `source`, such as " from get_reward".
    """
    logged = defaultdict[str, list[float]](list)
    reward = _reward_in(result, logged, source)
    if getattr(reward, "ndim", 0) and hasattr(reward, "tolist"):  # an array or a tensor
        reward = reward.item() if math.prod(reward.shape) == 1 else reward.tolist()
    turns = None
    if isinstance(reward, list | tuple):
        places = (f" for turn {number}{source}" for number in range(1, len(reward) + 1))
        turns = tuple(_number(_reward_in(item, logged, at), at) for item, at in zip(reward, places, strict=True))
        total = _number(math.fsum(turns), f" as the sum of the turns{source}")
    else:
        total = _number(reward, source)
    return RewardValue(total, turns, {name: math.fsum(values) / len(values) for name, values in logged.items()})


def weighted_turns(values: Sequence[tuple[float, Sequence[float]]]) -> tuple[float, ...]:
    """Add up lists by turn, each times its weight. Empty lists are passed over, and the others have one length."""
    weighted = [[weight * reward for reward in turns] for weight, turns in values if turns]
    return tuple(map(sum, zip(*weighted, strict=True)))


def _reward_in(result: Any, logged: defaultdict[str, list[float]], place: str) -> Any:
    """Return the `reward` of a dict, whose other numbers go into `logged`. Anything else is returned as it is."""
    if not isinstance(result, Mapping):
        return result
    if "reward" not in result:
        raise UnusableReward(f"returned {result!r:.80}{place}, a dict without the key 'reward'", "no reward key")
    for name, value in result.items():
        if name == "reward" or value is None:
            continue
        try:
            number = float(value.__float__())  # `float` alone would also parse text
        except Exception:
            raise UnusableReward(
                f"returned {value!r:.80} as {name!r:.80}{place}, but a dict may have only numbers beside its reward",
                "logged value",
            ) from None
        if abs(number) <= MAX_REWARD:  # a NaN that is only logged should cost neither the reward nor the step's mean
            logged[str(name)].append(number)
    return result["reward"]


def _number(value: Any, place: str) -> float:
    if not hasattr(value, "__float__"):
        raise UnusableReward(f"returned {value!r:.80}{place}, and not a finite number", "no number")
    try:
        number = float(value)
    except Exception as error:  # such as an integer of 400 digits
        raise UnusableReward(f"returned no usable number{place} ({first_line(error)})", "unusable") from None
    if not math.isfinite(number):
        raise UnusableReward(f"returned {number}{place}, and not a finite number", "out of range")
    if abs(number) > MAX_REWARD:
        raise UnusableReward(f"returned {number}{place}, which is beyond ±{MAX_REWARD:g}", "out of range")
    return number
