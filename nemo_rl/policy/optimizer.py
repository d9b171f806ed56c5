"""The optimizer and its learning-rate schedule, for every worker."""

import inspect
import math
import pkgutil
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from nemo_rl.errors import UserError, first_line, nearest
from nemo_rl.policy.config import OptimizerConfig, SchedulerConfig


def build_optimizer(config: OptimizerConfig, parameters: Iterable[Any]) -> Optimizer:
    kind = _optimizer_class(config.name)
    accepted = dict(list(inspect.signature(kind).parameters.items())[1:])
    if all(argument.kind is not argument.VAR_KEYWORD for argument in accepted.values()):
        for key in config.kwargs:
            if key not in accepted:
                raise UserError(
                    f"Unknown key policy.optimizer.kwargs.{key} for {config.name}. "
                    f"Did you mean policy.optimizer.kwargs.{nearest(key, accepted)}?"
                )
    kwargs: dict[str, Any] = {key: tuple(own) if isinstance(own, list) else own for key, own in config.kwargs.items()}
    if isinstance(betas := kwargs.get("betas"), tuple):  # torch refuses a 0 beside a 0.99
        kwargs["betas"] = tuple(map(float, betas))
    if kind in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in kwargs:
        kwargs.setdefault("fused", True)
    return kind(parameters, **kwargs)


def check_optimizer(config: OptimizerConfig) -> int:
    """Find a bad name or argument before any model is loaded, by taking a step on a matrix and a vector.

    Returns how many values the optimizer keeps for each weight.
    """
    parameters = [torch.nn.Parameter(torch.ones(shape)) for shape in ((2, 2), (2,))]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    try:
        (optimizer := build_optimizer(config, parameters)).step()
        return sum(torch.is_tensor(own) and own.shape == (2, 2) for own in optimizer.state[parameters[0]].values())
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{config.name} refuses policy.optimizer.kwargs={config.kwargs} ({first_line(error)}). "
            "Correct them, or choose another policy.optimizer.name."
        ) from error


def clip(gradients: list[torch.Tensor], norm: float, limit: float | None) -> bool:
    """Scale the gradients in place if `norm`, the whole model's, is over `limit`. Return whether it is finite."""
    if gradients and limit is not None and limit < norm < math.inf:
        torch._foreach_mul_(gradients, limit / norm)
    return math.isfinite(norm)


def lr_factor(config: SchedulerConfig, step: int, total_steps: int) -> float:
    """The factor on the configured learning rate at optimizer step `step`, counted from 0.

    By default no step gets a rate of zero: warm-up ends at the full rate, and decay would reach its floor one step
    after the last.
    """
    if step < config.warmup_steps and (start := config.warmup_start_ratio) is not None:
        return start + (1 - start) * step / config.warmup_steps
    if step < config.warmup_steps:
        return (step + 1) / config.warmup_steps
    if config.name in (None, "constant"):
        return 1.0
    progress = min(
        1.0, (step - config.warmup_steps) / (config.decay_steps or max(1, total_steps - config.warmup_steps))
    )
    left = 1 - progress if config.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left


def _optimizer_class(name: str) -> type[Optimizer]:
    try:
        kind = pkgutil.resolve_name(name if "." in name else f"torch.optim.{name}")
    except (ImportError, AttributeError, ValueError):
        kind = None
    if isinstance(kind, type) and issubclass(kind, Optimizer):
        return kind
    known = [f"torch.optim.{name}" for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
    raise UserError(
        f"policy.optimizer.name={name} is not an importable optimizer class. Did you mean {nearest(name, known)}?"
    )
