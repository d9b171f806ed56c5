"""Users' losses through the public API, against plain transformers on one sequence at a time."""

import pytest
import torch

import nemo_rl
from tests.support import oracle, tiny
from tests.support.ranks import take_gradients
from tests.support.training import TOLERANCE

LAYOUTS = ["local", "megatron pp2"]
LAYOUTS += [pytest.param(name, marks=pytest.mark.slow) for name in ("dtensor dp3", "dtensor cp2", "megatron tp2 sp")]
# Three prompts with two completions each. A microbatch of 24 tokens cannot hold the two longest pairs.
SEQUENCES = [tiny.tokens(7, index // 2) + tiny.tokens(3 + 2 * index, 10 + index) for index in range(6)]
MASKS = [[0] * 7 + [1] * (len(sequence) - 7) for sequence in SEQUENCES]
SCALES = [1.5, -0.5, 0.0, 2.0, -1.0, 0.7]


@pytest.fixture
def batch():
    batch = nemo_rl.Batch.from_sequences(SEQUENCES, MASKS)
    return batch.with_sequences(scale=SCALES).with_targets(scale=batch.spread(SCALES))


def check(policy, results, expected_loss):
    """`expected_loss` takes the oracle's logprobs of each sequence."""
    model = oracle.load(policy.config.model_name)
    logprobs = oracle.all_logprobs(model, SEQUENCES, MASKS)
    expected = expected_loss(logprobs)
    assert oracle.error(sum(result.loss for result in results), expected) < TOLERANCE
    assert oracle.error(torch.cat([result.outputs["logprobs"] for result in results]), torch.cat(logprobs)) < TOLERANCE
    gradients = policy.driver.workers.apply(take_gradients)[0]
    assert oracle.gradient_error(gradients, oracle.gradients(model, expected)) < TOLERANCE


def focal(logprobs, batch):
    return -batch.per_target["scale"] * (1 - logprobs.exp()) ** 2 * logprobs


def focal_by_sequence(logprobs):
    return [-scale * (1 - row.exp()) ** 2 * row for scale, row in zip(SCALES, logprobs, strict=True)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_per_target_loss_matches_the_oracle(connect, batch, layout):
    policy = connect(layout).policy
    result = policy.forward_backward(batch, focal)
    assert len(result.plan.microbatches) > 1 and any(any(part.shared) for part in result.plan.microbatches)
    check(policy, [result], lambda logprobs: torch.cat(focal_by_sequence(logprobs)).mean())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loss_that_couples_all_sequences_matches_the_oracle(connect, batch, layout):
    def listwise(logprobs, batch):
        return -(batch.sequence_means(logprobs).log_softmax(0) * batch.per_sequence["scale"].softmax(0)).sum()

    def expected(logprobs):
        return -(torch.stack([row.mean() for row in logprobs]).log_softmax(0) * torch.tensor(SCALES).softmax(0)).sum()

    policy = connect(layout).policy
    check(policy, [policy.forward_backward_custom(batch, listwise)], expected)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_loss_gets_whole_episodes_though_the_plan_splits_some(connect, batch, layout):
    def spread_within_episode(logprobs, batch):
        return batch.per_target["scale"] * (logprobs - batch.episode_means(logprobs)) ** 2

    def expected(logprobs):
        means = [torch.cat(logprobs[index // 2 * 2 :][:2]).mean() for index in range(6)]
        values = torch.cat([s * (row - mean) ** 2 for s, row, mean in zip(SCALES, logprobs, means, strict=True)])
        return (values * weights).sum()

    weights = torch.arange(batch.num_targets) % 3 / 10  # a target of weight 0 still moves its episode's mean
    policy = connect(layout).policy
    batch = batch.with_sequences(episode=[-1, -1, 7, 7, 3, 3])
    result = policy.forward_backward(batch, spread_within_episode, weights, whole_episodes=True)
    assert not any({4, 5} <= set(part.sequences) for part in result.plan.microbatches)
    check(policy, [result], expected)


@pytest.mark.parametrize(
    ("reduction", "reduce"),
    [
        ("sum", lambda rows: torch.cat(rows).sum()),
        ("sequence_mean", lambda rows: torch.stack([row.mean() for row in rows]).mean()),
        ("sequence_sum", lambda rows: torch.stack([row.sum() for row in rows]).mean()),
    ],
)
def test_each_reduction_matches_the_oracle(connect, batch, reduction, reduce):
    policy = connect().policy
    result = policy.forward_backward(batch, focal, reduction)
    check(policy, [result], lambda logprobs: reduce(focal_by_sequence(logprobs)))


def test_a_custom_loss_may_use_further_outputs_and_parameters_of_the_callers(connect, batch):
    temperature = torch.tensor(2.0, requires_grad=True)
    policy = connect().policy
    entropy = policy.forward(batch, ["entropy"])["entropy"]
    result = policy.forward_backward_custom(
        batch, lambda logprobs, batch: temperature * batch.per_target["entropy"].var(), outputs=["entropy"]
    )
    assert result.loss == pytest.approx(2 * entropy.var().item(), rel=TOLERANCE)
    assert temperature.grad == pytest.approx(entropy.var().item(), rel=TOLERANCE)

    model = oracle.load(policy.config.model_name)
    logits = torch.cat([model(torch.tensor([sequence])).logits[0, 6:-1] for sequence in SEQUENCES])
    expected = oracle.gradients(model, 2 * torch.distributions.Categorical(logits=logits).entropy().var())
    assert oracle.gradient_error(policy.driver.workers.apply(take_gradients)[0], expected) < TOLERANCE


def scalar(logprobs, batch):
    return logprobs.mean()


def missing_column(logprobs, batch):
    return logprobs * batch.per_target["advantage"]


def detached(logprobs, batch):
    return logprobs.detach()


def fails_on_one_sequence(logprobs, batch):
    assert -1.0 not in batch.per_sequence["scale"], "no negative ones"
    return logprobs


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_wrong_loss_is_refused_and_costs_no_earlier_gradient(connect, batch, layout):
    policy = connect(layout).policy
    first = policy.forward_backward(batch.select([0, 1, 2]), focal, "sum")
    for loss, message in [(scalar, "shape"), (missing_column, "KeyError: 'advantage'"), (detached, "no gradient")]:
        with pytest.raises(nemo_rl.UserError, match=message):
            policy.forward_backward(batch, loss)
    for loss, message in [(focal, "one scalar"), (missing_column, "KeyError"), (lambda p, _: p.sum().item(), "scalar")]:
        with pytest.raises(nemo_rl.UserError, match=message):
            policy.forward_backward_custom(batch, loss)
    second = policy.forward_backward(batch.select([3, 4, 5]), focal, "sum")
    check(policy, [first, second], lambda logprobs: torch.cat(focal_by_sequence(logprobs)).sum())


@pytest.mark.parametrize("layout", LAYOUTS[1:3])
def test_a_loss_that_fails_on_a_part_of_the_batch_leaves_no_partial_gradient(connect, batch, layout):
    policy = connect(layout).policy
    policy.forward_backward(batch, focal)
    with pytest.raises(nemo_rl.UserError, match=r"(?s)no negative ones.*earlier passes.*dropped"):
        policy.forward_backward(batch, fails_on_one_sequence)
    result = policy.forward_backward(batch, focal)
    check(policy, [result], lambda logprobs: torch.cat(focal_by_sequence(logprobs)).mean())


@pytest.mark.parametrize("has_earlier_gradient", [False, True])
def test_an_interrupted_pass_leaves_no_partial_gradient(connect, batch, has_earlier_gradient):
    def interrupted(logprobs, batch):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return focal(logprobs, batch)

    policy, calls = connect().policy, []
    if has_earlier_gradient:
        policy.forward_backward(batch, focal)
    with pytest.raises(KeyboardInterrupt):
        policy.forward_backward(batch, interrupted)
    if has_earlier_gradient:
        with pytest.raises(nemo_rl.UserError, match="has been dropped"):
            policy.optim_step()
    result = policy.forward_backward(batch, focal)
    check(policy, [result], lambda logprobs: torch.cat(focal_by_sequence(logprobs)).mean())


def test_splitting_an_episode_with_weights_of_zero_changes_no_auxiliary_loss(connect, model_folder, batch):
    batch, results = batch.with_sequences(episode=[0, 0, 1, 1, 2, 2]), []
    for budget in (256, 24):
        balancing = {"enabled": True, "moe_aux_loss_coeff": 0.1}
        policy = connect("megatron", model_folder("qwen3_moe"), budget, megatron_cfg=balancing).policy
        weights = torch.arange(batch.num_targets) % 2 / 10
        aux_loss = policy.forward_backward(batch, focal, weights, whole_episodes=True).aux_loss
        results.append([aux_loss, policy.optim_step().grad_norm])
    assert results[1] == pytest.approx(results[0], rel=TOLERANCE)
