"""However a run ends, its finished steps are saved and it says why in one line."""

import os
import signal
import sys
from pathlib import Path

import pytest

import nemo_rl
from nemo_rl.policy.driver import Policy
from tests.support.python_api import prompts, tiny_grpo
from tests.support.rewards import largest_id


@pytest.fixture
def config(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny_grpo(model_folder(), steps=5, generations=2)


def saved():
    return sorted(path.name for path in Path("run/checkpoints").glob("step_*"))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("leave", "raised"),
    [
        (lambda: sys.exit(0), SystemExit),
        (interrupt, KeyboardInterrupt),
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_leaving_from_on_step_saves_that_step(config, leave, raised):
    with pytest.raises(raised):
        nemo_rl.train(
            "grpo", config, data=prompts(8), reward=largest_id, on_step=lambda row: row["step"] == 2 and leave()
        )
    assert saved() == ["step_2"]
    assert [row["step"] for row in nemo_rl.train("grpo", config, data=prompts(8), reward=largest_id).metrics] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_sigterm_in_the_reference_pass_exits_cleanly(config, monkeypatch, capsys):
    monkeypatch.setattr(Policy, "forward", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the run had no handler of its own"))
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    try:
        with pytest.raises(SystemExit, match="143"):
            nemo_rl.train(
                "dpo",
                {key: config[key] for key in ("policy.model_name", "logger.log_dir", "cluster.runtime")},
                data=pairs,
            )
    finally:
        signal.signal(signal.SIGTERM, before)
    assert "Stopped by SIGTERM" in capsys.readouterr().out


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has /dev/full")
def test_a_disk_that_is_full_at_the_start(config):
    Path("run").mkdir()
    Path("run/run.json").symlink_to("/dev/full")
    with pytest.raises(nemo_rl.UserError, match=r"^Cannot write in run .*No space left.*logger\.log_dir\.$"):
        nemo_rl.train("grpo", config, data=prompts(8), reward=largest_id)


def test_a_disk_that_fills_while_an_asynchronous_run_saves_its_buffer(config, monkeypatch):
    write_text = Path.write_text

    def then_fill_the_disk(path, *arguments, **keywords):
        write_text(path, *arguments, **keywords)
        if path.name == "buffer.json":
            path.with_suffix(".safetensors").mkdir()  # which fails the next write as a full disk would

    monkeypatch.setattr(Path, "write_text", then_fill_the_disk)
    config |= {"recipe": "async", "checkpointing.save_period": 1}
    with pytest.raises(nemo_rl.UserError, match=r"^Cannot write the checkpoint"):
        nemo_rl.train("grpo", config, data=prompts(8), reward=largest_id)


@pytest.mark.parametrize("value", [float("inf"), [0.9, float("nan")]])
def test_a_value_that_a_checkpoint_cannot_store_is_refused_at_the_start(config, value):
    config |= {"policy.optimizer.kwargs.eps": value, "dry_run": True}
    with pytest.raises(nemo_rl.UserError, match=r"policy\.optimizer\.kwargs.*eps.*finite"):
        nemo_rl.train("grpo", config, data=prompts(8), reward=largest_id)


def test_dynamic_sampling_that_is_resumed_with_fewer_epochs_than_it_has_used(config):
    def never_varies(completions):
        return [0] * len(completions)

    config |= {"grpo.use_dynamic_sampling": True, "grpo.max_num_steps": 1}
    nemo_rl.train("grpo", config, data=prompts(2), reward=never_varies)
    with pytest.raises(nemo_rl.UserError, match=r"5 epochs.*grpo\.max_num_epochs=1"):
        nemo_rl.train("grpo", config | {"grpo.max_num_epochs": 1}, data=prompts(2), reward=never_varies)
