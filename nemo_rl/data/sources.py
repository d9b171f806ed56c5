"""Where rows come from: files, the hub or the built-in task."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.data.arithmetic import arithmetic, arithmetic_pairs
from nemo_rl.data.config import ARITHMETIC, DataConfig, PairDataConfig, SFTDataConfig, SourceConfig
from nemo_rl.data.files import find_files, read_file
from nemo_rl.data.formats.arrow import rows_of_batches
from nemo_rl.data.in_memory import MemoryRows
from nemo_rl.data.prompt_template import PromptTemplate
from nemo_rl.data.rows import Row
from nemo_rl.data.shapes import CHOSEN_COLUMNS, CONVERSATION_COLUMNS, KNOWN_COLUMNS, ColumnKeys
from nemo_rl.errors import UserError, first_line

# Hub data sets known by a short name: id, default subset, and the split to validate on.
_GSM8K = ("openai/gsm8k", "main", "test")
KNOWN = {"gsm8k": _GSM8K, "openai/gsm8k": _GSM8K}


@dataclass(frozen=True)
class Source:
    name: str
    keys: ColumnKeys
    identity: str  # changes whenever the rows do
    rows: Callable[[], Iterator[Row]]


def open_train(config: DataConfig, given: MemoryRows | None = None, usual_columns: bool = True) -> Source:
    return _open(config, config.train, validation=False, given=given, usual_columns=usual_columns)


def open_validation(config: DataConfig, given: MemoryRows | None = None, usual_columns: bool = True) -> Source | None:
    """The configured one, or else the one that comes with a known training set."""
    train = config.train
    if config.validation.name:
        return _open(config, config.validation, validation=True, like=train, given=given, usual_columns=usual_columns)
    comes_with_one = train.name in (ARITHMETIC, *KNOWN) and not (train.data_path or train.split_validation_size)
    # Any split but `train` may overlap the one to validate on.
    if comes_with_one and (train.split or "train").startswith("train"):
        return _open(config, train.model_copy(update={"split": None}), validation=True, usual_columns=usual_columns)
    return None


def _open(
    data: DataConfig,
    config: SourceConfig,
    validation: bool,
    like: SourceConfig | None = None,
    given: MemoryRows | None = None,
    usual_columns: bool = True,
) -> Source:
    """`like` lends its column keys, where the rows have those columns."""
    key = "data.validation" if validation else "data.train"
    allows_suspect = bool(data.allow_suspect_rows)
    chosen = [name for source in (config, like) if source for name in (source.input_key, source.output_key) if name]
    if isinstance(data, PairDataConfig):
        chosen += [data.chosen_key] if data.chosen_key else [*CHOSEN_COLUMNS, "chosen_ids", "completions", "response1"]
    if config.data_path == FROM_PYTHON:
        if given is None:
            raise UserError(f"{key}.data_path={FROM_PYTHON} stands for rows. Pass them from Python again.")
        identity = given.digest()

        def rows() -> Iterator[Row]:
            return iter(given)

    elif config.data_path:
        files = find_files(config.data_path, validation)
        named = {name.strip().lower() for name in chosen}
        known = {*KNOWN_COLUMNS, *named}
        # RL can do with a prompt alone. SFT cannot, so there a first line of "Question" is a title.
        lone = {*CONVERSATION_COLUMNS, "text", "input_ids", *named} if isinstance(data, SFTDataConfig) else known
        identity = repr([data.encoding, *((str(file), _digest(file)) for file in files)])

        def rows() -> Iterator[Row]:
            return chain.from_iterable(read_file(file, known, data.encoding, lone, allows_suspect) for file in files)

    elif config.name == ARITHMETIC:
        if not usual_columns:
            section = "data.train" if data.train.name == ARITHMETIC else key
            raise UserError(f"The built-in task has no rows for this algorithm. Set {section}.data_path to your data.")
        identity = f"{ARITHMETIC} {validation}"
        make = arithmetic_pairs if isinstance(data, PairDataConfig) else arithmetic

        def rows() -> Iterator[Row]:
            return (Row(columns, f"{ARITHMETIC}, row {n}") for n, columns in enumerate(make(validation), 1))

    else:
        dataset = _hub(config, validation, key)
        identity = f"{config.name} {dataset.split} {dataset._fingerprint}"

        def rows() -> Iterator[Row]:
            return rows_of_batches(dataset.with_format("arrow").iter(1024), str(config.name))

    if like and (first := next(rows(), None)):
        lent = {name: getattr(like, name) for name in ("input_key", "output_key") if not getattr(config, name)}
        config = config.model_copy(update={k: v for k, v in lent.items() if v and first.find(v.strip().lower())})
    keys = ColumnKeys(
        section=key,
        input=config.input_key,
        output=config.output_key,
        system=data.system_key,
        template=PromptTemplate.read(data.prompt_template) if data.prompt_template else None,
        allow_unused_columns=bool(data.allow_unused_columns),
        keep_tool_text=bool(data.keep_tool_text),
    )
    if allows_suspect:
        return Source(
            str(config.name), keys, f"{identity} suspect", lambda: (replace(row, may_be_suspect=True) for row in rows())
        )
    return Source(str(config.name), keys, identity, rows)


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}).") from error


def _hub(source: SourceConfig, validation: bool, key: str) -> Any:
    import datasets  # slow to import, and most runs do without

    # Otherwise each load is reported to a counter that is not on the hub.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name, subset, held_out = KNOWN.get(str(source.name), (source.name, None, "validation"))
    split = source.split or (held_out if validation else "train")
    try:
        return datasets.load_dataset(name, source.subset or subset, split=split)
    except Exception as error:  # hub, network and builder errors share no base class
        raise UserError(
            f"Cannot load split {split!r} of the data set {name} ({first_line(error)}). Check "
            f"{key}.dataset_name, .subset and .split, or give a file as {key}.data_path."
        ) from error
