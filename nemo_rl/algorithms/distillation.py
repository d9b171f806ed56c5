"""On-policy distillation: the student samples, and learns the teacher's distribution at each token that it sampled.

The student is the policy. The teacher is a second model of the session, which is not trained.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar, Self

from pydantic import Field, ValidationError, model_validator

import nemo_rl
from nemo_rl.algorithms.loss_config import DivergenceConfig

DEFAULT_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def train(job: DistillationJob, run: nemo_rl.Run) -> None:
    student = run.policy
    loss = run.function("loss_fn.function") or nemo_rl.losses.Divergence(job.loss_fn.forward_weight)
    # Without top-k and top-p, which could leave the two models with no token in common.
    sampling = nemo_rl.Sampling(job.policy.generation.temperature)

    for step in run.steps(validate=lambda: validate(job, run, loss, sampling)):
        batch = sampled_batch(run, run.rollouts.take(step))
        batch = with_teacher_logprobs(batch, run.session, sampling, job.distillation.topk_logits_k)
        for index, minibatch in enumerate(batch.minibatches(job.policy.train_global_batch_size)):
            result = student.forward_backward(minibatch, loss, outputs=["given_logprobs"], sampling=sampling)
            student.optim_step()
            # Only the first minibatch runs on the weights that sampled it, so only its logprobs match the engine's.
            if index == 0 and minibatch.num_targets and sampling == run.rollouts.sampling:
                sampled_logprobs = minibatch.per_target["generation_logprobs"]
                errors = nemo_rl.losses.multiplicative_error(result.outputs["logprobs"], sampled_logprobs)
                run.log({"train/token_mult_prob_error": errors.mean()})


def validate(
    job: DistillationJob, run: nemo_rl.Run, loss: Callable[..., Any], sampling: nemo_rl.Sampling
) -> dict[str, float]:
    """The loss on the student's answers to the validation prompts, and the metrics of their rewards."""
    groups = run.rollouts.validation_groups()
    if not groups:
        return {}
    batch = sampled_batch(run, groups)
    if not batch.num_targets:
        return {}
    batch = with_teacher_logprobs(batch, run.session, sampling, job.distillation.topk_logits_k)
    outputs = run.policy.forward(batch, outputs=["logprobs", "given_logprobs"], sampling=sampling)
    losses = loss(outputs["logprobs"], batch.with_targets(**outputs))
    metrics = {"validation/loss": losses.mean().item()}
    losses_by_set = defaultdict[str | None, list[float]](list)
    group_sizes = [sum(len(episode.sampled_tokens) for episode in group.episodes) for group in groups]
    for group, group_losses in zip(groups, losses.split(group_sizes), strict=True):
        losses_by_set[group.problem.dataset] += group_losses.tolist()
    for name, set_losses in losses_by_set.items():
        if name and set_losses:
            metrics[f"validation/{name}/loss"] = fmean(set_losses)
    return metrics | run.rollouts.validation_metrics(groups)


def sampled_batch(run: nemo_rl.Run, groups: list[nemo_rl.Group]) -> nemo_rl.Batch:
    """Return the groups' batch. Raises if every episode failed without sampling a token.

    A reward that fails does not keep the student from learning, but episodes that fail before any token do.
    """
    batch = run.to_batch(groups)
    if not batch.num_targets:
        run.rollouts.check_any_scored(groups)
    return batch


def with_teacher_logprobs(
    batch: nemo_rl.Batch, session: nemo_rl.Session, sampling: nemo_rl.Sampling, top_k: int
) -> nemo_rl.Batch:
    """Add the teacher's `top_k` likeliest tokens at each target, as the columns `given_ids` and `teacher_logprobs`.

    Two models with the same tokenizer may pad their embeddings to different sizes. An id that only one of them has is
    padding, so it gets the logprob -inf, which leaves it out of the loss. So does an image's placeholder, which the
    student never samples.
    """
    student, teacher = session.policy, session.models["teacher"]
    teachers_batch = replace(batch, tokens=batch.tokens.clamp(max=teacher.vocab_size - 1))
    top = teacher.forward(
        teachers_batch, outputs=["top_ids", "top_logprobs"], sampling=sampling, top=min(top_k, teacher.vocab_size)
    )
    student_has_id = top["top_ids"] < student.vocab_size
    for placeholder_id in student.placeholder_ids:
        student_has_id &= top["top_ids"] != placeholder_id
    return batch.with_targets(
        given_ids=top["top_ids"] * student_has_id,
        teacher_logprobs=top["top_logprobs"].masked_fill(~student_has_id, -math.inf),
    )


class DistillationConfig(nemo_rl.RolloutConfig):
    """The `distillation` section."""

    topk_logits_k: int = Field(64, ge=2)
    """How many of the teacher's likeliest tokens are compared at each position. It must be at least 2."""


class DistillationJob(nemo_rl.RolloutJob):
    algorithm = "distillation"
    title = "Distillation"
    defaults_file = "distillation"
    learns_from_rewards = False
    function_keys: ClassVar[dict[str, str]] = {"loss": "loss_fn.function"}
    ranking_metrics: ClassVar[dict[str, bool]] = {
        "validation/loss": False,
        "validation/accuracy": True,
        "train/loss": False,
    }

    distillation: DistillationConfig = DistillationConfig()
    """How long distillation runs, and what each step samples. See docs/reference/distillation.md."""

    loss_fn: DivergenceConfig = DivergenceConfig()
    teacher: nemo_rl.TeacherConfig = nemo_rl.TeacherConfig(model_name=DEFAULT_TEACHER)
    """The model that the student learns from. It has its own worker, parallel layout and batching, with the same keys
    as the policy. The teacher is not trained, so it refuses `train_mb_tokens=auto`, `moe_aux_loss_coeff` and
    `freeze_moe_router`. See docs/reference/distillation.md.
    """

    env: nemo_rl.UnscoredEnvConfig = nemo_rl.UnscoredEnvConfig()

    def train(self, run: nemo_rl.Run) -> None:
        train(self, run)

    @property
    def models(self) -> dict[str, nemo_rl.PolicyConfig]:
        return {"policy": self.policy, "teacher": self.teacher.beside(self.policy)}

    def check_models(self, models: Mapping[str, nemo_rl.ModelInfo]) -> None:
        """Refuse models with different vocabularies, because their distributions are compared token by token."""
        student, teacher = models["policy"], models["teacher"]
        student_ids, teacher_ids = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
        differing = [token for token in student_ids | teacher_ids if student_ids.get(token) != teacher_ids.get(token)]
        if differing:
            difference = f"the token {min(differing)!r} differs"
        elif teacher.vocab_size < min(len(student_ids), student.vocab_size):
            difference = f"it has {teacher.vocab_size:,} tokens, and the student {len(student_ids):,}"
        else:
            return
        raise nemo_rl.UserError(
            f"teacher.model_name={teacher.name} has another vocabulary than the student: {difference}. Their "
            "distributions are compared token by token, so choose two models of one family."
        )

    @model_validator(mode="after")
    def _teacher_can_be_laid_out(self) -> Self:
        try:
            teacher = self.teacher.beside(self.policy)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        if teacher.has_auxiliary_loss or teacher.megatron_cfg.freeze_moe_router:
            raise ValueError("teacher.megatron_cfg has a key for training, but the teacher is not trained; remove it")
        if "auto" in (teacher.sequence_packing.train_mb_tokens, teacher.dynamic_batching.train_mb_tokens):
            raise ValueError("the teacher's train_mb_tokens=auto would need a training pass; set logprob_mb_tokens")
        return self

    @model_validator(mode="after")
    def _accuracy_has_a_reward(self) -> Self:
        envs = [settings.env for settings in self.rollout_settings]
        is_scored = any(env.reward or env.may_score_itself for env in envs)
        if self.checkpointing.metric_name == "validation/accuracy" and not is_scored:
            raise ValueError("checkpointing.metric_name=validation/accuracy needs a reward, such as env.reward=math")
        return self
