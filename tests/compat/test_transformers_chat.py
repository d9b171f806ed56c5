import pytest
from jinja2 import Environment, TemplateSyntaxError, nodes

from nemo_rl.compat.transformers_chat import coerce_argument, parse_chat_template, response_templates_by_family


def test_only_transformers_environment_parses_its_tags():
    source = "{% generation %}{{ messages[3] }}{% endgeneration %}"
    assert [constant.value for constant in parse_chat_template(source).find_all(nodes.Const)] == [3]
    with pytest.raises(TemplateSyntaxError):
        Environment().parse(source)


def test_the_response_templates_have_the_fields_that_are_reused():
    templates = response_templates_by_family()
    assert "tool_calls" in templates["qwen2"]["fields"]
    assert all("reasoning_content" in template["fields"] for template in templates.values())
    assert "gpt_oss" not in templates  # otherwise HARMONY in chat/call_formats.py can go


def test_an_argument_is_coerced_or_stays_text():
    assert coerce_argument("7", ("integer",)) == 7
    assert coerce_argument("seven", ("integer",)) == "seven"
