"""PPO in plain transformers: one turn at a time, in the context in which it was sampled, with GAE as a loop.

It imports nothing from nemo_rl. An episode is a list of turns, and a turn is (prompt, sampled tokens, reward).
"""

import copy
from dataclasses import dataclass
from statistics import fmean, pvariance, variance

import torch

from tests.support import oracle


@dataclass
class Settings:
    gamma: float
    lam: float
    kl: float
    kl_in_reward: bool
    ratio_clip: float
    value_clip: float
    scale: float
    epochs: int
    policy_batch: int
    critic_batch: int
    policy_lr: float
    critic_lr: float
    temperature: float


def gae(rewards, values, gamma, lam):
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in reversed(list(zip(rewards, values, strict=True))):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        advantages.insert(0, advantage)
        next_value = value
    return advantages


def values_of(critic, episode):
    """`critic` has a decoder `model` and a linear layer `score`."""
    rows = []
    for prompt, tokens, _ in episode:
        hidden = critic.model(torch.tensor([prompt + tokens]), use_cache=False).last_hidden_state[0]
        rows.append(critic.score(hidden)[len(prompt) - 1 : -1, 0])
    return torch.cat(rows)


def logprobs_of(policy, episode, temperature):
    rows = [oracle.logprobs(policy, p + new, [0] * len(p) + [1] * len(new), temperature) for p, new, _ in episode]
    return torch.cat(rows)


class PPO:
    """`gradients` has each model's gradient at each of its optimizer steps. The optimizer is SGD."""

    def __init__(self, policy, critic, settings):
        self.policy, self.critic, self.settings, self.reference = policy, critic, settings, copy.deepcopy(policy)
        self.gradients = {"policy": [], "value": []}

    def step(self, episodes):
        """Returns the critic's metrics."""
        s = self.settings
        with torch.no_grad():
            old = [logprobs_of(self.policy, episode, s.temperature) for episode in episodes]
            reference = [logprobs_of(self.reference, episode, s.temperature) for episode in episodes]
            values = [values_of(self.critic, episode).tolist() for episode in episodes]
        advantages, returns = [], []
        for e, episode in enumerate(episodes):
            rewards = [x for _, tokens, reward in episode for x in [0.0] * (len(tokens) - 1) + [reward]]
            if s.kl_in_reward:
                rewards = [r - s.kl * float(old[e][t] - reference[e][t]) for t, r in enumerate(rewards)]
            advantages.append(gae(rewards, values[e], s.gamma, s.lam))
            returns.append([a + v for a, v in zip(advantages[e], values[e], strict=True)])
        errors = [a for row in advantages for a in row]
        advantages = [[(a - fmean(errors)) / (variance(errors) + 1e-8) ** 0.5 for a in row] for row in advantages]
        is_clipped = []

        def critic_terms(e):
            for t, value in enumerate(values_of(self.critic, episodes[e])):
                clipped = values[e][t] + torch.clamp(value - values[e][t], -s.value_clip, s.value_clip)
                squares = (value - returns[e][t]) ** 2, (clipped - returns[e][t]) ** 2
                is_clipped.append(bool(abs(value - values[e][t]) > s.value_clip and squares[1] > squares[0]))
                yield s.scale * 0.5 * max(squares)

        def policy_terms(e):
            for t, logprob in enumerate(logprobs_of(self.policy, episodes[e], s.temperature)):
                ratio, advantage = torch.exp(logprob - old[e][t]), advantages[e][t]
                term = -min(ratio * advantage, torch.clamp(ratio, 1 - s.ratio_clip, 1 + s.ratio_clip) * advantage)
                quotient = torch.exp(reference[e][t] - logprob)
                yield term if s.kl_in_reward else term + s.kl * (quotient - torch.log(quotient) - 1)

        losses = self._train("value", self.critic, critic_terms, len(episodes), s.critic_batch, s.critic_lr)
        self._train("policy", self.policy, policy_terms, len(episodes), s.policy_batch, s.policy_lr)
        all_returns = [r for row in returns for r in row]
        return {
            "critic/loss": fmean(losses),
            "critic/values_mean": fmean(v for row in values for v in row),
            "critic/returns_mean": fmean(all_returns),
            "critic/explained_var": 1 - pvariance(errors) / pvariance(all_returns),
            "critic/vf_clipfrac": fmean(is_clipped),
        }

    def _train(self, name, model, terms_of, count, size, lr):
        losses = []
        for _ in range(self.settings.epochs):
            for first in range(0, count, size):
                terms = [term for e in range(first, first + size) for term in terms_of(e)]
                loss = sum(terms) / len(terms)
                self.gradients[name].append(oracle.gradients(model, loss))
                torch.optim.SGD(model.parameters(), lr=lr).step()
                losses.append(loss.item())
        return losses
