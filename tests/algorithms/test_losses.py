import math

import pytest
import torch

from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.algorithms.losses import ClippedLoss
from nemo_rl.batch import Batch, with_weights
from nemo_rl.nn.head import Head
from nemo_rl.nn.outputs import OutputSpec
from tests.support import oracle
from tests.support.batches import strangers


@pytest.mark.parametrize("per_token", [True, False])
@pytest.mark.parametrize("beta", [0, 0.1])
def test_the_loss_and_its_gradient_follow_the_paper(per_token, beta):
    torch.manual_seed(0)
    counts, advantages = [9, 1, 0, 14], [1.5, -0.5, 2.0, -1.0]
    new = torch.randn(24, requires_grad=True)
    old, reference = new.detach() + 0.4 * torch.randn(2, 24)
    batch = with_weights(strangers(*counts), "token_mean" if per_token else "sequence_mean")
    batch = batch.with_targets(
        advantage=batch.spread(torch.tensor(advantages)), old_logprobs=old, reference_logprobs=reference
    )
    loss = ClippedLoss(LossConfig(reference_policy_kl_penalty=beta, ratio_clip_min=0.1, ratio_clip_max=0.3))
    actual = (loss(new, batch) * batch.per_target["loss_weight"]).sum()
    expected = oracle.grpo_loss(
        new.split(counts), old.split(counts), advantages, reference.split(counts), beta, 0.1, 0.3, per_token
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, new), torch.autograd.grad(expected, new))


def test_extreme_log_ratios_give_finite_gradients():
    logprobs = torch.tensor([-201.0, -1.0, -201.0, -1.0], requires_grad=True)
    other = torch.tensor([-1.0, -201.0, -1.0, -201.0])
    batch = strangers(4).with_targets(
        advantage=torch.tensor([1.0, 1.0, -1.0, -1.0]), old_logprobs=other, reference_logprobs=other
    )
    total = ClippedLoss(LossConfig(reference_policy_kl_penalty=0.1))(logprobs, batch).sum()
    assert total.isfinite()
    assert torch.autograd.grad(total, logprobs)[0].isfinite().all()


def test_a_nan_at_a_masked_position_has_no_effect():
    def gradients(masked_value):
        torch.manual_seed(0)
        hidden, weight = torch.randn(4, 8), torch.randn(10, 8, requires_grad=True)
        hidden[1] = masked_value
        batch = Batch.from_sequences([[1, 2, 3, 4, 5]], [[0, 1, 0, 1, 1]]).with_targets(advantage=torch.ones(3))
        sources, labels = torch.tensor([0, 2, 3]), batch.tokens[batch.mask]
        logprobs = Head(weight).outputs(hidden.requires_grad_(), sources, labels[:, None], OutputSpec())["logprobs"]
        return torch.autograd.grad(ClippedLoss(LossConfig())(logprobs, batch).sum(), [hidden, weight])

    torch.testing.assert_close(gradients(math.nan), gradients(0.0), rtol=0, atol=0)


def test_only_a_kl_term_gives_a_gradient_without_an_advantage():
    batch = strangers(2, 2, 0).with_targets(advantage=torch.tensor([0.0, 0.0, 1.0, -1.0]))
    assert ClippedLoss(LossConfig()).sequences_with_gradient(batch) == [1]
    assert ClippedLoss(LossConfig(reference_policy_kl_penalty=1)).sequences_with_gradient(batch) == [0, 1]


def test_a_token_past_the_clamp_of_the_kl_has_no_gradient():
    logprobs = torch.tensor([-1.0, -6.0], requires_grad=True)
    batch = strangers(2).with_targets(advantage=torch.zeros(2), reference_logprobs=torch.zeros(2))
    losses = ClippedLoss(LossConfig(reference_policy_kl_penalty=1, kl_output_clamp_value=10))(logprobs, batch)
    assert losses.tolist() == pytest.approx([math.e - 2, 10])
    assert torch.autograd.grad(losses.sum(), logprobs)[0].tolist() == pytest.approx([1 - math.e, 0])
