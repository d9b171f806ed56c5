"""`nemo_rl.train` and `nemo_rl.evaluate`: whole jobs from Python, with rows and functions given as objects.

A mistake in a config is found before torch is imported, so the modules that need torch are imported late.
"""

import inspect
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.base.streams import say
from nemo_rl.config.compose import ConfigArgument, compose_argument
from nemo_rl.data.rows import MemoryRows
from nemo_rl.envs.config import PROGRAM_KEYS
from nemo_rl.errors import Stopped, UserError, explaining_a_full_disk
from nemo_rl.run.job import Job, RolloutJob
from nemo_rl.runtime.start import tune_process
from nemo_rl.runtime.user_code import load_object
from nemo_rl.tracking.folder import METRICS, read_records

type Rows = Iterable[Mapping[str, Any]] | None
type Code = Callable[..., Any] | str  # the object, or its name as in a config
type Functions = Code | Sequence[Code] | None

_KEYS_WITH_LISTS = ("reward", "tools")
_WHAT_EACH_TAKES = {
    "reward": 'a function, a name such as "math", or a list of those',
    "tools": "a list of functions",
    "environment": "a class",
}


@dataclass(frozen=True)
class Result:
    """What `train` returns. After a dry run, `folder` is None and `metrics` is empty."""

    folder: Path | None
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl


def train(
    algorithm: str | type[Job],
    config: ConfigArgument = None,
    *,
    data: Rows = None,
    validation: Rows = None,
    reward: Functions = None,
    tools: Functions = None,
    environment: Code | None = None,
    user: Code | None = None,
    agent: Code | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    loss: Code | None = None,
    advantage: Code | None = None,
) -> Result:
    """Run a training job, as the command `nemo-rl ALGORITHM` does. Like the command, it resumes an earlier run.

    Rows and code that you pass replace the data and code that the config names. The run's `config.yaml` has `<python>`
    in their place, so you must pass them again to resume. A resumed run notices a change in a function's code, or in
    the values that the function refers to.

    Args:
        algorithm: `"grpo"`, `"sft"`, `"dpo"`, `"rm"` or `"distillation"`. For an algorithm of your own, pass your
            subclass of :class:`Job`, or name it as `"file.py:Class"`.
        config: A dict of nested sections or dotted keys, which may name a `recipe`; the path of a YAML file; or a list
            of `"key=value"` overrides. The keys are listed in :doc:`/reference/config`.
        data: The training rows, as a list of dicts or a `datasets.Dataset`, with the columns that
            :doc:`/reference/data` describes. Values may be text, numbers, dates, arrays, lists and dicts.
        validation: The validation rows, in the same form as `data`.
        reward: A reward function (see :doc:`/reference/rewards`), a name that `env.reward` accepts, or a list of
            functions and names. Functions with the same name are numbered in the metrics, as in
            `train/rewards/lambda_2`.
        tools: A list of functions that the model may call, in place of `env.tools`. This argument and the next three
            follow the conventions in :doc:`/reference/episodes`. You may also put these objects in a `config` dict.
        environment: An environment class, in place of `env.environment`.
        user: A function that simulates the user, in place of `env.user`.
        agent: An agent function, in place of `env.agent`.
        on_step: A function that is called with each line of `metrics.jsonl`, as a dict. If it raises an exception or
            calls `sys.exit`, the run saves a checkpoint and `train` raises that exception.
        loss: A function `loss(logprobs, batch)`, in place of `loss_fn.function`. See :doc:`/how-to/write-a-loss`.
        advantage: A function `advantage(rewards, episodes)`, in place of `grpo.advantage_function`.

    Returns:
        A result with two attributes. `folder` is the `Path` of the run folder, and `metrics` is a list with each line
        of `metrics.jsonl` as a dict. After a dry run, `folder` is None and `metrics` is empty. The call also returns
        normally when the run stops at `checkpointing.stop_after_minutes`.

    Raises:
        UserError: If there is a mistake in the config, the data or your code.
        KeyboardInterrupt: After Ctrl-C or a notebook's interrupt. The run first finishes its step and saves. A second
            interrupt raises at once.
        SystemExit: After SIGTERM. The run saves first.

    .. rubric:: Where your code runs

    Rewards, losses, tools, environments and agents run in other processes. With `cluster.runtime=local`, rewards and
    losses run in your process instead. An advantage function always runs in your process.

    A closure, a lambda, or a function or class from a notebook is copied to the other process, together with the
    values that it refers to, as they are when the call begins. This has two consequences:

    - Changes do not come back. If your reward appends to a list, your copy of the list stays empty. Use the reward's
      `log_extra` or `log_metric` argument to record values.
    - A lock, a network client or an open file cannot be copied. Create it inside the function, or import it from a
      module.

    .. rubric:: Effects on the calling process

    - A script needs no `if __name__ == "__main__"` guard, and may call `train` and :func:`evaluate` repeatedly.
    - The call restores the environment variables, `sys.path`, the exception hooks, the log-record factory, and the
      random state of Python, NumPy and torch.
    - No process or signal handler outlasts the call. If your script has already called `ray.init`, the run uses that
      Ray instance and leaves it running.
    - Ray keeps an authentication token for its connections in `~/.ray/auth_token`.
    """
    job_class = find_algorithm(algorithm)
    _check_callback(on_step)
    job, given = compose_job(
        job_class,
        config,
        rows={"data.train": ("data", data), "data.validation": ("validation", validation)},
        env_code={"reward": reward, "tools": tools, "environment": environment, "user": user, "agent": agent},
        functions={"loss": loss, "advantage": advantage},
    )
    if on_step is not None:
        given["on_step"] = on_step
    try:
        with _in_the_callers_process():
            folder = run_job(job, **given)
    except Stopped as stop:  # by checkpointing.stop_after_minutes
        folder = stop.folder
    return Result(folder.absolute(), list(read_records(folder / METRICS))) if folder else Result(None, [])


def evaluate(
    config: ConfigArgument = None,
    *,
    data: Rows = None,
    reward: Functions = None,
    tools: Functions = None,
    environment: Code | None = None,
    user: Code | None = None,
    agent: Code | None = None,
) -> dict[str, float]:
    """Measure the accuracy and pass@k of the model `policy.model_name`, as the command `nemo-rl eval` does.

    To evaluate what a run has trained, export its checkpoint and name the exported folder as the model. See
    :doc:`/how-to/evaluate-a-model`. The notes under :func:`train` on your code and on the calling process apply here.

    Args:
        config: A GRPO config, in any form that :func:`train` accepts.
        data: The rows to evaluate on, which replace the config's validation data. If neither this argument nor the
            config gives any data, the validation rows of the built-in task are used.
        reward: As for :func:`train`.
        tools: As for :func:`train`.
        environment: As for :func:`train`.
        user: As for :func:`train`.
        agent: As for :func:`train`.

    Returns:
        The metrics by name, such as `validation/accuracy` and `validation/pass@8`. The dict is empty after a dry run.

    Raises:
        UserError: If there is a mistake in the config, the data or your code.
    """
    job, given = compose_job(
        GRPOJob,
        config,
        rows={"data.validation": ("data", data)},
        env_code={"reward": reward, "tools": tools, "environment": environment, "user": user, "agent": agent},
    )
    with _in_the_callers_process():
        return run_evaluation(job, **given)


def find_algorithm(algorithm: Any) -> type[Job]:
    """Return the job class for a built-in algorithm's name or for `file.py:Name`. A class is returned as it is."""
    if isinstance(algorithm, str) and algorithm in ALGORITHMS:
        return ALGORITHMS[algorithm]
    found = load_object("algorithm", algorithm) if isinstance(algorithm, str) and ":" in algorithm else algorithm
    if not (isinstance(found, type) and issubclass(found, Job)):
        raise UserError(
            f"There is no algorithm {algorithm!r:.80}. Choose from: {', '.join(ALGORITHMS)}. Your own is a subclass of "
            "nemo_rl.Job, named as file.py:Class."
        )
    found.check_is_complete()
    return found


def run_job(job: Job, **given: Any) -> Path | None:
    """Run a composed job, and return its folder. `given` are the fields of `PythonInputs`."""
    tune_process(job.cluster)
    with explaining_a_full_disk():
        from nemo_rl.run.inputs import PythonInputs
        from nemo_rl.run.launch import launch

        return launch(job, PythonInputs(**given))


def run_evaluation(job: RolloutJob, **given: Any) -> dict[str, float]:
    """Evaluate a composed job's model, and return the metrics. `given` is as for `run_job`."""
    tune_process(job.cluster)
    with explaining_a_full_disk():
        from nemo_rl.run.evaluation import launch_evaluation
        from nemo_rl.run.inputs import PythonInputs

        return launch_evaluation(job, PythonInputs(**given))


def compose_job[J: Job](
    job_class: type[J],
    config: ConfigArgument,
    rows: Mapping[str, tuple[str, Rows]],
    env_code: Mapping[str, Functions],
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
    given: dict[str, dict[str, Any]] = {"rows": {}, "rewards": {}, "program": {}, "functions": {}}
    for section, (argument, section_rows) in rows.items():
        if section_rows is not None:
            given["rows"][section] = MemoryRows(section_rows, argument)
            fixed |= {f"{section}.data_path": FROM_PYTHON, f"{section}.subset": None, f"{section}.split": None}

    code_by_key: dict[str, Any] = {}
    if isinstance(config, Mapping):
        config, code_by_key = _take_out_program(config)
    code_by_key |= {key: code for key, code in env_code.items() if code is not None}
    for key, code in code_by_key.items():
        if "env" not in job_class.model_fields:
            raise UserError(f"{key}= would be ignored: {job_class.title} has no {key}. Remove it.")
        objects = given["rewards" if key == "reward" else "program"]
        is_list = key in _KEYS_WITH_LISTS
        entries = _by_config_entry(key, code if is_list and isinstance(code, list | tuple) else [code], objects)
        fixed[f"env.{key}"] = list(entries) if is_list else next(iter(entries))
        objects |= {entry: value for entry, value in entries.items() if callable(value)}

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


@contextmanager
def _in_the_callers_process() -> Iterator[None]:
    """Restore the process's global state afterwards. A stop by a signal becomes Python's exception for that signal."""
    from nemo_rl.base.interpreter import restoring_caller_state

    try:
        with restoring_caller_state():
            yield
    except Stopped as stop:
        advice = f" To go on, make the same call with logger.log_dir={stop.folder}." if stop.folder else ""
        say(f"{stop}{advice}")
        if stop.status == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        if stop.status:
            raise SystemExit(stop.status) from None
        raise


def _check_callback(on_step: Any) -> None:
    if on_step is None:
        return
    try:
        with suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(on_step).bind({})
    except TypeError as error:
        raise UserError(f"on_step= takes a function of one argument, the metrics ({error}).") from None


def _take_out_program(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a config dict into its plain values, and its Python objects under `PROGRAM_KEYS` such as env.tools."""
    rest = dict(config)
    env_section: dict[str, Any] = {}
    if isinstance(rest.get("env"), Mapping):
        rest["env"] = env_section = dict(rest["env"])
    objects = {}
    for key in PROGRAM_KEYS:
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
