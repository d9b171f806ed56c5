"""The words beside a number, and completions that a length limit has cut off."""

import pytest

from nemo_rl.envs.math import is_correct
from nemo_rl.envs.math.grader import math_reward
from tests.envs.math.test_math import MARKINGS, paid


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("5 km", "5 cm"), ("5km", "5cm"), ("5 m", "5 mm"), ("5 ms", "5 m"), ("5 in", "5 cm"), ("5 miles", "5 minutes"),
        ("5 cm^2", "5 cm^3"), ("5 cm²", "5 cm"), ("5 square feet", "5 feet"), ("5 square feet", "5 square meters"),
        ("5 km/h", "5 m/s"), ("5 km/h", "5 km"), ("5 miles per hour", "5 miles per day"), ("5 (kg)", "5 (lb)"),
        ("5 dollars a day", "5 dollars a week"), ("5 cups of flour", "5 cups of sugar"), ("5 cars", "5 cards"),
        ("3 PM", "3 AM"), ("3pm", "3am"), ("3 p.m.", "3 a.m."), ("3 in the morning", "3 in the evening"),
        ("44 BC", "44 AD"), ("March 3", "May 3"), ("march 3", "may 3"), ("3 March", "May 3"), ("March 3rd", "May 3rd"),
        ("3rd of March", "May 3"), ("March 3, 2020", "May 3, 2020"), ("5 feet 3 inches", "3 feet 5 inches"),
        ("5°C", "5°F"), ("0.5 kg", "1/2 g"), ("5 million km", "5 million miles"), ("5 Äpfel", "5 Birnen"),
        ("5米", "5厘米"), ("3 P.M.", "3 A.M."), ("5 red apples", "5 green apples"),
        ("5 cents", "$5"), ("€5", "$5"), ("5 €", "\\$5"), ("5 euros", "$5"), ("5 km", "£5"), ("5 mW", "5 MW"),
        ("$5 per week", "5 dollars per day"),
        ("5 miles", "5 mils"), ("12 oranges and apples", "12 apples"), ("€5 each", "$5 each"),
        ("5 Mb", "5 MB"), ("5 in^2", "5 cm^2"), ("5 cubic feet", "5 ft^2"), ("12 oranges", "12 apples"),
        ("5 dollars per day", "5 dollars a week"), ("5 dollars per day", "5 dollars per week"), ("5 mo", "5 moles"),
    ],
)  # fmt: skip
def test_the_words_beside_a_number_must_agree(one, other):
    assert paid(one, other) == paid(other, one) == []
    assert len(paid(one, one)) == len(paid(other, other)) == len(MARKINGS)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("\\boxed{5} km", "5 cm"), ("\\boxed{5\\,\\mathrm{km}}", "5 \\text{ cm}"), ("5 km", "\\boxed{5} cm"),
        ("So it is 2 + 3 = 5 km long.", "5 cm"), ("\\boxed{5 cm} or \\boxed{5 km}", "5 cm"),
        ("We meet on March 3 at noon.", "May 3"), ("It is March \\boxed{3}.", "May 3"),
        ("It happens on march 3", "May 3"), ("It costs \\boxed{5} cents.", "It costs $5."),
        ("\\boxed{2\\sqrt{2} \\text{ km}}", "\\sqrt{8} cm"), ("5 km", "2 + 3 = 5, so the answer is 5 cm."),
    ],
)  # fmt: skip
def test_a_wrong_unit_is_wrong_wherever_it_stands(response, answer):
    assert not is_correct(response, answer)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("5", "5 cm"), ("3", "May 3"), ("5 apples", "5 apple"), ("5 boxes", "5 box"), ("5 pennies", "5 penny"),
        ("5 CM", "5cm"), ("5 centimeters", "5 cm"), ("5 feet", "5 ft"), ("5 kilometers per hour", "5 km/h"),
        ("3 p.m.", "3 PM"), ("5 cm²", "5 cm^2"), ("5 years old", "5 years"), ("5 apples in all", "5 apples left"),
        ("5 in total", "5 apples"), ("3 May", "May 3"), ("May 3rd", "May 3"), ("3rd of May", "May 3"),
        ("5 degrees", "5°C"), ("5 degrees Celsius", "5°C"), ("$5", "5 dollars"), ("3 P.M.", "3 pm"),
        ("5 min", "5 minutes"), ("5 hrs", "5 hours"), ("5 red apples", "5 apples"),
        ("5 inches", "5 in"), ("25 square centimeters", "25\\text{ cm}^2"), ("5 sq ft", "5 square feet"),
        ("5 cubic metres", "5 m^3"), ("5 metres", "5 meters"), ("5 kW", "5 kilowatts"), ("5 Kg", "5 kg"),
        ("12 dollars per day", "12 dollars"), ("12 dollars per day", "12 dollars a day"), ("€5", "5 euros"),
        ("12 large red apples", "12 apples"), ("$5 today", "5 dollars"),
        ("$5", "5 US dollars"), ("$5", "5 USD"), ("$5", "5"), ("$5$ cm", "5 cm"), ("$5 per day", "5 dollars per day"),
    ],
)  # fmt: skip
def test_the_same_words_in_another_form_or_none_at_all_are_right(one, other):
    assert len(paid(one, other)) == len(paid(other, one)) == len(MARKINGS)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("So Tom has 5.", "5 apples"), ("5 is the answer.", "5 cm"), ("The rope measures 5 cm in length.", "5 cm"),
        ("We get \\boxed{3}.", "May 3"), ("Her birthday is on May 3, as she said.", "May 3"),
        ("She has \\boxed{5} because of the rain.", "5 apples"), ("There are \\boxed{5 \\text{ cm}} left.", "5 cm"),
        ("\\boxed{5} arrangements", "So there are $\\boxed{5}$ ways."), ("She owns 5 apples.", "Tom has 5 apples."),
        ("She makes 18 dollars.", "9 eggs at $2 each.\n#### 18"), ("She has 5 left.", "$5"),
        ("It happens on may 3", "May 3"), ("She pays 5", "Rs 5"), ("At $5 each, she buys 5 apples.", "5 apples"),
    ],
)  # fmt: skip
def test_prose_around_the_number_is_no_unit(response, answer):
    assert is_correct(response, answer)


def graded(response, answer, is_cut_off):
    details = {}
    [reward] = math_reward([response], answer, details.__setitem__, [is_cut_off])
    return reward, details["verdict"][0]


def test_the_verdict_says_that_the_words_differ():
    assert graded("5 km", "5 cm", False) == (False, "not equal: the words beside the number differ")


@pytest.mark.parametrize("answer", ["3", '["7", "3"]'])
@pytest.mark.parametrize(
    "response",
    [
        "so it is 3", "The answer is 3", "The answer is 3.", "#### 3", "2 + 1 = 3.\nNow", "\\boxed{} so 3",
        "Answer: Let us see.\nShe has 3 bags.\nEach", "The answer is unclear.\nIt is 3",
        '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 3',
    ],
)  # fmt: skip
def test_a_cut_off_completion_earns_nothing_for_a_number_that_might_go_on(response, answer):
    assert graded(response, answer, True)[0] is False


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("\\boxed{3}", "3"), ("\\boxed{3}. Let me check it by", "3"), ("<answer>3</answer> I hope th", "3"),
        ("#### 3\nThanks for", "3"), ("The answer is 3. I hope th", '["three", "3"]'),
        ("The answer is north.\nIt li", '["0", "north"]'),
    ],
)  # fmt: skip
def test_a_cut_off_completion_is_paid_for_a_marked_and_complete_answer(response, answer):
    assert graded(response, answer, True) == (True, "equal")


def test_a_cut_off_answer_in_words_might_go_on_too():
    assert graded("The answer is north", "north", False)[0]
    assert graded("The answer is north", "north", True) == (
        False,
        "no final answer: the completion was cut off before it marked one",
    )
