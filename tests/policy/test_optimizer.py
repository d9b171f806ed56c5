import pytest
import torch

from nemo_rl.errors import UserError
from nemo_rl.policy.config import OptimizerConfig, SchedulerConfig
from nemo_rl.policy.optimizer import build_optimizer, check_optimizer, lr_factor


def test_arguments_reach_the_optimizer():
    config = OptimizerConfig(name="AdamW", kwargs={"lr": 0.5, "betas": [0, 0.9], "weight_decay": 0})
    optimizer = build_optimizer(config, [torch.nn.Parameter(torch.ones(1))])
    assert isinstance(optimizer, torch.optim.AdamW)
    assert [optimizer.defaults[key] for key in ("lr", "betas", "weight_decay")] == [0.5, (0, 0.9), 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "torch.optim.AdamWW"}, "Did you mean torch.optim.AdamW"),
        ({"name": "os.system"}, "not an importable optimizer"),
        ({"kwargs": {"weight_decy": 0.1}}, "Did you mean policy.optimizer.kwargs.weight_decay"),
        ({"kwargs": {"lr": -1}}, "Invalid learning rate"),
        ({"kwargs": {"lr": "fast"}}, "refuses policy.optimizer.kwargs"),
        ({"name": "LBFGS"}, "refuses"),
    ],
)
def test_a_bad_optimizer_is_refused_with_the_remedy(settings, message):
    with pytest.raises(UserError, match=message):
        check_optimizer(OptimizerConfig(**settings))


def test_cosine_decay_matches_torch():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10, eta_min=0.1)
    for step in range(10):
        factor = lr_factor(SchedulerConfig(name="cosine", min_lr_ratio=0.1), step, 10)
        assert factor == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
