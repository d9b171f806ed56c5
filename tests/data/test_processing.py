"""A set's `processor`."""

import random

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.errors import UserError
from nemo_rl.run.arguments import compose_job
from nemo_rl.run.python_inputs import PythonInputs
from nemo_rl.run.rows import load_problems
from tests.support.data import write

RAW = [{"pair": {"a": n, "b": 1}} for n in range(4)]


def to_sum(row):
    a, b = row["pair"]["a"], row["pair"]["b"]
    return None if a == 2 else {"prompt": f"{a}+{b}", "answer": a + b}


@pytest.fixture
def load(model_folder, tmp_path):
    def load(processor, rows=RAW, **config):
        path = write(tmp_path / "a.jsonl", rows) if isinstance(rows, list) else rows
        config |= {"policy.model_name": model_folder(), "data.train": {"data_path": path, "processor": processor}}
        job, given = compose_job(GRPOJob, config, {}, {})
        return load_problems(job, ModelInfo.open(job.policy), PythonInputs(**given))

    return load


def shown(problems):
    return [(problem.prompt, problem.answer) for problem in problems]


@pytest.mark.parametrize("processor", [to_sum, f"{__name__}:to_sum"])
def test_rows_of_any_shape_are_converted_and_skipped_rows_are_counted(load, processor):
    data = load(processor)
    assert shown(data.train) == [("0+1", "1"), ("1+1", "2"), ("3+1", "4")]
    assert data.train[2].row.origin.endswith("a.jsonl, line 4")
    assert "1 more skipped by the processor" in data.summaries["data.train"].describe()


def test_a_table_may_have_any_header(load, tmp_path):
    (tmp_path / "a.csv").write_text("left,right\n1,2\n")
    data = load(lambda row: {"prompt": row["left"], "answer": row["right"]}, tmp_path / "a.csv")
    assert shown(data.train) == [("1", "2")]


def test_the_cache_follows_what_the_processor_returns_and_each_row_is_seen_once(load, tmp_path):
    seen = []

    def from_file(row):
        seen.append(row)
        return {"prompt": (tmp_path / "prompt.txt").read_text(), "answer": "1"}

    for text in ("first", "second"):
        (tmp_path / "prompt.txt").write_text(text)
        assert load(from_file).train[0].prompt == text
    assert seen == RAW * 2


def test_a_processor_that_draws_random_numbers_gives_the_same_rows_again_and_leaves_the_generator_alone(load):
    def noisy(row):
        return {"prompt": str(random.random()), "answer": "1"}

    first = shown(load(noisy).train)
    random.seed(5)
    state = random.getstate()
    assert shown(load(noisy).train) == first and random.getstate() == state


def test_validation_rows_take_the_processor_if_they_have_the_same_columns(load, tmp_path, capsys):
    same = write(tmp_path / "same.jsonl", [{"pair": {"a": 7, "b": 7}}])
    assert shown(load(to_sum, **{"data.validation.data_path": same}).validation) == [("7+7", "14")]
    other = write(tmp_path / "other.jsonl", [{"prompt": "q", "answer": "1"}])
    assert shown(load(to_sum, **{"data.validation.data_path": other}).validation) == [("q", "1")]
    assert "is not applied to data.validation" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda row: row["nothing"], r"raised KeyError.*a.jsonl, line 1: its columns are 'pair'"),
        (lambda row: "text", "must return a dict or None, but returned 'text' for .*line 1"),
        (lambda row: None, "returned None for all 4 rows"),
        (lambda row: {"prompt": object()}, "line 1 holds a object"),
        (lambda row, index: row, "must be a function of one argument"),
        ("nowhere.py:convert", "nowhere.py for data.train.processor"),
    ],
)
def test_a_mistake_names_the_row(load, processor, message):
    with pytest.raises(UserError, match=message):
        load(processor)
