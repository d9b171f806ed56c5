"""Named validation sets in training and in `nemo-rl eval`."""

import math
import re
from pathlib import Path

import pytest

import nemo_rl
from nemo_rl.base.failure import Failure
from nemo_rl.cli import main
from nemo_rl.data.problems import Problem
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.metrics import validation_metrics
from nemo_rl.rollouts.scores import LeftOut, Score
from tests.support import jobs
from tests.support.data import write
from tests.support.python_api import prompts, tiny_grpo


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def always(number):
    return [1.0] * len(number)


def is_even(number):
    return [float(n % 2 == 0) for n in number]


def first_n_pass(number):
    return [float(index < n) for index, n in enumerate(number)]


SETS = {"greedy": prompts(4, first=10), "sampled": prompts(3, first=1)}
KEYS = {
    "data.validation.greedy.env.reward": is_even,
    "data.validation.sampled": {"env": {"reward": first_n_pass}, "num_generations_per_prompt": 4},
}


def check_results(metrics):
    assert metrics["validation/greedy/accuracy"] == 0.5
    assert metrics["validation/greedy/accuracy_stderr"] == pytest.approx(math.sqrt(1 / 3 / 4))
    # The three problems have the means 1/4, 2/4 and 3/4, whose deviation is 1/4.
    assert metrics["validation/sampled/accuracy"] == metrics["validation/sampled/pass@1"] == 0.5
    assert metrics["validation/sampled/accuracy_stderr"] == pytest.approx(0.25 / math.sqrt(3))
    assert metrics["validation/sampled/pass@4"] == 1
    assert (metrics["validation/accuracy"], metrics["validation/problems"]) == (0.5, 7)


def test_each_set_has_its_own_reward_and_decoding_and_its_completions_are_stored(model_folder, capsys):
    config = tiny_grpo(model_folder()) | KEYS | {"checkpointing.metric_name": "validation/greedy/accuracy"}
    result = nemo_rl.train("grpo", config, data=prompts(2, first=50), validation=SETS, reward=always)
    assert result.metrics[-1]["train/reward"] == 1
    for line in result.metrics:
        check_results(line)
    stored = jobs.read_lines("run/validation.jsonl")
    assert [(sample["step"], sample["dataset"]) for sample in stored] == [
        (step, name) for step in (0, 1) for name in ["greedy"] * 4 + ["sampled"] * 12
    ]
    assert len({sample["completion"] for sample in stored[4:8]}) > 1
    assert "greedy 50.0% ± 28.9" in capsys.readouterr().out


def test_an_evaluation_gives_the_same_results_and_a_set_does_not_depend_on_the_others(model_folder):
    config = tiny_grpo(model_folder())
    metrics = nemo_rl.evaluate(config | KEYS | {"logger.log_dir": "both"}, data=SETS)
    check_results(metrics)
    assert metrics["validation/greedy/pass@4"] == 0.5
    keys = {"data.validation.sampled": KEYS["data.validation.sampled"], "logger.log_dir": "alone"}
    nemo_rl.evaluate(config | keys, data={"sampled": SETS["sampled"]})
    both, alone = (jobs.read_lines(next(Path(name).glob("eval_*/rollouts.jsonl"))) for name in ("both", "alone"))
    assert [sample["completion"] for sample in both[-12:]] == [sample["completion"] for sample in alone]
    assert len(both) == 4 + 16 + 12


def test_the_algorithms_key_samples_every_set_and_validation_may_change_at_a_resume(model_folder, capsys):
    config = tiny_grpo(model_folder())
    arguments = {"data": prompts(2, first=50), "reward": always}
    nemo_rl.train("grpo", config, validation=prompts(2), **arguments)
    config |= {"grpo.max_num_steps": 2, "grpo.num_val_generations_per_prompt": 2}
    config["data.validation.new.env.reward"] = first_n_pass
    last = nemo_rl.train("grpo", config, validation={"new": prompts(2)}, **arguments).metrics[-1]
    assert (last["validation/new/accuracy"], last["validation/pass@2"]) == (0.25, 0.5)
    assert Path("run/checkpoints/step_1").exists()  # its accuracy was on other problems, so it is not outranked
    nemo_rl.train("grpo", config | {"grpo.max_num_steps": 3}, validation={"new": prompts(2)}, **arguments)
    summaries = re.findall(r"Validation accuracy: (.*)", capsys.readouterr().out)
    assert [re.findall(r"at step (\d)", summary) for summary in summaries] == [["0", "1"], ["2"], ["2", "3"]]


def test_a_set_whose_reward_always_fails_stops_the_run_before_it_trains(model_folder):
    config = tiny_grpo(model_folder()) | {"data.validation.greedy.env.reward": lambda number: 1 / 0}
    with pytest.raises(UserError, match=r"failed for all 4 completions.*ZeroDivisionError"):
        nemo_rl.train("grpo", config, data=prompts(2, first=50), validation=SETS, reward=always)


def test_held_out_rows_are_the_same_in_an_evaluation_and_get_a_name_beside_other_sets(model_folder):
    first, second = write(Path("a.jsonl"), prompts(8)), write(Path("b.jsonl"), prompts(4))
    held_out = {"data_path": first, "split_validation_size": 6}
    config = tiny_grpo(model_folder()) | {"data.train": [held_out, {"data_path": second}]}
    in_training = nemo_rl.train("grpo", config, reward=always).metrics[0]["validation/a/problems"]
    assert nemo_rl.evaluate(config, reward=always)["validation/a/problems"] == in_training < 6
    metrics = nemo_rl.evaluate(config | {"data.train": held_out}, data={"x": prompts(1, first=9)}, reward=always)
    assert (metrics["validation/a/problems"], metrics["validation/x/problems"]) == (6, 1)


def test_a_finished_run_says_how_to_make_up_for_a_last_validation_that_failed(model_folder, capsys):
    config = tiny_grpo(model_folder()) | {"grpo.val_at_start": False, "data.validation.env.reward": lambda number: "?"}
    arguments = {"data": prompts(2), "validation": prompts(1, first=5), "reward": always}
    with pytest.raises(UserError, match="must return a list"):
        nemo_rl.train("grpo", config, **arguments)
    nemo_rl.train("grpo", config, **arguments)
    assert "nemo-rl eval --config run/config.yaml policy.model_name=run" in capsys.readouterr().out


def group(name, *scores):
    return Group(Problem("q", [], None, None, dataset=name), 0, tuple(Episode(score=score) for score in scores))


def test_a_failure_is_floored_within_its_set():
    failed = Score(0.0, {"f": None}, [Failure("raised", "error")])
    metrics = validation_metrics([group("a", Score(-9.0, {"f": -9.0})), group("a", failed), group("b", failed)])
    assert (metrics["validation/a/reward"], metrics["validation/b/reward"], metrics["validation/reward"]) == (-9, 0, -6)


def test_a_completion_that_the_judge_left_out_is_not_a_wrong_answer():
    right, left_out = Score(1.0, {"judge": 1.0}), Score(math.nan, {"judge": None}, [LeftOut("no reply", "outage")])
    metrics = validation_metrics([group(None, right, left_out), group(None, right, right)])
    assert [metrics[f"validation/{name}"] for name in ("accuracy", "reward", "pass@1", "pass@2")] == [1] * 4


@pytest.mark.slow
def test_three_stages_and_their_evaluation_on_two_sets_take_four_commands(model_folder, capsys):
    easy = write(Path("easy.jsonl"), [{"prompt": f"{n}+0", "answer": n} for n in range(3)])
    hard = write(Path("hard.jsonl"), [{"prompt": f"{n}*77", "answer": n * 77} for n in range(2)])
    small = ["cluster.runtime=local", "policy.optimizer.kwargs.lr=1e-2"]
    model = model_folder()
    for stage in ("sft", "dpo", "grpo"):
        keys = [f"policy.model_name={model}", f"{stage}.max_num_steps=1", f"{stage}.val_period=0"]
        assert main([stage, *small, *keys, f"logger.log_dir=results/{stage}"]) == 0
        model = f"results/{stage}"
    capsys.readouterr()
    sets = f"data.validation=[{{data_path:{easy}}},{{data_path:{hard}}}]"
    models = "policy.model_name=results/sft,results/dpo,results/grpo"
    assert main(["eval", "-m", models, sets, "cluster.runtime=local", "policy.generation.max_new_tokens=4"]) == 0

    table = r"easy +hard.*\n(?:.*\n)?.*results/sft.*%.*%.*\n.*results/dpo.*%.*%.*\n.*results/grpo.*%.*%"
    assert len(re.findall(table, capsys.readouterr().out)) == 1
    (folder,) = Path("results").glob("eval_*")
    assert main(["compare", str(folder)]) == 0
    assert re.search(table, capsys.readouterr().out)


def test_a_mistyped_model_is_found_before_any_is_evaluated(model_folder, capsys):
    assert main(["eval", "-m", f"policy.model_name={model_folder()},./nowhere", "cluster.runtime=local"]) == 1
    assert "nowhere" in capsys.readouterr().err and not Path("results").exists()
