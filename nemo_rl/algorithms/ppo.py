"""Proximal policy optimization (PPO) with a critic.

The critic is a second model, `value`, which learns to predict an episode's remaining reward at each sampled token. A
token's advantage says how much better the episode went on than the critic expected. docs/reference/ppo.md has the
formulas.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

import nemo_rl
from nemo_rl.algorithms.loss_config import ValueLossConfig
from nemo_rl.algorithms.policy_gradient import compared_across_prompts, kl_penalties, update, with_length_rules
from nemo_rl.algorithms.policy_gradient_config import PolicyGradientConfig, PolicyGradientJob

CRITIC_LR = 1e-5
# The default model's critic has 30 steps to learn the built-in task. This rate is too high for a large model.
CRITIC_LR_ON_THE_DEFAULT_TASK = 1e-4


def train(job: PPOJob, run: nemo_rl.Run) -> None:
    loss = nemo_rl.losses.ClippedLoss(job.loss_fn, job.max_new_tokens, run.function("loss_fn.function"))
    limits = job.max_new_tokens_by_set

    for step in run.steps(validate=run.rollouts.validate):
        groups = run.rollouts.take(step)
        groups = [with_length_rules(group, job.ppo, limits[group.problem.dataset]) for group in groups]
        prepared = compared_across_prompts([with_scaled_rewards(group, job.ppo.reward_scaling) for group in groups])
        trains_policy = step > job.ppo.policy_training_start_step
        if step == 1 and not trains_policy:
            run.say(f"Up to step {job.ppo.policy_training_start_step}, only the critic is trained.")
        batch, metrics = train_on(job, run.session, run.to_batch(prepared), loss, run.rollouts.sampling, trains_policy)
        run.log(metrics, groups=nemo_rl.advantages.with_token_advantages(groups, batch))


def with_scaled_rewards(group: nemo_rl.Group, scaling: RewardScalingConfig) -> nemo_rl.Group:
    """Map each episode's reward to the target range. All turns are scaled, and the last takes the shift and clamp."""
    if not scaling.enabled:
        return group
    factor = (scaling.target_max - scaling.target_min) / (scaling.source_max - scaling.source_min)
    episodes = []
    for episode in group.episodes:
        clamped = min(max(episode.reward, scaling.source_min), scaling.source_max)  # NaN stays NaN
        reward = scaling.target_min + factor * (clamped - scaling.source_min)
        turn_rewards = [factor * of_turn for of_turn in episode.score.turn_rewards]
        episodes.append(replace(episode, score=replace(episode.score, reward=reward, turn_rewards=turn_rewards)))
    return replace(group, episodes=tuple(episodes))


def train_on(
    job: PPOJob,
    session: nemo_rl.Session,
    batch: nemo_rl.Batch,
    loss: nemo_rl.losses.ClippedLoss,
    sampling: nemo_rl.Sampling,
    trains_policy: bool,
) -> tuple[nemo_rl.Batch, dict[str, float]]:
    """Update the policy and the critic. Returns the batch with its advantages, and the step's metrics."""
    policy, critic = session.policy, session.models["value"]
    estimator, epochs = job.ppo.adv_estimator, job.ppo.ppo_epochs

    rewards = batch.per_target["reward"]
    if job.loss_fn.has_kl_in_reward and trains_policy:  # until then, the policy is its own reference
        penalties, batch = kl_penalties(policy, batch, job.loss_fn, sampling)
        rewards = rewards - penalties

    # The policy's embedding may be padded to more ids than the critic's.
    critics_batch = replace(batch, tokens=batch.tokens.clamp(max=critic.vocab_size - 1))
    values = critic.forward(critics_batch, outputs=["value"])["value"]
    advantages = nemo_rl.advantages.gae(batch, rewards, values, estimator.gae_gamma, estimator.gae_lambda)
    critics_batch = critics_batch.with_targets(old_values=values, returns=advantages + values)

    if estimator.normalize_advantages:
        advantages = nemo_rl.advantages.whiten(advantages)
    batch = batch.with_targets(advantage=advantages)

    # The order changes no result. The policy goes first because its pass is the likelier to fail, for lack of memory or
    # in a user's loss, and the last step can still be saved only while no weights have changed.
    metrics = update(policy, batch, loss, sampling, epochs) if trains_policy else {}
    metrics |= update_critic(critic, critics_batch, nemo_rl.losses.ValueLoss(job.value_loss_fn), epochs)
    return batch, metrics


def update_critic(
    critic: nemo_rl.Model, batch: nemo_rl.Batch, loss: nemo_rl.losses.ValueLoss, epochs: int
) -> dict[str, float]:
    """Take one optimizer step for each `value.train_global_batch_size` episodes, `epochs` times over the batch."""
    clipped = 0
    for minibatch in batch.minibatches(critic.config.train_global_batch_size) * epochs:
        result = critic.forward_backward(minibatch, loss)
        critic.optim_step()
        clipped += int(loss.is_clipped(result.outputs["value"], minibatch).sum())

    if not batch.num_targets:
        return {}
    values, returns = batch.per_target["old_values"].double(), batch.per_target["returns"].double()
    metrics = {
        "critic/values_mean": values.mean().item(),
        "critic/returns_mean": returns.mean().item(),
        "critic/vf_clipfrac": clipped / (epochs * batch.num_targets),
    }
    if variance := returns.var(correction=0).item():
        metrics["critic/explained_var"] = 1 - (returns - values).var(correction=0).item() / variance
    return metrics


class GAEConfig(nemo_rl.Section):
    """The `ppo.adv_estimator` section."""

    gae_lambda: float = Field(0.95, ge=0, le=1)
    """How far an advantage looks ahead. At 0 it rests on the critic's next value alone, and at 1 on the episode's
    remaining rewards alone. It applies once for each sampled token, so long episodes need a value near 1.
    """

    gae_gamma: float = Field(1.0, ge=0, le=1)
    """The discount for each sampled token."""

    normalize_advantages: bool = True
    """Whether to whiten the advantages, to a mean of 0 and a standard deviation of 1 over all the tokens of a step."""


class RewardScalingConfig(nemo_rl.Section):
    """The `ppo.reward_scaling` section."""

    enabled: bool = False
    """Whether to clamp each episode's reward to the source range, and to map that range linearly to the target range.
    The length penalty and the KL term are subtracted afterwards. Logged rewards are not scaled.
    """

    source_min: FiniteFloat = 0.0
    """The lowest reward. Lower ones are raised to it."""

    source_max: FiniteFloat = 1.0
    """The highest reward. Higher ones are lowered to it."""

    target_min: FiniteFloat = 0.0
    """What `source_min` becomes."""

    target_max: FiniteFloat = 1.0
    """What `source_max` becomes."""

    @model_validator(mode="after")
    def _ranges_keep_the_order_of_rewards(self) -> Self:
        if self.source_min >= self.source_max or self.target_min >= self.target_max:
            raise ValueError("source_min must be below source_max, and target_min below target_max")
        if not self.enabled and (changed := list(self.model_dump(exclude_defaults=True))):
            raise ValueError(f"{changed[0]} would be ignored; set enabled=true, or remove it")
        return self


class PPOConfig(PolicyGradientConfig):
    """The `ppo` section."""

    ppo_epochs: PositiveInt = 4
    """How many times the critic and the policy each go through a step's episodes."""

    policy_training_start_step: NonNegativeInt = 0
    """The number of steps at the start in which only the critic is trained."""

    adv_estimator: GAEConfig = GAEConfig()
    """Generalized advantage estimation (GAE). See docs/reference/ppo.md#advantages."""

    reward_scaling: RewardScalingConfig = RewardScalingConfig()
    """Mapping rewards to another range, such as -1 to 1, in which the critic then learns its values."""

    async_ppo: nemo_rl.AsyncConfig = nemo_rl.AsyncConfig()
    """Sampling for later steps while the models train, with the keys of `grpo.async_grpo`."""


class PPOJob(PolicyGradientJob):
    algorithm = "ppo"
    defaults_file = "ppo"
    async_recipe = "ppo_async"
    function_keys: ClassVar[dict[str, str]] = {"loss": "loss_fn.function"}
    metric_prefixes: ClassVar[dict[str, str]] = {"value": "critic/"}

    ppo: PPOConfig = PPOConfig()
    """How long PPO runs, what each step samples, and how rewards become advantages. See docs/reference/ppo.md."""

    value: nemo_rl.ValueConfig = nemo_rl.ValueConfig()
    """The critic. It has the keys of the policy, with its own worker, layout and optimizer. A null learning rate
    means 1e-5. For the default model on the built-in task it means 1e-4, and a null schedule means `linear`. See
    docs/reference/ppo.md#the-critic.
    """

    value_loss_fn: ValueLossConfig = ValueLossConfig()
    """The critic's loss. See docs/reference/ppo.md#losses."""

    def train(self, run: nemo_rl.Run) -> None:
        train(self, run)

    @property
    def async_rollouts(self) -> nemo_rl.AsyncConfig:
        return self.ppo.async_ppo

    def with_defaults(self, on_gpus: bool) -> Self:
        is_default = self.is_default_task and self.value.model_name in (None, self.policy.model_name)
        optimizer, scheduler = self.value.optimizer, self.value.scheduler
        if optimizer.kwargs.get("lr") is None:
            lr = CRITIC_LR_ON_THE_DEFAULT_TASK if is_default else CRITIC_LR
            optimizer = optimizer.model_copy(update={"kwargs": optimizer.kwargs | {"lr": lr}})
        scheduler = scheduler.model_copy(update={"name": scheduler.name or ("linear" if is_default else "constant")})
        value = self.value.model_copy(update={"optimizer": optimizer, "scheduler": scheduler})
        return super().with_defaults(on_gpus).model_copy(update={"value": value})

    @property
    def compared(self) -> Literal["turn_returns"]:
        return "turn_returns"

    def optimizer_steps_of(self, model: str, steps: range, rows: int) -> int:
        if model == "policy":
            steps = range(max(steps.start, self.ppo.policy_training_start_step + 1), steps.stop)
        episodes = rows * self.ppo.num_generations_per_prompt
        minibatches = math.ceil(episodes / (self.models[model].train_global_batch_size or episodes))
        return len(steps) * self.ppo.ppo_epochs * minibatches

    def check_models(self, models: Mapping[str, nemo_rl.ModelInfo]) -> None:
        """Refuse a critic to which the policy's token ids mean something else. It may have further tokens."""
        policy, critic = models["policy"], models["value"]
        critics_ids = critic.tokenizer.get_vocab()
        differing = [token for token, index in policy.tokenizer.get_vocab().items() if critics_ids.get(token) != index]
        if differing:
            difference = f"the token {min(differing)!r} differs"
        elif critic.vocab_size < min(len(policy.tokenizer), policy.vocab_size):
            difference = f"it has {critic.vocab_size:,} tokens, and the policy {len(policy.tokenizer):,}"
        else:
            return
        raise nemo_rl.UserError(
            f"value.model_name={critic.name} has another vocabulary than the policy: {difference}. The critic reads "
            "the policy's token ids, so choose a model of the same family."
        )

    @model_validator(mode="after")
    def _critics_minibatches_divide_the_rollouts(self) -> Self:
        rollouts = self.ppo.num_prompts_per_step * self.ppo.num_generations_per_prompt
        size = self.value.train_global_batch_size or rollouts
        if rollouts % size:
            raise ValueError(
                f"value.train_global_batch_size={size} must divide the {rollouts} rollouts of a step "
                "(ppo.num_prompts_per_step times ppo.num_generations_per_prompt)"
            )
        return self
