"""Reasoning that the chat template has no place for."""

import pytest

from nemo_rl.errors import UserError
from tests.support import templates
from tests.support.inputs import turn

ASKED, REASONED = turn("user", "q"), turn("assistant", "x", reasoning_content="why")
CUTS_REASONING = templates.CHATML.replace("m.content", "m.content.split('</think>')[-1]")
INLINE = "«think»\nwhy\n«/think»\n\nx«end»"
CASES = {
    "in the last answer": ({"messages": [ASKED, REASONED]}, templates.CHATML),
    "in an earlier answer": ({"messages": [ASKED, REASONED, ASKED, turn("assistant", "y")]}, templates.CHATML),
    "in a column": ({"prompt": "q", "reasoning_content": "why", "response": "x"}, templates.CHATML),
    "between tags that the template cuts": ({"prompt": "q", "response": "<think>why</think>x"}, CUTS_REASONING),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_until_the_user_drops_it_or_has_it_written_inline(inputs, case):
    row, template = CASES[case]

    def shown(*overrides):
        return inputs.shown("sft", [row], *overrides, policy={"tokenizer": {"chat_template": template}})[0]

    with pytest.raises(UserError, match=r"line 1 has reasoning.*data\.unrendered_reasoning=inline.*drop"):
        shown()
    assert "a:[x«end»]" in shown("data.unrendered_reasoning=drop")
    assert f"a:[{INLINE}]" in shown("data.unrendered_reasoning=inline")


def test_a_pair_is_treated_alike(inputs):
    rows = [{"prompt": "q", "chosen": [REASONED], "rejected": "y"}]
    with pytest.raises(UserError, match=r"data\.unrendered_reasoning"):
        inputs.prepared("dpo", rows)
    assert f"a:[{INLINE}]" in inputs.shown("dpo", rows, "data.unrendered_reasoning=inline")[0]


def test_reasoning_that_is_rendered_or_is_only_context_needs_no_setting(inputs):
    rows, tokenizer = [{"messages": [ASKED, REASONED] * 2}], {"chat_template": templates.READS_FIELD}
    assert inputs.shown("sft", rows, policy={"tokenizer": tokenizer})[0].count("why") == 2
    assert "why" not in inputs.shown("sft", [{"prompt": [ASKED, REASONED, ASKED], "completion": "y"}])[0]


@pytest.mark.parametrize("overrides", [[], ["data.unrendered_reasoning=inline"]])
@pytest.mark.parametrize("flag", ["off", "on", "High", "0"])
def test_a_flag_is_no_reasoning(inputs, flag, overrides):
    row = {"prompt": "q", "response": "x"}
    assert inputs.shown("sft", [row | {"reasoning": flag}], *overrides) == inputs.shown("sft", [row])
