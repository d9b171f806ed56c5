"""Everything that a job reads before any worker starts: its rows, its rewards and the user's other functions."""

import inspect
import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from nemo_rl.base import checksums
from nemo_rl.base.section import dotted
from nemo_rl.base.signatures import signature_mismatch
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.order import Concatenation
from nemo_rl.data.sets import DATA_KEYS, OTHER_KEYS
from nemo_rl.envs.config import KEYS_THAT_CHANGE_NO_SCORE
from nemo_rl.errors import UserError
from nemo_rl.run.image_checks import check_read_images_alike
from nemo_rl.run.job import Job
from nemo_rl.run.python_inputs import Functions, PythonInputs
from nemo_rl.run.rollout_job import RolloutJob
from nemo_rl.run.rows import check_positions, load_rows, sets_to_validate_on
from nemo_rl.run.set_settings import digest_of_values
from nemo_rl.run.task import Task
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.user_code import load_object, object_digest

# The parameters that a user's `loss=` or `advantage=` function must accept.
_PARAMETERS = {"loss": ("logprobs", "batch"), "advantage": ("rewards", "episodes")}
_KEYS_THAT_SHAPE_VALIDATION = {"name", "env", "num_generations_per_prompt", *DATA_KEYS, *OTHER_KEYS} - {"encoding"}
_ENV_KEYS_THAT_DO_NOT = {f"env.{key}" for key in KEYS_THAT_CHANGE_NO_SCORE}


class JobInputs:
    """A job's checked inputs. They outlast a restart of the workers.

    Attributes:
        data: The prepared training and validation rows.
        validation_sets: The validation sets, each with the rows of it that are used.
        validation_rows: The rows of all `validation_sets`.
        data_digest: Of the training rows.
        validation_digest: Of the validation rows, and of the sets' settings. Empty if there are none.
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
                task = Task(job, models["policy"], layout, given)
                self.task = stack.enter_context(closing(task))
            self.data = self.task.problems if self.task else load_rows(job, models["policy"], given)
            self.validation_sets = sets_to_validate_on(job, self.data)
            self.validation_rows = Concatenation([prepared.rows for prepared in self.validation_sets])
            for model in models.values():
                check_positions(model, self.task.longest if self.task else self.data.longest)
            check_read_images_alike(models, self.data.summaries.values())
            self.data_digest = _joined_digest([prepared.summary.digest for prepared in self.data.training_sets])
            self.validation_digest = self._validation_digest(job)
            self.close = stack.pop_all().close

    def code_digests(self) -> dict[str, str]:
        """A digest of each piece of the user's code that training uses, for a resumed run to notice a change."""
        return self._function_digests | (self.task.code_digests(self.data.training_sets) if self.task else {})

    def _validation_digest(self, job: Job) -> str:
        """A digest of whatever a validation measures. Checkpoints are ranked together only if theirs agree."""
        if not self.validation_sets:
            return ""
        parts = [prepared.summary.digest for prepared in self.validation_sets]
        for prepared in self.validation_sets:
            for owner in prepared.dataset.lineage:
                values = dotted(owner.source.model_dump(include=_KEYS_THAT_SHAPE_VALIDATION, exclude_none=True))
                settings = {key: value for key, value in values if key not in _ENV_KEYS_THAT_DO_NOT}
                if settings:
                    parts.append(f"{prepared.summary.digest} {digest_of_values(settings)}")
        if isinstance(job, RolloutJob) and self.task:
            if job.loop.num_val_generations_per_prompt > 1:
                parts.append(f"{job.loop.num_val_generations_per_prompt} generations")
            validation_code = self.task.code_digests(self.validation_sets).items() - self.code_digests().items()
            parts += [digest for _, digest in validation_code]
        return f"{len(self.validation_rows)} of {_joined_digest(parts)}"


def _joined_digest(parts: list[str]) -> str:
    """One digest for several parts in any order. A single part is a digest already."""
    return parts[0] if len(parts) == 1 else checksums.of_bytes(repr(sorted(parts)).encode())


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
        parameters = _PARAMETERS.get(argument)
        if parameters and (mismatch := signature_mismatch(functions[key], len(parameters))):
            raise UserError(f"{key} must be a function of {' and '.join(parameters)} ({mismatch}).")
    return functions
