"""`nemo_rl.train` and `nemo_rl.evaluate`: whole jobs from Python, with rows and functions given as objects.

A mistake in a config is found before torch is imported, so the modules that need torch are imported late.
"""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.ppo import PPOJob
from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.base.interpreter import heavy_imports, restoring_caller_state
from nemo_rl.base.signatures import signature_mismatch
from nemo_rl.base.streams import say
from nemo_rl.config.compose import ConfigArgument, named_sections
from nemo_rl.errors import Stopped, UserError, explaining_a_full_disk
from nemo_rl.run.arguments import Code, Functions, Rows, Servers, compose_job
from nemo_rl.run.early_start import starting_evaluation, starting_training
from nemo_rl.run.job import Job
from nemo_rl.run.python_inputs import PythonInputs
from nemo_rl.run.rollout_job import RolloutJob
from nemo_rl.runtime.start import tune_process
from nemo_rl.runtime.user_code import load_object
from nemo_rl.tracking.folder import METRICS, read_records

if TYPE_CHECKING:
    from nemo_rl.run.evaluation import Evaluation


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
    gym: Code | None = None,
    mcp_servers: Servers = None,
) -> Result:
    """Run a training job, as the command `nemo-rl ALGORITHM` does. Like the command, it resumes an earlier run.

    Rows and code that you pass replace the data and code that the config names. The run's `config.yaml` has `<python>`
    in their place, so you must pass them again to resume. A resumed run notices a change in a function's code, or in
    the values that the function refers to.

    Args:
        algorithm: `"grpo"`, `"ppo"`, `"sft"`, `"dpo"`, `"rm"` or `"distillation"`. For an algorithm of your own, pass
            your subclass of :class:`Job`, or name it as `"file.py:Class"`.
        config: A dict of nested sections or dotted keys, which may name a `recipe`; the path of a YAML file; or a list
            of `"key=value"` overrides. The keys are listed in :doc:`/reference/config`. In a dict, a data set's
            `processor`, and the reward and the episode code in a set's `env`, may be the objects themselves.
        data: The training rows, as a list of dicts or a `datasets.Dataset`, with the columns that
            :doc:`/reference/data` describes. Values may be text, numbers, dates, arrays, lists and dicts. For a
            :doc:`mixture </reference/mixtures>`, pass a dict of such rows by the names of the sets.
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
        gym: A Gymnasium id, or a class or function that makes an environment, in place of `env.gym`. See
            :doc:`/reference/gymnasium`.
        mcp_servers: A list of MCP servers, each a command, a URL or a dict, in place of `env.mcp_servers`. See
            :doc:`/reference/mcp`.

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
        env_code={
            "reward": reward,
            "tools": tools,
            "environment": environment,
            "user": user,
            "agent": agent,
            "gym": gym,
            "mcp_servers": mcp_servers,
        },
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
    gym: Code | None = None,
    mcp_servers: Servers = None,
) -> dict[str, float]:
    """Measure the accuracy and pass@k of the model `policy.model_name`, as the command `nemo-rl eval` does.

    The model may be a run's folder or a checkpoint. See :doc:`/how-to/evaluate-a-model`. The notes under :func:`train`
    on your code and on the calling process apply here.

    Args:
        config: A GRPO or PPO config, in any form that :func:`train` accepts.
        data: The rows to evaluate on, or a dict of them by the names of the sets. They replace the config's validation
            data. If neither this argument nor the config gives any data, the built-in task's validation rows are used.
        reward: As for :func:`train`.
        tools: As for :func:`train`.
        environment: As for :func:`train`.
        user: As for :func:`train`.
        agent: As for :func:`train`.
        gym: As for :func:`train`.
        mcp_servers: As for :func:`train`.

    Returns:
        The metrics by name, such as `validation/accuracy` and `validation/pass@8`. The dict is empty after a dry run.

    Raises:
        UserError: If there is a mistake in the config, the data or your code.
    """
    job, given = compose_job(
        algorithm_to_evaluate(config),
        config,
        rows={"data.validation": ("data", data)},
        env_code={
            "reward": reward,
            "tools": tools,
            "environment": environment,
            "user": user,
            "agent": agent,
            "gym": gym,
            "mcp_servers": mcp_servers,
        },
    )
    with _in_the_callers_process():
        return run_evaluation(job, **given).metrics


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


def algorithm_to_evaluate(config: ConfigArgument, overrides: Sequence[str] = ()) -> type[RolloutJob]:
    """The class of an evaluation's config: PPO's if it has that section, as a PPO run's has, and otherwise GRPO's."""
    return PPOJob if PPOJob.algorithm in named_sections(config, overrides) else GRPOJob


def run_job(job: Job, **given: Any) -> Path | None:
    """Run a composed job, and return its folder. `given` are the fields of `PythonInputs`."""
    tune_process(job.cluster)
    inputs = PythonInputs(**given)
    with explaining_a_full_disk(), ExitStack() as stack:
        with _importing(inputs):
            early = stack.enter_context(starting_training(job))
            from nemo_rl.run.launch import launch
        return launch(job, inputs, early)


def run_evaluation(job: RolloutJob, path: Path | None = None, **given: Any) -> "Evaluation":
    """Evaluate a composed job's model. The results go to `path`, or to a new folder. `given` is as for `run_job`."""
    tune_process(job.cluster)
    inputs = PythonInputs(**given)
    with explaining_a_full_disk(), ExitStack() as stack:
        with _importing(inputs):
            early = stack.enter_context(starting_evaluation(job))
            from nemo_rl.run.evaluation import launch_evaluation
        return launch_evaluation(job, inputs, early, path)


def _importing(inputs: PythonInputs) -> AbstractContextManager[None]:
    """`heavy_imports` has a lasting effect on the garbage collector, so a caller's process does without it."""
    return heavy_imports() if inputs.owns_process else nullcontext()


@contextmanager
def _in_the_callers_process() -> Iterator[None]:
    """Restore the process's global state afterwards. A stop by a signal becomes Python's exception for that signal."""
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
    if mismatch := signature_mismatch(on_step, 1):
        raise UserError(f"on_step= takes a function of one argument, the metrics ({mismatch}).")
