"""examples/reasoning_gym_task, with the real library. `uv run --with reasoning-gym pytest` installs it for one run."""

import json
import runpy
import sys

import pytest

from tests.support import jobs, local

reasoning_gym = pytest.importorskip("reasoning_gym")

EXAMPLE = jobs.ROOT / "examples/reasoning_gym_task"
WRITER, SCORING = (runpy.run_path(str(EXAMPLE / name)) for name in ("write_rows.py", "scoring.py"))
SMALL_SUMS = ["chain_sum", "--settings", '{"min_terms": 2, "max_terms": 2, "max_digits": 1}']  # 200 questions in all
WITHOUT_ANSWERS = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}
ACCEPTS_ANY_TEXT = {"game_of_life_halting"}  # a fault of reasoning-gym 0.1.25, which the guide warns of


@pytest.fixture
def write_rows(tmp_path, monkeypatch):
    def write(*arguments):
        monkeypatch.setattr(sys, "argv", ["write_rows.py", *arguments, "--folder", str(tmp_path)])
        WRITER["main"]()
        return [jobs.read_lines(tmp_path / f"{name}.jsonl") for name in ("train", "validation")]

    return write


def rewards(function, row, replies):
    columns = {name: [row[name]] * len(replies) for name in ("task", "settings", "entry")}
    return SCORING[function]([[{"role": "assistant", "content": reply}] for reply in replies], **columns)


def test_no_question_occurs_twice(write_rows):
    train, validation = write_rows(*SMALL_SUMS, "--train", "100", "--validation", "50", "--solved-examples", "2")
    questions = {message["content"] for row in train + validation for message in row["prompt"][1::2]}
    assert (len(train), len(validation), len(questions)) == (100, 50, 152)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (SMALL_SUMS, "200 different questions"),
        (["chain_sums"], "not registered"),
        (["chain_sum", "--settings", '{"terms": 2}'], "'terms'"),
        (["chain_sum", "--settings", '{"min_terms": 0}'], "min_terms"),
        (["chain_sum", "--validation", "0"], "at least 1"),
        (["graph_color", "--train", "1", "--solved-examples", "1"], "no reference answers"),
        (["countdown"], "--allow-eval"),
    ],
)
def test_a_bad_request_names_its_cause_and_writes_nothing(write_rows, tmp_path, capsys, arguments, cause):
    with pytest.raises(SystemExit) as stopped:
        write_rows(*arguments)
    assert cause in f"{stopped.value}{capsys.readouterr().err}" and not list(tmp_path.glob("*.jsonl"))


def test_partial_credit_is_scored_but_is_not_solved():
    row = WRITER["make_row"]("chain_sum", {}, {"question": "5 + 7 =", "answer": "12", "metadata": {}}, [])
    replies = [" 12\n", "Not 13. <answer>12</answer>", "It is 12", "13", ""]
    assert rewards("score", row, replies) == [1, 1, 0.25, 0, 0]
    assert rewards("solved", row, replies) == [1, 1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("task", sorted(set(reasoning_gym.factory.DATASETS) - {"composite"}))
def test_a_stored_row_scores_as_the_librarys_entry_does(task):
    dataset = reasoning_gym.create_dataset(task, seed=0)
    entries = WRITER["draw_entries"](task, {}, count=5, seed=0)
    answers = [str(entry["answer"]).strip() for entry in entries]
    for index, entry in enumerate(entries):
        row = json.loads(json.dumps(WRITER["make_row"](task, {}, entry, [])))
        scores = rewards("score", row, answers)
        assert scores == [dataset.score_answer(answer, entry) for answer in answers]
        assert scores[index] == 1 or task in WITHOUT_ANSWERS
        assert max(rewards("solved", row, ["I do not know.", ""])) == 0 or task in ACCEPTS_ANY_TEXT


def test_a_run_scores_its_samples_with_the_library(write_rows, model_folder, tmp_path, monkeypatch):
    write_rows(*SMALL_SUMS, "--train", "8", "--validation", "2")
    monkeypatch.chdir(jobs.ROOT)
    overrides = [f"data.{name}.data_path={tmp_path / name}.jsonl" for name in ("train", "validation")]
    overrides += [f"policy.model_name={model_folder()}", f"logger.log_dir={tmp_path / 'run'}", "grpo.max_num_steps=1"]
    local.run("grpo", overrides, config_file=f"{EXAMPLE}/grpo.yaml")
    last = jobs.read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert last["train/reward"] == pytest.approx(last["train/rewards/score"]) and not last["train/reward_failures"]
    assert last["train/rewards/score"] > last["train/rewards/solved"]  # random text holds the right digit at times
