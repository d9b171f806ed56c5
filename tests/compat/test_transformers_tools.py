import sys

import torch
from transformers.utils import get_json_schema

from nemo_rl.compat.transformers_tools import tool_schema
from tests.support import jobs, programs


def listen(sound: torch.Tensor, seconds: list[int]) -> str:
    """Listen.

    Args:
        sound: A recording.
        seconds: Where to listen.
    """


def test_the_schema_is_that_of_transformers():
    for tool in (programs.add, listen):
        assert tool_schema(tool) == get_json_schema(tool)


def test_describing_a_tool_imports_no_torch():
    code = "from nemo_rl.compat.transformers_tools import tool_schema; from tests.support.programs import add\n"
    code += "import sys; tool_schema(add); print('torch' in sys.modules)"
    assert jobs.run(["-c", code], [sys.executable], cwd=jobs.ROOT).stdout == "False\n"
