"""Rules for NeMo RL's data sets and prompt files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_rl.cli.importer.recipe import Recipe
from nemo_rl.cli.importer.verdicts import AS_HERE, OFF, Entry, Fate, dropped, refused, to, translated
from nemo_rl.errors import UserError, first_line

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
# There a conversation that is learned gets these tokens, unless its template has put them in.
_BOS = "{{ bos_token if bos_token and not text.startswith(bos_token) }}"
_EOS = "{{ eos_token if messages[-1].role == 'assistant' and not text.rstrip().endswith(eos_token) }}"
SOURCE_KEYS = ("dataset_name", "data_path", "subset", "split", "input_key", "output_key", *_RENAMED)


def source(entry: Entry) -> Fate:
    """Any of `SOURCE_KEYS`. They are read together, and with those of `data.default`."""
    section, recipe = entry.key.rpartition(".")[0], entry.recipe
    if section == "data.default":
        return translated({}, "it fills in data.train and data.validation")
    found = {name: _setting(recipe, section, name) for name in SOURCE_KEYS}
    given = {_RENAMED.get(name, name): value for name, value in found.items() if value is not None}
    if not given.keys() & {"dataset_name", "data_path"}:
        return dropped(OFF)
    name = str(given.pop("dataset_name", "ResponseDataset")).lower()
    if name in _HUB and entry.name == "data_path" and entry.value:
        return refused(f"dataset_name={name} would be read in its place. Set {section}.dataset_name=ResponseDataset")
    if name == "gsm8k" and entry.name == "dataset_name" and _learns_bare_answers(recipe, section):
        return refused(f"SFT learns its whole solutions here. If that will do, set {section}.extract_answer=false")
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
    system = {"data.system_key": "context"} if name == "squad" and section == "data.train" else {}
    return translated({f"{section}.{key}": value for key, value in values.items()} | system)


def _setting(recipe: Recipe, section: str, name: str) -> Any:
    """A key that a data set has overrules `data.default`, even if it is null."""
    own = recipe.get(section)
    return own[name] if isinstance(own, Mapping) and name in own else recipe.get(f"data.default.{name}")


def _learns_bare_answers(recipe: Recipe, section: str) -> bool:
    return recipe.algorithm == "sft" and _setting(recipe, section, "extract_answer") is not False


def _located(entry: Entry, given: dict[str, Any]) -> dict[str, Any]:
    """A `data_path` may also be an id on the hub."""
    path, columns = str(given["data_path"]), {key: own for key, own in given.items() if key.endswith("_key")}
    if found := entry.recipe.find(path):
        split = {"split": given["split"]} if found.is_dir() and "split" in given else {}
        return {"data_path": str(found), **columns, **split}
    if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", path) and not Path(path).suffix[1:].isalpha():
        return {"dataset_name": path, "split": "train"} | {key: own for key, own in given.items() if key != "data_path"}
    return {"data_path": path, **columns}


def held_out(entry: Entry) -> Fate:
    if entry.key.startswith("data.validation") or entry.value != _setting(entry.recipe, "data.train", entry.name):
        return dropped("only data.train's counts")
    if entry.recipe.get("data.validation") and entry.value:
        return translated({}, "data.validation alone is validated on, so these rows are trained on")
    return to("data.train.{}", lambda size: size or 0)(entry)


def of_training(entry: Entry, key: str, value: Any) -> Fate:
    """One setting serves all data here, so the training set and the validation set must agree on it."""
    sections = ["data.train", *(["data.validation"] if entry.recipe.get("data.validation") else [])]
    settings = [_setting(entry.recipe, section, entry.name) or None for section in sections]
    if (entry.value or None) not in settings:
        return dropped("a default that each data set overrules")
    if settings[0] != settings[-1]:
        return refused("one value serves all data here, and data.train and data.validation differ. Give both the same")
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
        text: str | None = "{% for message in messages %}{{ message.content }}{% endfor %}"
    elif entry.value.lower() == "default":
        return dropped(AS_HERE)
    elif not (text := entry.value if "{" in entry.value else _text(entry)):
        return refused("the file was not found")
    adds = [
        entry.recipe.get(f"data.add_{end}", True) and not entry.recipe.get("policy.generation")
        for end in ("bos", "eos")
    ]
    if any(adds):
        text = f"{{% set text %}}{text}{{% endset %}}{_BOS * adds[0]}{{{{ text }}}}{_EOS * adds[1]}"
    return to(entry.key, lambda _: text)(entry)


def special_token(entry: Entry) -> Fate:
    template = entry.recipe.get("policy.tokenizer", {}).get("chat_template", "default")
    if str(template).lower() == "default" or entry.recipe.get("policy.generation"):
        return translated({}, "the model's template is taken as it is, with its own special tokens")
    return translated({}, "with policy.tokenizer.chat_template")


def _text(entry: Entry) -> str | None:
    try:
        return path.read_text("utf-8-sig") if (path := entry.recipe.find(entry.value)) else None
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {entry.value}, which {entry.key} names ({first_line(error)}).") from error
