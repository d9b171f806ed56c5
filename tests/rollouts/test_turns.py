"""What the rewards of single turns do to floors, to a group's signal, and to stored samples."""

import math
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.base.failure import Failure
from nemo_rl.cli.compare.samples import shown_samples
from nemo_rl.data.mixture import Mixture
from nemo_rl.rollouts.curriculum import Curriculum, CurriculumState
from nemo_rl.rollouts.episode import Episode, Group, Interaction, floored, with_floors
from nemo_rl.rollouts.scores import Score
from nemo_rl.rollouts.signal import has_signal
from nemo_rl.rollouts.summary import samples
from nemo_rl.run.diagnostics import FLAT_STEPS, Diagnostics
from nemo_rl.tracking.folder import RunFolder
from nemo_rl.tracking.samples import as_records, as_table


def played(rewards, ending="finished"):
    """An episode of two tokens a turn."""
    total = math.fsum(rewards)
    score = Score(total, {"f": total}, turn_rewards=tuple(rewards), turn_parts={"f": tuple(rewards)})
    if ending == "error":
        score = Score(0.0, failures=[Failure("raised", "error")])
    return Episode(turn_lengths=(2,) * len(rewards), score=score, stop_reason=ending)


def test_failing_is_no_way_to_avoid_a_later_cost():
    _, failed, crashed = with_floors([played([5, -3]), played([0, 0], "error"), played([1, 0], "crash")])
    assert (failed.turn_returns.tolist(), crashed.turn_returns.tolist()) == ([0, -3], [1, -3])


EPISODES = st.builds(
    played, st.lists(st.integers(-3, 3), min_size=1, max_size=4), st.sampled_from(["finished", "error", "crash"])
)


@given(st.lists(EPISODES, min_size=1, max_size=5))
def test_from_no_turn_on_does_a_failed_or_unfinished_episode_beat_a_finished_one(episodes):
    lowered = with_floors(episodes)
    assert [episode.reward for episode in lowered] == floored([episode.reward for episode in episodes], episodes)
    finished = [episode for episode in episodes if episode.stop_reason == "finished"]
    assert finished == [episode for episode in lowered if episode.stop_reason == "finished"]
    for episode in lowered:
        returns = list(accumulate(episode.turn_rewards[::-1]))[::-1]
        for honest in finished if episode.stop_reason != "finished" else ():
            for turn in range(min(len(returns), len(honest.turn_lengths))):
                assert returns[turn] <= sum(honest.score.turn_rewards[turn:])


def test_rounding_gives_the_last_turn_no_reward():
    episode = played([0.1, 0.2, 0])
    assert replace(episode, score=replace(episode.score, reward=0.3)).turn_rewards.tolist() == [0.1, 0.2, 0]


EQUAL_SUMS = Group("row", 0, (played([1, 0]), played([0, 1]), Episode()))


def grpo_job(estimator):
    return GRPOJob.model_validate({"grpo": {"adv_estimator": {"name": estimator}}})


@pytest.mark.parametrize(("estimator", "learns"), [("grpo", False), ("gdpo", False), ("turn_returns", True)])
def test_equal_sums_teach_only_an_estimator_that_compares_turns(estimator, learns):
    job = grpo_job(estimator)
    assert has_signal(EQUAL_SUMS, job.compared) == learns

    curriculum = Curriculum(Mixture.of_rows(["row"]), 0.02, 0, 0, CurriculumState({}, {}), job.compared)
    curriculum.row(0)
    curriculum.record(0, EQUAL_SUMS)
    assert [state.scores.tolist() for state in curriculum.state().sets.values()] == [[learns]]

    warnings = []
    diagnostics = Diagnostics(job, lambda message, topic: warnings.append(message))
    for _ in range(FLAT_STEPS):
        diagnostics.check([EQUAL_SUMS], {"train/truncation_rate": 0})
    assert ["turn_returns" in warning for warning in warnings] == ([] if learns else [True])


def test_episodes_that_differ_only_in_length_have_no_signal():
    assert not has_signal(Group("row", 0, (played([0, 1]), played([0, 0, 1]))), "turn_returns")


def test_functions_that_make_up_for_each_other_teach_gdpo():
    group = Group("row", 0, tuple(Episode(score=Score(1.0, {"a": a, "b": 1 - a})) for a in (0.0, 1.0)))
    assert has_signal(group, grpo_job("gdpo").compared) and not has_signal(group, grpo_job("grpo").compared)


def test_stored_samples_show_each_turns_reward_and_advantage(tmp_path):
    talk = Interaction("hi", [{"role": "user", "content": "hi"}], opening=1)
    episodes = (
        replace(played([1, 0.5]), interaction=talk, advantage=np.float32([1, 2, -1, -1])),
        replace(played([0, 0]), interaction=talk, advantage=-1.0),
        replace(played([0, 0]), interaction=talk, score=Score()),
        played([1]),
    )
    problem = SimpleNamespace(prompt="hi", images=(), dataset=None, row=SimpleNamespace(columns={}, origin="data[0]"))
    records = as_records(samples([Group(problem, 0, episodes)]))
    assert [record["turn_rewards"] for record in records[:3]] == [[1, 0.5], [0, 0], None]
    assert [record["turn_advantages"] for record in records[:3]] == [[1.5, -1], [-1, -1], None]
    assert "turn_rewards" not in records[3]
    assert [row["turn_advantages"] for row in as_table(1, records)] == ["[1.5, -1.0]", "[-1.0, -1.0]", None, None]

    with RunFolder(tmp_path) as folder:
        folder.append("rollouts.jsonl", [{"step": 1, **record} for record in records])
    best, _ = shown_samples(tmp_path / "rollouts.jsonl")[1]
    assert best.why[0].endswith("turn 1: reward 1, advantage 1.5\nturn 2: reward 0.5, advantage -1")
