"""The policy update from one batch of rollouts."""

from collections.abc import Sequence

import torch

from nemo_rl.algorithms.losses import ClippedLoss, kl, multiplicative_error
from nemo_rl.algorithms.weights import with_weights
from nemo_rl.batch import Batch
from nemo_rl.generation.protocol import Request
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import TrainingPass
from nemo_rl.policy.metrics import expert_load, training_metrics
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.runner import Runner
from nemo_rl.rollouts.summary import episodes_of
from nemo_rl.rollouts.to_batch import to_batch
from nemo_rl.run.run import Session

PROBE_SAMPLES, PROBE_TOKENS = 8, 32


def update(session: Session, batch: Batch, loss: ClippedLoss, sampling: Sampling) -> dict[str, float]:
    """Take one optimizer step per `train_global_batch_size` episodes."""
    policy, timer = session.policy, session.timer
    parts = minibatches(batch, policy.config.train_global_batch_size)
    parts = [_worth_computing(part, loss, may_skip=not policy.config.has_auxiliary_loss) for part in parts]

    with timer("policy_and_reference_logprobs"):
        # Old logprobs are the trainer's before this update, whoever sampled, so the first step's forward gives its own.
        parts[1:] = [part.with_targets(old_logprobs=policy.logprobs(part, sampling)) for part in parts[1:]]
        if loss.needs_reference:
            parts = [part.with_targets(reference_logprobs=session.reference(part, sampling)) for part in parts]

    passes, steps = [], []
    with timer("policy_training"):
        for part in parts:
            if loss.couples_sequences(part):
                part = loss.decoupled(part, policy.logprobs(part, sampling))
            passes.append(policy.forward_backward(part, sampling, loss, ("entropy",) * loss.needs_entropy))
            steps.append(policy.step())

    session.run.store_expert_load(session.step, expert_load(passes))
    metrics = training_metrics(policy, batch, passes, steps, timer.seconds["policy_training"])
    return metrics | _divergences(parts, passes, loss)


def minibatches(batch: Batch, episodes: int | None) -> list[Batch]:
    numbers = batch.episodes // (episodes or len(batch))
    return [batch.select((numbers == number).nonzero()[:, 0].tolist()) for number in numbers.unique()]


def fresh_error(session: Session, runner: Runner, groups: Sequence[Group], sampling: Sampling) -> float:
    """`token_mult_prob_error` on a few tokens that the current weights sample now, after these groups' prompts."""
    branches = [branch for episode in episodes_of(groups) for branch in episode.branches[:1]]
    requests = []
    for seed, branch in enumerate(branches[:: -(-len(branches) // PROBE_SAMPLES)]):
        start = int(branch.sampled.argmax())
        requests.append(Request(branch.tokens[:start], sampling, min(PROBE_TOKENS, len(branch.tokens) - start), seed))
    turns = zip(requests, runner.sample(requests), strict=True)
    batch = to_batch([Episode(advantage=0.0).with_turn(request.prompt, completion) for request, completion in turns])
    logprobs = session.policy.logprobs(batch, sampling)
    return multiplicative_error(logprobs, batch.per_target["generation_logprobs"]).mean().item()


def _worth_computing(batch: Batch, loss: ClippedLoss, may_skip: bool) -> Batch:
    """Weights are set first, so that dropping sequences does not scale the gradient of the rest."""
    weighted = with_weights(batch, loss.reduction)
    return weighted.select(loss.has_gradient(batch).nonzero()[:, 0].tolist()) if may_skip else weighted


def _divergences(parts: Sequence[Batch], passes: Sequence[TrainingPass], loss: ClippedLoss) -> dict[str, float]:
    """Means over the targets that the trainer computed."""
    current = torch.cat([done.outputs["logprobs"] for done in passes])
    metrics = {"train/kl_penalty": 0.0}
    if not len(current):
        return metrics
    if "reference_logprobs" in parts[0].per_target:
        reference = torch.cat([part.per_target["reference_logprobs"] for part in parts])
        metrics["train/kl_penalty"] = kl(current, reference).mean().item()
    if entropies := [done.outputs["entropy"] for done in passes if "entropy" in done.outputs]:
        metrics["train/entropy"] = torch.cat(entropies).mean().item()
    olds = [passes[0].outputs["logprobs"], *(part.per_target["old_logprobs"] for part in parts[1:])]
    if loss.config.truncated_importance_sampling_ratio:
        within = torch.cat([loss.correction(own, part)[1] for own, part in zip(olds, parts, strict=True)])
        metrics["train/is_oob_ratio"] = (~within).float().mean().item()
    old = torch.cat(olds)
    sampled = torch.cat([part.per_target["generation_logprobs"] for part in parts])
    metrics["train/token_mult_prob_error"] = multiplicative_error(old, sampled).mean().item()
    metrics["train/gen_kl_error"] = kl(sampled, old).mean().item()
    return metrics
