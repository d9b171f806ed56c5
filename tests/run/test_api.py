"""`nemo_rl.train` and `nemo_rl.evaluate`. Most tests have their workers in this process."""

import asyncio
import json
import os
import re
import signal
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import datasets
import hydra
import numpy as np
import pytest
import wandb

import nemo_rl
from nemo_rl.cli import main
from tests.support import jobs, local, wandb_file
from tests.support.data import write
from tests.support.outcome import outcome
from tests.support.rewards import largest_id

ROWS = [{"prompt": f"what is {n}?", "answer": str(n), "level": n % 2} for n in range(6)]
HELD_OUT = [row | {"prompt": f"and {row['answer']}?"} for row in ROWS]
FACTOR = 1


def scaled(completion_ids):
    return [FACTOR * sum(ids) for ids in completion_ids]


@pytest.fixture
def config(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    local.without_ray(monkeypatch)
    return {
        "policy": {"model_name": Path(model_folder()), "generation": {"max_new_tokens": 4}},
        "grpo": {"max_num_steps": 2, "num_prompts_per_step": 2, "num_generations_per_prompt": np.int64(3)},
        "env.num_workers": 1,
        "logger.log_dir": "run",
    }


def test_importing_the_package_loads_nothing():
    code = "import sys; before = set(sys.modules); import nemo_rl; print(*set(sys.modules) - before)"
    loaded = jobs.run(["-c", code], [sys.executable]).stdout.split()
    assert {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names} == {"nemo_rl"}


def test_rows_and_a_function_give_the_run_that_files_give(config, model_folder):
    seen = []
    result = nemo_rl.train("grpo", config, data=ROWS, validation=HELD_OUT[:2], reward=largest_id, on_step=seen.append)
    assert result.folder == Path("run").absolute()
    assert result.metrics == seen == jobs.read_lines("run/metrics.jsonl") and len(seen) == 3
    files = [
        f"data.{name}.data_path={write(Path(f'{name}.jsonl'), rows)}"
        for name, rows in [("train", ROWS), ("validation", HELD_OUT[:2])]
    ]
    local.run(
        "grpo", [*files, "env.reward=tests.support.rewards:largest_id", "logger.log_dir=b"], None, "run/config.yaml"
    )
    assert outcome(result.folder)[::2] == outcome(Path("b"))[::2]


@pytest.mark.parametrize(
    "kind", [datasets.Dataset.from_list, iter, lambda rows: datasets.Dataset.from_list(rows).with_format("numpy")]
)
def test_a_dataset_or_an_iterator_trains_as_its_list_does(config, kind):
    settings = {"policy.model_name": config["policy"]["model_name"], "sft.max_num_steps": 1}
    first, second = (nemo_rl.train("sft", settings, data=rows) for rows in (ROWS, kind(ROWS)))
    assert first.folder != second.folder and first.metrics[0]["train/loss"] == second.metrics[0]["train/loss"]


def test_closures_lambdas_partials_and_changed_globals_are_rewards_beside_named_ones(config, monkeypatch):
    bonus = 5
    monkeypatch.setitem(globals(), "FACTOR", 0)

    async def closure(level):
        return [bonus for _ in level]

    rewards = [closure, lambda level: [1] * len(level), lambda level: [2] * len(level), scaled, "math"]
    rewards.append(partial(lambda level, value: [value] * len(level), value=3))
    row = nemo_rl.train("grpo", config | {"env.reward_weights": (2, 1, 1, 1, 0, 1)}, data=ROWS, reward=rewards).metrics[
        0
    ]
    expected = {"closure": 5, "lambda": 1, "lambda_2": 2, "scaled": 0, "lambda_3": 3}
    assert {name: row[f"train/rewards/{name}"] for name in expected} == expected and row["train/reward"] == 16


@pytest.mark.slow
def test_the_same_call_resumes_and_other_rows_are_refused(config):
    first = nemo_rl.train("grpo", config, data=ROWS, reward=scaled)
    assert nemo_rl.train("grpo", config, data=ROWS, reward=scaled) == first
    longer = config | {"grpo.max_num_steps": 3}
    with pytest.raises(nemo_rl.UserError, match="other rows"):
        nemo_rl.train("grpo", longer, data=ROWS[::-1], reward=scaled)
    assert nemo_rl.train("grpo", longer, data=ROWS, reward=scaled).metrics[:2] == first.metrics
    with pytest.raises(nemo_rl.UserError, match="stands for a function"):
        nemo_rl.train("grpo", Path("run/config.yaml"), data=ROWS)
    with pytest.raises(nemo_rl.UserError, match="stands for rows"):
        nemo_rl.train("grpo", "run/config.yaml", reward=scaled)


def test_a_callback_that_raises_ends_the_run_and_its_steps_are_saved(config):
    with pytest.raises(ZeroDivisionError):
        nemo_rl.train("grpo", config, data=ROWS, reward=scaled, on_step=lambda _: 1 / 0)
    assert Path("run/checkpoints/step_1").is_dir()


@pytest.mark.parametrize(("presses", "saved"), [(1, ["step_1"]), (2, [])])
def test_ctrl_c_saves_and_raises_and_a_second_spares_the_callers_process(config, presses, saved):
    def press(metrics):
        for _ in range(presses * (metrics["step"] == 0)):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        nemo_rl.train("grpo", config, data=ROWS, validation=HELD_OUT, reward=scaled, on_step=press)
    assert [path.name for path in Path("run/checkpoints").glob("step_*")] == saved


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_in_the_last_step_still_reaches_the_caller(config, number, error):
    def send(metrics):
        if metrics["step"] == 2:
            signal.raise_signal(number)

    with pytest.raises(error):
        nemo_rl.train("grpo", config, data=ROWS, reward=scaled, on_step=send)
    assert Path("run/checkpoints/step_2").is_dir()


def test_a_callback_is_called_even_if_it_is_an_empty_container(config):
    class History(list):
        __call__ = list.append

    result = nemo_rl.train("grpo", config, data=ROWS, reward=scaled, on_step=(history := History()))
    assert history == result.metrics != []


def test_a_run_that_is_out_of_time_returns_what_it_has(config):
    result = nemo_rl.train("grpo", config | {"checkpointing.stop_after_minutes": 1e-9}, data=ROWS, reward=scaled)
    assert [row["step"] for row in result.metrics] == [1]


def test_the_caller_may_have_an_event_loop_and_a_hydra_of_their_own(config):
    async def inside():
        with hydra.initialize(version_base="1.3"):
            return nemo_rl.train("grpo", config, data=ROWS, reward=scaled), hydra.compose(overrides=["+a=1"])

    result, theirs = asyncio.run(inside())
    assert len(result.metrics) == 2 and theirs == {"a": 1}


def test_a_dict_takes_a_recipe_and_its_text_stays_text(config):
    nemo_rl.train("grpo", config | {"recipe": "gspo", "data.system_prompt": "${x}"}, data=ROWS, reward=scaled)
    stored = json.loads(Path("run/checkpoints/step_2/checkpoint.json").read_text())["config"]
    assert stored["loss_fn"]["sequence_level_importance_ratios"] and stored["data"]["system_prompt"] == "${x}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "a2c"}, "Choose from: grpo, ppo, sft"),
        ({"algorithm": "sft", "config": {}}, "SFT has no reward"),
        ({"config": {"grpo": {"sed": 1}}}, "Did you mean grpo.seed"),
        ({"config": ["grpo.sed=1"]}, "Did you mean grpo.seed"),
        ({"config": "grpo.seed=1"}, "as a list"),
        ({"config": 3}, "config takes a dict"),
        ({"config": {"grpo": {"seed": object()}}}, "Cannot read the config"),
        ({"config": {"env.reward": scaled}}, "Pass a reward as reward="),
        ({"config": "."}, "is a folder"),
        ({"data": "rows.jsonl"}, "name a file in the config"),
        ({"data": {"train": ROWS}}, "Choose a split"),
        ({"data": []}, "has no rows"),
        ({"data": ["a"]}, r"data\[0\] is a str"),
        ({"data": [*ROWS, {"prompt": "a", "x": [object()]}]}, r"data\[6\] holds a"),
        ({"data": [{"prompt": "\ud800"}]}, "not valid Unicode"),
        ({"validation": [{"x": 1}]}, r"validation\[0\] has no prompt"),
        ({"reward": 1.0}, "reward= takes a function"),
        ({"reward": lambda solution: solution}, "missing a required argument: 'solution'"),
        ({"reward": partial(lambda lock: [], lock=threading.Lock())}, "cannot be copied there"),
        ({"on_step": []}, "on_step= takes a function"),
        ({"on_step": lambda step, metrics: None}, "on_step= takes a function of one argument"),
    ],
)
def test_a_mistake_is_a_user_error_and_writes_nothing(config, arguments, message):
    with pytest.raises(nemo_rl.UserError, match=message):
        nemo_rl.train(**{"algorithm": "grpo", "config": config, "data": ROWS, "reward": scaled} | arguments)
    assert not Path("run").exists()


def test_an_evaluation_keeps_its_samples_and_metrics_and_leaves_a_runs_files_alone(config, capsys):
    trained = nemo_rl.train("grpo", config, data=ROWS, reward=scaled)
    metrics = nemo_rl.evaluate(config, data=ROWS, reward=lambda level: level)
    assert metrics["validation/accuracy"] == metrics["validation/pass@3"] == 0.5
    (folder,) = Path("run").glob("eval_*")
    assert jobs.read_lines(folder / "metrics.jsonl") == [{"step": 0, **metrics}]
    stored = jobs.read_lines(folder / "rollouts.jsonl")
    assert [row["decoding"] for row in stored] == ["greedy"] * 6 + ["sampled"] * 18
    assert all(row["reward"] == row["columns"]["level"] == row["group"] % 2 for row in stored)
    assert jobs.read_lines("run/metrics.jsonl") == trained.metrics
    assert main(["compare", str(folder)]) == 0 and "what is 1?" in Path("compare.html").read_text()
    shown = capsys.readouterr().out
    assert "not what the run in run has trained" in shown
    assert re.search(r"pass@3\n(.*\n)?.* 0\.5\n", shown)  # a long label takes a line of its own


def test_a_functions_traceback_has_its_file_and_line(config, capsys):
    def broken(completions):
        return [text.missing for text in completions]

    with pytest.raises(nemo_rl.UserError):
        nemo_rl.train("grpo", config | {"dry_run": True}, data=ROWS, reward=broken)
    shown = capsys.readouterr().out
    assert 'test_api.py", line' in shown and "return [text.missing for" in shown


def test_two_functions_that_log_one_name_both_keep_theirs(config):
    def mine(completions, log_extra):
        log_extra("verdict", ["fine"] * len(completions))
        return [0.0] * len(completions)

    nemo_rl.train("grpo", config, data=ROWS, reward=["math", mine])
    for row in jobs.read_lines("run/rollouts.jsonl"):
        assert row["details"]["mine/verdict"] == "fine" != row["details"]["verdict"]


def test_a_finished_run_says_that_it_had_another_reward_and_asks_for_its_objects(config):
    nemo_rl.train("grpo", config, data=ROWS, reward=lambda level: level)
    with pytest.raises(nemo_rl.UserError, match="lambda has changed"):
        nemo_rl.train("grpo", config, data=ROWS, reward=lambda level: [-value for value in level])
    with pytest.raises(nemo_rl.UserError, match="Pass them again"):
        nemo_rl.train("grpo", config)


SCRIPT = """
import glob, logging, os, random, signal, stat, sys, threading
import numpy, psutil
import nemo_rl
from nemo_rl.data import parallel

parallel.SERIAL_SECONDS = 0  # as with many rows
print("began")

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    handlers += [int(line.split()[1], 16) % 2**31 for line in open("/proc/self/status") if "SigCgt" in line]
    hooks = sys.excepthook, logging.getLogRecordFactory()
    generators = random.getstate(), numpy.random.get_state()[1].tolist()
    return handlers, hooks, generators, list(sys.path), dict(os.environ), psutil.Process().children(recursive=True)

def check_rays_logs_are_private(_):
    (logs,) = glob.glob(os.environ["RAY_TMPDIR"] + "/**/session_latest", recursive=True)
    assert stat.S_IMODE(os.stat(logs + "/../..").st_mode) == 0o700
    assert os.path.realpath(logs + "/../..") != os.environ["RAY_TMPDIR"]

def wanting(token):
    return lambda completion_ids: [ids.count(token) + sum(ids) / 1000 for ids in completion_ids]

before = state()
for token in (7, 8):
    config = [f"policy.model_name={sys.argv[1]}", "grpo.max_num_steps=2", "policy.generation.max_new_tokens=3"]
    config += ["cluster.gpus_per_node=0", f"logger.wandb_enabled={token == 8}"]
    rows = [{"prompt": str(n)} for n in range(600)]
    result = nemo_rl.train("grpo", config, data=rows, reward=wanting(token), on_step=check_rays_logs_are_private)
    assert [row["train/grad_norm"] > 0 for row in result.metrics] == [True, True]
    assert state() == before, [(was, now) for was, now in zip(before, state()) if was != now]
    print("trained")
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_trains_twice_with_a_closure_and_leaves_nothing_behind(model_folder, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as short:  # Ray's sockets have a limit on their paths
        done = jobs.run(["script.py", model_folder()], [sys.executable], cwd=tmp_path, RAY_TMPDIR=short)
    assert re.findall("^(began|trained)$", done.stdout, re.M) == ["began", "trained", "trained"]
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_a_traceback_with_its_cells_line(model_folder, tmp_path):
    text = (jobs.ROOT / "examples/quickstart.ipynb").read_text()
    # It trains on Ray, and need not start Ray again to evaluate.
    text = text.replace(r"\": model}", r"\": model, \"cluster.runtime\": \"local\"}")
    (tmp_path / "in.ipynb").write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder()))
    # Over a local socket: a kernel that listens on TCP first looks for the machine's public addresses.
    command = ["execute", "in.ipynb", "--output=out", "--KernelManager.transport=ipc"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    jobs.run(command, [str(Path(sys.executable).with_name("jupyter"))], cwd=tmp_path, PATH=path)
    shown = json.dumps([cell.get("outputs") for cell in json.loads((tmp_path / "out.ipynb").read_text())["cells"]])
    assert "Finished 10 steps" in shown and "validation/pass@1" in shown
    assert "ValueError" in shown and "int(text)" in shown


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dpo", "rm", "distillation"])
def test_each_other_algorithm_trains_on_given_rows_and_logs_to_wandb(config, algorithm, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model, rows = config["policy"]["model_name"], [row | {"chosen": row["answer"], "rejected": "no"} for row in ROWS]
    settings = {"policy.model_name": model, f"{algorithm}.max_num_steps": 2, "logger.wandb_enabled": True}
    if algorithm == "distillation":
        settings |= {"teacher.model_name": model, "policy.generation.max_new_tokens": 4}
    result = nemo_rl.train(algorithm, settings, data=rows[2:], validation=rows[:2])
    wandb.teardown()
    _, history = wandb_file.read(result.folder)
    for name in ("train/loss", "validation/loss"):
        assert [row.get(name) for row in history] == [row.get(name) for row in result.metrics]
        assert result.metrics[-1][name] is not None
