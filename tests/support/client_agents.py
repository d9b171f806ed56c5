"""The same agent on each official client. A row says whether it streams, and may say how many turns it takes."""

import json
import sys

import agents
from anthropic import Anthropic
from openai import AsyncOpenAI, OpenAI

from tests.support.programs import SCHEMA, add

agents.set_tracing_disabled(True)
ADD_TOOL = agents.function_tool(add)


def with_responses(base_url, api_key, row):
    client = OpenAI(base_url=base_url, api_key=api_key)
    request = {"model": "any", "input": row["prompt"], "tools": [{"type": "function", **SCHEMA["function"]}]}
    for turn in range(row.get("turns", 3)):
        if row["stream"]:
            with client.responses.stream(**request) as stream:
                response = stream.get_final_response()
        else:
            response = client.responses.create(**request)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return float("yes" in response.output_text) + turn / 4
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": str(add(**json.loads(call.arguments)))}
            for call in calls
        ]
        request |= {"input": results, "previous_response_id": response.id}
    return 0.0


def with_chat(base_url, api_key, row):
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": row["prompt"]}]
    request = {"model": "any", "messages": messages, "tools": [SCHEMA]}
    for turn in range(row.get("turns", 3)):
        if row["stream"]:
            with client.chat.completions.stream(**request) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**request).choices[0].message
        if not message.tool_calls:
            return float("yes" in message.content) + turn / 4
        messages.append(message.to_dict())
        for call in message.tool_calls:
            result = add(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return 0.0


def with_messages(base_url, api_key, row):
    client = Anthropic(base_url=base_url.removesuffix("/v1"), api_key=api_key)
    messages = [{"role": "user", "content": row["prompt"]}]
    tools = [{"name": "add", "input_schema": SCHEMA["function"]["parameters"]}]
    request = {"model": "any", "max_tokens": 1024, "messages": messages, "tools": tools}
    for turn in range(row.get("turns", 3)):
        if row["stream"]:
            with client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**request)
        if reply.stop_reason != "tool_use":
            return float("yes" in reply.content[-1].text) + turn / 4
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": str(add(**block.input))}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return 0.0


async def with_agents_sdk(base_url, api_key, row):
    agents.set_default_openai_client(AsyncOpenAI(base_url=base_url, api_key=api_key), use_for_tracing=False)
    adder = agents.Agent(name="Adder", instructions="Be brief.", tools=[ADD_TOOL])
    try:
        if row["stream"]:
            result = agents.Runner.run_streamed(adder, row["prompt"], max_turns=row.get("turns", 3))
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(adder, row["prompt"], max_turns=row.get("turns", 3))
    except agents.MaxTurnsExceeded:
        return 0.0
    return float("yes" in result.final_output) + len(result.raw_responses) / 4


CLIENTS = {"chat": with_chat, "responses": with_responses, "messages": with_messages, "agents": with_agents_sdk}


async def agent(base_url, api_key, row):
    """Run the row's client. If the row names a `report` file, list there the modules that the episode has imported."""
    before = set(sys.modules)
    reward = CLIENTS[row["client"]](base_url, api_key, row)
    if row["client"] == "agents":
        reward = await reward
    if "report" in row:
        with open(row["report"], "w") as report:
            json.dump(sorted(set(sys.modules) - before), report)
    return reward
