"""A model's `tokenizer` config section, and the choice of what to do with reasoning that a template leaves out."""

from typing import Any, Literal

from pydantic import Field

from nemo_rl.base.section import Section

# The value of `data.unrendered_reasoning`. None means that the user has not chosen, so a row is refused if the template
# would leave out its reasoning.
type UnrenderedReasoning = Literal["drop", "inline"] | None


class TokenizerConfig(Section):
    """Which tokenizer and chat template a model uses. By default, both come with the model."""

    name: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
