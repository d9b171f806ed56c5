"""The `policy.generation` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.section import Section


class GenerationConfig(Section):
    backend: Literal["auto", "transformers"] = "auto"
    max_new_tokens: PositiveInt | None = None
    temperature: PositiveFloat = 1.0
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: PositiveInt | None = None
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = None
    stop_token_ids: list[NonNegativeInt] | None = None
    batch_size: PositiveInt = 64
