"""What the jobs of all algorithms have."""

from abc import abstractmethod
from collections.abc import Sequence
from math import lcm
from typing import Any, ClassVar, Self

from pydantic import model_validator

from nemo_rl.algorithms.config import LoopConfig
from nemo_rl.base.section import Section
from nemo_rl.checkpoint.config import CheckpointingConfig
from nemo_rl.data.config import ARITHMETIC, DataConfig
from nemo_rl.errors import UserError
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.tracking.config import LoggerConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Job(Section):
    algorithm: ClassVar[str]  # the name of its section
    title: ClassVar[str]  # and its name in a sentence
    # What checkpoints can be ranked by, the default first, and whether higher is better.
    ranking_metrics: ClassVar[dict[str, bool]]

    policy: PolicyConfig
    data: DataConfig
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()
    dry_run: bool = False

    @property
    def loop(self) -> LoopConfig:
        return getattr(self, self.algorithm)

    @property
    def _on_built_in_data(self) -> bool:
        return not self.data.train.data_path and self.data.train.dataset_name == ARITHMETIC

    @property
    @abstractmethod
    def rows_per_step(self) -> int: ...

    def optimizer_steps(self, rows: int) -> int:
        """In a step on so many rows."""
        return 1

    @property
    def ranking(self) -> CheckpointingConfig:
        """`checkpointing`, with its metric and direction filled in."""
        name = self.checkpointing.metric_name or next(iter(self.ranking_metrics))
        given = self.checkpointing.higher_is_better
        higher = self.ranking_metrics[name] if given is None else given
        return self.checkpointing.model_copy(update={"metric_name": name, "higher_is_better": higher})

    @property
    def models(self) -> dict[str, PolicyConfig]:
        """By section. Each is laid out over all of the policy's ranks, in its own way."""
        return {"policy": self.policy}

    @property
    def fewest_ranks(self) -> int:
        return lcm(*(model.parallelism.fewest_ranks for model in self.models.values()))

    def check_ranks(self, ranks: int) -> None:
        for section, model in self.models.items():
            parallel = model.parallelism
            if ranks % parallel.fewest_ranks:
                sizes = [
                    f"{key.replace('policy', section)}={getattr(parallel, axis)}"
                    for axis, key in model.parallel_keys.items()
                    if getattr(parallel, axis) > 1
                ]
                raise UserError(
                    f"With {' and '.join(sizes)}, the number of ranks must be a multiple of {parallel.fewest_ranks}, "
                    f"but is {ranks}. Change those, or cluster.num_nodes and cluster.gpus_per_node, or "
                    "cluster.cpu_workers."
                )

    def check_nodes(self, ranks_by_node: Sequence[int]) -> None:
        """Ranks are numbered node by node, and those of a tensor-parallel group are neighbours."""
        for section, model in self.models.items():
            size, key = model.parallelism.tensor, model.parallel_keys["tensor"].replace("policy", section)
            if odd := next((ranks for ranks in ranks_by_node if ranks % size), 0):
                raise UserError(
                    f"{key}={size} must divide the {odd} ranks of a node, so that each tensor-parallel group stays "
                    "on one. Change it, or cluster.gpus_per_node or cluster.cpu_workers."
                )

    @property
    def _default_schedule(self) -> str:
        return "constant"

    def with_defaults(self, on_gpus: bool) -> Self:
        """With a value for each unset key whose default depends on the task or on the hardware."""
        scheduler = self.policy.scheduler.model_copy(
            update={"name": self.policy.scheduler.name or self._default_schedule}
        )
        return self.model_copy(update={"policy": self.policy.model_copy(update={"scheduler": scheduler})})

    def resolved(self) -> dict[str, Any]:
        """Every key, with the value in force where a null stands for one that shapes the updates."""
        return self.model_dump()

    @model_validator(mode="after")
    def _checkpoints_can_be_ranked(self) -> Self:
        if (name := self.checkpointing.metric_name) not in (None, *self.ranking_metrics):
            raise ValueError(f"checkpointing.metric_name={name}: choose one of {', '.join(self.ranking_metrics)}")
        return self
