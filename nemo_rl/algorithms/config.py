"""Each algorithm's own section."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.base.section import Section


class LoopConfig(Section):
    max_num_steps: PositiveInt | None = None
    max_num_epochs: PositiveInt | None = None
    seed: NonNegativeInt = 42
    val_period: NonNegativeInt = 10
    val_at_start: bool = True
    val_at_end: bool = True
    max_val_samples: PositiveInt | Literal["auto"] | None = "auto"

    def validates_at(self, step: int, last_step: int) -> bool:
        if self.val_period == 0:
            return False
        if step == 0:
            return self.val_at_start
        return step % self.val_period == 0 or (step == last_step and self.val_at_end)


class RewardShapingConfig(Section):
    enabled: bool = False
    overlong_buffer_length: PositiveInt | None = None
    overlong_buffer_penalty: PositiveFloat = 1.0

    def buffer(self, max_new_tokens: int) -> int:
        return self.overlong_buffer_length or max(1, max_new_tokens // 5)


class AsyncConfig(Section):
    enabled: bool = False
    max_trajectory_age_steps: NonNegativeInt = 1
    max_wait_seconds: NonNegativeFloat | None = Field(None, le=10**6)
    in_flight_weight_updates: bool = False
    recompute_kv_cache_after_weight_updates: bool = False

    @property
    def age(self) -> int:
        return self.max_trajectory_age_steps if self.enabled else 0

    @property
    def in_flight(self) -> Literal["keep", "recompute"] | None:
        if not (self.age and self.in_flight_weight_updates):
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


class RolloutConfig(LoopConfig):
    num_prompts_per_step: PositiveInt = 4
    num_generations_per_prompt: PositiveInt = 1
    max_rollout_turns: PositiveInt | None = None


class DistillationConfig(RolloutConfig):
    topk_logits_k: int = Field(64, ge=2)  # over one token, any two distributions agree


class GRPOConfig(RolloutConfig):
    num_generations_per_prompt: int = Field(8, ge=2)  # a group of one has no advantage
    normalize_rewards: bool = True
    use_leave_one_out_baseline: bool = False
    use_leave_one_out_std: bool = False
    use_dynamic_sampling: bool = False
    dynamic_sampling_max_gen_batches: PositiveInt = 10
    overlong_filtering: bool = False
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    async_grpo: AsyncConfig = AsyncConfig()

    @property
    def max_draws(self) -> int | None:
        return self.dynamic_sampling_max_gen_batches if self.use_dynamic_sampling else None

    @model_validator(mode="after")
    def _has_a_deviation(self) -> Self:
        if self.use_leave_one_out_std and not self.normalize_rewards:
            raise ValueError("use_leave_one_out_std would be ignored, because normalize_rewards is false; remove it")
        return self


class DPOConfig(LoopConfig):
    loss_type: Literal["sigmoid", "ipo"] = "sigmoid"
    reference_policy_kl_penalty: PositiveFloat = 0.05
    preference_loss_weight: NonNegativeFloat = 1.0
    sft_loss_weight: NonNegativeFloat = 0.0
    preference_average_log_probs: bool | None = None
    sft_average_log_probs: bool = False

    @property
    def averages(self) -> bool:
        given = self.preference_average_log_probs
        return self.loss_type == "ipo" if given is None else given

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.preference_loss_weight or self.sft_loss_weight):
            raise ValueError("preference_loss_weight and sft_loss_weight are both 0, so nothing would be learned")
        return self


class SFTConfig(LoopConfig):
    only_unmask_final: bool = False
    unmask_all: bool = False

    @model_validator(mode="after")
    def _one_mask(self) -> Self:
        if self.only_unmask_final and self.unmask_all:
            raise ValueError("set only_unmask_final or unmask_all, not both")
        return self
