"""The importer's rules for data sets, prompt files and chat templates.

Each rule's docstring names the keys of the recipe that it is for. table.py assigns them. A recipe describes data sets
in `data.train` and `data.validation`, and `data.default` fills in the keys that they lack.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl.cli.importer.outcomes import (
    ALWAYS_DONE_HERE,
    OFF,
    Entry,
    Outcome,
    dropped,
    refused,
    set_to,
    translated,
)
from nemo_rl.cli.importer.recipe import Recipe
from nemo_rl.errors import UserError, first_line

# NeMo RL's built-in data sets, by name in lower case, with our settings for each. A recipe's keys override these.
_HUB_DATASETS: dict[str, dict[str, str]] = {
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
# NeMo RL's classes that read a `data_path`, by name in lower case, with their default columns.
_FILE_DATASETS: dict[str, dict[str, str]] = {
    "responsedataset": {"input_key": "input", "output_key": "output"},
    "openai_format": {"input_key": "messages"},
    "preferencedataset": {},
    "binarypreferencedataset": {},
}
# Our names for the keys that NeMo RL names differently.
_OUR_KEY_NAMES = {"chat_key": "input_key", "prompt_key": "input_key"}
# The keys that together say where a data set is, and which columns it has.
SOURCE_KEYS = ("dataset_name", "data_path", "subset", "split", "input_key", "output_key", *_OUR_KEY_NAMES)
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")

# NeMo RL adds these tokens to a conversation that it trains on, unless the template has put them in. This Jinja code
# does the same for the rendered conversation in the variable `text`.
_ADD_BOS = "{{ bos_token if bos_token and not text.startswith(bos_token) }}"
_ADD_EOS = "{{ eos_token if messages[-1].role == 'assistant' and not text.rstrip().endswith(eos_token) }}"
_JOIN_MESSAGES = "{% for message in messages %}{{ message.content }}{% endfor %}"


def source(entry: Entry) -> Outcome:
    """Any of `SOURCE_KEYS`, which are read together.

    The outcome of `dataset_name` or `data_path` has all the data set's settings.
    """
    recipe = entry.recipe
    section = entry.section
    if section == "data.default":
        return translated({}, "it fills in data.train and data.validation")
    given = {}  # the recipe's values, under our names for the keys
    for key in SOURCE_KEYS:
        value = _dataset_setting(recipe, section, key)
        if value is not None:
            given[_OUR_KEY_NAMES.get(key, key)] = value
    if "dataset_name" not in given and "data_path" not in given:
        return dropped(OFF)

    dataset = str(given.pop("dataset_name", "ResponseDataset")).lower()
    is_location_key = entry.name in ("dataset_name", "data_path")
    if dataset in _HUB_DATASETS and entry.name == "data_path" and entry.value:
        return refused(f"dataset_name={dataset} would be read in its place. Set {section}.dataset_name=ResponseDataset")
    if dataset == "gsm8k" and entry.name == "dataset_name" and _trains_on_bare_answers(recipe, section):
        return refused(f"SFT learns its whole solutions here. If that will do, set {section}.extract_answer=false")
    if dataset in _HUB_DATASETS:
        values = _HUB_DATASETS[dataset] | _without_data_path(given)
    elif dataset in _FILE_DATASETS and "data_path" in given:
        values = _FILE_DATASETS[dataset] | _locate_data(recipe, given)
    elif is_location_key:
        return refused(
            f"this data set has no counterpart. Save its rows as a file, and add {section}.dataset_name="
            f"ResponseDataset {section}.data_path=FILE to this command"
        )
    else:
        return dropped(OFF)

    if not is_location_key:
        our_name = _OUR_KEY_NAMES.get(entry.name, entry.name)
        return translated({f"{section}.{our_name}": values[our_name]}) if our_name in values else dropped(OFF)
    settings = {f"{section}.{key}": value for key, value in values.items()}
    if dataset == "squad" and section == "data.train":
        settings["data.system_key"] = "context"
    return translated(settings)


def validation_split(entry: Entry) -> Outcome:
    """`split_validation_size`, the share of the training set that is held out for validation."""
    if entry.key.startswith("data.validation") or entry.value != _dataset_setting(
        entry.recipe, "data.train", entry.name
    ):
        return dropped("only data.train's counts")
    if entry.recipe.get("data.validation") and entry.value:
        return translated({}, "data.validation alone is validated on, so these rows are trained on")
    return set_to(entry, entry.value or 0, key="data.train.split_validation_size")


def column(entry: Entry) -> Outcome:
    """`chosen_key`, `rejected_key` and `system_key`."""
    return _shared_by_all_data(entry, f"data.{entry.name}", entry.value)


def prompt_file(entry: Entry) -> Outcome:
    """`prompt_file`. The file's text goes into the config. If the file is not found, its path does, with a warning."""
    if not entry.value:
        return _shared_by_all_data(entry, "data.prompt_template", None)
    text = _read_named_file(entry)
    if text is not None:
        return _shared_by_all_data(entry, "data.prompt_template", text)
    outcome = _shared_by_all_data(entry, "data.prompt_template", entry.value)
    warning = f"{entry.value} was not found. Run where that path leads to it, or put its text in data.prompt_template."
    return replace(outcome, warning=warning) if outcome.values else outcome


def system_prompt_file(entry: Entry) -> Outcome:
    """`system_prompt_file`. The file's text goes into the config."""
    text = _read_named_file(entry) if entry.value else ""
    if text is None:
        return refused("the file was not found, from here or from a folder above the recipe")
    return _shared_by_all_data(entry, "data.system_prompt", text)


def environment(entry: Entry) -> Outcome:
    """`env_name`."""
    if not entry.recipe.has_generation:
        return dropped("nothing is sampled")
    if entry.value != "math":
        return refused("only the math environment has a counterpart. Import with env_name=math, and set env.reward")
    return translated({"env.reward": "math"}, "our own grader")


def chat_template(entry: Entry) -> Outcome:
    """`policy.tokenizer.chat_template`: "default", a template, a file, or null, which joins the messages' text."""
    template: str | None
    if entry.value is None:
        template = _JOIN_MESSAGES
    elif entry.value.lower() == "default":
        return dropped(ALWAYS_DONE_HERE)
    elif "{" in entry.value:
        template = entry.value
    else:
        template = _read_named_file(entry)
    if not template:
        return refused("the file was not found")

    add_bos = _ADD_BOS if entry.recipe.get("data.add_bos", True) else ""
    add_eos = _ADD_EOS if entry.recipe.get("data.add_eos", True) else ""
    if (add_bos or add_eos) and not entry.recipe.has_generation:
        template = "{% set text %}" + template + "{% endset %}" + add_bos + "{{ text }}" + add_eos
    return set_to(entry, template)


def special_token(entry: Entry) -> Outcome:
    """`data.add_bos` and `data.add_eos`. The rule `chat_template` builds them into a recipe's template."""
    template = entry.recipe.get("policy.tokenizer", {}).get("chat_template", "default")
    if str(template).lower() == "default" or entry.recipe.has_generation:
        return translated({}, "the model's template is taken as it is, with its own special tokens")
    return translated({}, "with policy.tokenizer.chat_template")


def _dataset_setting(recipe: Recipe, section: str, name: str) -> Any:
    """The value of a key for one data set. The data set's section overrules `data.default`, even with a null."""
    values = recipe.get(section)
    if isinstance(values, Mapping) and name in values:
        return values[name]
    return recipe.get(f"data.default.{name}")


def _shared_by_all_data(entry: Entry, our_key: str, value: Any) -> Outcome:
    """Set a key that applies to all data here. The recipe's training set and validation set must agree on it."""
    training_value = _dataset_setting(entry.recipe, "data.train", entry.name) or None
    validation_value = training_value
    if entry.recipe.get("data.validation"):
        validation_value = _dataset_setting(entry.recipe, "data.validation", entry.name) or None
    if (entry.value or None) not in (training_value, validation_value):
        return dropped("a default that each data set overrules")
    if training_value != validation_value:
        return refused("one value serves all data here, and data.train and data.validation differ. Give both the same")
    return translated({our_key: value}) if value else dropped(OFF)


def _trains_on_bare_answers(recipe: Recipe, section: str) -> bool:
    """Whether NeMo RL's SFT would train on GSM8K's final numbers, without the worked solutions."""
    return recipe.algorithm == "sft" and _dataset_setting(recipe, section, "extract_answer") is not False


def _locate_data(recipe: Recipe, given: dict[str, Any]) -> dict[str, Any]:
    """Our settings for a `data_path`, which in NeMo RL may be a file, a folder or an id on the hub."""
    data_path = str(given["data_path"])
    columns = {key: value for key, value in given.items() if key.endswith("_key")}
    if found := recipe.find_file(data_path):
        split = {"split": given["split"]} if found.is_dir() and "split" in given else {}
        return {"data_path": str(found), **columns, **split}
    has_file_extension = Path(data_path).suffix[1:].isalpha()
    if _HUB_ID.fullmatch(data_path) and not has_file_extension:
        return {"dataset_name": data_path, "split": "train"} | _without_data_path(given)
    return {"data_path": data_path, **columns}


def _without_data_path(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key != "data_path"}


def _read_named_file(entry: Entry) -> str | None:
    """The text of the file that the entry names, or None if it is not found."""
    try:
        path = entry.recipe.find_file(entry.value)
        return path.read_text("utf-8-sig") if path else None
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {entry.value}, which {entry.key} names ({first_line(error)}).") from error
