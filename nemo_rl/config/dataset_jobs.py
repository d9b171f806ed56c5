"""The jobs that train on their rows as they are: SFT, DPO and reward models."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from nemo_rl.algorithms.config import DPOConfig, LoopConfig, SFTConfig
from nemo_rl.config.job import DEFAULT_MODEL, Job
from nemo_rl.data import arithmetic
from nemo_rl.data.config import PairDataConfig, SFTDataConfig
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.roles import RewardModelConfig

DEFAULT_BATCH = 32


class DatasetJob(Job):
    built_in_steps: ClassVar[int]

    policy: PolicyConfig = PolicyConfig(model_name=DEFAULT_MODEL)

    @property
    def loop(self) -> LoopConfig:
        loop = super().loop
        if self._on_built_in_data and not (loop.max_num_steps or loop.max_num_epochs):
            return loop.model_copy(update={"max_num_steps": self.built_in_steps})
        return loop

    @property
    def rows_per_step(self) -> int:
        return self.policy.train_global_batch_size or DEFAULT_BATCH

    def resolved(self) -> dict[str, Any]:
        values = self.model_dump()
        values["policy"]["train_global_batch_size"] = self.rows_per_step
        return values

    @model_validator(mode="after")
    def _has_no_sampler_to_replay(self) -> Self:
        if self.policy.router_replay.enabled:
            raise ValueError(
                f"policy.router_replay.enabled would be ignored, because {self.title} samples nothing; remove it"
            )
        return self


class ExampleJob(DatasetJob):
    """Its section is an `SFTConfig`, which says what the targets are."""

    built_in_steps = arithmetic.SFT_STEPS
    ranking_metrics: ClassVar[dict[str, bool]] = {"validation/val_loss": False, "train/loss": False}

    data: SFTDataConfig = SFTDataConfig()


class SFTJob(ExampleJob):
    algorithm, title = "sft", "SFT"

    sft: SFTConfig = SFTConfig()


class PairJob(DatasetJob):
    built_in_steps = arithmetic.PAIR_STEPS
    ranking_metrics: ClassVar[dict[str, bool]] = {
        "validation/loss": False,
        "validation/accuracy": True,
        "train/loss": False,
    }

    data: PairDataConfig = PairDataConfig()


class DPOJob(PairJob):
    algorithm, title = "dpo", "DPO"

    dpo: DPOConfig = DPOConfig()

    def resolved(self) -> dict[str, Any]:
        values = super().resolved()
        values["dpo"]["preference_average_log_probs"] = self.dpo.averages
        return values


class RMJob(PairJob):
    algorithm, title = "rm", "RM"

    rm: LoopConfig = LoopConfig()
    policy: RewardModelConfig = RewardModelConfig(model_name=DEFAULT_MODEL)
