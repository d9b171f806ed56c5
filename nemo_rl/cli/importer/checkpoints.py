"""Rules for validation, and for the checkpoints that it decides to keep."""

import re

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.cli.importer.verdicts import AS_HERE, OFF, Entry, Fate, carry, dropped, refused, to, translated

_NEVER = 10**9  # a period that no run reaches


def val_period(entry: Entry) -> Fate:
    if entry.value and entry.value > 0:
        return carry(entry)
    if entry.beside("val_at_start") or entry.beside("val_at_end"):
        return translated({entry.key: _NEVER}, "0 would turn off the validation at the start and the end too")
    return to(entry.key, lambda _: 0)(entry)


def val_size(entry: Entry) -> Fate:
    """Any of the keys that limit how many rows are validated on. The lowest limit holds."""
    recipe, loop = entry.recipe, entry.recipe.algorithm
    batch = recipe.get(f"{loop}.val_global_batch_size") or recipe.get("policy.train_global_batch_size")
    batches = recipe.get(f"{loop}.val_batches", 0)
    limits = [recipe.get(f"{loop}.max_val_samples", 0), recipe.get("data.validation.max_samples", 0)]
    limits += [batches * batch] if batches > 0 else []
    return to(f"{loop}.max_val_samples", lambda _: min((rows for rows in limits if rows > 0), default=None))(entry)


def val_sampling(entry: Entry) -> Fate:
    """`val_temperature`, `val_top_p` or `val_top_k`."""
    if entry.beside("val_temperature") == 0:
        return dropped(AS_HERE)
    if entry.value in (None, entry.beside(entry.name.removeprefix("val_"))):
        return translated({}, "validation is greedy here")
    return refused("validation is greedy here. Set policy.generation.val_temperature=0")


def ranking(entry: Entry) -> Fate:
    """`metric_name` or `higher_is_better`."""
    known, kept = ALGORITHMS[entry.recipe.algorithm].ranking_metrics, entry.beside("keep_top_k")
    part, _, name = str(entry.beside("metric_name")).partition(":")
    # The preference algorithms put the name of their validation set first.
    ours = f"{part.replace('val', 'validation')}/{re.sub('^validation-[^_]+_', '', name)}"
    if ours in known:
        return translated({entry.key: ours}) if entry.name == "metric_name" else carry(entry)
    if entry.name != "metric_name" or not kept:
        return dropped("no checkpoints are ranked")
    if entry.value is None and kept == 1:
        return translated({"checkpointing.keep_top_k": 0}, "the latest is always kept")
    choices = ", ".join(metric.replace("validation/", "val/").replace("/", ":") for metric in known)
    return refused(
        f"other checkpoints would be deleted, as they are ranked here only by {choices}. "
        "Choose one, or keep all with checkpointing.keep_top_k=null"
    )


def keep_latest(entry: Entry) -> Fate:
    if entry.value in (None, 0, 1):
        return dropped(AS_HERE)
    return refused(
        "only the latest checkpoint is kept here, besides the best. Set it to null, and keep all with "
        "checkpointing.keep_top_k=null"
    )


def recovery_period(entry: Entry) -> Fate:
    if entry.value in (None, 0, entry.beside("save_period")):
        return dropped(OFF)
    return refused("there is one period of saving here. Set it to null, and lower checkpointing.save_period")


def deadline(entry: Entry) -> Fate:
    if not (entry.value and entry.beside("enabled", True)):
        return dropped(OFF)
    days, hours, minutes, seconds = map(int, entry.value.split(":"))
    return translated({"checkpointing.stop_after_minutes": (days * 24 + hours) * 60 + minutes + seconds / 60})
