"""The metrics that a run derives from a model's training passes and optimizer steps, whatever the algorithm."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from statistics import fmean
from typing import Any

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.policy.driver import Policy, TrainingPass
from nemo_rl.policy.worker import StepResult

type Results = Sequence[TrainingPass | StepResult]  # of one model in one step of the run, in the order of the calls


def update_metrics(results: Results, prefix: str = "train/") -> dict[str, float]:
    """The loss, the gradient norm and the learning rate. With several optimizer steps, the first two are means."""
    metrics: dict[str, float] = {}
    if passes_by_update := _passes_by_update(results):
        metrics[f"{prefix}loss"] = fmean(sum(result.loss for result in passes) for passes in passes_by_update)
    if steps := [result for result in results if isinstance(result, StepResult)]:
        metrics[f"{prefix}grad_norm"] = fmean(step.grad_norm for step in steps)
        metrics[f"{prefix}lr"] = steps[-1].lr
        metrics[f"{prefix}skipped_updates"] = sum(not math.isfinite(step.grad_norm) for step in steps)
    return metrics


def computation_metrics(driver: Policy, results: Results, seconds: float) -> dict[str, float]:
    """What the training passes computed, how well it was packed and balanced, and how fast it went in `seconds`."""
    passes = [result for result in results if isinstance(result, TrainingPass)]
    if not passes:
        return {}
    plans = [training_pass.plan for training_pass in passes]
    computed_tokens = sum(plan.computed_tokens for plan in plans)
    flops = np.array([plan.shard_flops for plan in plans])  # [passes, data shards], of a forward
    flops_per_shard = float(flops.mean(1).sum())
    flops_per_rank = flops_per_shard * flops.shape[1] / driver.workers.size
    forwards_per_pass = 2 if driver.config.lora.enabled else 3  # backward counts as two, or one with frozen weights
    rate = forwards_per_pass * flops_per_rank / seconds
    return _expert_metrics(driver, results) | {
        "train/global_valid_toks": sum(training_pass.num_targets for training_pass in passes),
        "packing/real_tokens": sum(training_pass.num_tokens for training_pass in passes),
        "packing/computed_tokens": computed_tokens,
        "packing/padding_fraction": sum(plan.padding for plan in plans) / max(computed_tokens, 1),
        "packing/num_microbatches": sum(len(plan.microbatches) for plan in plans),
        "packing/rank_imbalance": float(flops.max(1).sum()) / flops_per_shard if computed_tokens else 1.0,
        "performance/train_fp_utilization": rate / driver.capabilities.matmul_rate,
    }


def expert_load(results: Results) -> list[list[int]]:
    """How many tokens each expert of each layer got. It is empty if no expert got any."""
    loads = [result.expert_load for result in results if isinstance(result, TrainingPass)]
    arrays = [load.numpy() for load in loads if load is not None]
    return np.sum(arrays, 0).tolist() if np.any(arrays) else []


def as_numbers(metrics: Any, source: str) -> dict[str, float]:
    """Convert a loop's metrics to Python numbers. `source` opens the error message for a value that is no number."""
    if not isinstance(metrics, Mapping):
        raise UserError(f"{source} a dict of numbers by their names, not {metrics!r:.80}.")
    numbers: dict[str, float] = {}
    for name, value in metrics.items():
        is_one_element = hasattr(value, "item") and math.prod(value.shape) == 1  # a tensor, or NumPy's scalar
        number = value.item() if is_one_element else value
        if not isinstance(name, str) or name == "step" or not isinstance(number, Real):
            raise UserError(f"{source} one number under each name other than 'step', not {name!r}: {value!r:.80}.")
        numbers[name] = int(number) if isinstance(number, Integral) else float(number)
    return numbers


def _expert_metrics(driver: Policy, results: Results) -> dict[str, float]:
    metrics = {}
    relative_loads = [tokens / fmean(layer) for layer in expert_load(results) if any(layer) for tokens in layer]
    if relative_loads:
        metrics["train/expert_load_max"] = max(relative_loads)
        metrics["train/expert_load_min"] = min(relative_loads)
    if driver.config.has_auxiliary_loss:
        aux_losses = [sum(result.aux_loss for result in passes) for passes in _passes_by_update(results)]
        metrics["train/moe_aux_loss"] = fmean(aux_losses)
    return metrics


def _passes_by_update(results: Results) -> list[list[TrainingPass]]:
    """The passes whose gradients were added up for each optimizer step."""
    passes_by_update: list[list[TrainingPass]] = [[]]
    for result in results:
        if isinstance(result, TrainingPass):
            passes_by_update[-1].append(result)
        else:
            passes_by_update.append([])
    return [passes for passes in passes_by_update if passes]
