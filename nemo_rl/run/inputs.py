"""A job's data, prepared for its model."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import cast

from transformers import PreTrainedConfig

from nemo_rl.algorithms.config import SFTConfig
from nemo_rl.base.streams import say, warn
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config import DistillationJob, ExampleJob, Job, PairJob, RolloutJob
from nemo_rl.data.examples import Example
from nemo_rl.data.in_memory import MemoryRows
from nemo_rl.data.length import MOST_FOR_EPISODES, LengthLimit
from nemo_rl.data.pairs import PairConverter
from nemo_rl.data.prepare import Prepared, prepare
from nemo_rl.data.problems import EpisodeRows, Problem, ProblemConverter
from nemo_rl.data.supervised import ExampleConverter
from nemo_rl.envs.config import MATH
from nemo_rl.envs.program import Description
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.reward_head import scoring_pad_id
from nemo_rl.policy.roles import naming_the_teacher

# A prompt is too long if it leaves less than this share of `max_new_tokens`.
LEAST_ROOM = 0.25


def length_limit(job: Job, model: PreTrainedConfig) -> LengthLimit:
    """The most tokens of a sequence: the user's limit, or else the positions of the model and of its teacher.

    With no limit of the user's, an episode has at most `MOST_FOR_EPISODES`.
    """
    stated = job.policy.max_total_sequence_length
    positions = pretrained.max_positions(model)
    # An episode grows until it meets the limit, so the limit must fit. Other sequences are checked once they are known.
    grows = isinstance(job, RolloutJob) and job.env.program
    if stated and not (grows and positions and positions < stated):
        return LengthLimit.stated(stated)
    limit = LengthLimit.of_model(positions)
    if grows and not stated and limit.tokens > MOST_FOR_EPISODES:
        limit = LengthLimit.by_default(MOST_FOR_EPISODES)
    if isinstance(job, DistillationJob):
        with naming_the_teacher():
            teacher = pretrained.max_positions(pretrained.load_config(pretrained.located(job.teacher.model_name)))
        if teacher and teacher < limit.tokens:
            return LengthLimit.of_model(teacher, "teacher")
    return limit


def longest_sequence(job: Job, model: ModelInfo) -> int:
    """Read the data of a job without episodes, and return the most tokens that a sequence can have."""
    if isinstance(job, RolloutJob):
        return min(load_problems(job, model, {}).longest + job.max_new_tokens, length_limit(job, model.config).tokens)
    if isinstance(job, PairJob):
        return load_pairs(job, model, {}).longest
    return load_examples(cast(ExampleJob, job), model, {}).longest


def load_problems(
    job: RolloutJob,
    model: ModelInfo,
    given: Mapping[str, MemoryRows],
    for_training: bool = True,
    program: Description | None = None,
) -> Prepared[Problem]:
    """`program` describes the users' code, if episodes have several turns."""
    if max(job.policy.generation.stop_token_ids or [0]) >= model.vocabulary:
        raise UserError(f"policy.generation.stop_token_ids must be below the vocabulary size, {model.vocabulary}.")
    env, limit = job.env, length_limit(job, model.config)
    if not job.policy.max_total_sequence_length and (job.policy.generation.max_new_tokens or 0) > limit.tokens:
        remedy = f"Lower it, or raise {limit.key}." if limit.key else "Lower it."
        raise UserError(f"policy.generation.max_new_tokens={job.max_new_tokens} is more than {limit.name}. {remedy}")
    may_score_itself = env.reward is None and bool(env.agent or (program and program.has_get_reward))
    episodes = None
    if program:
        episodes = EpisodeRows(
            tools=program.tools,
            may_lack_prompt=bool(env.environment),
            for_agent=bool(env.agent),
            code_reads_rows=bool(env.environment or env.user),
        )
    converter = ProblemConverter(
        encoder=model.encoder,
        limit=limit,
        vocabulary=model.vocabulary,
        system_prompt=job.data.system_prompt,
        needs_answer=MATH in env.functions and not may_score_itself,
        has_own_reward=env.functions not in ([], [MATH]) or bool(program),
        episodes=episodes,
        max_prompt=job.data.max_input_seq_length,
        overlong=job.data.overlong,
        least_room=math.ceil(LEAST_ROOM * min(job.max_new_tokens, limit.tokens)),
    )
    if not (
        model.encoder.turn_ends.stops or job.policy.generation.stop_strings or job.policy.generation.stop_token_ids
    ):
        warn(
            "The chat template has no token that ends a turn, so completions may run to their limit. Set "
            "policy.generation.stop_strings, or use a tokenizer that has the template's tokens."
        )
    problems = prepare(job.data, converter, for_training, job.loop.val_period > 0 or not for_training, given)
    if not (for_training or problems.validation):
        raise UserError("There is nothing to evaluate on. Set data.validation.data_path or .dataset_name.")
    longest = min(problems.longest + job.max_new_tokens, limit.tokens)
    model.check_positions(longest)
    if for_training:
        _check_budgets(job, longest)
    return problems


def load_examples(job: ExampleJob, model: ModelInfo, given: Mapping[str, MemoryRows]) -> Prepared[Example]:
    loop = cast(SFTConfig, job.loop)
    converter = ExampleConverter(
        model.encoder,
        length_limit(job, model.config),
        model.vocabulary,
        job.data.options,
        job.data.system_prompt,
        last_only=loop.only_unmask_final,
        everything=loop.unmask_all,
    )
    examples = prepare(job.data, converter, validation=loop.val_period > 0, given=given)
    model.check_positions(examples.longest)
    _check_budgets(job, examples.longest)
    return examples


def load_pairs(job: PairJob, model: ModelInfo, given: Mapping[str, MemoryRows]) -> Prepared[Example]:
    converter = PairConverter(
        encoder=model.encoder,
        limit=length_limit(job, model.config),
        vocabulary=model.vocabulary,
        overlong=job.data.overlong,
        system_prompt=job.data.system_prompt,
        chosen_key=job.data.chosen_key,
        rejected_key=job.data.rejected_key,
        for_scores=job.policy.has_score_head,
        pad_id=scoring_pad_id(model.tokenizer, model.config),
        unrendered_reasoning=job.data.unrendered_reasoning,
    )
    pairs = prepare(job.data, converter, validation=job.loop.val_period > 0, given=given)
    model.check_positions(pairs.longest)
    _check_budgets(job, pairs.longest)
    return pairs


def _check_budgets(job: Job, longest: int) -> None:
    """Refuse a token budget that cannot hold the data's longest sequence."""
    for section, config in job.models.items():
        with naming_the_teacher() if section == "teacher" else nullcontext():
            try:
                config.with_length(longest).check_budgets("set policy.max_total_sequence_length")
            except ValueError as error:
                raise UserError(f"{error}.") from None


def describe[T](data: Prepared[T]) -> None:
    for section, summary in data.summaries.items():
        say(f"{section}: {summary.rows:,} rows")
        for line in summary.describe():
            say(f"  {line}")
