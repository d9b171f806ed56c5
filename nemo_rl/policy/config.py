"""The `policy` section."""

from math import lcm
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nemo_rl.base.section import Section
from nemo_rl.data.config import TokenizerConfig
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.packing.config import DynamicBatchingConfig, SequencePackingConfig, TokenBudgets
from nemo_rl.packing.parallelism import Parallelism

DEFAULT_MB_TOKENS = 2048
PLANNED_LENGTH = 1024
DEFAULT_SHARD_SIZE = 128  # beyond it, shards save little memory, and a gather crosses more of the network


def _divisor_from(least: int, number: int) -> int:
    return next(own for own in range(min(least, number), number + 1) if number % own == 0)


class OptimizerConfig(Section):
    name: str = "torch.optim.AdamW"
    kwargs: dict[str, Any] = Field(default_factory=lambda: {"lr": 1e-6})


class SchedulerConfig(Section):
    name: Literal["constant", "linear", "cosine"] | None = None  # see `Job.with_defaults`
    warmup_steps: NonNegativeInt = 0
    warmup_start_ratio: float | None = Field(None, ge=0, le=1)
    decay_steps: PositiveInt | None = None
    min_lr_ratio: float = Field(0.0, ge=0, le=1)

    @model_validator(mode="after")
    def _floor_needs_decay(self) -> Self:
        for key in ("min_lr_ratio", "decay_steps"):
            if self.name in (None, "constant") and getattr(self, key):
                raise ValueError(f"a constant schedule ignores {key}; set name to linear or cosine")
        if self.warmup_start_ratio is not None and not self.warmup_steps:
            raise ValueError("warmup_start_ratio needs warmup_steps")
        return self


class RouterReplayConfig(Section):
    enabled: bool = False


class BackendConfig(Section):
    context_parallel_size: PositiveInt = 1
    sequence_parallel: bool = False
    activation_checkpointing: bool = False


class DTensorConfig(BackendConfig):
    tensor_parallel_size: PositiveInt = 1
    expert_parallel_size: PositiveInt = 1
    dp_shard_size: PositiveInt | None = None
    cpu_offload: bool = False

    def shard_size(self, ranks: int) -> int:
        """Over how many of a run's data shards FSDP divides a weight. The others have copies."""
        return self.dp_shard_size or _divisor_from(DEFAULT_SHARD_SIZE, ranks // self.tensor_parallel_size)

    def expert_shard_size(self, ranks: int) -> int:
        """The same for an expert's weight, which expert parallelism has divided already."""
        spread = self.expert_parallel_size
        return _divisor_from(-(-self.shard_size(ranks) // spread), ranks // spread)


class MegatronConfig(BackendConfig):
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
    def _stages_need_a_pipeline(self) -> Self:
        ends = self.num_layers_in_first_pipeline_stage or self.num_layers_in_last_pipeline_stage
        if self.pipeline_model_parallel_size == 1 and (ends or (self.virtual_pipeline_model_parallel_size or 1) > 1):
            raise ValueError("virtual stages and a stage's number of layers need pipeline_model_parallel_size above 1")
        return self

    @model_validator(mode="after")
    def _weights_stay_per_token(self) -> Self:
        if not self.calculate_per_token_loss:
            raise ValueError(
                "calculate_per_token_loss must be true, or the layout would change the gradient; for a mean over "
                "sequences in GRPO, set loss_fn.token_level_loss=false"
            )
        return self


class PolicyConfig(Section):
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

    @property
    def parallelism(self) -> Parallelism:
        megatron, packing = self.megatron_cfg, self.sequence_packing
        backend = megatron if megatron.enabled else self.dtensor_cfg
        return Parallelism(
            tensor=megatron.tensor_model_parallel_size if megatron.enabled else self.dtensor_cfg.tensor_parallel_size,
            context=backend.context_parallel_size,
            pipeline=megatron.pipeline_model_parallel_size,
            virtual=megatron.virtual_pipeline_model_parallel_size or 1,
            shard=self.dtensor_cfg.dp_shard_size or 1,
            expert=megatron.expert_model_parallel_size if megatron.enabled else self.dtensor_cfg.expert_parallel_size,
            sequence=backend.sequence_parallel,
            dynamic_context=packing.enabled and packing.scheduler == "dynamic_cp",
            fp8=self.fp8,
        )

    @property
    def planned_length(self) -> int:
        """The length that microbatches are sized for. With no limit set, a batch with a longer one gets larger ones."""
        return self.max_total_sequence_length or PLANNED_LENGTH

    def with_length(self, tokens: int) -> Self:
        """A copy that is sized for sequences of so many tokens, unless the user has set a limit."""
        return self.model_copy(update={"max_total_sequence_length": self.max_total_sequence_length or max(2, tokens)})

    @property
    def has_auxiliary_loss(self) -> bool:
        """Whether the worker adds a loss of its own, which gives every sequence a gradient."""
        return self.megatron_cfg.moe_aux_loss_coeff > 0

    @property
    def parallel_keys(self) -> dict[str, str]:
        """The key of each axis that the chosen backend has."""
        if not self.megatron_cfg.enabled:
            keys = {axis: f"policy.dtensor_cfg.{axis}_parallel_size" for axis in ("tensor", "context", "expert")}
            return keys | {"shard": "policy.dtensor_cfg.dp_shard_size"}
        keys = {axis: f"policy.megatron_cfg.{axis}_model_parallel_size" for axis in ("tensor", "pipeline", "expert")}
        return keys | {"context": "policy.megatron_cfg.context_parallel_size"}

    def budget(self, training: bool, *sections: TokenBudgets) -> int:
        """The tokens of a microbatch on the largest context-parallel group, from the first section that says.

        `auto` counts as the default, until `with_budget` has replaced it.
        """
        stated = self.stated_budget(training, *sections)
        default = max(DEFAULT_MB_TOKENS * self.parallelism.context, self.longest_row(self.dynamic_batching))
        return stated if isinstance(stated, int) else default

    def stated_budget(self, training: bool, *sections: TokenBudgets) -> int | Literal["auto"] | None:
        for section in sections:
            per_rank = section.max_seqlen_per_dp_cp_rank if isinstance(section, SequencePackingConfig) else None
            own = (None if training else section.logprob_mb_tokens) or section.train_mb_tokens
            if budget := own or (per_rank or 0) * self.parallelism.context:
                return budget
        return None

    def with_budget(self, training: bool, tokens: int) -> Self:
        """A copy in which both modes that have a budget have this one."""
        change = {"train_mb_tokens" if training else "logprob_mb_tokens": tokens}
        names = "sequence_packing", "dynamic_batching"
        return self.model_copy(update={name: getattr(self, name).model_copy(update=change) for name in names})

    def alignment(self, section: TokenBudgets) -> int:
        """What the width of a microbatch is a multiple of, on the largest context-parallel group."""
        rounding = section.sequence_length_round if isinstance(section, DynamicBatchingConfig) else 1
        return lcm(rounding, self.parallelism.alignment * self.parallelism.context)

    def longest_row(self, section: TokenBudgets) -> int:
        return -(-self.planned_length // self.alignment(section)) * self.alignment(section)

    @model_validator(mode="after")
    def _backend_reads_its_keys(self) -> Self:
        megatron, parallel = self.megatron_cfg.enabled, self.parallelism
        name, section = ("dtensor_cfg", self.dtensor_cfg) if megatron else ("megatron_cfg", self.megatron_cfg)
        if ignored := list(section.model_dump(exclude_defaults=True)):
            raise ValueError(
                f"policy.{name}.{ignored[0]} would be ignored, because policy.megatron_cfg.enabled is "
                f"{str(megatron).lower()}; remove it, or switch the backend"
            )
        if not megatron and parallel.expert > 1 and parallel.tensor > 1:
            raise ValueError(
                f"the DTensor worker splits a model by experts or by tensors, not both; set "
                f"{self.parallel_keys['tensor']}=1, or use the Megatron worker"
            )
        if parallel.sequence and parallel.tensor == 1:
            raise ValueError(f"sequence_parallel=true needs {self.parallel_keys['tensor']} of 2 or more")
        if parallel.dynamic_context and parallel.context == 1:
            raise ValueError(
                f"policy.sequence_packing.scheduler=dynamic_cp needs {self.parallel_keys['context']} of 2 or more, "
                "as the size of its largest group"
            )
        return self

    @model_validator(mode="after")
    def _budgets_hold_a_sequence(self) -> Self:
        if self.max_total_sequence_length:  # otherwise the data decides, and is checked once it is read
            self.check_budgets(f"lower policy.max_total_sequence_length={self.max_total_sequence_length}")
        return self

    def check_budgets(self, remedy: str) -> None:
        """Raise ValueError if a stated token budget cannot hold the longest sequence. `remedy` is the other way out."""
        for name in ("sequence_packing", "dynamic_batching"):
            section = getattr(self, name)
            for key in ("train_mb_tokens", "logprob_mb_tokens"):
                budget, needed = getattr(section, key), self.longest_row(section)
                if section.enabled and isinstance(budget, int) and budget < needed:
                    raise ValueError(
                        f"policy.{name}.{key}={budget} cannot hold the longest sequence; "
                        f"raise it to {needed} or {remedy}"
                    )
        packing, parallel = self.sequence_packing, self.parallelism
        per_rank, needed = packing.max_seqlen_per_dp_cp_rank, self.longest_row(packing) // parallel.context
        if packing.enabled and per_rank is not None and per_rank < needed:
            usable = per_rank // parallel.alignment * parallel.alignment
            wider = f", raise the second to {-(-self.planned_length // usable)}" if usable else ""
            raise ValueError(
                f"policy.sequence_packing.max_seqlen_per_dp_cp_rank={per_rank} times {self.parallel_keys['context']}="
                f"{parallel.context} cannot hold the longest sequence; raise the first to {needed}{wider} or {remedy}"
            )
