"""A run or a checkpoint in the place of a model."""

import errno
import gc
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml

import nemo_rl
from nemo_rl.checkpoint import export as exporting
from nemo_rl.checkpoint.model_finder import ModelFinder
from nemo_rl.cli import main
from nemo_rl.errors import UserError
from tests.releases import surface
from tests.releases.test_releases import RUNS
from tests.support import forked, jobs, local, tiny

LORA = "policy.lora.enabled=true"
SHORT = "policy.generation.max_new_tokens=4"
DIGITS = f"env.reward={jobs.ROOT / 'tests/support/rewards.py'}:digits"


def train(command, model, folder, *overrides, steps=1, ranks=None):
    """Returns what the run has logged, without its timings."""
    size = SHORT if command in ("grpo", "distillation") else "policy.train_global_batch_size=2"
    settings = [f"{command}={{max_num_steps:{steps},val_period:0}}", "policy.optimizer.kwargs.lr=1e-2", size]
    local.run(command, [f"policy.model_name={model}", f"logger.log_dir={folder}", *settings, *overrides], ranks)
    return [
        {name: value for name, value in row.items() if not name.startswith(("timing", "performance"))}
        for row in jobs.read_lines(f"{folder}/metrics.jsonl")
    ]


def export(*arguments):
    assert main(["export", *map(str, arguments)]) == 0
    return arguments[1]


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def find(name, **settings):
    return ModelFinder(**settings).find("policy.model_name", str(name))


def cached(run="sft"):
    return sorted(path.name.partition("-")[0] for path in Path(run).glob("checkpoints/converted_models/step_*"))


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("first_stage")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train("sft", model_folder(), "sft")
        export("sft", "exported")
    return folder


@pytest.fixture
def train_further(first_stage, model_folder, tmp_path, monkeypatch):
    """The working folder has the run `sft` of one step, and its export. The function goes on, and prunes that step."""
    monkeypatch.chdir(shutil.copytree(first_stage, tmp_path / "work"))

    def go_on(steps=2):
        train("sft", model_folder(), "sft", steps=steps)
        assert not Path("sft/checkpoints/step_1").exists()
        gc.collect()

    return go_on


def test_three_stages_equal_those_through_exports(train_further, capsys):
    assert train("dpo", "sft", "dpo", LORA) == train("dpo", "exported", "dpo_2", LORA)
    assert "policy.model_name=sft is step 1" in capsys.readouterr().out
    assert train("grpo", "dpo/checkpoints", "grpo", DIGITS) == train("grpo", export("dpo_2", "out"), "grpo_2", DIGITS)
    assert weights(export("grpo", "a")) == weights(export("grpo_2", "b")) != weights("out")
    assert yaml.safe_load(Path("dpo/config.yaml").read_text())["policy"]["model_name"] == "sft"
    settings = ["cluster.runtime=local", DIGITS, SHORT, "grpo.max_val_samples=4"]
    direct, exported = (nemo_rl.evaluate([f"policy.model_name={name}", *settings]) for name in ("grpo", "a"))
    assert direct == exported


@pytest.mark.slow
def test_the_megatron_worker_hands_on_and_takes_over(train_further, processes):
    megatron = ["policy.megatron_cfg.enabled=true"]
    direct = train("sft", "sft", "second", *megatron, ranks=processes(1))
    assert direct == train("sft", "exported", "second_2", *megatron, ranks=processes(1))
    assert weights(find("second")) == weights(export("second_2", "out"))


def test_a_later_stage_keeps_its_start_whatever_becomes_of_the_first(train_further, tmp_path, monkeypatch, capsys):
    unbroken = train("dpo", "exported", "unbroken", LORA, "policy.scheduler.name=constant", steps=3)
    settings = [LORA, "policy.scheduler.name=constant", "policy.tokenizer.name=sft/checkpoints"]
    train("dpo", "sft", "dpo", *settings)
    train_further()
    find("sft")
    assert cached() == ["step_2"]
    train("dpo", "sft", "dpo", *settings, steps=2)
    assert "is step 1, as when this run began" in capsys.readouterr().out

    expected = weights(export("unbroken", "expected"))
    (tmp_path / "elsewhere").mkdir()
    shutil.move("dpo", tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "work")
    export("dpo", "before_resuming")
    assert train("dpo", "sft", "dpo", *settings, steps=3) == unbroken
    assert weights(export("dpo", "out")) == weights(find("dpo")) == expected
    base = json.loads(Path(export("dpo", "adapter", "--adapter"), "adapter_config.json").read_text())
    assert Path(base["base_model_name_or_path"], "model.safetensors").exists()


def test_a_runs_stored_config_evaluates_the_model_that_it_began_with(train_further):
    train("grpo", "sft", "grpo", DIGITS, "grpo.max_val_samples=4")
    shutil.rmtree("sft")
    settings = ["cluster.runtime=local", DIGITS, SHORT, "grpo.max_val_samples=4"]
    assert nemo_rl.evaluate("grpo/config.yaml") == nemo_rl.evaluate(["policy.model_name=exported", *settings])


def test_a_deleted_copy_is_made_again_from_the_same_step_or_not_at_all(train_further):
    train("dpo", "sft", "dpo", LORA)
    shutil.rmtree("dpo/checkpoints/starting_models")
    assert main(["export", "dpo", "out"]) == 1
    export("dpo", "out", "--base-model", "sft")
    train("dpo", "sft", "dpo", LORA, steps=2)
    export("dpo", "again")

    shutil.rmtree("dpo/checkpoints/starting_models")
    train_further()
    assert main(["export", "dpo", "other", "--base-model", "sft"]) == 1
    with pytest.raises(UserError, match="began with step 1"):
        train("dpo", "sft", "dpo", LORA, steps=3)


def test_a_start_that_saved_nothing_binds_no_later_one(train_further):
    finder = ModelFinder()
    finder.find("policy.model_name", "sft")
    finder.keep_in(Path("dpo/checkpoints"))
    train_further()
    train("dpo", "sft", "dpo")
    (kept,) = Path("dpo/checkpoints/starting_models").glob("step_*")
    assert weights(kept) == weights(export("sft", "out"))
    assert (kept / "model.safetensors").samefile(Path(find("sft"), "model.safetensors"))


@pytest.mark.slow
def test_a_teacher_may_be_a_run_and_stays_the_same_on_resuming(train_further, model_folder):
    unbroken = train("distillation", model_folder(), "unbroken", "teacher.model_name=exported", steps=2)
    train("distillation", model_folder(), "student", "teacher.model_name=sft")
    shutil.rmtree("sft")
    assert train("distillation", model_folder(), "student", "teacher.model_name=sft", steps=2) == unbroken


@pytest.mark.parametrize(
    "runtime", ["cluster.runtime=local", pytest.param(local.WITH_REWARD_PROCESSES, marks=pytest.mark.slow)]
)
def test_a_reward_model_may_be_a_run_and_stays_the_same_on_resuming(train_further, runtime):
    train("rm", "sft", "runs/scorer")
    export("runs/scorer", "models/scorer")
    unbroken = train("grpo", "exported", "unbroken", "env.reward=models/scorer", steps=2)
    train("grpo", "exported", "grpo", "env.reward=runs/scorer", runtime)
    train("rm", "sft", "runs/scorer", steps=2)
    resumed = train("grpo", "exported", "grpo", "env.reward=runs/scorer", steps=2)
    assert [row["train/rewards/scorer"] for row in resumed] == pytest.approx([row["train/reward"] for row in unbroken])


def test_a_sessions_models_may_be_runs_and_its_saves_outlast_them(train_further):
    batch = nemo_rl.Batch.from_sequences(*tiny.conversations())
    settings = {"cluster.runtime": "local", "policy.optimizer.kwargs.lr": 1e-2}
    with nemo_rl.connect(settings | {"policy.model_name": "sft", "policy.lora.enabled": True}) as session:
        start = session.add_model("exported", {"model_name": "exported"}).forward(batch)["logprobs"]
        train_further()
        assert not session.add_model("newer", {"model_name": "sft"}).forward(batch)["logprobs"].equal(start)
        assert session.add_model("same").forward(batch)["logprobs"].equal(start)
        session.policy.forward_backward(batch, lambda logprobs, batch: -logprobs)
        session.policy.optim_step()
        trained = session.policy.forward(batch)["logprobs"]
        session.policy.save("saves/mine")
    shutil.rmtree("sft")
    with nemo_rl.connect(settings | {"policy.model_name": "saves/mine"}) as session:
        torch.testing.assert_close(session.policy.forward(batch)["logprobs"], trained)


@pytest.mark.parametrize(("release", "name"), RUNS, ids=[f"{release.name} {name}" for release, name in RUNS])
def test_a_run_of_an_earlier_release_is_a_model(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    expected = json.loads(Path("runs.json").read_text())[name]["exported_logits"]
    assert surface.last_logits(find(name)) == pytest.approx(expected, abs=1e-5)


def test_a_relative_checkpoint_dir_is_found_from_anywhere_and_never_confused(train_further, model_folder, monkeypatch):
    train("sft", model_folder(seed=1), "runs/one", "checkpointing.checkpoint_dir=saves/checkpoints")
    expected = weights(export("runs/one", "out"))
    shutil.copytree("sft", "other/saves")
    monkeypatch.chdir("other")
    assert weights(find("../runs/one")) == expected
    shutil.rmtree("../saves")
    with pytest.raises(UserError, match="none of that run"):
        find("../runs/one")


def test_what_reads_no_weights_converts_none(train_further, capsys):
    settings = ["policy.model_name=sft", "cluster.runtime=local"]
    assert main(["dpo", *settings, "dry_run=true"]) == main(["pack", *settings]) == 0
    assert main(["eval", *settings, "dry_run=true"]) == 0
    assert capsys.readouterr().out.count("is step 1") == 3
    assert not cached()


@pytest.mark.slow
def test_an_estimate_takes_runs_and_converts_no_weights(train_further, capsys):
    models = ["policy.model_name=sft", "teacher.model_name=sft", "policy.max_total_sequence_length=32"]
    assert main(["estimate", "distillation", "--json", "policy.generation.backend=transformers", *models]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["fits"] and sum("is step 1" in note for note in result["notes"]) == 2
    assert not cached()


def test_jobs_at_the_same_time_convert_once(train_further, capsys):
    with ThreadPoolExecutor(3) as threads:
        (folder,) = set(threads.map(find, ["sft", "sft/checkpoints", "sft/checkpoints/step_1"]))
    assert capsys.readouterr().out.count("Converting") == 1
    assert weights(folder) == weights("exported")


def test_a_new_copy_replaces_those_that_are_not_in_use(train_further):
    in_use = ModelFinder()
    folder = in_use.find("policy.model_name", "sft")
    for steps in (2, 3):
        train_further(steps)
        find("sft")
    assert cached() == ["step_1", "step_3"]
    assert weights(folder) == weights("exported")


@pytest.mark.slow
def test_a_killed_conversion_leaves_nothing_that_is_used_or_stays(train_further):
    Path("killed.py").write_text(
        "import os\n"
        "from nemo_rl.checkpoint import export, model_finder\n"
        "export.write_card = lambda *arguments: os.kill(os.getpid(), 9)\n"
        "model_finder.ModelFinder().find('policy.model_name', 'sft')\n"
    )
    assert forked.run(["killed.py"], cwd=Path.cwd()).returncode != 0
    assert list(Path("sft/checkpoints/converted_models").rglob("*.safetensors")) and not cached()
    folder = find("sft")
    assert list(Path(folder).parent.rglob("*.safetensors")) == [Path(folder, "model.safetensors")]


def test_a_full_disk_is_explained_and_left_as_it_was(train_further, monkeypatch):
    def fill_disk(lazy, unloaded, folder, *arguments):
        (folder / "model.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(exporting, "write_shards", fill_disk)
    with pytest.raises(UserError, match=r"No space left.*Make room"):
        find("sft")
    assert [path.name for path in Path("sft/checkpoints/converted_models").iterdir()] == [".lock"]


def test_a_read_only_run_on_another_disk_is_converted_in_the_jobs_own_folder(train_further, monkeypatch):
    make_folder = os.mkdir

    def refuse_in_the_run(path, *arguments, **settings):  # permissions would not stop root
        if Path(path).resolve().is_relative_to(Path("sft").resolve()):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        make_folder(path, *arguments, **settings)

    def refuse_link(source, target):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr(os, "mkdir", refuse_in_the_run)
    monkeypatch.setattr(os, "link", refuse_link)
    train("dpo", "sft", "dpo")
    assert [weights(folder) for folder in Path("dpo").rglob("step_1-*")] == [weights("exported")] * 2
    assert weights(find("sft")) == weights("exported") and not cached()


def test_what_holds_no_model_is_refused_with_the_reason(train_further):
    for name in ("sweep/0", "eval_today", "unsaved"):
        shutil.copytree("sft", name, ignore=shutil.ignore_patterns("step_*"))
    with Path("sft/checkpoints/step_1/state/rank_0.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    reasons = {
        "sweep": "such as sweep/0",
        "eval_today": "an evaluation",
        "unsaved": "has not saved",
        "unsaved/checkpoints": "No checkpoint",
        "sft": "damaged",
    }
    for name, reason in reasons.items():
        with pytest.raises(UserError, match=f"policy.model_name={name}.*{reason}"):
            find(name)
    for model, folder in [("sft", "./sft/"), ("sft/checkpoints/step_1", "sft"), ("new", "new")]:
        with pytest.raises(UserError, match=r"own logger\.log_dir"):
            train("dpo", model, folder)
    assert not cached()
