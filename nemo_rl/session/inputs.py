"""A job's model and data, opened and checked against each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.algorithms.config import SFTConfig
from nemo_rl.base.streams import say, warn
from nemo_rl.config import ExampleJob, Job, PairJob, RolloutJob
from nemo_rl.data.examples import Example
from nemo_rl.data.in_memory import MemoryRows
from nemo_rl.data.pairs import PairConverter
from nemo_rl.data.prepare import Prepared, prepare
from nemo_rl.data.problems import EpisodeRows, Problem, ProblemConverter
from nemo_rl.data.processor import model_file, processor_files
from nemo_rl.data.supervised import ExampleConverter
from nemo_rl.data.tokenizer import Encoder, load_tokenizer
from nemo_rl.data.turn_ends import GENERATION_CONFIG, end_ids, generation_settings
from nemo_rl.envs.program import Description
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.lora import target_layers, with_adapter
from nemo_rl.nn.reward_head import check_can_score, scoring_pad_id
from nemo_rl.nn.towers import has_towers
from nemo_rl.rewards.config import MATH


@dataclass(frozen=True)
class Model:
    """Everything but its weights."""

    name: str  # a folder is absolute
    config: PreTrainedConfig
    encoder: Encoder
    generation_config: bytes | None  # the file, which an export passes on
    processor_files: Mapping[str, bytes]  # likewise

    @classmethod
    def open(cls, job: Job) -> Self:
        policy, name = job.policy, pretrained.located(job.policy.model_name)
        config = pretrained.load_config(name)
        if policy.has_score_head:
            check_can_score(name, config)
        else:
            pretrained.check_generates(name, config)
        if policy.lora.enabled and policy.lora.target_modules:
            target_layers(pretrained.skeleton(config), policy.lora, warn)
        encoder = Encoder(load_tokenizer(policy.tokenizer, name), policy.tokenizer.chat_template_kwargs)
        processor = processor_files(name) if has_towers(config) else {}
        return cls(name, config, encoder, model_file(name, GENERATION_CONFIG), processor)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.encoder.tokenizer

    @property
    def vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a turn."""
        settings = generation_settings(self.generation_config, self.config)
        return frozenset(end_ids(self.encoder.turn_ends, self.tokenizer, settings))

    def write_files(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        try:
            self.tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library raises plain exceptions for a full disk
            raise OSError(str(error)) from error
        if self.generation_config:
            (folder / GENERATION_CONFIG).write_bytes(self.generation_config)
        for file, content in self.processor_files.items():
            (folder / file).write_bytes(content)

    def trained_weights(self, lora: LoRAConfig) -> int:
        model = pretrained.skeleton(self.config)
        model = with_adapter(model, lora) if lora.enabled else model
        return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    def fitting(self, length: int) -> int:
        """That length, or as much of it as the model has positions for."""
        return min(length, pretrained.max_positions(self.config) or length)

    def check_positions(self, longest: int) -> None:
        if (limit := pretrained.max_positions(self.config)) and longest > limit:
            raise UserError(
                f"A sequence may reach {longest} tokens, but the model has {limit} positions. "
                f"Set policy.max_total_sequence_length={limit}."
            )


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
