"""Reaching into torch's fused optimizers (2.11 to 2.14), for the gradient clipping of `policy/optimizer.py`."""

from torch import Tensor
from torch.optim import Optimizer


def can_divide_gradients(optimizer: Optimizer) -> bool:
    """Whether `set_gradient_divisor` works. torch's fused optimizers offer it, for `torch.amp.GradScaler`."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def set_gradient_divisor(optimizer: Optimizer, divisor: Tensor | None) -> None:
    """Have a fused optimizer divide the gradients by a scalar inside its step. None turns that off."""
    vars(optimizer)["grad_scale"] = divisor
