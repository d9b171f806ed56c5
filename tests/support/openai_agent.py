"""An agent on the `openai` client."""

import json

from openai import OpenAI

from tests.support.programs import SCHEMA, add


def with_openai(base_url, api_key, row):
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": row["prompt"]}]
    for _ in range(3):
        reply = client.chat.completions.create(model="any", messages=messages, tools=[SCHEMA], temperature=0)
        message = reply.choices[0].message
        messages.append(message)
        if not message.tool_calls:
            return float("yes" in message.content) + len(messages) / 8
        for call in message.tool_calls:
            result = add(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return 0.0
