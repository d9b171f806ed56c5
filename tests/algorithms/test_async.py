"""Whole asynchronous runs."""

import re
import shutil

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.config.compose import compose
from nemo_rl.errors import Diverged, UserError
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.policy.driver import Policy
from tests.support import jobs, local
from tests.support.data import write
from tests.support.outcome import outcome

KEY = "grpo.async_grpo."
AGE, ROWS = f"{KEY}max_trajectory_age_steps", 13
TWO_RANKS = "cluster.cpu_workers=2"
FROZEN = "policy.optimizer.kwargs.lr=0"


def job(model, folder, *overrides, recipe="async"):
    folder.mkdir(exist_ok=True)
    rows = [{"prompt": f"task {n}", "number": n, "folder": str(folder)} for n in range(ROWS)]
    return [
        *(f"recipe={recipe}", f"policy.model_name={model}", f"logger.log_dir={folder / 'run'}", "data.shuffle=false"),
        *(f"data.train.data_path={write(folder / 'rows.jsonl', rows)}", "env.num_workers=2"),
        *(
            "grpo={max_num_steps:null,num_prompts_per_step:2,num_generations_per_prompt:3}",
            "policy.generation.max_new_tokens=20",
        ),
        *("env.reward=tests.support.rewards:largest_id", "policy.optimizer.kwargs.lr=1e-4", *overrides),
    ]


def read(folder, name="metrics"):
    return [row for row in jobs.read_lines(folder / "run" / f"{name}.jsonl") if row["step"]]


def column(folder, name):
    return [row[name] for row in read(folder)]


def trained(folder):
    """The number of each group's row, in order."""
    samples = {
        (sample["step"], sample["group"]): sample
        for sample in read(folder, "rollouts")
        if sample["advantage"] is not None
    }
    return [sample["columns"]["number"] for sample in samples.values()]


@pytest.mark.parametrize("more", [[], ["grpo.use_dynamic_sampling=true", "env.reward=tests.support.rewards:rarely"]])
def test_age_0_is_the_synchronous_run_and_adds_the_metrics_that_the_manual_lists(model_folder, tmp_path, more):
    local.run("grpo", job(model_folder(), tmp_path, f"{AGE}=0", *more))
    (tmp_path / "run").rename(tmp_path / "async")
    local.run("grpo", job(model_folder(), tmp_path, *more, recipe="tis"))
    (ours, *state), (theirs, *expected) = outcome(tmp_path / "async"), outcome(tmp_path / "run")
    assert (
        state == expected
        and [{name: logged[name] for name in row} for logged, row in zip(ours, theirs, strict=True)] == theirs
    )
    table = (
        (jobs.ROOT / "docs/reference/metrics.md")
        .read_text()
        .partition("| Asynchronous runs only")[2]
        .partition("\n\n")[0]
    )
    added = jobs.read_lines(tmp_path / "async/metrics.jsonl")[0].keys() - read(tmp_path)[0].keys()
    assert added == set(re.findall(r"^\| `(.*?)`", table, re.MULTILINE))


def test_with_frozen_weights_each_prompt_gets_the_samples_of_a_synchronous_run(model_folder, tmp_path):
    samples = []
    for recipe in ("async", "tis"):
        local.run("grpo", job(model_folder(), folder := tmp_path / recipe, FROZEN, recipe=recipe))
        samples.append(sorted((sample["prompt"], sample["completion"]) for sample in read(folder, "rollouts")))
        assert max(column(folder, "train/token_mult_prob_error")) < 1.001
    assert samples[0] == samples[1] and len(samples[0]) == 3 * ROWS


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        [f"{KEY}in_flight_weight_updates=false", "policy.train_global_batch_size=3", TWO_RANKS],
        [f"{KEY}recompute_kv_cache_after_weight_updates=true", "policy.lora.enabled=true"],
        ["policy.megatron_cfg.enabled=true", "loss_fn.truncated_importance_sampling_type=icepop", TWO_RANKS],
        ["grpo.use_dynamic_sampling=true", "env.reward=tests.support.rewards:rarely"],
        ["env.tools=tests.support.programs:add", "loss_fn.truncated_importance_sampling_type=seq-mask-tis"],
        ["env.agent=tests.support.openai_agent:with_openai", "grpo.max_rollout_turns=3"],
    ],
    ids=["drained", "lora", "megatron", "dynamic", "tools", "agent"],
)
def test_each_prompt_is_trained_on_once_within_the_age_limit(tool_folder, two_ranks, tmp_path, more):
    local.run("grpo", job(tool_folder(), tmp_path, *more), two_ranks if TWO_RANKS in more else None)
    numbers, ages = trained(tmp_path), column(tmp_path, "train/trajectory_age_max")
    assert len(set(numbers)) == len(numbers) == ROWS - sum(column(tmp_path, "train/discarded_groups"))
    assert ages[0] == 0 and max(ages) in (1, 2) and not any(column(tmp_path, "train/overdue_groups"))
    assert any(column(tmp_path, "train/grad_norm")) and read(tmp_path)[0]["train/token_mult_prob_error"] < 1.001


def slow_job(model, folder, steps, *more):
    (folder / "steps").write_text(str(steps))
    return job(model, folder, "env.environment=tests.support.programs:Slow", *more)


def test_the_trainer_passes_a_long_episode_and_trains_on_it_when_it_is_due(tool_folder, tmp_path):
    local.run("grpo", slow_job(tool_folder(), tmp_path, 2))
    assert sorted(numbers := trained(tmp_path)) == list(range(ROWS)) and numbers[4] == 0


def test_with_a_limit_on_waiting_it_is_discarded_and_named(tool_folder, tmp_path, capsys):
    local.run("grpo", slow_job(tool_folder(), tmp_path, 99, f"{KEY}max_wait_seconds=0.2"))
    lines = [
        int(event["row"].rpartition(" ")[2]) for event in read(tmp_path, "events") if event["event"] == "discarded"
    ]
    assert 1 in lines and sorted(trained(tmp_path) + [line - 1 for line in lines]) == list(range(ROWS))
    assert (
        sum(column(tmp_path, "train/discarded_groups")) == sum(column(tmp_path, "train/overdue_groups")) == len(lines)
    )
    output = capsys.readouterr().out
    assert "long episodes are trained on less" in output and "the trainer waited for rollouts" in output


@pytest.mark.slow
@pytest.mark.parametrize("change", [[], [f"{KEY}enabled=false"]])
def test_a_resumed_run_keeps_finished_groups_and_starts_the_others_again(tool_folder, tmp_path, monkeypatch, change):
    def fail_in_step_2(self, *arguments):
        return 1 / 0 if self.steps else forward_backward(self, *arguments)

    forward_backward, overrides = Policy.forward_backward, slow_job(tool_folder(), tmp_path, 99)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Policy, "forward_backward", fail_in_step_2)
        local.run("grpo", overrides)
    ((_, prompts),) = (index.values() for index in jobs.read_lines(tmp_path / "run/checkpoints/step_1/buffer.json"))
    assert len(prompts) == 4 and prompts[0].keys() == {"position", "seed", "version"}
    (tmp_path / "steps").write_text("0")
    local.run("grpo", [*overrides, *change])
    assert sorted(trained(tmp_path)) == list(range(ROWS))
    assert not (tmp_path / "run/checkpoints/step_7/buffer.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("mend", ["the code", "an outage"])
def test_a_resume_trains_on_no_failure_and_no_reward_of_older_code(model_folder, tmp_path, mend):
    code = "import os\ndef score(number, folder):\n    assert number[0] < 4 or os.path.exists(folder[0] + '/up')\n"
    (tmp_path / "judge.py").write_text(code + "    return [1, 2, 3]\n")
    overrides = job(model_folder(), tmp_path, f"env.reward={tmp_path}/judge.py:score", "checkpointing.save_period=1")
    overrides.append("checkpointing.keep_top_k=null")
    with pytest.raises(UserError, match="The reward failed for all"):
        local.run("grpo", overrides)
    if mend == "the code":  # from the first checkpoint, which holds sound groups too
        for later in tmp_path.glob("run/checkpoints/step_[2-9]"):
            shutil.rmtree(later)
        (tmp_path / "judge.py").write_text(code + "    return [4, 5, 6]\n")
        overrides.append("checkpointing.allow_changes=true")
    # Timing decides how many steps took a failed group beside a sound one, before one had only failures.
    done = len(list(tmp_path.glob("run/checkpoints/step_*")))
    (tmp_path / "up").touch()
    local.run("grpo", overrides)
    assert sorted(trained(tmp_path)) == list(range(ROWS))
    assert set(column(tmp_path, "train/reward")[done:]) == {5 if mend == "the code" else 2}
    assert set(column(tmp_path, "train/reward_failures")[done:]) == {0}


def test_a_validation_has_one_version_of_the_weights(model_folder, tmp_path, monkeypatch):
    def recording(self, requests):
        greedy.update(number for number, request in requests.items() if request.sampling.temperature == 0)
        finished = generate(self, requests)
        versions.extend(
            set(completion.versions.tolist()) for number, completion in finished.items() if number in greedy
        )
        return finished

    generate, greedy, versions = TransformersEngine.generate, set(), []
    monkeypatch.setattr(TransformersEngine, "generate", recording)
    local.run("grpo", job(model_folder(), tmp_path, "data.train.split_validation_size=3", "grpo.val_period=2"))
    assert versions == [{version} for version in (0, 2, 4, 5) for _ in range(3)]


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_warning_tells_staleness_from_a_refit_that_does_nothing(
    model_folder, tmp_path, monkeypatch, capsys, is_broken
):
    def ignore(self, weights):
        for name, tensor in weights.items():
            self._refit.add(name, tensor.shape)

    if is_broken:
        monkeypatch.setattr(TransformersEngine, "load_weights", ignore)
    local.run("grpo", job(model_folder(), tmp_path, "policy.optimizer.kwargs.lr=1e-2"))
    output = capsys.readouterr().out
    assert ("Generator and trainer disagree" in output, "The rollouts are stale" in output) == (
        is_broken,
        not is_broken,
    )


def test_an_error_in_the_background_ends_the_run_with_its_cause(model_folder, tmp_path, monkeypatch):
    def fail_later(self, requests):
        if self._refit.version == 2:
            raise Diverged("Not finite.")
        return generate(self, requests)

    generate = TransformersEngine.generate
    monkeypatch.setattr(TransformersEngine, "generate", fail_later)
    with pytest.raises(Diverged, match="Not finite"):
        local.run("grpo", job(model_folder(), tmp_path))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{KEY}enabled=true"], "colocated generator has no GPU while the policy trains"),
        (
            [
                "recipe=async",
                "loss_fn={use_importance_sampling_correction:false,truncated_importance_sampling_ratio:null}",
            ],
            "older weights",
        ),
        (["recipe=async", f"{AGE}=-1"], "greater than or equal to 0"),
        (
            [
                "recipe=async",
                KEY[:-1] + "={in_flight_weight_updates:false,recompute_kv_cache_after_weight_updates:true}",
            ],
            "would be ignored",
        ),
        (["loss_fn.truncated_importance_sampling_type=icepop"], "needs truncated_importance_sampling_ratio"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(GRPOJob, overrides)
