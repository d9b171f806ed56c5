"""`nemo_rl.train` and `nemo_rl.evaluate`. A mistake in a config is found before torch is imported."""

import inspect
import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.base.streams import say
from nemo_rl.config import ALGORITHMS, GRPOJob, Job
from nemo_rl.config.compose import compose
from nemo_rl.data.in_memory import MemoryRows
from nemo_rl.envs.config import PROGRAM_KEYS
from nemo_rl.errors import Stopped, UserError, explaining_a_full_disk
from nemo_rl.tracking.folder import METRICS, read_records

_TAKES = {
    "reward": 'a function, a name such as "math", or a list of those',
    "tools": "a list of functions",
    "environment": "a class",
}

type Config = Mapping[str, Any] | str | os.PathLike[str] | Sequence[str] | None
type Rows = Iterable[Mapping[str, Any]] | None
type Code = Callable[..., Any] | str  # the object, or its name as in a config
type Functions = Code | Sequence[Code] | None


@dataclass(frozen=True)
class Result:
    folder: Path | None  # None after a dry run
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl


def train(
    algorithm: str,
    config: Config = None,
    *,
    data: Rows = None,
    validation: Rows = None,
    reward: Functions = None,
    tools: Functions = None,
    environment: Code | None = None,
    user: Code | None = None,
    agent: Code | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> Result:
    """Train with "grpo", "sft", "dpo", "rm" or "distillation", as the command of that name does.

    `config` is a dict of sections, a YAML file's path, or a list of "key=value". `data` and `validation` are lists of
    dicts or a `datasets.Dataset`. `reward` is a function in TRL's convention, or a list; it runs in other processes,
    on a copy of what it refers to. So do `tools`, `environment`, `user` and `agent`, which stand for those keys of
    `env`. All replace what the config names. `on_step` is called with each line of metrics.jsonl. A mistake raises
    `UserError`.
    """
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise UserError(f"There is no algorithm {algorithm!r:.80}. Choose from: {', '.join(ALGORITHMS)}.")
    code = {"reward": reward, "tools": tools, "environment": environment, "user": user, "agent": agent}
    for key, own in code.items():
        if own is not None and "env" not in ALGORITHMS[algorithm].model_fields:
            raise UserError(f"{key}= would be ignored: {ALGORITHMS[algorithm].title} has no {key}. Remove it.")
    try:
        with suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(print if on_step is None else on_step).bind({})
    except TypeError as error:
        raise UserError(f"on_step= takes a function of one argument, the metrics ({error}).") from None
    rows = {"data.train": ("data", data), "data.validation": ("validation", validation)}
    job, given = _job(ALGORITHMS[algorithm], config, rows, code)
    try:
        folder = _run_for_caller(algorithm, job, **given, **({} if on_step is None else {"on_step": on_step}))
    except Stopped as stop:  # by the clock
        folder = stop.folder
    return Result(folder.absolute(), list(read_records(folder / METRICS))) if folder else Result(None, [])


def evaluate(
    config: Config = None,
    *,
    data: Rows = None,
    reward: Functions = None,
    tools: Functions = None,
    environment: Code | None = None,
    user: Code | None = None,
    agent: Code | None = None,
) -> dict[str, float]:
    """The accuracy and pass@k of `policy.model_name` on `data`, as `nemo-rl eval`. The arguments are as for `train`."""
    code = {"reward": reward, "tools": tools, "environment": environment, "user": user, "agent": agent}
    job, given = _job(GRPOJob, config, {"data.validation": ("data", data)}, code)
    return _run_for_caller("evaluation", job, **given)


def run_job(module: str, job: Job, **given: Any) -> Any:
    """Run a module of `algorithms`. `given` are the fields of `Caller`."""
    with explaining_a_full_disk():
        from nemo_rl.run.caller import PythonInputs

        return import_module(f"nemo_rl.algorithms.{module}").run(job, PythonInputs(**given))


def _run_for_caller(module: str, job: Job, **given: Any) -> Any:
    """As `run_job`, in a process that is not ours. A stop by a signal becomes the exception that Python has for it."""
    from nemo_rl.base.caller_state import restoring_caller_state

    try:
        with restoring_caller_state():
            return run_job(module, job, **given)
    except Stopped as stop:
        advice = f" To go on, make the same call with logger.log_dir={stop.folder}." if stop.folder else ""
        say(f"{stop}{advice}")
        if stop.status:
            raise (KeyboardInterrupt if stop.status == 128 + signal.SIGINT else SystemExit(stop.status)) from None
        raise


def _job(
    kind: type[Job], config: Config, rows: Mapping[str, tuple[str, Rows]], code: Mapping[str, Functions]
) -> tuple[Job, dict[str, Any]]:
    """The config, in which `FROM_PYTHON` stands in for each object; and those objects."""
    sources = {section: MemoryRows(own, argument) for section, (argument, own) in rows.items() if own is not None}
    source = {"data_path": FROM_PYTHON, "subset": None, "split": None}
    fixed: dict[str, Any] = {f"{section}.{key}": value for section in sources for key, value in source.items()}
    config, inside = _without_program(config) if isinstance(config, Mapping) else (config, {})
    objects: dict[str, dict[str, Any]] = {"rewards": {}, "program": {}}
    for key, given in (inside | {key: own for key, own in code.items() if own is not None}).items():
        is_list, own_objects = key in ("reward", "tools"), objects["rewards" if key == "reward" else "program"]
        named = _named(key, given if is_list and isinstance(given, list | tuple) else [given], own_objects)
        fixed[f"env.{key}"] = list(named) if is_list else next(iter(named))
        own_objects |= {name: own for name, own in named.items() if callable(own)}
    if isinstance(config, str) and "=" in config and not os.path.exists(config):
        raise UserError(f'There is no config file {config}. Give overrides as a list: ["key=value", ...].')
    if config is None or isinstance(config, str | os.PathLike | Mapping):
        job = compose(kind, [], os.fspath(config) if isinstance(config, os.PathLike) else config, fixed)
    elif isinstance(config, list | tuple) and all(isinstance(override, str) for override in config):
        job = compose(kind, config, None, fixed)
    else:
        raise UserError(f'config takes a dict, a YAML file\'s path or a list of "key=value", not {config!r:.80}.')
    return job, {"rows": sources, **objects}


def _without_program(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A dict may hold the objects of env.tools and its neighbours. Returns the rest of it, and those by key."""
    rest, found = dict(config), {}
    env: dict[str, Any] = {}
    if isinstance(rest.get("env"), Mapping):
        rest["env"] = env = dict(rest["env"])
    for key in PROGRAM_KEYS:
        for section, name in (env, key), (rest, f"env.{key}"):
            value = section.get(name)
            if any(map(callable, value if isinstance(value, list | tuple) else [value])):
                found[key] = section.pop(name)
    return rest, found


def _named(key: str, given: Sequence[Any], earlier: Iterable[str]) -> dict[str, Any]:
    """Each under its entry of that key of `env`. Objects of one name are numbered, as each reward needs its metric."""
    named, taken = {}, {own.rpartition(":")[2] for own in (*given, *earlier) if isinstance(own, str)}
    for code in given:
        if isinstance(code, str):
            named[code] = code
        elif callable(code):
            function = getattr(code, "func", code)
            stem = getattr(function, "__name__", type(function).__name__).strip("<>")
            stem = stem if stem.isidentifier() else key
            taken.add(name := next(own for n in count(1) if (own := f"{stem}_{n}" if n > 1 else stem) not in taken))
            named[f"{FROM_PYTHON}:{name}"] = code
        else:
            raise UserError(f"{key}= takes {_TAKES.get(key, 'a function or its name')}, not {code!r:.80}.")
    return named
