"""The `nemo-rl import` command: translates a recipe, checks the result, writes it, and reports on each key.

The text of an environment variable is never written or printed. interpolations.py says why.
"""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.base.secrets import redacted
from nemo_rl.base.section import as_yaml, dotted
from nemo_rl.base.streams import say, warn
from nemo_rl.cli.importer.interpolations import (
    KEPT_OPENING,
    decoded,
    has_variable,
    is_computed,
    map_values,
    restore_interpolations,
)
from nemo_rl.cli.importer.loop_rules import THEIR_PPO_EPOCHS
from nemo_rl.cli.importer.outcomes import Entry, Outcome, refused
from nemo_rl.cli.importer.recipe import Recipe, look_up
from nemo_rl.cli.importer.table import apply_rule
from nemo_rl.config.compose import compose, nested
from nemo_rl.errors import UserError, first_line
from nemo_rl.run.job import Job
from nemo_rl.run.rollout_job import RolloutJob
from nemo_rl.runtime.layout import plan_layout

# A key that ends with one of these is written even if its value happens to be our default.
_ALWAYS_WRITTEN = (
    "model_name",
    ".lr",
    "_batch_size",
    "max_num_steps",
    "per_step",
    "per_prompt",
    "sequence_length",
    "max_val_samples",
    "scheduler.name",
    "ppo_epochs",
    "overlong",
    "use_importance_sampling_correction",
)


def import_recipe(name: str, out: str, overrides: Sequence[str] = ()) -> None:
    """Translate the recipe in the file `name` into the new file `out`, and print what became of each key.

    Args:
        name: The recipe's YAML file.
        out: A file that does not exist yet.
        overrides: Changes to the recipe, as `key=value` in NeMo RL's keys.

    Raises:
        UserError: The recipe cannot be read, would train differently here, or gives an invalid job.
    """
    recipe = Recipe.open(name, overrides)
    job_class = ALGORITHMS[recipe.algorithm]
    entries = [Entry(key, value, recipe) for key, value in recipe.leaves()]
    outcomes = {entry.key: _translate(entry) for entry in entries}
    _check_nothing_is_refused(name, entries, outcomes)
    settings = _settings_to_write(job_class, recipe, outcomes)
    recipe.sets.check_sources()
    job = _validate(name, job_class, settings, recipe, entries)

    command = f"nemo-rl {recipe.algorithm} --config"
    text = _as_yaml(recipe.sets.with_lists(settings))
    _write_new_file(out, f"# Imported from NeMo RL's {recipe.path.name!r}, for `{command}`.\n{text}")
    for line in _report(outcomes):
        say(line)
    warnings = [outcome.warning for outcome in outcomes.values() if outcome.warning] + _layout_warnings(job)
    for warning in dict.fromkeys(warnings):
        warn(restore_interpolations(warning))
    keys_from_variables = [entry.key for entry in entries if _rule_saw_variable(entry, outcomes[entry.key])]
    if keys_from_variables:
        warn(
            f"Environment variables give {', '.join(keys_from_variables)}. What follows from those values is fixed in "
            f"{out}, so import again if they change."
        )
    say(f"Wrote {out}. To check its model and data: {command} {out} dry_run=true")


def _translate(entry: Entry) -> Outcome:
    try:
        outcome = apply_rule(entry)
    except UserError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError) as error:
        # The rules assume that values have the right types.
        return refused(f"it, or a key that it goes with, has no usable value ({first_line(error)})")
    return _with_variables_restored(entry, outcome)


def _with_variables_restored(entry: Entry, outcome: Outcome) -> Outcome:
    """Put the interpolation back wherever a rule has passed an environment variable's value on unchanged.

    The exception is `enabled`, because its current value has decided which other keys are imported.
    """
    interpolation = _value_with_variables(entry)
    if interpolation == entry.value or entry.name == "enabled":
        return outcome
    values = dict(outcome.values)
    for key, value in outcome.values.items():
        if value == entry.value and key.endswith(entry.name):
            # A variable is text, and our config does not convert free-form arguments, such as the optimizer's.
            needs_decoding = "kwargs." in key and isinstance(_current_value(entry), str)
            values[key] = decoded(interpolation) if needs_decoding else interpolation
    return replace(outcome, values=values)


def _value_with_variables(entry: Entry) -> Any:
    """The entry's value, with each environment variable as an interpolation, unless there is arithmetic on one."""
    value = look_up(entry.recipe.with_variables, entry.key)
    return value if has_variable(value) and not is_computed(value) else entry.value


def _current_value(entry: Entry) -> Any:
    return look_up(entry.recipe.with_current_values, entry.key)


def _rule_saw_variable(entry: Entry, outcome: Outcome) -> bool:
    """Whether the rules have read a variable's number or boolean, and so may have derived other settings from it."""
    value = look_up(entry.recipe.with_variables, entry.key)
    has_effect = outcome.kind != "dropped" or entry.name == "enabled"
    return has_effect and (has_variable(value) or is_computed(value)) and value != entry.value


def _check_nothing_is_refused(name: str, entries: Sequence[Entry], outcomes: Mapping[str, Outcome]) -> None:
    lines = [
        f"  {entry.key}={_for_display(_value_with_variables(entry))!s:.80}: {outcomes[entry.key].why}."
        for entry in entries
        if outcomes[entry.key].kind == "refused"
    ]
    if lines:
        remedy = "To go on without one, give it a neutral value after the recipe's name, as key=value."
        raise UserError("\n".join([f"{name} would train differently here:", *lines, remedy]))


def _settings_to_write(job_class: type[Job], recipe: Recipe, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """Collect the settings of all the outcomes by dotted key, and leave out most of those that equal our defaults."""
    settings: dict[str, Any] = {}
    # Translations come last, so that they override values that were carried over.
    for outcome in sorted(outcomes.values(), key=lambda outcome: outcome.kind == "translated"):
        settings |= outcome.values
    for key in ("policy.model_name", *(f"{model}.optimizer.kwargs.lr" for model in recipe.trained_models)):
        if key not in settings:
            raise UserError(f"The recipe has no value for {key}. Does it lack a line of defaults?")

    defaults = dict(dotted(compose(job_class).model_dump()))
    settings = {key: value for key, value in _nvidia_defaults(job_class).items() if key in defaults} | settings
    return {
        key: value
        for key, value in settings.items()
        if key not in defaults or value != defaults[key] or key.endswith(_ALWAYS_WRITTEN)
    }


def _nvidia_defaults(job_class: type[Job]) -> dict[str, Any]:
    """What NeMo RL does if a recipe says nothing, for the keys where our default may differ."""
    return {
        f"{job_class.algorithm}.max_num_steps": None,
        "checkpointing.keep_top_k": None,
        "policy.scheduler.name": "constant",
        "value.scheduler.name": "constant",
        "ppo.ppo_epochs": THEIR_PPO_EPOCHS,
        "value_loss_fn.scale": 1.0,
        "value_loss_fn.cliprange": None,
        "loss_fn.use_importance_sampling_correction": False,
        # NeMo RL gives a row that is too long no loss, and lets a completion have whatever room its prompt leaves.
        "data.overlong": "truncate" if issubclass(job_class, RolloutJob) else "drop",
    }


def _validate(
    name: str, job_class: type[Job], settings: Mapping[str, Any], recipe: Recipe, entries: Sequence[Entry]
) -> Job:
    """Build the job that a run would get from these settings now.

    Raises:
        UserError: The job is invalid. The message never shows a variable's text, whole or shortened.
    """
    current = _with_current_values(settings, entries)
    try:
        return compose(job_class, [], recipe.sets.with_lists(current))
    except UserError as error:
        error_lines = str(error).splitlines()

    # Validate again, with the interpolations in place of the variables' text. An error line that comes out the same
    # both times cannot contain that text, and so is safe to show.
    interpolations = {
        key: value
        for key, value in settings.items()
        if has_variable(value) and not isinstance(current[key], int | float | None)
    }
    try:
        compose(job_class, [], recipe.sets.with_lists(current | interpolations))
        safe_lines = []
    except UserError as error:
        safe_lines = str(error).splitlines()
    lines = [line for line in error_lines if line in safe_lines]
    withheld = "\n".join(line for line in error_lines if line not in safe_lines)
    if withheld:
        suspect_keys = [key for key in interpolations if key in withheld] or list(interpolations)
        for key in suspect_keys:
            shown = _for_display(interpolations[key])
            lines.append(f"{key}={shown}: the variable's value does not fit here. Change it, or the key.")
    raise UserError(restore_interpolations("\n".join([f"{name} has settings that do not combine here:", *lines])))


def _with_current_values(settings: Mapping[str, Any], entries: Sequence[Entry]) -> dict[str, Any]:
    """Replace each interpolation among the settings by the value that it has now."""
    value_by_interpolation = {}
    for entry in entries:
        interpolation = _value_with_variables(entry)
        if has_variable(interpolation):
            is_text = interpolation == entry.value  # otherwise the entry has the variable's number or boolean
            value_by_interpolation[str(interpolation)] = _current_value(entry) if is_text else entry.value
            value_by_interpolation[decoded(interpolation)] = entry.value
    return {key: value_by_interpolation.get(str(value), value) for key, value in settings.items()}


def _layout_warnings(job: Job) -> list[str]:
    """Return a warning if the job's layout does not fit its cluster. It is no error: the user may change clusters."""
    cluster = job.cluster
    generation = getattr(job.policy, "generation", None)
    try:
        layout = plan_layout(cluster, [cluster.gpus_per_node or 0] * cluster.num_nodes, job.fewest_ranks, generation)
        job.check_ranks(layout.policy)
    except UserError as error:
        return [f"The layout needs a change. {error}"]
    return []


def _as_yaml(settings: Mapping[str, Any]) -> str:
    def escape_literal_openings(value: Any) -> Any:
        """Escape each literal "${" in a text that also contains an environment variable.

        `as_yaml` would protect the "${" by tagging the whole text, which would disable the variable too.
        """
        return value.replace("${", f"\\{KEPT_OPENING}") if has_variable(value) else value

    return restore_interpolations(as_yaml([map_values(redacted(nested(settings)), escape_literal_openings)]))


def _write_new_file(name: str, text: str) -> None:
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"Cannot write {name} ({first_line(error)}). Give a new file as --out.") from error


def _report(outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    """Yield the lines that say what became of each key."""

    def of_kind(kind: str) -> dict[str, Outcome]:
        return {key: outcome for key, outcome in outcomes.items() if outcome.kind == kind}

    dropped = of_kind("dropped")
    yield f"Dropped, as they have no effect on what is learned or kept ({len(dropped)}):"
    for why in dict.fromkeys(outcome.why for outcome in dropped.values()):
        yield f"  {why}:"
        yield from _wrapped_list([key for key, outcome in dropped.items() if outcome.why == why], indent="    ")

    carried = of_kind("carried")
    yield f"Carried over ({len(carried)}):"
    yield from _wrapped_list(list(carried), indent="  ")

    translated = of_kind("translated")
    yield f"Translated ({len(translated)}):"
    for key, outcome in translated.items():
        settings = ", ".join(f"{name}={_for_display(value)!r:.60}" for name, value in outcome.values.items())
        yield f"  {key} → {'; '.join(filter(None, [settings, outcome.why]))}"


def _wrapped_list(keys: Sequence[str], indent: str) -> list[str]:
    return textwrap.wrap(", ".join(keys), 120, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def _for_display(value: Any) -> Any:
    """Prepare a value for printing: redact its secrets, and restore the spelling of its interpolations.

    Secrets are redacted now, because the caller may shorten the value, and half a secret would not be recognised.
    """
    return map_values(redacted(value), lambda leaf: restore_interpolations(leaf) if isinstance(leaf, str) else leaf)
