"""The importer's rules for how rewards become advantages: the estimators, scaling and shaping, and the KL term.

Each rule's docstring names the keys of the recipe that it is for. table.py assigns them.
"""

from nemo_rl.cli.importer.outcomes import (
    ALWAYS_DONE_HERE,
    OFF,
    Entry,
    Outcome,
    Rule,
    carry,
    dropped,
    only,
    refused,
    translated,
)
from nemo_rl.cli.importer.recipe import Recipe

REINFORCE = "reinforce_plus_plus"
_UNREAD_BY_GDPO = "NeMo RL's GDPO reads the rewards before they are scaled or shaped"
_KL_CLAMP_IN_REWARD = 10.0  # NeMo RL's, whatever the recipe's clamps are


def for_estimators(*names: str, rule: Rule) -> Rule:
    """Make a rule for a key of `grpo` that only some estimators read. With any other, the key is dropped."""
    return lambda entry: rule(entry) if _estimator(entry.recipe) in names else dropped("for another estimator")


def estimator_name(entry: Entry) -> Outcome:
    """`grpo.adv_estimator.name`."""
    if entry.value == REINFORCE:
        return carry(entry)
    if entry.value == "gdpo":
        return Outcome(
            "translated",
            {entry.key: entry.value},
            why="the step's advantages are divided by their deviation, but not centred again",
            warning="GDPO compares each function of env.reward separately. List your functions there.",
        )
    return only("grpo", lacking="this estimator")(entry)


def gdpo_weights(entry: Entry) -> Outcome:
    """`grpo.adv_estimator.reward_weights`. Equal weights cancel when GDPO normalises the sum."""
    if not entry.value or (len(set(entry.value)) == 1 and entry.value[0] > 0):
        return dropped(ALWAYS_DONE_HERE)
    return refused(
        "they weigh the rewards of an environment that has no counterpart. Set it to null, and give "
        "env.reward_weights in the imported file"
    )


def leave_one_out(entry: Entry) -> Outcome:
    """`grpo.use_leave_one_out_baseline`. NeMo RL then leaves each reward out of the standard deviation too."""
    if entry.value != entry.recipe.get("grpo.adv_estimator.use_leave_one_out_baseline", entry.value):
        return refused("grpo.adv_estimator has another value")
    if entry.value and entry.sibling("normalize_rewards", True):
        return translated({entry.key: True, "grpo.use_leave_one_out_std": True})
    return carry(entry)


def estimator_leave_one_out(entry: Entry) -> Outcome:
    """`grpo.adv_estimator.use_leave_one_out_baseline`, which has to agree with the same key in `grpo`."""
    if entry.recipe.get("grpo.use_leave_one_out_baseline") is None:
        return refused("set grpo.use_leave_one_out_baseline to the same value") if entry.value else dropped(OFF)
    return translated({}, "with grpo.use_leave_one_out_baseline")


def decoupled_lambda(entry: Entry) -> Outcome:
    """VAPO's `gae_lambda_value` and `gae_lambda_policy`, which change nothing if they equal `gae_lambda`."""
    return only(entry.sibling("gae_lambda", 0.95), lacking="a separate lambda for the critic or the policy")(entry)


def group_reward_scaling(entry: Entry) -> Outcome:
    """The keys of `grpo.reward_scaling`. PPO's are carried over, because a shift changes the critic's values."""
    if _estimator(entry.recipe) == "gdpo":
        return dropped(_UNREAD_BY_GDPO)
    if entry.name != "enabled":
        return translated({}, "with grpo.reward_scaling.enabled")
    if (entry.sibling("source_min", 0), entry.sibling("source_max", 1)) != (0, 1):
        return refused("only a reward from 0 to 1 can be scaled")
    weight = entry.sibling("target_max", 1) - entry.sibling("target_min", 0)
    return translated({"env.reward_weights": [weight]}, "a shift changes no advantage")


def reward_shaping(entry: Entry) -> Outcome:
    """The keys of `reward_shaping` that make up DAPO's length penalty."""
    return dropped(_UNREAD_BY_GDPO) if _estimator(entry.recipe) == "gdpo" else carry(entry)


def kl_in_reward(entry: Entry) -> Outcome:
    """`loss_fn.use_kl_in_reward`."""
    if not entry.value:
        return dropped(OFF)
    if not entry.sibling("reference_policy_kl_penalty"):
        return dropped("the KL weight is 0")
    if not _has_kl_in_reward(entry.recipe):
        return refused(f"only PPO and {REINFORCE} have a reward for each token. Set it to false")
    if entry.sibling("reference_policy_kl_type") is None:
        return refused("NeMo RL's default estimate is k3. Set loss_fn.reference_policy_kl_type=k1")
    values = {entry.key: True, "loss_fn.kl_output_clamp_value": _KL_CLAMP_IN_REWARD}
    if entry.recipe.algorithm == "ppo":
        return translated(values, "NeMo RL's bound on the term in a reward")
    return translated(values, "a token's advantage loses the KL terms from that token on here, and not only its own")


def kl_setting(entry: Entry) -> Outcome:
    """The keys of `loss_fn` that choose how the KL penalty is estimated. Only the output clamp can vary here."""
    if not entry.sibling("reference_policy_kl_penalty"):
        return dropped("the KL weight is 0")
    if _has_kl_in_reward(entry.recipe):
        if entry.name != "reference_policy_kl_type":
            return dropped("only for a KL term in the loss")
        if entry.value in (None, "k1"):
            return dropped(ALWAYS_DONE_HERE)
        return refused("the KL term in a reward is the log ratio here. If that will do, set it to k1")
    if entry.name == "kl_output_clamp_value":
        return carry(entry)
    # The fixed values of reference_policy_kl_type, kl_input_clamp_value and use_on_policy_kl_approximation.
    return only("k3", 20, False, lacking="another estimate of the KL")(entry)


def _estimator(recipe: Recipe) -> str:
    return str(recipe.get("grpo.adv_estimator.name", "grpo"))


def _has_kl_in_reward(recipe: Recipe) -> bool:
    rewards_tokens = recipe.algorithm == "ppo" or _estimator(recipe) == REINFORCE
    return rewards_tokens and bool(recipe.get("loss_fn.use_kl_in_reward"))
