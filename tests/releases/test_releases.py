"""Whatever a release stored still opens, and whatever it offered is still there. pin.py makes the folders."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM

from nemo_rl.checkpoint.migrations import migrated_config
from nemo_rl.cli import main
from tests.releases import surface
from tests.support import jobs, local

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/runs.json"))
RUNS = [(release, name) for release in RELEASES for name in json.loads((release / "runs.json").read_text())]
# What the latest release offered. Earlier ones keep only their stored runs.
(SURFACE,) = (json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
each_run = pytest.mark.parametrize(("release", "name"), RUNS, ids=[f"{r.name} {name}" for r, name in RUNS])


@pytest.fixture
def runs(release, tmp_path, monkeypatch):
    """What the release made of each run. The working folder is a copy of its files."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    return json.loads((release / "runs.json").read_text())


@each_run
def test_a_stored_run_resumes_to_the_figures_of_its_release(runs, name, processes):
    command, *overrides = runs[name]["resume"]
    local.run(command, overrides, processes(1) if "megatron" in name else None)
    rows = jobs.read_lines(f"{name}/metrics.jsonl")
    assert not Path(name, "superseded").exists()
    for row, expected in zip(rows, runs[name]["metrics"], strict=True):
        assert row.keys() >= expected.keys()
        figures = {key: value for key, value in expected.items() if not key.startswith(("timing", "performance"))}
        assert {key: row[key] for key in figures} == pytest.approx(figures, rel=1e-4, abs=1e-6)


@each_run
def test_a_stored_run_exports_the_model_of_its_release(runs, name):
    assert main(["export", name, "out"]) == 0
    assert surface.last_logits("out") == pytest.approx(runs[name]["exported_logits"], abs=1e-5)
    if "lora" in name:
        assert main(["export", name, "adapter", "--adapter", "--base-model", "model"]) == 0
        merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "adapter").merge_and_unload()
        merged.save_pretrained("out")
        assert surface.last_logits("out") == pytest.approx(runs[name]["exported_logits"], abs=1e-5)


@each_release
def test_stored_runs_are_compared(runs):
    table = surface.printed("compare", *runs, "--out", "page.html")
    page = Path("page.html").read_text()
    for name in runs:
        assert name in table and name in page
        assert f"{jobs.read_lines(f'{name}/metrics.jsonl')[-1]['train/loss']:.4g}" in page


@each_run
def test_a_stored_config_loads_with_its_values(runs, name):
    stored = surface.flat(migrated_config(yaml.safe_load(Path(name, "config.yaml").read_text())))
    loaded = surface.config(runs[name]["resume"][0], "--config", f"{name}/config.yaml")
    assert {key: loaded[key] for key in stored} == stored


def test_a_value_that_only_stored_configs_have_is_refused_from_a_user(capsys):
    assert main(["grpo", "policy.generation.vllm_cfg.refit_transport=object_store", "--cfg", "job"]) == 1
    assert "gloo" in capsys.readouterr().err


def test_commands_flags_and_scripts_remain():
    for command, flags in SURFACE["flags"].items():
        assert set(flags) <= set(surface.flags(command))
    assert all((jobs.ROOT / script).is_file() for script in SURFACE["scripts"])


def test_every_key_remains_and_keeps_its_default_unless_the_changelog_lists_the_new_one():
    changed_defaults = surface.read("CHANGELOG.md").partition("### Changed defaults")[2].partition("\n#")[0]
    for arguments, values in (SURFACE["defaults"] | SURFACE["recipes"]).items():
        command = arguments.split()[0]
        released, now = SURFACE["defaults"][command] | values, surface.config(*arguments.split())
        assert released.keys() <= now.keys()
        for key in (key for key in released if now[key] != released[key]):
            assert f"`{key.removeprefix(f'{command}.')}`" in changed_defaults
            if key in SURFACE["recipes"].get(arguments, {}):  # the recipe itself has changed, which its row must say
                assert f"| `{key}` | {released[key]} in `{arguments.split()[1]}` |" in changed_defaults


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES[:1])
def test_every_metric_is_still_documented_and_logged(runs, model_folder, processes):
    """The resumed runs show all the others."""
    metrics = set(SURFACE["metrics"])
    assert metrics <= set(surface.documented_metrics())
    experts = [f"policy.model_name={model_folder('qwen3_moe')}", "policy.megatron_cfg.moe_aux_loss_coeff=0.1"]
    settings = ["policy.megatron_cfg.enabled=true", "sft={max_num_steps:1,val_period:0}", "logger.log_dir=experts"]
    local.run("sft", [*experts, *settings], processes(1))
    Path("logs.py").write_text(
        "def score(completions, log_metric):\n    log_metric('score', 1)\n    return [0] * len(completions)\n"
    )
    local.run("grpo", [*jobs.tiny_job("model", Path("logs"), 1), "env.reward=logs.py:score"])
    talk = ["env.user=tests.support.programs:two_more_turns", "env.reward=tests.support.programs:wordy"]
    local.run("grpo", [*jobs.tiny_job("model", Path("turns"), 1), *talk])
    local.run("grpo", [*jobs.tiny_job("model", Path("async"), 1), "recipe=async"])
    for command, *more in (["rm"], ["distillation", "teacher.model_name=model"]):
        settings = [f"{command}={{max_num_steps:1,max_val_samples:2}}", f"logger.log_dir={command}"]
        local.run(command, ["policy.model_name=model", *settings, *more])
    folders = "experts", "logs/run", "turns/run", "async/run", "rm", "distillation"
    rows = [row for run in folders for row in jobs.read_lines(f"{run}/metrics.jsonl")]
    stored = [run for folder in RELEASES for run in json.loads((folder / "runs.json").read_text()).values()]
    rows += [row for run in stored for row in run["metrics"]]
    assert metrics <= {name.replace("/score", "/NAME").replace("/finished", "/REASON") for row in rows for name in row}


def test_functions_keep_their_names_and_parameters():
    for function, parameters in SURFACE["functions"].items():
        now = surface.parameters(function)
        assert now[: len(parameters)] == parameters
        assert all("=" in added for added in now[len(parameters) :])
