"""Exact gradients of losses that compare sequences, even across microbatches or ranks.

It takes two passes. A forward pass brings the outputs to the driver, which evaluates the loss and its gradient with
respect to them. In the training pass, the workers then get a linear loss with that very gradient. By the chain rule,
the gradient of the weights is the same as if the loss had run on one device.
"""

from bdb import BdbQuit
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.batch import EPISODE, LOSS_WEIGHT, Batch, Loss
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.packing.plan import Plan
from nemo_rl.policy.driver import NO_GRADIENT, Policy, TrainingPass

# The per-target columns of a linear loss. A space keeps their names apart from those of users' columns.
_VALUE = "linear loss"
_GRADIENT = "gradient of {}"
# It stands in for a loss weight of 0, which a gradient cannot be divided by. A power of two divides exactly, and this
# one adds nothing to a mixture's auxiliary loss, which is scaled by the weights too.
_NEGLIGIBLE_WEIGHT = 2.0**-60
_SPLIT = -1  # replaces a sequence's episode number if that episode is split over microbatches


def train_on_whole_batch(driver: Policy, batch: Batch, spec: OutputSpec, loss: Loss) -> TrainingPass:
    """Accumulate the gradient of a scalar `loss` of the whole batch. The batch's loss weights must not be zero."""
    outputs = _forward_as_leaves(driver, batch, spec)
    with torch.enable_grad():
        total = _call(loss, outputs, batch)
        if not isinstance(total, Tensor) or total.numel() != 1 or not total.is_floating_point():
            raise UserError(
                f"The loss of forward_backward_custom must return one scalar tensor, but returned {_described(total)}. "
                "Take its sum or its mean."
            )
        _backward(total, outputs)
    weights = batch.per_target[LOSS_WEIGHT]
    columns = _linear_columns(torch.zeros_like(weights), outputs, weights)
    result = driver.forward_backward(batch.with_targets(**columns), spec.sampling, linear_loss, spec.names)
    return replace(result, loss=total.item())


def train_on_whole_episodes(
    driver: Policy, batch: Batch, spec: OutputSpec, loss: Loss, workers_loss: Loss
) -> TrainingPass:
    """Accumulate the gradient of a per-target `loss` that needs each episode's sequences together.

    The sequences of an episode share a prefix, so the planner mostly puts them in one microbatch anyway. Only the
    episodes that it splits take the two passes. `workers_loss` is `loss` in the form that reaches the workers.
    """
    for_plan = partial(_with_split_episodes_linearised, driver, batch, spec, loss)
    return driver.forward_backward(batch, spec.sampling, _LinearWhereSplit(workers_loss), spec.names, for_plan)


def linear_loss(first_output: Tensor, batch: Batch) -> Tensor:
    """A loss that reads its values, and its gradient with respect to each output, from the batch's columns."""
    values = batch.per_target[_VALUE]
    for name, output in batch.per_target.items():
        if (gradient := batch.per_target.get(_GRADIENT.format(name))) is not None:
            zero_with_gradient = gradient * (output - output.detach())
            values = values + (zero_with_gradient if output.ndim == 1 else zero_with_gradient.sum(1))
    return values


@dataclass(frozen=True)
class _LinearWhereSplit:
    """Runs in the workers. It calls `loss` on a microbatch's whole episodes, and `linear_loss` on the rest."""

    loss: Loss

    def __call__(self, first_output: Tensor, batch: Batch) -> Tensor:
        if _VALUE not in batch.per_target:  # the plan has split no episode
            return self.loss(first_output, batch)
        values = linear_loss(first_output, batch)
        whole = (batch.per_sequence[EPISODE] != _SPLIT).nonzero()[:, 0].tolist()
        if not whole:
            return values
        targets = upload(batch.target_indices(whole), first_output.device)
        losses = self.loss(first_output[targets], batch.select(whole))
        _check_per_target(losses, len(targets))
        return values.index_add(0, targets, losses.to(values.dtype))


def _with_split_episodes_linearised(driver: Policy, batch: Batch, spec: OutputSpec, loss: Loss, plan: Plan) -> Batch:
    """Add the columns of a linear loss for the episodes that `plan` splits. They are zero for all other targets."""
    episodes = batch.episodes.tolist()
    microbatches_of_episode = defaultdict[int, set[int]](set)
    for index, microbatch in enumerate(plan.microbatches):
        for sequence in microbatch.sequences:
            microbatches_of_episode[episodes[sequence]].add(index)
    split = [sequence for sequence, episode in enumerate(episodes) if len(microbatches_of_episode[episode]) > 1]
    if not split:
        return batch

    part = batch.select(split)
    weights = part.per_target[LOSS_WEIGHT]
    outputs = _forward_as_leaves(driver, part, spec)
    with torch.enable_grad():
        losses = _call(loss, outputs, part)
        _check_per_target(losses, part.num_targets)
        _backward((losses * weights).sum(), outputs)
    # A target of weight zero can still have a gradient, through the losses of the others.
    usable_weights = torch.where(weights == 0, _NEGLIGIBLE_WEIGHT, weights)
    part_columns = _linear_columns(losses.detach() * weights, outputs, usable_weights)

    targets = batch.target_indices(split)
    columns = {LOSS_WEIGHT: batch.per_target[LOSS_WEIGHT].index_copy(0, targets, usable_weights)}
    for name, column in part_columns.items():
        columns[name] = column.new_zeros(batch.num_targets, *column.shape[1:]).index_copy(0, targets, column)
    marked_episodes = batch.episodes.index_fill(0, torch.tensor(split), _SPLIT)
    return batch.with_targets(**columns).with_sequences(**{EPISODE: marked_episodes})


def _forward_as_leaves(driver: Policy, batch: Batch, spec: OutputSpec) -> dict[str, Tensor]:
    """The outputs of a forward pass, as leaf tensors that collect a gradient."""
    outputs = driver.forward(batch, spec.sampling, spec.names)
    return {name: output.requires_grad_() for name, output in outputs.items()}


def _call(loss: Loss, outputs: Mapping[str, Tensor], batch: Batch) -> Tensor:
    copies = {name: output.clone() for name, output in outputs.items()}  # a loss may change its arguments in place
    try:
        return loss(next(iter(copies.values())), batch.with_targets(**copies))
    except (UserError, BdbQuit):  # BdbQuit comes from quitting the debugger
        raise
    except Exception as error:
        raise UserError(f"The loss raised {first_line(error)}") from error


def _backward(total: Tensor, outputs: Mapping[str, Tensor]) -> None:
    """Backpropagate to `outputs`, and to any of the caller's parameters in the loss. A constant zero is allowed."""
    try:
        if total.requires_grad:
            total.backward()
    except RuntimeError as error:
        raise UserError(f"The loss's backward raised {first_line(error)}") from error
    if total.item() != 0 and all(output.grad is None for output in outputs.values()):
        raise UserError(NO_GRADIENT)


def _linear_columns(weighted_values: Tensor, outputs: Mapping[str, Tensor], weights: Tensor) -> dict[str, Tensor]:
    """The columns of `linear_loss`. They are divided by the loss weights, which the workers multiply by again."""
    columns = {_VALUE: weighted_values.float() / weights}
    for name, output in outputs.items():
        if output.grad is not None:
            columns[_GRADIENT.format(name)] = output.grad / (weights if output.ndim == 1 else weights[:, None])
    return columns


def _check_per_target(losses: object, num_targets: int) -> None:
    if not isinstance(losses, Tensor) or losses.shape != (num_targets,) or not losses.is_floating_point():
        raise UserError(
            f"The loss must return a tensor with one value for each target, of shape ({num_targets},) here, but "
            f"returned {_described(losses)}. Do not take a sum or a mean; the argument reduction does that."
        )


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return f"{value!r:.80}"
