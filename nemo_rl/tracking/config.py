"""The `logger` section of a job's config. docs/configuration.md describes the keys."""

from pydantic import Field, NonNegativeInt

from nemo_rl.base.section import Section


class WandbConfig(Section):
    """Arguments of `wandb.init`."""

    project: str = "nemo-rl"
    name: str | None = None  # by default, the name of the run folder
    group: str | None = None
    tags: list[str] = Field(default_factory=list)
    entity: str | None = None


class LoggerConfig(Section):
    """Where a run's metrics and samples go."""

    log_dir: str | None = Field(None, min_length=1)  # the run folder; by default a new one in results/
    num_samples_to_print: NonNegativeInt = 2
    wandb_enabled: bool = False
    wandb: WandbConfig = WandbConfig()
    tensorboard_enabled: bool = False
