"""The jobs that train on what the model samples: GRPO and distillation."""

from typing import Any, ClassVar, Literal, Self

from pydantic import ValidationError, model_validator

from nemo_rl.algorithms.config import DistillationConfig, GRPOConfig, RolloutConfig
from nemo_rl.algorithms.loss_config import DivergenceConfig, LossConfig
from nemo_rl.config.job import DEFAULT_MODEL, Job
from nemo_rl.data import arithmetic
from nemo_rl.data.config import PromptDataConfig
from nemo_rl.envs.config import EnvConfig, UnscoredEnvConfig
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.roles import TeacherConfig, teachers_keys

DEFAULT_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MAX_NEW_TOKENS = 256
DEFAULT_MAX_TURNS = 20
_VLLM_QUANTISATION = ("quantization", "kv_cache_dtype")


class SamplingPolicyConfig(PolicyConfig):
    generation: GenerationConfig = GenerationConfig()


class RolloutJob(Job):
    policy: SamplingPolicyConfig = SamplingPolicyConfig(model_name=DEFAULT_MODEL)
    data: PromptDataConfig = PromptDataConfig()
    env: EnvConfig = EnvConfig()

    @property
    def loop(self) -> RolloutConfig:
        return getattr(self, self.algorithm)

    @property
    def in_flight(self) -> Literal["keep", "recompute"] | None:
        """What becomes of a running request's cache at an update, if any runs across one."""
        return None

    @property
    def rows_per_step(self) -> int:
        return self.loop.num_prompts_per_step

    def optimizer_steps(self, rows: int) -> int:
        rollouts = rows * self.loop.num_generations_per_prompt
        return -(-rollouts // (self.policy.train_global_batch_size or rollouts))

    def resolved(self) -> dict[str, Any]:
        values = self.model_dump()
        values["policy"]["generation"]["max_new_tokens"] = self.max_new_tokens
        if self.env.program:
            values[self.algorithm]["max_rollout_turns"] = self.max_turns
        if not (self.env.environment or self.env.agent):  # those may score themselves
            values["env"]["reward"] = self.env.functions or None
        return values

    @property
    def max_turns(self) -> int:
        return self.loop.max_rollout_turns or DEFAULT_MAX_TURNS

    @property
    def max_new_tokens(self) -> int:
        default = (
            arithmetic.MAX_NEW_TOKENS if self._on_built_in_data and not self.env.program else DEFAULT_MAX_NEW_TOKENS
        )
        return self.policy.generation.max_new_tokens or min(default, self.policy.max_total_sequence_length or default)

    @model_validator(mode="after")
    def _completions_can_reach_their_limit(self) -> Self:
        new, total = self.policy.generation.max_new_tokens or 0, self.policy.max_total_sequence_length
        if total and new > total:
            raise ValueError(
                f"policy.generation.max_new_tokens={new} is more than policy.max_total_sequence_length={total}, "
                "which limits a prompt and its completion together; raise the second"
            )
        return self

    @model_validator(mode="after")
    def _episodes_have_what_they_need(self) -> Self:
        if (turns := self.loop.max_rollout_turns or 1) > 1 and not self.env.program:
            raise ValueError(
                f"{self.algorithm}.max_rollout_turns={turns} would be ignored, because nothing answers the "
                "model; set env.tools, env.environment, env.user or env.agent"
            )
        for key in ("system_prompt", "system_key", "prompt_template", "max_input_seq_length"):
            if self.env.agent and getattr(self.data, key) is not None:
                raise ValueError(f"data.{key} would be ignored, because env.agent writes its own prompts; remove it")
        return self

    @model_validator(mode="after")
    def _optimizer_steps_divide_the_rollouts(self) -> Self:
        rollouts = self.loop.num_prompts_per_step * self.loop.num_generations_per_prompt
        if rollouts % (size := self.policy.train_global_batch_size or rollouts):
            raise ValueError(
                f"policy.train_global_batch_size={size} must divide the {rollouts} rollouts of a step "
                f"({self.algorithm}.num_prompts_per_step times {self.algorithm}.num_generations_per_prompt)"
            )
        return self


class GRPOJob(RolloutJob):
    algorithm, title = "grpo", "GRPO"
    ranking_metrics: ClassVar[dict[str, bool]] = {
        "validation/accuracy": True,
        "validation/reward": True,
        "validation/avg_length": False,
        "train/reward": True,
        "train/loss": False,
    }

    grpo: GRPOConfig = GRPOConfig()
    loss_fn: LossConfig = LossConfig()

    @property
    def in_flight(self) -> Literal["keep", "recompute"] | None:
        return self.grpo.async_grpo.in_flight

    @property
    def _default_schedule(self) -> str:
        """The default task's rate is high, so that it learns in a few steps. Without a decay, some seeds end badly."""
        is_default_task = self._on_built_in_data and self.policy.model_name == DEFAULT_MODEL
        return "linear" if is_default_task else "constant"

    def with_defaults(self, on_gpus: bool) -> Self:
        job, policy = super().with_defaults(on_gpus), self.policy
        in_bfloat16 = policy.precision == "bfloat16" or (policy.precision == "auto" and on_gpus)
        is_quantised = policy.fp8 or not policy.generation.vllm_kwargs.keys().isdisjoint(_VLLM_QUANTISATION)
        if in_bfloat16 or is_quantised or self.grpo.async_grpo.age or self.loss_fn.truncated_importance_sampling_ratio:
            return job.model_copy(update={"loss_fn": self.loss_fn.with_default_correction()})
        return job

    @model_validator(mode="after")
    def _can_overlap(self) -> Self:
        overlap, needs = self.grpo.async_grpo, []
        if overlap.enabled and self.policy.generation.colocated.enabled:
            needs.append(
                "policy.generation.colocated.enabled=false, because a colocated generator has no GPU while the policy "
                "trains"
            )
        if overlap.age and self.loss_fn.use_importance_sampling_correction is False:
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


class DistillationJob(RolloutJob):
    algorithm, title = "distillation", "Distillation"
    ranking_metrics: ClassVar[dict[str, bool]] = {
        "validation/loss": False,
        "validation/accuracy": True,
        "train/loss": False,
    }

    distillation: DistillationConfig = DistillationConfig()
    loss_fn: DivergenceConfig = DivergenceConfig()
    teacher: TeacherConfig = TeacherConfig(model_name=DEFAULT_TEACHER)
    env: UnscoredEnvConfig = UnscoredEnvConfig()

    @property
    def models(self) -> dict[str, PolicyConfig]:
        return {"policy": self.policy, "teacher": self.teacher.beside(self.policy)}

    @model_validator(mode="after")
    def _teacher_can_be_laid_out(self) -> Self:
        try:
            teacher = self.teacher.beside(self.policy)
        except ValidationError as error:
            message = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(teachers_keys(message)) from None
        if teacher.has_auxiliary_loss or teacher.megatron_cfg.freeze_moe_router:
            raise ValueError("teacher.megatron_cfg has a key for training, but the teacher is not trained; remove it")
        if "auto" in (teacher.sequence_packing.train_mb_tokens, teacher.dynamic_batching.train_mb_tokens):
            raise ValueError("the teacher's train_mb_tokens=auto would need a training pass; set logprob_mb_tokens")
        return self

    @model_validator(mode="after")
    def _accuracy_has_a_reward(self) -> Self:
        scores = self.env.reward or self.env.environment or self.env.agent
        if self.checkpointing.metric_name == "validation/accuracy" and not scores:
            raise ValueError("checkpointing.metric_name=validation/accuracy needs a reward, such as env.reward=math")
        return self
