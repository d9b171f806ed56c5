"""GRPO's parts, for tests that build their groups by hand."""

from nemo_rl.algorithms import grpo, policy_gradient
from nemo_rl.algorithms.advantages import with_advantages
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import episodes_of, to_batch
from nemo_rl.run.metrics import computation_metrics, update_metrics
from tests.support import local


def batch_of(groups, config, max_new_tokens):
    groups = [policy_gradient.with_length_rules(group, config, max_new_tokens) for group in groups]
    return to_batch(episodes_of(with_advantages(group, grpo.built_in_estimator(config)) for group in groups))


def update(workers, config, batch, loss):
    """Returns the metrics that a run would log."""
    policy, results = local.model_on(workers, config), []
    policy.on_result = results.append
    logged = policy_gradient.update(policy, batch, loss, Sampling())
    return update_metrics(results) | computation_metrics(policy.driver, results, seconds=1) | logged
