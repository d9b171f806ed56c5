"""Whole runs through the command line, on real Ray and real W&B."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import yaml

from nemo_rl.cli import main
from tests.support import jobs, local, tool_model, vllm, wandb_file
from tests.support.cluster import CLUSTER_ENVIRONMENT, two_nodes
from tests.support.data import write
from tests.support.outcome import outcome
from tests.support.waiting import is_running, until

pytestmark = pytest.mark.slow

STEPS = 12
SETTINGS = ["loss_fn.reference_policy_kl_penalty=0.01", "policy.train_global_batch_size=16"]
TOKENS = {"HF_TOKEN": "hf_not_a_real_token", "WANDB_API_KEY": "b" * 40}


def traced(file):
    """The start of a command that records its use of the network, where there is strace."""
    # strace stops a new thread at every system call until the thread makes a traced one. Threads begin with these two.
    first_calls = "set_robust_list,sigaltstack"
    calls = f"connect,bind,sendto,sendmsg,sendmmsg,{first_calls}"
    command = ["strace", "--seccomp-bpf", "-fe", calls, "-o", str(file)]
    return command if shutil.which("strace") and subprocess.run([*command, "true"]).returncode == 0 else []


def assert_loopback_only(trace):
    if not trace.exists():
        pytest.skip("needs strace")
    calls = [line for line in trace.read_text().splitlines() if "sa_family=AF_INET" in line]
    assert any("bind(" in line for line in calls)
    assert [c for c in calls if not re.search(r'"(::ffff:)?127\.0\.0\.1"|"::1"', c) or "htons(53)" in c] == []


def sft_job(model, folder):
    settings = ["sft.max_num_steps=40", "policy.optimizer.kwargs.lr=3e-3", "checkpointing.save_period=4"]
    return [f"policy.model_name={model}", f"logger.log_dir={folder}", "cluster.gpus_per_node=0", *settings]


def start_sft(overrides, step):
    """Returns once it has taken that step. It leads a process group, as in a terminal."""
    process = subprocess.Popen(
        [*jobs.SFT_SCRIPT, *overrides], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    )
    next(line for line in process.stdout if re.match(rf"Step {step}/", line))
    return process


@pytest.fixture(scope="module")
def side_by_side(model_folder, tmp_path_factory):
    """Two runs start at once. GRPO runs to its end; the driver of SFT is killed once it has a checkpoint."""
    grpo, sft, model = tmp_path_factory.mktemp("embedded"), tmp_path_factory.mktemp("sft"), model_folder()
    overrides = [*SETTINGS, "cluster.cpu_workers=2", "logger.wandb_enabled=true", "logger.wandb.tags=[tiny]"]
    with ThreadPoolExecutor() as thread:
        command = [*traced(grpo / "trace"), *jobs.SCRIPT]
        whole = thread.submit(jobs.run, [*jobs.tiny_job(model, grpo, STEPS), *overrides], command, **TOKENS)
        with start_sft([*sft_job(model, sft), "cluster.cpu_workers=2", "logger.wandb_enabled=true"], 6) as process:
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.kill()
        _, alive = psutil.wait_procs(descendants, timeout=10)
        return grpo, whole.result(), sft, descendants, [p.cmdline() for p in alive if is_running(p)]


@pytest.fixture(scope="module")
def embedded(side_by_side):
    folder, done, *_ = side_by_side
    return folder, done.stdout + done.stderr, jobs.read_lines(folder / "run" / "metrics.jsonl")


def test_no_descendant_outlives_a_killed_driver(side_by_side):
    *_, descendants, survivors = side_by_side
    assert len(descendants) > 5 and survivors == []


@pytest.fixture(scope="module")
def fine_tuned(side_by_side, model_folder):
    """The killed run goes on with one rank until Ctrl-C, and then to its end."""
    folder = side_by_side[2]
    job = [*sft_job(model_folder(), folder), "checkpointing.save_period=100"]
    with start_sft([*job, "sft.max_num_steps=100000"], r"\d+") as process:
        process.send_signal(signal.SIGSTOP)  # so that it takes few steps meanwhile
        second = main(["sft", *job])
        os.killpg(process.pid, signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        output = process.communicate(timeout=jobs.DEADLINE)[0]
    local.run("sft", job)
    return second, process.returncode, output, jobs.read_lines(folder / "metrics.jsonl")


def test_a_second_run_on_the_same_folder_is_refused(fine_tuned):
    assert fine_tuned[0] == 1


def test_ctrl_c_saves_and_exits(fine_tuned):
    _, status, output, _ = fine_tuned
    assert status == 130 and re.search(r"Stopped by SIGINT. Step \d+ is saved", output) and "Traceback" not in output


def test_ctrl_c_saves_though_it_has_ended_the_reader_of_the_output(model_folder, tmp_path):
    endless = ["sft.max_num_steps=100000", "checkpointing.save_period=100000"]
    with start_sft([*sft_job(model_folder(), tmp_path), *endless], 1) as process:
        process.send_signal(signal.SIGSTOP)
        process.stdout.close()  # as `tee` does
        os.killpg(process.pid, signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        assert process.wait(jobs.DEADLINE) == 130
    last = jobs.read_lines(tmp_path / "metrics.jsonl")[-1]["step"]
    assert [path.name for path in tmp_path.glob("checkpoints/step_*")] == [f"step_{last}"]


def test_killed_sft_resumes_at_another_rank_count_as_if_unbroken(fine_tuned, model_folder, tmp_path, capsys):
    metrics = fine_tuned[3]
    assert metrics[-1]["validation/val_loss"] < metrics[0]["validation/val_loss"] / 2
    local.run("sft", sft_job(model_folder(), tmp_path))
    assert re.search(r"Validation loss: [\d.]+ at step 0 → [\d.]+ at step 40", capsys.readouterr().out)
    unbroken = jobs.read_lines(tmp_path / "metrics.jsonl")
    for name in ("step", "train/loss", "train/grad_norm", "validation/val_loss"):
        assert [row.get(name, 0) for row in metrics] == pytest.approx([row.get(name, 0) for row in unbroken], rel=1e-3)


def test_an_export_is_evaluated_as_the_run_validated_it(embedded, tmp_path, capsys):
    folder, _, metrics = embedded
    assert main(["export", str(folder / "run"), str(tmp_path / "model")]) == 0
    assert main(["eval", *jobs.tiny_job(tmp_path / "model", tmp_path, 1), "cluster.runtime=local"]) == 0
    output = capsys.readouterr().out
    assert f"accuracy  {metrics[-1]['validation/accuracy']:.4f}" in output
    assert re.findall(r"pass@(\d+) ", output) == ["1", "2", "4", "8"]


def assert_same_training(metrics, expected):
    for name in ("train/reward", "train/grad_norm", "train/kl_penalty"):
        assert [row[name] for row in metrics[1:]] == pytest.approx([row[name] for row in expected[1:3]], rel=1e-3)


def test_the_policy_learns_and_the_generator_keeps_up(embedded):
    _, _, metrics = embedded
    assert [row["step"] for row in metrics] == list(range(STEPS + 1))
    assert metrics[-1]["validation/accuracy"] > metrics[0]["validation/accuracy"] + 0.3
    assert metrics[-1]["train/reward"] > metrics[1]["train/reward"] + 0.3
    assert all(1 <= row["train/token_mult_prob_error"] < 1.001 for row in metrics[1:])


def test_steps_have_exactly_the_metrics_that_the_manual_lists(embedded, fine_tuned):
    manual = (jobs.ROOT / "docs/reference/metrics.md").read_text().replace("rewards/NAME", "rewards/digits")
    # Other tests check that the metrics of these tables are logged.
    manual = re.sub(
        r"\| (DPO and RM,|Distillation only|PPO only|Episodes only|Asynchronous).*?\n\n", "", manual, flags=re.DOTALL
    )
    logged = "train/logged/NAME", "validation/logged/NAME"
    logged += "train/expert_load_max", "train/is_oob_ratio"
    assert {*embedded[2][-1], *fine_tuned[3][-1], "train/moe_aux_loss", "train/entropy", *logged} == {
        "step",
        *re.findall(r"^\| `(\w+/[\w/]*\w)`", manual, re.MULTILINE),
    }


def test_the_user_sees_progress_rollouts_and_a_summary(embedded):
    folder, output, _ = embedded
    assert re.search(rf"Step {STEPS}/{STEPS} +reward [\d.]+ .* tokens/s", output)
    assert re.search(r"\[reward [\d.]+\] What is \d+ \+ \d+\? →", output)
    assert re.search(rf"Validation accuracy: 0\.\d\d ± 0\.\d\d at step 0 → [\d.]+ ± [\d.]+ at step {STEPS}", output)
    assert yaml.safe_load((folder / "run" / "config.yaml").read_text())["cluster"]["cpu_workers"] == 2
    assert len(jobs.read_lines(folder / "run" / "rollouts.jsonl")) == 32 * STEPS


def test_wandb_gets_the_config_the_same_metrics_and_a_table_of_rollouts(embedded):
    folder, metrics = embedded[0] / "run", embedded[2]
    (run,), history = wandb_file.read(folder)
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert (run.project, list(run.tags), config["grpo"]["max_num_steps"]) == ("nemo-rl", ["tiny"], STEPS)
    for logged, row in zip(history, metrics, strict=True):
        assert {name: logged["_step" if name == "step" else name] for name in row} == pytest.approx(row)
    table = json.loads(next(folder.glob(f"wandb/offline-run-*/files/{history[5]['train/rollouts.path']}")).read_text())
    rollouts = [row for row in jobs.read_lines(folder / "rollouts.jsonl") if row["step"] == 5]
    for cells, stored in zip(table["data"], rollouts, strict=True):
        row = dict(zip(table["columns"], cells, strict=True))
        row |= {"rewards": {"digits": row.pop("rewards/digits")}, "columns": json.loads(row["columns"]), "details": {}}
        assert row == stored


def test_no_token_is_written_down(embedded):
    written = [embedded[1].encode(), *(path.read_bytes() for path in embedded[0].glob("run/**/*") if path.is_file())]
    assert not any(token.encode() in text for token in TOKENS.values() for text in written)


def test_the_run_listens_on_and_talks_to_loopback_only(embedded):
    assert_loopback_only(embedded[0] / "trace")


def test_the_manuals_ray_job_runs_on_two_nodes_and_trains_the_same(embedded, model_folder, tmp_path):
    manual = (jobs.ROOT / "docs/how-to/run-on-a-cluster.md").read_text().replace("\\\n", "")
    command = shlex.split(re.search(r"^uv run (ray job submit .*?run_grpo\.py)", manual, re.MULTILINE)[1])
    overrides = [*jobs.tiny_job(model_folder(), tmp_path, 2), *SETTINGS, "cluster.num_nodes=2"]
    environment = CLUSTER_ENVIRONMENT | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", environment["PATH"])
        with two_nodes(tmp_path, "--jobs", prefix=traced(tmp_path / "trace")) as cluster:
            command[command.index("--address") + 1] = cluster["url"]
            done = jobs.run(overrides, command, cwd=jobs.ROOT, **environment)
    assert "2 CPU ranks on 2 nodes" in done.stdout and "succeeded" in done.stdout
    for row, expected in zip(outcome(tmp_path / "run")[0], outcome(embedded[0] / "run")[0], strict=False):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert_loopback_only(tmp_path / "trace")


@pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")
def test_megatron_and_vllm_take_turns_and_stay_on_loopback(model_folder, tmp_path):
    (tmp_path / "vllm.yaml").write_text(yaml.safe_dump({"policy": {"generation": vllm.SETTINGS}}))
    overrides = [*jobs.tiny_job(model_folder(head_dim=32), tmp_path, 3), *jobs.FEW_TOKENS]
    overrides += ["--config", str(tmp_path / "vllm.yaml"), "policy.megatron_cfg.enabled=true"]
    done = jobs.run(overrides, [*traced(tmp_path / "trace"), *jobs.SCRIPT], **vllm.ENVIRONMENT)
    assert "megatron" not in done.stderr  # it is quiet, and the driver never imports it
    assert "Traceback" not in done.stdout + done.stderr
    metrics = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [row["train/grad_norm"] > 0 and row["train/token_mult_prob_error"] < 1.001 for row in metrics] == [True] * 3
    assert_loopback_only(tmp_path / "trace")


KILLING_AGENT = """
import signal, pathlib, psutil
from tests.support.openai_agent import with_openai

def solve(base_url, api_key, row):
    reward, flag = with_openai(base_url, api_key, row), pathlib.Path(__file__).with_name("killed")
    if list(flag.parent.glob("run/checkpoints/step_2")) and not flag.exists():
        driver = psutil.Process().parent().parent()
        assert f"env.agent={__file__}:solve" in driver.cmdline()
        flag.write_text(" ".join(str(child.pid) for child in driver.children(recursive=True)))
        driver.kill()
        signal.pause()
    return reward
"""


def test_an_agents_run_stays_on_loopback_and_resumes_after_a_kill_in_mid_episode(tmp_path):
    (tmp_path / "agent.py").write_text(KILLING_AGENT)
    rows = write(tmp_path / "rows.jsonl", [{"prompt": f"task {n}"} for n in range(8)])
    overrides = [f"policy.model_name={tool_model.save_model(tmp_path / 'model')}", f"data.train.data_path={rows}"]
    overrides += [f"logger.log_dir={tmp_path / 'run'}", f"env.agent={tmp_path / 'agent.py'}:solve"]
    overrides += ["grpo={max_num_steps:4,num_prompts_per_step:2,num_generations_per_prompt:3}"]
    overrides += ["checkpointing.save_period=2", "policy.generation.max_new_tokens=8", "cluster.gpus_per_node=0"]
    jobs.run([*overrides, "cluster.runtime=local"], cwd=jobs.ROOT, status=-signal.SIGKILL)  # it resumes on Ray
    started = set(map(int, (tmp_path / "killed").read_text().split()))
    until(lambda: not any(process.pid in started and is_running(process) for process in psutil.process_iter()), 30)

    jobs.run(overrides, [*traced(tmp_path / "trace"), *jobs.SCRIPT], cwd=jobs.ROOT)
    prompts = [sample["prompt"] for sample in jobs.read_lines(tmp_path / "run/rollouts.jsonl")]
    assert sorted(prompts) == [f"task {n}" for n in range(8) for _ in range(3)]
    assert_loopback_only(tmp_path / "trace")


def test_the_wheel_runs_outside_the_checkout_and_one_padded_rank_trains_the_same(embedded, model_folder, tmp_path):
    jobs.run(["build", "-t", "wheel", "-d", str(tmp_path)], [sys.executable, "-m", "hatchling"], cwd=jobs.ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert "nemo-rl = nemo_rl.cli:main" in next(tmp_path.glob("site/*.dist-info/entry_points.txt")).read_text()

    code = "import sys, nemo_rl.cli, nemo_rl.config.compose as c; print(c.CONFIG_DIR); sys.exit(nemo_rl.cli.main())"
    padded = ["policy.sequence_packing.enabled=false", "policy.dynamic_batching.enabled=false"]
    overrides = ["grpo", *jobs.tiny_job(model_folder(), tmp_path, 2), *SETTINGS, *padded, "cluster.runtime=local"]
    installed = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site"), "PYTHONIOENCODING": "ascii"}
    done = jobs.run(overrides, [sys.executable, "-c", code], **installed)
    assert Path(done.stdout.splitlines()[0]).is_relative_to(tmp_path.resolve())
    assert "slower" not in done.stdout + done.stderr  # the wheel has the C files
    assert_same_training(jobs.read_lines(tmp_path / "run" / "metrics.jsonl"), embedded[2])
    jobs.run(["compare", "run"], [sys.executable, "-c", code], **installed)


def test_a_worker_that_runs_out_of_memory_is_one_message_with_the_key_to_lower(
    model_folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(jobs.ROOT))
    assert main(["sft", *sft_job(model_folder(), tmp_path), "policy.optimizer.name=tests.support.faults.Greedy"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Policy rank 0 on node 0 (127.0.0.1) ran out of memory in step" in line
    assert "Lower policy.sequence_packing.train_mb_tokens=2048" in line
