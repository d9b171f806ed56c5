from collections import Counter
from dataclasses import replace

import pytest

from nemo_rl.data.mixture import MixedSet, Mixture
from nemo_rl.rollouts.curriculum import Curriculum, CurriculumState, learning_signal
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.scores import Score

NAN = float("nan")


def curriculum(saved=None, position=0):
    """A row is its set's name and its number."""
    sets = [(MixedSet(name, 10, name, weight), [(name, n) for n in range(10)]) for name, weight in (("a", 3), ("b", 1))]
    return Curriculum(Mixture.of(sets, seed=0), 0.02, 0, position, saved or CurriculumState({}, {}))


def play(chooser, positions, rewards_of):
    drawn = []
    for position in positions:
        drawn.append(row := chooser.row(position))
        chooser.record(position, Group(row, 0, tuple(Episode(score=Score(reward)) for reward in rewards_of(row))))
    return drawn


def only_the_first_varies(row):
    return [0, 1] if row[1] == 0 else [row[1] % 2] * 2


@pytest.mark.parametrize(
    ("rewards", "signal"), [([0, 1], 1), ([1, 1], 0), ([0, 0, 0, 1], 0.75), ([-5, -5, -5, 15], 0.75), ([0.3, 0.3], 0)]
)
def test_the_signal_is_highest_at_a_pass_rate_of_a_half_whatever_the_scale(rewards, signal):
    assert learning_signal(rewards) == signal


def test_the_first_pass_has_every_prompt_and_later_ones_prefer_those_that_vary_within_each_set():
    drawn = play(curriculum(), range(400), only_the_first_varies)
    assert sorted([row for row in drawn if row[0] == "a"][:10]) == [("a", n) for n in range(10)]
    assert Counter(name for name, _ in drawn) == {"a": 300, "b": 100}
    assert sum(number == 0 for _, number in drawn[100:]) > 0.75 * 300


def test_a_prompt_that_becomes_solvable_comes_back():
    chooser = curriculum()
    play(chooser, range(100), only_the_first_varies)
    drawn = play(chooser, range(100, 700), lambda row: [0, 1] if row[1] == 4 else [1, 1])
    assert sum(number == 4 for _, number in drawn[-200:]) > 0.75 * 200


def test_a_group_that_was_left_out_is_no_result():
    chooser = curriculum()
    play(chooser, range(200), lambda row: [NAN, 1])
    assert chooser.skipped == 0


def test_a_stored_curriculum_goes_on_exactly_with_the_prompts_that_are_under_way(tmp_path):
    unbroken = curriculum()
    play(unbroken, range(60), only_the_first_varies)
    under_way = [unbroken.row(position) for position in range(60, 68)]
    snapshot = unbroken.state()
    expected = play(unbroken, range(60, 200), only_the_first_varies)
    snapshot.write(tmp_path)  # after the curriculum has gone on, as when a step is saved after an error
    saved = CurriculumState.read(tmp_path)
    assert play(curriculum(saved, 60), range(60, 200), only_the_first_varies) == expected
    assert expected[:8] == under_way

    forgetful = curriculum(replace(saved, under_way={}).without_results(), 60)
    assert len(set(play(forgetful, range(60, 68), only_the_first_varies))) > 5 and forgetful.skipped == 0
