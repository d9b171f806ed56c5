"""Group relative policy optimization (GRPO).

Each step samples a group of episodes for each of its prompts, compares their rewards within the group, and makes the
better episodes likelier. docs/reference/grpo.md has the formulas, and the variants that the `loss_fn` section selects.
"""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

import nemo_rl
from nemo_rl.algorithms.loss_config import LossConfig

_VLLM_QUANTISATION = ("quantization", "kv_cache_dtype")


def train(job: GRPOJob, run: nemo_rl.Run) -> None:
    estimator = run.function("grpo.advantage_function") or built_in_estimator(job.grpo)
    loss = nemo_rl.losses.ClippedLoss(job.loss_fn, job.max_new_tokens, run.function("loss_fn.function"))
    limits = job.max_new_tokens_by_set

    for step in run.steps(validate=run.rollouts.validate):
        groups = run.rollouts.take(step)
        groups = [with_length_rules(group, job.grpo, limits[group.problem.dataset]) for group in groups]
        groups = [nemo_rl.advantages.with_advantages(group, estimator) for group in groups]
        metrics = update(run.policy, run.to_batch(groups), loss, run.rollouts.sampling)
        run.log(metrics, groups=groups)


def update(
    policy: nemo_rl.Model, batch: nemo_rl.Batch, loss: nemo_rl.losses.ClippedLoss, sampling: nemo_rl.Sampling
) -> dict[str, float]:
    """Take one optimizer step for each `policy.train_global_batch_size` episodes, and return the step's metrics."""
    minibatches = []
    for index, minibatch in enumerate(batch.minibatches(policy.config.train_global_batch_size)):
        # The loss weights are set first, so that leaving sequences out does not scale the gradient of the rest.
        minibatch = minibatch.with_targets(weight=loss.loss_weights(minibatch))
        if not policy.config.has_auxiliary_loss:  # an auxiliary loss gives every sequence a gradient
            minibatch = minibatch.select(loss.sequences_with_gradient(minibatch))
        # Old logprobs come from the policy before this update. The first minibatch gets them from its training pass.
        if index > 0:
            old = policy.forward(minibatch, sampling=sampling)
            minibatch = minibatch.with_targets(old_logprobs=old["logprobs"])
        if loss.needs_reference:
            reference = policy.forward(minibatch, sampling=sampling, reference=True)
            minibatch = minibatch.with_targets(reference_logprobs=reference["logprobs"])
        minibatches.append(minibatch)

    trained = []
    for minibatch in minibatches:
        result = policy.forward_backward(
            minibatch,
            loss,
            reduction=minibatch.per_target["weight"],
            outputs=["entropy"],
            sampling=sampling,
            whole_episodes=loss.needs_whole_episodes,
        )
        policy.optim_step()
        old_logprobs = minibatch.per_target.get("old_logprobs", result.outputs["logprobs"])
        trained.append(minibatch.with_targets(**result.outputs, old_logprobs=old_logprobs))

    # The run counts the tokens that were passed to the policy. These two metrics also count the skipped sequences.
    sizes = {"train/global_valid_toks": batch.num_targets, "packing/real_tokens": len(batch.tokens)}
    return loss.metrics(trained, batch.num_targets) | sizes


def built_in_estimator(config: GRPOConfig) -> nemo_rl.advantages.GroupRelative:
    return nemo_rl.advantages.GroupRelative(
        normalize=config.normalize_rewards,
        leave_one_out_mean=config.use_leave_one_out_baseline,
        leave_one_out_std=config.use_leave_one_out_std,
    )


def with_length_rules(group: nemo_rl.Group, config: GRPOConfig, max_new_tokens: int) -> nemo_rl.Group:
    """Apply DAPO's two rules for long episodes, where the config asks for them.

    Reward shaping gives a penalty that grows over the last tokens before an episode's limit. Overlong filtering masks
    an episode that was cut off, though its reward still counts in its group.
    """
    shaping = config.reward_shaping
    episodes = []
    for episode in group.episodes:
        if shaping.enabled:
            buffer = shaping.buffer_length(max_new_tokens)
            tokens_in_buffer = len(episode.sampled_tokens) - (episode.max_new_tokens - buffer)
            share = min(max(tokens_in_buffer / buffer, 0.0), 1.0)
            episode = replace(episode, length_penalty=shaping.overlong_buffer_penalty * share)
        if config.overlong_filtering and episode.truncated:
            episode = replace(episode, is_masked=True)
        episodes.append(episode)
    return replace(group, episodes=tuple(episodes))


class RewardShapingConfig(nemo_rl.Section):
    """The `grpo.reward_shaping` section."""

    enabled: bool = False
    """Whether to lower the reward of completions that come close to their length limit."""

    overlong_buffer_length: PositiveInt | None = None
    """The number of tokens before the limit over which the penalty grows linearly from 0. Null means a fifth of
    `policy.generation.max_new_tokens`, or of a data set's `max_new_tokens`.
    """

    overlong_buffer_penalty: PositiveFloat = 1.0
    """The amount that is subtracted from the reward of a completion that reaches the limit."""

    def buffer_length(self, max_new_tokens: int) -> int:
        """The number of tokens before the limit over which the penalty grows."""
        return self.overlong_buffer_length or max(1, max_new_tokens // 5)


class GRPOConfig(nemo_rl.RolloutConfig):
    """The `grpo` section."""

    num_generations_per_prompt: int = Field(8, ge=2)
    """The number of completions, or episodes, that are sampled for each prompt. It must be at least 2, because
    advantages compare the members of a group.
    """

    advantage_function: str | None = Field(None, min_length=1)
    """A function that replaces the built-in advantage estimator, as `file.py:name`. With null, the built-in estimator
    is used. See docs/reference/grpo.md#custom-advantage-function.
    """

    normalize_rewards: bool = True
    """Whether to divide advantages by the standard deviation of the group's rewards."""

    use_leave_one_out_baseline: bool = False
    """Whether to compare each reward with the mean of the other rewards in its group, instead of the mean of the whole
    group.
    """

    use_leave_one_out_std: bool = False
    """Whether to divide each advantage by the standard deviation of the other rewards in its group, instead of the
    whole group's. It needs `normalize_rewards`.
    """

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

    async_grpo: nemo_rl.AsyncConfig = nemo_rl.AsyncConfig()
    """Sampling for later steps while the policy trains. The other keys of this section take effect only with
    `enabled=true`. See docs/explanation/asynchronous-training.md.
    """

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.use_leave_one_out_std and not self.normalize_rewards:
            raise ValueError("use_leave_one_out_std would be ignored, because normalize_rewards is false; remove it")
        for key in ("normalize_rewards", "use_leave_one_out_baseline", "use_leave_one_out_std"):
            if self.advantage_function and getattr(self, key) != GRPOConfig.model_fields[key].default:
                raise ValueError(f"{key} would be ignored, because advantage_function replaces the built-in estimator")
        return self


class GRPOJob(nemo_rl.RolloutJob):
    algorithm = "grpo"
    defaults_file = "grpo"
    function_keys: ClassVar[dict[str, str]] = {"loss": "loss_fn.function", "advantage": "grpo.advantage_function"}

    grpo: GRPOConfig = GRPOConfig()
    """How long GRPO runs, what each step samples, and how rewards become advantages. See docs/reference/grpo.md."""

    loss_fn: LossConfig = LossConfig()
    """The loss. For its formulas, see docs/reference/grpo.md and docs/reference/distillation.md."""

    def train(self, run: nemo_rl.Run) -> None:
        train(self, run)

    @property
    def async_rollouts(self) -> nemo_rl.AsyncConfig:
        return self.grpo.async_grpo

    @property
    def curriculum(self) -> nemo_rl.CurriculumConfig:
        return self.grpo.curriculum

    @property
    def max_draws(self) -> int | None:
        return self.grpo.dynamic_sampling_max_gen_batches if self.grpo.use_dynamic_sampling else None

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
        logprobs_differ = in_bfloat16 or is_quantised or self.grpo.async_grpo.max_staleness > 0
        if (logprobs_differ and not self.loss_fn.function) or self.loss_fn.truncated_importance_sampling_ratio:
            return job.model_copy(update={"loss_fn": self.loss_fn.with_default_correction()})
        return job

    @model_validator(mode="after")
    def _can_run_asynchronously(self) -> Self:
        settings = self.grpo.async_grpo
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
            raise ValueError(f"grpo.async_grpo.enabled=true needs {'; and '.join(needs)}. See recipe=async")
        return self

    @model_validator(mode="after")
    def _short_completions_go_unpunished(self) -> Self:
        shaping = self.grpo.reward_shaping
        for name, limit in self.max_new_tokens_by_set.items():
            if shaping.enabled and shaping.buffer_length(limit) > limit:
                whose = f"the set {name}" if name else "policy.generation.max_new_tokens"
                raise ValueError(
                    f"grpo.reward_shaping.overlong_buffer_length={shaping.overlong_buffer_length} is more than the "
                    f"{limit} tokens of {whose}; lower it, or leave it unset"
                )
        return self
