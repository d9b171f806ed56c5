"""Finding the parser that reads what a chat template writes."""

import json
from importlib.util import find_spec

import pytest

from nemo_rl.data.tokenizer import Encoder
from nemo_rl.envs.replies import find_parser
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


def read(template, text, named=None, **attributes):
    vars(tokenizer := tool_model.tokenizer(template)).update(attributes)
    parser = find_parser(Encoder(tokenizer), True, named)
    message = parser.parse(tokenizer.encode("<|user|>hi<|end|><|assistant|>"), tokenizer.encode(text), [TYPED])
    return message | {"tool_calls": [call["function"] for call in message.get("tool_calls", ())]}


@pytest.mark.parametrize(
    ("template", "text"),
    [
        pytest.param(KEEPS_HISTORY, '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>', id="json"),
        pytest.param(
            XML, "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>", id="xml"
        ),
        pytest.param(PYTHONIC, "[add(a=1)]", id="one of vllm's", marks=needs_vllm),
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
