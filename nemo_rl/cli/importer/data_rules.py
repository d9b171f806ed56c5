"""The importer's rules for data sets, prompt files and chat templates.

Each rule's docstring names the keys of the recipe that it is for. table.py assigns them. A rule for a set's key also
gets the keys that the set takes from `data.default`, as if the set had them itself.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl.cli.importer import image_rules
from nemo_rl.cli.importer.dataset_kinds import CLEVR, CLEVR_SPLITS, FILE_DATASETS, HUB_DATASETS
from nemo_rl.cli.importer.outcomes import (
    ALWAYS_DONE_HERE,
    OFF,
    Entry,
    Outcome,
    dropped,
    refused,
    set_to,
    translated,
    unknown_key,
)
from nemo_rl.cli.importer.recipe import Recipe
from nemo_rl.cli.importer.sets import RecipeSet
from nemo_rl.errors import UserError, first_line

# Our names for the keys that NeMo RL names differently.
_OUR_KEY_NAMES = {"chat_key": "input_key", "prompt_key": "input_key"}
# The keys that together say where a data set is, and which columns it has.
SOURCE_KEYS = ("dataset_name", "data_path", "subset", "split", "input_key", "output_key", *_OUR_KEY_NAMES)
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
# NeMo RL's example of a function that mixes data loaders. It takes one batch from each, in every step.
_EQUAL_BATCHES = "examples.custom_dataloader.custom_dataloader.example_custom_dataloader"

# NeMo RL adds these tokens to a conversation that it trains on, unless the template has put them in. This Jinja code
# does the same for the rendered conversation in the variable `text`.
_ADD_BOS = "{{ bos_token if bos_token and not text.startswith(bos_token) }}"
_ADD_EOS = "{{ eos_token if messages[-1].role == 'assistant' and not text.rstrip().endswith(eos_token) }}"
_JOIN_MESSAGES = "{% for message in messages %}{{ message.content }}{% endfor %}"


def source(entry: Entry) -> Outcome:
    """Any of `SOURCE_KEYS`, which are read together.

    The outcome of `data_path`, or of `dataset_name` for a built-in data set, has all the set's settings.
    """
    dataset = entry.dataset
    section, kind = dataset.section, dataset.kind
    location_key = "dataset_name" if kind in HUB_DATASETS else "data_path"
    if kind in HUB_DATASETS and entry.name == "data_path" and dataset.stated.get("data_path"):
        return refused(f"dataset_name={kind} would be read in its place. Set {section}.dataset_name=ResponseDataset")
    if kind == "gsm8k" and entry.name == "dataset_name" and _trains_on_bare_answers(entry.recipe, dataset):
        return refused(f"SFT learns its whole solutions here. If that will do, set {section}.extract_answer=false")
    if kind == CLEVR and dataset.get("split") not in (None, *CLEVR_SPLITS):
        return refused(f"{kind} has the splits {', '.join(CLEVR_SPLITS)}")

    values = _source_settings(entry.recipe, dataset)
    if values is None and entry.name in ("dataset_name", "data_path") and dataset.has_source:
        return refused(
            f"this data set has no counterpart. Save its rows as a file, and add {section}.dataset_name="
            f"ResponseDataset {section}.data_path=FILE to this command"
        )
    if values is None:
        return dropped(OFF)
    if entry.name == location_key:
        settings = {f"{dataset.our_section}.{key}": value for key, value in values.items()}
        if kind == "squad":
            settings |= _for_one_set_or_all(entry, "system_key", "system_key", dataset.get("system_key")).values
        return image_rules.with_tower_setting(translated(settings), entry.recipe)
    if entry.name == "dataset_name":
        return translated({}, "with data_path")
    our_name = _OUR_KEY_NAMES.get(entry.name, entry.name)
    return translated({f"{dataset.our_section}.{our_name}": values[our_name]}) if our_name in values else dropped(OFF)


def set_without_keys(entry: Entry) -> Outcome:
    """`data.train`, `data.validation` or an entry of their lists, if it is empty or is no mapping."""
    if entry.key in entry.recipe.sets.by_section:
        return translated({}, "data.default fills it in")
    return refused("a data set is a mapping, with dataset_name or data_path") if entry.value else dropped(OFF)


def named_validation_path(entry: Entry) -> Outcome:
    """An entry of `data.val_data_paths`, where DPO and reward models name their validation sets."""
    dataset = entry.recipe.sets.by_section.get(entry.key)
    if dataset is None or not isinstance(entry.value, str):
        return unknown_key(entry)
    values = _locate_data(entry.recipe, {"data_path": entry.value})
    return translated({f"{dataset.our_section}.{key}": value for key, value in values.items()})


def validation_split(entry: Entry) -> Outcome:
    """`split_validation_size`, the share of a training set that is held out for validation."""
    dataset, sets = entry.dataset, entry.recipe.sets
    if not dataset.is_training:
        return dropped("only data.train's counts")
    if entry.value and not sets.are_lists and dataset not in sets.validated_on:
        return translated({}, "data.validation alone is validated on, so these rows are trained on")
    return set_to(entry, entry.value or 0, key=f"{dataset.our_section}.split_validation_size")


def column(entry: Entry) -> Outcome:
    """`chosen_key`, `rejected_key` and `system_key`."""
    if entry.value and entry.name != "system_key" and not entry.recipe.has_pairs:
        return refused("only DPO and reward models read pairs")
    return _for_one_set_or_all(entry, entry.name, entry.name, entry.value)


def prompt_file(entry: Entry) -> Outcome:
    """`prompt_file`. The file's text goes into the config. If the file is not found, its path does, with a warning."""
    if not entry.value:
        return dropped(OFF)
    text = _read_named_file(entry)
    outcome = _for_one_set_or_all(entry, entry.name, "prompt_template", entry.value if text is None else text)
    if text is not None:
        return outcome
    (our_key,) = outcome.values
    warning = f"{entry.value} was not found. Run where that path leads to it, or put its text in {our_key}."
    return replace(outcome, warning=warning)


def system_prompt_file(entry: Entry) -> Outcome:
    """`system_prompt_file`. The file's text goes into the config."""
    text = _read_named_file(entry) if entry.value else ""
    if text is None:
        return refused("the file was not found, from here or from a folder above the recipe")
    return _for_one_set_or_all(entry, entry.name, "system_prompt", text)


def input_length_of_set(entry: Entry) -> Outcome:
    """A set's `max_input_seq_length`. It limits the prompt if the job samples, and otherwise the whole sequence."""
    recipe = entry.recipe
    limits_of_all = [recipe.get("policy.max_total_sequence_length"), recipe.get("data.max_input_seq_length")]
    if not entry.value or any(limit and limit <= entry.value for limit in limits_of_all):
        return dropped("no lower than the limit of all data")
    our_name = "max_input_seq_length" if recipe.has_generation else "max_total_sequence_length"
    warning = "A set's max_input_seq_length applies here, whereas NeMo RL reads only data.max_input_seq_length."
    return replace(translated({f"{entry.dataset.our_section}.{our_name}": entry.value}), warning=warning)


def environment(entry: Entry) -> Outcome:
    """`env_name`. `math` has a counterpart, and so have the environments of recipes with images."""
    if not entry.recipe.has_generation:
        return dropped("nothing is sampled")
    if entry.value == "math":
        return translated({"env.reward": "math"}, "our own grader")
    if entry.recipe.get(f"env.{entry.value}.reward_functions"):
        return image_rules.environment(entry)
    reason = "only the math environment, and those with reward_functions, have a counterpart"
    if entry.value == "code":
        reason = "it runs code as a tool between turns, whereas our reward code runs a row's tests"
    our_key = "the set's env.reward" if entry.recipe.sets.are_lists else "env.reward"
    return refused(f"{reason}. Import with env_name=math, and set {our_key}")


def multiple_dataloaders(entry: Entry) -> Outcome:
    """`data.use_multiple_dataloader`, and beside it `num_prompts_per_dataloader` and `custom_dataloader`."""
    recipe = entry.recipe
    if not entry.sibling("use_multiple_dataloader"):
        return dropped(OFF)
    if recipe.algorithm != "grpo":
        return refused("only NeMo RL's GRPO has several data loaders. Set data.use_multiple_dataloader=false")
    if entry.name != "use_multiple_dataloader":
        return translated({}, "with data.use_multiple_dataloader")
    if entry.sibling("custom_dataloader") != _EQUAL_BATCHES:
        return refused(
            "of the functions in data.custom_dataloader, only NeMo RL's example has a counterpart. Import with "
            "data.use_multiple_dataloader=false, and give each set a weight"
        )
    prompts, training = entry.sibling("num_prompts_per_dataloader"), recipe.sets.training
    if not prompts or prompts * len(training) != recipe.get("grpo.num_prompts_per_step"):
        return refused(f"grpo.num_prompts_per_step must be {len(training)} times data.num_prompts_per_dataloader")
    if recipe.get("grpo.max_num_steps", -1) < 0:
        return refused("the data loaders never run out, so set grpo.max_num_steps")
    weights = {f"{dataset.our_section}.weight": prompts for dataset in training}
    return translated(weights, "each step takes that many prompts of each set")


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


def _for_one_set_or_all(entry: Entry, their_name: str, our_name: str, value: Any) -> Outcome:
    """Set a key in `data` if all sets agree on the recipe's key, and otherwise in the entry's set."""
    section = entry.dataset.our_section if their_name in entry.recipe.sets.differing_keys else "data"
    return translated({f"{section}.{our_name}": value}) if value else dropped(OFF)


def _trains_on_bare_answers(recipe: Recipe, dataset: RecipeSet) -> bool:
    """Whether NeMo RL's SFT would train on GSM8K's final numbers, without the worked solutions."""
    return recipe.algorithm == "sft" and dataset.get("extract_answer") is not False


def _source_settings(recipe: Recipe, dataset: RecipeSet) -> dict[str, Any] | None:
    """Our keys that say where a set is, and which columns it has. None if the set has no counterpart."""
    given = {_OUR_KEY_NAMES.get(key, key): dataset.get(key) for key in SOURCE_KEYS if dataset.get(key) is not None}
    given.pop("dataset_name", None)
    if dataset.kind in HUB_DATASETS:
        return HUB_DATASETS[dataset.kind] | _without_data_path(given) | image_rules.built_in_settings(recipe, dataset)
    if dataset.kind in FILE_DATASETS and "data_path" in given:
        return FILE_DATASETS[dataset.kind] | _locate_data(recipe, given)
    return None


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
