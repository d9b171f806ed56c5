import json
import math
from contextlib import contextmanager

import pytest

from nemo_rl.errors import UserError
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import RunFolder
from nemo_rl.tracking.logger import RunLogger
from nemo_rl.tracking.samples import Sample
from tests.support.jobs import read_lines

METRICS = {"train/reward": 0.5, "timing/train/total_step_time": 2.0, "performance/tokens_per_sec_per_gpu": 9.0}


@contextmanager
def start(path, config, steps, done=0):
    with RunFolder(str(path)) as folder, RunLogger(LoggerConfig(), folder, config, steps, done) as run:
        yield run


def test_the_folder_has_a_version_and_strict_json(tmp_path):
    with start(tmp_path, {"a": 1}, steps=1) as run:
        run.log(1, METRICS | {"train/grad_norm": math.inf}, [Sample(0, "q", "a", math.nan)])
    assert json.loads((tmp_path / "run.json").read_text()) == {"format_version": 1}
    assert read_lines(tmp_path / "metrics.jsonl") == [{"step": 1, **METRICS, "train/grad_norm": None}]
    (stored,) = read_lines(tmp_path / "rollouts.jsonl")
    assert stored.items() >= {"step": 1, "group": 0, "prompt": "q", "completion": "a", "reward": None}.items()


def test_model_output_stays_text_in_the_terminal(tmp_path, capsys):
    with start(tmp_path, {}, steps=1) as run:
        run.log(1, METRICS, [Sample(0, "q", "[/bold]\x1b[2J\n", 1.0)])
    assert "[/bold]\\x1b[2J\\n" in capsys.readouterr().out


def test_a_terminal_gets_a_progress_bar(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "120")
    with start(tmp_path, {}, steps=2) as run:
        run.log(1, METRICS)
    output = capsys.readouterr().out
    assert "━" in output
    assert "reward 0.50  2.0 s/step  9 tokens/s" in output


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml", "run.json"])
def test_no_existing_file_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"already holds a {name}"):
        RunFolder(str(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_folder_is_refused_while_in_use_and_free_after_a_failed_start(tmp_path):
    with RunFolder(str(tmp_path)) as first, pytest.raises(UserError, match="Another run is using"):
        first.begin({"attempt": 1}, done=0)
        RunFolder(str(tmp_path))
    with RunFolder(str(tmp_path)) as third:
        third.begin({"attempt": 3}, done=0)
    assert (tmp_path / "config.yaml").read_text() == "attempt: 3\n"


def test_runs_started_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with RunFolder(None), RunFolder(None), RunFolder(None):
        assert len(list(tmp_path.glob("results/*/run.json"))) == 3


def test_lines_after_the_resumed_step_are_moved_aside_even_a_torn_one(tmp_path):
    with start(tmp_path, {}, steps=3) as run:
        for step in (1, 2):
            run.log(step, METRICS)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "tra')
    with start(tmp_path, {}, steps=3, done=1):
        assert [row["step"] for row in read_lines(tmp_path / "metrics.jsonl")] == [1]
    assert [line[:10] for line in (tmp_path / "superseded/metrics.jsonl").open()] == ['{"step": 2', '{"step": 3']
