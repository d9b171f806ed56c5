import shutil
from pathlib import Path

import pytest
import torch

from nemo_rl.errors import UserError
from nemo_rl.tracking.logger import RunLogger
from tests.support import jobs, local, tiny
from tests.support.data import write
from tests.support.ranks import master_weights

ROWS = [{"question": f"what is {n}?", "answer": str(n * 7)} for n in range(8)]
NOISY_REWARD = """
import random
def score(completions):
    return [len(text) + random.random() for text in completions]
"""
LORA = ["policy.lora.enabled=true"]


@pytest.fixture
def job(model_folder, tmp_path):
    """Eight rows, two a step, for two epochs."""
    (tmp_path / "reward.py").write_text(NOISY_REWARD)
    common = [
        *(f"policy.model_name={model_folder()}", f"data.train.data_path={write(tmp_path / 'a.jsonl', ROWS)}"),
        *("policy.optimizer.kwargs.lr=1e-2", "policy.scheduler={name:cosine,warmup_steps:2}"),
        "checkpointing.save_period=1",
    ]
    settings = {
        "sft": ["sft.max_num_epochs=2", "policy.train_global_batch_size=2"],
        "grpo": [
            *(
                "grpo={max_num_epochs:2,num_prompts_per_step:2,num_generations_per_prompt:2}",
                "policy.train_global_batch_size=2",
            ),
            *("loss_fn.reference_policy_kl_penalty=0.1", "policy.generation.max_new_tokens=4"),
            f"env.reward={tmp_path / 'reward.py'}:score",
        ],
    }

    def run(command, folder, *overrides, ranks=None):
        return local.run(
            command, [*common, *settings[command], f"logger.log_dir={tmp_path / folder}", *overrides], ranks
        )

    return run


def history(folder):
    rows = jobs.read_lines(folder / "metrics.jsonl")
    return [{name: value for name, value in row.items() if not name.startswith(("timing", "perf"))} for row in rows]


def state(workers):
    return workers.apply(master_weights)[0], workers.worker.optimizer.state_dict()["state"]


@pytest.fixture
def interrupt(monkeypatch):
    """Ctrl-C arrives just after each of these steps is logged, before a checkpoint of it can appear."""
    steps, log = [], RunLogger.log

    def logged(self, step, *args, **kwargs):
        log(self, step, *args, **kwargs)
        if step in steps:
            steps.remove(step)
            raise KeyboardInterrupt

    monkeypatch.setattr(RunLogger, "log", logged)
    return steps.append


@pytest.mark.parametrize(("command", "adapter"), [("sft", LORA), ("grpo", [])], ids=["sft with lora", "grpo"])
def test_a_run_stopped_at_every_step_equals_an_unbroken_one_bit_for_bit(job, tmp_path, interrupt, command, adapter):
    unbroken = state(job(command, "unbroken", *adapter))
    for step in range(1, 9):
        interrupt(step)
        with pytest.raises(KeyboardInterrupt):
            job(command, "broken", *adapter)
    torch.testing.assert_close(state(job(command, "broken", *adapter)), unbroken, rtol=0, atol=0)
    rows = history(tmp_path / "broken")
    assert rows == history(tmp_path / "unbroken")
    assert [row["step"] for row in rows] == list(range(1, 9))
    # Each step was taken twice and no more, so each run did resume.
    assert len(jobs.read_lines(tmp_path / "broken/superseded/metrics.jsonl")) == 8
    if command == "grpo":
        assert (tmp_path / "broken/rollouts.jsonl").read_text() == (tmp_path / "unbroken/rollouts.jsonl").read_text()
        # A reference taken from the checkpoint would make it zero again at each resume.
        assert rows[-1]["train/kl_penalty"] > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [[], [*LORA, "policy.lora.dim=3"]], ids=["full", "lora"])
def test_saved_on_two_ranks_the_next_update_is_the_same_on_one_and_four(job, tmp_path, two_ranks, processes, adapter):
    settings = [*adapter, "policy.scheduler.name=constant"]
    before = job("sft", "saved", "sft.max_num_steps=3", *settings, ranks=two_ranks).apply(master_weights)[0]

    def update(folder, ranks):
        after = job("sft", folder, "sft.max_num_steps=4", *settings, ranks=ranks).apply(master_weights)[0]
        return torch.cat([(after[name] - before[name]).flatten() for name in before])

    expected = update("unbroken", two_ranks)
    for name, ranks in {"one": None, "four": processes(4)}.items():
        shutil.copytree(tmp_path / "saved", tmp_path / name)
        assert (update(name, ranks) - expected).norm() < 1e-4 * expected.norm()
        assert not (tmp_path / name / "superseded").exists()


MEGATRON = "policy.megatron_cfg.enabled=true"


@pytest.mark.slow
@pytest.mark.parametrize(("command", "adapter"), [("sft", []), ("grpo", LORA)], ids=["sft", "grpo with lora"])
def test_a_stopped_run_on_megatron_equals_an_unbroken_one(job, tmp_path, interrupt, two_ranks, command, adapter):
    settings = [MEGATRON, *adapter]
    unbroken = job(command, "unbroken", *settings, ranks=two_ranks).apply(master_weights)[0]
    for step in (2, 5, 8):  # the second goes on from the end of an epoch
        interrupt(step)
        with pytest.raises(KeyboardInterrupt):
            job(command, "broken", *settings, ranks=two_ranks)
    resumed = job(command, "broken", *settings, ranks=two_ranks).apply(master_weights)[0]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert history(tmp_path / "broken") == history(tmp_path / "unbroken")


def megatron(**sizes):
    return [MEGATRON, *(f"policy.megatron_cfg.{axis}_model_parallel_size={size}" for axis, size in sizes.items())]


TENSOR, SEQUENCE = ["policy.dtensor_cfg.tensor_parallel_size=2"], ["policy.megatron_cfg.sequence_parallel=true"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shared", "layouts"),
    [
        ({"vocab_size": 51}, [], [(2, megatron(tensor=2)), (1, megatron()), (4, megatron(pipeline=2)), (1, [])]),
        ({"vocab_size": 50}, [], [(4, TENSOR), (1, []), (2, megatron(pipeline=2))]),
        ({}, LORA, [(2, megatron(pipeline=2)), (4, megatron(tensor=2)), (2, TENSOR)]),
        (
            {"architecture": "qwen3_moe"},
            [],
            [(2, megatron(expert=2)), (4, megatron(tensor=2, expert=2) + SEQUENCE), (2, [])],
        ),
    ],
    ids=["from megatron", "from dtensor", "lora", "experts"],
)
def test_a_checkpoint_resumes_in_any_layout_on_either_worker(
    job, tmp_path, processes, model_folder, model, shared, layouts
):
    """It is saved in the first layout."""

    def train(folder, steps, size, layout):
        settings = [f"policy.model_name={model_folder(**model)}", "policy.scheduler.name=constant", *shared, *layout]
        return job("sft", folder, f"sft.max_num_steps={steps}", *settings, ranks=processes(size)).apply(master_weights)[
            0
        ]

    def update(folder, size, layout):
        after = train(folder, 4, size, layout)
        return torch.cat([(after[name] - before[name]).flatten() for name in before])

    before = train("saved", 3, *layouts[0])
    expected = update("unbroken", *layouts[0])
    for number, layout in enumerate(layouts[1:]):
        shutil.copytree(tmp_path / "saved", tmp_path / str(number))
        assert (update(str(number), *layout) - expected).norm() < 1e-4 * expected.norm()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("sft", ["sft.seed=1", "policy.optimizer.kwargs.eps=0.1"], "sft.seed is 1 but was 42"),
        ("sft", ["sft.seed=1", "policy.optimizer.kwargs.eps=0.1"], "policy.optimizer.kwargs.eps is 0.1 but was None"),
        ("sft", LORA, "policy.lora.enabled is True but was False"),
        ("sft", [*LORA, "policy.lora.adapt_experts=true"], "policy.lora.adapt_experts is True but was False"),
        ("sft", ["checkpointing.checkpoint_dir=/nowhere"], "checkpointing.checkpoint_dir=null"),
        ("grpo", [], "not a run of GRPO"),
    ],
)
def test_a_config_that_contradicts_the_run_is_refused_by_key_and_changes_nothing(
    job, tmp_path, command, overrides, message
):
    job("sft", "run", "sft.max_num_steps=1")
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match=message):
        job(command, "run", *overrides)
    assert snapshot(tmp_path / "run") == before


def test_data_may_move_but_not_change_and_layout_may_change(job, tmp_path):
    job("sft", "run", "sft.max_num_steps=1")
    with pytest.raises(UserError, match=r"data\.train\.data_path=.* has other rows"):
        job("sft", "run", f"data.train.data_path={write(tmp_path / 'b.jsonl', ROWS[::-1])}")
    moved = f"data.train.data_path={write(tmp_path / 'c.jsonl', ROWS)}"
    job("sft", "run", moved, "policy.sequence_packing.enabled=false", "sft.max_num_steps=2")
    assert [row["step"] for row in history(tmp_path / "run")] == [1, 2]


def test_a_template_file_that_was_edited_is_refused(job, tmp_path):
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE)
    job("sft", "run", template := f"policy.tokenizer.chat_template={tmp_path / 't.jinja'}", "sft.max_num_steps=1")
    (tmp_path / "t.jinja").write_text("0" + tiny.TEMPLATE)
    with pytest.raises(UserError, match="chat_template have changed"):
        job("sft", "run", template)


def test_a_starting_model_whose_weights_were_replaced_is_refused(job, model_folder, tmp_path):
    model = f"policy.model_name={shutil.copytree(model_folder(), tmp_path / 'model')}"
    job("grpo", "run", model, "grpo.max_num_steps=1")
    shutil.copy(Path(model_folder(seed=1), "model.safetensors"), tmp_path / "model")
    with pytest.raises(UserError, match="has other weights"):
        job("grpo", "run", model)


def test_a_finished_run_is_left_alone_with_or_without_checkpoints(job, tmp_path, capsys):
    job("sft", "saved", "sft.max_num_steps=1")
    job("sft", "unsaved", "sft.max_num_steps=1", "checkpointing.enabled=false")
    before = snapshot(tmp_path)
    assert job("sft", "saved", "sft.max_num_steps=1") is None
    assert "step_1 has finished" in capsys.readouterr().out
    with pytest.raises(UserError, match="saved no checkpoints"):
        job("sft", "unsaved")
    assert snapshot(tmp_path) == before


def test_a_checkpoint_folder_of_its_own_resumes_into_a_new_run_folder(job, tmp_path):
    folder = f"checkpointing.checkpoint_dir={tmp_path / 'big'}"
    job("sft", "first", folder, "sft.max_num_steps=2")
    job("sft", "second", folder, "sft.max_num_steps=3")
    assert [row["step"] for row in history(tmp_path / "second")] == [3]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("state/rank_0.safetensors", lambda data: data[:-1], "missing or has changed size"),
        ("checkpoint.json", lambda data: data.replace(b'"format_version": 2', b'"format_version": 3'), "version 3"),
        ("checkpoint.json", lambda data: data[:9], "is not a checkpoint"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(job, tmp_path, name, change, message):
    job("sft", "run", "sft.max_num_steps=1")
    file = tmp_path / "run/checkpoints/step_1" / name
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(UserError, match=message):
        job("sft", "run")
