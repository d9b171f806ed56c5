"""The `data` config section, with a subclass for each kind of row."""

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
    """A file, a folder or a glob to read rows from. It takes the place of `dataset_name`, and of that dataset's
    validation data. With null, `dataset_name` is used.
    """

    dataset_name: str | None = Field(None, min_length=1)
    """`arithmetic` for the built-in task, `gsm8k`, or the id of a dataset on the Hugging Face hub. Null names no
    dataset.
    """

    subset: str | None = None
    """The configuration of a hub dataset. Null means the dataset's default configuration."""

    split: str | None = None
    """The split of a hub dataset. Null means `train` for training data. For validation data it means `validation`, or
    `test` for GSM8K.
    """

    input_key: str | None = None
    """The column that holds the prompt. With null, the column is recognised by its name, such as `prompt` or
    `question`. See docs/reference/data.md#column-names.
    """

    output_key: str | None = None
    """The column that holds the reply to learn, or the answer for the reward. With null, the column is recognised by
    its name, such as `completion` or `answer`. Preference data takes `data.chosen_key` and `data.rejected_key` instead.
    """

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
    """How many training rows to hold out for validation: a fraction below 1, or a whole number of rows. 0 holds out
    none. It cannot be combined with `data.validation`.
    """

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
    """The source of the training rows."""

    validation: SourceConfig = SourceConfig()
    """The source of the validation rows. If it names none, the run validates on the rows that
    `data.train.split_validation_size` holds out, or on the validation data of `arithmetic` or `gsm8k`.
    """

    shuffle: bool = True
    """Whether each epoch takes the rows in a new random order. With false, they keep the order of the data."""

    system_prompt: str | None = None
    """A system message for the rows that have none. Null adds none."""

    system_key: str | None = Field(None, min_length=1)
    """The column that holds a row's own system message. With null, it is `system` or `system_prompt`."""

    prompt_template: str | None = Field(None, min_length=1)
    """Text, or the path of a text file, from which each prompt is built. `{}` stands for the row's prompt, and `{name}`
    for the column `name`. With null, prompts are used as they are. See docs/reference/data.md#prompt-templates.
    """

    cache_dir: str | None = Field(None, min_length=1)
    """The folder in which tokenised data is cached. Null means `nemo_rl` in `$XDG_CACHE_HOME`, or in `~/.cache`."""

    encoding: str | None = None
    """The encoding of text files, such as `cp1252`. Null means UTF-8. A file with a byte-order mark, such as a UTF-16
    file, is always read as the mark says.
    """

    overlong: Overlong = None
    """What happens to rows that exceed the length limit. `drop` leaves them out. `truncate` cuts the end off an example
    or a pair, and lets a prompt's completion be cut short. With `error` or null, they stop the run before it trains.
    See docs/reference/data.md#rows-that-are-too-long.
    """

    allow_validation_overlap: bool | None = None
    """Whether a row may be both trained on and validated on. With false or null, validation rows that are also training
    rows are left out of validation. See docs/reference/data.md#duplicates-between-training-and-validation.
    """

    allow_unused_columns: bool | None = None
    """Whether to accept rows with an unread column that looks like part of the prompt, such as `context`. The column is
    then left out. With false or null, these rows are refused. See docs/reference/data.md#columns-that-are-not-read.
    """

    allow_suspect_rows: bool | None = None
    """Whether to take rows that look like mistakes, such as a last row of totals, as they are written. With false or
    null, these rows are refused. See docs/reference/data.md#rows-that-look-like-mistakes.
    """

    keep_tool_text: bool | None = None
    """Whether to turn off the conversion of tools, calls and results into the form that chat templates expect. The
    template may then write them twice, or lose them. With false or null, they are converted. See
    docs/reference/chat-templates.md#tools.
    """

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
    """The most tokens in a prompt. `data.overlong` says what happens to longer prompts. With null, only
    `policy.max_total_sequence_length` limits them.
    """


class PairDataConfig(DataConfig):
    """The `data` section of jobs that train on preference pairs."""

    unrendered_reasoning: UnrenderedReasoning = None  # described in `SFTDataOptions`
    chosen_key: str | None = Field(None, min_length=1)
    """The column that holds the better answer of a pair. With null, the column is recognised by its name, such as
    `chosen`.
    """

    rejected_key: str | None = Field(None, min_length=1)
    """The column that holds the worse answer of a pair. With null, the column is recognised by its name, such as
    `rejected`.
    """

    @model_validator(mode="after")
    def _refuse_output_key(self) -> Self:
        if self.train.output_key or self.validation.output_key:
            raise ValueError("output_key would be ignored, as a pair has two answers; set chosen_key and rejected_key")
        return self


class SFTDataOptions(Section):
    """The keys that SFT's converter reads. They are a separate class, so that other keys do not affect the cache."""

    overlong: Overlong = None  # described in `DataConfig`
    unrendered_reasoning: UnrenderedReasoning = None
    """What happens to an answer's reasoning if the chat template leaves it out. `inline` learns it between `<think>`
    tags, and `drop` learns the answer without it. With null, these rows are refused. See
    docs/reference/sft.md#reasoning.
    """

    join_documents: bool = True
    """Whether to join `text` rows, and cut the result into full windows. With false, each document is one example. See
    docs/reference/sft.md#documents.
    """

    inter_document_masking: bool = True
    """Whether attention and positions restart at each document of a window or a pack. With false, the whole window or
    pack is one sequence.
    """

    packed_loss_mask: Literal["next_token", "token"] = "next_token"
    """How the `loss_mask` of a pre-packed row is aligned. With `next_token`, entry `i` governs the prediction of token
    `i + 1`, as NeMo writes it. With `token`, it governs the prediction of token `i`. See
    docs/reference/sft.md#pre-packed-rows.
    """


class SFTDataConfig(SFTDataOptions, DataConfig):
    """The `data` section of SFT."""

    @property
    def options(self) -> SFTDataOptions:
        """The part of this section that the converter takes."""
        return SFTDataOptions(**self.model_dump(include=set(SFTDataOptions.model_fields)))
