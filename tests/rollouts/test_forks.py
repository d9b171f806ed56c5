"""Episodes that fork, against an oracle that computes each turn alone, in the context in which it was sampled."""

from functools import partial

import pytest
import torch

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.losses import ClippedLoss
from nemo_rl.config.compose import compose
from nemo_rl.rollouts.episode import Group, to_batch
from tests.support import grpo, oracle, papers, tiny
from tests.support.combinations import each_once
from tests.support.episodes import episode
from tests.support.layouts import parse
from tests.support.ranks import master_weights
from tests.support.training import TOLERANCE, config

RATE, LONGEST, REWARDS = 0.05, 10, [1.0, 0.0, 0.25, 2.0]


def turns(seed):
    """The prompts and sampled tokens of four episodes of one problem."""
    opening, thought, reply, tool, more, summary = (tiny.tokens(n, seed + n) for n in (6, 4, 3, 2, 5, 7))
    return [
        [(opening, reply)],
        [(opening, thought), (opening + thought + tool, more)],  # it extends
        [(opening, thought + reply), (opening + reply + tool, more), (opening + reply + tool + more + tool, tool)],
        [(opening, more), (summary, reply), (opening + more + tool, thought)],  # a sub-task, and back
    ]


def turn_logprobs(model, episode_turns):
    return [oracle.logprobs(model, prompt + new, [0] * len(prompt) + [1] * len(new)) for prompt, new in episode_turns]


def gspo_with_correction(groups, **_):
    def term(s, advantage):
        ratio = (s.new - s.old).mean().exp()
        return (s.old - s.sampler).exp().clamp(max=2).mean() * papers.ppo(ratio, advantage, 10, 10)

    return sum(term(*pair) for pair in papers.with_advantages(groups)) / sum(map(len, groups))


WIDE = "loss_fn={ratio_clip_min:1,ratio_clip_max:10}"
BOUNDS = "loss_fn.truncated_importance_sampling"
OBJECTIVES = {
    "tis": (["recipe=tis"], papers.tis),
    "dr_grpo": (["recipe=dr_grpo"], papers.dr_grpo),
    "gspo": (["recipe=gspo"], papers.gspo),
    "gspo unclipped with tis": (["recipe=[gspo,tis]", WIDE], gspo_with_correction),
    **{
        f"{kind} within bounds": (
            ["recipe=tis", f"{BOUNDS}_type={kind}", f"{BOUNDS}_ratio_min=0.9", f"{BOUNDS}_ratio=1.1"],
            partial(papers.within_bounds, kind=kind, low=0.9, high=1.1),
        )
        for kind in ("tis", "icepop", "seq-mask-tis")
    },
}


def test_an_episode_forks_where_a_prompt_does_not_extend_it_and_each_sampled_token_is_a_target_once():
    built = [
        episode([(p, new, [0] * len(new)) for p, new in episode_turns], 0, advantage=1.0) for episode_turns in turns(0)
    ]
    batch = to_batch(built)
    assert batch.per_sequence["episode"].tolist() == [0, 1, 2, 2, 3, 3, 3]
    assert batch.tokens[batch.mask].tolist() == [
        token for episode_turns in turns(0) for _, new in episode_turns for token in new
    ]


@pytest.mark.parametrize(("layout", "objective"), each_once(["dtensor dp2", "megatron cp2"], OBJECTIVES))
def test_two_optimizer_steps_on_forked_episodes_match_the_oracle(processes, model_folder, layout, objective):
    folder, (overrides, paper) = model_folder(), OBJECTIVES[objective]
    model, start, problems = oracle.load(folder), oracle.load(folder), [turns(0), turns(20)]
    optimizer, groups, losses = torch.optim.SGD(model.parameters(), lr=RATE), [], []
    earlier = [oracle.load(model_folder(seed=seed)) for seed in (1, 2)]  # the weights change in the middle of each turn
    for problem in problems:  # a minibatch each
        ours, theirs = [], []
        for episode_turns, reward in zip(problem, REWARDS, strict=True):
            old = [logprobs.detach() for logprobs in turn_logprobs(start, episode_turns)]
            versions = zip(*(turn_logprobs(weights, episode_turns) for weights in earlier), strict=True)
            sampler = [torch.cat([first[:1], second[1:]]).detach() for first, second in versions]
            ours.append(episode([(*turn, p.tolist()) for turn, p in zip(episode_turns, sampler, strict=True)], reward))
            theirs.append(
                papers.Sample(reward, False, *map(torch.cat, (turn_logprobs(model, episode_turns), old, sampler)), None)
            )
        groups.append(Group(None, 0, ours))
        losses.append(-paper([theirs], longest=LONGEST))
        oracle.gradients(model, losses[-1])
        optimizer.step()

    job, (size, settings) = compose(GRPOJob, overrides), parse(layout, 10 if "cp2" in layout else 20)
    settings |= {"train_global_batch_size": 4, "optimizer": {"name": "SGD", "kwargs": {"lr": RATE}}}
    settings = config(folder, max_total_sequence_length=20, max_grad_norm=None, **settings)
    workers = processes(size).build(settings)
    before, batch = workers.apply(master_weights)[0], grpo.batch_of(groups, job.grpo, LONGEST)
    metrics = grpo.update(workers, settings, batch, ClippedLoss(job.loss_fn, LONGEST))

    changes = {name: after - before[name] for name, after in workers.apply(master_weights)[0].items()}
    expected = {name: param - start.get_parameter(name) for name, param in model.named_parameters()}
    assert metrics["packing/num_microbatches"] >= 8  # so the sequences of an episode were apart
    assert "tis" not in overrides[0] or 0 < metrics["train/is_oob_ratio"] < 1
    assert oracle.gradient_error(changes, expected) < TOLERANCE
    assert metrics["train/loss"] == pytest.approx(sum(losses).item() / 2, rel=TOLERANCE, abs=1e-6)
