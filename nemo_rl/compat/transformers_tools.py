"""Describing a tool without importing torch.

transformers 5.25's `get_json_schema` imports torch, which takes seconds, only to recognise the type hint
`torch.Tensor`. No tool can have that hint unless torch has been imported already.
"""

import sys
from collections.abc import Callable
from typing import Any

from transformers.utils import chat_template_utils

from nemo_rl.compat.patching import replaced


def tool_schema(tool: Callable[..., Any]) -> dict[str, Any]:
    """Return what `transformers.utils.get_json_schema` returns."""
    with replaced(chat_template_utils, "is_torch_available", lambda: "torch" in sys.modules):
        return dict(chat_template_utils.get_json_schema(tool))
