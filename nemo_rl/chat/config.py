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
    """The hub id, folder, run folder or checkpoint to load the tokenizer from. Null means `model_name`."""

    chat_template: str | None = None
    """A Jinja chat template, or the path of a file that holds one. With null, the tokenizer's template is used."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the chat template, as in `policy.tokenizer.chat_template_kwargs.enable_thinking=false`."""
