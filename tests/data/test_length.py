"""The limit on a sequence follows from the data, and no row is lost to a limit unless the user says so."""

import pytest

from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.cli.estimate import command as estimate
from nemo_rl.cli.estimate.gpus import GPUS
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from tests.support import jobs, local
from tests.support.data import write

COMMANDS = ["sft", "dpo", "grpo"]


def rows_of(command, *lengths):
    reply = {"chosen": "1", "rejected": "2"} if command == "dpo" else {"answer": "1"}
    return [{"question": str(number).ljust(length, "x"), **reply} for number, length in enumerate(lengths)]


@pytest.mark.parametrize("command", COMMANDS)
def test_with_no_limit_every_row_that_the_model_can_hold_is_kept(inputs, command):
    assert len(inputs.prepared(command, rows_of(command, 5, 1500, 1900)).train) == 3


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("overrides", "limit"),
    [([], "2,048 positions"), (["policy.max_total_sequence_length=512"], "policy.max_total_sequence_length=512")],
)
def test_rows_past_a_limit_are_refused_with_their_count_until_the_user_chooses(inputs, command, overrides, limit):
    rows = rows_of(command, 5, 2100, 6, 2200)
    for _ in range(2):  # the second time from the cache
        with pytest.raises(UserError, match=rf"2 of 4 rows.*{limit}.*line 2.*data\.overlong=drop.*truncate"):
            inputs.prepared(command, rows, *overrides)
    assert len(inputs.prepared(command, rows, *overrides, "data.overlong=drop").train) == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_validation_rows_past_a_limit_are_refused_too(inputs, command):
    held = write(inputs.folder / "held.jsonl", rows_of(command, 7, 2100))
    with pytest.raises(UserError, match=r"held\.jsonl: 1 of 2 rows"):
        inputs.prepared(command, rows_of(command, 5), f"data.validation.data_path={held}")


def test_evaluation_keeps_long_problems_in_its_denominator(inputs, capsys):
    def evaluate(*lengths):
        held = write(inputs.folder / "held.jsonl", rows_of("grpo", *lengths))
        local.run("eval", [f"policy.model_name={inputs.model}", f"data.validation.data_path={held}", "dry_run=true"])

    evaluate(5, 1100, 1200)
    assert "on 3 problems" in capsys.readouterr().out
    with pytest.raises(UserError, match="1 of 2 rows"):
        evaluate(5, 2100)


def test_a_prompt_that_leaves_almost_no_room_counts_as_too_long(inputs):
    rows, limit = rows_of("grpo", 5, 500, 600), "policy.max_total_sequence_length=512"
    with pytest.raises(UserError, match=r"2 of 3 rows.*fewer than 64 tokens"):
        inputs.prepared("grpo", rows, limit)
    assert len(inputs.prepared("grpo", rows, limit, "data.overlong=drop").train) == 1
    assert len(inputs.prepared("grpo", rows, limit, "data.overlong=truncate").train) == 2


def test_a_prompt_over_its_own_limit_is_refused(inputs):
    with pytest.raises(UserError, match=r"1 of 2 rows.*data\.max_input_seq_length=20"):
        inputs.prepared("grpo", rows_of("grpo", 5, 50), "data.max_input_seq_length=20")


def test_a_long_completion_needs_no_second_setting_but_must_fit_the_model(inputs):
    assert len(inputs.prepared("grpo", rows_of("grpo", 5), "policy.generation.max_new_tokens=1500").train) == 1
    with pytest.raises(UserError, match="2,048 positions"):
        inputs.prepared("grpo", rows_of("grpo", 5), "policy.generation.max_new_tokens=3000")


def test_a_stated_budget_is_checked_against_the_data(inputs):
    budget = "policy.sequence_packing.train_mb_tokens=64"
    assert len(inputs.prepared("sft", rows_of("sft", 5), budget).train) == 1
    with pytest.raises(UserError, match="train_mb_tokens=64 cannot hold the longest sequence; raise it to 1"):
        inputs.prepared("sft", rows_of("sft", 100), budget)


def test_documents_are_joined_into_windows_of_a_moderate_size(inputs):
    assert list(map(len, inputs.prepared("sft", [{"text": "x" * 2499}]).train)) == [1024, 1024, 452]


def test_a_teacher_with_fewer_positions_sets_the_limit(model_folder, tmp_path):
    rows = write(tmp_path / "a.jsonl", [{"prompt": "1"}, {"prompt": "1" * 100}])
    models = [f"policy.model_name={model_folder()}", f"teacher.model_name={model_folder(max_position_embeddings=64)}"]
    with pytest.raises(UserError, match=r"1 of 2 rows.*the teacher's 64 positions"):
        local.run("distillation", [*models, f"data.train.data_path={rows}", "dry_run=true"])


@pytest.mark.parametrize("packs", ["true", "false"])
def test_a_row_longer_than_the_default_microbatch_is_trained_on(model_folder, tmp_path, packs):
    rows = write(tmp_path / "a.jsonl", [{"prompt": "1", "completion": "2" * 2500}])
    model = model_folder(max_position_embeddings=4096, num_hidden_layers=1)
    overrides = [f"policy.model_name={model}", f"data.train.data_path={rows}", f"logger.log_dir={tmp_path / 'run'}"]
    batching = [f"policy.sequence_packing.enabled={packs}", "policy.dynamic_batching.enabled=true"]
    local.run("sft", [*overrides, *batching, "checkpointing.enabled=false"])
    (step,) = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert step["train/global_valid_toks"] == 2501


def test_an_estimate_is_for_the_longest_row_of_the_data(inputs, monkeypatch):
    class Simulated(Exception):
        pass

    def simulate(setups):
        raise Simulated(setups[0].worker.config.max_total_sequence_length)

    monkeypatch.setattr(estimate, "simulate", simulate)
    rows = rows_of("sft", 5, 1500)
    with pytest.raises(Simulated) as simulated:
        estimate.estimate(compose(SFTJob, inputs.overrides(rows)), next(iter(GPUS.values())))
    assert 1500 < simulated.value.args[0] < 1520


@pytest.mark.slow
@pytest.mark.parametrize(
    ("positions", "overrides", "said"),
    [
        (262_144, [], "32,768 tokens. policy.max_total_sequence_length"),
        (262_144, ["policy.max_total_sequence_length=65536"], "65,536 tokens."),
        (4096, [], "4,096 tokens."),
    ],
)
def test_with_no_limit_an_episode_has_a_length_that_an_engine_can_hold(
    model_folder, capsys, positions, overrides, said
):
    model = model_folder(max_position_embeddings=positions)
    talk = ["env.user=tests.support.programs:two_more_turns", "env.reward=tests.support.programs:wordy"]
    local.run("grpo", [f"policy.model_name={model}", *talk, *overrides, "dry_run=true"])
    assert said in capsys.readouterr().out
