import json
import re
from html.parser import HTMLParser

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.cli import main
from nemo_rl.cli.compare.charts import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, chart
from nemo_rl.cli.jobs import as_one_sweep
from nemo_rl.config.compose import compose, expand_sweep
from nemo_rl.tracking.folder import METRICS, ROLLOUTS, RunFolder
from tests.support import jobs, local

HOSTILE = "<script>alert(1)<&>\"'[red]\x1b[2J"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(name, config, metrics, rollouts=()):
    with RunFolder(name) as folder:
        folder.begin(config, 0)
        folder.append(METRICS, metrics)
        folder.append(ROLLOUTS, rollouts)
    return folder.path


def test_a_sweep_is_one_group_and_one_folder_that_compare_takes(model_folder, tmp_path, capsys):
    sweep = expand_sweep(GRPOJob, [*jobs.tiny_job(model_folder(), tmp_path, 2), "grpo.seed=1,2"])
    placed = as_one_sweep([compose(GRPOJob, overrides) for overrides in sweep], sweep)
    assert [(job.logger.wandb.group, job.logger.wandb.name) for job in placed] == [
        ("run", "grpo.seed=1"), ("run", "grpo.seed=2")
    ]  # fmt: skip
    for job, overrides in zip(placed, sweep, strict=True):
        local.run("grpo", [*overrides, f"logger.log_dir={job.logger.log_dir}"])
    capsys.readouterr()

    assert main(["compare", "run"]) == 0
    output = capsys.readouterr().out
    rewards = [f"{jobs.read_lines(f'run/{n}/metrics.jsonl')[-1]['train/reward']:.4g}" for n in range(2)]
    assert re.search(
        rf"Final metrics +run/0 +run/1\n  step +2 +2\n  train/reward +{rewards[0]} +{rewards[1]}\n", output
    )
    assert re.search(r"Keys that differ.*\n  grpo.seed +1 +2\n\n", output)
    text = Page(tmp_path / "compare.html").text
    for heading in ("Reward", "Loss", "accuracy", "drift", "Time per phase", "Tokens saved", "What is"):
        assert heading in text


def test_model_output_and_names_stay_text_and_the_page_loads_nothing(tmp_path, capsys):
    rollout = {
        "step": 1,
        "group": 0,
        "prompt": [{"role": "user", "content": HOSTILE}],
        "completion": HOSTILE + "\ud800",
    }
    record(HOSTILE, {"data": {HOSTILE: HOSTILE}}, [{"step": 1, "train/reward": 1}], [rollout | {"reward": None}])
    record("plain", {"data": {}}, [{"step": 1, "train/reward": None}])
    assert main(["compare", HOSTILE, "plain"]) == 0
    output, shown, page = capsys.readouterr().out, HOSTILE.replace("\x1b", "\\x1b"), Page(tmp_path / "compare.html")
    assert shown in output and "\x1b" not in output
    assert f"user: {shown}" in page.text and f"{shown}\\ud800" in page.text
    assert not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}


def test_failed_rewards_of_any_step_and_each_functions_mean_are_shown(capsys):
    record("a", {}, [{"step": n, "train/reward_failures": 5 * (n < 3), "train/rewards/mine": n / 4} for n in (1, 2, 3)])
    assert main(["compare", "a"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"reward_failures, in all +10\n", shown) and re.search(r"rewards/mine +0.75\n", shown)


def test_runs_that_are_still_going_or_of_two_algorithms_compare(capsys):
    path = record("a", {"sft": {"seed": 1}, "policy": {"fp8": False}}, [{"step": 1, "train/loss": 2.5}])
    with (path / METRICS).open("a") as file:
        file.write('{"step": 2, "tra')
    record("b", {"grpo": {"seed": 2}, "policy": {"fp8": True}}, [{"step": 0, "validation/accuracy": 0.5}])
    record("c", {}, [])
    assert main(["compare", "a", "b", "c"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"step +1 +0 +none yet", output) and "policy.fp8" in output and "seed" not in output


def test_what_is_no_run_or_no_page_of_ours_is_refused_and_kept(tmp_path, capsys):
    path = record("a", {}, [{"step": 1}])
    (tmp_path / "mine.html").write_text("mine")
    assert [main(["compare", "a"]), main(["compare", "a"]), main(["compare", "a", "--out", "mine.html"])] == [0, 0, 1]
    assert (tmp_path / "mine.html").read_text() == "mine"
    assert main(["compare", "a", "nothing"]) == 1
    (path / METRICS).write_text("[1]\n")
    assert main(["compare", "a"]) == 0
    (path / "run.json").write_text(json.dumps({"format_version": 2}))
    assert main(["compare", "a"]) == 1
    messages = ("not a page of this command", "No run at nothing", "format version 2")
    output = capsys.readouterr()
    assert all(part in line for part, line in zip(messages, output.err.splitlines(), strict=True))
    assert "line 1 is no record" in output.out


@pytest.mark.parametrize("values", [[0.0], [1.0, 1.0000002], [-3e-9, 7e12], [n % 7 for n in range(5000)]])
def test_a_curve_stays_inside_its_plot_under_distinct_ticks(values):
    drawn = chart("", [list(enumerate(values)), []])
    assert 0 < len(drawn.lines[0]) <= MAX_POINTS and not drawn.lines[1]
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in drawn.lines[0])
    assert all(2 <= len({text for _, text in ticks}) == len(ticks) for ticks in (drawn.x_ticks, drawn.y_ticks))


def test_a_users_algorithm_has_its_metrics_and_phases_shown(tmp_path, capsys):
    trained = {"step": 1, "train/loss": 1.5, "train/kept": 4, "train/grad_norm": 2, "timing/train/filtering": 0.5}
    untrained = {"step": 2, "train/kept": 0, "validation/win_rate": 0.75, f"train/{HOSTILE}": 1}
    record("a", {"mine": {"beta": 1}}, [trained, untrained])
    record("b", {"mine": {"beta": 2}}, [untrained])
    assert main(["compare", "a", "b"]) == 0
    output = capsys.readouterr().out
    for row in (r"train/loss +1.5\n", r"train/kept +0 +0\n", r"win_rate +0.75 +0.75\n", r"mine.beta +1 +2\n"):
        assert re.search(row, output)
    assert "grad_norm" not in output
    page = Page(tmp_path / "compare.html")
    main_part, _, folded_part = page.text.partition("All other metrics")
    assert main_part.count("validation/win_rate") == 2  # in the table, and as a chart's title
    assert "filtering" in main_part and "train/grad_norm" in folded_part
    assert "script" not in page.tags and "\x1b" not in page.text
