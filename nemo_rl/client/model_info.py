"""What is known of a model before its weights are loaded: its transformers config, its tokenizer and other files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from nemo_rl.base.streams import warn
from nemo_rl.chat.model_files import GENERATION_CONFIG, generation_settings, model_file, processor_files
from nemo_rl.chat.tokenizer import Encoder, load_tokenizer
from nemo_rl.chat.turn_ends import end_ids
from nemo_rl.checkpoint import source_files
from nemo_rl.checkpoint.lineage import LINEAGE_FILE, Lineage, read_lineage
from nemo_rl.checkpoint.model_finder import ModelFinder
from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Stops
from nemo_rl.nn import pretrained
from nemo_rl.nn.image_processor import ImageProcessor, placeholder_ids, takes_images
from nemo_rl.nn.lora import target_experts, target_layers, with_adapter
from nemo_rl.nn.reward_head import check_has_classifier, check_has_one_label
from nemo_rl.nn.towers import has_towers, unfreeze_vision_tower
from nemo_rl.policy.config import PolicyConfig


@dataclass(frozen=True)
class ModelInfo:
    """What is known of a model before its weights are loaded. A job's `check_models` hook gets one for each model.

    Attributes:
        config (transformers.PreTrainedConfig): The model's transformers config.
    """

    name: str  # a hub id, or the absolute path of a folder
    section: str  # the name of its config section, such as "policy"
    config: PreTrainedConfig
    encoder: Encoder
    # These files go into each checkpoint byte for byte, for an export to pass on.
    generation_config: bytes | None
    processor_files: Mapping[str, bytes]
    original_files: Mapping[str, bytes]  # the config and the tokenizer, as they were published
    lineage: Lineage
    finder: ModelFinder  # of the job or session. If the model is a checkpoint's copy, this keeps the folder in being

    @classmethod
    def open(cls, settings: PolicyConfig, finder: ModelFinder | None = None) -> Self:
        """Read the model that `settings` names. Raises a `UserError` if it cannot be used with these settings."""
        finder = finder or ModelFinder()
        section = settings.section
        name = finder.find(settings.key("model_name"), settings.model_name)
        config = pretrained.load_config(name, section=section)
        if settings.has_score_head:
            check_has_one_label(settings.model_name, config, section=section)
            if settings.scalar_output == "score":  # a critic is of use without an export
                check_has_classifier(config, "a reward model of it could not be loaded. Choose another model.")
        else:
            pretrained.check_generates(settings.model_name, config, section=section)
        if settings.lora.enabled and (settings.lora.target_modules or settings.lora.adapt_experts):
            meta_model = pretrained.meta_model(config)
            target_experts(meta_model, settings.lora, section)
            target_layers(meta_model, settings.lora, warn, section=section)
        tokenizer_name = name
        if settings.tokenizer.name and settings.tokenizer.name != settings.model_name:
            tokenizer_name = finder.find(settings.key("tokenizer.name"), settings.tokenizer.name, with_weights=False)
        tokenizer = load_tokenizer(settings.tokenizer.model_copy(update={"name": None}), tokenizer_name, section)
        tokenizer_files = source_files.tokenizer_files(tokenizer_name)
        image_processor = None
        if takes_images(config):
            image_processor = ImageProcessor(name, config, settings.processor_kwargs, section)
        elif settings.processor_kwargs or settings.train_vision_tower:
            key = settings.key("processor_kwargs" if settings.processor_kwargs else "train_vision_tower")
            raise UserError(f"{key} would be ignored, because {settings.model_name} takes no images. Remove it.")
        has_published_template = not (settings.tokenizer.chat_template or tokenizer_name != name)
        options = settings.tokenizer.chat_template_kwargs
        return cls(
            name=name,
            section=section,
            config=config,
            encoder=Encoder(tokenizer, options, section, image_processor, has_published_template),
            generation_config=model_file(name, GENERATION_CONFIG),
            processor_files=processor_files(name) if has_towers(config) else {},
            original_files=tokenizer_files | source_files.config_files(name),
            lineage=read_lineage(name),
            finder=finder,
        )

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's transformers tokenizer."""
        return self.encoder.tokenizer

    @property
    def vocab_size(self) -> int:
        """The number of rows in the embedding, which may exceed the number of tokens in the tokenizer."""
        return self.config.get_text_config().vocab_size

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that the model can read, if it states a limit."""
        return pretrained.max_positions(self.config)

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a turn."""
        settings = generation_settings(self.generation_config, self.config)
        return frozenset(end_ids(self.encoder.turn_ends, self.tokenizer, settings))

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        """The tokens that stand for images, which are never sampled. A text model has none."""
        return placeholder_ids(self.config)

    def stops(self, generation: GenerationConfig) -> Stops:
        """Where sampling stops: at the end of a turn, and at the config's `stop_token_ids` and `stop_strings`."""
        if max(generation.stop_token_ids or [0]) >= self.vocab_size:
            raise UserError(
                f"{self.section}.generation.stop_token_ids must be below the vocabulary size, {self.vocab_size}."
            )
        stop_ids = self.end_ids.union(generation.stop_token_ids or [])
        return Stops(stop_ids, generation.stop_strings or [], self.tokenizer, banned=self.placeholder_ids)

    def write_files(self, folder: Path) -> None:
        """Write everything but the weights into `folder`, a checkpoint's subfolder for model files."""
        self.config.save_pretrained(folder)
        try:
            self.tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library raises plain exceptions for a full disk
            raise OSError(str(error)) from error
        if self.generation_config:
            (folder / GENERATION_CONFIG).write_bytes(self.generation_config)
        source_files.write_files(self.processor_files, folder)
        source_files.write_files(self.original_files, folder / source_files.SOURCE_FILES)
        (folder / LINEAGE_FILE).write_text(self.lineage.model_dump_json(), "utf-8")

    def count_trained_weights(self, settings: PolicyConfig) -> int:
        model = pretrained.meta_model(self.config, whole=settings.train_vision_tower)
        if settings.train_vision_tower:
            unfreeze_vision_tower(model)
        if settings.lora.enabled:
            model = with_adapter(model, settings.lora)
        return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
