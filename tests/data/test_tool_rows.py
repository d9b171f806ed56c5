"""Tools, calls and results reach the model once, in its template's syntax, however a data set writes them."""

import json

import pytest

from nemo_rl.envs.chat_api import ChatRequest
from nemo_rl.errors import UserError
from tests.support.inputs import turn

TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}{% for m in messages %}<|start|>{{ m.role[0] }}:"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>a:{% endif %}"
)
POLICY = {"tokenizer": {"chat_template": TEMPLATE}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FLAT = {"name": "add", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FLAT}]
CALL = {"name": "add", "arguments": {"a": 1}}
ASKED, CALLED = turn("user", "q"), turn("assistant", "", tool_calls=[CALL])
OTHER_FORMS = [FLAT, {"type": "function", **FLAT}, {"function": FLAT}, {"name": "add", "input_schema": SCHEMA}]


@pytest.mark.parametrize("command", ["sft", "grpo"])
@pytest.mark.parametrize("tool", OTHER_FORMS)
def test_a_flat_tool_gives_the_prompt_of_a_wrapped_one(inputs, command, tool):
    row = {"prompt": "q", "answer": "1"}
    expected = inputs.shown(command, [row | {"tools": TOOLS}], policy=POLICY)
    assert inputs.shown(command, [row | {"tools": json.dumps([tool])}], policy=POLICY) == expected


@pytest.mark.parametrize("tool", OTHER_FORMS)
def test_a_flat_tool_in_a_request_is_wrapped_too(tool):
    assert ChatRequest(messages=[ASKED], tools=[tool]).conversation(False).tools == TOOLS


@pytest.mark.parametrize(
    "answer", [json.dumps([CALL]), json.dumps(CALL), f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"]
)
def test_calls_in_the_text_of_an_answer_are_learned_as_calls(inputs, answer):
    expected = inputs.shown("sft", [{"messages": [ASKED, CALLED], "tools": TOOLS}], policy=POLICY)
    rows, reply = [{"query": "q", "answers": answer, "tools": json.dumps(TOOLS)}], "data.train.output_key=answers"
    assert inputs.shown("sft", rows, reply, policy=POLICY) == expected
    assert answer in inputs.shown("sft", rows, reply, "data.keep_tool_text=true", policy=POLICY)[0]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([turn("system", f"Use <tools>{json.dumps(TOOLS)}</tools>"), ASKED, CALLED], "see them twice"),
        ([turn("system", f"You have these functions: {FLAT}"), ASKED, CALLED], "see them twice"),
        ([ASKED, CALLED, turn("tool", "<tool_response>\n2\n</tool_response>"), turn("assistant", "2")], "write again"),
        ([ASKED, turn("assistant", f"<tool_call>{CALL}</tool_call>")], "cannot be read"),
        ([ASKED, turn("assistant", f"<functioncall> {json.dumps(CALL)}")], "cannot be read"),
    ],
)
def test_tool_text_that_cannot_be_converted_is_refused(inputs, messages, cause):
    with pytest.raises(UserError, match=rf"line 1.*{cause}.*data\.keep_tool_text"):
        inputs.prepared("sft", [{"messages": messages, "tools": TOOLS}], policy=POLICY)


def test_json_in_a_row_without_tools_stays_text(inputs):
    assert json.dumps(CALL) in inputs.shown("sft", [{"prompt": "q", "completion": json.dumps(CALL)}], policy=POLICY)[0]
