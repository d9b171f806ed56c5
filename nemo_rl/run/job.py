"""The base classes of an algorithm. A job is the whole config of one run, together with the loop that it configures.

Which class an algorithm derives from decides what its rows are:

- `Job`: plain dicts, as the data's files have them.
- `ExampleJob`: tokenised conversations or text, as for SFT.
- `PairJob`: tokenised preference pairs, as for DPO.
- `RolloutJob`: prompts, from which episodes are sampled and scored, as for GRPO. It is in `rollout_job.py`.

This module imports no torch, so that `--help` and a mistake in a config are quick.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import lcm
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, ValidationError, ValidationInfo, field_validator, model_validator

from nemo_rl.base.section import Section
from nemo_rl.checkpoint.config import CheckpointingConfig
from nemo_rl.client.config import DEFAULT_MODEL, check_fits_ranks
from nemo_rl.config.validation import RootConfig
from nemo_rl.data import arithmetic
from nemo_rl.data.config import DataConfig, PairDataConfig, SFTDataConfig
from nemo_rl.data.sets import DataSet, training_sets, validation_sets
from nemo_rl.errors import UserError
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.roles import ValueConfig
from nemo_rl.run import set_settings
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.tracking.config import LoggerConfig

if TYPE_CHECKING:
    from nemo_rl.client.model_info import ModelInfo
    from nemo_rl.run.run import Run

DEFAULT_ROWS_PER_STEP = 32


class LoopConfig(Section):
    """The keys that the section of every algorithm has: how long it runs, and when it validates.

    The section of a `Job` or a `PairJob` is this class, or a subclass with further fields. It is a pydantic model, so
    the types and bounds of your fields are checked like those of any key.
    """

    max_num_steps: PositiveInt | None = None
    """The number of steps to train for. If `max_num_epochs` is set too, the run ends at the earlier limit. If both are
    null, the run makes one pass over the data, except on the built-in task, where SFT takes 10 steps, and DPO and
    reward modelling take 15.
    """

    max_num_epochs: PositiveInt | None = None
    """The number of passes over the training data after which the run ends. With null, only `max_num_steps` limits the
    run.
    """

    seed: NonNegativeInt = 42
    """The seed of the data order, of sampling and of a LoRA adapter's initial weights."""

    val_period: NonNegativeInt = 10
    """The number of steps between validations. 0 turns all validation off, including at the start and the end."""

    val_at_start: bool = True
    """Whether to validate before training. The result is logged as step 0."""

    val_at_end: bool = True
    """Whether to validate after the last step."""

    max_val_samples: PositiveInt | Literal["auto"] | None = "auto"
    """The most rows of each set to validate on. They are a random sample that is the same in every run. With null,
    all rows are used. `auto` means 256, but all rows if they were held out by `data.train.split_validation_size`, and
    all rows in `nemo-rl eval`.
    """

    def validates_at(self, step: int, last_step: int) -> bool:
        """Whether a validation follows this step. Step 0 stands for the start."""
        if self.val_period == 0:
            return False
        if step == 0:
            return self.val_at_start
        return step % self.val_period == 0 or (step == last_step and self.val_at_end)


class ExampleConfig(LoopConfig):
    """The base of an `ExampleJob`'s section. To `LoopConfig` it adds which tokens of a conversation are targets."""

    only_unmask_final: bool = False
    """Whether to learn only the last answer of a conversation. By default, every assistant turn is learned."""

    unmask_all: bool = False
    """Whether to learn every token of a conversation, including the system and user turns. It cannot be combined with
    `only_unmask_final`.
    """

    @model_validator(mode="after")
    def _has_one_mask(self) -> Self:
        if self.only_unmask_final and self.unmask_all:
            raise ValueError("set only_unmask_final or unmask_all, not both")
        return self


class Job(RootConfig):
    """The base class of an algorithm: the whole config of a run, together with its training loop.

    A subclass sets `algorithm` to a name, has a field of that name for its config section, and defines `train`. The
    section's class is `LoopConfig` or a subclass of it::

        class MyJob(nemo_rl.Job):
            algorithm = "mine"
            mine: nemo_rl.LoopConfig = nemo_rl.LoopConfig()

            def train(self, run):
                for step in run.steps():
                    ...

    The base class decides what a row is. In a plain `Job`, a row is a dict, as the data has it, so the cells of a CSV
    file are text. A step takes `policy.train_global_batch_size` rows, and the loop builds its batches with
    `Batch.from_sequences`. For tokenised rows or rollouts, derive from `ExampleJob`, `PairJob` or `RolloutJob`.

    A job is frozen, because it is the config. Keep the state of the loop in local variables of `train`.

    A subclass may also declare:

    - `title = "..."`, the algorithm's name in messages. The default is `algorithm` in capitals.
    - A field whose class derives from `Section`, which adds a config section.
    - A field such as `critic: nemo_rl.ValueConfig = nemo_rl.ValueConfig()`, which adds a model with its own config
      section. The model is started as `run.session.models["critic"]`. For a second language model, the class is
      `PolicyConfig`.
    """

    algorithm: ClassVar[str]
    """The name of the algorithm, which is also the name of the field that holds its config section."""

    section_base: ClassVar[type[LoopConfig]] = LoopConfig
    """The class that the algorithm's section must derive from."""

    ranking_metrics: ClassVar[dict[str, bool]] = {"validation/loss": False, "train/loss": False}
    """The metrics that checkpoints can be ranked by, each with whether higher is better. The first is the default."""

    function_keys: ClassVar[dict[str, str]] = {}
    """The config keys that name a function as `file.py:name`, such as `{"loss": "mine.loss"}`.

    `run.function("mine.loss")` then returns the function, or None if the key is unset. For the entries `loss` and
    `advantage`, the function may also be passed as the argument of that name to `nemo_rl.train`.
    """

    metric_prefixes: ClassVar[dict[str, str]] = {}
    """By a further model's name, how the names of its loss and gradient norm begin, in place of `train/NAME/`."""

    steps_on_built_in_data: ClassVar[int | None] = None
    """The number of steps of a run on the built-in task, unless the user sets a limit. None means one epoch."""

    can_sample: ClassVar[bool] = False
    """Whether the policy can sample, which is true only in a `RolloutJob`."""

    unread_set_keys: ClassVar[tuple[str, ...]] = (*set_settings.ROLLOUT_KEYS, *set_settings.TOKENISING_KEYS)
    """The keys of a data set that this kind of job refuses."""

    policy: PolicyConfig = PolicyConfig(model_name=DEFAULT_MODEL)
    """The model that is trained, with its precision, length limit and batch size. See docs/reference/models.md."""

    data: DataConfig = DataConfig()
    """The training and validation data, and how rows are read. See docs/reference/data.md."""

    checkpointing: CheckpointingConfig = CheckpointingConfig()
    """When the run saves, and which checkpoints it keeps. See docs/reference/checkpoints.md."""

    logger: LoggerConfig = LoggerConfig()
    """Where the run writes its metrics and samples. See docs/reference/run-folder.md."""

    cluster: ClusterConfig = ClusterConfig()
    """Where the workers run, how many there are, and how long the driver waits for them. See
    docs/reference/clusters.md.
    """

    dry_run: bool = False
    """Whether to check the config, the data and the placement of the workers, try the reward on a few rows, and then
    exit without starting any worker. A dry run also fills the data cache.
    """

    def train(self, run: Run) -> None:
        """Run the training loop, which iterates over `run.steps()`. Every algorithm defines this method.

        It is called anew, on new workers, when a run resumes or restarts after a lost worker.

        Args:
            run: The models, the data, logging and checkpoints.
        """
        raise NotImplementedError

    @property
    def models(self) -> dict[str, PolicyConfig]:
        """The config of each model that the job starts, by its name in `run.session.models`.

        By default, these are the job's fields whose class is `PolicyConfig` or a subclass of it.
        """
        models = {name: section for name, section in self if isinstance(section, PolicyConfig)}
        critics = {name: section for name, section in models.items() if isinstance(section, ValueConfig)}
        return models | {name: critic.named(name).beside(self.policy) for name, critic in critics.items()}

    def check_models(self, models: Mapping[str, ModelInfo]) -> None:
        """Check that the models suit each other, before any is loaded. By default, this does nothing.

        Args:
            models: Each model's `tokenizer`, `vocab_size` and transformers `config`, by the model's name.

        Raises:
            UserError: An override raises this to refuse the run with a message.
        """

    @property
    def needs_reference(self) -> bool:
        """Whether to load the reference model, which has the policy's starting weights, when the workers start.

        The default is False, which loads it at the first `forward(reference=True)`.
        """
        return False

    @property
    def loop(self) -> LoopConfig:
        """The algorithm's config section, with the default number of steps on the built-in task filled in."""
        section: LoopConfig = getattr(self, self.algorithm)
        if self.is_on_built_in_data and not (section.max_num_steps or section.max_num_epochs):
            return section.model_copy(update={"max_num_steps": self.steps_on_built_in_data})
        return section

    @property
    def is_on_built_in_data(self) -> bool:
        """Whether the training rows are the built-in sums."""
        return len(self.data.train_sources) == 1 and training_sets(self.data)[0].is_built_in

    @property
    def data_sets(self) -> list[DataSet]:
        """The training sets, and then the validation sets."""
        return [*training_sets(self.data), *validation_sets(self.data)]

    @property
    def is_default_task(self) -> bool:
        """Whether the default model is trained on the built-in data."""
        return self.is_on_built_in_data and self.policy.model_name == DEFAULT_MODEL

    @property
    def rows_per_step(self) -> int:
        """The number of training rows that one step takes."""
        return self.policy.train_global_batch_size or DEFAULT_ROWS_PER_STEP

    def optimizer_steps(self, rows: int) -> int:
        """Return how many times one step calls `optim_step`, which sizes the learning-rate schedule.

        The default is 1. Override this if your loop takes several optimizer steps in a step.

        Args:
            rows: The number of rows in the step.
        """
        return 1

    def optimizer_steps_of(self, model: str, steps: range, rows: int) -> int:
        """Return how many times some steps call one model's `optim_step`, which sizes its learning-rate schedule.

        By default, every model takes :meth:`optimizer_steps` in every step. Override this if your models differ.

        Args:
            model: The model's name.
            steps: The numbers of the steps.
            rows: The number of rows in each of these steps.
        """
        return len(steps) * self.optimizer_steps(rows)

    @property
    def fewest_ranks(self) -> int:
        """The smallest number of ranks over which each of the job's models can be laid out in its own way."""
        return lcm(*(model.parallelism.fewest_ranks for model in self.models.values()))

    def check_ranks(self, ranks_by_node: Sequence[int]) -> None:
        """Raise a `UserError` unless every model's parallel sizes fit nodes with these numbers of ranks."""
        for model in self.models.values():
            check_fits_ranks(model, ranks_by_node)

    @property
    def default_scheduler(self) -> str:
        """What an unset `policy.scheduler.name` stands for."""
        return "constant"

    @property
    def ranking(self) -> CheckpointingConfig:
        """The section `checkpointing`, with its metric and the metric's direction filled in."""
        name = self.checkpointing.metric_name or next(iter(self.ranking_metrics))
        higher_is_better = self.checkpointing.higher_is_better
        if higher_is_better is None:
            higher_is_better = self.ranking_metrics[self._without_set_name(name)]
        return self.checkpointing.model_copy(update={"metric_name": name, "higher_is_better": higher_is_better})

    def with_defaults(self, on_gpus: bool) -> Self:
        """A copy with a value for each unset key whose default depends on the task or on the hardware."""
        name = self.policy.scheduler.name or self.default_scheduler
        scheduler = self.policy.scheduler.model_copy(update={"name": name})
        return self.model_copy(update={"policy": self.policy.model_copy(update={"scheduler": scheduler})})

    def resolved(self) -> dict[str, Any]:
        """The config as a run stores it: every key, with nulls that affect training replaced by the values used."""
        values = self.model_dump()
        values["policy"]["train_global_batch_size"] = self.rows_per_step
        return values

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "algorithm" in vars(cls) and "title" not in vars(cls):
            cls.title = cls.algorithm.upper()

    @classmethod
    def check_is_complete(cls) -> None:
        """Refuse a subclass that lacks a name, a section or a loop."""
        name = getattr(cls, "algorithm", None)
        if not (isinstance(name, str) and name.isidentifier()):
            raise UserError(f'{cls.__name__} needs the name of its config section, such as: algorithm = "mine"')
        if hasattr(cls, name) or name in (*Job.model_fields, "env"):
            raise UserError(f"{cls.__name__} already has a method or a section called {name}. Rename the algorithm.")
        base = cls.section_base
        section = cls.model_fields.get(name)
        if section is None or not isinstance(section.get_default(call_default_factory=True), base):
            raise UserError(
                f"{cls.__name__} needs a field for its section, whose class is nemo_rl.{base.__name__} or derives "
                f"from it: {name}: nemo_rl.{base.__name__} = nemo_rl.{base.__name__}()"
            )
        if cls.train is Job.train:
            raise UserError(f"{cls.__name__} needs its training loop: def train(self, run)")

    @field_validator("*", mode="before")
    @classmethod
    def _models_know_their_section(cls, value: Any, info: ValidationInfo) -> Any:
        """A model's config builds the keys in its messages from the name of its section."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, Mapping) and isinstance(kind, type) and issubclass(kind, PolicyConfig):
            return kind.model_validate(value, context={"section": info.field_name})
        return value

    @model_validator(mode="after")
    def _checkpoints_can_be_ranked(self) -> Self:
        name = self.checkpointing.metric_name
        if name is not None and self._without_set_name(name) not in self.ranking_metrics:
            example = next((dataset.name for dataset in validation_sets(self.data) if dataset.name), None)
            of_one_set = f". For one validation set, begin with validation/{example}/" if example else ""
            raise ValueError(
                f"checkpointing.metric_name={name}: choose one of {', '.join(self.ranking_metrics)}{of_one_set}"
            )
        return self

    def _without_set_name(self, metric: str) -> str:
        """Turn a validation set's metric, such as `validation/math/accuracy`, into the overall metric's name."""
        for dataset in validation_sets(self.data):
            if dataset.name and metric.startswith(prefix := f"validation/{dataset.name}/"):
                return f"validation/{metric.removeprefix(prefix)}"
        return metric

    @model_validator(mode="after")
    def _keys_of_sets_have_an_effect(self) -> Self:
        set_settings.check_keys_are_read(self.data_sets, self.data, self.unread_set_keys, self.title)
        set_settings.check_length_limits(self.data_sets, self.policy.max_total_sequence_length)
        return self

    @model_validator(mode="after")
    def _critics_can_read_the_policys_sequences(self) -> Self:
        policy_limit = self.policy.max_total_sequence_length
        for name, section in self:
            if not isinstance(section, ValueConfig):
                continue
            limit = section.max_total_sequence_length
            if limit and not (policy_limit and policy_limit <= limit):
                raise ValueError(
                    f"{name}.max_total_sequence_length={limit} may not hold the policy's sequences; remove it, and set "
                    "policy.max_total_sequence_length, which applies to both"
                )
            try:
                section.named(name).beside(self.policy)
            except ValidationError as error:
                raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return self

    @model_validator(mode="after")
    def _only_a_lone_model_measures_its_budget(self) -> Self:
        trained = {name: section for name, section in self if isinstance(section, PolicyConfig) and section.is_trained}
        for name, model in trained.items() if len(trained) > 1 else ():
            if "auto" in (model.sequence_packing.train_mb_tokens, model.dynamic_batching.train_mb_tokens):
                raise ValueError(
                    f"train_mb_tokens=auto in the section {name} would take the memory that another model's optimizer "
                    "needs later; give a number, which nemo-rl estimate can check"
                )
        return self

    @model_validator(mode="after")
    def _has_a_sampler_to_replay(self) -> Self:
        if self.policy.router_replay.enabled and not self.can_sample:
            raise ValueError(
                f"policy.router_replay.enabled would be ignored, because {self.title} samples nothing; remove it"
            )
        return self


class ExampleJob(Job):
    """An algorithm whose rows are conversations or text, each tokenised into an `Example` as for SFT.

    Its section derives from `ExampleConfig`, and a step takes `policy.train_global_batch_size` examples. The batch from
    `run.to_batch` has the per-target column `scale`, which is the loss weight of the target's message.
    """

    section_base = ExampleConfig
    unread_set_keys = set_settings.ROLLOUT_KEYS
    steps_on_built_in_data = arithmetic.SFT_STEPS

    data: SFTDataConfig = SFTDataConfig()


class PairJob(Job):
    """An algorithm whose rows are preference pairs, tokenised as for DPO.

    Each pair is an `Example` of two sequences, the chosen one first. The job's section derives from `LoopConfig`, and a
    step takes `policy.train_global_batch_size` pairs. The batch from `run.to_batch` has two per-sequence columns:
    `episode` is the number of the pair, and `sign` is 1 for the chosen sequence and -1 for the rejected one.
    """

    unread_set_keys = set_settings.ROLLOUT_KEYS
    steps_on_built_in_data = arithmetic.PAIR_STEPS
    ranking_metrics: ClassVar[dict[str, bool]] = {
        "validation/loss": False,
        "validation/accuracy": True,
        "train/loss": False,
    }

    data: PairDataConfig = PairDataConfig()
