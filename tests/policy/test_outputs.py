"""A pass returns the outputs that it was asked for, by name, in the batch's order."""

import pytest
import torch

from nemo_rl.batch import Batch
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny
from tests.support.layouts import parse
from tests.support.ranks import take_gradients
from tests.support.training import TEMPERATURE, TOLERANCE, config

SAMPLING = Sampling(TEMPERATURE)


def entropy_loss(logprobs, batch):
    return batch.per_target["entropy"]


def check(policy, sequences, masks):
    model = oracle.load(policy.config.model_name)
    rows = [
        model(torch.tensor([s])).logits[0, :-1][torch.tensor(m[1:]) > 0] for s, m in zip(sequences, masks, strict=True)
    ]
    distribution = torch.distributions.Categorical(logits=torch.cat(rows) / TEMPERATURE)
    batch = Batch.from_sequences(sequences, masks)
    batch = batch.with_targets(loss_weight=torch.ones(batch.num_targets))
    expected = {"entropy": distribution.entropy(), "logprobs": distribution.log_prob(batch.tokens[batch.mask])}

    done = policy.forward_backward(batch, SAMPLING, entropy_loss, ("entropy",))
    gradients = oracle.gradients(model, expected["entropy"].sum())
    assert oracle.gradient_error(policy.workers.apply(take_gradients)[0], gradients) < TOLERANCE
    asked = [(names, policy.forward(batch, SAMPLING, names)) for names in (["entropy"], ["entropy", "logprobs"])]
    for names, outputs in [*asked, (["logprobs", "entropy"], done.outputs)]:
        assert list(outputs) == names
        for name, values in outputs.items():
            assert values.shape == (batch.num_targets,) and oracle.error(values, expected[name]) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [f"{worker} {axis}2" for worker in ("dtensor", "megatron") for axis in ("dp", "cp", "tp")] + ["megatron pp2"],
)
def test_outputs_match_the_oracle_also_where_a_rank_has_no_targets(two_ranks, model_folder, layout):
    settings = config(model_folder(vocab_size=50), **parse(layout, 32)[1])
    policy = Policy(two_ranks.build(settings), settings)
    check(policy, *tiny.conversations())
    check(policy, [tiny.tokens(10, 0)], [[0] * 9 + [1]])


@pytest.fixture
def policy(one_rank, model_folder):
    settings = config(model_folder())
    return Policy(one_rank.build(settings), settings)


def test_a_batch_without_targets_has_each_output_empty(policy):
    outputs = policy.forward(Batch.from_sequences([[1, 2]], [[0, 0]]), SAMPLING, ("logprobs", "entropy"))
    assert {name: values.shape for name, values in outputs.items()} == {"logprobs": (0,), "entropy": (0,)}


def test_an_unknown_output_is_refused(policy):
    batch = Batch.from_sequences(*tiny.conversations())
    for names in (("logprobs", "entropies"), (), "entropy"):
        with pytest.raises(ValueError, match="one or more of the outputs"):
            policy.forward(batch, SAMPLING, names)
    with pytest.raises(ValueError, match="entropies"):
        policy.forward_backward(batch, SAMPLING, entropy_loss, ("entropies",))
