"""The `data` config section, with a subclass for each kind of row. docs/data.md describes the keys."""

import codecs
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from nemo_rl.base.section import Section
from nemo_rl.chat.config import UnrenderedReasoning

ARITHMETIC = "arithmetic"  # the `dataset_name` of the built-in task

# What to do with a row that is too long. None means that the user has not chosen, so such rows are refused.
type Overlong = Literal["drop", "truncate", "error"] | None


class SourceConfig(Section):
    """Where rows come from, and which of their columns to read. `data.validation` is one."""

    data_path: str | None = Field(None, min_length=1)
    dataset_name: str | None = Field(None, min_length=1)
    subset: str | None = None
    split: str | None = None
    input_key: str | None = None
    output_key: str | None = None

    @property
    def name(self) -> str | None:
        """The path, or else the name of the data set. None if there is no source."""
        return self.data_path or self.dataset_name

    @model_validator(mode="after")
    def _check_hub_keys(self) -> Self:
        if (self.subset or self.split) and (self.data_path or self.dataset_name in (None, ARITHMETIC)):
            raise ValueError("subset and split apply only to a hub data set; remove them or set dataset_name")
        return self


class TrainSourceConfig(SourceConfig):
    """`data.train`, from which validation rows may be held out."""

    split_validation_size: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _check_source_and_split_size(self) -> Self:
        if not self.name:
            raise ValueError("set data_path or dataset_name")
        if self.split_validation_size > 1 and self.split_validation_size % 1:
            raise ValueError("split_validation_size is a fraction below 1 or a whole number of rows")
        return self


class DataConfig(Section):
    """The keys that every job has. An algorithm that reads plain rows uses this class as it is."""

    train: TrainSourceConfig = TrainSourceConfig(dataset_name=ARITHMETIC)
    validation: SourceConfig = SourceConfig()
    shuffle: bool = True
    system_prompt: str | None = None
    system_key: str | None = Field(None, min_length=1)
    prompt_template: str | None = Field(None, min_length=1)
    cache_dir: str | None = Field(None, min_length=1)
    encoding: str | None = None
    overlong: Overlong = None
    allow_validation_overlap: bool | None = None
    allow_unused_columns: bool | None = None
    allow_suspect_rows: bool | None = None
    keep_tool_text: bool | None = None

    @field_validator("encoding")
    @classmethod
    def _normalise_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)  # which also refuses codecs that are not for text, such as base64
        except (LookupError, ValueError):
            raise ValueError("name a text encoding that Python knows, such as utf-8, cp1250 or shift_jis") from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _check_validation_source(self) -> Self:
        if self.validation.name and self.train.split_validation_size:
            raise ValueError("set data.validation or data.train.split_validation_size, not both")
        if (self.validation.input_key or self.validation.output_key) and not self.validation.name:
            raise ValueError("the column keys of data.validation need its data_path or dataset_name")
        return self


class PromptDataConfig(DataConfig):
    """The `data` section of jobs that sample from prompts."""

    max_input_seq_length: PositiveInt | None = None


class PairDataConfig(DataConfig):
    """The `data` section of jobs that train on preference pairs."""

    unrendered_reasoning: UnrenderedReasoning = None
    chosen_key: str | None = Field(None, min_length=1)
    rejected_key: str | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _refuse_output_key(self) -> Self:
        if self.train.output_key or self.validation.output_key:
            raise ValueError("output_key would be ignored, as a pair has two answers; set chosen_key and rejected_key")
        return self


class SFTDataOptions(Section):
    """The keys that SFT's converter reads. They are a separate class, so that other keys do not affect the cache."""

    overlong: Overlong = None
    unrendered_reasoning: UnrenderedReasoning = None
    join_documents: bool = True
    inter_document_masking: bool = True
    packed_loss_mask: Literal["next_token", "token"] = "next_token"


class SFTDataConfig(SFTDataOptions, DataConfig):
    """The `data` section of SFT."""

    @property
    def options(self) -> SFTDataOptions:
        """The part of this section that the converter takes."""
        return SFTDataOptions(**self.model_dump(include=set(SFTDataOptions.model_fields)))
