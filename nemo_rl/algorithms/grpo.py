"""Group relative policy optimization (GRPO).

Each step samples a group of episodes for each of its prompts, compares their rewards within the group, and makes the
better episodes likelier. docs/reference/grpo.md has the formulas, and the variants that the `loss_fn` section selects.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

import nemo_rl
from nemo_rl.algorithms.policy_gradient import compared_across_prompts, kl_penalties, update, with_length_rules
from nemo_rl.algorithms.policy_gradient_config import PolicyGradientConfig, PolicyGradientJob

if TYPE_CHECKING:
    from torch import Tensor

_KEYS_OF_THE_COMPARISON = ("normalize_rewards", "use_leave_one_out_baseline", "use_leave_one_out_std")


def train(job: GRPOJob, run: nemo_rl.Run) -> None:
    estimator = run.function("grpo.advantage_function") or built_in_estimator(job.grpo)
    loss = nemo_rl.losses.ClippedLoss(job.loss_fn, job.max_new_tokens, run.function("loss_fn.function"))
    limits = job.max_new_tokens_by_set
    name = job.grpo.adv_estimator.name

    for step in run.steps(validate=run.rollouts.validate):
        groups = run.rollouts.take(step)
        groups = [with_length_rules(group, job.grpo, limits[group.problem.dataset]) for group in groups]
        if name == "reinforce_plus_plus":
            groups = compared_across_prompts(groups)
        groups = [nemo_rl.advantages.with_advantages(group, estimator) for group in groups]
        if name == "gdpo":
            groups = nemo_rl.advantages.with_unit_deviation(groups)
        batch = run.to_batch(groups)
        if name == "reinforce_plus_plus":
            batch = with_kl_and_whitening(job, run, batch)
            groups = nemo_rl.advantages.with_token_advantages(groups, batch)
        metrics = update(run.policy, batch, loss, run.rollouts.sampling)
        run.log(metrics, groups=groups)


def built_in_estimator(config: GRPOConfig) -> nemo_rl.advantages.Estimator:
    """The function that gives the episodes of one group their advantages."""
    compare = nemo_rl.advantages.GroupRelative(
        normalize=config.normalize_rewards,
        leave_one_out_mean=config.use_leave_one_out_baseline,
        leave_one_out_std=config.use_leave_one_out_std,
    )
    match config.adv_estimator.name:
        case "grpo":
            return compare
        case "turn_returns":
            return nemo_rl.advantages.TurnReturns(compare)
        case "gdpo":
            return nemo_rl.advantages.Decoupled(compare)
        case "reinforce_plus_plus":
            has_baseline = config.adv_estimator.minus_baseline
            return nemo_rl.advantages.GroupRelative(normalize=False) if has_baseline else without_baseline


def without_baseline(rewards: Tensor, episodes: object) -> Tensor:
    return rewards


def with_kl_and_whitening(job: GRPOJob, run: nemo_rl.Run, batch: nemo_rl.Batch) -> nemo_rl.Batch:
    """REINFORCE++: take the KL penalties from each token on off its advantage, and whiten over the whole step."""
    advantages = batch.per_target["advantage"]
    if job.loss_fn.has_kl_in_reward:
        penalties, batch = kl_penalties(run.policy, batch, job.loss_fn, run.rollouts.sampling)
        advantages = advantages - nemo_rl.advantages.returns(batch, penalties)
    return batch.with_targets(advantage=nemo_rl.advantages.whiten(advantages))


class EstimatorConfig(nemo_rl.Section):
    """The `grpo.adv_estimator` section."""

    name: Literal["grpo", "turn_returns", "reinforce_plus_plus", "gdpo"] = "grpo"
    """How rewards become advantages. `grpo` compares the episodes' rewards within a group, `turn_returns` their returns
    from each turn on, and `gdpo` each reward function's values separately. `reinforce_plus_plus` normalises over the
    whole step.
    """

    minus_baseline: bool = True
    """Whether `reinforce_plus_plus` first subtracts the mean reward of the group. With false, a group may be a single
    completion.
    """


class GRPOConfig(PolicyGradientConfig):
    """The `grpo` section."""

    num_generations_per_prompt: PositiveInt = 8
    """The number of completions, or episodes, that are sampled for each prompt. It must be at least 2 wherever
    advantages compare the members of a group.
    """

    adv_estimator: EstimatorConfig = EstimatorConfig()
    """The built-in advantage estimator. See docs/reference/grpo.md#advantages."""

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

    async_grpo: nemo_rl.AsyncConfig = nemo_rl.AsyncConfig()
    """Sampling for later steps while the policy trains. The other keys of this section take effect only with
    `enabled=true`. See docs/explanation/asynchronous-training.md.
    """

    @model_validator(mode="after")
    def _groups_have_episodes_to_compare(self) -> Self:
        if self.num_generations_per_prompt < 2 and self.adv_estimator.minus_baseline:
            raise ValueError(
                "num_generations_per_prompt must be at least 2, because advantages compare the members of a group; "
                "PPO and recipe=reinforce_plus_plus take 1"
            )
        return self

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        name = self.adv_estimator.name
        changed = [key for key in _KEYS_OF_THE_COMPARISON if getattr(self, key) != GRPOConfig.model_fields[key].default]
        if self.use_leave_one_out_std and not self.normalize_rewards:
            raise ValueError("use_leave_one_out_std would be ignored, because normalize_rewards is false; remove it")
        if self.advantage_function and (changed or name != "grpo"):
            key = changed[0] if changed else "adv_estimator.name"
            raise ValueError(f"{key} would be ignored, because advantage_function replaces the built-in estimator")
        if name == "reinforce_plus_plus" and changed:
            raise ValueError(f"{changed[0]} would be ignored, because {name} normalises over the whole step; remove it")
        if name != "reinforce_plus_plus" and not self.adv_estimator.minus_baseline:
            raise ValueError("adv_estimator.minus_baseline=false needs adv_estimator.name=reinforce_plus_plus")
        return self


class GRPOJob(PolicyGradientJob):
    algorithm = "grpo"
    defaults_file = "grpo"
    async_recipe = "async"
    function_keys: ClassVar[dict[str, str]] = {"loss": "loss_fn.function", "advantage": "grpo.advantage_function"}

    grpo: GRPOConfig = GRPOConfig()
    """How long GRPO runs, what each step samples, and how rewards become advantages. See docs/reference/grpo.md."""

    def train(self, run: nemo_rl.Run) -> None:
        train(self, run)

    @property
    def async_rollouts(self) -> nemo_rl.AsyncConfig:
        return self.grpo.async_grpo

    @property
    def compared(self) -> Literal["rewards", "turn_returns", "functions"]:
        name = self.grpo.adv_estimator.name
        return "turn_returns" if name == "turn_returns" else "functions" if name == "gdpo" else "rewards"

    @property
    def credits_tokens(self) -> bool:
        return self.grpo.adv_estimator.name == "turn_returns" or self.loss_fn.has_kl_in_reward

    @model_validator(mode="after")
    def _estimator_takes_kl_in_reward(self) -> Self:
        if self.loss_fn.use_kl_in_reward and self.grpo.adv_estimator.name != "reinforce_plus_plus":
            raise ValueError(
                "loss_fn.use_kl_in_reward=true needs PPO or grpo.adv_estimator.name=reinforce_plus_plus, which have a "
                "reward for each token; remove it to keep the KL term in the loss"
            )
        return self
