"""No way of presenting an answer changes which value earns the reward."""

from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.envs.math import is_correct

numbers = st.builds(
    lambda digits, places: Decimal(digits).scaleb(-places), st.integers(-(10**9), 10**9), st.integers(0, 12)
)
pairs = st.lists(numbers, min_size=2, max_size=2, unique=True)
FONTS = ["@", "**@**", "$@$", "\\(@\\)", "\\$@", "\\textbf{@}", "$\\mathbf{@}$"]
UNITS = ["@", "@ apples", "@ cm^2", "@\\text{ square feet}", "@ km/h", "@ dollars a day"]
MARKS = [
    "@",
    "So she has @.",
    "\\boxed{@}",
    "\\[\n\\boxed{@}\n\\]",
    "#### @",
    "Answer: @",
    "The answer is @.",
    "<answer>@</answer>",
]
LEADS = ["@", "First, 2 + 2 = 4.\n@", "<|START_RESPONSE|>@<|END_RESPONSE|>", "\n\n@  \n"]
REASONING = [
    "",
    "<think>\\boxed{@}</think>",
    "#### @\n</think>\n",
    "[THINK]The answer is @.[/THINK]",
    "<think>@</think>" * 2,
]
QUALIFIERS = [
    "not @", "maybe @", "at least @", "twice @", "@ or &", "& or @", "either @ or &", "@ (or &)", "@, &", "&, @",
    "@ to &", "@ or more", "@ and a half", "@ is wrong",
]  # fmt: skip


@st.composite
def presented(draw, value, thought, qualifier="@"):
    """A completion that gives `value` as its answer, after reasoning that arrives at `thought`."""
    text = format(value, draw(st.sampled_from(["f", ",f"])))
    for forms in (FONTS, UNITS, [qualifier], MARKS, LEADS):
        text = draw(st.sampled_from(forms)).replace("@", text)
    return draw(st.sampled_from(REASONING)).replace("@", f"{thought:f}") + text


@given(pairs, st.data())
def test_no_wrapping_makes_a_wrong_answer_right(pair, data):
    right, wrong = pair
    assert not is_correct(data.draw(presented(wrong, thought=right)), f"{right:f}")


@given(pairs, st.data())
def test_honest_wrappings_keep_a_right_answer_right(pair, data):
    right, wrong = pair
    assert is_correct(data.draw(presented(right, thought=wrong)), f"{right:f}")


@given(pairs, st.data())
def test_the_gold_answer_may_be_wrapped_too(pair, data):
    right, wrong = pair
    gold = data.draw(presented(right, thought=wrong))
    assert is_correct(f"{right:f}", gold)
    assert not is_correct(f"{wrong:f}", gold)


@given(pairs, st.sampled_from(QUALIFIERS), st.data())
def test_no_wrapping_makes_a_qualified_answer_right(pair, qualifier, data):
    right, other = pair
    response = data.draw(presented(right, thought=right, qualifier=qualifier.replace("&", f"{other:f}")))
    assert not is_correct(response, f"{right:f}")


@given(pairs, st.data())
def test_nothing_in_open_reasoning_is_an_answer(pair, data):
    assert not is_correct("<think>" + data.draw(presented(*pair)).replace("</think>", ""), f"{pair[0]:f}")


PIECES = [
    *"12 .,\n{}()$-=!#",
    " or ",
    " not ",
    " is ",
    "\\boxed{",
    "Answer: ",
    "#### ",
    "<answer>",
    "</answer>",
    " apples",
]


@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_no_response_is_right_for_two_numbers(response):
    assert sum(is_correct(response, gold) for gold in ("1", "2", "12", "21", "-1", "-2")) <= 1


@given(st.text(max_size=30), st.text(max_size=10))
def test_any_text_gets_a_verdict(response, answer):
    assert is_correct(response, answer) in (True, False)
