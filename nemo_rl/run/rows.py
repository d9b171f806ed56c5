"""A job's rows: choosing the converter for its kind, preparing the data with it, and checking the lengths."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

from transformers import PreTrainedConfig

from nemo_rl.base.streams import say, warn
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.converter import MAX_EPISODE_TOKENS, LengthLimit
from nemo_rl.data.examples import Example
from nemo_rl.data.order import Subset
from nemo_rl.data.pairs import PairConverter
from nemo_rl.data.plain_rows import PlainRowConverter
from nemo_rl.data.prepare import Prepared, prepare
from nemo_rl.data.problems import EpisodeRows, Problem, ProblemConverter
from nemo_rl.data.rows import MemoryRows
from nemo_rl.data.supervised import ExampleConverter
from nemo_rl.envs.names import MATH
from nemo_rl.envs.program import Description
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.reward_head import scoring_pad_id
from nemo_rl.run.job import ExampleConfig, ExampleJob, Job, PairJob, RolloutJob

type GivenRows = Mapping[str, MemoryRows]  # the rows that a Python caller has passed, by the section that they replace

LEAST_ROOM = 0.25  # a prompt is too long if it leaves less than this share of `max_new_tokens`
DEFAULT_VALIDATION_ROWS = 256


def load_rows(job: Job, model: ModelInfo, given: GivenRows) -> Prepared[Any]:
    """The training and validation rows of any job. A job with multi-turn episodes loads them through its `Task`."""
    if isinstance(job, RolloutJob):
        return load_problems(job, model, given)
    if isinstance(job, PairJob):
        return load_pairs(job, model, given)
    if isinstance(job, ExampleJob):
        return load_examples(job, model, given)
    return prepare(job.data, PlainRowConverter(), validation=job.loop.val_period > 0, given=given)


def load_problems(
    job: RolloutJob, model: ModelInfo, given: GivenRows, for_training: bool = True, program: Description | None = None
) -> Prepared[Problem]:
    """The prompts of a job that samples. `program` describes the user's code, if episodes have several turns."""
    env, generation = job.env, job.policy.generation
    limit = length_limit(job, model.config)
    model.stop_ids(generation)  # refuses ids outside the vocabulary before any data is read
    if not job.policy.max_total_sequence_length and (generation.max_new_tokens or 0) > limit.tokens:
        remedy = f"Lower it, or raise {limit.key}." if limit.key else "Lower it."
        raise UserError(f"policy.generation.max_new_tokens={job.max_new_tokens} is more than {limit.name}. {remedy}")
    if not (model.encoder.turn_ends.stops or generation.stop_strings or generation.stop_token_ids):
        warn(
            "The chat template has no token that ends a turn, so completions may run to their limit. Set "
            "policy.generation.stop_strings, or use a tokenizer that has the template's tokens."
        )

    episode_rows = None
    if program:
        episode_rows = EpisodeRows(
            tools=program.tools,
            may_lack_prompt=bool(env.environment),
            for_agent=bool(env.agent),
            code_reads_rows=bool(env.environment or env.user),
        )
    may_score_itself = env.reward is None and bool(env.agent or (program and program.has_get_reward))
    converter = ProblemConverter(
        encoder=model.encoder,
        limit=limit,
        vocabulary=model.vocab_size,
        system_prompt=job.data.system_prompt,
        needs_answer=MATH in env.functions and not may_score_itself,
        has_own_reward=env.functions not in ([], [MATH]) or bool(program),
        episodes=episode_rows,
        max_prompt=job.data.max_input_seq_length,
        overlong=job.data.overlong,
        least_room=math.ceil(LEAST_ROOM * min(job.max_new_tokens, limit.tokens)),
    )
    needs_validation = job.loop.val_period > 0 or not for_training
    problems = prepare(job.data, converter, train=for_training, validation=needs_validation, given=given)
    if not (for_training or problems.validation):
        raise UserError("There is nothing to evaluate on. Set data.validation.data_path or .dataset_name.")
    longest = min(problems.longest + job.max_new_tokens, limit.tokens)
    check_positions(model, longest)
    if for_training:
        _check_budgets(job, longest)
    return problems


def load_examples(job: ExampleJob, model: ModelInfo, given: GivenRows) -> Prepared[Example]:
    section = cast(ExampleConfig, job.loop)
    converter = ExampleConverter(
        model.encoder,
        length_limit(job, model.config),
        model.vocab_size,
        job.data.options,
        job.data.system_prompt,
        last_only=section.only_unmask_final,
        everything=section.unmask_all,
    )
    examples = prepare(job.data, converter, validation=section.val_period > 0, given=given)
    check_positions(model, examples.longest)
    _check_budgets(job, examples.longest)
    return examples


def load_pairs(job: PairJob, model: ModelInfo, given: GivenRows) -> Prepared[Example]:
    converter = PairConverter(
        encoder=model.encoder,
        limit=length_limit(job, model.config),
        vocabulary=model.vocab_size,
        overlong=job.data.overlong,
        system_prompt=job.data.system_prompt,
        chosen_key=job.data.chosen_key,
        rejected_key=job.data.rejected_key,
        for_scores=job.policy.has_score_head,
        pad_id=scoring_pad_id(model.tokenizer, model.config),
        unrendered_reasoning=job.data.unrendered_reasoning,
    )
    pairs = prepare(job.data, converter, validation=job.loop.val_period > 0, given=given)
    check_positions(model, pairs.longest)
    _check_budgets(job, pairs.longest)
    return pairs


def length_limit(job: Job, policy_config: PreTrainedConfig) -> LengthLimit:
    """The most tokens of a sequence: the user's limit, or else the fewest positions that any of the job's models has.

    If the user sets no limit, a multi-turn episode has at most `MAX_EPISODE_TOKENS`.
    """
    stated = job.policy.max_total_sequence_length
    positions = pretrained.max_positions(policy_config)
    # An episode can grow to the limit, so the limit must fit the model. Other sequences are checked once tokenised.
    has_episodes = isinstance(job, RolloutJob) and job.env.program
    if stated and not (has_episodes and positions and positions < stated):
        return LengthLimit.stated(stated)
    limit = LengthLimit.of_model(positions)
    if has_episodes and not stated and limit.tokens > MAX_EPISODE_TOKENS:
        limit = LengthLimit.by_default(MAX_EPISODE_TOKENS)
    for name, settings in job.models.items():
        if name != "policy":
            config = pretrained.load_config(pretrained.resolve_name(settings.model_name), section=name)
            other_positions = pretrained.max_positions(config)
            if other_positions and other_positions < limit.tokens:
                limit = LengthLimit.of_model(other_positions, name)
    return limit


def longest_sequence(job: Job, model: ModelInfo) -> int:
    """Read the data of a job without multi-turn episodes, and return the most tokens that a sequence can have."""
    longest = load_rows(job, model, {}).longest
    if isinstance(job, RolloutJob):
        return min(longest + job.max_new_tokens, length_limit(job, model.config).tokens)
    return longest


def check_positions(model: ModelInfo, longest: int) -> None:
    """Refuse sequences of `longest` tokens if the model has fewer positions."""
    if model.max_positions and longest > model.max_positions:
        which = "model" if model.section == "policy" else model.section
        raise UserError(
            f"A sequence may reach {longest} tokens, but the {which} has {model.max_positions} positions. "
            f"Set policy.max_total_sequence_length={model.max_positions}."
        )


def validation_rows[T](job: Job, rows: Sequence[T]) -> Sequence[T]:
    """Choose the rows to validate on. Validation pauses training, so the default caps them, except for a hold-out."""
    default = None if job.data.train.split_validation_size else DEFAULT_VALIDATION_ROWS
    return _fixed_sample(rows, default if job.loop.max_val_samples == "auto" else job.loop.max_val_samples)


def evaluation_rows[T](job: Job, rows: Sequence[T]) -> Sequence[T]:
    """An evaluation takes all rows, unless the user has set a limit."""
    return _fixed_sample(rows, None if job.loop.max_val_samples == "auto" else job.loop.max_val_samples)


def describe[T](data: Prepared[T]) -> None:
    """Print how many rows each source has, and what became of them."""
    for section, summary in data.summaries.items():
        say(f"{section}: {summary.rows:,} rows")
        for line in summary.describe():
            say(f"  {line}")


def _fixed_sample[T](rows: Sequence[T], limit: int | None) -> Sequence[T]:
    """Pick up to `limit` rows, the same ones whatever the run's seed.

    They are picked at random, because files are often sorted by source or difficulty.
    """
    if limit is None or len(rows) <= limit:
        return rows
    return Subset(rows, range(limit), key="validation")


def _check_budgets(job: Job, longest: int) -> None:
    """Refuse a token budget that cannot hold the data's longest sequence."""
    for config in job.models.values():
        try:
            config.with_length(longest).check_budgets("set policy.max_total_sequence_length")
        except ValueError as error:
            raise UserError(f"{error}.") from None
