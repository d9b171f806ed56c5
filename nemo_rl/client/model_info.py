"""The model of a job without its weights: its config, tokenizer and other files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.base.streams import warn
from nemo_rl.chat.processor import model_file, processor_files
from nemo_rl.chat.tokenizer import Encoder, load_tokenizer
from nemo_rl.chat.turn_ends import GENERATION_CONFIG, end_ids, generation_settings
from nemo_rl.checkpoint import source_files
from nemo_rl.config import Job
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.lora import target_layers, with_adapter
from nemo_rl.nn.reward_head import check_can_score
from nemo_rl.nn.towers import has_towers


@dataclass(frozen=True)
class ModelInfo:
    """Everything but its weights."""

    name: str  # a folder is absolute
    config: PreTrainedConfig
    encoder: Encoder
    generation_config: bytes | None  # the file, which an export passes on
    processor_files: Mapping[str, bytes]  # likewise
    original_files: Mapping[str, bytes]  # the config and the tokenizer as they were published, for the same purpose

    @classmethod
    def open(cls, job: Job) -> Self:
        policy, name = job.policy, pretrained.located(job.policy.model_name)
        config = pretrained.load_config(name)
        if policy.has_score_head:
            check_can_score(name, config)
        else:
            pretrained.check_generates(name, config)
        if policy.lora.enabled and policy.lora.target_modules:
            target_layers(pretrained.meta_model(config), policy.lora, warn)
        encoder = Encoder(load_tokenizer(policy.tokenizer, name), policy.tokenizer.chat_template_kwargs)
        processor = processor_files(name) if has_towers(config) else {}
        originals = source_files.tokenizer_files(policy.tokenizer.name or name) | source_files.config_files(name)
        return cls(name, config, encoder, model_file(name, GENERATION_CONFIG), processor, originals)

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
        source_files.write_files(self.processor_files, folder)
        source_files.write_files(self.original_files, folder / source_files.SOURCE_FILES)

    def trained_weights(self, lora: LoRAConfig) -> int:
        model = pretrained.meta_model(self.config)
        model = with_adapter(model, lora) if lora.enabled else model
        return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    def check_positions(self, longest: int) -> None:
        if (limit := pretrained.max_positions(self.config)) and longest > limit:
            raise UserError(
                f"A sequence may reach {longest} tokens, but the model has {limit} positions. "
                f"Set policy.max_total_sequence_length={limit}."
            )
