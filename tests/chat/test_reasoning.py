import subprocess
import sys

import pytest

from nemo_rl.chat.reasoning import strip_reasoning, unclosed_reasoning_tag

SPELLINGS = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
]


@pytest.mark.parametrize(("opening", "closing"), SPELLINGS)
class TestEachSpelling:
    def test_reasoning_is_left_out(self, opening, closing):
        assert strip_reasoning(f"{opening}five{closing}seven").split() == ["seven"]

    def test_several_blocks_are_left_out(self, opening, closing):
        assert strip_reasoning(f"{opening}five{closing}six{opening}five{closing}seven").split() == ["six", "seven"]

    def test_a_lone_closing_tag_ends_reasoning_that_the_prompt_opened(self, opening, closing):
        assert strip_reasoning(f"five{closing}seven").split() == ["seven"]

    def test_reasoning_that_is_never_closed_leaves_no_reply(self, opening, closing):
        assert strip_reasoning(f"{opening}five") == strip_reasoning(f"{opening}five{closing}six{opening}five") == ""

    def test_a_prompt_may_leave_it_open(self, opening, closing):
        assert unclosed_reasoning_tag(f"<|im_start|>assistant\n{opening}\n") == opening
        assert unclosed_reasoning_tag(f"{opening}\n\n{closing}\n\n") == ""

    def test_a_prefilled_turn_may_go_on_after_the_tag(self, opening, closing):
        prompt = f"<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n{opening}\nOkay, so"
        assert unclosed_reasoning_tag(prompt + " on" * 100_000) == opening
        assert unclosed_reasoning_tag(f"{prompt}{closing}It is") == ""


@pytest.mark.parametrize("end", ["<|im_end|>", "<end_of_turn>", "[/INST]", "<seed:eos>", "[e~[", "\nAssistant:"])
def test_a_tag_in_an_earlier_turn_leaves_nothing_open(end):
    assert unclosed_reasoning_tag(f"Begin with:\n<think>\nand go on.{end}\n") == ""
    assert unclosed_reasoning_tag(f"Begin with <think>{end}\n<think>Okay, so") == "<think>"


@pytest.mark.parametrize("tail", ["", "<|im_start|>assistant\n", "Reason in <think> tags.", "<|start|>assistant"])
def test_other_prompts_leave_nothing_open(tail):
    assert unclosed_reasoning_tag(tail) == ""


def test_only_its_own_closing_tag_ends_reasoning():
    assert (
        strip_reasoning("<think>five[/THINK]five")
        == strip_reasoning("<|channel|>analysis<|message|>five<|end|>five")
        == ""
    )


def test_nested_reasoning_is_left_out():
    assert strip_reasoning("<think>four<think>five</think>six</think>seven").split() == ["seven"]


@pytest.mark.parametrize("token", ["<|END_RESPONSE|>", "<|end|>", "<turn|>", "</s>", "<end_of_turn>", "</assistant>"])
def test_control_tokens_are_left_out(token):
    assert strip_reasoning(f"{token}seven{token}").split() == ["seven"]


def test_inequalities_are_not_taken_for_tokens():
    assert strip_reasoning("1<x<2, |y|>3, a<b>c") == "1<x<2, |y|>3, a<b>c"


def test_it_loads_without_sympy():
    check = "import sys, nemo_rl.chat.reasoning; assert 'sympy' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
