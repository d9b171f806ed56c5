"""The settings of asynchronous rollouts: the section `grpo.async_grpo`."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from nemo_rl.base.section import Section


class AsyncConfig(Section):
    """Whether sampling goes on while the policy trains, and how stale a rollout may then be."""

    enabled: bool = False
    max_trajectory_age_steps: NonNegativeInt = 1
    max_wait_seconds: NonNegativeFloat | None = Field(None, le=10**6)
    in_flight_weight_updates: bool = False
    recompute_kv_cache_after_weight_updates: bool = False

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
