from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl.envs.math import is_correct

G10 = {
    "#### 1,200": True,
    "\\boxed{1200}": True,
    "$1200.00.": True,
    "\\boxed{1200} " + "or was it 7? " * 80: True,
    "12000": False,
    "": False,
}


def test_g10_the_usual_ways_to_write_an_answer():
    assert {response: is_correct(response, "1200") for response in G10} == G10


def test_g10_any_thread_gives_the_same():
    cases = G10 | {"It costs $1,200.": True, "It costs $1,201.": False}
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
