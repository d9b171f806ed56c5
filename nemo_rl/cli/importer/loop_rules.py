"""The importer's rules for the training loop: its limits, its loss, its validation, and its checkpoints.

Each rule's docstring names the keys of the recipe that it is for. table.py assigns them.
"""

import re

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.cli.importer.outcomes import (
    ALWAYS_DONE_HERE,
    OFF,
    Entry,
    Outcome,
    carry,
    dropped,
    only,
    refused,
    set_to,
    translated,
)
from nemo_rl.cli.importer.recipe import Recipe

THEIR_PPO_EPOCHS = 4  # if a recipe does not say
_NEVER = 10**9  # a period that no run reaches
_SCORED_ONCE = "validation samples nothing in this recipe, so each row is scored once"


def run_length(entry: Entry) -> Outcome:
    """`max_num_steps` and `max_num_epochs`. A negative number means no limit."""
    if entry.name == "max_num_epochs" and entry.recipe.get("data.use_multiple_dataloader"):
        return translated({entry.key: None}, "NeMo RL counts no epochs with several data loaders")
    if entry.value == 0:
        return refused("a run takes at least one step")
    return set_to(entry, entry.value if entry.value and entry.value > 0 else None)


def batch_multiplier(entry: Entry) -> Outcome:
    """`batch_multiplier`, the size of each batch of dynamic sampling, as a multiple of a step's prompts."""
    if not entry.sibling("use_dynamic_sampling"):
        return only(1, lacking="sampling more prompts than a step trains on")(entry)
    batches = round(entry.sibling("dynamic_sampling_max_gen_batches", 10) * entry.value)
    key = f"{entry.section}.dynamic_sampling_max_gen_batches"
    return translated({key: batches}, "as many prompts, a step's worth at a time")


def critic_epochs(entry: Entry) -> Outcome:
    """`ppo.critic_ppo_epochs`."""
    epochs = entry.sibling("ppo_epochs", THEIR_PPO_EPOCHS)
    return only(epochs, lacking="another number of epochs for the critic than ppo.ppo_epochs")(entry)


def value_clip(entry: Entry) -> Outcome:
    """`value_loss_fn.cliprange`. In NeMo RL, a range of 0 or less turns the clip off too."""
    return set_to(entry, entry.value if entry.value and entry.value > 0 else None)


def on_policy_ratio(entry: Entry) -> Outcome:
    """`loss_fn.force_on_policy_ratio`."""
    recipe = entry.recipe
    loop = recipe.sections[recipe.algorithm]
    rollouts_per_step = loop["num_prompts_per_step"] * loop["num_generations_per_prompt"]
    has_epochs = recipe.algorithm == "ppo" and recipe.get("ppo.ppo_epochs", THEIR_PPO_EPOCHS) > 1
    if entry.value and (has_epochs or recipe.get("policy.train_global_batch_size") != rollouts_per_step):
        return refused("the ratio is 1 only with one optimizer step for each step")
    return dropped(ALWAYS_DONE_HERE)


def truncated_importance_sampling(entry: Entry) -> Outcome:
    """`loss_fn.truncated_importance_sampling_*`, which have an effect only with the correction on and a ratio set."""
    if entry.sibling("use_importance_sampling_correction") and entry.sibling("truncated_importance_sampling_ratio"):
        return carry(entry)
    return dropped(OFF)


def zero_outside_top_k(entry: Entry) -> Outcome:
    """Distillation's `loss_fn.zero_outside_topk`."""
    if entry.value:
        return refused("taking the teacher's probability outside its top k as zero is not offered")
    return translated({}, "the probability outside the top k is one more bucket here, and is not normalised away")


def mixed_kl_weight(entry: Entry) -> Outcome:
    """Distillation's `loss_fn.mixed_kl_weight`."""
    return carry(entry) if entry.sibling("kl_type") == "mixed" else dropped(OFF)


def val_period(entry: Entry) -> Outcome:
    """`val_period`. In NeMo RL, turning it off leaves the validations at the start and the end on."""
    if entry.value and entry.value > 0:
        return carry(entry)
    if entry.sibling("val_at_start") or entry.sibling("val_at_end"):
        return translated({entry.key: _NEVER}, "0 would turn off the validation at the start and the end too")
    return set_to(entry, 0)


def val_size(entry: Entry) -> Outcome:
    """`max_val_samples`, `val_batches` and a validation set's `max_samples`. The lowest limit on the rows applies."""
    recipe = entry.recipe
    loop = recipe.algorithm
    limits = [recipe.get(f"{loop}.max_val_samples", 0)]
    batches = recipe.get(f"{loop}.val_batches", 0)
    if batches > 0:
        batch_size = recipe.get(f"{loop}.val_global_batch_size") or recipe.get("policy.train_global_batch_size")
        limits.append(batches * batch_size)

    def lowest(*more_limits: int) -> int | None:
        return min((rows for rows in (*limits, *more_limits) if rows > 0), default=None)

    limits_of_sets = {lowest(dataset.get("max_samples") or 0) for dataset in recipe.sets.validated_on}
    if len(limits_of_sets) > 1 and entry.name == "max_samples" and lowest(entry.value or 0) != lowest():
        return refused(f"one limit serves all validation sets here. Set it to null, and use {loop}.max_val_samples")
    limit = limits_of_sets.pop() if len(limits_of_sets) == 1 else lowest()
    if limit and len(recipe.sets.validated_on) > 1:
        return translated({f"{loop}.max_val_samples": limit}, "the limit applies to each validation set")
    return set_to(entry, limit, key=f"{loop}.max_val_samples")


def val_generations(entry: Entry) -> Outcome:
    """`val_num_generations_per_prompt`."""
    if entry.value in (None, 1):
        return dropped(ALWAYS_DONE_HERE)
    if not _samples_in_validation(entry.recipe):
        return translated({}, _SCORED_ONCE)
    return set_to(entry, entry.value, key=f"{entry.section}.num_val_generations_per_prompt")


def val_repeat(entry: Entry) -> Outcome:
    """A validation set's `repeat`. NeMo RL samples for each copy of a row, and so averages over that many samples."""
    recipe = entry.recipe
    if entry.value in (None, 1):
        return dropped(ALWAYS_DONE_HERE)
    if not _samples_in_validation(recipe):
        return translated({}, _SCORED_ONCE)
    generations = entry.value * recipe.get(f"{recipe.algorithm}.val_num_generations_per_prompt", 1)
    return translated({f"{entry.dataset.our_section}.num_generations_per_prompt": generations})


def val_sampling(entry: Entry) -> Outcome:
    """`val_temperature`, `val_top_p` and `val_top_k` in `policy.generation`."""
    if entry.sibling("val_temperature") == 0:
        return dropped(ALWAYS_DONE_HERE)
    training_value = entry.sibling(entry.name.removeprefix("val_"))
    if entry.value in (None, training_value):
        return translated({}, "validation is greedy here, unless a prompt has several generations")
    return refused(
        "validation is greedy here, or samples as training does. Give it the value of training, or set "
        "policy.generation.val_temperature=0"
    )


def checkpoint_ranking(entry: Entry) -> Outcome:
    """`checkpointing.metric_name`, such as `val:accuracy`, and `checkpointing.higher_is_better`."""
    known_metrics = ALGORITHMS[entry.recipe.algorithm].ranking_metrics
    keep_top_k = entry.sibling("keep_top_k")
    split, _, name = str(entry.sibling("metric_name")).partition(":")
    our_set, name = _split_off_set(entry.recipe, name)
    our_metric = f"{split.replace('val', 'validation')}/{name}"
    if our_metric in known_metrics:
        our_metric = our_metric.replace("validation/", f"validation/{our_set}/") if our_set else our_metric
        return translated({entry.key: our_metric}) if entry.name == "metric_name" else carry(entry)
    if entry.name != "metric_name" or not keep_top_k:
        return dropped("no checkpoints are ranked")
    if entry.value is None and keep_top_k == 1:
        return translated({"checkpointing.keep_top_k": 0}, "the latest is always kept")
    choices = ", ".join(metric.replace("validation/", "val/").replace("/", ":") for metric in known_metrics)
    if set_names := [dataset.name for dataset in entry.recipe.sets.validated_on if dataset.name]:
        choices += f", or by val:validation-NAME_METRIC for one of the sets {', '.join(set_names):.200}"
    return refused(
        f"other checkpoints would be deleted, as they are ranked here only by {choices}. "
        "Choose one, or keep all with checkpointing.keep_top_k=null"
    )


def keep_latest(entry: Entry) -> Outcome:
    """`checkpointing.ft_keep_latest_k`."""
    if entry.value in (None, 0, 1):
        return dropped(ALWAYS_DONE_HERE)
    return refused(
        "only the latest checkpoint is kept here, besides the best. Set it to null, and keep all with "
        "checkpointing.keep_top_k=null"
    )


def recovery_period(entry: Entry) -> Outcome:
    """`checkpointing.ft_save_period`, a second period of saving, for fault tolerance."""
    if entry.value in (None, 0, entry.sibling("save_period")):
        return dropped(OFF)
    return refused("there is one period of saving here. Set it to null, and lower checkpointing.save_period")


def save_deadline(entry: Entry) -> Outcome:
    """`checkpointing.checkpoint_must_save_by`, as DD:HH:MM:SS."""
    if not (entry.value and entry.sibling("enabled", True)):
        return dropped(OFF)
    days, hours, minutes, seconds = map(int, entry.value.split(":"))
    return translated({"checkpointing.stop_after_minutes": (days * 24 + hours) * 60 + minutes + seconds / 60})


def _samples_in_validation(recipe: Recipe) -> bool:
    return recipe.has_generation and recipe.get("policy.generation.val_temperature") != 0


def _split_off_set(recipe: Recipe, metric: str) -> tuple[str | None, str]:
    """Split `validation-NAME_loss`, as the preference algorithms write it, into our name for the set and `loss`.

    The name is None for a metric of all validation rows. The metric stays whole if no set has that name.
    """
    sets = recipe.sets
    if not sets.are_lists:
        return None, re.sub("^validation-[^_]+_", "", metric)
    our_names = {dataset.label or str(dataset.name): dataset.name for dataset in sets.validated_on}
    # NeMo RL's set `default` is `data.validation` if that is read, and otherwise the held-out rows.
    unlabelled = [dataset for dataset in sets.validated_on if dataset.label is None]
    if default := [dataset for dataset in unlabelled if not dataset.is_training] or unlabelled:
        our_names.setdefault("default", default[0].name if len(default) == 1 else None)
    for label in sorted(our_names, key=len, reverse=True):  # one name may begin with another
        if metric.startswith(prefix := f"validation-{label}_"):
            return our_names[label], metric.removeprefix(prefix)
    return None, metric
