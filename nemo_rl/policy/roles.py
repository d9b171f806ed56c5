"""The configs of models that are not a policy: a reward model, a critic and a teacher. This module imports no torch."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from nemo_rl.base.section import Section
from nemo_rl.chat.config import TokenizerConfig
from nemo_rl.packing.config import DynamicBatchingConfig, SequencePackingConfig
from nemo_rl.policy.config import DTensorConfig, MegatronConfig, PolicyConfig


class RewardModelConfig(PolicyConfig):
    """A model whose LM head is replaced by a scalar head, which gives the output `score`.

    It has the keys of `PolicyConfig`. Use it as a job's `policy`, or for a further model.
    """

    scalar_output: ClassVar[str | None] = "score"


class ValueConfig(PolicyConfig):
    """A critic: a model whose LM head is replaced by a value head, which gives the output `value`.

    A target's value is computed from the tokens before it. The head starts at zero, unless `model_name` is a reward
    model, whose head it then takes.

    It has the keys of `PolicyConfig`. Where they are unset, `model_name`, `processor_kwargs`,
    `max_total_sequence_length` and `train_global_batch_size` have the policy's values. So has `tokenizer`, if the two
    have the same `model_name`.
    """

    scalar_output: ClassVar[str | None] = "value"

    model_name: str | None = Field(None, min_length=1)  # type: ignore[assignment]  # `beside` fills it in
    """The model that the critic starts from: a language model, or a reward model with its head. It may also be a run's
    folder or a checkpoint. Null means `policy.model_name`.
    """

    def beside(self, policy: PolicyConfig) -> Self:
        """Return the config of the critic's workers, with the policy's values for the keys that are unset."""
        keys = ["model_name", "processor_kwargs", "max_total_sequence_length", "train_global_batch_size"]
        inherited = {key: getattr(policy, key) for key in keys if not getattr(self, key)}
        if self.model_name in (None, policy.model_name) and self.tokenizer == TokenizerConfig():
            inherited["tokenizer"] = policy.tokenizer
        context = {"section": self.section, "inherited_from": dict.fromkeys(inherited, policy.section)}
        return self.model_validate(dict(self) | inherited, context=context)

    @model_validator(mode="after")
    def _samples_nothing(self) -> Self:
        if self.router_replay.enabled:
            raise ValueError("router_replay would be ignored, because a critic samples nothing; remove it")
        return self


class FrozenConfig(PolicyConfig):
    """A model that is not trained. Its worker has no optimizer state, and keeps its weights in the compute dtype."""

    is_trained: ClassVar[bool] = False


class TeacherConfig(Section):
    """The section of a model that only runs forward passes beside the policy, such as distillation's `teacher`.

    It is not a `PolicyConfig`, so a job starts the model only if `Job.models` lists the result of `beside`.
    """

    model_name: str = Field(min_length=1)
    """The teacher's hub id, folder, run folder or checkpoint. It must have the same vocabulary as the student."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype in which the teacher computes and keeps its weights. `auto` means `bfloat16` on a GPU, and `float32` on
    a CPU.
    """

    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    """How the teacher's forward pass is packed, with the keys of `policy.sequence_packing`."""

    dynamic_batching: DynamicBatchingConfig = DynamicBatchingConfig()
    """How the teacher's forward pass is batched when packing is off, with the keys of `policy.dynamic_batching`."""

    dtensor_cfg: DTensorConfig = DTensorConfig()
    """The teacher's layout on the DTensor worker, with the keys of `policy.dtensor_cfg`."""

    megatron_cfg: MegatronConfig = MegatronConfig()
    """The teacher's layout on the Megatron worker, with the keys of `policy.megatron_cfg`."""

    def beside(self, student: PolicyConfig) -> FrozenConfig:
        """Return the config of the teacher's workers.

        Args:
            student: The policy's config. The teacher takes its `max_total_sequence_length`, `train_micro_batch_size`,
                `fused_kernels` and `processor_kwargs`.
        """
        keys = {"max_total_sequence_length", "train_micro_batch_size", "fused_kernels", "processor_kwargs"}
        inherited = student.model_dump(include=keys)
        context = {"section": "teacher", "inherited_from": dict.fromkeys(inherited, student.section)}
        return FrozenConfig.model_validate(dict(self) | inherited, context=context)
