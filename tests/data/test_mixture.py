from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl.data.mixture import Interleaving, MixedSet, Mixture, MixtureState
from nemo_rl.data.schedule import Schedule

WEIGHTS = st.lists(st.integers(0, 1000) | st.floats(1e-6, 1e6), min_size=2, max_size=12).filter(any)


def mixture(seed=1, **sets):
    """Each set is its size, or its size and its weight. A row is its set's name and its number."""
    entries = []
    for name, value in sets.items():
        size, weight = value if isinstance(value, tuple) else (value, None)
        entries.append((MixedSet(name, size, f"digest of {name}", weight), [(name, row) for row in range(size)]))
    return Mixture.of(entries, seed)


def rows(mixed, start, end):
    return [mixed.row(position) for position in range(start, end)]


def check_shares(weights, positions):
    interleaving = Interleaving(weights)
    fractions = [Fraction(str(weight)) for weight in weights]
    shares = [fraction / sum(fractions) for fraction in fractions]
    counts = [0] * len(weights)
    for position in range(positions):
        index, earlier_draws = interleaving.draw(position)
        assert earlier_draws == counts[index]
        counts[index] += 1
        assert all(abs(count - share * (position + 1)) < 1 for count, share in zip(counts, shares, strict=True))
    assert interleaving.counts(positions) == counts


@settings(max_examples=30)
@given(WEIGHTS)
def test_after_any_number_of_rows_each_set_is_within_one_row_of_its_share(weights):
    check_shares(weights, 200)


def test_the_shares_hold_across_blocks_and_a_position_does_not_depend_on_what_was_asked_before():
    check_shares([0.3, 0.1, 0.599, 0.001], 9000)
    forwards, backwards = Interleaving([5, 3, 1]), Interleaving([5, 3, 1])
    positions = range(0, 30_000, 997)
    assert [forwards.draw(p) for p in positions] == [backwards.draw(p) for p in reversed(positions)][::-1]


def test_without_weights_each_epoch_has_every_row_once():
    mixed = mixture(a=7, b=2, c=30)
    first, second = rows(mixed, 0, 39), rows(mixed, 39, 78)
    assert len(set(first)) == 39 and sorted(first) == sorted(second) and first != second


def test_a_set_without_a_weight_has_the_weight_1_and_a_small_set_repeats_in_whole_passes():
    drawn = rows(mixture(a=(3, 3), b=100, c=(5, 0)), 0, 40)
    assert Counter(name for name, _ in drawn) == {"a": 30, "b": 10}
    of_a = [row for name, row in drawn if name == "a"]
    assert all(sorted(of_a[start : start + 3]) == [0, 1, 2] for start in range(0, 30, 3))


def test_the_order_of_the_list_does_not_matter_and_sets_of_one_size_are_shuffled_differently():
    drawn = rows(mixture(a=20, b=20), 0, 40)
    assert drawn == rows(mixture(b=20, a=20), 0, 40)
    assert [row for name, row in drawn if name == "a"] != [row for name, row in drawn if name == "b"]


def test_the_order_is_the_one_that_stored_runs_have():
    assert rows(mixture(a=(9, 2), b=(9, 1)), 0, 6) == [("a", 4), ("a", 0), ("b", 6), ("a", 8), ("a", 7), ("b", 4)]


def test_a_stored_mixture_goes_on_exactly(tmp_path):
    mixed = mixture(a=(5, 2), b=(9, 1))
    mixed.state.write(tmp_path)
    resumed = mixture(a=(5, 2), b=(9, 1)).continuing(MixtureState.read(tmp_path), 7)
    assert rows(resumed, 7, 50) == rows(mixed, 7, 50)


def test_after_a_change_the_new_shares_hold_and_an_unchanged_set_finishes_its_pass():
    before = mixture(a=10)
    after = mixture(a=(10, 1), b=(4, 3)).continuing(before.state, 6)
    drawn = rows(after, 6, 22)
    assert Counter(name for name, _ in drawn) == {"a": 4, "b": 12}
    assert [row for row in drawn if row[0] == "a"] == rows(before, 6, 10)
    again = mixture(a=(10, 1), b=(4, 3)).continuing(after.state, 13)
    assert rows(again, 13, 22) == drawn[7:]
    with pytest.raises(IndexError):
        after.row(5)


@pytest.mark.parametrize(("sets", "rows_left"), [({"a": (10, 2)}, 4), ({"b": 8}, 8), ({"a": 10, "b": 8}, 12)])
def test_an_epoch_counts_only_what_the_present_sets_have_given(sets, rows_left):
    changed = mixture(**sets).continuing(mixture(a=10).state, 6)
    schedule = Schedule(changed, per_step=2, max_steps=None, max_epochs=1).resumed(step=3, position=6)
    assert len(schedule) == 3 + rows_left // 2


def test_a_second_set_with_the_same_rows_is_new_and_a_renamed_set_is_not():
    def of_one_file(*names):
        return Mixture.of([(MixedSet(name, 10, "same"), range(10)) for name in names], seed=1)

    added = of_one_file("a", "b").continuing(of_one_file("a").state, 6).state.sets
    renamed = of_one_file("b", "c").continuing(of_one_file("a").state, 6).state.sets
    for sets in (added, renamed):
        assert [mixed.drawn_before for mixed in sets] == [6, 0] and sets[0].shuffle_key != sets[1].shuffle_key


def test_the_repeats_of_a_small_set_do_not_use_up_the_epoch_of_a_new_one():
    changed = mixture(small=(4, 1), new=(12, 1)).continuing(mixture(small=(4, 1), big=(36, 1)).state, 40)
    assert len(Schedule(changed, 2, None, 1).resumed(step=20, position=40)) == 20 + 12 // 2


def test_the_rows_between_two_positions_list_a_repeating_set_once():
    mixed = mixture(a=(2, 1), b=(50, 1))
    assert sorted(mixed.rows_between(3, 23)) == sorted(set(rows(mixed, 3, 23)))
