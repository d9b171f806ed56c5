"""What a run tells someone who is debugging a reward."""

from pathlib import Path

import pytest

from nemo_rl.cli import main
from nemo_rl.errors import UserError
from tests.support import jobs, local, templates
from tests.support.data import write
from tests.support.papers import standardised

REWARD = """
def picky(completion_ids, level):
    if len(level) > 1 or sum(completion_ids[0]) % 3 == 0:
        return [{"a": 1}[f"level {level[0]} of {completion_ids}"]]
    return [sum(completion_ids[0]) / 100 if sum(completion_ids[0]) % 5 else None]

def broken(completions):
    return [text.missing for text in completions]

def constant(level):
    return [0.5] * len(level)

def by_prompt(level):
    return level

def varied(completion_ids, trainer_state, log_metric, log_extra):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_metric("epoch", trainer_state.epoch)
    log_extra("ids", completion_ids)
    return [sum(ids) / 10 for ids in completion_ids]
"""
ROWS = [{"prompt": f"q{n}", "answer": "5", "level": n, "odd": [float("nan")], "long": "x" * 20_000} for n in range(4)]


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(REWARD)
    job = [f"policy.model_name={model_folder()}", f"data.train.data_path={write(Path('a.jsonl'), ROWS)}"]
    job += ["grpo={max_num_steps:4,num_prompts_per_step:2,num_generations_per_prompt:6}", "logger.log_dir=run"]
    return lambda *overrides: local.run("grpo", [*job, "policy.generation.max_new_tokens=5", *overrides])


def test_each_kind_of_failure_is_shown_and_stored_once_with_its_traceback_and_input(train, capsys):
    train("env.reward=r.py:picky")
    output, events = capsys.readouterr().out, jobs.read_lines("run/events.jsonl")
    assert sum(row["train/reward_failures"] for row in jobs.read_lines("run/metrics.jsonl")) > 10
    assert output.count("Traceback") == output.count("returned None") == 1 and output.count("  completion: ") == 2
    assert 'r.py", line 4, in picky' in output and "'level': " in output
    raised, returned = sorted(events, key=lambda event: event["failure"])
    assert "KeyError" in raised["traceback"] and f"level {raised['columns']['level']} of" in raised["failure"]
    assert "returned None" in returned["failure"]
    for row in jobs.read_lines("run/rollouts.jsonl"):
        assert (row["reward"] is None) == ("returned None" in (row["failure"] or ""))


def test_the_folder_alone_explains_each_samples_reward_and_advantage(train):
    shaping = "grpo.reward_shaping={enabled:true,overlong_buffer_length:2}"
    train("env={reward:[r.py:varied,r.py:by_prompt,math],reward_weights:[2,1,3]}", shaping)
    stored = jobs.read_lines("run/rollouts.jsonl")
    for row in stored:
        parts, details, columns = row["rewards"], row["details"], row["columns"]
        assert row["reward"] == pytest.approx(2 * parts["varied"] + parts["by_prompt"] + 3 * parts["math"])
        assert (parts["varied"], parts["by_prompt"]) == (sum(details["ids"]) / 10, columns["level"])
        assert parts["math"] == (details["verdict"] == "equal") and details["expected_answer"] == "5"
        assert row["stop_reason"] in ("end_of_turn", "max_new_tokens")[: 1 + (len(details["ids"]) == 5)]
        assert (row["row"], columns["odd"], len(columns["long"])) == (
            f"a.jsonl, line {columns['level'] + 1}",
            [None],
            10_001,
        )
    for group in (stored[start : start + 6] for start in range(0, len(stored), 6)):
        expected = standardised([row["reward"] - row["length_penalty"] for row in group])
        assert [row["advantage"] for row in group] == pytest.approx(expected, abs=1e-4)
    logged = [(row["train/logged/progress"], row["train/logged/epoch"]) for row in jobs.read_lines("run/metrics.jsonl")]
    assert logged == [(0, 0), (0.25, 0.5), (0.5, 1), (0.75, 1.5)]


def test_compare_shows_why_a_sample_got_its_reward(train, tmp_path):
    model = templates.save_model(tmp_path / "model", templates.CHATML, [":", "7", "<|end|>"])
    write(Path("a.jsonl"), [{"prompt": "1", "answer": "5", "topic": "<b>"}])
    train(f"policy.model_name={model}", "grpo.max_num_steps=1")
    assert main(["compare", "run"]) == 0
    page = Path("compare.html").read_text()
    for text in (
        "math: 0",
        "extracted_answer: 7",
        "expected_answer: 5",
        "end_of_turn",
        "topic: &lt;b&gt;",
        "advantage",
    ):
        assert text in page


def test_a_sample_that_was_not_trained_on_has_no_advantage(train):
    train(
        "env.reward=r.py:constant",
        "grpo={max_num_steps:1,max_num_epochs:1,use_dynamic_sampling:true}",
        "grpo.max_num_steps=1",
    )
    assert [row["advantage"] for row in jobs.read_lines("run/rollouts.jsonl")] == [0] * 12 + [None] * 12


def test_a_reward_that_never_varies_is_reported_once(train, capsys):
    train("env.reward=[r.py:constant,r.py:by_prompt,r.py:varied]")
    warnings = [line for line in capsys.readouterr().out.splitlines() if "teaches nothing" in line]
    assert len(warnings) == 2
    assert "constant has given every completion 0.5 for 3 steps" in warnings[0]
    assert "by_prompt has given every completion of a prompt the same" in warnings[1]


def test_a_dry_run_tries_the_reward_before_any_model_is_loaded(train, capsys):
    assert train("dry_run=true") is None
    output = capsys.readouterr().out
    assert "a.jsonl, line 3: '5' → reward 1 (math 1.0, extracted_answer 5" in output and "reward 0 (" in output
    with pytest.raises(UserError, match=r"failed for all 6 completions.*AttributeError"):
        train("dry_run=true", "env.reward=r.py:broken")
    assert capsys.readouterr().out.count("text.missing for text") == 1 and not Path("run").exists()
