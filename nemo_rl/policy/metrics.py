"""The metrics of a step's updates, whatever the algorithm."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from nemo_rl.batch import Batch
from nemo_rl.policy.driver import Policy, TrainingPass
from nemo_rl.policy.protocol import StepResult


def expert_load(passes: Sequence[TrainingPass]) -> list[list[int]]:
    """The tokens that each expert of each layer got; nothing if no expert got any."""
    loads = [done.expert_load.numpy() for done in passes if done.expert_load is not None]
    return np.sum(loads, 0).tolist() if np.any(loads) else []


def training_metrics(
    policy: Policy, batch: Batch, passes: Sequence[TrainingPass], steps: Sequence[StepResult], seconds: float
) -> dict[str, float]:
    """`batch` is everything that the step trained on, skipped sequences included."""
    plans = [done.plan for done in passes]
    computed = sum(plan.computed_tokens for plan in plans)
    flops = np.array([plan.shard_flops for plan in plans])  # [optimizer steps, shards]
    per_shard = float(flops.mean(1).sum())
    per_rank = per_shard * flops.shape[1] / policy.workers.size
    has_aux_loss = policy.config.has_auxiliary_loss
    shares = [own / fmean(layer) for layer in expert_load(passes) if any(layer) for own in layer]
    return {
        **({"train/expert_load_max": max(shares), "train/expert_load_min": min(shares)} if shares else {}),
        **({"train/moe_aux_loss": fmean(done.aux_loss for done in passes)} if has_aux_loss else {}),
        "train/loss": fmean(done.loss for done in passes),
        "train/grad_norm": fmean(step.grad_norm for step in steps),
        "train/lr": steps[-1].lr,
        "train/skipped_updates": sum(not math.isfinite(step.grad_norm) for step in steps),
        "train/global_valid_toks": batch.num_targets,
        "packing/real_tokens": len(batch.tokens),
        "packing/computed_tokens": computed,
        "packing/padding_fraction": sum(plan.padding for plan in plans) / max(computed, 1),
        "packing/num_microbatches": sum(len(plan.microbatches) for plan in plans),
        "packing/rank_imbalance": float(flops.max(1).sum()) / per_shard if computed else 1.0,
        # Backward counts as two forwards, or as one where the weights are frozen.
        "performance/train_fp_utilization": (
            (2 if policy.config.lora.enabled else 3) * per_rank / (seconds * policy.capabilities.matmul_rate)
        ),
    }
