"""`nemo-rl doctor`, and the same faults of a machine as a run meets them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from ray._private import services, utils

from nemo_rl.cli import main
from nemo_rl.cli.doctor import command as doctor
from nemo_rl.cli.doctor import smoke_test
from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.weight_sync.sync import WeightSync
from nemo_rl.nn.device import local_device
from nemo_rl.runtime.ray import shared_memory
from tests.support import jobs, vllm

without_gpus = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine with no GPU")


@pytest.mark.slow
@without_gpus
def test_on_a_cpu_it_checks_what_applies_and_says_why_it_skips_the_rest():
    lines = jobs.run(["doctor"], [str(Path(sys.executable).with_name("nemo-rl"))]).stdout.splitlines()
    verdicts = {
        subject: verdict for verdict, subject in (re.match(r"(\w+) +(.+?): .", line).groups() for line in lines)
    }
    assert [subject for subject in verdicts if verdicts[subject] == "ok"] == [
        "shared memory",
        *(f"kernel {name}" for name in ("rms_norm", "rope", "swiglu", "joined_swiglu", "log_softmax")),
        "attention",
        "matrix product",
        "workers",
        "refit by ipc",
    ]
    assert {"driver", "kernel geglu", "NCCL", "vLLM's sleep and wake", "refit by nccl"} < {*verdicts}


def test_without_a_compiler_the_cpus_kernels_are_skipped_with_a_remedy(tmp_path):
    script = (
        "from nemo_rl.cli.doctor.command import *\n"
        "for finding in (*check_fused_kernels(0), check_attention(0), check_native_product()):\n"
        "    print(finding.verdict, finding.text)"
    )
    environment = {**os.environ, "CC": str(tmp_path / "missing")}  # this process may have loaded the kernels already
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    checked = [line for line in output.splitlines() if "no kernel for it" not in line]
    assert len(checked) == 7
    assert all(re.match(r"skipped .*cannot be run.*gcc.*CC", line) for line in checked)


@pytest.mark.slow
@without_gpus
def test_a_refit_that_sends_no_adapter_is_found(tmp_path, monkeypatch):
    smoke_test.save_tiny_model(str(tmp_path))
    monkeypatch.setattr(WeightSync, "to_generator", lambda *_: None)
    faults = smoke_test.run_smoke_test(str(tmp_path), 0, GenerationConfig(), with_lora=True)
    assert faults["start"] is faults["collective"] is None and "logprobs differ" in faults["refit"]


@pytest.mark.slow
@without_gpus
def test_the_smoke_test_takes_vllm_through_a_sleep_and_two_refits(tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    smoke_test.save_tiny_model(str(tmp_path))
    for name, value in vllm.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    faults = smoke_test.run_smoke_test(str(tmp_path), 0, GenerationConfig(**vllm.SETTINGS))
    assert faults == dict.fromkeys(("start", "collective", "refit", "sleep"))


def test_on_gpus_it_tests_vllm_as_a_default_run_starts_it(monkeypatch):
    runs = []

    def run_smoke_test(folder, gpus, generation, with_lora=False):
        runs.append((generation.vllm_cfg, generation.transport(on_gpus=True), with_lora))
        return dict.fromkeys(("start", "collective", "refit", "sleep"))

    monkeypatch.setattr(doctor, "run_smoke_test", run_smoke_test)
    monkeypatch.setattr(doctor, "find_spec", lambda name: name)
    assert {finding.verdict for finding in doctor._check_workers("model", gpus=2)} == {"ok"}
    for vllm_cfg, _, _ in runs:
        assert vllm_cfg.model_dump(exclude_defaults=True).keys() <= {"refit_transport"}
    assert [case[1:] for case in runs] == [("gloo", False), ("ipc", False), ("nccl", False), ("gloo", True)]


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_gpus_that_torch_cannot_use_are_refused_with_the_driver_that_they_need(old_driver, model_folder, capsys):
    job = ["sft", f"policy.model_name={model_folder()}", "dry_run=true"]
    assert main(job) == 1 and "driver 580 or later" in capsys.readouterr().err
    assert main([*job, "cluster.gpus_per_node=0"]) == 0
    with pytest.raises(UserError, match="8 GPUs, but torch cannot use them"):
        local_device()  # as a worker on another node does


def test_each_failure_has_its_remedy_and_fails_the_command(old_driver, monkeypatch, capsys):
    monkeypatch.setenv("RAY_ADDRESS", "")
    monkeypatch.setattr(shared_memory, "size", lambda: 64 * 2**20)
    monkeypatch.setattr(doctor, "_check_workers", lambda *_: [])
    assert main(["doctor"]) == 1
    shown = capsys.readouterr()
    assert re.search(r"FAILED +driver: .*580.*\nFAILED +shared memory: .*64 MiB.*--ipc=host", shown.out)
    assert "2 of the checks failed" in shown.err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
@pytest.mark.parametrize("memory", [4, 24, 512])
@pytest.mark.parametrize("shared", [1, 2, 8, 16])
def test_shared_memory_fails_exactly_when_ray_would_use_the_disk(monkeypatch, tmp_path, memory, shared):
    monkeypatch.setattr(utils, "estimate_available_memory", lambda: memory * 2**30)
    monkeypatch.setattr(utils, "get_shared_memory_bytes", lambda: shared * 2**30)
    monkeypatch.setattr("ray._common.utils.get_system_memory", lambda: memory * 2**30)
    store = shared_memory.default_store()
    folder, *_ = services.determine_plasma_store_config(store, str(tmp_path))
    assert bool(shared_memory.fault(shared * 2**30, store)) == (folder != "/dev/shm")


def test_the_image_and_the_job_provide_rdma_shared_memory_and_flashinfers_kernels():
    image = (jobs.ROOT / "docker/Dockerfile").read_text()
    assert all(package in image for package in ("libibverbs1", "ibverbs-providers", "librdmacm1"))
    assert re.search(
        r"DEVICE=cpu \S+vllm download-kernels\n(?s:.*)uv sync .*--inexact\n", image
    )  # or the sync would remove them
    cluster = yaml.safe_load((jobs.ROOT / "docker/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    pod = cluster["workerGroupSpecs"][0]["template"]["spec"]
    (container,) = pod["containers"]
    assert "rdma/ib" in container["resources"]["limits"]
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    (mount,) = [entry["name"] for entry in container["volumeMounts"] if entry["mountPath"] == "/dev/shm"]
    assert {"name": mount, "emptyDir": {"medium": "Memory"}} in pod["volumes"]
