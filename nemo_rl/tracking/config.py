"""The `logger` section."""

from pydantic import Field, NonNegativeInt

from nemo_rl.base.section import Section


class WandbConfig(Section):
    project: str = "nemo-rl"
    name: str | None = None
    group: str | None = None
    tags: list[str] = Field(default_factory=list)
    entity: str | None = None


class LoggerConfig(Section):
    log_dir: str | None = Field(None, min_length=1)
    num_samples_to_print: NonNegativeInt = 2
    wandb_enabled: bool = False
    wandb: WandbConfig = WandbConfig()
    tensorboard_enabled: bool = False
