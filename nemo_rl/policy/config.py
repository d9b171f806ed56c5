"""The config of a model: the `policy` section, and the sections of further models such as `teacher`.

This module imports no torch, so that a config can be read and checked quickly.
"""

from math import ceil, lcm
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from nemo_rl.base.section import Section
from nemo_rl.chat.config import TokenizerConfig
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.packing.config import DynamicBatchingConfig, SequencePackingConfig, TokenBudgets
from nemo_rl.packing.parallelism import Parallelism

DEFAULT_MB_TOKENS = 2048  # the default token budget of a microbatch, for each rank of a context-parallel group
PLANNED_LENGTH = 1024  # the sequence length that microbatches are sized for if the config sets no limit
# By default FSDP shards a weight over about this many ranks at most. More would save little memory, and a gather would
# cross more of the network.
DEFAULT_SHARD_SIZE = 128


def _smallest_divisor(number: int, at_least: int) -> int:
    """The smallest divisor of `number` that is `at_least` or more. If there is none, `number` itself."""
    return next(divisor for divisor in range(min(at_least, number), number + 1) if number % divisor == 0)


class OptimizerConfig(Section):
    """`policy.optimizer`: the import path of a torch optimizer class, and its arguments."""

    name: str = "torch.optim.AdamW"
    kwargs: dict[str, Any] = Field(default_factory=lambda: {"lr": 1e-6})


class SchedulerConfig(Section):
    """`policy.scheduler`: the learning-rate schedule, which `optimizer.lr_factor` computes."""

    name: Literal["constant", "linear", "cosine"] | None = None  # None is the algorithm's default, or else constant
    warmup_steps: NonNegativeInt = 0
    warmup_start_ratio: float | None = Field(None, ge=0, le=1)
    decay_steps: PositiveInt | None = None
    min_lr_ratio: float = Field(0.0, ge=0, le=1)

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        for key in ("min_lr_ratio", "decay_steps"):
            if self.name in (None, "constant") and getattr(self, key):
                raise ValueError(f"a constant schedule ignores {key}; set name to linear or cosine")
        if self.warmup_start_ratio is not None and not self.warmup_steps:
            raise ValueError("warmup_start_ratio needs warmup_steps")
        return self


class RouterReplayConfig(Section):
    """`policy.router_replay`: whether training sends each token to the experts that the sampler chose for it."""

    enabled: bool = False


class BackendConfig(Section):
    """The keys that both workers have."""

    context_parallel_size: PositiveInt = 1
    sequence_parallel: bool = False
    activation_checkpointing: bool = False


class DTensorConfig(BackendConfig):
    """`policy.dtensor_cfg`: how the DTensor worker divides the model among the ranks."""

    tensor_parallel_size: PositiveInt = 1
    expert_parallel_size: PositiveInt = 1
    dp_shard_size: PositiveInt | None = None
    cpu_offload: bool = False

    def shard_size(self, ranks: int) -> int:
        """Over how many ranks FSDP shards a weight, in a run with `ranks` ranks. Further ranks hold replicas."""
        data_parallel_size = ranks // self.tensor_parallel_size
        return self.dp_shard_size or _smallest_divisor(data_parallel_size, at_least=DEFAULT_SHARD_SIZE)

    def expert_shard_size(self, ranks: int) -> int:
        """Over how many ranks FSDP shards the experts' weights, which expert parallelism has divided already."""
        expert_size = self.expert_parallel_size
        return _smallest_divisor(ranks // expert_size, at_least=ceil(self.shard_size(ranks) / expert_size))


class MegatronConfig(BackendConfig):
    """`policy.megatron_cfg`: whether to use the Megatron worker, and how it divides the model among the ranks."""

    enabled: bool = False
    tensor_model_parallel_size: PositiveInt = 1
    pipeline_model_parallel_size: PositiveInt = 1
    virtual_pipeline_model_parallel_size: PositiveInt | None = None
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    num_layers_in_last_pipeline_stage: PositiveInt | None = None
    expert_model_parallel_size: PositiveInt = 1
    moe_aux_loss_coeff: NonNegativeFloat = 0
    freeze_moe_router: bool = False
    moe_token_dispatcher_type: Literal["alltoall", "allgather", "flex"] = "alltoall"
    calculate_per_token_loss: bool = True

    @model_validator(mode="after")
    def _stage_keys_need_a_pipeline(self) -> Self:
        sizes_a_stage = self.num_layers_in_first_pipeline_stage or self.num_layers_in_last_pipeline_stage
        has_virtual_stages = (self.virtual_pipeline_model_parallel_size or 1) > 1
        if self.pipeline_model_parallel_size == 1 and (sizes_a_stage or has_virtual_stages):
            raise ValueError("virtual stages and a stage's number of layers need pipeline_model_parallel_size above 1")
        return self

    @model_validator(mode="after")
    def _loss_stays_per_token(self) -> Self:
        if not self.calculate_per_token_loss:
            raise ValueError(
                "calculate_per_token_loss must be true, or the layout would change the gradient; for a mean over "
                "sequences in GRPO, set loss_fn.token_level_loss=false"
            )
        return self


class PolicyConfig(Section):
    """Everything that a worker needs to hold and train one model.

    Messages name keys under `section`. For a model other than the policy, give its name when validating:
    `PolicyConfig.model_validate(values, context={"section": "critic"})`.
    """

    has_score_head: ClassVar[bool] = False
    is_trained: ClassVar[bool] = True

    model_name: str = Field(min_length=1)
    tokenizer: TokenizerConfig = TokenizerConfig()
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    fp8: bool = False
    compile: bool = False
    fused_kernels: bool = True
    max_total_sequence_length: int | None = Field(None, ge=2)
    train_global_batch_size: PositiveInt | None = None
    train_micro_batch_size: PositiveInt = 4
    max_grad_norm: PositiveFloat | None = 1.0
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    lora: LoRAConfig = LoRAConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    dynamic_batching: DynamicBatchingConfig = DynamicBatchingConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()

    _section: str = PrivateAttr("policy")
    # The fields whose values were taken from another model's section, each with the name of that section.
    _inherited_from: dict[str, str] = PrivateAttr(default_factory=dict)

    def model_post_init(self, context: Any, /) -> None:
        """pydantic calls this with the validation context, before the validators below."""
        if context:
            self._section = context.get("section", self._section)
            self._inherited_from = context.get("inherited_from", {})

    @property
    def section(self) -> str:
        """The name under which the user sets this model's keys, such as "policy" or "teacher"."""
        return self._section

    def named(self, section: str) -> Self:
        """A copy whose keys start with `section` in messages."""
        copy = self.model_copy()
        copy._section = section
        return copy

    def key(self, path: str) -> str:
        """The full key that a user sets for a field, for messages: "lora.dim" becomes "policy.lora.dim"."""
        field = path.partition(".")[0]
        return f"{self._inherited_from.get(field, self._section)}.{path}"

    @property
    def parallelism(self) -> Parallelism:
        """The sizes of the parallel axes, whichever worker is chosen."""
        megatron = self.megatron_cfg
        dtensor = self.dtensor_cfg
        backend = megatron if megatron.enabled else dtensor
        return Parallelism(
            tensor=megatron.tensor_model_parallel_size if megatron.enabled else dtensor.tensor_parallel_size,
            context=backend.context_parallel_size,
            pipeline=megatron.pipeline_model_parallel_size,
            virtual=megatron.virtual_pipeline_model_parallel_size or 1,
            shard=dtensor.dp_shard_size or 1,
            expert=megatron.expert_model_parallel_size if megatron.enabled else dtensor.expert_parallel_size,
            sequence=backend.sequence_parallel,
            dynamic_context=self.sequence_packing.enabled and self.sequence_packing.scheduler == "dynamic_cp",
            fp8=self.fp8,
        )

    @property
    def parallel_keys(self) -> dict[str, str]:
        """For each parallel axis that the chosen worker has, the full key that sets its size."""
        if self.megatron_cfg.enabled:
            return {
                "tensor": self.key("megatron_cfg.tensor_model_parallel_size"),
                "pipeline": self.key("megatron_cfg.pipeline_model_parallel_size"),
                "expert": self.key("megatron_cfg.expert_model_parallel_size"),
                "context": self.key("megatron_cfg.context_parallel_size"),
            }
        return {
            "tensor": self.key("dtensor_cfg.tensor_parallel_size"),
            "context": self.key("dtensor_cfg.context_parallel_size"),
            "expert": self.key("dtensor_cfg.expert_parallel_size"),
            "shard": self.key("dtensor_cfg.dp_shard_size"),
        }

    @property
    def has_auxiliary_loss(self) -> bool:
        """Whether the worker adds a load-balancing loss, which gives every sequence a gradient."""
        return self.megatron_cfg.moe_aux_loss_coeff > 0

    @property
    def planned_length(self) -> int:
        """The sequence length that microbatches are sized for. With no limit set, they grow for longer sequences."""
        return self.max_total_sequence_length or PLANNED_LENGTH

    def with_length(self, tokens: int) -> Self:
        """A copy that is sized for sequences of this many tokens, unless the user has set a limit."""
        return self.model_copy(update={"max_total_sequence_length": self.max_total_sequence_length or max(2, tokens)})

    def budget(self, training: bool, *batchings: TokenBudgets) -> int:
        """The most tokens in a microbatch on the largest context-parallel group: `stated_budget`, or the default.

        The arguments are as for `stated_budget`. `auto` counts as the default, until `with_budget` has replaced it.
        """
        stated = self.stated_budget(training, *batchings)
        if isinstance(stated, int):
            return stated
        return max(DEFAULT_MB_TOKENS * self.parallelism.context, self.longest_row(self.dynamic_batching))

    def stated_budget(self, training: bool, *batchings: TokenBudgets) -> int | Literal["auto"] | None:
        """The token budget that the user set, in the first of `batchings` that has one.

        Each of `batchings` is `sequence_packing` or `dynamic_batching`. `training` is False for a pass without
        gradients, which may have a separate budget.
        """
        for batching in batchings:
            if not training and batching.logprob_mb_tokens:
                return batching.logprob_mb_tokens
            if batching.train_mb_tokens:
                return batching.train_mb_tokens
            if isinstance(batching, SequencePackingConfig) and batching.max_seqlen_per_dp_cp_rank:
                return batching.max_seqlen_per_dp_cp_rank * self.parallelism.context
        return None

    def with_budget(self, training: bool, tokens: int) -> Self:
        """A copy in which both `sequence_packing` and `dynamic_batching` have this token budget."""
        change = {"train_mb_tokens" if training else "logprob_mb_tokens": tokens}
        return self.model_copy(
            update={
                "sequence_packing": self.sequence_packing.model_copy(update=change),
                "dynamic_batching": self.dynamic_batching.model_copy(update=change),
            }
        )

    def alignment(self, batching: TokenBudgets) -> int:
        """What the width of a microbatch must be a multiple of, on the largest context-parallel group."""
        rounding = batching.sequence_length_round if isinstance(batching, DynamicBatchingConfig) else 1
        return lcm(rounding, self.parallelism.alignment * self.parallelism.context)

    def longest_row(self, batching: TokenBudgets) -> int:
        """The planned sequence length, rounded up to the alignment."""
        alignment = self.alignment(batching)
        return ceil(self.planned_length / alignment) * alignment

    def check_budgets(self, remedy: str) -> None:
        """Raise ValueError if a stated token budget cannot hold the longest sequence.

        The message advises raising the budget, and offers `remedy`, such as "lower some.key", as the alternative.
        """
        for name in ("sequence_packing", "dynamic_batching"):
            batching = getattr(self, name)
            needed = self.longest_row(batching)
            for field in ("train_mb_tokens", "logprob_mb_tokens"):
                budget = getattr(batching, field)
                if batching.enabled and isinstance(budget, int) and budget < needed:
                    raise ValueError(
                        f"{self.key(name)}.{field}={budget} cannot hold the longest sequence; "
                        f"raise it to {needed} or {remedy}"
                    )

        parallel = self.parallelism
        per_rank = self.sequence_packing.max_seqlen_per_dp_cp_rank
        needed_per_rank = self.longest_row(self.sequence_packing) // parallel.context
        if self.sequence_packing.enabled and per_rank is not None and per_rank < needed_per_rank:
            usable = per_rank // parallel.alignment * parallel.alignment
            more_ranks = f", raise the second to {ceil(self.planned_length / usable)}" if usable else ""
            raise ValueError(
                f"{self.key('sequence_packing.max_seqlen_per_dp_cp_rank')}={per_rank} times "
                f"{self.parallel_keys['context']}={parallel.context} cannot hold the longest sequence; "
                f"raise the first to {needed_per_rank}{more_ranks} or {remedy}"
            )

    @model_validator(mode="after")
    def _backend_keys_agree(self) -> Self:
        uses_megatron = self.megatron_cfg.enabled
        parallel = self.parallelism
        unused_backend = "dtensor_cfg" if uses_megatron else "megatron_cfg"
        if ignored := list(getattr(self, unused_backend).model_dump(exclude_defaults=True)):
            raise ValueError(
                f"{self.key(unused_backend)}.{ignored[0]} would be ignored, because {self.key('megatron_cfg.enabled')} "
                f"is {str(uses_megatron).lower()}; remove it, or switch the backend"
            )
        if not uses_megatron and parallel.expert > 1 and parallel.tensor > 1:
            raise ValueError(
                f"the DTensor worker splits a model by experts or by tensors, not both; set "
                f"{self.parallel_keys['tensor']}=1, or use the Megatron worker"
            )
        if parallel.sequence and parallel.tensor == 1:
            raise ValueError(f"sequence_parallel=true needs {self.parallel_keys['tensor']} of 2 or more")
        if parallel.dynamic_context and parallel.context == 1:
            raise ValueError(
                f"{self.key('sequence_packing.scheduler')}=dynamic_cp needs {self.parallel_keys['context']} of 2 or "
                "more, as the size of its largest group"
            )
        return self

    @model_validator(mode="after")
    def _budgets_hold_a_sequence(self) -> Self:
        if self.max_total_sequence_length:  # otherwise the data decides, and is checked once it is read
            self.check_budgets(f"lower {self.key('max_total_sequence_length')}={self.max_total_sequence_length}")
        return self


class RewardModelConfig(PolicyConfig):
    """A model whose LM head is replaced by a scalar head, which gives the output `score`."""

    has_score_head: ClassVar[bool] = True


class FrozenConfig(PolicyConfig):
    """A model that is not trained. Its worker has no optimizer state, and keeps its weights in the compute dtype."""

    is_trained: ClassVar[bool] = False


class TeacherConfig(Section):
    """The `teacher` section of a distillation job."""

    model_name: str = Field(min_length=1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    dynamic_batching: DynamicBatchingConfig = DynamicBatchingConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()

    def beside(self, student: PolicyConfig) -> FrozenConfig:
        """The config of the teacher's workers, with the settings that the teacher takes from the student."""
        inherited = student.model_dump(include={"max_total_sequence_length", "train_micro_batch_size", "fused_kernels"})
        context = {"section": "teacher", "inherited_from": dict.fromkeys(inherited, student.section)}
        return FrozenConfig.model_validate(dict(self) | inherited, context=context)
