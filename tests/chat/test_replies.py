"""Finding the parser that reads what a chat template writes."""

import json
from importlib.util import find_spec

import pytest

from nemo_rl.chat.parser_choice import find_parser
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.errors import UserError
from tests.support import tool_model
from tests.support.programs import SCHEMA
from tests.support.tool_model import KEEPS_HISTORY

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")
JSON_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
XML = KEEPS_HISTORY.replace(
    JSON_CALL,
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
)
PYTHONIC = KEEPS_HISTORY.replace(
    JSON_CALL,
    "{{ '[' if loop.first }}{{ c.function.name }}({% for k, v in c.function.arguments.items() %}"
    "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %}){{ ']' if loop.last else ', ' }}",
)
BARE_JSON = KEEPS_HISTORY.replace(
    JSON_CALL,
    '{{ "; " if not loop.first }}{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
)
BARE_KEYS = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
) + KEEPS_HISTORY.replace(
    JSON_CALL, "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>"
)
KEY_VALUE = KEEPS_HISTORY.replace(
    JSON_CALL,
    "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key>"
    "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>",
)
OWN = KEEPS_HISTORY.replace(JSON_CALL, "@@{{ c.function | tojson }};;")
OWN_FIELDS = {
    "content": {"content": "text"},
    "tool_calls": {
        "open": "@@",
        "close": ";;",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
}
RESPONSE_TEMPLATE = {"start_anchor": "<|assistant|>", "fields": OWN_FIELDS}
TYPED = SCHEMA | {
    "function": {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
}


def read(template, text, named=None, tools=(TYPED,), prompt="", **attributes):
    vars(tokenizer := tool_model.tokenizer(template)).update(attributes)
    parser = find_parser(Encoder(tokenizer), True, named)
    prompt = tokenizer.encode(f"<|user|>hi<|end|><|assistant|>{prompt}")
    message = parser.parse(prompt, tokenizer.encode(text), list(tools))
    return message | {"tool_calls": [call["function"] for call in message.get("tool_calls", ())]}


@pytest.mark.parametrize(
    ("template", "text"),
    [
        pytest.param(KEEPS_HISTORY, '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>', id="json"),
        pytest.param(
            XML, "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>", id="xml"
        ),
        pytest.param(PYTHONIC, "[add(a=1)]", id="python"),
        pytest.param(BARE_JSON, '{"name": "add", "parameters": {"a": 1}}', id="one of vllm's", marks=needs_vllm),
    ],
)
def test_the_parser_is_the_one_that_reads_the_templates_own_calls(template, text):
    assert read(template, text)["tool_calls"] == [{"name": "add", "arguments": {"a": 1}}]
    assert read(template, "Just 3.") == {"role": "assistant", "content": "Just 3.", "tool_calls": []}


@pytest.mark.parametrize("source", ["tokenizer", "utf-8", "utf-8-sig", "utf-16"])
def test_a_response_template_comes_from_the_tokenizer_or_from_a_file(tmp_path, source):
    given = {"response_template": RESPONSE_TEMPLATE}
    if source != "tokenizer":
        (file := tmp_path / "parser.json").write_text(json.dumps(RESPONSE_TEMPLATE), source)
        given = {"named": str(file)}
    message = read(OWN, 'So:@@{"name": "add", "arguments": {"a": 1}};;', **given)
    assert (message["content"], message["tool_calls"]) == ("So:", [{"name": "add", "arguments": {"a": 1}}])


@pytest.mark.parametrize("content", ["", "{", "[]", "7", "null", '{"fields": 3}', '{"fields": {"a": []}}'])
def test_a_file_that_is_no_response_template_is_refused_by_name(tmp_path, content):
    (file := tmp_path / "parser.json").write_text(content)
    with pytest.raises(UserError, match=r"env\.tool_parser=.*parser\.json"):
        read(OWN, "", str(file))


def test_a_named_parser_that_misreads_the_template_is_reported(tmp_path, capsys):
    (file := tmp_path / "parser.json").write_text(json.dumps(RESPONSE_TEMPLATE))
    read(KEEPS_HISTORY, "3", str(file))
    assert "does not read back the tool calls" in capsys.readouterr().out


@needs_vllm
def test_a_parser_of_vllm_can_be_named():
    assert read(PYTHONIC, "[add(a=1)]", "pythonic")["tool_calls"] == [{"name": "add", "arguments": {"a": 1}}]
    with pytest.raises(UserError, match="Did you mean pythonic"):
        read(PYTHONIC, "", "pytonic")


CHANNELS = (
    "{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}{% endif %}<|tool|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    "header",
    [" to=functions.add<|channel|>commentary json", "<|channel|>commentary to=functions.add <|constrain|>json"],
)
def test_gpt_osss_channels_become_the_fields_that_its_template_takes(header):
    thinks, thought = (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
        {"role": "assistant", "reasoning_content": "hm"},
    )
    calls = [{"name": "add", "arguments": {"a": 1}}]
    assert read(CHANNELS, thinks + header + '<|message|>{"a": 1}') == thought | {"content": "", "tool_calls": calls}
    assert read(CHANNELS, thinks + "<|channel|>final<|message|>3") == thought | {"content": "3", "tool_calls": []}


def test_reasoning_gets_a_field_only_if_the_template_renders_one():
    thinks = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content"
    message = read(KEEPS_HISTORY.replace("{{ m.content", thinks), "<think>hm</think>3")
    assert (message["reasoning_content"], message["content"]) == ("hm", "3")
    assert read(KEEPS_HISTORY, "<think>hm</think>3")["content"] == "<think>hm</think>3"


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def written(template, name, **arguments):
    message = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    text = tool_model.tokenizer(template).apply_chat_template([message], tokenize=False)
    return text.removeprefix("<|assistant|>").removesuffix("<|end|>")


FORMATS = [
    pytest.param(KEEPS_HISTORY, id="json"),
    pytest.param(XML, id="xml"),
    pytest.param(BARE_KEYS, id="bare keys"),
    pytest.param(PYTHONIC, id="python"),
    pytest.param(KEY_VALUE, id="key and value"),
    pytest.param(BARE_JSON, id="bare json", marks=needs_vllm),
]


@pytest.mark.parametrize("template", FORMATS)
def test_arguments_arrive_unchanged(template):
    texts = {"code": "    return 1\n", "quotes": "'\"\\", "number": "12", "tags": "<think>a</think> b</think>"}
    nested = {"Content-Type": [" a\n", None, {"b": True}]}
    tools = [tool("run", **dict.fromkeys(texts, "string"), nested="object")]
    message = read(template, written(template, "run", **texts, nested=nested), tools=tools)
    assert message["tool_calls"] == [{"name": "run", "arguments": texts | {"nested": nested}}]


@pytest.mark.parametrize("template", FORMATS)
@pytest.mark.parametrize("name", ["web-search", "math.factorial"])
def test_a_name_may_have_hyphens_and_dots(template, name):
    message = read(template, written(template, name, a=1), tools=[tool(name, a="integer")])
    assert message["tool_calls"] == [{"name": name, "arguments": {"a": 1}}]


def test_no_parser_is_chosen_that_would_change_an_argument():
    trims = XML.replace("{{ v }}", "{{ v | trim }}")
    assert not find_parser(Encoder(tool_model.tokenizer(trims)), True).name


@pytest.mark.parametrize("template", FORMATS)
def test_half_a_call_is_malformed_even_after_a_sound_one(template):
    whole = written(template, "add", a=123)
    for text in (half := whole[: whole.index("123") + 2]), whole + half:
        with pytest.raises(ValueError, match=r"\w"):
            read(template, text)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (XML, '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'),
        (XML, '<tool_call><function=add>{"a": 1}</function></tool_call>'),
        (XML, "<function=add><parameter=a>1</parameter></function>"),
        (BARE_KEYS, "<|tool_call>add(a=1)<tool_call|>"),
        pytest.param(KEY_VALUE, '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>', marks=needs_vllm),
        pytest.param(KEY_VALUE, "<tool_call>add<arg_key>a</arg_key>1</tool_call>", marks=needs_vllm),
    ],
    ids=["json for xml", "json in xml", "no outer tags", "python for bare keys", "json for keys", "bare value"],
)
def test_a_call_in_the_wrong_syntax_is_malformed(template, text):
    with pytest.raises(ValueError, match=r"\w"):
        read(template, text)


@pytest.mark.parametrize("template", FORMATS)
def test_an_answer_that_only_resembles_a_call_is_an_answer(template):
    text = 'I can add: [add] is <b>1 < 2</b>, [sqrt(2), 1] and {"name": "Bob"}.'
    assert read(template, text) == {"role": "assistant", "content": text, "tool_calls": []}


@pytest.mark.parametrize("template", FORMATS)
@pytest.mark.parametrize(
    ("prompt", "form"),
    [("", "<think>{}</think>3"), ("", "[THINK]{}[/THINK]3"), ("<think>", "{}</think>3"), ("", "<think>{}")],
)
def test_reasoning_is_never_a_call(template, prompt, form):
    text = form.format(written(template, "add", a=1))
    message = read(template, text, prompt=prompt)
    assert (message["content"].removeprefix(prompt), message["tool_calls"]) == (text, [])


@pytest.mark.parametrize("template", FORMATS)
def test_only_the_call_after_the_reasoning_is_read(template):
    text = f"<think>{written(template, 'add', a=1)} or <tool_call></think>{written(template, 'add', a=2)}"
    assert read(template, text)["tool_calls"] == [{"name": "add", "arguments": {"a": 2}}]


POINT = {"type": "object", "properties": {"x": {"type": "integer"}}}
NUMBER_OR_TEXT = {"anyOf": [{"type": "integer"}, {"type": "string"}]}
TEXT_OR_NONE = {"type": "string", "nullable": True}
SCHEMAS_AND_VALUES = [
    ({"$ref": "#/$defs/Point"}, {"x": 1}), ({"allOf": [{"$ref": "#/$defs/Point"}]}, {"x": 1}),
    ({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}, {"x": 1}), ({"$ref": "#/$defs/Loop"}, 1),
    ({"enum": [1, 2]}, 1), ({"enum": ["1", 2]}, "1"), ({"enum": ["1", 2]}, 2), ({"const": True}, True),
    ({}, [1, 2]), ({}, {"a": [None, "b"]}), ({}, "007"), ({}, "(1, 2)"), ({}, '"a"'), ({}, "NaN"), ({}, 1.5),
    (NUMBER_OR_TEXT, "007"), (NUMBER_OR_TEXT, " 7"), (NUMBER_OR_TEXT, "1e3"), (NUMBER_OR_TEXT, "1.5"),
    (NUMBER_OR_TEXT, 7), (TEXT_OR_NONE, None), (TEXT_OR_NONE, " None"), ({"type": "int"}, 3), ({"type": "str"}, "3"),
]  # fmt: skip


@pytest.mark.parametrize("template", [XML, KEY_VALUE, KEEPS_HISTORY], ids=["xml", "key and value", "json"])
def test_references_enums_and_unions_keep_the_type_of_an_argument(template):
    properties = {f"p{index}": schema for index, (schema, _) in enumerate(SCHEMAS_AND_VALUES)}
    arguments = {f"p{index}": value for index, (_, value) in enumerate(SCHEMAS_AND_VALUES)}
    definitions = {"Point": POINT, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]}}
    parameters = {"type": "object", "properties": properties, "$defs": definitions}
    tools = [{"type": "function", "function": {"name": "run", "parameters": parameters}}]
    [call] = read(template, written(template, "run", **arguments), tools=tools)["tool_calls"]
    assert json.dumps(call["arguments"], indent=0) == json.dumps(arguments, indent=0)
