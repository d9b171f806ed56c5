"""Whole runs through the command line, on real Ray and real W&B."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from nemo_rl.cli import main
from tests.support import jobs, local
from tests.support.cluster import CLUSTER_ENVIRONMENT

STEPS = 12
SETTINGS = ["loss_fn.reference_policy_kl_penalty=0.01", "policy.train_global_batch_size=16"]
CALLS = "connect,bind,sendto,sendmsg,sendmmsg"


def can_trace():
    return shutil.which("strace") and subprocess.run(["strace", "--seccomp-bpf", "-fe", CALLS, "true"]).returncode == 0


@pytest.fixture(scope="module")
def embedded(model_folder, tmp_path_factory):
    """A run on two ranks, under strace where there is one."""
    folder = tmp_path_factory.mktemp("embedded")
    trace = ["strace", "--seccomp-bpf", "-fe", CALLS, "-o", str(folder / "trace")] if can_trace() else []
    overrides = [*SETTINGS, "cluster.cpu_workers=2", "logger.wandb_enabled=true", "logger.wandb.tags=[tiny]"]
    done = jobs.run([*jobs.tiny_job(model_folder(), folder, STEPS), *overrides], [*trace, *jobs.SCRIPT])
    return folder, done.stdout, jobs.read_lines(folder / "run" / "metrics.jsonl")


def sft_job(model, folder):
    settings = ["sft.max_num_steps=40", "policy.optimizer.kwargs.lr=3e-3", "checkpointing.save_period=2"]
    return [f"policy.model_name={model}", f"logger.log_dir={folder}", "cluster.gpus_per_node=0", *settings]


@pytest.fixture(scope="module")
def fine_tuned(model_folder, tmp_path_factory):
    """SFT on two ranks that is killed once it has a checkpoint, and then run again on one."""
    folder = tmp_path_factory.mktemp("sft")
    command = [*jobs.SFT_SCRIPT, *sft_job(model_folder(), folder), "cluster.cpu_workers=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("Step 5/"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    output = jobs.run(sft_job(model_folder(), folder), jobs.SFT_SCRIPT).stdout
    return folder, jobs.read_lines(folder / "metrics.jsonl"), output


def test_killed_sft_resumes_at_another_rank_count_as_if_unbroken(fine_tuned, model_folder, tmp_path):
    _, metrics, output = fine_tuned
    assert re.search(r"Resuming from .*step_\d+", output)
    assert re.search(r"Validation loss: [\d.]+ at step 0 → [\d.]+ at step 40", output)
    assert metrics[-1]["validation/val_loss"] < metrics[0]["validation/val_loss"] / 2
    local.run("sft", sft_job(model_folder(), tmp_path))
    unbroken = jobs.read_lines(tmp_path / "metrics.jsonl")
    for name in ("step", "train/loss", "train/grad_norm", "validation/val_loss"):
        assert [row.get(name, 0) for row in metrics] == pytest.approx([row.get(name, 0) for row in unbroken], rel=1e-3)


def test_an_export_is_evaluated_as_the_run_validated_it(embedded, tmp_path):
    folder, _, metrics = embedded
    assert main(["export", str(folder / "run"), str(tmp_path / "model")]) == 0
    output = jobs.run(["eval", *jobs.tiny_job(tmp_path / "model", tmp_path, 1)], jobs.COMMAND).stdout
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
    manual = (jobs.ROOT / "docs" / "runs.md").read_text()
    assert {*embedded[2][-1], *fine_tuned[1][-1], "train/moe_aux_loss"} == {
        "step",
        *re.findall(r"^\| `(\w+/[\w/]*\w)`", manual, re.MULTILINE),
    }


def test_the_user_sees_progress_rollouts_and_a_summary(embedded):
    folder, output, _ = embedded
    assert re.search(rf"Step {STEPS}/{STEPS} +reward [\d.]+ .* tokens/s", output)
    assert re.search(r"\[reward [\d.]+\] What is \d+ \+ \d+\? →", output)
    assert re.search(rf"Validation accuracy: [\d.]+% at step 0 → [\d.]+% at step {STEPS}", output)
    assert yaml.safe_load((folder / "run" / "config.yaml").read_text())["cluster"]["cpu_workers"] == 2
    assert len(jobs.read_lines(folder / "run" / "rollouts.jsonl")) == 32 * STEPS


def wandb_records(path):
    """The file is a LevelDB log: a 7-byte header, then fragments within blocks of 32 KiB."""
    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_the_config_and_the_same_metrics(embedded):
    folder, _, metrics = embedded
    (path,) = (folder / "run" / "wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert (run.project, list(run.tags), config["grpo"]["max_num_steps"]) == ("nemo-rl", ["tiny"], STEPS)
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    for logged, row in zip(history, metrics, strict=True):
        assert {name: logged["_step" if name == "step" else name] for name in row} == pytest.approx(row)


def test_the_run_listens_on_and_talks_to_loopback_only(embedded):
    if not (trace := embedded[0] / "trace").exists():
        pytest.skip("needs strace")
    calls = [line for line in trace.read_text().splitlines() if "sa_family=AF_INET" in line]
    assert any("bind(" in line for line in calls)
    assert [
        line for line in calls if not re.search(r'"(::ffff:)?127\.0\.0\.1"|"::1"', line) or "htons(53)" in line
    ] == []


@pytest.fixture
def two_nodes(tmp_path):
    """The address of a cluster of two nodes on loopback."""
    address_file = tmp_path / "address"
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.support.cluster", str(address_file)], cwd=jobs.ROOT, stdin=subprocess.PIPE
    )
    try:
        deadline = time.monotonic() + 120
        while not address_file.exists():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        yield address_file.read_text()
    finally:
        process.communicate(timeout=60)  # closing its input ends it


def test_a_run_joins_a_cluster_and_trains_the_same(embedded, model_folder, two_nodes, tmp_path):
    overrides = [*jobs.tiny_job(model_folder(), tmp_path, 2), *SETTINGS, "cluster.num_nodes=2"]
    done = jobs.run(overrides, RAY_ADDRESS=two_nodes, PYTHONIOENCODING="ascii", **CLUSTER_ENVIRONMENT)
    assert "2 CPU ranks on 2 nodes" in done.stdout
    assert_same_training(jobs.read_lines(tmp_path / "run" / "metrics.jsonl"), embedded[2])


def test_megatron_on_a_pipeline_trains_the_same(embedded, model_folder, tmp_path):
    megatron = "policy.megatron_cfg={enabled:true,pipeline_model_parallel_size:2}"
    done = jobs.run([*jobs.tiny_job(model_folder(), tmp_path, 2), *SETTINGS, megatron])
    assert "2 CPU ranks" in done.stdout
    assert "megatron" not in done.stderr  # it is quiet, and the driver never imports it
    assert_same_training(jobs.read_lines(tmp_path / "run" / "metrics.jsonl"), embedded[2])


def test_the_wheel_runs_outside_the_checkout_and_one_padded_rank_trains_the_same(embedded, model_folder, tmp_path):
    jobs.run(["build", "-t", "wheel", "-d", str(tmp_path)], [sys.executable, "-m", "hatchling"], cwd=jobs.ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert "nemo-rl = nemo_rl.cli:main" in next(tmp_path.glob("site/*.dist-info/entry_points.txt")).read_text()

    code = "import sys, nemo_rl.cli, nemo_rl.compose as c; print(c.CONFIG_DIR); sys.exit(nemo_rl.cli.main())"
    padded = ["policy.sequence_packing.enabled=false", "policy.dynamic_batching.enabled=false"]
    overrides = ["grpo", *jobs.tiny_job(model_folder(), tmp_path, 2), *SETTINGS, *padded]
    done = jobs.run(overrides, [sys.executable, "-c", code], cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert Path(done.stdout.splitlines()[0]).is_relative_to(tmp_path.resolve())
    assert_same_training(jobs.read_lines(tmp_path / "run" / "metrics.jsonl"), embedded[2])


def test_a_mistake_found_in_a_worker_is_one_message_too(model_folder, tmp_path):
    shutil.copytree(model_folder(), tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_bytes(b"cut short")
    done = jobs.run([*jobs.tiny_job(tmp_path / "model", tmp_path, 1), "cluster.cpu_workers=2"], status=1)
    assert "Error: Cannot load the weights" in done.stderr
    assert "Traceback" not in done.stderr
