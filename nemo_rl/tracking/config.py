"""The `logger` section of a job's config."""

from pydantic import Field, NonNegativeInt

from nemo_rl.base.section import Section


class WandbConfig(Section):
    """Arguments of `wandb.init`."""

    project: str = "nemo-rl"
    """The W&B project."""

    name: str | None = None
    """The name of the W&B run. Null means the name of the run folder, or in a sweep the overrides that vary between its
    jobs.
    """

    group: str | None = None
    """The W&B group. Null means no group, or in a sweep the name of the sweep's folder."""

    tags: list[str] = Field(default_factory=list)
    """The tags of the W&B run."""

    entity: str | None = None
    """The W&B user or team that owns the run. Null means the default of your W&B account."""


class LoggerConfig(Section):
    """Where a run's metrics and samples go."""

    log_dir: str | None = Field(None, min_length=1)
    """The run folder. A run whose folder has a checkpoint resumes from it. Null makes a new folder under `results/`."""

    num_samples_to_print: NonNegativeInt = 2
    """The number of rollouts to print in the terminal, at the first step and at every fifth step."""

    num_samples_to_store: NonNegativeInt | None = 64
    """The number of each step's rollouts that `rollouts.jsonl` gets. With null, it gets all of them."""

    wandb_enabled: bool = False
    """Whether to log to Weights & Biases."""

    wandb: WandbConfig = WandbConfig()
    """The arguments of `wandb.init`. They take effect with `logger.wandb_enabled=true`. See
    docs/how-to/log-to-wandb.md.
    """

    tensorboard_enabled: bool = False
    """Whether to log to TensorBoard. It needs the `tensorboard` extra."""
