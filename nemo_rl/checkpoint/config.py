"""The `checkpointing` section."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.base.section import Section

# Keys that shape the updates, and that a resumed run may change all the same, to get past a divergence or a wait.
TUNABLE = (
    *("policy.optimizer.kwargs.lr", "policy.max_grad_norm", "loss_fn.reference_policy_kl_penalty"),
    *("loss_fn.ratio_clip_min", "loss_fn.ratio_clip_max", "loss_fn.ratio_clip_c"),
    "loss_fn.use_importance_sampling_correction",
    *(f"loss_fn.truncated_importance_sampling_{key}" for key in ("type", "ratio", "ratio_min")),
    *(f"grpo.async_grpo.{key}" for key in ("enabled", "max_trajectory_age_steps", "max_wait_seconds")),
    *(f"grpo.async_grpo.{key}" for key in ("in_flight_weight_updates", "recompute_kv_cache_after_weight_updates")),
)
# Keys that change what is learned. A resumed run may change them only with `allow_changes`.
REWARD_KEYS = ("env.reward", "env.reward_weights", "env.unfinished_reward", "teacher.model_name")
ALLOW_CHANGES = "To go on all the same, set checkpointing.allow_changes=true."


class CheckpointingConfig(Section):
    enabled: bool = True
    checkpoint_dir: str | None = Field(None, min_length=1)
    save_period: PositiveInt = 10
    keep_top_k: NonNegativeInt | None = 1
    metric_name: str | None = None
    higher_is_better: bool | None = None
    stop_after_minutes: PositiveFloat | None = None
    allow_changes: bool = False

    @model_validator(mode="after")
    def _a_stop_loses_nothing(self) -> Self:
        if self.stop_after_minutes and not self.enabled:
            raise ValueError("stop_after_minutes needs enabled=true, or the run could not go on")
        return self
