"""Agents for tests/envs/test_agent.py. Each row names one of `CASES`, which runs in the episode's process.

That process imports this module, so it imports nothing that needs torch.
"""

import http.client
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

from tests.support.programs import SCHEMA

ASK = {"role": "user", "content": "hi"}


def create(client, messages=(ASK,), **more):
    return client.chat.completions.create(model="any", messages=list(messages), **more)


def raw(client, body=b"", path="/v1/chat/completions", method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=60)
    connection.request(method, path, body, {"Authorization": f"Bearer {client.api_key}"} | headers)
    response = connection.getresponse()
    error = json.loads(response.read())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["code"]


def uses_a_tool(client, row):
    first = create(client, tools=[SCHEMA], temperature=0, tool_choice="required")
    (choice,) = first.choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, first.model) == ("tool_calls", None, "any")
    assert (made.function.name, json.loads(made.function.arguments)) == ("add", {"a": 3, "b": 4})
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (10, 4, 14)
    result = {"role": "tool", "tool_call_id": made.id, "content": [{"type": "text", "text": "<|end|>"}]}
    (last,) = create(client, [ASK, choice.message, result], tools=[SCHEMA]).choices
    assert (last.finish_reason, last.message.content) == ("stop", "done")
    assert len(client.models.list().data) == 1
    return 1


def streams(client, row):
    settings = {"model": "any", "messages": [ASK], "tools": [SCHEMA], "stream_options": {"include_usage": True}}
    chunks = list(client.chat.completions.create(**settings, stream=True))
    deltas = [chunk.choices[0].delta for chunk in chunks[:-1]]
    calls = [tool_call for delta in deltas for tool_call in delta.tool_calls or []]
    assert "".join(delta.content or "" for delta in deltas) == "so"
    assert [(tool_call.index, json.loads(tool_call.function.arguments)) for tool_call in calls] == [
        (0, {"a": 1}),
        (1, {"a": 2}),
    ]
    assert len({tool_call.id for tool_call in calls}) == 2 and deltas[0].role == "assistant"
    assert chunks[-2].choices[0].finish_reason == "tool_calls" and chunks[-1].usage.prompt_tokens == 10
    return 1


def sets_limits(client, row):
    (stopped,) = create(client, stop=["cd", "x"]).choices
    (cut,) = create(client, max_tokens=3).choices
    endings = [(choice.message.content, choice.finish_reason) for choice in (stopped, cut)]
    assert endings == [("ab", "stop"), ("abc", "length")]
    return 1


def votes(client, row):
    in_turn = [create(client).choices[0].message.content for _ in range(2)]
    with ThreadPoolExecutor(3) as threads:
        together = [reply.choices[0].message.content for reply in threads.map(create, [client] * 3)]
    assert (in_turn, sorted(together)) == (["a", "b"], ["c", "d", "e"])
    return 1


def loses_a_reply(client, row):
    create(client)
    again = create(client, extra_headers={"x-stainless-retry-count": "1"})
    assert (again.choices[0].message.content, create(client).choices[0].message.content) == ("a", "b")
    return 1


def hangs_up(client, row):
    """Its first request is held in the engine until the file exists."""
    with pytest.raises(openai.APITimeoutError):
        create(client.with_options(timeout=0.5, max_retries=0))
    client.models.list()  # by now the endpoint has seen the connection close
    Path(row["file"] + ".free").touch()
    assert [create(client).choices[0].message.content for _ in range(2)] == ["a", "b"]
    return 1


def sends_flat_tools(client, row):
    for tool in SCHEMA, SCHEMA["function"], SCHEMA["function"] | {"type": "function"}:
        assert create(client, tools=[tool]).choices[0].message.tool_calls
    return 1


def sends_broken_tools(client, row):
    functions = ["", None, [], 0, {}, {"name": 1}, {"name": ""}, {"name": "f", "parameters": {"properties": 1}}]
    for tool in [{}, {"type": "function"}, *({"type": "function", "function": function} for function in functions)]:
        assert raw(client, json.dumps({"messages": [ASK], "tools": [tool]})) == (400, "invalid_value")
    create(client)
    return 1


def compacts(client, row):
    history = [ASK, create(client).choices[0].message]
    create(client, [{"role": "user", "content": "sub"}])
    history += [{"role": "user", "content": "more"}]
    create(client, history)
    create(client, [ASK, {"role": "assistant", "content": "y e s"}, history[-1]])


def errs(client, row):
    Path(row["file"]).write_text(f"{client.base_url} {client.api_key}")
    good = {"messages": [ASK]}
    assert raw(client, json.dumps(good), Authorization="Bearer wrong") == (401, "invalid_api_key")
    assert raw(client, path="/v1/models", method="GET", Authorization="") == (401, "invalid_api_key")
    assert raw(client, **{"Content-Length": str(row["max_body_bytes"] + 1)}) == (
        413,
        "request_too_large",
    )  # none is sent
    assert raw(client, iter([b" " * row["max_body_bytes"], b"{}"])) == (413, "request_too_large")
    assert raw(client, path="/v1/embeddings") == (404, "unknown_url")
    assert {raw(client, body) for body in (b"{", b"\xff", b"[" * 10**5)} == {(400, "invalid_json")}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    wrong = [{"messages": messages} for messages in ([], "hi", [{"role": "x", "content": ""}], [image])]
    wrong += [good | fields for fields in ({"max_tokens": 0}, {"stop": [""]}, {"n": 99}, {"tools": [1]})]
    assert {raw(client, json.dumps(body)) for body in [[], *wrong]} == {(400, "invalid_value")}
    assert raw(client, json.dumps({"messages": [ASK | {"content": "x" * 2000}]})) == (400, "context_length_exceeded")
    create(client, [ASK | {"content": "ok"}])
    return 1


def never_ends(client, row):
    for seed in range(99):
        create(client, seed=seed)


def overflows(client, row):
    create(client)
    create(client, [ASK | {"content": "x" * 2000}])


def loops(client, row):
    create(client)
    while True:
        create(client, extra_headers={"x-stainless-retry-count": "1"})


def hangs(client, row):
    create(client)
    time.sleep(600)


def crashes(client, row):
    create(client)
    os.kill(os.getpid(), signal.SIGKILL)


def gives_up(client, row):
    create(client)
    with pytest.raises(openai.APITimeoutError):
        create(client.with_options(timeout=2.5, max_retries=1), seed=1)  # longer in all than env.timeout_seconds
    return 1


def raises(client, row):
    raise KeyError(create(client).choices[0].message.content)


def trips_after_the_limit(client, row):
    with suppress(openai.BadRequestError):
        never_ends(client, row)
    raise KeyError


def asks_for_many(client, row):
    create(client)
    create(client, n=5)


def asks_nothing(client, row):
    return 1


CASES = [uses_a_tool, streams, sets_limits, votes, compacts, errs, never_ends, overflows, loops, hangs, crashes]
CASES += [trips_after_the_limit, asks_for_many, gives_up, raises, asks_nothing, loses_a_reply, hangs_up]
CASES += [sends_flat_tools, sends_broken_tools]


def agent(base_url, api_key, row):
    assert urlsplit(base_url).hostname == "127.0.0.1"
    return CASES[row["case"]](openai.OpenAI(base_url=base_url, api_key=api_key), row)
