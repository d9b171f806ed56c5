from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl.envs.math import is_correct

USUAL = {
    "#### 1,200": True,
    "\\boxed{1200}": True,
    "$1200.00.": True,
    "\\boxed{1200} " + "or was it 7? " * 80: True,
    "12000": False,
    "": False,
}


def test_the_usual_ways_to_write_an_answer():
    assert {response: is_correct(response, "1200") for response in USUAL} == USUAL


def test_any_thread_gives_the_same():
    cases = USUAL | {"It costs $1,200.": True, "It costs $1,201.": False}
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda response: is_correct(response, "1200"), cases)) == list(cases.values())


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("23 + 45 = 68", "68"),
        ("The sum of 23 and 45 is 68.", "68"),
        ("The answer is 68 because 23 and 45 make it.", "68"),
        ("**Answer:** 68\nHope that helps, 2 times over.", "68"),
        ("The answer is:\n\n68", "68"),
        ("<answer>68</answer> 3", "68"),
        ("#### Step 1\nAdd 2.\n#### 2. Finish\nThat makes 68", "68"),
        ("\\boxed{5}, no: \\boxed{68}", "68"),
        ("A: 18", "She makes 9 * 2 = $<<9*2=18>>18.\n#### 18"),
        ("#### 18 dollars", "18"),
        ("It is -5.", "-5"),
        ("\\boxed{10\\%}", "10"),
        ("\\boxed{\\frac{1}{2}}", "0.5"),
        ("It is 3/4", "0.75"),
        ("\\boxed{-\\frac{3}{4}}", "-0.75"),
        ("so $x = \\sqrt{8}$", "2\\sqrt{2}"),
        ("\\boxed{(1,2)}", "(1, 2)"),
        ("\\boxed{\\text{Paris}}", "Paris"),
        ("The answer is **18**.", "18"),
        ("**The answer is 18**.", "18"),
        ("The answer is 18!", "18"),
        ("Answer: 12 oz.", "12"),
        ("The answer is:\n$$\n\\frac{1}{2}\n$$\nIn 3 steps.", "0.5"),
        ("Answer:\n\\[\n18\n\\]", "18"),
        ("Answer: Let's think.\n3 times 4.\nShe has 12 apples.", "12"),
        ("A: Tom has 3 bags. Each has 4. So he has 12.", "12"),
        ("23 + 45 = 68. The answer is correct.", "68"),
        ("#### 1. add\n23 + 45\n#### 2) Finish\nThat makes 68", "68"),
        ("Put it in \\boxed{}. It is 68", "68"),
        ("The answer is 72 clips in 2 months.", "72"),
        ("The answer is 68 apples, not 70", "68"),
        ("The answer is 68 = 23 + 45", "68"),
        ("Answer: yes.", "Yes"),
    ],
)
def test_right_answers(response, answer):
    assert is_correct(response, answer)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("23 + 45", "68"),
        ("The sum is 23 + 45", "68"),
        ("\\boxed{70 - 2}", "68"),
        ("17 * 4", "68"),
        ("23 + 45 = 6", "68"),
        ("68 or 69 or 70", "68"),
        ("It is 68.\n#### 70", "68"),
        ("It is -5", "5"),
        ("\\boxed{", "5"),
        ("The answer is 68 or 70", "68"),
        ("The answer is 72 clips in 2 months.", "2"),
        ("A: Tom has 3 bags. Each has 4. So he has 12.", "3"),
        ("\\boxed{4!}", "24"),
        ("Answer: on", "no"),
        ("9" * 10_000, "9"),
        ("", ""),
    ],
)
def test_wrong_answers(response, answer):
    assert not is_correct(response, answer)


def test_an_answer_that_takes_for_ever_to_evaluate_is_wrong():
    assert not is_correct("\\boxed{9^{9^{9^9}}}", "1")


MARKINGS = [
    "\\boxed{%s}",
    "\\boxed{\\text{%s}}",
    "#### %s",
    "Answer: %s",
    "The answer is %s.",
    "<answer>%s</answer>",
    "%s",
]


def paid(statement, *answers):
    """The markings of `statement` that earn the reward for any of `answers`."""
    return [form % statement for form in MARKINGS if any(is_correct(form % statement, gold) for gold in answers)]


@pytest.mark.parametrize(
    "statement",
    [
        "not 5", "NOT 5", "definitely not 5", "never 5", "not equal to 5", "anything but 5", "other than 5",
        "\\neq 5", "≠ 5", "x \\ne 5", "x != 5", "neither 4 nor 5", "5 is wrong", "5 is not the answer",
        "5, which is incorrect", "5, just kidding", "not by any means 5", "5 (not really)",
    ],
)  # fmt: skip
def test_a_denied_answer_is_wrong(statement):
    assert paid(statement, "5") == []


@pytest.mark.parametrize(
    "statement",
    [
        "5 maybe 6 maybe 7", "5 or 6", "either 5 or 6", "5 (or 6)", "5, or perhaps 6", "5 or six", "four or 5",
        "5 apples or 6 apples", "5 or more", "5 or so", "maybe 5", "probably 5", "5, maybe", "5?", "5 or 6?",
        "at least 5", "at most 5", "5 at most", "more than 5", "up to 5", "\\geq 5", "> 5", "5+", "5ish",
        "between 5 and 6", "5 to 6", "5-6", "5\u20136", "5 ± 1", "5 \\pm 1", "\\pm 5", "5 give or take 1",
        "5, but it could be 6", "5 in total, or 6",
    ],
)  # fmt: skip
def test_a_hedged_answer_is_wrong(statement):
    assert paid(statement, "5", "6", "7") == []


@pytest.mark.parametrize(
    "statement",
    [
        "1, 2, 3",
        "1,2,3",
        "1 2 3",
        "1; 2; 3",
        "1, 2 and 3",
        "(1, 2, 3)",
        "\\{1, 2, 3\\}",
        "1 apple and 3 pears",
        "1\n2\n3",
    ],
)
def test_a_listed_answer_is_wrong(statement):
    assert paid(statement, "1", "2", "3") == []


@pytest.mark.parametrize(
    "statement",
    [
        "3 million", "3 Million dollars", "3 hundred", "3 dozen", "3k", "3M", "3 bn", "3 squared", "3 cubed",
        "3 factorial", "3 tenths", "3 and a half", "3 hours and a half", "3 1/2", "3½", "3 point five", "twice 3",
        "half of 3", "the square root of 3", "negative 3", "minus 3", "\u22123", "3^2", "3²", "2^3", "3**2", "3\\pi",
        "3 pi", "3π", "3x", "3xy", "3i", "3e2", "3*sqrt(5)", "3\\sqrt{5}", "√3", "3 times 5", "3 times ten",
        "3 out of 5", "3:5", "3 to the power of 5", "3 more than 5", "3 hours 5 minutes", "3.\\overline{3}",
    ],
)  # fmt: skip
def test_what_stands_beside_a_number_changes_it(statement):
    assert paid(statement, "3", "5") == []


@pytest.mark.parametrize(
    "response",
    [
        "It isn't 5", "The answer isn't 5", "I don't think the answer is 5.", "The answer is not \\boxed{5}",
        "The answer is not:\n\\[\\boxed{5}\\]", "\\boxed{5} is wrong.", "The answer is 5. That is not correct.",
        "Wrong answer: 5", "$x \\neq \\boxed{5}$", "The answer might be 5", "Suppose the answer is 5",
        "\\boxed{5\\text{ or 6}}", "\\boxed{5} or \\boxed{6}", "\\boxed{5}, \\boxed{6}", "\\boxed{5}\\boxed{6}",
        "$\\boxed{5}$\n\n$\\boxed{6}$", "\\boxed{5} or 6", "5 or \\boxed{6}", "\\boxed{5} and maybe \\boxed{6}",
        "<answer>5</answer><answer>6</answer>", "#### 5\n#### 6", "Answer: 5\nAnswer: 6", "x = 5 or x = 6",
        "The answer is 5 or the answer is 6", "The answer is 5. Or 6.", "The answer is 5.\nIt could also be 6.",
        "The answer is 5, or was it 6?", "The answer is 5 = 6", "\\boxed{5}\n#### 6", "\\boxed{5" , "1. 5\n2. 6",
        "\\boxed{5\\text{ million}}", "\\boxed{5} million", "**5** million", "$5$ million", "-\\boxed{5}",
        "\\boxed{5}^2", "\\boxed{5} + 1", "\\sqrt{\\boxed{5}}", "5!", "\\boxed{5!}", "The answer is $5!$",
        "\\boxed{5}" + " " * 5000 + "or 6", "\\boxed{5}<|end|> or 6", "The answer is the sum of 5 and 6",
    ],
    ids=lambda response: response[:50],
)  # fmt: skip
def test_what_stands_around_a_mark_counts_too(response):
    assert not is_correct(response, "5")
    assert not is_correct(response, "6")


@pytest.mark.parametrize(
    "statement",
    [
        "3 apples", "3 cm^2", "3 cm²", "3cm", "3 m", "3 m/s", "3 km/h", "3 square feet", "3 meters squared", "3°C",
        "3^\\circ", "\\$3", "€3.00", "3 dollars a day", "3 times a week", "3 more apples", "3 apples, not 70",
        "3 rather than 4", "not 4 but 3", "exactly 3", "about 3", "x = 3", "1 + 2 = 3", "3 (1 + 2)", "3 (three)",
        "**3**", "*3*", "3\\,\\mathrm{kg}", "3\\text{ apples}", "3 \\text{ cm}^2", "3rd", "3 years old",
    ],
)  # fmt: skip
def test_units_and_remarks_leave_an_answer_right(statement):
    assert len(paid(statement, "3")) == len(MARKINGS)
    assert paid(statement, "2", "4", "70") == []


@pytest.mark.parametrize(
    "response",
    [
        "\\boxed{4}. Wait, that is wrong. It is \\boxed{5}.", "The answer is 4. No, the answer is 5.",
        "She has \\boxed{4} bags and one more in the car, so the total is \\boxed{5}.", "\\boxed{5}, not \\boxed{4}",
        "\\boxed{5}\n\n\\boxed{5}", "\\boxed{5}\n#### 5", "It isn't 4, it's 5.", "The number who did not pass is 5.",
        "The number of pupils not wearing hats is $\\boxed{5}$.", "Whether it rains or not, she earns $5.",
        "The number of red or blue balls is \\boxed{5}.", "They add up to 5.", "So $a = 2$, $b = \\boxed{5}$.",
        "\\begin{align*}\nx &= 2 + 3 \\\\\n&= \\boxed{5}\n\\end{align*}", "2x = 10 \\Rightarrow \\boxed{x = 5}",
        "Answer: 2 apples + 3 apples = 5 apples", "The answer is the sum of 2 and 3, which is 5.", "2 + 3 = 5!",
        "<answer>\\boxed{5}</answer>", "<answer>The sum of 2 and 3 is 5.</answer>", '{"answer": 5}', "- 5 apples",
        "<|START_RESPONSE|>#### 5<|END_RESPONSE|>", "The answer is 5. Maybe you would like another problem?",
        "Final Answer: The final answer is $5$. I hope it is correct.", "The answer is 5. 2 and 3 make it.",
    ],
    ids=lambda response: response[:50],
)  # fmt: skip
def test_corrections_and_explanations_leave_an_answer_right(response):
    assert [gold for gold in "2345" if is_correct(response, gold)] == ["5"]


@pytest.mark.parametrize(
    "response",
    [
        "The minimum possible value is @.", "We found x = 3. The largest possible $n$ is @.",
        "The most likely sum is @.", "The number of questions he got wrong is @.",
        "The number of students who like neither is 5.", "The smallest $n$ for which this is possible is @.",
        "She needs at least @ buses.", "He can buy at most @ tickets.", "We round 4.2 up to @.",
        "Dividing both sides by $2$, $x=@$.", "After 3 days, @ remain.", "Out of 12, 5 are red.",
        "We get $x=2$ or $x=5$. Since $x>3$, $x = @$.", "Since $-3$ is not possible, the answer is @.",
    ],
)  # fmt: skip
def test_the_subject_and_an_opening_phrase_do_not_qualify_the_answer(response):
    assert [gold for gold in "2345" if is_correct(response.replace("@", "\\boxed{5}"), gold)] == ["5"]


@pytest.mark.parametrize(
    "response",
    [
        "The number of apples is not @.", "The number of apples probably is @.", "The maximum might be @.",
        "The most likely answer is @.", "The best guess is @.", "The only wrong answer is @.",
        "One possible value is @.",
        "The answer is at least @.", "The answer must be at least @.", "She does not need at least @.",
        "Since I am not sure, the answer is @.", "It is 4. If that is wrong, the answer is @.", "After 3, 4, @ days.",
        "Solving gives x = 4, x = @", "He has 4, 5 apples", "It is 4 feet, or @ feet.", "It is 4, or 2 + 3 = @.",
        "@ in 6", "@ hours and 30 minutes", "4 apples and @ apples", "@ quarters of an hour", "La respuesta no es 5",
    ],
)  # fmt: skip
def test_a_qualifier_that_only_looks_like_an_aside_still_counts(response):
    assert not is_correct(response.replace("@", "\\boxed{5}"), "5")


@pytest.mark.parametrize(
    "response",
    [
        "That is 60 inches, or $@$ feet.", "There are @ quarters.", "He will be @ in 3 years.",
        "There are @ primes less than 12.", "There are 3 girls and @ boys.", "There are @ negative roots.",
        "The maximum is $@$, attained at $x=2$ or $x=3$.", "The area is @, and the perimeter is 12.",
        "Al is 3 feet tall.\nBo is two feet taller than Al, or 3+2=@ feet tall.", "That is 60/12 = @ dozen eggs.",
        "So 3 is also possible. The count is @.", "La respuesta es 5",
    ],
)  # fmt: skip
def test_a_unit_or_a_circumstance_is_no_second_answer(response):
    assert [gold for gold in ("2", "3", "5", "12", "60") if is_correct(response.replace("@", "\\boxed{5}"), gold)] == [
        "5"
    ]


@pytest.mark.parametrize("link", ["is equal to", "comes out to", "adds up to", "simplifies to", "brings us to"])
@pytest.mark.parametrize("work", ["2 + 3", "The sum of 2 and 3"])
def test_to_leads_to_a_result_and_only_after_a_unit_to_the_end_of_a_range(work, link):
    assert [gold for gold in "2345" if is_correct(f"{work} {link} 5 years.", gold)] == ["5"]
    assert not any(is_correct(f"{work} {link} 4 years to 5 years.", gold) for gold in "45")


@pytest.mark.parametrize(
    "answer",
    [
        "By AM-GM, the minimum possible value is $\\boxed{5}$.", "So $x$ could be $\\boxed{5}$.", "It is probably 5.",
        "There are at least \\boxed{5}.", "It is 4 or, if $n$ is odd, $\\boxed{5}$.", "5 quarters",
    ],
)  # fmt: skip
def test_a_gold_answer_is_trusted_however_it_is_worded(answer):
    assert [given for given in "45" if is_correct(f"\\boxed{{{given}}}", answer)] == ["5"]


def test_a_gold_answer_keeps_its_scale_and_all_its_boxes():
    assert is_correct("5,000,000", "It is probably \\boxed{5} million.")
    assert [is_correct(given, "So $\\boxed{2}$ or $\\boxed{5}$.") for given in ("2, 5", "5")] == [True, False]


@pytest.mark.parametrize(
    "response",
    [
        "The answer is 5. 6 is also fine.", "\\boxed{5}. 6 works too.", "The answer is 5. Another option is 6.",
        "\\boxed{6} is one option and another is \\boxed{5}", "\\boxed{6} works, and so does \\boxed{5}.",
        "\\boxed{5}\nFinal result: 6", "\\boxed{5}\nThe correct value is 6.", "a) 3\nb) 6\nc) 5", "(i) 6 (ii) 5",
        "Option 1: 6 apples\nOption 2: 5 apples",
    ],
)  # fmt: skip
def test_an_answer_offered_beside_another_is_wrong(response):
    assert not is_correct(response, "5")
    assert not is_correct(response, "6")


@pytest.mark.parametrize(
    ("answer", "sequel", "right"),
    [
        ("yes", "Actually no.", False),
        ("yes", "Wait, it is no", False),
        ("north", "Maybe south.", False),
        ("north", "It could also be south.", False),
        ("north", "South is also fine.", False),
        ("north", "Final result: south", False),
        ("north", "Actually, it is north.", True),
        ("north", "Maybe you would like another problem?", True),
        ("even", "No remainder.", True),
    ],
)
def test_a_second_thought_undoes_an_answer_in_words(answer, sequel, right):
    assert is_correct(f"The answer is {answer}. {sequel}", answer) == right
    assert is_correct(f"\\boxed{{{answer}}}\n{sequel}", answer) == right


@pytest.mark.parametrize(
    ("answer", "same", "other"),
    [
        ("2:30", "02:30", "1:15"),
        ("10:30", "10:30", "1:3"),
        ("3:10", "\\frac{3}{10}", "6:20"),
        ("101_2", "101_{2}", "101_3"),
        ("2k+1", "1+2k", "2001"),
        ("\\frac{2k}{3}", "\\frac{2}{3}k", "\\frac{2000}{3}"),
        ("2m+1", "1 + 2m", "1 + 2"),
    ],
)
def test_times_bases_and_letters_keep_their_meaning(answer, same, other):
    assert is_correct(f"\\boxed{{{same}}}", answer)
    assert not is_correct(f"\\boxed{{{other}}}", answer)


@pytest.mark.parametrize(
    ("scaled", "value", "unscaled"),
    [("3 million", "3,000,000", "3"), ("$2.5k", "2500", "2.5"), ("3 dozen", "36", "3"), ("negative 3", "-3", "3")],
)
def test_a_scaled_number_has_its_scaled_value(scaled, value, unscaled):
    assert len(paid(scaled, value)) == len(paid(value, scaled)) == len(MARKINGS)
    assert paid(scaled, unscaled) == paid(unscaled, scaled) == []


def test_a_formula_may_be_scaled_too():
    assert not is_correct("\\boxed{\\sqrt{2}\\text{ million}}", "\\sqrt{2}")


@pytest.mark.parametrize(
    ("response", "answer", "right"),
    [
        ("\\boxed{2, 1}", "1, 2", True),
        ("\\boxed{1} and \\boxed{2}", "1, 2", True),
        ("\\boxed{x = 1 \\text{ or } x = 2}", "1, 2", True),
        ("\\boxed{2}", "1, 2", False),
        ("\\boxed{1, 2, 3}", "1, 2", False),
        ("\\boxed{1 \\pm \\sqrt{2}}", "1+\\sqrt{2}, 1-\\sqrt{2}", True),
        ("\\boxed{5 \\le x}", "x \\geq 5", True),
        ("\\boxed{x \\neq 5}", "x \\neq 5", True),
        ("\\boxed{\\text{no solution}}", "No solution", True),
        ("\\boxed{\\text{at least } 5}", "at least 5", True),
        ("\\boxed{5}", "at least 5", False),
    ],
)
def test_a_list_or_a_bound_is_right_where_the_gold_answer_is_one(response, answer, right):
    assert is_correct(response, answer) == right


@pytest.mark.parametrize(("answer", "other"), [("north", "south"), ("\\sqrt{2}", "\\sqrt{3}"), ("C", "D")])
@pytest.mark.parametrize(
    "response",
    [
        "The answer is not \\boxed{#1}",
        "\\boxed{#2} or \\boxed{#1}",
        "\\boxed{#1 \\text{ or } #2}",
        "Answer: #1. Or #2.",
    ],
)
def test_words_and_formulas_may_not_be_denied_or_hedged_either(response, answer, other):
    assert not is_correct(response.replace("#1", answer).replace("#2", other), answer)


@pytest.mark.parametrize(
    "response",
    [
        "<think>maybe \\boxed{5}, hmm</think> The answer is 7.",
        "maybe \\boxed{5}</think>7",
        "[THINK]#### 5[/THINK]7",
        "It is 7.<think>The answer is 5</think>",
        "<|channel|>analysis<|message|>\\boxed{5}<|end|><|start|>assistant<|channel|>final<|message|>7",
    ],
)
def test_reasoning_is_not_the_answer(response):
    assert not is_correct(response, "5")
    assert is_correct(response, "7")


@pytest.mark.parametrize("response", ["<think>\\boxed{5}", "\\boxed{5}<think>", "<think>\\boxed{5}</think>"])
def test_reasoning_alone_or_left_open_gives_no_answer(response):
    assert not is_correct(response, "5")


@pytest.mark.parametrize(
    ("answer", "same", "other"),
    [
        ("\\frac{1}{2^{99}}", "2^{-99}", "\\frac{1}{2^{98}}"),
        ("\\frac{1}{2^{9999}}", "2^{-9999}", "\\frac{1}{2^{9998}}"),
        ("1e-9", "0.000000001", "2e-9"),
        ("10^{-9}", "1 \\times 10^{-9}", "0.0"),
        ("0", "0.0", "\\frac{1}{2^{99}}"),
        ("(1e-9, 2e-9)", "(10^{-9}, 0.000000002)", "(2e-9, 1e-9)"),
        ("\\{2^{-99}, 2^{-98}\\}", "\\{2^{-98}, 2^{-99}\\}", "\\{2^{-99}, 2^{-97}\\}"),
        ("x = 2^{-99}", "\\frac{1}{2^{99}}", "x = 2^{-98}"),
        ("y = 2^{-99} x", "y = \\frac{x}{2^{99}}", "y = 2^{-98} x"),
        ("\\frac{x}{2^{99}}", "2^{-99} x", "\\frac{x}{2^{98}}"),
        ("\\frac{\\pi}{10^{20}}", "10^{-20}\\pi", "\\frac{\\pi}{10^{21}}"),
        ("2^{999}", "2 \\cdot 2^{998}", "2^{999} + 1"),
        ("1e20", "100000000000000000000", "100000000000000000001"),
        ("\\frac{1}{3}", "0.333333", "0.33"),
        ("\\frac{1}{2}", "0.50", "0.5000001"),
        ("\\frac{1}{3000000}", "0.000000333333", "0.0000003"),
    ],
)
def test_tiny_and_huge_numbers_are_told_apart(answer, same, other):
    assert not is_correct(f"\\boxed{{{other}}}", answer)
    assert is_correct(f"\\boxed{{{same}}}", answer)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("\\text{north}", "$\\text{north}$"),
        ("north", "\\(\\textbf{North}\\)"),
        ("\\text{New York}", "\\text{New}\\ \\text{York}"),
        ("\\$41,\\!250", "41250"),
        ("41{,}250", "41\\,250"),
        ("\\mathbf{41250}", "$\\$41{,}250.00$"),
        ("\\textbf{(C)}", "C"),
        ("90^\\circ", "90\\text{ degrees}"),
        ("\\left( 3, \\dfrac{\\pi}{2} \\right)", "(3,\\pi/2)"),
        ("\\displaystyle\\frac{1}{2}", "\\tfrac12"),
    ],
)
def test_typesetting_of_gold_and_response_makes_no_difference(one, other):
    for answer, written in [(one, other), (other, one), (one, one)]:
        assert is_correct(f"The answer is {written}.", answer)
        assert is_correct(f"\\boxed{{{written}}}", answer)


def test_the_half_of_the_day_is_part_of_a_time():
    assert is_correct("It is 4:30 PM.", "4:30 \\text{ p.m.}")
    assert not is_correct("It is 4:30 a.m.", "4:30 \\text{ p.m.}")


def test_formulas_are_compared_in_any_thread():
    with ThreadPoolExecutor(2) as pool:
        verdicts = pool.map(is_correct, ["\\boxed{2^{-99}}", "\\boxed{2^{-98}}"], ["\\frac{1}{2^{99}}"] * 2)
    assert list(verdicts) == [True, False]


@pytest.mark.parametrize(
    "filler",
    [" ", "\n", "9", ",", "1,", "{", "}", "(", "#", "\\", "\\,", "\\boxed{", "<answer>", "<think>", "Answer: "],
)
def test_a_megabyte_of_one_thing_is_judged(filler):
    run = filler * (1_000_000 // len(filler))
    assert not is_correct(f"\\boxed{{5{run}x}}", "6")
    assert not is_correct(f"The answer is 5{run}x", "6")


def test_a_long_run_of_spaces_hides_nothing():
    assert not is_correct("\\boxed{5" + " " * 1_000_000 + "x}", "5")
    assert is_correct("\\boxed{5" + " " * 1_000_000 + "\\text{ apples}}", "5")


def test_an_answer_is_found_at_either_end_of_a_long_response():
    prose = "And so the story goes on. " * 40_000
    assert is_correct(f"{prose}It is 5.", "5")
    assert is_correct(f"\\boxed{{5}}. {prose}", "5")
    assert is_correct(f"The answer is 5. {prose}", "5")
