"""The `checkpointing` section."""

from pydantic import Field, NonNegativeInt, PositiveInt

from nemo_rl.section import Section


class CheckpointingConfig(Section):
    enabled: bool = True
    checkpoint_dir: str | None = Field(None, min_length=1)
    save_period: PositiveInt = 10
    keep_top_k: NonNegativeInt | None = 1
    metric_name: str | None = None
    higher_is_better: bool | None = None
