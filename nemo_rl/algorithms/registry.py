"""The built-in algorithms by the name of their command."""

import nemo_rl
from nemo_rl.algorithms.distillation import DistillationJob
from nemo_rl.algorithms.dpo import DPOJob
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.ppo import PPOJob
from nemo_rl.algorithms.rm import RMJob
from nemo_rl.algorithms.sft import SFTJob

ALGORITHMS: dict[str, type[nemo_rl.Job]] = {
    job.algorithm: job for job in (GRPOJob, PPOJob, SFTJob, DPOJob, RMJob, DistillationJob)
}
