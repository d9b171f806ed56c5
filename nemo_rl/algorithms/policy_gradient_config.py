"""The config that GRPO and PPO have in common: the base of their sections, and the base of their jobs."""

from typing import ClassVar, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

import nemo_rl
from nemo_rl.algorithms.loss_config import LossConfig

_VLLM_QUANTISATION = ("quantization", "kv_cache_dtype")


class RewardShapingConfig(nemo_rl.Section):
    """The `reward_shaping` section of `grpo` and `ppo`."""

    enabled: bool = False
    """Whether to lower the reward of completions that come close to their length limit."""

    overlong_buffer_length: PositiveInt | None = None
    """The number of tokens before the limit over which the penalty grows linearly from 0. Null means a fifth of
    `policy.generation.max_new_tokens`, or of a data set's `max_new_tokens`.
    """

    overlong_buffer_penalty: PositiveFloat = 1.0
    """The amount that is subtracted from the reward of a completion that reaches the limit."""

    max_response_length: PositiveInt | None = None
    """A number of sampled tokens that takes the place of the limit in the other keys. A longer completion is not cut
    off, and its penalty goes on growing. Null means the length at which the completion would be cut off.
    """

    def buffer_length(self, max_new_tokens: int) -> int:
        """The number of tokens before the limit over which the penalty grows."""
        return self.overlong_buffer_length or max(1, (self.max_response_length or max_new_tokens) // 5)


class PolicyGradientConfig(nemo_rl.RolloutConfig):
    """The keys that choose which episodes a step trains on, and what their length costs."""

    use_dynamic_sampling: bool = False
    """Whether to drop groups whose rewards are all equal, and to sample further prompts until the step is full. See
    docs/reference/grpo.md#dynamic-sampling.
    """

    dynamic_sampling_max_gen_batches: PositiveInt = 10
    """The most batches of prompts that one step may sample under dynamic sampling. After that, the run warns, and fills
    the step with groups of equal rewards.
    """

    overlong_filtering: bool = False
    """Whether to give no loss to completions that a length limit cut off. Their rewards still count in their group's
    mean and standard deviation.
    """

    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    """DAPO's penalty for long completions. See docs/reference/grpo.md#length-penalty."""

    curriculum: nemo_rl.CurriculumConfig = nemo_rl.CurriculumConfig()
    """Drawing prompts by their pass rates, so that fewer groups have equal rewards. See
    docs/reference/mixtures.md#the-curriculum.
    """

    @model_validator(mode="after")
    def _rewards_can_differ(self) -> Self:
        if self.use_dynamic_sampling and self.num_generations_per_prompt < 2:
            raise ValueError("use_dynamic_sampling needs num_generations_per_prompt of at least 2")
        return self


class PolicyGradientJob(nemo_rl.RolloutJob):
    """A job that trains the policy with `ClippedLoss`. Its section derives from `PolicyGradientConfig`."""

    async_recipe: ClassVar[str]  # the recipe that makes the job asynchronous

    loss_fn: LossConfig = LossConfig()
    """The loss. For its formulas, see docs/reference/grpo.md and docs/reference/distillation.md."""

    @property
    def loop(self) -> PolicyGradientConfig:
        section: PolicyGradientConfig = getattr(self, self.algorithm)
        return section

    @property
    def credits_tokens(self) -> bool:
        """Whether the tokens of one episode may have different advantages."""
        return True

    @property
    def curriculum(self) -> nemo_rl.CurriculumConfig:
        return self.loop.curriculum

    @property
    def max_draws(self) -> int | None:
        return self.loop.dynamic_sampling_max_gen_batches if self.loop.use_dynamic_sampling else None

    @property
    def needs_reference(self) -> bool:
        return self.loss_fn.reference_policy_kl_penalty > 0

    @property
    def default_scheduler(self) -> str:
        """Decay the default task's learning rate. It is high to learn fast, and some seeds end badly if it stays so."""
        return "linear" if self.is_default_task else "constant"

    def with_defaults(self, on_gpus: bool) -> Self:
        """Importance sampling is on by default wherever the engine's logprobs differ from the trainer's.

        A user's loss gets it only on request, because the function may apply a correction itself.
        """
        job = super().with_defaults(on_gpus)
        policy = self.policy
        in_bfloat16 = policy.precision == "bfloat16" or (policy.precision == "auto" and on_gpus)
        is_quantised = policy.fp8 or not policy.generation.vllm_kwargs.keys().isdisjoint(_VLLM_QUANTISATION)
        logprobs_differ = in_bfloat16 or is_quantised or self.async_rollouts.max_staleness > 0
        if (logprobs_differ and not self.loss_fn.function) or self.loss_fn.truncated_importance_sampling_ratio:
            return job.model_copy(update={"loss_fn": self.loss_fn.with_default_correction()})
        return job

    @model_validator(mode="after")
    def _can_run_asynchronously(self) -> Self:
        settings = self.async_rollouts
        needs = []
        if settings.enabled and self.policy.generation.colocated.enabled:
            needs.append(
                "policy.generation.colocated.enabled=false, because a colocated generator has no GPU while the policy "
                "trains"
            )
        is_uncorrected = self.loss_fn.use_importance_sampling_correction is False and not self.loss_fn.function
        if settings.max_staleness and is_uncorrected:
            needs.append(
                "loss_fn.use_importance_sampling_correction=true, because older weights have sampled its rollouts"
            )
        if needs:
            raise ValueError(
                f"{self.async_key}.enabled=true needs {'; and '.join(needs)}. See recipe={self.async_recipe}"
            )
        return self

    @model_validator(mode="after")
    def _short_completions_go_unpunished(self) -> Self:
        shaping = self.loop.reward_shaping
        limits = {
            f"the set {name}" if name else "policy.generation.max_new_tokens": limit
            for name, limit in self.max_new_tokens_by_set.items()
        }
        if shaping.max_response_length:
            limits = {f"{self.algorithm}.reward_shaping.max_response_length": shaping.max_response_length}
        for whose, limit in limits.items():
            if shaping.enabled and shaping.buffer_length(limit) > limit:
                raise ValueError(
                    f"{self.algorithm}.reward_shaping.overlong_buffer_length={shaping.overlong_buffer_length} is more "
                    f"than the {limit} tokens of {whose}; lower it, or leave it unset"
                )
        return self

    @model_validator(mode="after")
    def _tokens_keep_their_credit(self) -> Self:
        if self.credits_tokens and self.loss_fn.sequence_level_importance_ratios:
            raise ValueError(
                "loss_fn.sequence_level_importance_ratios gives every token its episode's mean advantage, which would "
                "undo the credit for each turn or token; turn it off"
            )
        return self
