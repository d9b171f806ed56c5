"""What a run gives a user's loop: logging, checkpoints of every model and of the loop's state, resuming, restarts."""

import json
from pathlib import Path

import pytest

import nemo_rl
from nemo_rl.cli import main
from nemo_rl.errors import WorkerLost
from tests.support import jobs, tiny

ROWS = [{"ids": tiny.tokens(6, seed)} for seed in range(8)]


def batch_of(rows):
    return nemo_rl.Batch.from_sequences([row["ids"] for row in rows], [[1] * 6] * len(rows))


class TwinsConfig(nemo_rl.LoopConfig):
    pull: float = 1.0


class Twins(nemo_rl.Job):
    """A second model learns the rows, and the policy follows it. The loop keeps a running total."""

    algorithm = "twins"

    twins: TwinsConfig = TwinsConfig()

    def train(self, run):
        leader = run.session.add_model("leader", {"optimizer.kwargs.lr": 1e-2})
        total = json.loads((run.resumed_from / "total.json").read_text()) if run.resumed_from else 0
        for step in run.steps(validate=lambda: {"validation/loss": -leader.forward(batch_of(ROWS))["logprobs"].mean()}):
            self.before(step)
            batch = batch_of(run.rows(step))
            leader.forward_backward(batch, nemo_rl.losses.negative_log_likelihood)
            leader.optim_step()
            batch = batch.with_targets(goal=leader.forward(batch)["logprobs"])
            total += run.policy.forward_backward(batch, self.loss).loss
            run.policy.optim_step()
            run.log({"train/total": total})
            run.add_to_checkpoint(lambda folder, total=total: (folder / "total.json").write_text(json.dumps(total)))

    def loss(self, logprobs, batch):
        return self.twins.pull * (logprobs - batch.per_target["goal"]) ** 2

    def before(self, step):
        pass


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(job=Twins, steps=4, folder="run", **more):
        config = {"policy": {"model_name": model_folder(), "train_global_batch_size": 2, "optimizer.kwargs.lr": 1e-3}}
        config = {f"policy.{key}": value for key, value in config["policy"].items()}
        config |= {"twins.max_num_steps": steps, "logger.log_dir": folder, "cluster.runtime": "local"}
        metrics = nemo_rl.train(job, config | more, data=ROWS).metrics
        return [{k: v for k, v in line.items() if k.startswith(("step", "train", "validation"))} for line in metrics]

    return train


def test_a_loop_gets_its_metrics_logged_and_its_models_exported(train, capsys):
    start, *steps = train()
    assert steps[-1]["validation/loss"] < start["validation/loss"]
    assert {"train/loss", "train/grad_norm", "train/leader/loss", "train/leader/lr", "train/total"} <= steps[0].keys()
    assert steps[1]["train/total"] == pytest.approx(steps[0]["train/loss"] + steps[1]["train/loss"])
    assert "TWINS on" in capsys.readouterr().out
    for source, out in [("run", "policy"), ("run/checkpoints/step_4/models/leader", "leader")]:
        assert main(["export", source, out]) == 0
    assert Path("policy/model.safetensors").read_bytes() != Path("leader/model.safetensors").read_bytes()
    assert main(["compare", "run"]) == 0 and "train/total" in Path("compare.html").read_text()


def test_a_resume_restores_every_model_and_the_loops_state(train):
    unbroken = train(folder="unbroken")
    train(steps=2, **{"twins.val_at_end": False})
    assert train() == unbroken
    with pytest.raises(nemo_rl.UserError, match=r"twins.pull is 2.0 but was 1.0"):
        train(steps=5, **{"twins.pull": 2})


class WithCritic(Twins):
    """The second model has a config section, and each validation exports the policy while a checkpoint is written."""

    critic: nemo_rl.PolicyConfig = nemo_rl.PolicyConfig(model_name="unset")

    def train(self, run):
        exports = Path(run.job.logger.log_dir + "_exports")
        for step in run.steps(validate=lambda: run.policy.export(exports / str(len(list(exports.glob("*"))))) or {}):
            for model in run.session.models.values():
                model.forward_backward(batch_of(run.rows(step)), nemo_rl.losses.negative_log_likelihood)
                model.optim_step()


@pytest.mark.slow
def test_a_model_with_a_section_is_named_scheduled_and_resumed_by_it(train, model_folder):
    critic = {
        "model_name": model_folder(seed=1),
        "optimizer": {"kwargs": {"lr": 0.01}},
        "scheduler": {"name": "linear"},
    }
    settings = {"critic": critic, "twins.val_period": 1, "checkpointing.save_period": 1}
    unbroken = train(WithCritic, folder="unbroken", **settings)
    assert [line["train/critic/lr"] for line in unbroken] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    train(WithCritic, **settings, **{"checkpointing.stop_after_minutes": 1e-6})
    assert train(WithCritic, **settings) == unbroken

    with nemo_rl.connect({"policy.model_name": model_folder(), "cluster.runtime": "local"}) as session:
        session.add_model("critic", {"model_name": model_folder(seed=1)}).load("run")
    with pytest.raises(nemo_rl.UserError, match=r"critic.megatron_cfg.sequence_parallel would be ignored"):
        train(WithCritic, critic=critic | {"megatron_cfg": {"sequence_parallel": True}})


@pytest.mark.parametrize("is_lost", [True, False])
def test_a_lost_worker_restarts_the_loop_and_a_crash_saves_the_last_step(train, is_lost):
    class Unlucky(Twins):
        def before(self, step):
            if step == 4 and not Path("has failed").exists():
                Path("has failed").touch()
                raise WorkerLost("Leader rank 0 died.", "leader", 0) if is_lost else ZeroDivisionError()

    unbroken = train(folder="unbroken")
    if not is_lost:
        with pytest.raises(ZeroDivisionError):
            train(Unlucky, **{"checkpointing.save_period": 2})
        assert Path("run/checkpoints/step_3/models/leader").exists()
    assert train(Unlucky, **{"checkpointing.save_period": 2}) == unbroken and Path("has failed").exists()


def test_a_loop_that_skips_a_step_and_leaves_early_has_its_last_step_saved(train):
    class Impatient(Twins):
        def train(self, run):
            for step in run.steps():
                if step == 1:
                    continue
                run.policy.forward_backward(batch_of(run.rows(step)), nemo_rl.losses.negative_log_likelihood)
                run.policy.optim_step()
                break

    first, second = train(Impatient)
    assert "train/loss" not in first and second["train/loss"] > 0
    assert [path.name for path in Path("run/checkpoints").glob("step_*")] == ["step_2"]


def test_a_resume_notices_an_edit_of_the_algorithms_file(train):
    source = (
        "from tests.run.test_own_algorithm import Twins\nclass Mine(Twins):\n    def loss(self, p, batch): return -p"
    )
    Path("mine.py").write_text(source)
    train("mine.py:Mine", steps=1)
    Path("mine.py").write_text(f"# a comment is no change\n{source}")
    train("mine.py:Mine", steps=2)
    Path("mine.py").write_text(source.replace("-p", "p"))
    with pytest.raises(nemo_rl.UserError, match="the code of the algorithm twins has changed"):
        train("mine.py:Mine", steps=3)


def test_a_faulty_writer_of_state_costs_no_weights(train):
    class Clumsy(Twins):
        def train(self, run):
            for _ in run.steps():
                run.add_to_checkpoint(lambda folder: 1 / 0)

    with pytest.raises(nemo_rl.UserError, match=r"ZeroDivisionError.*weights of step 2 are saved"):
        train(Clumsy, steps=2)
    assert main(["export", "run", "out"]) == 0


def backward(run):
    run.policy.forward_backward(batch_of(ROWS), nemo_rl.losses.negative_log_likelihood)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda run: None, "took no step"),
        (lambda run: run.log({"train/x": 1}), "belongs inside"),
        (lambda run: [run.log({"train/x": [1, 2]}) for _ in run.steps()], "one number under each name"),
        (lambda run: list(run.steps(validate=lambda: 0.5)), "A validation returns a dict"),
        (lambda run: list(run.steps(validate=lambda: {"loss": 1})), "start with validation/"),
        (lambda run: list(run.steps(validate=run.job.validate)), "a function without arguments"),
        (lambda run: [backward(run) for _ in run.steps()], "was not applied"),
        (lambda run: [(backward(run), run.policy.optim_step()) for _ in list(run.steps())], "called outside"),
        (lambda run: run.rollouts, "derive it from nemo_rl.RolloutJob"),
        (lambda run: run.policy.sample([[1]]), "derive the job from nemo_rl.RolloutJob"),
        (lambda run: run.to_batch(run.rows(1)), "not tokenised"),
    ],
)
def test_a_wrong_use_of_the_run_is_explained(train, loop, message):
    class Wrong(Twins):
        def train(self, run):
            loop(run)

    with pytest.raises(nemo_rl.UserError, match=message):
        train(Wrong)


def test_an_incomplete_class_is_told_what_it_lacks():
    class Nameless(nemo_rl.Job):
        pass

    class Sectionless(nemo_rl.RolloutJob):
        algorithm = "mine"
        mine: nemo_rl.LoopConfig = nemo_rl.LoopConfig()

    class Loopless(nemo_rl.Job):
        algorithm = "mine"
        mine: nemo_rl.LoopConfig = nemo_rl.LoopConfig()

    for job, message in [
        (Nameless, "algorithm = "),
        (Sectionless, "RolloutConfig"),
        (Loopless, "def train"),
        (int, "no"),
    ]:
        with pytest.raises(nemo_rl.UserError, match=message):
            nemo_rl.train(job)


BREAKING_REWARD = """
def score(completions):
    rewards = [float(len(text)) for text in completions]
    if not hasattr(score, "has_stopped"):
        score.has_stopped = True
        breakpoint()
    return rewards
"""
WITHOUT_PACKAGES = """
import sys
sys.modules.update(ray=None, wandb=None, datasets=None)
from nemo_rl.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_local_job_needs_no_ray_and_stops_at_a_breakpoint_in_its_reward(model_folder, tmp_path):
    (tmp_path / "reward.py").write_text(BREAKING_REWARD)
    overrides = [*jobs.tiny_job(model_folder(), tmp_path, 2), "cluster.runtime=local", "env.reward=reward.py:score"]
    command = [jobs.SCRIPT[0], "-c", WITHOUT_PACKAGES, "grpo"]
    done = jobs.run(overrides, command, cwd=tmp_path, typed="p 'rewards:', len(rewards)\ncontinue\n")
    assert "(Pdb) ('rewards:', 1)" in done.stdout
    assert [line["step"] for line in jobs.read_lines(tmp_path / "run/metrics.jsonl")] == [0, 1, 2]
    assert (tmp_path / "run/checkpoints/step_2").exists()
