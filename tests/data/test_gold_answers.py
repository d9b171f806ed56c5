"""Gold answers in the forms that data sets and spreadsheets give them."""

import csv
import json

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config.compose import compose
from nemo_rl.envs.math import is_correct
from nemo_rl.errors import UserError
from nemo_rl.run.rows import load_problems
from tests.support import jobs, local
from tests.support.data import write

RESPONSES = ["\\boxed{\\frac{3}{4}}", "\\boxed{9}", "I think that it is 7", "\\boxed{\\frac{3}{4}, 9}"]


@pytest.fixture
def problems_of(model_folder):
    def read(file):
        overrides = [f"policy.model_name={model_folder()}", "policy.generation.max_new_tokens=8"]
        job = compose(GRPOJob, [*overrides, f"data.train.data_path={file}"])
        return load_problems(job, ModelInfo.open(job.policy))

    return read


@pytest.fixture
def load(tmp_path, problems_of):
    def with_gold(gold, delimiter=None):
        """The gold answer is in line 2, of a JSONL file or of a table with this delimiter."""
        if not delimiter:
            rows = [{"prompt": "p", "answer": "1"}, {"prompt": "q", "answer": gold}]
            return problems_of(write(tmp_path / "rows.jsonl", rows))
        with (file := tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream, delimiter=delimiter).writerows([["prompt", "answer"], ["q", gold]])
        return problems_of(file)

    return with_gold


@pytest.fixture
def rewards(load):
    def earned(gold, responses, delimiter=None):
        answer = load(gold, delimiter).train[0 if delimiter else 1].answer
        return [is_correct(response, answer) for response in responses]

    return earned


@pytest.mark.parametrize("encode", [lambda value: value, json.dumps, repr], ids=["typed", "json", "pandas"])
@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        (["\\frac{3}{4}"], [True, False, False, False]),
        (["\\frac{3}{4}", "9"], [True, True, False, False]),
        (["\\frac{3}{4}", 9], [True, True, False, False]),
        ({"target": ["\\frac{3}{4}", "9"]}, [True, True, False, False]),
        ({"answer": 9}, [False, True, False, False]),
    ],
)
def test_a_list_is_a_set_of_accepted_answers_however_it_is_encoded(rewards, gold, expected, encode):
    assert rewards(encode(gold), RESPONSES) == expected
    assert [is_correct(response, encode(gold)) for response in RESPONSES] == expected


@pytest.mark.parametrize("gold", ["\\\\frac{3}{4}", '["\\frac{3}{4}"]', '["\\\\frac{3}{4}", ]'])
def test_nothing_equals_a_gold_answer_that_is_wrongly_escaped(gold):
    assert not any(is_correct(response, gold) for response in RESPONSES)


def test_the_ground_truth_of_a_verl_row_is_decoded_too(problems_of, tmp_path):
    row = {"prompt": "q", "reward_model": {"ground_truth": json.dumps(["\\frac{3}{4}"]), "style": "rule"}}
    assert problems_of(write(tmp_path / "rows.jsonl", [row])).train[0].answer == "\\frac{3}{4}"


def test_numbers_in_brackets_are_an_interval_as_text_and_alternatives_as_a_list(load, rewards):
    responses = ["\\boxed{[1, 2]}", "\\boxed{2}"]
    assert rewards("[1, 2]", responses) == [True, False]
    assert "one interval or vector" in str(load("[1, 2]").summaries["data.train"].describe())
    assert rewards([1, 2], responses) == [False, True]
    assert "several accepted answers" in str(load([1, 2]).summaries["data.train"].describe())


@pytest.mark.parametrize(
    "gold",
    [
        "NaN", "nan", "n/a", "N/A", "NA", "null", "None", "<NA>", "#DIV/0!", "#N/A", "#NAME?", "#WERT!", "####", "-",
        "[]", '[""]', '["5", null]', '["5", "n/a"]', "['1' '2']", '["\\sqrt{2}"]', '["\\frac{3}{4}"]', "\frac{3}{4}",
        "\\\\frac{3}{4}", '{"target": 24, "numbers": [4, 6]}', '[["1", "2"], ["3", "4"]]', "1.200.000", "1'200",
        "1,00,000",
    ],
)  # fmt: skip
@pytest.mark.parametrize("delimiter", [None, ","])
def test_a_gold_answer_that_would_be_misread_is_refused_with_its_line(load, gold, delimiter):
    with pytest.raises(UserError, match="line 2: the answer"):
        load(gold, delimiter)


@pytest.mark.parametrize(
    ("gold", "delimiter"),
    [
        ("2,5", ";"), ("2,5", ","), ("2,5", "\t"), ("-0,05", ";"), ("1.234,56", ";"), ("1 234,5", ";"),
        ("2,50 €", ";"), ("12,5%", ";"), ("2,500", ";"), ("1.007", ";"), ("4-Mar", ","),
    ],
)  # fmt: skip
def test_what_a_spreadsheet_may_have_rewritten_is_refused_with_its_line(load, gold, delimiter):
    with pytest.raises(UserError, match="line 2: the answer"):
        load(gold, delimiter)


def test_outside_a_table_a_bare_comma_may_be_a_decimal_comma_or_part_two_roots(rewards):
    assert rewards("2,5", ["2.5", "\\boxed{5, 2}", "25", "5"]) == [True, True, False, False]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("\uff12\uff0e\uff15", "2.5", "5"), ("\uff0d\uff13\uff0f\uff14", "-0.75", "4"),
        ("\uff11\uff0c\uff12\uff10\uff10", "1200", "200"), ("\u0662\u066b\u0665", "2.5", "5"),
        ('"\\\\frac{3}{4}"', "0.75", "7"),
    ],
)  # fmt: skip
def test_other_scripts_and_quoted_text_are_read_as_they_are_meant(rewards, gold, right, wrong):
    assert rewards(gold, [right, wrong, gold], ",") == [True, False, '"' not in gold]


@pytest.mark.parametrize(
    "gold", ["1,200", "2, 5", "(2,5)", "[0,1)", "1,2,3", "\\{1, 2\\}", "Na", "\\text{None}", "f'(x)", "3.142", "#### 5"]
)
def test_an_ordinary_gold_answer_stays_as_it_is(load, gold):
    assert load(gold, ",").train[0].answer == gold


def test_a_reward_of_the_users_takes_any_answer_and_a_dry_run_tries_one_of_a_list(tmp_path, model_folder, capsys):
    def dry_run(gold, *overrides):
        file = write(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "answer": gold} for n in range(8)])
        job = [*jobs.tiny_job(model_folder(), tmp_path, 1), f"data.train.data_path={file}", "dry_run=true"]
        local.run("grpo", [*job, *overrides])
        return capsys.readouterr().out

    assert "'3' → reward 1" in dry_run(["3", "4"], "env.reward=math")
    assert "'n/a' → reward" in dry_run("n/a", "env.reward=tests.support.rewards:largest_id")


@pytest.mark.parametrize("gold", ["2\uff0c5", "\uff12\uff0c\uff15", "2\uff0c 5", "2\u30015"])
def test_a_chinese_comma_parts_two_answers_that_are_both_needed(rewards, gold):
    assert rewards(gold, ["\\boxed{5}", "\\boxed{2}", "\\boxed{2, 5}"]) == [False, False, True]
