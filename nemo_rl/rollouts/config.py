"""How rollouts are scheduled: the sections `grpo.async_grpo` and `grpo.curriculum`."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from nemo_rl.base.section import Section

type Compared = Literal["rewards", "turn_returns", "functions"]  # see `RolloutJob.compared`


class AsyncConfig(Section):
    """Whether sampling goes on while the policy trains, and how stale a rollout may then be.

    This is the class of `grpo.async_grpo`. To make an algorithm of your own asynchronous, give its section a field of
    this class, and return that field from `RolloutJob.async_rollouts`.
    """

    enabled: bool = False
    """Whether sampling overlaps with training. It needs `policy.generation.colocated.enabled=false`."""

    max_trajectory_age_steps: NonNegativeInt = 1
    """The most steps that may pass between sampling a token and training on it. 0 is synchronous training."""

    max_wait_seconds: NonNegativeFloat | None = Field(None, le=10**6)
    """The longest time, in seconds, that a step waits for older groups when enough newer ones are ready. A group that
    then becomes too old is discarded. With null, the step waits as long as it takes, and no group is discarded for its
    age.
    """

    in_flight_weight_updates: bool = False
    """Whether the generator takes new weights in the middle of running requests. With false, a weight update waits for
    those requests to finish.
    """

    recompute_kv_cache_after_weight_updates: bool = False
    """Whether running requests recompute their KV cache after a weight update. With false, they keep the cache that the
    old weights computed. It needs `in_flight_weight_updates`.
    """

    @property
    def max_staleness(self) -> int:
        """By how many steps the weights that sampled a group may lag behind the trained ones. 0 is synchronous."""
        return self.max_trajectory_age_steps if self.enabled else 0

    @property
    def in_flight(self) -> Literal["keep", "recompute"] | None:
        """What a weight update does to the KV cache of running requests. None if it waits until none is running."""
        if not (self.max_staleness and self.in_flight_weight_updates):
            return None
        return "recompute" if self.recompute_kv_cache_after_weight_updates else "keep"

    @model_validator(mode="after")
    def _has_a_cache_to_recompute(self) -> Self:
        if self.enabled and self.recompute_kv_cache_after_weight_updates and not self.in_flight_weight_updates:
            raise ValueError(
                "recompute_kv_cache_after_weight_updates would be ignored, because no request runs across an update; "
                "set in_flight_weight_updates=true"
            )
        return self


class CurriculumConfig(Section):
    """Whether prompts are drawn by their pass rates.

    This is the class of `grpo.curriculum`. To give an algorithm of your own a curriculum, give its section a field of
    this class, and return that field from `RolloutJob.curriculum`.
    """

    enabled: bool = False
    """Whether to skip, on later passes over a set, most of the prompts that are always or never solved."""

    min_probability: float = Field(0.01, ge=0.005, le=1)
    """The chance that a pass draws a prompt whose completions all get the same reward. It is above 0, so that the run
    notices when such a prompt has become solvable.
    """
