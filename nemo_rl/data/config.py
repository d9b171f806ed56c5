"""The `data` config section, with a subclass for each kind of row."""

import codecs
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from nemo_rl.base.section import Section
from nemo_rl.chat.config import UnrenderedReasoning

ARITHMETIC = "arithmetic"  # the `dataset_name` of the built-in task
SEEDS = "seeds"  # the `dataset_name` of the built-in rows for env.gym
MAX_SETS = 400  # in one list. Each keeps a file open, and a process may usually have 1,024
_MAX_NAME_LENGTH = 64
# No set may have these names, because metrics such as `train/rewards/NAME` have them in the same place.
RESERVED_SET_NAMES = ("rewards", "logged", "ended_by")
LENGTH_KEY = "policy.max_total_sequence_length"

# What to do with a row that is too long. None means that the user has not chosen, so such rows are refused.
type Overlong = Literal["drop", "truncate", "error"] | None


def _normalise_encoding(name: str) -> str:
    try:
        "a".encode(name)  # which also refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise ValueError("name a text encoding that Python knows, such as utf-8, cp1250 or shift_jis") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_normalise_encoding)]


class SourceConfig(Section):
    """One data set: where its rows come from, how they are read, and the settings that apply to it alone."""

    name: str | None = None
    """The set's name in metrics and overrides. In a list of sets, null means the name of its file or dataset. A single
    set needs no name. See docs/reference/mixtures.md.
    """

    data_path: str | None = Field(None, min_length=1)
    """A file, a folder or a glob to read rows from. It takes the place of `dataset_name`, and of that dataset's
    validation data. With null, `dataset_name` is used.
    """

    dataset_name: str | None = Field(None, min_length=1)
    """`arithmetic` for the built-in task, `seeds` for the built-in rows of `env.gym`, `gsm8k`, or the id of a dataset
    on the Hugging Face hub. Null names no dataset. With `env.gym`, `seeds` takes the place of `arithmetic`.
    """

    subset: str | None = None
    """The configuration of a hub dataset. Null means the dataset's default configuration."""

    split: str | None = None
    """The split of a hub dataset. Null means `train` for training data. For validation data it means `validation`, or
    `test` for GSM8K.
    """

    processor: str | None = Field(None, min_length=1)
    """A function `fn(row)`, named as `file.py:name`, that converts each row before it is read. It returns a dict, or
    None to skip the row. With null, rows are read as they are. See docs/reference/data.md#processors.
    """

    input_key: str | None = None
    """The column that holds the prompt. With null, the column is recognised by its name, such as `prompt` or
    `question`. See docs/reference/data.md#column-names.
    """

    output_key: str | None = None
    """The column that holds the reply to learn, or the answer for the reward. With null, the column is recognised by
    its name, such as `completion` or `answer`. Preference data takes `data.chosen_key` and `data.rejected_key` instead.
    """

    image_key: str | None = None
    """The column that holds a row's image, or its list of images. With null, it is `image` or `images`. Empty text
    means that no column does. See docs/reference/images.md.
    """

    chosen_key: str | None = Field(None, min_length=1)
    """`data.chosen_key` for this set alone."""

    rejected_key: str | None = Field(None, min_length=1)
    """`data.rejected_key` for this set alone."""

    system_key: str | None = Field(None, min_length=1)
    """`data.system_key` for this set alone."""

    system_prompt: str | None = None
    """`data.system_prompt` for this set alone. Empty text means no system prompt."""

    prompt_template: str | None = Field(None, min_length=1)
    """`data.prompt_template` for this set alone."""

    encoding: Encoding | None = None
    """`data.encoding` for this set alone."""

    overlong: Overlong = None
    """`data.overlong` for this set alone."""

    max_input_seq_length: PositiveInt | None = None
    """`data.max_input_seq_length` for this set alone."""

    max_total_sequence_length: int | None = Field(None, ge=2)
    """The most tokens in a sequence of this set. It cannot exceed `policy.max_total_sequence_length`."""

    max_new_tokens: PositiveInt | None = None
    """`policy.generation.max_new_tokens` for this set alone."""

    max_rollout_turns: PositiveInt | None = None
    """The algorithm's `max_rollout_turns` for this set alone."""

    env: dict[str, Any] | None = None
    """Keys of the `env` section for this set alone, such as `{reward: code}`. See
    docs/reference/mixtures.md#settings-of-a-set.
    """

    @property
    def location(self) -> str | None:
        """The path, or else the name of the data set. None if there is no source."""
        return self.data_path or self.dataset_name

    @property
    def default_name(self) -> str:
        """What a set without a name is called beside other sets: its file's stem, or the end of its hub id."""
        path = PurePath(self.location or "")
        name = path.name.partition(".")[0] if self.data_path else path.name
        return name if _is_set_name(name) and not set(name) & set("*?[<") else ""

    @model_validator(mode="before")
    @classmethod
    def _a_game_needs_no_source(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("data_path") or values.get("dataset_name"):
            return values
        has_game = isinstance(values.get("env"), dict) and values["env"].get("gym")
        return values | {"dataset_name": SEEDS} if has_game else values

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is not None and not _is_set_name(name):
            raise ValueError(
                f"a name becomes part of metrics' names, so it has 1 to {_MAX_NAME_LENGTH} printable characters, no /, "
                f"and is none of {', '.join(RESERVED_SET_NAMES)}"
            )
        return name

    @model_validator(mode="after")
    def _check_hub_keys(self) -> Self:
        if (self.subset or self.split) and (self.data_path or self.dataset_name in (None, ARITHMETIC, SEEDS)):
            raise ValueError("subset and split apply only to a hub data set; remove them or set dataset_name")
        return self


class TrainSourceConfig(SourceConfig):
    """A set of `data.train`, from which validation rows may be held out."""

    weight: NonNegativeFloat | None = None
    """The set's share of the training rows, relative to the other sets' weights. Null means 1 if another set has a
    weight. If none has, sets are mixed in proportion to their sizes. A set of weight 0 is not trained on.
    """

    split_validation_size: NonNegativeFloat = 0.0
    """How many training rows to hold out for validation: a fraction below 1, or a whole number of rows. 0 holds out
    none. They become a validation set with this set's name and settings.
    """

    @model_validator(mode="after")
    def _check_source_and_split_size(self) -> Self:
        if not self.location:
            raise ValueError("set data_path or dataset_name")
        if self.split_validation_size > 1 and self.split_validation_size % 1:
            raise ValueError("split_validation_size is a fraction below 1 or a whole number of rows")
        return self


class ValidationSourceConfig(SourceConfig):
    """A set of `data.validation`."""

    num_generations_per_prompt: PositiveInt | None = None
    """The algorithm's `num_val_generations_per_prompt` for this set alone: 1 is greedy, and more are sampled."""


class DataConfig(Section):
    """The keys that every job has. An algorithm that reads plain rows uses this class as it is."""

    train: TrainSourceConfig | list[TrainSourceConfig] = TrainSourceConfig(dataset_name=ARITHMETIC)
    """The source of the training rows, or a list of sets to mix, each with these keys. See
    docs/reference/mixtures.md.
    """

    validation: ValidationSourceConfig | list[ValidationSourceConfig] = ValidationSourceConfig()
    """The source of the validation rows, or a list of sets, each with these keys. If it names none, the run validates
    on the rows that `data.train.split_validation_size` holds out, or on the validation data of `arithmetic`, `seeds` or
    `gsm8k`. With an empty list, it validates only on held-out rows.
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

    encoding: Encoding | None = None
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

    fetch_image_urls: bool | None = None
    """Whether to download the images that rows name by an http or https URL, once, into `data.cache_dir`. With false or
    null, these rows are refused.
    """

    keep_tool_text: bool | None = None
    """Whether to turn off the conversion of tools, calls and results into the form that chat templates expect. The
    template may then write them twice, or lose them. With false or null, they are converted. See
    docs/reference/chat-templates.md#tools.
    """

    @property
    def train_sources(self) -> list[TrainSourceConfig]:
        """The entries of `data.train`."""
        return self.train if isinstance(self.train, list) else [self.train]

    @property
    def validation_sources(self) -> list[ValidationSourceConfig]:
        """The entries of `data.validation`. There are none if it names no source."""
        if isinstance(self.validation, list):
            return self.validation
        return [self.validation] if self.validation.location else []

    @field_validator("train", "validation", mode="before")
    @classmethod
    def _read_one_set_or_a_list(cls, value: Any, info: ValidationInfo) -> Any:
        """Validate the shape that was given. pydantic would try both shapes, and report the mistakes of both."""
        kind: Any = TrainSourceConfig if info.field_name == "train" else ValidationSourceConfig
        if not isinstance(value, list | tuple):
            return kind.model_validate(value)
        if len(value) > MAX_SETS:
            raise ValueError(f"a list takes at most {MAX_SETS} sets, and this one has {len(value):,}; join some")
        if kind is TrainSourceConfig and not value:
            raise ValueError("name at least one set")
        return _with_names(TypeAdapter(list[kind]).validate_python(value))

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if all(source.weight == 0 for source in self.train_sources):
            raise ValueError("every set of data.train has the weight 0, so there is nothing to train on")
        return self

    @model_validator(mode="after")
    def _check_validation_source(self) -> Self:
        if isinstance(self.validation, list):
            return self
        if self.validation.location and not isinstance(self.train, list) and self.train.split_validation_size:
            raise ValueError("set data.validation or data.train.split_validation_size, not both")
        if not self.validation.location and (given := self.validation.model_dump(exclude_defaults=True)):
            if given.keys() & {"input_key", "output_key", "image_key"}:
                raise ValueError("the column keys of data.validation need its data_path or dataset_name")
            raise ValueError(f"data.validation.{next(iter(given))} needs data.validation.data_path or .dataset_name")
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
        if any(source.output_key for source in (*self.train_sources, *self.validation_sources)):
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


def _is_set_name(name: str) -> bool:
    is_plain = name.isprintable() and "/" not in name and name == name.strip()
    return is_plain and 0 < len(name) <= _MAX_NAME_LENGTH and name not in RESERVED_SET_NAMES


def _with_names[S: SourceConfig](sources: list[S]) -> list[S]:
    """Give each set of a list a name, and refuse a set without a source and two sets of one name."""
    named: dict[str, S] = {}
    for index, source in enumerate(sources):
        if not source.location:
            raise ValueError(f"the set {source.name or index} needs data_path or dataset_name")
        name = source.name or source.default_name
        if not name:
            raise ValueError(f"the set {source.location} needs a name")
        if name in named:
            raise ValueError(f"two sets are called {name}, and each needs a name of its own for its metrics")
        named[name] = source.model_copy(update={"name": name})
    return list(named.values())
