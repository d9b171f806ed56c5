"""Nothing that a run stores can run code, and a save goes on beside the training."""

import io
import json
import os
import pickle
import shutil
import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import uuid4
from zoneinfo import ZoneInfo

import pandas
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from nemo_rl.base import plain_json
from nemo_rl.cli import main
from nemo_rl.errors import UserError
from nemo_rl.nn import memory
from nemo_rl.policy.stored import writer
from nemo_rl.policy.stored.reader import StoredState
from nemo_rl.tracking.logger import RunLogger
from tests.support import jobs, local, oracle
from tests.support.layouts import as_overrides, parse
from tests.support.outcome import outcome

FIRST_RELEASE = jobs.ROOT / "tests/releases/9a27119"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("grpo", ["recipe=async", "checkpointing={save_period:1,keep_top_k:null}"]),
        ("dpo", ["dpo={max_num_steps:1,val_period:0}", "policy.megatron_cfg.enabled=true"]),
    ],
)
def test_every_file_of_a_run_and_its_cache_is_text_or_safetensors(model_folder, processes, tmp_path, command, extra):
    job = jobs.tiny_job(model_folder(), tmp_path, 2)[: None if command == "grpo" else 2]
    local.run(command, [*job, *extra, f"data.cache_dir={tmp_path / 'cache'}"], processes(1))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {".tokens", ".safetensors", ".json"} <= {path.suffix for path in files}
    for path in files:
        if path.suffix == ".safetensors":
            assert safe_open(path, "pt").keys()
        elif path.suffix != ".tokens":
            path.read_bytes().decode()
        else:
            assert b"nemo_rl" not in path.read_bytes() and not path.read_bytes().startswith(pickle.PROTO)


def test_values_come_back_from_json_as_they_were():
    moment = datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    values = [None, True, 10**30, float("inf"), "\ud800", b"\xff", (1, (2,)), {1: {"\0": 2}, "a": [()]}, uuid4()]
    values += [moment, moment.astimezone(UTC), moment.replace(tzinfo=None, fold=0), date.min, time(1, 2, 3, 4)]
    values += [timedelta(-1, 2, 3), Decimal("1.10"), pandas.Timestamp(10**18 + 1), pandas.Timedelta(10**9 + 1)]
    values += [pandas.Timestamp(10**18 + 1, tz="Asia/Tokyo")]
    assert repr(plain_json.loads(plain_json.dumps(values))) == repr(values)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["the index", "a tensor", "a setting"])
def test_a_format_1_checkpoint_that_names_another_class_is_refused(tmp_path, monkeypatch, capsys, place):
    monkeypatch.chdir(shutil.copytree(FIRST_RELEASE, tmp_path / "copy"))
    step, trap = Path("dtensor_sft/checkpoints/step_2"), MakesAFolder(tmp_path / "ran")
    index = pickle.loads((step / "state/.metadata").read_bytes())
    if place == "the index":
        index.planner_data = trap
    else:
        prefix = "model/" if place == "a tensor" else "optimizer_group/lr"
        entry = next(location for key, location in index.storage_data.items() if key.fqn.startswith(prefix))
        torch.save(trap, content := io.BytesIO())
        entry.relative_path, entry.offset, entry.length = (
            "trap",
            0,
            (step / "state/trap").write_bytes(content.getvalue()),
        )
    record = json.loads((step / "checkpoint.json").read_text())
    record["files"]["state/.metadata"] = (step / "state/.metadata").write_bytes(pickle.dumps(index))
    (step / "checkpoint.json").write_text(json.dumps(record))

    command, *overrides = json.loads(Path("runs.json").read_text())["dtensor_sft"]["resume"]
    with pytest.raises(UserError, match=r"Cannot read the checkpoint.*(mkdir|more than plain)"):
        local.run(command, overrides)
    assert main(["export", "dtensor_sft", "out"]) == 1 and "Cannot read the checkpoint" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists() and not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "layout"),
    [("qwen3_moe", "megatron ep2 dp2"), ("qwen3_5_text", "megatron tp2 dp2"), ("qwen3_moe", "dtensor dp4")],
)
def test_each_value_is_stored_once_where_its_name_says(model_folder, processes, tmp_path, architecture, layout):
    """At a rate of 0 the weights stay the model's. The parts are joined as docs/reference/checkpoints.md says."""
    size, settings = parse(layout, **{"dtensor_cfg": {"dp_shard_size": 2}} if "dtensor" in layout else {})
    job = [f"policy.model_name={model_folder(architecture)}", f"logger.log_dir={tmp_path}", *as_overrides(settings)]
    local.run("sft", [*job, "sft={max_num_steps:1,val_period:0}", "policy.optimizer.kwargs.lr=0"], processes(size))
    joined, counts = {}, {}
    for file in (tmp_path / "checkpoints/step_1/state").glob("*.safetensors"):
        shapes = json.loads(safe_open(file, "pt").metadata()["shapes"])
        for name, part in load_file(file).items():
            key, starts = name.split("@")
            box = tuple(slice(int(at), int(at) + size) for at, size in zip(starts.split(","), part.shape, strict=False))
            joined.setdefault(key, torch.zeros(shapes[key]))[box] = part
            counts.setdefault(key, torch.zeros(shapes[key]))[box] += 1
    for name, weight in oracle.load(model_folder(architecture)).named_parameters():
        assert joined[f"model/{name}"].equal(weight) and joined[f"optimizer/{name}/step"] == 1
        assert joined[f"optimizer/{name}/exp_avg"].shape == weight.shape
    assert all((count == 1).all() for count in counts.values())


def test_a_missing_part_is_named(model_folder, two_ranks, tmp_path):
    job = [f"policy.model_name={model_folder()}", f"logger.log_dir={tmp_path}", "sft={max_num_steps:1,val_period:0}"]
    local.run("sft", job, two_ranks)
    (state := tmp_path / "checkpoints/step_1/state").joinpath("rank_1.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks a part of model/model\.norm\.weight"):
        StoredState(state).whole("model/model.norm.weight")


def test_training_goes_on_during_a_save_which_holds_its_own_step(model_folder, tmp_path, monkeypatch):
    def job(name, steps):
        return [*jobs.tiny_job(model_folder(), tmp_path / name, steps), "grpo.val_period=0"]

    def write_late(*arguments):
        assert later.wait(60)
        write_file(*arguments)

    def log(self, step, *args, real_log=RunLogger.log, **kwargs):
        real_log(self, step, *args, **kwargs)
        if step == 3:
            seen.extend(path.name for path in (self.folder.path / "checkpoints").glob("*step*"))
            later.set()

    local.run("grpo", job("short", 2))
    later, seen, write_file = threading.Event(), [], writer.write_file
    monkeypatch.setattr(writer, "write_file", write_late)
    monkeypatch.setattr(RunLogger, "log", log)
    local.run("grpo", [*job("long", 4), "checkpointing={save_period:2,keep_top_k:null}"])
    assert seen == [".step_2.partial"]
    short, long = (tmp_path / name / "run/checkpoints/step_2/state/rank_0.safetensors" for name in ("short", "long"))
    assert short.read_bytes() == long.read_bytes()


def test_without_room_for_a_copy_a_save_is_written_at_once_and_is_the_same(model_folder, tmp_path, monkeypatch):
    local.run("grpo", [*jobs.tiny_job(model_folder(), tmp_path / "room", 2), "checkpointing.save_period=1"])
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 0)
    monkeypatch.setattr(writer, "_spare", [])
    monkeypatch.delattr(writer, "_copied")
    local.run("grpo", [*jobs.tiny_job(model_folder(), tmp_path / "none", 2), "checkpointing.save_period=1"])
    assert outcome(tmp_path / "room/run") == outcome(tmp_path / "none/run")


def test_a_containers_limit_bounds_the_memory_that_counts_as_free(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 600\nfile 300\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.host_bytes() == (1000, 300)
    (tmp_path / "memory.max").write_text("max\n")
    assert min(memory.host_bytes()) > 2**20


@pytest.mark.parametrize("size", ["0", "abc", "-1GB"])
def test_a_bad_shard_size_is_refused_with_an_example(capsys, size):
    with pytest.raises(SystemExit):
        main(["export", "run", "out", f"--max-shard-size={size}"])
    assert "such as 2GB" in capsys.readouterr().err


def test_an_export_in_small_shards_loads_as_the_same_model(model_folder, tmp_path):
    job = [f"policy.model_name={model_folder('qwen3_moe')}", f"logger.log_dir={tmp_path / 'run'}"]
    local.run("sft", [*job, "sft={max_num_steps:1,val_period:0}"])
    for name, size in {"one": "1GB", "many": "8KiB"}.items():
        assert main(["export", str(tmp_path / "run"), str(tmp_path / name), "--max-shard-size", size]) == 0
    shards = [load_file(file) for file in (tmp_path / "many").glob("*.safetensors")]
    assert len(shards) > 5 and all(sum(tensor.nbytes for tensor in shard.values()) <= 8192 for shard in shards)
    unsharded, sharded = (oracle.load(tmp_path / name).state_dict() for name in ("one", "many"))
    torch.testing.assert_close(unsharded, sharded, rtol=0, atol=0)
