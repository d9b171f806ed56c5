"""Translating a whole recipe, checking the result, and reporting what became of each key."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.base.secrets import redacted
from nemo_rl.base.section import as_yaml, dotted
from nemo_rl.base.streams import say, warn
from nemo_rl.cli.importer.interpolations import OPENING, has_variable, is_computed, map_values, spelled_out
from nemo_rl.cli.importer.recipe import Recipe, look_up
from nemo_rl.cli.importer.rules import fate
from nemo_rl.cli.importer.verdicts import Entry, Fate, refused
from nemo_rl.config.compose import compose, nested
from nemo_rl.errors import UserError, first_line
from nemo_rl.run.job import Job, RolloutJob
from nemo_rl.runtime.layout import plan_layout

# Written even where our default happens to be the same.
_ALWAYS = (
    *("model_name", ".lr", "_batch_size", "max_num_steps", "per_step", "per_prompt", "sequence_length"),
    *("max_val_samples", "scheduler.name", "overlong", "use_importance_sampling_correction"),
)


def import_recipe(name: str, out: str, overrides: Sequence[str] = ()) -> None:
    recipe, target = Recipe.open(name, overrides), Path(out).expanduser()
    kind, entries = ALGORITHMS[recipe.algorithm], [Entry(key, value, recipe) for key, value in recipe.leaves()]
    fates = {entry.key: _keeping_variables(entry, _fate(entry)) for entry in entries}
    if lacking := [entry for entry in entries if fates[entry.key].kind == "refused"]:
        lines = [f"  {entry.key}={_shown(_as_written(entry))!s:.80}: {fates[entry.key].why}." for entry in lacking]
        remedy = "To go on without one, give it a neutral value after the recipe's name, as key=value."
        raise UserError("\n".join([f"{name} would train differently here:", *lines, remedy]))
    values = _short(kind, fates)
    job = _checked(name, kind, values, entries)
    command = f"nemo-rl {recipe.algorithm} --config"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(f"# Imported from NeMo RL's {recipe.path.name!r}, for `{command}`.\n{_as_file(values)}")
    except OSError as error:
        raise UserError(f"Cannot write {out} ({first_line(error)}). Give a new file as --out.") from error
    for line in _report(fates):
        say(line)
    for warning in dict.fromkeys([*(result.warning for result in fates.values() if result.warning), *_placement(job)]):
        warn(spelled_out(warning))
    if read := [entry.key for entry in entries if _is_read_from_variable(entry, fates[entry.key])]:
        warn(
            f"Environment variables give {', '.join(read)}. What follows from those values is fixed in {out}, so "
            "import again if they change."
        )
    say(f"Wrote {out}. To check its model and data: {command} {out} dry_run=true")


def _fate(entry: Entry) -> Fate:
    try:
        return fate(entry)
    except UserError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError) as error:
        return refused(f"it, or a key that it goes with, has no usable value ({first_line(error)})")


def _as_written(entry: Entry) -> Any:
    """Its value, with any environment variable as an interpolation where our configs can say that."""
    written = look_up(entry.recipe.written, entry.key)
    return written if has_variable(written) and not is_computed(written) else entry.value


def _is_read_from_variable(entry: Entry, result: Fate) -> bool:
    """Whether rules have seen a variable's number or switch, and may have worked other settings out from it."""
    written = look_up(entry.recipe.written, entry.key)
    matters = result.kind != "dropped" or entry.name == "enabled"
    return matters and (has_variable(written) or is_computed(written)) and written != entry.value


def _keeping_variables(entry: Entry, result: Fate) -> Fate:
    """Put the interpolation back where a rule has passed a variable's value on unchanged.

    A section that is switched on or off stays so, because that has decided which other keys are imported.
    """
    if (written := _as_written(entry)) == entry.value or entry.name == "enabled":
        return result
    values = dict(result.values)
    for key in [key for key, value in values.items() if value == entry.value and key.endswith(entry.name)]:
        # A variable is text, and nothing would convert a free-form argument such as the optimizer's.
        needs_decoding = "kwargs." in key and isinstance(look_up(entry.recipe.current, entry.key), str)
        values[key] = f"{OPENING}oc.decode:{written}}}" if needs_decoding else written
    return replace(result, values=values)


def _checked(name: str, kind: type[Job], values: Mapping[str, Any], entries: Sequence[Entry]) -> Job:
    """The job that a run would get now. An error never shows a variable's text, whole or shortened."""
    current = _with_current_values(values, entries)
    try:
        return compose(kind, [], current)
    except UserError as error:
        faults = str(error).splitlines()
    texts = {key: value for key, value in values.items() if has_variable(value) and _has_text(current[key])}
    try:
        compose(kind, [], current | texts)
        without_texts = []
    except UserError as error:
        without_texts = str(error).splitlines()
    # A line that is the same without the variables' text cannot contain it.
    lines = [line for line in faults if line in without_texts]
    if hidden := "\n".join(line for line in faults if line not in without_texts):
        for key in [key for key in texts if key in hidden] or texts:
            lines.append(f"{key}={_shown(texts[key])}: the variable's value does not fit here. Change it, or the key.")
    raise UserError(spelled_out("\n".join([f"{name} has settings that do not combine here:", *lines])))


def _has_text(value: Any) -> bool:
    return not isinstance(value, int | float | None)


def _with_current_values(values: Mapping[str, Any], entries: Sequence[Entry]) -> dict[str, Any]:
    """The values as a run would get them now, for checking."""
    current = {}
    for entry in entries:
        if has_variable(written := _as_written(entry)):
            is_text = written == entry.value
            current[str(written)] = look_up(entry.recipe.current, entry.key) if is_text else entry.value
            current[f"{OPENING}oc.decode:{written}}}"] = entry.value
    return {key: current.get(str(value), value) for key, value in values.items()}


def _as_file(values: Mapping[str, Any]) -> str:
    def escaped(value: Any) -> Any:
        """`as_yaml` keeps a literal "${" literal by tagging the whole text, which would hold for a variable too."""
        return value.replace("${", f"\\{OPENING}") if has_variable(value) else value

    return spelled_out(as_yaml([map_values(redacted(nested(values)), escaped)]))


def _shown(value: Any) -> Any:
    """Secrets are redacted here, since the opening of one that has been shortened would not be recognised."""
    return map_values(redacted(value), lambda item: spelled_out(item) if isinstance(item, str) else item)


def _short(kind: type[Job], fates: Mapping[str, Fate]) -> dict[str, Any]:
    """The values that differ from our defaults. A translation overrules what was carried over."""
    ordered = sorted(fates.values(), key=lambda result: result.kind == "translated")
    values = {key: value for result in ordered for key, value in result.values.items()}
    if missing := [key for key in ("policy.model_name", "policy.optimizer.kwargs.lr") if key not in values]:
        raise UserError(f"The recipe has no value for {missing[0]}. Does it lack a line of defaults?")
    if not values.keys() & {"data.train.dataset_name", "data.train.data_path"}:
        raise UserError("The recipe has no data.train.dataset_name or .data_path.")
    defaults = dict(dotted(compose(kind).model_dump()))
    values = {key: value for key, value in _implied(kind).items() if key in defaults} | values
    return {key: value for key, value in values.items() if value != defaults.get(key, ...) or key.endswith(_ALWAYS)}


def _implied(kind: type[Job]) -> dict[str, Any]:
    """What NeMo RL does where a recipe says nothing, and our default may differ."""
    return {
        f"{kind.algorithm}.max_num_steps": None,
        "checkpointing.keep_top_k": None,
        "policy.scheduler.name": "constant",
        "loss_fn.use_importance_sampling_correction": False,
        # It gives a row that is too long no loss, and lets a completion have whatever room its prompt leaves.
        "data.overlong": "truncate" if issubclass(kind, RolloutJob) else "drop",
    }


def _placement(job: Job) -> Iterator[str]:
    cluster, generation = job.cluster, getattr(job.policy, "generation", None)
    try:
        shape = plan_layout(cluster, [cluster.gpus_per_node or 0] * cluster.num_nodes, job.fewest_ranks, generation)
        job.check_ranks(shape.policy)
    except UserError as error:
        yield f"The layout needs a change. {error}"


def _report(fates: Mapping[str, Fate]) -> Iterator[str]:
    def listed(keys: Sequence[str], indent: str) -> list[str]:
        return textwrap.wrap(
            ", ".join(keys), 120, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
        )

    carried, changed, left = (
        {key: own for key, own in fates.items() if own.kind == kind} for kind in ("carried", "translated", "dropped")
    )
    yield f"Dropped, as they have no effect on what is learned or kept ({len(left)}):"
    for why in dict.fromkeys(own.why for own in left.values()):
        yield f"  {why}:"
        yield from listed([key for key, own in left.items() if own.why == why], "    ")
    yield f"Carried over ({len(carried)}):"
    yield from listed(list(carried), "  ")
    yield f"Translated ({len(changed)}):"
    for key, result in changed.items():
        settings = ", ".join(f"{name}={_shown(value)!r:.60}" for name, value in result.values.items())
        yield f"  {key} → {'; '.join(filter(None, [settings, result.why]))}"
