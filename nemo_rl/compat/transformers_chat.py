"""Private names of transformers' chat templates and response parsing, for `nemo_rl.chat`.

transformers 5.25 has no public equivalent of any of them.
"""

from typing import Any

from jinja2 import nodes
from transformers.utils.chat_parsing.response_parser import _coerce
from transformers.utils.chat_template_utils import _compile_jinja_template


def parse_chat_template(source: str) -> nodes.Template:
    """Parse a chat template into its syntax tree.

    Only transformers' Jinja environment knows all the tags that templates use, such as `{% generation %}`.
    """
    return _compile_jinja_template(source).environment.parse(source)


def response_templates_by_family() -> dict[str, dict[str, Any]]:
    """Return all response templates of `transformers serve`, keyed by the first model type of each model family.

    A response template describes where the content, reasoning and tool calls are in a reply. transformers only offers
    the template for a loaded model's type, but a fine-tuned model's chat template may use another family's format.
    """
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS  # slow to import

    return {model_types[0]: template for model_types, template in _RESPONSE_TEMPLATE_FALLBACKS.items()}


def coerce_argument(text: str, json_types: tuple[str, ...]) -> Any:
    """Convert the text of a tool call's argument to one of `json_types`, or else return it unchanged.

    This is the rule by which transformers reads the same call when it serves the model.
    """
    return _coerce(text, json_types)
