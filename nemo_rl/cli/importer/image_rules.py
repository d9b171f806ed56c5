"""The importer's rules for recipes with images: their data sets' processors, their rewards, and the vision tower.

Each rule's docstring names the keys of the recipe that it is for. table.py assigns them.
"""

from dataclasses import replace
from typing import Any

from nemo_rl.cli.importer.dataset_kinds import CLEVR, CLEVR_SPLITS, GEOMETRY3K
from nemo_rl.cli.importer.outcomes import OFF, Entry, Outcome, dropped, only, refused, translated
from nemo_rl.cli.importer.recipe import Recipe
from nemo_rl.cli.importer.sets import RecipeSet
from nemo_rl.envs.rewards.answer_tags import GOLD_COLUMNS

_IMAGE_PROCESSOR = "vlm_hf_data_processor"
_FREEZE_CONFIG = "dtensor_cfg.automodel_kwargs.freeze_config"
# Our function for each of NeMo RL's. Those that tell right from wrong are first, as the first gives the accuracy.
_REWARDS = {"exact_alnum": "exact_answer", "math_expr": "math_answer", "format": "tag_format"}
_FROZEN_ON_MEGATRON = (
    "The Megatron worker keeps the vision tower frozen, whereas NeMo RL may train it. It takes images for SmolVLM, "
    "LLaVA, Qwen2.5-VL, Qwen3-VL and dense Qwen3.5. To train the tower, import for the DTensor worker."
)


def has_images(recipe: Recipe) -> bool:
    """Whether any of the recipe's data sets has images."""
    return any(
        dataset.kind in (CLEVR, GEOMETRY3K) or dataset.get("processor") == _IMAGE_PROCESSOR
        for dataset in recipe.sets.members
    )


def with_tower_setting(outcome: Outcome, recipe: Recipe) -> Outcome:
    """Add to the outcome of a data set's location what becomes of the tower, which NeMo RL trains by default."""
    if not has_images(recipe):
        return outcome
    values, warnings = dict(outcome.values), []
    for model in recipe.trained_models:
        if recipe.get(f"{model}.megatron_cfg.enabled"):
            warnings.append(_FROZEN_ON_MEGATRON)
        elif recipe.get(f"{model}.dtensor_cfg.lora_cfg.enabled"):
            warnings.append("The LoRA adapter covers only the language model, and not the vision tower.")
        elif not recipe.get(f"{model}.{_FREEZE_CONFIG}.freeze_vision_tower"):
            values[f"{model}.train_vision_tower"] = True
    return replace(outcome, values=values, warning=" ".join(dict.fromkeys(warnings)))


def built_in_settings(recipe: Recipe, dataset: RecipeSet) -> dict[str, Any]:
    """Our settings for a built-in data set with images that depend on its split or on the algorithm."""
    if dataset.kind == GEOMETRY3K:
        return {"processor": "nemo_rl.data.known_processors:geometry3k"}
    if dataset.kind != CLEVR:
        return {}
    settings = {"dataset_name": CLEVR_SPLITS[dataset.get("split") or "train"], "split": "train"}
    return settings if recipe.has_generation else settings | {"processor": "nemo_rl.data.known_processors:clevr"}


def processor(entry: Entry) -> Outcome:
    """A set's `processor`."""
    if entry.value == _IMAGE_PROCESSOR:
        return translated({}, "the model's own processor reads the images")
    return only("math_hf_data_processor", "sft_processor", lacking="this processor")(entry)


def frozen_tower(entry: Entry) -> Outcome:
    """`freeze_vision_tower` of the DTensor worker."""
    if not has_images(entry.recipe):
        return dropped("text never reaches a tower")
    return translated({}, f"with the data, as {entry.model}.train_vision_tower")


def frozen_tower_on_megatron(entry: Entry) -> Outcome:
    """`freeze_vision_model` and `freeze_vision_projection` of the Megatron worker."""
    if not has_images(entry.recipe):
        return dropped("text never reaches a tower")
    return only(True, lacking="training the vision tower on the Megatron worker")(entry)


def environment(entry: Entry) -> Outcome:
    """The `env_name` of an environment that has `reward_functions`. NeMo RL scales their weights to a sum of 1."""
    functions = entry.recipe.get(f"env.{entry.value}.reward_functions")
    for function in functions:
        if function["name"] not in _REWARDS or function.get("kwargs"):
            return refused(
                f"its reward {function['name']} has no counterpart: only {', '.join(_REWARDS)} have, without kwargs. "
                "Import with env_name=math, and set env.reward to a function of your own"
            )
    if entry.dataset.get("output_key") not in (None, *GOLD_COLUMNS):
        return refused(f"its rewards read the gold answer from one of {', '.join(GOLD_COLUMNS)}. Rename the column")

    total = sum(function["weight"] for function in functions)
    weights = {name: sum(given["weight"] for given in functions if given["name"] == name) for name in _REWARDS}
    names = [name for name in _REWARDS if weights[name]]
    env = {
        "reward": [f"nemo_rl.envs.rewards.answer_tags:{_REWARDS[name]}" for name in names],
        "reward_weights": [weights[name] / total for name in names],
    }
    if all(dataset.get("env_name") == entry.value for dataset in entry.recipe.sets.members):
        return translated({f"env.{key}": value for key, value in env.items()})
    return translated({f"{entry.dataset.our_section}.env": env})


def reward_functions(entry: Entry) -> Outcome:
    """An environment's `reward_functions`."""
    name = entry.section.removeprefix("env.")
    if not entry.value:
        return dropped(OFF)
    if any(dataset.get("env_name") == name for dataset in entry.recipe.sets.members):
        return translated({}, "with env_name")
    return dropped("for an environment that no data set uses")
