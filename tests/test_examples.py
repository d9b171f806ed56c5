"""The examples on the public API, each run as its docstring says, with a tiny model."""

import runpy
import sys

import pytest
import torch

from nemo_rl.cli import main
from tests.support import jobs, oracle, tiny
from tests.support.data import write
from tests.support.training import TOLERANCE

EXAMPLES = jobs.ROOT / "examples"
DIGITS = f"env.reward={jobs.ROOT}/tests/support/rewards.py:digits"


@pytest.fixture
def settings(model_folder):
    return [f"policy.model_name={model_folder()}", "cluster.runtime=local", "cluster.gpus_per_node=0"]


@pytest.mark.slow
def test_the_grpo_loop_learns_its_reward_and_exports(settings, tmp_path, monkeypatch, capsys):
    """A tiny model cannot learn sums, so it is paid for digits."""
    script = runpy.run_path(str(EXAMPLES / "grpo_loop.py"))["main"]
    script.__globals__.update(LEARNING_RATE=2e-2, MAX_NEW_TOKENS=4)
    script.__globals__["reward"] = lambda completion, row: sum(map(str.isdigit, completion.text)) / 4
    monkeypatch.setattr(sys, "argv", ["grpo_loop.py", *settings, "--steps", "12", "--export", str(tmp_path / "out")])
    script()
    rewards = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert len(rewards) == 12 and rewards[-1] > rewards[0] + 0.3
    assert (tmp_path / "out/model.safetensors").exists()


def test_the_grpo_loop_pays_only_a_right_and_finished_answer():
    example = runpy.run_path(str(EXAMPLES / "grpo_loop.py"))
    completions = [("7", "stop_token"), ("8", "stop_token"), ("7", "length")]
    samples = [example["nemo_rl"].Completion([], [], reason, text) for text, reason in completions]
    assert [example["reward"](sample, {"answer": "7"}) for sample in samples] == [1, 0, 0]


def kto_loss(model, reference, rows, beta):
    """The paper's equation 8, in plain transformers."""

    def log_ratio(prompt, completion):
        question, tokenizer = [{"role": "user", "content": prompt}], tiny.tokenizer()
        start = len(tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(
            [*question, {"role": "assistant", "content": completion}], return_dict=False
        )
        mask = [index >= start for index in range(len(ids))]
        return oracle.logprobs(model, ids, mask).sum() - oracle.logprobs(reference, ids, mask).sum().detach()

    others = [
        log_ratio(row["prompt"], other["completion"]) for row, other in zip(rows, rows[1:] + rows[:1], strict=True)
    ]
    kl = torch.stack(others).mean().clamp(min=0).detach()
    gains = [(1 if row["label"] else -1) * beta * (log_ratio(row["prompt"], row["completion"]) - kl) for row in rows]
    return (1 - torch.stack(gains).sigmoid()).mean()


def test_kto_matches_its_paper_across_a_resume(settings, model_folder, tmp_path):
    rows = jobs.read_lines(EXAMPLES / "ratings.jsonl")[:5]
    settings += [f"data.train.data_path={write(tmp_path / 'rows.jsonl', rows)}", f"logger.log_dir={tmp_path / 'run'}"]
    settings += ["policy={train_global_batch_size:5,max_grad_norm:null,optimizer:{name:SGD,kwargs:{lr:0.2}}}"]
    for steps in (1, 3):
        overrides = [*settings, "data.shuffle=false", "kto.beta=0.5", f"kto.max_num_steps={steps}"]
        assert main(["run", f"{EXAMPLES}/kto.py:KTOJob", *overrides]) == 0

    model, reference = oracle.load(model_folder()), oracle.load(model_folder())
    optimizer, logged = torch.optim.SGD(model.parameters(), lr=0.2), jobs.read_lines(tmp_path / "run/metrics.jsonl")
    for line in logged:
        loss = kto_loss(model, reference, rows, beta=0.5)
        assert line["train/loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
        oracle.gradients(model, loss)
        optimizer.step()
    assert len(logged) == 3 and logged[-1]["train/loss"] < logged[0]["train/loss"] and logged[-1]["train/kl"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("min_reward", "learns"), [(0.1, True), (100, False)])
def test_rejection_sampling_learns_from_what_it_keeps(settings, tmp_path, monkeypatch, min_reward, learns):
    settings += [DIGITS, f"logger.log_dir={tmp_path / 'run'}", "policy.optimizer.kwargs.lr=2e-2"]
    settings += [f"rejection_sampling={{max_num_steps:{8 if learns else 1},max_val_samples:4,min_reward:{min_reward}}}"]
    settings += ["policy.generation={max_new_tokens:6,stop_strings:['1','2','3']}"]
    monkeypatch.setattr(sys, "argv", ["rejection_sampling.py", *settings])
    runpy.run_path(str(EXAMPLES / "rejection_sampling.py"), run_name="__main__")
    _, *steps = jobs.read_lines(tmp_path / "run/metrics.jsonl")
    assert all(line["train/kept_episodes"] <= 16 for line in steps)
    assert ("train/loss" in steps[0]) == learns
    assert not learns or steps[-1]["train/reward"] > 2 * steps[0]["train/reward"]
