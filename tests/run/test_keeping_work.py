"""No failure costs steps that were done, and nothing damaged is trusted."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.base import checksums
from nemo_rl.cli import main
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from nemo_rl.policy.dtensor.worker import DTensorPolicyWorker
from nemo_rl.policy.stored import writer
from nemo_rl.tracking.logger import RunLogger
from tests.support import jobs, local
from tests.support.data import write
from tests.support.outcome import outcome
from tests.support.waiting import until

ROWS = [{"question": f"what is {n}?", "answer": str(n * 7), "tags": {"a": 1, "b": n}} for n in range(8)]
REWARD = """
from pathlib import Path
def score(completion_ids, answer):
    if (Path(__file__).parent / "down").exists():
        raise ConnectionError("the service is down")
    return [sum(ids) / 100 for ids in completion_ids]
"""


@pytest.fixture
def job(model_folder, tmp_path, monkeypatch):
    """Trains in the folder `run`, with the working folder beside it."""
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(REWARD)
    common = [f"policy.model_name={model_folder()}", f"data.train.data_path={write(tmp_path / 'a.jsonl', ROWS)}"]
    common += ["logger.log_dir=run", "data.validation.data_path=a.jsonl", "policy.train_global_batch_size=2"]
    common += ["data.allow_validation_overlap=true"]
    grpo = ["grpo={num_prompts_per_step:1,num_generations_per_prompt:2}", "policy.generation.max_new_tokens=3"]
    grpo += ["env.reward=reward.py:score"]

    def run(command, steps, *overrides, ranks=None):
        settings = [] if command == "sft" else grpo
        length = f"{'sft' if command == 'sft' else 'grpo'}.max_num_steps={steps}"
        return local.run(command, [*common, *settings, length, *overrides], ranks)

    return run


@pytest.fixture
def after_step(monkeypatch):
    """Do something once, when a step has been logged."""
    actions, log = {}, RunLogger.log

    def logged(self, step, *args, **kwargs):
        log(self, step, *args, **kwargs)
        actions.pop(step, lambda: None)()

    monkeypatch.setattr(RunLogger, "log", logged)
    return actions.__setitem__


def saved():
    return sorted(int(path.name[5:]) for path in Path("run/checkpoints").glob("step_*"))


def logged():
    return [row["step"] for row in jobs.read_lines("run/metrics.jsonl")]


def snapshot():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_damage_to_any_file_of_a_checkpoint_is_named_by_resume_and_export(job, two_ranks, capsys):
    job("sft", 1, ranks=two_ranks)
    files = [path for path in Path("run/checkpoints/step_1").rglob("*") if path.is_file()]
    assert {"rank_0.safetensors", "rank_1.safetensors", "values.json", "tokenizer.json"} <= {
        file.name for file in files
    }
    for file in files:
        whole = file.read_bytes()
        middle, count = len(whole) // 2, min(4096, len(whole) // 2)
        zeroed = whole[:middle] + bytes(count) + whole[middle + count :]
        is_record = file.name == "checkpoint.json"
        file.write_bytes(whole.replace(b'"data_position": 2', b'"data_position": 3') if is_record else zeroed)
        before = snapshot()
        with pytest.raises(UserError, match=f"{file.name} is damaged"):
            job("sft", 2, ranks=two_ranks)
        assert main(["export", "run", "out"]) == 1 and f"{file.name} is damaged" in capsys.readouterr().err
        assert snapshot() == before and not Path("out").exists()
        file.write_bytes(whole)
    assert main(["export", "run", "out"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], ["policy.megatron_cfg.enabled=true"]], ids=["dtensor", "megatron"])
def test_the_ranks_check_the_tensors_of_a_large_checkpoint(job, two_ranks, monkeypatch, layout):
    job("sft", 1, *layout, ranks=two_ranks)
    read, of_files = [], checksums.of_files
    monkeypatch.setattr("nemo_rl.checkpoint.folder.MOST_READ_BY_THE_DRIVER", 0)
    monkeypatch.setattr(checksums, "of_files", lambda folder, names: read.extend(names) or of_files(folder, names))
    for file in sorted(Path("run/checkpoints/step_1/state").iterdir()):
        whole = file.read_bytes()
        file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(UserError, match=f"{file.name} is damaged"):
            job("sft", 2, *layout, ranks=two_ranks)
        file.write_bytes(whole)
    job("sft", 2, *layout, ranks=two_ranks)
    assert logged() == [0, 1, 2] and read and not any(name.startswith("state") for name in read)


def test_stray_files_beside_the_tensors_are_passed_over(job):
    job("sft", 1)
    state = Path("run/checkpoints/step_1/state")
    for name in ("rank_0 (copy).safetensors", ".metadata"):
        shutil.copy(state / "rank_0.safetensors", state / name)
    job("sft", 2)
    assert logged() == [0, 1, 2]


def test_a_save_that_fails_in_the_background_leaves_no_gap_in_the_log(job, monkeypatch):
    def write_file(path, *rest, real=writer.write_file):
        if "step_2" in str(path):
            raise OSError("No space left on device")
        real(path, *rest)

    monkeypatch.setattr(writer, "write_file", write_file)
    with pytest.raises(UserError, match="No space left"):
        job("grpo", 4, "checkpointing.save_period=1")
    job("grpo", 4, "checkpointing.save_period=1")
    assert logged() == [0, 1, 2, 3, 4]
    assert {sample["step"] for sample in jobs.read_lines("run/rollouts.jsonl")} == {1, 2, 3, 4}


def half_copy(step, without):
    until(Path("run/checkpoints/step_2").exists)  # a live run saves in the background
    shutil.copytree("run/checkpoints/step_2", f"run/checkpoints/step_{step}", ignore=shutil.ignore_patterns(without))


@pytest.mark.parametrize("without", ["checkpoint.json", "*.safetensors"])
def test_a_half_copied_older_checkpoint_is_a_warning(job, capsys, without):
    job("sft", 2)
    half_copy(1, without)
    assert main(["export", "run", "out"]) == 0
    job("sft", 3)
    assert capsys.readouterr().out.count("Warning: Passing over step_1") >= 2
    assert saved() == [1, 3]


def test_a_half_copied_checkpoint_ends_no_live_run_but_as_the_latest_is_not_passed_over(job, after_step):
    after_step(3, lambda: [half_copy(step, "checkpoint.json") for step in (1, 4, 9)])
    job("sft", 4, "checkpointing.save_period=2")
    assert logged() == [0, 1, 2, 3, 4] and Path("run/checkpoints/step_4/checkpoint.json").exists()
    with pytest.raises(UserError, match="step_9 is not a checkpoint"):
        job("sft", 5)


@pytest.mark.parametrize("gone", ["run/checkpoints", "run/checkpoints/step_2"])
def test_a_run_whose_checkpoints_are_gone_is_not_started_over(job, gone):
    job("sft", 2)
    shutil.rmtree(gone)
    before = snapshot()
    with pytest.raises(UserError, match=r"saved step 2.*To start over, delete run"):
        job("sft", 3)
    assert snapshot() == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "rollouts.jsonl"])
def test_a_blank_or_broken_line_costs_no_other(job, name):
    job("grpo", 3)
    file = Path("run", name)
    first, *rest = lines = file.read_bytes().splitlines()
    file.write_bytes(b"\n".join([first, b"", b'{"step": 1, "tr', b"\0\xff", b"[]", *rest]))
    assert main(["compare", "run"]) == 0
    job("grpo", 4)
    assert file.read_bytes().splitlines()[: len(lines)] == lines and jobs.read_lines(file)[-1]["step"] == 4
    assert Path("run/superseded", name).read_bytes() == b'{"step": 1, "tr\n\0\xff\n[]\n'


needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has /dev/full")


@needs_full_device
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's
def test_a_full_disk_under_the_logs_ends_no_run_and_the_metrics_follow_later(job, after_step, capsys):
    def fill():
        for name in ("metrics.jsonl", "rollouts.jsonl"):
            Path("run", name).rename(name)
            Path("run", name).symlink_to("/dev/full")
        (events,) = Path("run/tensorboard").iterdir()
        Path("link").symlink_to("/dev/full")
        Path("link").replace(events)  # in one step, because the writer's thread would make a missing file anew

    after_step(1, fill)
    after_step(3, lambda: Path("metrics.jsonl").replace("run/metrics.jsonl"))
    job("grpo", 4, "logger.tensorboard_enabled=true", "checkpointing.save_period=2")
    output = capsys.readouterr().out
    assert "Cannot write run/metrics.jsonl" in output and "TensorBoard failed" in output
    assert logged() == [0, 1, 2, 3, 4] and 4 in saved()


@needs_full_device
def test_a_full_disk_under_the_output_ends_no_command():
    with open("/dev/full", "w") as full:
        assert subprocess.run([*jobs.SCRIPT, "--cfg", "job"], stdout=full, stderr=full).returncode == 0


@needs_full_device
@pytest.mark.parametrize("name", ["state/rank_0.safetensors", "huggingface/config.json"])
def test_a_failed_save_names_the_disk_and_the_room_needed(job, monkeypatch, model_folder, name):
    model = f"policy.model_name={model_folder(hidden_size=256, intermediate_size=512)}"
    save = DTensorPolicyWorker.start_save
    job("sft", 1, model)
    size = sum(file.stat().st_size for file in Path("run/checkpoints/step_1").rglob("*")) / 2**20

    def onto_a_full_disk(self, folder, with_optimizer):
        (file := Path(folder).parent / name).parent.mkdir(exist_ok=True)
        file.symlink_to("/dev/full")
        return save(self, folder, with_optimizer)

    monkeypatch.setattr(DTensorPolicyWorker, "start_save", onto_a_full_disk)
    with pytest.raises(
        UserError, match=r"needs about [\d.]+ MiB, and the disk at /\S* has [\d.,]+ .iB free"
    ) as failure:
        job("sft", 2, model)
    assert float(str(failure.value).partition("about ")[2].split()[0]) == pytest.approx(size, rel=0.05)
    assert saved() == [1]


def test_a_reward_service_that_is_down_in_the_last_validation_costs_no_steps(job, monkeypatch, capsys):
    step = DTensorPolicyWorker.step
    monkeypatch.setattr(DTensorPolicyWorker, "step", lambda *args: Path("down").touch() or step(*args))
    job("grpo", 1)
    assert "every reward failed" in capsys.readouterr().out
    last = jobs.read_lines("run/metrics.jsonl")[-1]
    assert saved() == [1] and last["validation/reward_failures"] == 8 and last["validation/accuracy"] == 0


def test_a_reward_service_that_goes_down_between_saves_costs_no_steps(job, after_step):
    job("grpo", 4, "logger.log_dir=unbroken")
    after_step(2, Path("down").touch)
    with pytest.raises(UserError, match="the service is down"):
        job("grpo", 4)
    assert saved() == [2]
    Path("down").unlink()
    job("grpo", 4)
    assert outcome(Path("run")) == outcome(Path("unbroken"))


@pytest.mark.parametrize("save_period", [2, 10])
def test_a_validation_that_fails_costs_no_steps(job, monkeypatch, save_period):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(DTensorPolicyWorker, "forward", lambda *_: 1 / 0)
        job("sft", 3, "sft={val_at_start:false,val_period:2}", f"checkpointing.save_period={save_period}")
    assert (saved(), logged()) == ([2], [1, 2])
    job("sft", 3)
    assert logged() == [1, 2, 3] and not Path("run/superseded").exists()


def test_eval_counts_a_failed_reward_and_goes_on(job, capsys):
    Path("reward.py").write_text("def score(answer):\n    return [1 / int(text) > 0 for text in answer]")
    write(Path("b.jsonl"), [*ROWS[1:2] * 64, ROWS[0]])
    job("eval", 1, "data.validation.data_path=b.jsonl")
    output = capsys.readouterr().out
    assert f"accuracy  {64 / 65:.4f}" in output and "3 rewards failed" in output and "ZeroDivisionError" in output


@pytest.mark.parametrize("command", ["sft", "grpo"])
def test_after_a_divergence_the_same_command_goes_on_from_before_it_at_another_rate(job, command):
    keys = ["checkpointing={save_period:1,keep_top_k:0}", f"{command}.val_period=0", "policy.optimizer.name=SGD"]
    job(command, 2, *keys)
    with pytest.raises(UserError, match=r"not finite.*goes on from \S+step_2\."):
        job(command, 9, *keys, "policy.optimizer.kwargs.lr=1e38", "policy.max_grad_norm=null")
    assert saved() == [2]
    more = ["loss_fn={reference_policy_kl_penalty:0.1,ratio_clip_max:0.3}"] * (command == "grpo")
    job(command, 4, *keys, "policy.optimizer.kwargs.lr=1e-3", "policy.max_grad_norm=0.5", *more)
    rows = jobs.read_lines("run/metrics.jsonl")
    assert [(row["train/lr"], row["train/skipped_updates"]) for row in rows] == [(2e-5, 0)] * 2 + [(1e-3, 0)] * 2
    changes = {row["what"]: (row["step"], row["was"], row["now"]) for row in jobs.read_lines("run/events.jsonl")}
    assert changes["policy.optimizer.kwargs.lr"] == (3, 2e-5, 1e-3) and len(changes) == 2 + 2 * len(more)


@pytest.mark.parametrize(("step", "kept"), [(4, [3]), (1, [])])
def test_a_checkpoint_stays_until_a_later_one_has_given_a_finite_gradient(job, monkeypatch, step, kept):
    keys, calls, take = ["checkpointing={save_period:1,keep_top_k:0}", "sft.val_period=0"], [], DTensorPolicyWorker.step

    def blowing_up(self, *rates):
        calls.append(result := take(self, *rates))
        next(self.packed_model.parameters()).data.mul_(float("inf") if len(calls) == step else 1)
        return result

    with monkeypatch.context() as patch, pytest.raises(UserError, match="not finite"):
        patch.setattr(DTensorPolicyWorker, "step", blowing_up)
        job("sft", 9, *keys)
    assert saved() == kept
    job("sft", 5, *keys)
    assert [row["train/skipped_updates"] for row in jobs.read_lines("run/metrics.jsonl")] == [0] * 5


def test_the_same_rows_with_their_keys_in_another_order_resume(job):
    job("sft", 1)
    write(Path("a.jsonl"), json.loads(json.dumps(ROWS), object_pairs_hook=lambda pairs: dict(pairs[::-1])))
    job("sft", 2)
    assert logged() == [0, 1, 2]


@pytest.mark.slow
def test_a_reward_that_always_hangs_is_named_and_soon_ends_the_run(job, capsys):
    Path("reward.py").write_text(
        "import time\ndef score():\n    print(file=open('calls', 'a'), flush=True)\n    time.sleep(99)"
    )
    with pytest.raises(UserError, match=r"reward\.py:score hangs"):
        job("grpo", 1, "env={timeout_seconds:0.5,num_workers:1}", local.WITH_REWARD_PROCESSES)
    assert "Warning: env.reward=reward.py:score did not return" in capsys.readouterr().out
    assert len(Path("calls").read_text()) == 4


@pytest.mark.parametrize("length", ["sft.max_num_steps=100000000000000000000", "sft.max_num_steps=1e20"])
def test_a_run_too_long_to_count_is_refused(job, length):
    with pytest.raises(UserError, match="max_num_steps"):
        job("sft", 1, length)


def test_a_huge_time_out_works_and_a_huge_reward_is_a_counted_failure(job):
    Path("reward.py").write_text("def score():\n    return [10**400, 1e300, 1, 2]")
    job(
        "grpo",
        1,
        local.WITH_REWARD_PROCESSES,
        "env.timeout_seconds=1e7",
        "grpo={num_generations_per_prompt:4,val_period:0}",
    )
    (row,) = jobs.read_lines("run/metrics.jsonl")
    assert (row["train/reward_failures"], row["train/reward"], row["train/skipped_updates"]) == (2, 0.75, 0)


def test_an_escape_character_in_a_name_is_printed_as_text(job, capsys):
    name, rows = "a\x1b[2J", [*ROWS, {"question": "q", "answer": ""}]
    keys = [f"data.train.data_path='{write(Path(name + '.jsonl'), rows)}'", f"logger.log_dir='{name}'"]
    for steps in (1, 2, 2):
        job("sft", steps, *keys)
    assert main(["export", name, name + "out"]) == main(["compare", name, "--out", name + ".html"]) == 0
    output = "".join(capsys.readouterr())
    assert "a\\x1b[2J.jsonl" in output and "\x1b[2J" not in output


def test_a_runs_config_loads_back_with_its_text(job):
    keys = [r"data.system_prompt='\${x}'", "logger.wandb={name:'1e5',group:'2024_12_01'}"]
    job("sft", 1, *keys)
    loaded = compose(SFTJob, [], "run/config.yaml")
    assert (loaded.data.system_prompt, loaded.logger.wandb.name, loaded.logger.wandb.group) == (
        "${x}",
        "1e5",
        "2024_12_01",
    )
    assert loaded.resolved() == json.loads(Path("run/checkpoints/step_1/checkpoint.json").read_text())["config"]
    job("sft", 2, *keys)
    assert logged() == [0, 1, 2]


def test_a_slow_divergence_leaves_a_checkpoint_from_before_the_loss_grew(job):
    keys = ["checkpointing={save_period:2,keep_top_k:0}", "sft.val_period=0", "policy.max_grad_norm=null"]
    keys += ["policy.optimizer.kwargs={lr:3.0,weight_decay:3.0}", "policy.scheduler.warmup_steps=60"]
    with pytest.raises(UserError, match="not finite") as failure:
        job("sft", 200, *keys)
    losses, (step,) = [row["train/loss"] for row in jobs.read_lines("run/metrics.jsonl")], saved()
    assert f"step_{step}." in str(failure.value) and losses[step] < 3 * losses[0]
    assert sum(100 < (loss or 0) < float("inf") for loss in losses) > 4


def test_a_validation_whose_rewards_mostly_failed_is_warned_of_and_outranks_no_whole_one(job, capsys):
    Path("reward.py").write_text(
        "def score(answer, trainer_state):\n"
        "    return [1 / (answer[0] == '7') if trainer_state.global_step == 2 else 0.5] * len(answer)"
    )
    write(Path("b.jsonl"), ROWS[1:2])
    job("grpo", 4, "grpo.val_period=1", "checkpointing.save_period=1", "data.train.data_path=b.jsonl")
    assert "validation of step 2, 7 of 8 rewards failed" in capsys.readouterr().out and saved() == [4]


@pytest.mark.parametrize("name", ["config.yaml", "run.json"])
def test_a_damaged_file_of_the_runs_folder_is_named_with_a_way_to_resume(job, name):
    job("sft", 1)
    Path("run", name).write_bytes(bytes(20))
    with pytest.raises(UserError, match=f"{name} is missing or damaged"):
        job("sft", 2)
    job("sft", 2, "logger.log_dir=new", "checkpointing.checkpoint_dir=run/checkpoints")
    assert [row["step"] for row in jobs.read_lines("new/metrics.jsonl")] == [2]
