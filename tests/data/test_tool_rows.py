"""Tools, calls and results reach the model once, in its template's syntax, however a data set writes them."""

import json

import pytest

from nemo_rl.envs.endpoint.chat_completions import read_tool
from nemo_rl.envs.endpoint.turn_request import ConversationReader, TurnRequest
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
RESULT = "<tool_response>\n2\n</tool_response>"
OTHER_FORMS = [FLAT, {"type": "function", **FLAT}, {"function": FLAT}, {"name": "add", "input_schema": SCHEMA}]


@pytest.mark.parametrize("command", ["sft", "grpo"])
@pytest.mark.parametrize("tool", OTHER_FORMS)
def test_a_flat_tool_gives_the_prompt_of_a_wrapped_one(inputs, command, tool):
    row = {"prompt": "q", "answer": "1"}
    expected = inputs.shown(command, [row | {"tools": TOOLS}], policy=POLICY)
    assert inputs.shown(command, [row | {"tools": json.dumps([tool])}], policy=POLICY) == expected


@pytest.mark.parametrize("tool", OTHER_FORMS)
def test_a_flat_tool_in_a_request_is_wrapped_too(tool):
    assert ConversationReader(False).read(TurnRequest([ASKED], [read_tool(tool, "tools.0")])).tools == TOOLS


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
        ([turn("user", f"Use <tools>{json.dumps(TOOLS)}</tools>"), CALLED], "see them twice"),
        ([turn("system", '<tools>[{"name": "other"}]</tools>'), ASKED, CALLED], "other in its system message"),
        ([ASKED, turn("assistant", None, function_calls="add(1)")], "cannot be read"),
        ([turn("system", f"You have these functions: {FLAT}"), ASKED, CALLED], "see them twice"),
        ([ASKED, CALLED, turn("tool", " and ".join([RESULT] * 2)), turn("assistant", "2")], "write again"),
        ([ASKED, turn("assistant", f"<tool_call>{CALL}</tool_call>")], "cannot be read"),
        ([ASKED, turn("assistant", f"<functioncall> {json.dumps(CALL)}")], "cannot be read"),
    ],
)
def test_tool_text_that_cannot_be_converted_is_refused(inputs, messages, cause):
    with pytest.raises(UserError, match=rf"line 1.*{cause}") as refusal:
        inputs.prepared("sft", [{"messages": messages, "tools": TOOLS}], policy=POLICY)
    assert "keep_tool_text" not in str(refusal.value)


def test_json_in_a_row_without_tools_stays_text(inputs):
    assert json.dumps(CALL) in inputs.shown("sft", [{"prompt": "q", "completion": json.dumps(CALL)}], policy=POLICY)[0]


def test_a_hermes_row_gives_its_tools_calls_and_results_once(inputs):
    call, done = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>", turn("assistant", "4")
    system = (
        f"Be kind. Functions are within <tools> </tools> tags. Be brief.\n<tools>\n{TOOLS}\n</tools>\n"
        'Call them within <tool_call> </tool_call> tags:\n<tool_call>\n{"name": <function-name>}\n</tool_call>'
    )
    hermes = [turn("system", system), ASKED, turn("assistant", call * 2), turn("tool", f"{RESULT}\n{RESULT}")]
    called = turn("assistant", "", tool_calls=[CALL] * 2)
    plain = [turn("system", "Be kind. Be brief."), ASKED, called, turn("tool", "2"), turn("tool", "2")]

    def shown(messages, *overrides):
        rows = [{"messages": [*messages, done]}, {"prompt": messages, "completion": "5"}]
        return inputs.shown("sft", [row | {"tools": TOOLS} for row in rows], *overrides, policy=POLICY)

    assert shown(hermes) == shown(plain)
    assert shown(hermes, "data.keep_tool_text=true")[0].count("properties") == 2


@pytest.mark.parametrize(
    ("columns", "system", "answer"),
    [
        ({"functions": [FLAT]}, {}, {"function_call": CALL}),
        ({}, {"functions": json.dumps(TOOLS)}, {"function_calls": "add(a=1)"}),
        ({}, {"tools": json.dumps([FLAT])}, {"function_calls": [CALL]}),
        ({"tools": TOOLS}, {"tools": TOOLS}, {"tool_calls": [CALL]}),
    ],
)
def test_tools_and_calls_in_other_fields_reach_the_template(inputs, columns, system, answer):
    row = {"messages": [turn("system", "s", **system), ASKED, turn("assistant", None, **answer)], **columns}
    usual = {"messages": [turn("system", "s"), ASKED, CALLED], "tools": TOOLS}
    assert inputs.shown("sft", [row], policy=POLICY) == inputs.shown("sft", [usual], policy=POLICY)


def test_tools_stay_on_a_message_if_the_template_reads_them_there(inputs):
    policy = {"tokenizer": {"chat_template": TEMPLATE.replace("{{ m.role[0] }}:", "{{ m.role[0] }}:{{ m.functions }}")}}
    messages = [turn("system", "s", functions=json.dumps(TOOLS)), ASKED, CALLED]
    (text,) = inputs.shown("sft", [{"messages": messages}], policy=policy)
    assert text.count("properties") == 1 and "<tools>" not in text
