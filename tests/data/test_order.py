from nemo_rl.data.mixture import Mixture
from nemo_rl.data.order import permuted_index
from nemo_rl.data.schedule import Schedule


def schedule_of(rows, per_step, max_steps, max_epochs, seed):
    return Schedule(Mixture.of_rows(rows, seed), per_step, max_steps, max_epochs)


def steps(schedule):
    return [schedule.rows_of(step) for step in range(1, len(schedule) + 1)]


def test_epochs_run_into_each_other_and_lose_no_row():
    assert steps(schedule_of("abcde", 4, max_steps=99, max_epochs=2, seed=None)) == [[*"abcd"], [*"eabc"], [*"de"]]
    assert steps(schedule_of("ab", 3, max_steps=2, max_epochs=None, seed=None)) == [[*"aba"], [*"bab"]]


def test_each_epoch_and_seed_has_an_order_of_its_own():
    first, second = steps(schedule_of(range(20), 20, 2, None, seed=1))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert (
        first
        == steps(schedule_of(range(20), 20, 1, None, seed=1))[0]
        != steps(schedule_of(range(20), 20, 1, None, 2))[0]
    )


def test_every_count_is_permuted_and_the_order_is_the_one_that_stored_runs_have():
    assert all(
        sorted(permuted_index(position, count, "k") for position in range(count)) == [*range(count)]
        for count in range(1, 70)
    )
    assert schedule_of(range(1000), 6, 1, None, seed=42).rows_of(1) == [408, 167, 526, 592, 151, 20]


def test_with_no_limit_there_is_one_epoch_and_an_extended_run_skips_no_row():
    assert steps(schedule_of("abcde", 4, None, None, seed=None)) == [[*"abcd"], [*"e"]]
    extended = schedule_of("abcde", 4, None, 2, seed=None).resumed(step=2, position=5)
    assert [extended.rows_of(step) for step in range(3, len(extended) + 1)] == [[*"abcd"], [*"e"]]
