"""The `data` section, and the tokenizer's."""

import codecs
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from nemo_rl.base.section import Section
from nemo_rl.chat.config import UnrenderedReasoning

ARITHMETIC = "arithmetic"

# In both, None stands for a user who has not chosen. Rows that need the choice are then refused.
type Overlong = Literal["drop", "truncate", "error"] | None


class SourceConfig(Section):
    data_path: str | None = Field(None, min_length=1)
    dataset_name: str | None = Field(None, min_length=1)
    subset: str | None = None
    split: str | None = None
    input_key: str | None = None
    output_key: str | None = None

    @property
    def name(self) -> str | None:
        return self.data_path or self.dataset_name

    @model_validator(mode="after")
    def _keys_have_an_effect(self) -> Self:
        if (self.subset or self.split) and (self.data_path or self.dataset_name in (None, ARITHMETIC)):
            raise ValueError("subset and split apply only to a hub data set; remove them or set dataset_name")
        return self


class TrainSourceConfig(SourceConfig):
    split_validation_size: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.name:
            raise ValueError("set data_path or dataset_name")
        if self.split_validation_size > 1 and self.split_validation_size % 1:
            raise ValueError("split_validation_size is a fraction below 1 or a whole number of rows")
        return self


class DataConfig(Section):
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
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)  # which also refuses codecs that are not for text, such as base64
        except (LookupError, ValueError):
            raise ValueError("name a text encoding that Python knows, such as utf-8, cp1250 or shift_jis") from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.validation.name and self.train.split_validation_size:
            raise ValueError("set data.validation or data.train.split_validation_size, not both")
        if (self.validation.input_key or self.validation.output_key) and not self.validation.name:
            raise ValueError("the column keys of data.validation need its data_path or dataset_name")
        return self


class PromptDataConfig(DataConfig):
    max_input_seq_length: PositiveInt | None = None


class PairDataConfig(DataConfig):
    unrendered_reasoning: UnrenderedReasoning = None
    chosen_key: str | None = Field(None, min_length=1)
    rejected_key: str | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _has_two_answers(self) -> Self:
        if self.train.output_key or self.validation.output_key:
            raise ValueError("output_key would be ignored, as a pair has two answers; set chosen_key and rejected_key")
        return self


class SFTDataOptions(Section):
    overlong: Overlong = None
    unrendered_reasoning: UnrenderedReasoning = None
    join_documents: bool = True
    inter_document_masking: bool = True
    packed_loss_mask: Literal["next_token", "token"] = "next_token"


class SFTDataConfig(SFTDataOptions, DataConfig):
    @property
    def options(self) -> SFTDataOptions:
        return SFTDataOptions(**self.model_dump(include=set(SFTDataOptions.model_fields)))
