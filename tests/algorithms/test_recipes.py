"""Each objective's recipe against its paper: from rewards to the raw gradient, packed and split over ranks."""

from functools import cache

import pytest
import torch
from transformers import TopKLogitsWarper

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.losses import ClippedLoss
from nemo_rl.batch import with_weights
from nemo_rl.config.compose import compose
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from nemo_rl.rollouts.episode import Group
from tests.support import grpo, oracle, papers, tiny
from tests.support.episodes import episode
from tests.support.layouts import parse
from tests.support.ranks import take_gradients
from tests.support.training import TOLERANCE, config

LONGEST, CACHE, WEIGHT, TEMPERATURE = 10, 4, 0.5, 0.8
PROMPTS = [tiny.tokens(6, 0), tiny.tokens(5, 1)]
LENGTHS, REWARDS = [[3, 10, 8, 1], [9, 10, 4, 7]], [[1.0, 1.0, 0.0, 0.25], [0.0, 2.0, 1.0, 0.0]]
RECIPES = ["dapo", "dr_grpo", "gspo", "rloo", "cispo", "dual_clip", "entropy_bonus", "tis"]
SETTINGS = [f"policy.generation.max_new_tokens={LONGEST}", f"grpo.reward_shaping.overlong_buffer_length={CACHE}"]


@cache
def case(folder, recipe, top_k=None):
    """The product's batch and loss, and the paper's loss and gradient."""
    model = oracle.load(folder)
    torch.manual_seed(0)
    ours, theirs = [], []
    for prompt, lengths, rewards in zip(PROMPTS, LENGTHS, REWARDS, strict=True):
        ours.append([])
        theirs.append([])
        for length, reward in zip(lengths, rewards, strict=True):
            tokens = tiny.tokens(length, 10 * len(ours) + length)
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE
            policy = torch.distributions.Categorical(logits=TopKLogitsWarper(top_k or 99)(None, logits))
            new = policy.log_prob(torch.tensor(tokens))
            # Some ratios must clip and some not, also within GSPO's narrow range.
            old = new.detach() + (1e-4 if recipe == "gspo" and length % 2 else 1.5) * torch.randn(length)
            sampler, truncated = old + torch.randn(length), length == LONGEST and reward == 1
            theirs[-1].append(papers.Sample(reward, truncated, new, old, sampler, policy.entropy()))
            ending = {"stop_reason": "max_new_tokens" if truncated else "end_of_turn", "max_new_tokens": LONGEST}
            ours[-1].append(episode([(prompt, tokens, sampler.tolist())], reward, **ending))

    bonus = [f"loss_fn.entropy_bonus={WEIGHT}"] * (recipe == "entropy_bonus")
    job = compose(GRPOJob, [f"recipe={recipe}", *SETTINGS, *bonus])
    batch = grpo.batch_of([Group(None, 0, episodes) for episodes in ours], job.grpo, LONGEST)
    loss = ClippedLoss(job.loss_fn, LONGEST)
    samples = [s for group in theirs for s in group if not (s.truncated and recipe == "dapo")]
    batch = with_weights(batch, loss.loss_weights(batch)).with_targets(old_logprobs=torch.cat([s.old for s in samples]))
    if top_k:
        expected = -WEIGHT * torch.cat([s.entropy for s in samples]).mean()
        batch = batch.with_targets(
            advantage=torch.zeros(batch.num_targets), old_logprobs=torch.zeros(batch.num_targets)
        )
    else:
        extra = {"weight": WEIGHT} if bonus else {"longest": LONGEST, "cache": CACHE}
        expected = -getattr(papers, recipe)(theirs, **extra)
    return batch, loss, expected.item(), oracle.gradients(model, expected)


def check(policy, batch, loss, expected, gradients, sampling):
    done = policy.forward_backward(batch, sampling, loss, ("entropy",) * loss.needs_entropy)
    actual = policy.workers.apply(take_gradients)[0]
    assert len(done.plan.microbatches) > 1 and any(any(microbatch.shared) for microbatch in done.plan.microbatches)
    assert oracle.error(done.loss, expected) < TOLERANCE
    assert oracle.gradient_error(actual, gradients) < TOLERANCE


@pytest.fixture(
    scope="module",
    params=[
        "dtensor cp2",
        "megatron pp2 dp2",
        *(pytest.param(layout, marks=pytest.mark.slow) for layout in ("dtensor tp2", "megatron tp2 sp cp2")),
    ],
)
def policy(request, processes, model_folder):
    size, settings = parse(request.param, 15 if "cp2" in request.param else 30)
    settings = config(model_folder(vocab_size=50), **settings)
    return Policy(processes(size).build(settings), settings)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_objective_matches_its_paper(policy, recipe):
    check(policy, *case(policy.config.model_name, recipe), Sampling(TEMPERATURE))


def test_the_entropy_is_that_of_the_distribution_after_its_cut(policy):
    check(policy, *case(policy.config.model_name, "entropy_bonus", top_k=7), Sampling(TEMPERATURE, top_k=7))
