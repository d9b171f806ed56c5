"""A job's data, prepared for its model."""

from collections.abc import Mapping
from typing import cast

from nemo_rl.algorithms.config import SFTConfig
from nemo_rl.base.streams import say, warn
from nemo_rl.config import ExampleJob, PairJob, RolloutJob
from nemo_rl.data.examples import Example
from nemo_rl.data.in_memory import MemoryRows
from nemo_rl.data.pairs import PairConverter
from nemo_rl.data.prepare import Prepared, prepare
from nemo_rl.data.problems import EpisodeRows, Problem, ProblemConverter
from nemo_rl.data.supervised import ExampleConverter
from nemo_rl.envs.program import Description
from nemo_rl.errors import UserError
from nemo_rl.nn.reward_head import scoring_pad_id
from nemo_rl.rewards.config import MATH
from nemo_rl.session.model import Model


def load_problems(
    job: RolloutJob,
    model: Model,
    given: Mapping[str, MemoryRows],
    for_training: bool = True,
    program: Description | None = None,
) -> Prepared[Problem]:
    """`program` describes the users' code, if episodes have several turns."""
    if max(job.policy.generation.stop_token_ids or [0]) >= model.vocabulary:
        raise UserError(f"policy.generation.stop_token_ids must be below the vocabulary size, {model.vocabulary}.")
    env, max_length = job.env, job.policy.max_total_sequence_length
    may_score_itself = env.reward is None and bool(env.agent or (program and program.has_get_reward))
    rewards = MATH in env.functions and not may_score_itself, env.functions not in ([], [MATH]) or bool(program)
    episodes = EpisodeRows(program.tools, bool(env.environment), bool(env.agent)) if program else None
    max_length = model.fitting(max_length) if program else max_length
    converter = ProblemConverter(
        model.encoder,
        max_length,
        model.vocabulary,
        job.data.system_prompt,
        *rewards,
        episodes,
        job.data.max_input_seq_length,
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
    model.check_positions(min(problems.longest + job.max_new_tokens, max_length))
    return problems


def load_examples(job: ExampleJob, model: Model, given: Mapping[str, MemoryRows]) -> Prepared[Example]:
    loop = cast(SFTConfig, job.loop)
    converter = ExampleConverter(
        model.encoder,
        job.policy.max_total_sequence_length,
        model.vocabulary,
        job.data.options,
        job.data.system_prompt,
        last_only=loop.only_unmask_final,
        everything=loop.unmask_all,
    )
    examples = prepare(job.data, converter, validation=loop.val_period > 0, given=given)
    model.check_positions(examples.longest)
    return examples


def load_pairs(job: PairJob, model: Model, given: Mapping[str, MemoryRows]) -> Prepared[Example]:
    data, length = job.data, job.policy.max_total_sequence_length
    rows = data.overlong, data.system_prompt, data.chosen_key, data.rejected_key
    scoring = job.policy.has_score_head, scoring_pad_id(model.tokenizer, model.config)
    converter = PairConverter(model.encoder, length, model.vocabulary, *rows, *scoring)
    pairs = prepare(data, converter, validation=job.loop.val_period > 0, given=given)
    model.check_positions(pairs.longest)
    return pairs


def describe[T](data: Prepared[T]) -> None:
    for section, summary in data.summaries.items():
        say(f"{section}: {summary.rows:,} rows")
        for line in summary.describe():
            say(f"  {line}")
