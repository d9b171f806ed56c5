"""`train/clip_fraction`. A target is clipped if its gradient is not that of the unclipped loss."""

import pytest
import torch

from nemo_rl import Batch
from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.algorithms.losses import ClippedLoss


@pytest.mark.parametrize(("keys", "clipped"), [({}, 3), ({"ratio_clip_c": 3}, 4), ({"use_cispo": True}, 6)])
def test_it_counts_the_targets_whose_gradient_a_bound_has_changed(keys, clipped):
    ratios = torch.tensor([0.5, 0.9, 1.1, 1.5, 4.0]).repeat(3)
    advantages = torch.tensor([1.0, -1.0, 0.0]).repeat_interleave(5)
    old = torch.full((15,), -3.0)
    logprobs = (old + ratios.log()).requires_grad_()
    batch = Batch.from_sequences([list(range(16))], [[False] + [True] * 15])
    batch = batch.with_targets(advantage=advantages, old_logprobs=old, generation_logprobs=old)
    loss = ClippedLoss(LossConfig(**keys))

    loss(logprobs, batch).sum().backward()
    assert (~torch.isclose(logprobs.grad, -ratios * advantages)).sum() == clipped
    trained = [batch.with_targets(logprobs=logprobs.detach())]
    assert loss.metrics(trained)["train/clip_fraction"] == clipped / 15
    assert loss.metrics(trained, num_targets=20)["train/clip_fraction"] == clipped / 20
