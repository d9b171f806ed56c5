"""The `checkpointing` section of a job's config, and the lists of config keys that a resumed run may change."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.base.section import Section

_ASYNC_KEYS = (
    *("enabled", "max_trajectory_age_steps", "max_wait_seconds"),
    *("in_flight_weight_updates", "recompute_kv_cache_after_weight_updates"),
)
# These keys affect the weight updates, but a resumed run may change them,
# to get past a divergence or a long wait for rollouts.
TUNABLE = (
    *(f"{model}.{key}" for model in ("policy", "value") for key in ("optimizer.kwargs.lr", "max_grad_norm")),
    "loss_fn.reference_policy_kl_penalty",
    "loss_fn.ratio_clip_min",
    "loss_fn.ratio_clip_max",
    "loss_fn.ratio_clip_c",
    "loss_fn.use_importance_sampling_correction",
    "loss_fn.truncated_importance_sampling_type",
    "loss_fn.truncated_importance_sampling_ratio",
    "loss_fn.truncated_importance_sampling_ratio_min",
    "ppo.adv_estimator.gae_lambda",
    "value_loss_fn.cliprange",
    *(f"{section}.{key}" for section in ("grpo.async_grpo", "ppo.async_ppo") for key in _ASYNC_KEYS),
)
# These keys change what the model learns. A resumed run may change them only with `allow_changes`.
REWARD_KEYS = (
    *("env.reward", "env.reward_weights", "env.unfinished_reward", "teacher.model_name"),
    *("loss_fn.function", "grpo.advantage_function"),
)
# So do these sections and keys, and those of `LOOP_KEYS_FOR_DATA` in the algorithm's section.
KEYS_FOR_DATA = ("data", "env", "policy.max_total_sequence_length", "policy.generation.max_new_tokens")
LOOP_KEYS_FOR_DATA = ("max_rollout_turns", "curriculum", "reward_shaping.overlong_buffer_length")
# The advice that ends each message that refuses such a change.
ALLOW_CHANGES = "To go on all the same, set checkpointing.allow_changes=true."


class CheckpointingConfig(Section):
    """When a run saves, and which checkpoints it keeps."""

    enabled: bool = True
    """Whether to save checkpoints. A run resumes from an existing checkpoint even if this is false."""

    checkpoint_dir: str | None = Field(None, min_length=1)
    """The folder of the checkpoints. Null means `checkpoints/` in the run folder."""

    save_period: PositiveInt = 10
    """The number of steps between checkpoints. The last step is always saved too."""

    keep_top_k: NonNegativeInt | None = 1
    """How many of the best checkpoints to keep, in addition to the latest. Null keeps all of them."""

    metric_name: str | None = None
    """The metric by which checkpoints are ranked. Null means the first of the algorithm's ranking metrics."""

    higher_is_better: bool | None = None
    """Whether a higher value of that metric is better. Null means true for accuracy and reward, and false for loss and
    length.
    """

    stop_after_minutes: PositiveFloat | None = None
    """After this many minutes, the run finishes its step, saves and exits. The time counts from the start of the job,
    and so anew after each resume. With null, there is no time limit.
    """

    allow_changes: bool = False
    """Whether to resume although the data, the sets' weights, a length limit, the reward, your code, the teacher or the
    model's config files have changed. The optimizer's state is kept. See
    docs/reference/checkpoints.md#changes-to-code-and-models.
    """

    @model_validator(mode="after")
    def _check_stopped_run_can_resume(self) -> Self:
        if self.stop_after_minutes and not self.enabled:
            raise ValueError("stop_after_minutes needs enabled=true, or the run could not go on")
        return self
