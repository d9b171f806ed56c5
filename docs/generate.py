"""Write the generated pages of the manual: `uv run python docs/generate.py`.

- reference/config.md has every key of the built-in algorithms. A key's description is the docstring under its field,
  and its default is composed from configs/, as a command would compose it.
- reference/model-families.md has the table in tests/support/families.py, and the Megatron worker's families.

Both pages are committed, so that they can be read in a clone. tests/docs/test_generated.py fails if one is stale.
"""

import ast
import inspect
import json
import os
import re
import runpy
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.base.section import Section, key_prefixes
from nemo_rl.config.compose import compose
from nemo_rl.policy.megatron.families import families as megatron_families

DOCS = Path(__file__).resolve().parent
REFERENCE = DOCS / "reference"

# The order of the top-level sections on the page. A section that is missing here comes last.
SECTION_ORDER = [*ALGORITHMS, "loss_fn", "value_loss_fn", "policy", "value", "teacher"]
SECTION_ORDER += ["data", "env", "checkpointing", "logger", "cluster"]
TYPE_NAMES = {"boolean": "bool", "integer": "int", "number": "float", "string": "text", "object": "mapping"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}

CONFIG_INTRODUCTION = """\
# Config keys

This page lists every key of the six training commands: `grpo`, `ppo`, `sft`, `dpo`, `rm` and `distillation`. To set a
key, see [Configure a run](../how-to/configure-a-run.md). To print the values of a command line, add `--cfg job`.

- The defaults are those of a command without a recipe. `null` leaves a key unset, and the key's description says what
  happens then.
- `value` has the keys of `policy`, and lists only those whose meaning or default differs.
- `nemo-rl eval` takes the keys of `grpo` or `ppo`, and `nemo-rl pack` takes the keys of `sft`.
- *The built-in task* is adding two numbers. A command trains on it when it is given no data.
"""

FAMILIES_INTRODUCTION = """\
# Model families

The DTensor worker trains any causal language model that transformers has. The Megatron worker trains only the families
that are listed under the table. The tests check each family on a tiny model, in each listed layout, against
plain transformers.

- **Packs** says whether the family trains without padding, and computes a shared prefix once. A family that does not
  pack trains on padded batches.
- **DTensor** and **Megatron** list the [kinds of parallelism](parallelism.md) that each worker takes in addition to
  data parallelism: tensor (TP), context (CP), pipeline (PP) and expert (EP). Tensor parallelism includes sequence
  parallelism (SP) unless the table says otherwise. Any other layout is refused at the start of a run.

The Megatron worker also trains a multimodal model whose language model is in its column, such as SmolVLM or LLaVA, and
Qwen2-VL, Qwen2.5-VL and Qwen3-VL, with or without experts. It takes their images, and keeps their towers frozen.

For a family that is not in the table, see [Models](models.md#families-that-are-not-in-the-table).
"""


@dataclass
class Entry:
    """A key, or a section of keys."""

    name: str  # in dotted form
    type: str | None  # None for a section
    description: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)  # by each command that takes the entry


def pages() -> dict[Path, str]:
    """The text of each generated page, by its path."""
    return {REFERENCE / "config.md": config_page(), REFERENCE / "model-families.md": families_page()}


def config_entries() -> dict[str, Entry]:
    """Every key and section of the built-in algorithms, by its dotted name, in the order of the fields."""
    entries: dict[str, Entry] = {}

    def add(section: Section, prefix: str, command: str) -> None:
        for name, value in section:
            is_section = isinstance(value, Section)
            key = prefix + name
            if key not in entries:
                entries[key] = Entry(key, None if is_section else field_type(type(section), name))
            entry = entries[key]
            entry.description = entry.description or field_description(type(section), name)
            entry.defaults[command] = value
            if is_section:
                add(value, f"{key}.", command)

    for command, job_class in ALGORITHMS.items():
        add(compose(job_class), "", command)
    return entries


def field_description(section: type[Section], name: str) -> str:
    """The docstring under a field, from the nearest class that gives it one. Empty if none does.

    pydantic's `use_attribute_docstrings` could provide this, but it would parse the source at the start of every run.
    """
    for ancestor in section.__mro__:
        if issubclass(ancestor, Section):
            docstring = field_docstrings(ancestor.__module__).get((ancestor.__name__, name))
            if docstring:
                return docstring
    return ""


@cache
def field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """The docstrings of a module's fields, each on one line, by the names of the class and the field."""
    docstrings = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for statements in pairwise(node.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        docstrings[node.name, name] = " ".join(text.split())
    return docstrings


def field_type(section: type[Section], name: str) -> str:
    """The values that a field takes, such as "int ≥ 1 or `null`"."""
    info = section.model_fields[name]
    annotation: Any = Annotated[info.annotation, *info.metadata] if info.metadata else info.annotation
    return listed(alternatives(TypeAdapter(annotation).json_schema()), "or")


def alternatives(schema: dict[str, Any]) -> list[str]:
    """Describe each alternative of a JSON schema."""
    if "anyOf" in schema:
        return [text for choice in schema["anyOf"] for text in alternatives(choice)]
    if "enum" in schema or "const" in schema:
        return [literal(value) for value in schema.get("enum") or [schema["const"]]]
    if "$ref" in schema:  # a section within a list, whose keys the description names
        return [TYPE_NAMES["object"]]
    if schema["type"] == "null":
        return [literal(None)]
    if schema["type"] == "array":
        return [f"list of {listed(alternatives(schema['items']), 'or')}"]
    bounds = [f"{sign}\N{NO-BREAK SPACE}{schema[bound]:g}" for bound, sign in BOUNDS.items() if bound in schema]
    return [f"{TYPE_NAMES[schema['type']]} {' and '.join(bounds)}".strip()]


def without_repeats_of_the_policy(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Leave out the critic's keys that read as the policy's do, and the sections that then have no key."""

    def differs(entry: Entry) -> bool:
        policys = entries[entry.name.replace("value", "policy", 1)]
        return (entry.description, entry.defaults["ppo"]) != (policys.description, policys.defaults["ppo"])

    critics = [entry for name, entry in entries.items() if name.startswith("value.")]
    kept = {prefix for entry in critics if entry.type and differs(entry) for prefix in key_prefixes(entry.name)}
    return {name: entry for name, entry in entries.items() if name in kept or not name.startswith("value.")}


def config_page() -> str:
    entries = without_repeats_of_the_policy(config_entries())

    def position(section: Entry) -> int:
        top_level = section.name.partition(".")[0]
        return SECTION_ORDER.index(top_level) if top_level in SECTION_ORDER else len(SECTION_ORDER)

    def with_subsections(section: Entry) -> list[Entry]:
        subsections = [entry for entry in children(section.name) if entry.type is None]
        return [section, *(entry for subsection in subsections for entry in with_subsections(subsection))]

    def children(parent: str) -> list[Entry]:
        return [entry for entry in entries.values() if entry.name.rpartition(".")[0] == parent]

    parts = [notice("the docstrings of the config classes' fields"), CONFIG_INTRODUCTION]
    top_level_sections = sorted((entry for entry in children("") if entry.type is None), key=position)
    for section in (entry for top_level in top_level_sections for entry in with_subsections(top_level)):
        parts.append(f"{'###' if '.' in section.name else '##'} `{section.name}`\n")
        parts.append(paragraph(with_links(section.description)))
        parts.append(paragraph(f"Commands: {commands(section.defaults)}."))
        parts.append(key_table(children(section.name), section.defaults))
        if section.name == "checkpointing":
            parts += [paragraph("These are the ranking metrics that `metric_name` takes:"), ranking_table()]
    parts += ["## Keys outside any section\n", key_table(children(""), ALGORITHMS)]
    return "\n".join(parts)


def key_table(entries: Iterable[Entry], commands_of_section: Iterable[str]) -> str:
    """The table of the keys among `entries`. A row names its commands only if they are fewer than the section's."""
    rows = []
    for entry in entries:
        if entry.type is not None:
            description = with_links(entry.description)
            if set(entry.defaults) != set(commands_of_section):
                description += f"<br>*Only in {commands(entry.defaults)}.*"
            rows.append([f"**`{entry.name}`**<br>Type: {entry.type}<br>Default: {defaults(entry)}", description])
    return table(["Key", "Description"], rows)


def defaults(entry: Entry) -> str:
    """A key's default, or its default in each command if they differ."""
    commands_by_default: dict[str, list[str]] = {}
    for command, value in entry.defaults.items():
        commands_by_default.setdefault(literal(value), []).append(command)
    if len(commands_by_default) == 1:
        return next(iter(commands_by_default))
    return "; ".join(f"{value} in {listed(names, 'and')}" for value, names in commands_by_default.items())


def ranking_table() -> str:
    rows = []
    for command, job_class in ALGORITHMS.items():
        default, *others = map(literal, job_class.ranking_metrics)
        rows.append([literal(command), default, ", ".join(others)])
    return table(["Command", "Default metric", "Other metrics"], rows)


def with_links(description: str) -> str:
    """Turn each path such as docs/reference/data.md#rows into a link, whose text is the heading that it leads to."""

    def link(match: re.Match[str]) -> str:
        page = DOCS / match["page"]
        headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
        if match["anchor"]:
            headings = [heading for heading in headings if anchor(heading) == match["anchor"]]
            if not headings:
                raise ValueError(f"A docstring refers to {match[0]}, but that page has no such heading.")
        return f"[{headings[0]}]({Path(os.path.relpath(page, REFERENCE)).as_posix()}{match['anchor'] or ''})"

    return re.sub(r"docs/(?P<page>[\w/-]+\.md)(?P<anchor>#[\w-]+)?", link, description)


def anchor(heading: str) -> str:
    """The anchor that GitHub and the site give to a heading."""
    return "#" + re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def families_page() -> str:
    source = "tests/support/families.py"
    rows = []
    for family in runpy.run_path(str(DOCS.parent / source))["FAMILIES"]:
        row = [family.name, literal(family.model_type), family.features, "yes" if family.packs else "no"]
        axes = ", ".join(family.dtensor.split()) or "Data parallelism only"
        row.append(axes if family.takes_sp else axes.replace("TP", "TP without SP"))
        megatron_axes = "TP, CP, PP, EP" if "EP" in family.dtensor else "TP, CP, PP"
        row.append(megatron_axes if family.model_type in megatron_families() else "no")
        rows.append(row)
    header = ["Family", "`model_type`", "Layers beyond plain attention", "Packs", "DTensor", "Megatron"]
    model_types = ", ".join(map(literal, megatron_families()))
    on_megatron = paragraph(
        f"The Megatron worker takes a language model with any of these values of `model_type`: {model_types}. "
        "[Add a Megatron family](../how-to/add-a-megatron-family.md) shows how to add one."
    )
    return "\n".join([notice(source), FAMILIES_INTRODUCTION, table(header, rows), on_megatron])


def notice(source: str) -> str:
    return f"<!-- Generated by docs/generate.py; do not edit. Change {source} instead. -->\n"


def paragraph(text: str) -> str:
    return textwrap.fill(text, width=120, break_long_words=False, break_on_hyphens=False) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def literal(value: Any) -> str:
    """A value in backticks, as it is written in an override."""
    text = value if isinstance(value, str) else json.dumps(value).replace('"', "").replace("e-0", "e-")
    return f"`{text}`"


def commands(names: Iterable[str]) -> str:
    return listed([literal(name) for name in names], "and")


def listed(items: Sequence[str], conjunction: str) -> str:
    """Join items as in "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} {conjunction} {last}" if first else last


if __name__ == "__main__":
    for path, page_text in pages().items():
        path.write_text(page_text, encoding="utf-8")
        print(f"Wrote {path.relative_to(DOCS.parent)}.")
