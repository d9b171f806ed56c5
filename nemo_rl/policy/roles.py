"""The configs of the models that a policy worker holds besides a plain policy: a reward model, and a teacher."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal

from pydantic import Field

from nemo_rl.base.section import Section
from nemo_rl.errors import UserError
from nemo_rl.packing.config import DynamicBatchingConfig, SequencePackingConfig
from nemo_rl.policy.config import DTensorConfig, MegatronConfig, PolicyConfig


class RewardModelConfig(PolicyConfig):
    has_score_head: ClassVar[bool] = True


class FrozenConfig(PolicyConfig):
    """Its worker has no optimizer, and keeps its weights in the precision that it computes with."""

    is_trained: ClassVar[bool] = False


class TeacherConfig(Section):
    """The `teacher` section."""

    model_name: str = Field(min_length=1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    dynamic_batching: DynamicBatchingConfig = DynamicBatchingConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()

    def beside(self, student: PolicyConfig) -> FrozenConfig:
        shared = student.model_dump(include={"max_total_sequence_length", "train_micro_batch_size", "fused_kernels"})
        return FrozenConfig(**dict(self), **shared)


def teachers_keys(message: str) -> str:
    """The code that a teacher shares with the policy names the policy's keys."""
    return re.sub(rf"policy\.(?={'|'.join(TeacherConfig.model_fields)})", "teacher.", message)


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.args = (teachers_keys(str(error)),)
        raise
