"""Rules for NeMo RL's data sets and prompt files."""

import re
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError, first_line
from nemo_rl.importer.verdicts import AS_HERE, OFF, Entry, Fate, dropped, refused, translated

# By NeMo RL's name: our keys of the source, which the recipe's own override.
_HUB: dict[str, dict[str, str]] = {
    "openmathinstruct-2": {
        "dataset_name": "nvidia/OpenMathInstruct-2",
        "split": "train_1M",
        "input_key": "problem",
        "output_key": "expected_answer",
    },
    "deepscaler": {"dataset_name": "agentica-org/DeepScaleR-Preview-Dataset", "split": "train", "output_key": "answer"},
    "aime2024": {"dataset_name": "HuggingFaceH4/aime_2024", "split": "train", "output_key": "answer"},
    "dapomath17k": {"dataset_name": "BytedTsinghua-SIA/DAPO-Math-17k", "split": "train"},
    "dapomathaime2024": {"dataset_name": "BytedTsinghua-SIA/AIME-2024", "split": "train"},
    "gsm8k": {"dataset_name": "openai/gsm8k", "split": "train"},
    "squad": {"dataset_name": "rajpurkar/squad", "split": "train", "input_key": "question", "output_key": "answers"},
    "helpsteer3": {"dataset_name": "nvidia/HelpSteer3", "subset": "preference", "split": "train"},
    "tulu3_sft_mixture": {"dataset_name": "allenai/tulu-3-sft-mixture", "split": "train"},
    "tulu3preference": {"dataset_name": "allenai/llama-3.1-tulu-3-8b-preference-mixture", "split": "train"},
}
# Those that read a `data_path`, with their usual columns.
_OWN: dict[str, dict[str, str]] = {
    "responsedataset": {"input_key": "input", "output_key": "output"},
    "openai_format": {"input_key": "messages"},
    "preferencedataset": {},
    "binarypreferencedataset": {},
}
_RENAMED = {"chat_key": "input_key", "prompt_key": "input_key"}
SOURCE_KEYS = ("dataset_name", "data_path", "subset", "split", "input_key", "output_key", *_RENAMED)


def source(entry: Entry) -> Fate:
    """Any of `SOURCE_KEYS`. They are read together, and with those of `data.default`."""
    section, recipe = entry.key.rpartition(".")[0], entry.recipe
    if section == "data.default":
        return translated({}, "it fills in data.train and data.validation")
    given = {
        _RENAMED.get(name, name): value
        for name in SOURCE_KEYS
        if (value := recipe.get(f"{section}.{name}", recipe.get(f"data.default.{name}"))) is not None
    }
    if not given.keys() & {"dataset_name", "data_path"}:
        return dropped(OFF)
    name = str(given.pop("dataset_name", "ResponseDataset")).lower()
    if name in _HUB:
        values = _HUB[name] | {key: own for key, own in given.items() if key != "data_path"}
    elif name in _OWN and "data_path" in given:
        values = _OWN[name] | _located(entry, given)
    elif entry.name in ("dataset_name", "data_path"):
        return refused(
            f"this data set has no counterpart. Save its rows as a file, and add {section}.dataset_name="
            f"ResponseDataset {section}.data_path=FILE to this command"
        )
    else:
        return dropped(OFF)
    if entry.name not in ("dataset_name", "data_path"):
        key = _RENAMED.get(entry.name, entry.name)
        return translated({f"{section}.{key}": values[key]}) if key in values else dropped(OFF)
    system = {"data.system_key": "context"} if name == "squad" else {}
    return translated({f"{section}.{key}": value for key, value in values.items()} | system)


def _located(entry: Entry, given: dict[str, Any]) -> dict[str, Any]:
    """A `data_path` may also be an id on the hub."""
    path, columns = str(given["data_path"]), {key: own for key, own in given.items() if key.endswith("_key")}
    if found := entry.recipe.find(path):
        return {"data_path": str(found), **columns}
    if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", path) and not Path(path).suffix[1:].isalpha():
        return {"dataset_name": path, "split": "train"} | {key: own for key, own in given.items() if key != "data_path"}
    return {"data_path": path, **columns}


def held_out(entry: Entry) -> Fate:
    if entry.recipe.get("data.validation") and entry.value:
        return dropped("data.validation is validated on, so these rows are trained on")
    return Fate("carried", {entry.key: entry.value or 0})


def of_training(entry: Entry, key: str, value: Any) -> Fate:
    """One setting serves all data here, so it is the training set's."""
    name = entry.name
    if entry.value != entry.recipe.get(f"data.train.{name}", entry.recipe.get(f"data.default.{name}")):
        return dropped("data.train's applies to all data")
    return translated({key: value}) if value else dropped(OFF)


def column(entry: Entry) -> Fate:
    return of_training(entry, f"data.{entry.name}", entry.value)


def prompt_file(entry: Entry) -> Fate:
    """Its text goes into the config. A file that is not found stays a path."""
    if not entry.value or (text := _text(entry)) is not None:
        return of_training(entry, "data.prompt_template", entry.value and text)
    fate = of_training(entry, "data.prompt_template", entry.value)
    missing = f"{entry.value} was not found. Run where that path leads to it, or put its text in data.prompt_template."
    return Fate(fate.kind, fate.values, fate.why, missing * bool(fate.values))


def system_prompt_file(entry: Entry) -> Fate:
    if entry.value and _text(entry) is None:
        return refused("the file was not found, from here or from a folder above the recipe")
    return of_training(entry, "data.system_prompt", entry.value and _text(entry))


def chat_template(entry: Entry) -> Fate:
    if entry.value is None:  # which there means none
        return translated({entry.key: "{% for message in messages %}{{ message.content }}{% endfor %}"})
    if entry.value.lower() == "default":
        return dropped(AS_HERE)
    if "{" in entry.value:
        return Fate("carried", {entry.key: entry.value})
    text = _text(entry)
    return translated({entry.key: text}) if text else refused("the file was not found")


def _text(entry: Entry) -> str | None:
    try:
        return path.read_text("utf-8-sig") if (path := entry.recipe.find(entry.value)) else None
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {entry.value}, which {entry.key} names ({first_line(error)}).") from error
