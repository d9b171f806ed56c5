"""Everything that a job reads before any worker starts: its rows, its rewards and the user's other functions."""

import inspect
import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.base import checksums
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.errors import UserError
from nemo_rl.run.job import Job, RolloutJob
from nemo_rl.run.rows import GivenRows, check_positions, load_rows, validation_rows
from nemo_rl.run.task import Task
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.user_code import load_object, object_digest

type Functions = Mapping[str, Callable[..., Any]]

# The parameters that a user's `loss=` or `advantage=` function must accept.
_PARAMETERS = {"loss": ("logprobs", "batch"), "advantage": ("rewards", "episodes")}


@dataclass(frozen=True)
class PythonInputs:
    """The objects that the caller of `nemo_rl.train` has passed. The config has `<python>` in their place."""

    rows: GivenRows = field(default_factory=dict)
    rewards: Functions = field(default_factory=dict)  # by their entries in env.reward
    program: Functions = field(default_factory=dict)  # by their entries in env.tools, .environment, .user or .agent
    functions: Functions = field(default_factory=dict)  # by their keys, such as loss_fn.function
    on_step: Callable[[dict[str, Any]], object] = lambda metrics: None
    owns_process: bool = False  # true for the command line, where a second Ctrl-C may end the process at once


class JobInputs:
    """A job's checked inputs. They outlast a restart of the workers.

    Attributes:
        data: The prepared training and validation rows.
        validation_rows: The validation rows that are used.
        functions: The user's functions that the job's `function_keys` name, by key.
        task: The environment, rewards and engine of a job that samples.
    """

    def __init__(self, job: Job, models: Mapping[str, ModelInfo], layout: ClusterLayout, given: PythonInputs) -> None:
        self.functions = _load_functions(job, given.functions)
        self._function_digests = {key: object_digest(function) for key, function in self.functions.items()}
        if methods := _users_methods(type(job)):
            digests = " ".join(map(object_digest, methods))
            self._function_digests[f"the code of the algorithm {job.algorithm}"] = checksums.of_bytes(digests.encode())[
                :16
            ]
        job.check_models(models)
        with ExitStack() as stack:
            self.task = None
            if isinstance(job, RolloutJob):
                task = Task(job, models["policy"], layout, given.rows, given.rewards, given.program)
                self.task = stack.enter_context(closing(task))
            self.data = self.task.problems if self.task else load_rows(job, models["policy"], given.rows)
            self.validation_rows = validation_rows(job, self.data.validation)
            for model in models.values():
                check_positions(model, self.task.longest if self.task else self.data.longest)
            self.close = stack.pop_all().close

    def code_digests(self) -> dict[str, str]:
        """A digest of each piece of the user's code, by name, for a resumed run to notice a change."""
        return self._function_digests | (self.task.code_digests() if self.task else {})


def _users_methods(job_class: type[Job]) -> list[Callable[..., Any]]:
    """The methods and properties that a user's algorithm defines. A built-in algorithm has none."""
    methods: list[Callable[..., Any]] = []
    for ancestor in job_class.__mro__:
        if issubclass(ancestor, Job) and not ancestor.__module__.startswith("nemo_rl."):
            members = (getattr(member, "fget", member) for _, member in sorted(vars(ancestor).items()))
            functions = (getattr(member, "__func__", member) for member in members)  # of static and class methods
            methods += [function for function in functions if inspect.isfunction(function)]
    return methods


def _load_functions(job: Job, given: Functions) -> dict[str, Callable[..., Any]]:
    functions = {}
    for argument, key in job.function_keys.items():
        name = operator.attrgetter(key)(job)
        if name is None:
            continue
        functions[key] = given[key] if key in given else load_object(key, name)
        if parameters := _PARAMETERS.get(argument):
            try:
                with suppress(ValueError):  # some built-in functions have no signature
                    inspect.signature(functions[key]).bind(*parameters)
            except TypeError as error:
                raise UserError(f"{key} must be a function of {' and '.join(parameters)} ({error}).") from None
    return functions
