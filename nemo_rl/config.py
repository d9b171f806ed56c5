"""The whole config of a job, and its validation. Each section's class stands beside its component."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, ClassVar, Self, get_args, get_origin

from pydantic import ValidationError, model_validator

from nemo_rl.algorithms.config import GRPOConfig, LoopConfig, SFTConfig
from nemo_rl.base.section import Section
from nemo_rl.checkpoint.config import CheckpointingConfig
from nemo_rl.data import arithmetic
from nemo_rl.data.config import ARITHMETIC, DataConfig, SFTDataConfig
from nemo_rl.distributed.config import ClusterConfig
from nemo_rl.errors import UserError, nearest
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.objectives.config import LossConfig
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.rewards.config import EnvConfig
from nemo_rl.tracking.config import LoggerConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_NEW_TOKENS = 256
DEFAULT_MAX_TURNS = 20
DEFAULT_SFT_BATCH = 32

# Keys that users know from elsewhere, and that nothing here would read.
_NOT_READ = {
    "it belongs to GRPO": "grpo loss_fn env policy.generation",
    "it belongs to SFT": "sft data.overlong data.join_documents data.inter_document_masking data.packed_loss_mask",
}


class GRPOPolicyConfig(PolicyConfig):
    generation: GenerationConfig = GenerationConfig()


class Job(Section):
    algorithm: ClassVar[str]  # the name of its section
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

    def check_ranks(self, ranks: int) -> None:
        parallel = self.policy.parallelism
        if ranks % parallel.fewest_ranks:
            sizes = [
                f"{key}={getattr(parallel, axis)}"
                for axis, key in self.policy.parallel_keys.items()
                if getattr(parallel, axis) > 1
            ]
            raise UserError(
                f"With {' and '.join(sizes)}, the number of ranks must be a multiple of {parallel.fewest_ranks}, but "
                f"is {ranks}. Change those, or cluster.num_nodes and cluster.gpus_per_node, or cluster.cpu_workers."
            )

    def check_nodes(self, ranks_by_node: Sequence[int]) -> None:
        """Ranks are numbered node by node, and those of a tensor-parallel group are neighbours."""
        size = self.policy.parallelism.tensor
        if odd := next((ranks for ranks in ranks_by_node if ranks % size), 0):
            raise UserError(
                f"{self.policy.parallel_keys['tensor']}={size} must divide the {odd} ranks of a node, so that each "
                "tensor-parallel group stays on one. Change it, or cluster.gpus_per_node or cluster.cpu_workers."
            )

    def resolved(self) -> dict[str, Any]:
        """Every key, with the value in force where a null stands for one that shapes the updates."""
        return self.model_dump()

    @model_validator(mode="after")
    def _checkpoints_can_be_ranked(self) -> Self:
        if (name := self.checkpointing.metric_name) not in (None, *self.ranking_metrics):
            raise ValueError(f"checkpointing.metric_name={name}: choose one of {', '.join(self.ranking_metrics)}")
        return self


class SFTJob(Job):
    algorithm = "sft"
    ranking_metrics: ClassVar[dict[str, bool]] = {"validation/val_loss": False, "train/loss": False}

    sft: SFTConfig = SFTConfig()
    policy: PolicyConfig = PolicyConfig(model_name=DEFAULT_MODEL)
    data: SFTDataConfig = SFTDataConfig()

    @property
    def loop(self) -> LoopConfig:
        if self._on_built_in_data and not (self.sft.max_num_steps or self.sft.max_num_epochs):
            return self.sft.model_copy(update={"max_num_steps": arithmetic.SFT_STEPS})
        return self.sft

    @property
    def rows_per_step(self) -> int:
        return self.policy.train_global_batch_size or DEFAULT_SFT_BATCH

    def resolved(self) -> dict[str, Any]:
        values = self.model_dump()
        values["policy"]["train_global_batch_size"] = self.rows_per_step
        return values

    @model_validator(mode="after")
    def _has_no_sampler_to_replay(self) -> Self:
        if self.policy.router_replay.enabled:
            raise ValueError("policy.router_replay.enabled would be ignored, because SFT samples nothing; remove it")
        return self


class GRPOJob(Job):
    algorithm = "grpo"
    ranking_metrics: ClassVar[dict[str, bool]] = {
        "validation/accuracy": True,
        "validation/avg_length": False,
        "train/reward": True,
        "train/loss": False,
    }

    grpo: GRPOConfig = GRPOConfig()
    loss_fn: LossConfig = LossConfig()
    policy: GRPOPolicyConfig = GRPOPolicyConfig(model_name=DEFAULT_MODEL)
    data: DataConfig = DataConfig()
    env: EnvConfig = EnvConfig()

    @property
    def rows_per_step(self) -> int:
        return self.grpo.num_prompts_per_step

    def optimizer_steps(self, rows: int) -> int:
        rollouts = rows * self.grpo.num_generations_per_prompt
        return -(-rollouts // (self.policy.train_global_batch_size or rollouts))

    def resolved(self) -> dict[str, Any]:
        values = self.model_dump()
        values["policy"]["generation"]["max_new_tokens"] = self.max_new_tokens
        if self.env.program:
            values["grpo"]["max_rollout_turns"] = self.max_turns
        if not (self.env.environment or self.env.agent):  # those may score themselves
            values["env"]["reward"] = self.env.functions
        return values

    @property
    def max_turns(self) -> int:
        return self.grpo.max_rollout_turns or DEFAULT_MAX_TURNS

    @property
    def max_new_tokens(self) -> int:
        default = (
            arithmetic.MAX_NEW_TOKENS if self._on_built_in_data and not self.env.program else DEFAULT_MAX_NEW_TOKENS
        )
        return self.policy.generation.max_new_tokens or min(default, self.policy.max_total_sequence_length)

    @model_validator(mode="after")
    def _completions_can_reach_their_limit(self) -> Self:
        new, total = self.policy.generation.max_new_tokens or 0, self.policy.max_total_sequence_length
        if new > total:
            raise ValueError(
                f"policy.generation.max_new_tokens={new} is more than policy.max_total_sequence_length={total}, "
                "which limits a prompt and its completion together; raise the second"
            )
        return self

    @model_validator(mode="after")
    def _episodes_have_what_they_need(self) -> Self:
        if (turns := self.grpo.max_rollout_turns or 1) > 1 and not self.env.program:
            raise ValueError(
                f"grpo.max_rollout_turns={turns} would be ignored, because nothing answers the model; set env.tools, "
                "env.environment, env.user or env.agent"
            )
        if self.env.agent and self.data.system_prompt is not None:
            raise ValueError("data.system_prompt would be ignored, because env.agent writes its own prompts; remove it")
        return self

    @model_validator(mode="after")
    def _can_overlap(self) -> Self:
        overlap, needs = self.grpo.async_grpo, []
        if overlap.enabled and self.policy.generation.colocated.enabled:
            needs.append(
                "policy.generation.colocated.enabled=false, because a colocated generator has no GPU while the policy "
                "trains"
            )
        if overlap.age and not self.loss_fn.use_importance_sampling_correction:
            needs.append(
                "loss_fn.use_importance_sampling_correction=true, because older weights have sampled its rollouts"
            )
        if needs:
            raise ValueError(f"grpo.async_grpo.enabled=true needs {'; and '.join(needs)}. See recipe=async")
        return self

    @model_validator(mode="after")
    def _short_completions_go_unpunished(self) -> Self:
        shaping = self.grpo.reward_shaping
        if shaping.enabled and shaping.buffer(self.max_new_tokens) > self.max_new_tokens:
            raise ValueError(
                f"grpo.reward_shaping.overlong_buffer_length={shaping.overlong_buffer_length} is more than the "
                f"{self.max_new_tokens} tokens of policy.generation.max_new_tokens; lower it, or leave it unset"
            )
        return self

    @model_validator(mode="after")
    def _optimizer_steps_divide_the_rollouts(self) -> Self:
        rollouts = self.grpo.num_prompts_per_step * self.grpo.num_generations_per_prompt
        if rollouts % (size := self.policy.train_global_batch_size or rollouts):
            raise ValueError(
                f"policy.train_global_batch_size={size} must divide the {rollouts} rollouts of a step "
                "(grpo.num_prompts_per_step times grpo.num_generations_per_prompt)"
            )
        return self


def validate[J: Job](kind: type[J], values: Mapping[str, Any]) -> J:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(_explain(problem, list(keys(kind))) for problem in error.errors())) from None


def keys(section: type[Section], prefix: str = "", only_text: bool = False) -> Iterator[str]:
    """Every key with a value, in dotted form; or only those that take text or a list of it."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from keys(field.annotation, f"{prefix}{name}.", only_text)
        elif not only_text or _is_text(field.annotation):
            yield prefix + name


def _is_text(annotation: Any) -> bool:
    return annotation is str or (get_origin(annotation) is not dict and any(map(_is_text, get_args(annotation))))


def _explain(error: Mapping[str, Any], known: list[str]) -> str:
    key, value = ".".join(map(str, error["loc"])), error["input"]
    if error["type"] == "extra_forbidden":
        return _unknown(key, value, known)
    if error["type"] == "missing":
        return f"{key} needs a value."
    if error["type"] == "model_type":
        return f"{key} is a section; set its keys, such as {next(k for k in known if k.startswith(key + '.'))}."
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if not key:
        return f"{message}."
    return f"{key}: {message}." if isinstance(value, Mapping) else f"{key}={value}: {message}."


def _unknown(key: str, value: Any, known: list[str]) -> str:
    for reason, unread in _NOT_READ.items():
        if key in unread.split():
            return f"{key} would be ignored: {reason}. Remove it."
    while isinstance(value, Mapping) and value:  # a misspelt section: judge by the whole key
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    known = [*known, "policy.optimizer.kwargs.lr", "recipe"]
    guess = nearest(key, known)
    # A near miss is a typo. Otherwise the name may be right and the section wrong.
    if SequenceMatcher(None, key, guess).ratio() < 0.9:
        name = key.rpartition(".")[2]
        guess = nearest(key, [other for other in known if other.rpartition(".")[2] == name] or known)
    return f"Unknown key {key}. Did you mean {guess}?"
