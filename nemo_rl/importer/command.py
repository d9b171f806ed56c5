"""Translating a whole recipe, checking the result, and reporting what became of each key."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.base.section import as_yaml, dotted
from nemo_rl.base.streams import say, warn
from nemo_rl.compose import compose, nested
from nemo_rl.config import ALGORITHMS, Job
from nemo_rl.distributed.shape import plan_shape
from nemo_rl.errors import UserError, first_line
from nemo_rl.importer.recipe import Recipe
from nemo_rl.importer.rules import fate
from nemo_rl.importer.verdicts import Entry, Fate, refused

# Written even where our default happens to be the same.
_ALWAYS = ("model_name", ".lr", "_batch_size", "max_num_steps", "per_step", "per_prompt", "sequence_length")


def import_recipe(name: str, out: str, overrides: Sequence[str] = ()) -> None:
    recipe, target = Recipe.open(name, overrides), Path(out).expanduser()
    fates, kind = (
        {key: _fate(Entry(key, value, recipe)) for key, value in recipe.leaves()},
        ALGORITHMS[recipe.algorithm],
    )
    if lacking := [
        f"  {key}={recipe.get(key)!s:.80}: {own.why}." for key, own in fates.items() if own.kind == "refused"
    ]:
        remedy = "To go on without one, give it a neutral value after the recipe's name, as key=value."
        raise UserError("\n".join([f"{name} would train differently here:", *lacking, remedy]))
    values = _short(kind, fates)
    try:
        job = compose(kind, [], values)
    except UserError as error:
        raise UserError(f"{name} has settings that do not combine here:\n{error}") from error
    command = f"nemo-rl {recipe.algorithm} --config"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(f"# Imported from NeMo RL's {recipe.path.name!r}, for `{command}`.\n{as_yaml([nested(values)])}")
    except OSError as error:
        raise UserError(f"Cannot write {out} ({first_line(error)}). Give a new file as --out.") from error
    for line in _report(fates):
        say(line)
    for warning in dict.fromkeys([*(own.warning for own in fates.values() if own.warning), *_placement(job)]):
        warn(warning)
    say(f"Wrote {out}. To check its model and data: {command} {out} dry_run=true")


def _fate(entry: Entry) -> Fate:
    try:
        return fate(entry)
    except UserError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError) as error:
        return refused(f"it, or a key that it goes with, has no usable value ({first_line(error)})")


def _short(kind: type[Job], fates: Mapping[str, Fate]) -> dict[str, Any]:
    """The values that differ from our defaults. A translation overrules what was carried over."""
    ordered = sorted(fates.values(), key=lambda own: own.kind == "translated")
    values = {key: value for own in ordered for key, value in own.values.items()}
    if missing := [key for key in ("policy.model_name", "policy.optimizer.kwargs.lr") if key not in values]:
        raise UserError(f"The recipe has no value for {missing[0]}. Does it lack a line of defaults?")
    if not values.keys() & {"data.train.dataset_name", "data.train.data_path"}:
        raise UserError("The recipe has no data.train.dataset_name or .data_path.")
    defaults = dict(dotted(compose(kind).model_dump()))
    values = {f"{kind.algorithm}.max_num_steps": None} | values
    return {key: value for key, value in values.items() if value != defaults.get(key, ...) or key.endswith(_ALWAYS)}


def _placement(job: Job) -> Iterator[str]:
    cluster, generation = job.cluster, getattr(job.policy, "generation", None)
    try:
        shape = plan_shape(cluster, [cluster.gpus_per_node or 0] * cluster.num_nodes, job.fewest_ranks, generation)
        job.check_ranks(shape.ranks)
        job.check_nodes(shape.policy)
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
    yield f"Dropped, as they have no effect on what is learned ({len(left)}):"
    for why in dict.fromkeys(own.why for own in left.values()):
        yield f"  {why}:"
        yield from listed([key for key, own in left.items() if own.why == why], "    ")
    yield f"Carried over ({len(carried)}):"
    yield from listed(list(carried), "  ")
    yield f"Translated ({len(changed)}):"
    for key, own in changed.items():
        results = ", ".join(f"{name}={value!r:.60}" for name, value in own.values.items())
        yield f"  {key} → {'; '.join(filter(None, [results, own.why]))}"
