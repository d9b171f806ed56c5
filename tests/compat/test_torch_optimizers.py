import torch

from nemo_rl.compat import torch_optimizers


def test_a_fused_optimizer_divides_the_gradient():
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.full((1,), 6.0)
    optimizer = torch.optim.SGD([weight], lr=1.0, fused=True)
    assert torch_optimizers.can_divide_gradients(optimizer)
    torch_optimizers.set_gradient_divisor(optimizer, torch.tensor(3.0))
    optimizer.step()
    assert weight.item() == -2
