"""A job's model and data, opened and checked against each other."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from nemo_rl.config import GRPOJob, Job, SFTJob
from nemo_rl.data.examples import Example
from nemo_rl.data.prepare import Prepared, prepare
from nemo_rl.data.problems import Problem, ProblemConverter
from nemo_rl.data.supervised import ExampleConverter
from nemo_rl.data.tokenizer import Encoder, load_tokenizer
from nemo_rl.envs.config import MATH
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.lora import target_layers

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Model:
    """Everything but its weights."""

    name: str  # a folder is absolute, because a cluster's workers have another working folder
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    generation_config: bytes | None  # the file, which an export passes on

    @classmethod
    def open(cls, job: Job) -> Self:
        policy, folder = job.policy, Path(job.policy.model_name).expanduser()
        name = str(folder.resolve()) if folder.is_dir() else policy.model_name
        config = pretrained.load_config(name)
        if policy.lora.enabled and policy.lora.target_modules:
            target_layers(pretrained.skeleton(config), policy.lora)
        generation_config = None
        with suppress(OSError):  # not every model has one
            generation_config = Path(str(cached_file(name, _GENERATION_CONFIG))).read_bytes()
        return cls(name, config, load_tokenizer(policy.tokenizer, name), generation_config)

    @property
    def vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def end_ids(self) -> set[int]:
        return {*self._generation_settings()[1], self.tokenizer.eos_token_id} - {None}

    def _generation_settings(self) -> tuple[dict[str, Any], list[int]]:
        """All of them, and the end-of-sequence ids among them."""
        settings = {"eos_token_id": getattr(self.config.get_text_config(), "eos_token_id", None)}
        with suppress(ValueError):  # as in transformers, a file that is not JSON counts as none
            settings = json.loads(self.generation_config or "")
        ends = settings.get("eos_token_id")
        return settings, ends if isinstance(ends, list) else [] if ends is None else [ends]

    def write_files(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        try:
            self.tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library raises plain exceptions for a full disk
            raise OSError(str(error)) from error
        content, (settings, ends) = self.generation_config, self._generation_settings()
        if self.tokenizer.eos_token_id not in (None, *ends):  # another tokenizer has taught it another end
            content = json.dumps(settings | {"eos_token_id": [*ends, self.tokenizer.eos_token_id]}, indent=2).encode()
        if content:
            (folder / _GENERATION_CONFIG).write_bytes(content)

    def check_positions(self, longest: int) -> None:
        if (limit := pretrained.max_positions(self.config)) and longest > limit:
            raise UserError(
                f"A sequence may reach {longest} tokens, but the model has {limit} positions. "
                f"Set policy.max_total_sequence_length={limit}."
            )


def load_problems(job: GRPOJob, model: Model, for_training: bool = True) -> Prepared[Problem]:
    if max(job.policy.generation.stop_token_ids or [0]) >= model.vocabulary:
        raise UserError(f"policy.generation.stop_token_ids must be below the vocabulary size, {model.vocabulary}.")
    max_length = job.policy.max_total_sequence_length
    converter = ProblemConverter(
        Encoder(model.tokenizer), max_length, model.vocabulary, job.data.system_prompt, MATH in job.env.reward
    )
    problems = prepare(job.data, converter, for_training, validation=job.grpo.val_period > 0 or not for_training)
    model.check_positions(min(problems.longest + job.max_new_tokens, max_length))
    return problems


def load_examples(job: SFTJob, model: Model) -> Prepared[Example]:
    converter = ExampleConverter(
        Encoder(model.tokenizer),
        job.policy.max_total_sequence_length,
        model.vocabulary,
        job.data.options,
        job.data.system_prompt,
        last_only=job.sft.only_unmask_final,
        everything=job.sft.unmask_all,
    )
    examples = prepare(job.data, converter, validation=job.sft.val_period > 0)
    model.check_positions(examples.longest)
    return examples


def capped[T](data: Prepared[T], job: Job) -> Prepared[T]:
    return replace(data, validation=data.validation[: job.loop.max_val_samples])


def describe[T](data: Prepared[T]) -> None:
    for section, summary in data.summaries.items():
        print(f"{section}: {summary.rows:,} rows" + "".join(f"\n  {line}" for line in summary.describe()))
