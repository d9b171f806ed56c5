"""Real signals, to real Ray actors and to the driver."""

import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.api import run_job
from nemo_rl.client.pool import WorkerPool
from nemo_rl.config.compose import compose
from nemo_rl.errors import Stopped, UserError, WorkerLost
from nemo_rl.runtime.ray import group
from nemo_rl.tracking.logger import RunLogger
from tests.support import faults, jobs, local
from tests.support.outcome import outcome


def faulty(armed, monkeypatch, *names):
    armed.mkdir()
    for name in names:
        (armed / name).touch()
    monkeypatch.setenv("PYTHONPATH", str(jobs.ROOT))
    monkeypatch.setattr(group, "ANSWER_SECONDS", 2)

    start = WorkerPool.start

    def start_faulty(pool, models, engines):
        worker, engine = models["policy"], engines["policy"]
        worker = SimpleNamespace(make=partial(faults.build, worker.make, armed, "policy"), memory_advice="")
        engine = replace(engine, make=partial(faults.build, engine.make, armed, "generator"))
        return start(pool, {"policy": worker}, {"policy": engine})

    monkeypatch.setattr(WorkerPool, "start", start_faulty)


@pytest.mark.slow
def test_an_asynchronous_run_that_loses_workers_trains_on_each_prompt_once(model_folder, tmp_path, capsys, monkeypatch):
    names = "generator.generate.5.SIGKILL", "generator.load_weights.2.SIGKILL", "policy.step.6.SIGKILL"
    faulty(armed := tmp_path / "faults", monkeypatch, *names)
    settings = ["recipe=async", "checkpointing.save_period=2", "grpo.val_period=0", "data.shuffle=false"]
    settings += ["policy.generation={max_new_tokens:20,batch_size:32}"]
    run_job(compose(GRPOJob, [*jobs.tiny_job(model_folder(), tmp_path, 8), *settings]))
    output, (metrics, samples, _) = capsys.readouterr().out, outcome(tmp_path / "run")
    assert not list(armed.iterdir())
    assert all(text in output for text in ("died in generate", "died in refit", "Restarting from step 4"))
    assert list(Counter(sample["row"] for sample in samples).values()) == [8] * 32
    assert len(metrics) == 8 and max(row["train/trajectory_age_max"] for row in metrics) in (1, 2)


@pytest.mark.slow
def test_a_run_that_loses_workers_in_each_phase_ends_as_an_unbroken_one(model_folder, tmp_path, capsys, monkeypatch):
    # In this order: the first generator, the second, and the first policy, after the checkpoint of step 2.
    names = "generator.generate.2.SIGKILL", "generator.load_weights.3.SIGSTOP", "policy.step.4.SIGKILL"
    faulty(armed := tmp_path / "faults", monkeypatch, *names)
    settings = ["checkpointing.save_period=2", "grpo.val_period=0"]
    broken = [*jobs.tiny_job(model_folder(), tmp_path / "broken", 5), *settings, "cluster.call_timeout_seconds=15"]
    run_job(compose(GRPOJob, broken))
    output = capsys.readouterr().out
    assert not list(armed.iterdir())
    assert "Generator rank 0 on node 0 (127.0.0.1) died in generate" in output
    assert "stalled in refit: after cluster.call_timeout_seconds=15, its process does not answer" in output
    assert "Policy rank 0 on node 0 (127.0.0.1) died in step" in output and "Restarting from step 2 (1 of 3)" in output

    monkeypatch.undo()
    local.run("grpo", [*jobs.tiny_job(model_folder(), tmp_path / "unbroken", 5), *settings])
    assert outcome(tmp_path / "broken/run") == outcome(tmp_path / "unbroken/run")


@pytest.mark.parametrize(("settings", "starts"), [("cluster.max_restarts=2", 3), ("checkpointing.enabled=false", 1)])
def test_restarts_are_bounded(model_folder, tmp_path, settings, starts):
    tried = []

    class Dying(local.Runtime):
        def start_model(self, name, spec, build=True):
            tried.append(None)
            raise WorkerLost("Policy rank 3 died.", "policy", 3)

    with Dying().installed(), pytest.raises(UserError, match="Policy rank 3 died"):
        run_job(compose(GRPOJob, [*jobs.tiny_job(model_folder(), tmp_path, 5), settings]))
    assert len(tried) == starts


@pytest.mark.parametrize(
    ("number", "settings", "step", "status"),
    [(signal.SIGTERM, [], 2, 143), (None, ["checkpointing.stop_after_minutes=1e-6"], 1, 0)],
)
def test_sigterm_or_the_deadline_saves_and_the_run_goes_on_from_there(
    model_folder, tmp_path, monkeypatch, number, settings, step, status
):
    def log(self, step, *args, original=RunLogger.log, **kwargs):
        original(self, step, *args, **kwargs)
        for _ in range(2 if number and step == 2 and "broken" in self.folder.path.parts else 0):
            os.kill(os.getpid(), number)  # a scheduler may repeat it

    monkeypatch.setattr(RunLogger, "log", log)
    job = {name: jobs.tiny_job(model_folder(), tmp_path / name, 4) for name in ("broken", "whole")}
    with pytest.raises(Stopped, match=f"Step {step} is saved") as stop:
        local.run("grpo", [*job["broken"], *settings])
    assert stop.value.status == status
    assert [path.name for path in (tmp_path / "broken/run/checkpoints").glob("step_*")] == [f"step_{step}"]
    monkeypatch.undo()
    for overrides in job.values():
        local.run("grpo", overrides)
    assert outcome(tmp_path / "broken/run") == outcome(tmp_path / "whole/run")


def test_a_second_ctrl_c_exits_at_once():
    code = "import time; from nemo_rl.run.stopping import StopRequest\n"
    code += "with StopRequest(None, True).listening(): print(flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert b"Saving after this step" in process.stdout.readline() + process.stdout.readline()
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
