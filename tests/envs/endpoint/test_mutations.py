"""Whatever is put in any field of a valid request, the endpoint answers it, or refuses it in its protocol's shape."""

import base64
import json
import math
from itertools import batched

import pytest

from tests.support.image_programs import data_url, png
from tests.support.protocols import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES, check_error, lender
from tests.support.scripted import call

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA, "strict": True}
COMMON = {"model": "any", "stream": True, "chat_template_kwargs": {"enable_thinking": True}}
URL = data_url(png("red"))
TEXT = {"type": "text", "text": "a"}
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png("red")).decode()}
CALL = {"name": "add", "arguments": '{"a": 1}'}

CHAT_BODY = COMMON | {
    "messages": [
        {"role": "developer", "content": "a", "name": "b"},
        {"role": "user", "content": [TEXT, {"type": "image_url", "image_url": {"url": URL}}]},
        {"role": "assistant", "content": "a", "reasoning_content": "b", "tool_calls": [{"id": "c", "function": CALL}]},
        {"role": "tool", "tool_call_id": "c", "content": [TEXT, {"type": "image_url", "image_url": URL}]},
    ],
    "tools": [{"type": "function", "function": FUNCTION | {"return": {}}}, {"name": "flat", "input_schema": SCHEMA}],
    "tool_choice": "auto",
    "max_tokens": 99,
    "stop": ["x"],
    "n": 1,
    "stream_options": {"include_usage": True},
}
RESPONSES_BODY = COMMON | {
    "instructions": "a",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": URL}]},
        {"type": "reasoning", "id": "r", "summary": [TEXT], "content": [TEXT], "encrypted_content": "e"},
        {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]},
        {"type": "function_call", "call_id": "c", "namespace": "n", **CALL},
        {"type": "custom_tool_call", "call_id": "d", "name": "free", "input": "a"},
        {"type": "function_call_output", "call_id": "c", "output": "a"},
    ],
    "tools": [
        {"type": "function", **FUNCTION},
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "add"}]},
        {"type": "custom", "name": "free", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
    ],
    "previous_response_id": None,
    "tool_choice": "auto",
    "max_output_tokens": 99,
    "metadata": {"a": "b"},
    "store": True,
    "background": False,
}
MESSAGES_BODY = COMMON | {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT, {"type": "image", "source": SOURCE}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a", "signature": "b"},
                {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}]},
    ],
    "tools": [{"type": "custom", "name": "add", "description": "Adds.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "max_tokens": 99,
    "stop_sequences": ["x"],
}
BODIES = {CHAT: CHAT_BODY, RESPONSES: RESPONSES_BODY, MESSAGES: MESSAGES_BODY, COUNT_TOKENS: MESSAGES_BODY}

HOLE = "the place of the mutation"
ODD_TEXT = "\ud800\x00\ufdd0\ufdd3<|end|><image>"
ODD_VALUES = [None, 10**400, math.nan, ODD_TEXT, [], [None], {ODD_TEXT: ODD_TEXT, "type": []}, '"\\ud800"']
ODD_JSON = [*map(json.dumps, ODD_VALUES), '{"data":' * 900 + "1" + "}" * 900]


def with_a_hole(value):
    """Yield copies of a JSON value: for each value inside it, one with `HOLE` in its place and one without its key."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: changed} for changed in [HOLE, *with_a_hole(member)])
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in [HOLE, *with_a_hole(member)])


def mutations(body):
    texts = map(json.dumps, with_a_hole(body))
    return list(dict.fromkeys(text.replace(json.dumps(HOLE), odd) for text in texts for odd in ODD_JSON))


@pytest.fixture(scope="module")
def lend(image_tool_folder):
    with lender(image_tool_folder, {"grpo.max_rollout_turns": 50}) as lend:
        yield lend


@pytest.mark.slow
@pytest.mark.parametrize("path", BODIES)
def test_no_mutation_gets_a_server_error(lend, path):
    statuses = set()
    # An episode would end after 50 refusals in a row.
    for texts in batched([json.dumps(BODIES[path]), *mutations(BODIES[path])], 50):
        with lend(call("add", a=1)) as caller:
            for text in texts:
                with caller.open(path, text.encode()) as response:
                    answer = response.read()
                statuses.add(response.status)
                assert response.status in (200, 400), text
                if response.status == 400:
                    check_error(path, json.loads(answer))
        # The run prints and stores what was refused.
        assert all(report.cause.encode() for report in lend.player.reports)
    assert statuses == {200, 400}
