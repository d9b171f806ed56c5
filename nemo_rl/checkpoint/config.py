"""The `checkpointing` section of a job's config, and the lists of config keys that a resumed run may change."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.base.section import Section

# These keys affect the weight updates, but a resumed run may change them,
# to get past a divergence or a long wait for rollouts.
TUNABLE = (
    "policy.optimizer.kwargs.lr",
    "policy.max_grad_norm",
    "loss_fn.reference_policy_kl_penalty",
    "loss_fn.ratio_clip_min",
    "loss_fn.ratio_clip_max",
    "loss_fn.ratio_clip_c",
    "loss_fn.use_importance_sampling_correction",
    "loss_fn.truncated_importance_sampling_type",
    "loss_fn.truncated_importance_sampling_ratio",
    "loss_fn.truncated_importance_sampling_ratio_min",
    "grpo.async_grpo.enabled",
    "grpo.async_grpo.max_trajectory_age_steps",
    "grpo.async_grpo.max_wait_seconds",
    "grpo.async_grpo.in_flight_weight_updates",
    "grpo.async_grpo.recompute_kv_cache_after_weight_updates",
)
# These keys change what the model learns. A resumed run may change them only with `allow_changes`.
REWARD_KEYS = (
    *("env.reward", "env.reward_weights", "env.unfinished_reward", "teacher.model_name"),
    *("loss_fn.function", "grpo.advantage_function"),
)
# The advice that ends each message that refuses such a change.
ALLOW_CHANGES = "To go on all the same, set checkpointing.allow_changes=true."


class CheckpointingConfig(Section):
    """When a run saves, and which checkpoints it keeps. docs/checkpoints.md describes the keys."""

    enabled: bool = True
    checkpoint_dir: str | None = Field(None, min_length=1)  # by default, checkpoints/ in the run folder
    save_period: PositiveInt = 10  # in steps
    keep_top_k: NonNegativeInt | None = 1  # how many of the best to keep besides the latest; None keeps all
    metric_name: str | None = None  # the metric that ranks checkpoints; by default the algorithm chooses it
    higher_is_better: bool | None = None
    stop_after_minutes: PositiveFloat | None = None
    allow_changes: bool = False

    @model_validator(mode="after")
    def _check_stopped_run_can_resume(self) -> Self:
        if self.stop_after_minutes and not self.enabled:
            raise ValueError("stop_after_minutes needs enabled=true, or the run could not go on")
        return self
