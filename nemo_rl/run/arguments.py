"""Composing a job from the arguments of `nemo_rl.train`, which may give rows and code as Python objects.

A config holds only plain values. So each object is kept aside in `PythonInputs`, and the config gets a placeholder.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, TypeGuard

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.config.compose import ConfigArgument, compose_argument, nested
from nemo_rl.data.rows import MemoryRows
from nemo_rl.data.sets import CODE_KEYS
from nemo_rl.errors import UserError
from nemo_rl.run.job import Job

type Rows = Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Mapping[str, Any]]] | None
type Code = Callable[..., Any] | str  # the object, or its name as in a config
type Functions = Code | Sequence[Code] | None
type Servers = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None  # as env.mcp_servers
type _Given = dict[str, dict[str, Any]]  # the fields of `PythonInputs`

_KEYS_WITH_LISTS = ("reward", "tools")
_WHAT_EACH_TAKES = {
    "reward": 'a function, a name such as "math", or a list of those',
    "tools": "a list of functions",
    "environment": "a class",
    "gym": "a Gymnasium id, or a class or function that makes an environment",
}
_ROWS_FROM_PYTHON = {"data_path": FROM_PYTHON, "subset": None, "split": None}  # the keys of a set with such rows
_DEEPEST_CODE = 5  # the most keys on the way to a set's code, as in data.train.0.env.reward


def compose_job[J: Job](
    job_class: type[J],
    config: ConfigArgument,
    rows: Mapping[str, tuple[str, Rows]],
    env_code: Mapping[str, Functions | Servers],
    functions: Mapping[str, Code | None] = {},
) -> tuple[J, dict[str, Any]]:
    """Compose a job whose config has a placeholder for each object that the caller has passed.

    Args:
        rows: By section, the name of the argument and its rows.
        env_code: The arguments that stand for keys of `env`.
        functions: The arguments that stand for the job's `function_keys`.

    Returns:
        The job, and the objects as the fields of `PythonInputs`.
    """
    fixed: dict[str, Any] = {}
    given: _Given = {"rows": {}, "processors": {}, "rewards": {}, "program": {}, "functions": {}}
    for section, (argument, section_rows) in rows.items():
        if _are_named_sets(section_rows):
            for name, set_rows in section_rows.items():
                given["rows"][f"{section}.{name}"] = MemoryRows(set_rows, f"{argument}[{name!r}]")
            fixed[section] = {str(name): _ROWS_FROM_PYTHON for name in section_rows}
        elif section_rows is not None:
            given["rows"][section] = MemoryRows(section_rows, argument)
            fixed |= {f"{section}.{key}": value for key, value in _ROWS_FROM_PYTHON.items()}

    code_by_key: dict[str, Any] = {}
    if isinstance(config, Mapping):
        config, code_by_key = _take_out_program(config)
    code_by_key |= {key: code for key, code in env_code.items() if code is not None}
    for key, code in code_by_key.items():
        if "env" not in job_class.model_fields:
            raise UserError(f"{key}= would be ignored: {job_class.title} has no {key}. Remove it.")
        fixed[f"env.{key}"] = nested({key: code})[key] if key == "mcp_servers" else _keep_aside(key, code, given)
    if isinstance(config, Mapping):
        config = _with_code_of_sets_kept_aside(config, (), given)

    for argument, function in functions.items():
        if function is None:
            continue
        if argument not in job_class.function_keys:
            raise UserError(
                f"{argument}= would be ignored: {job_class.title} takes no {argument} function. To change that part, "
                "copy its module as an algorithm of your own."
            )
        key = job_class.function_keys[argument]
        (fixed[key],) = _by_config_entry(argument, [function], earlier_entries=())
        if callable(function):
            given["functions"][key] = function
    return compose_argument(job_class, config, fixed), given


def _are_named_sets(rows: Rows) -> TypeGuard[Mapping[str, Any]]:
    """Whether `rows` is a dict of sets by name. A dict of splits is not: a run must not train on its test split."""
    return isinstance(rows, Mapping) and bool(rows) and "train" not in rows and not hasattr(rows, "with_format")


def _keep_aside(key: str, code: Any, given: _Given) -> str | list[str]:
    """Put the objects of `processor` or of a key of `env` into `given`, and return the key's value for the config."""
    objects = given[{"reward": "rewards", "processor": "processors"}.get(key, "program")]
    is_list = key in _KEYS_WITH_LISTS
    values = code if is_list and isinstance(code, list | tuple) else [code]
    entries_by_id = {id(known): entry for entry, known in objects.items()}  # an object that two sets use is one entry
    entries = _by_config_entry(key, [entries_by_id.get(id(value), value) for value in values], objects)
    objects |= {entry: value for entry, value in entries.items() if callable(value)}
    return list(entries) if is_list else next(iter(entries))


def _with_code_of_sets_kept_aside(value: Any, path: tuple[str, ...], given: _Given) -> Any:
    """Copy the part of a config dict at `path`, with a placeholder for each object in a set's `processor` or `env`."""
    if path[:1] not in ((), ("data",)) or len(path) > _DEEPEST_CODE:
        return value
    is_list = isinstance(value, list | tuple)
    takes_code = path[-1:] == ("processor",) or path[-2:] in [("env", key) for key in ("reward", *CODE_KEYS)]
    if takes_code and any(map(callable, value if is_list else [value])):
        return _keep_aside(path[-1], value, given)
    if isinstance(value, Mapping):
        return {
            key: _with_code_of_sets_kept_aside(inner, (*path, *str(key).split(".")), given)
            for key, inner in value.items()
        }
    if is_list and len(path) == 2:  # a list of sets
        return [_with_code_of_sets_kept_aside(entry, (*path, str(index)), given) for index, entry in enumerate(value)]
    return value


def _take_out_program(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a config dict into its plain values, and its Python objects under `CODE_KEYS` such as env.tools."""
    rest = dict(config)
    env_section: dict[str, Any] = {}
    if isinstance(rest.get("env"), Mapping):
        rest["env"] = env_section = dict(rest["env"])
    objects = {}
    for key in CODE_KEYS:
        for section, name in ((env_section, key), (rest, f"env.{key}")):
            value = section.get(name)
            if any(map(callable, value if isinstance(value, list | tuple) else [value])):
                objects[key] = section.pop(name)
    return rest, objects


def _by_config_entry(argument: str, values: Sequence[Any], earlier_entries: Iterable[str]) -> dict[str, Any]:
    """Key each value by the text that the config gets for it: a string itself, or `<python>:name` for an object.

    Objects with the same name are numbered, because each reward function needs a separate metric.
    """
    taken_names = {entry.rpartition(":")[2] for entry in (*values, *earlier_entries) if isinstance(entry, str)}
    entries = {}
    for value in values:
        if isinstance(value, str):
            entries[value] = value
        elif callable(value):
            function = getattr(value, "func", value)  # of a functools.partial
            stem = getattr(function, "__name__", type(function).__name__).strip("<>")
            stem = stem if stem.isidentifier() else argument
            candidates = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
            name = next(candidate for candidate in candidates if candidate not in taken_names)
            taken_names.add(name)
            entries[f"{FROM_PYTHON}:{name}"] = value
        else:
            expected = _WHAT_EACH_TAKES.get(argument, "a function or its name")
            raise UserError(f"{argument}= takes {expected}, not {value!r:.80}.")
    return entries
