"""The whole config of a job, and its validation. Each section's class stands beside its component."""

from nemo_rl.config.dataset_jobs import DPOJob, ExampleJob, PairJob, RMJob, SFTJob
from nemo_rl.config.job import Job
from nemo_rl.config.rollout_jobs import DistillationJob, GRPOJob, RolloutJob
from nemo_rl.config.validation import ALGORITHMS, keys, validate

__all__ = [
    "ALGORITHMS", "DPOJob", "DistillationJob", "ExampleJob", "GRPOJob", "Job", "PairJob", "RMJob", "RolloutJob",
    "SFTJob", "keys", "validate",
]  # fmt: skip
