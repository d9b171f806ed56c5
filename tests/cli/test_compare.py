import json
import re
import sys
import tracemalloc
from html.parser import HTMLParser

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.cli import main
from nemo_rl.cli.compare.labels import differing_keys, labels
from nemo_rl.cli.compare.results import print_results
from nemo_rl.cli.compare.runs import open_runs
from nemo_rl.cli.compare.samples import shown_samples
from nemo_rl.cli.jobs import as_one_sweep
from nemo_rl.config.compose import compose, expand_sweep
from nemo_rl.tracking.folder import METRICS, ROLLOUTS
from tests.support import jobs, local
from tests.support.logged_runs import accuracy, record, record_chain, record_evaluation, sample

HOSTILE = "<script>alert(1)<&>\"'[red]\x1b[2J"


class Page(HTMLParser):
    """A page without its own scripts and styles. test_compare_page.py opens pages in a browser."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(re.sub(r"(?s)<style>.*?</style>", "", path.read_text().partition('<div id="tooltip"')[0]))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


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
        rf"seed=1 +seed=2\nFinal metrics +run/0 +run/1\n  step +2 +2\n  train/reward +{rewards[0]} +{rewards[1]}\n",
        output,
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
    overview, _, rest = page.text.partition("Final metrics")
    assert "validation/win_rate" in overview and "filtering" in overview
    assert "train/grad_norm" in rest and "train/grad_norm" not in overview
    assert "script" not in page.tags and "\x1b" not in page.text


def rows_of(output):
    """The cells of a printed table by row and column, whichever of its blocks they are in."""
    cells = {}
    for block in output.split("\n\n"):
        header, *lines = [re.split(r" {2,}", line.strip()) for line in block.splitlines()] or [[]]
        for label, *row in lines:
            cells.setdefault(label, {}).update(zip(header[1:], row, strict=True))
    return cells


def test_ten_models_by_ten_sets_fit_eighty_columns_in_eval_and_in_compare(tmp_path, capsys):
    folders, expected = [], {}
    for model in range(10):
        name = f"an-organisation/Model-{model}B-Instruct"
        metrics = accuracy(None, 0.5)
        expected[name] = {"overall": "50.0% ± 3.0"}
        for number in range(10):
            metrics |= accuracy(f"set_{number}", (10 * model + number) / 100)
            expected[name][f"set_{number}"] = f"{10 * model + number}.0% ± 3.0"
        folders.append(record_evaluation(f"results/scores/eval_1/{model}", name, metrics))
    print_results(folders)
    table = capsys.readouterr().out
    assert rows_of(table) == expected

    for path in ("results/scores/eval_1", "results/scores", "results"):
        assert main(["compare", path]) == 0
        output = capsys.readouterr().out
        assert table in output and max(map(len, output.splitlines())) <= 80
    assert "".join(f"{90 + number}.0% ± 3.0" for number in range(10)) in Page(tmp_path / "compare.html").text


def test_a_single_unnamed_set_is_one_column_and_other_keys_join_the_model(capsys):
    first = record_evaluation("eval_1/0", "m", accuracy(None, 0.612), generation={"temperature": 0.5})
    second = record_evaluation("eval_1/1", "m", accuracy(None, 0.25, is_binary=False), generation={"temperature": 1})
    print_results([first, second])
    assert rows_of(capsys.readouterr().out) == {
        "m temperature=0.5": {"validation": "61.2% ± 3.0"},
        "m temperature=1": {"validation": "0.250 ± 0.030"},
    }


def test_a_long_name_is_printed_whole(capsys):
    name = "/a/long/path" * 6
    print_results([record_evaluation("eval_1", name, accuracy("数学" * 30, 0.5))])
    output = capsys.readouterr().out
    assert f"  {name}\n" in output and output.count("数") == 30 and "50.0% ± 3.0" in output


def test_training_runs_show_their_last_validation_and_no_earlier_result(capsys):
    earlier = {"step": 0} | accuracy(None, 0.1) | accuracy("dropped", 0.1) | accuracy("math", 0.1)
    last = {"step": 2} | accuracy(None, 0.5) | accuracy("math", 0.5) | accuracy("judged", None, None)
    grpo = record("grpo", {}, [earlier, last, {"step": 3, "train/reward": 1}])
    sft = record("sft", {}, [{"step": 9, "validation/val_loss": 1.5, "validation/math/val_loss": 1.25}])
    print_results([grpo, sft, record("new", {}, [])])
    assert rows_of(capsys.readouterr().out) == {
        "grpo": {"step": "2", "math": "50.0% ± 3.0", "judged": "-", "overall": "50.0% ± 3.0"},
        "sft": {"step": "9", "math": "1.250"},
    }


def test_a_chain_and_its_evaluations_have_short_tables_that_keep_unlike_measures_apart(tmp_path, capsys):
    record_chain(tmp_path / "results")
    assert main(["compare", "results/sft", "results/dpo", "results/grpo", "results/eval_1"]) == 0
    output = capsys.readouterr().out
    tables = {
        block.split("  ")[0]: rows_of(block) for block in output.split("\n\n") if block.startswith(("Res", "Met"))
    }
    assert tables == {
        "Metrics of evaluations": {"eval of results/sft": {"pass@4": "0.5"}, "eval of results/grpo": {"pass@4": "0.5"}},
        "Results: loss": {"sft": {"step": "2", "chats": "1.500"}},
        "Results: pair accuracy": {"dpo": {"step": "2", "pairs": "90.0%"}},
        "Results: accuracy": {
            "grpo": {"step": "2", "math": "40.0% ± 3.0"},
            "eval of results/sft": {"step": "-", "math": "20.0% ± 3.0"},
            "eval of results/grpo": {"step": "-", "math": "40.0% ± 3.0"},
        },
    }
    assert re.search(r"validation/accuracy +0.4\n  validation/accuracy \(pairs\) +0.9\n", output)
    keys = output.partition("Keys that differ")[2].partition("Metrics of")[0]
    assert set(re.findall(r"(?m)^  (\w+\.\S+)", keys)) == {"policy.model_name", "data.train", "data.validation"}
    assert "eval_1" not in output and "Keys of evaluations" not in output and len(output.splitlines()) < 50


def test_evaluations_differ_only_by_keys_that_they_read():
    def evaluations(*data):
        for number, section in enumerate(data):
            config = {
                "policy": {"max_grad_norm": number},
                "grpo": {"seed": number, "val_period": number},
                "data": section,
            }
            record(f"{len(data)}/eval_1/{number}", config, [{"step": 0}], [sample(0, decoding="greedy")])
        return set(differing_keys(open_runs([str(len(data))])))

    named = [{"name": "test"}]
    assert evaluations(*({"train": {"data_path": path}, "validation": named} for path in "ab")) == {"grpo.seed"}
    held_out = [{"train": {"data_path": path, "split_validation_size": 4}, "validation": named} for path in "abc"]
    assert evaluations(*held_out) == {"grpo.seed", "data.train.data_path"}


def test_a_key_that_was_given_to_one_run_alone_differs():
    plain, decayed = ({"optimizer": {"kwargs": {"lr": 1} | extra}} for extra in ({}, {"weight_decay": 0.1}))
    runs = sweep_of({"sft": {"seed": 1}, "policy": plain}, {"dpo": {"seed": 1}, "policy": decayed})
    assert differing_keys(runs) == {"policy.optimizer.kwargs.weight_decay": ["", "0.1"]}


def sweep_of(*configs):
    for number, config in enumerate(configs):
        record(f"sweep/{number}", config, [{"step": 1}] if config else [])
    return open_runs(["sweep"])


def test_lists_of_sets_differ_by_the_keys_of_their_entries():
    runs = sweep_of(*({"data": {"train": [{"name": "math", "weight": n}, {"name": "code"}]}} for n in (1, 3)), {})
    assert differing_keys(runs) == {"data.train.math.weight": ["1", "3", ""]}
    assert labels(runs) == ["math.weight=1", "math.weight=3", "sweep/2"]  # the last job has not logged yet


def test_labels_stay_short_and_distinct_when_many_keys_differ():
    recipes = [{f"key_{n}": value for n in range(9)} for value in ("a", "b", "b")]
    runs = sweep_of(*({"loss": recipe, "lora": {"enabled": on}} for recipe in recipes for on in (True, False)))
    assert labels(runs)[:3] == [
        "key_0=a lora.enabled=true",
        "key_0=a lora.enabled=false",
        "key_0=b lora.enabled=true sweep/2",
    ]
    assert len(set(labels(runs))) == 6


def test_every_set_has_samples_of_training_and_of_validation(tmp_path):
    rollouts = [sample(1, group=n, dataset="rare" if n == 99 else "common", completion=f"c{n}.") for n in range(100)]
    record("a", {}, [{"step": 1}], rollouts, [sample(step, completion=f"v{step}.") for step in (0, 5, 10, 15, 20)])
    assert main(["compare", "a"]) == 0
    text = Page(tmp_path / "compare.html").text
    assert all(part in text for part in ("common", "c0.", "rare", "c99.", "v0.", "v10.", "v20.")) and "v5." not in text


def test_a_large_log_of_samples_is_streamed(tmp_path):
    rollouts = (sample(0, group=n // 4, reward=n % 4, completion="x" * 10_000) for n in range(2000))
    path = record("a", {}, [], rollouts) / ROLLOUTS
    with path.open("a") as file:
        file.write('{"step": 1, "gro')
    tracemalloc.start()
    try:
        shown = shown_samples(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert {step: [row.reward for row in rows] for step, rows in shown.items()} == {0: ["3", "0"] * 4}
    assert peak < path.stat().st_size / 10


def test_without_plotly_the_tables_are_printed_and_the_remedy_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert main(["compare", str(record_evaluation("eval_1", "m", accuracy(None, 0.5)))]) == 1
    output = capsys.readouterr()
    assert "50.0% ± 3.0" in output.out and "package plotly" in output.err
