"""The tool task as a program of its own, which would run against any server with OpenAI's chat API.

uv run nemo-rl grpo --config examples/tool_task/grpo.yaml env.tools=null env.agent=examples/tool_task/agent.py:solve
"""

import json
from typing import Any

from openai import OpenAI
from tools import TOOLS
from transformers.utils import get_json_schema

FUNCTIONS = {tool.__name__: tool for tool in TOOLS}
SCHEMAS: list[Any] = [get_json_schema(tool) for tool in TOOLS]


def solve(base_url: str, api_key: str, row: dict[str, Any]) -> float:
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages: list[Any] = [{"role": "user", "content": row["prompt"]}]
    while True:
        reply: Any = client.chat.completions.create(model="any", messages=messages, tools=SCHEMAS).choices[0].message
        if not reply.tool_calls:
            return float(reply.content.strip() == str(row["answer"]))
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                result = str(FUNCTIONS[call.function.name](**json.loads(call.function.arguments)))
            except (KeyError, TypeError) as error:
                result = f"Error: {error!r}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
