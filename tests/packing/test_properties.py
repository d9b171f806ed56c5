"""The planner and the layout, against expectations that are worked out from plain lists."""

from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.batch import Batch
from nemo_rl.packing.bins import PACKERS
from nemo_rl.packing.layout import context_parallel_part, lay_out
from nemo_rl.packing.plan import Dynamic, Fixed, FlopsModel, Packed, plan

CONTEXT_SIZES = [(1,), (2,), (3,), (4,), (2, 1), (4, 2, 1), (6, 3, 1)]


@dataclass(frozen=True)
class Case:
    sequences: list[list[int]]
    masks: list[list[bool]]
    modes: dict  # by size of context-parallel group
    shards: int
    flops: FlopsModel

    @property
    def batch(self):
        return Batch.from_sequences(self.sequences, self.masks)

    @property
    def planned(self):
        return plan(self.batch, self.modes, self.flops, self.shards)


def target_places(mask):
    return [place for place, is_target in enumerate(mask) if is_target and place > 0]


@st.composite
def cases(draw):
    """Sequences that branch off each other, and a budget that holds the longest, often only just."""
    sequences = []
    for _ in range(draw(st.integers(1, 12))):
        stem = draw(st.sampled_from([*sequences, []]))
        stem = stem[: len(stem) - draw(st.integers(0, len(stem)))]
        sequences.append(stem + draw(st.lists(st.integers(1, 3), max_size=10)))
    masks = [draw(st.lists(st.sampled_from([True, True, False]), min_size=len(s), max_size=len(s))) for s in sequences]
    sizes, alignment = draw(st.just((1,)) | st.sampled_from(CONTEXT_SIZES)), draw(st.sampled_from([1, 2, 8]))
    longest = max([1, *(place for mask in masks for place in target_places(mask))])
    per_shard = -(-longest // (sizes[0] * alignment)) * alignment + draw(st.integers(0, 3) | st.integers(0, 60))
    algorithm, share = draw(st.sampled_from(list(PACKERS))), draw(st.sampled_from([True, True, False]))
    packed = {size: Packed(per_shard * size, alignment * size, algorithm, share) for size in sizes}
    dynamic = {sizes[0]: Dynamic(per_shard * sizes[0], alignment * sizes[0])}
    fixed = {sizes[0]: Fixed(draw(st.integers(1, 4)), alignment * sizes[0])}
    modes = draw(st.sampled_from([packed, packed, packed, dynamic, fixed]))
    flops = draw(st.sampled_from([FlopsModel(), FlopsModel(per_token=10, per_pair=1, per_target=20)]))
    return Case(sequences, masks, modes, sizes[0] * draw(st.integers(1, 3)), flops)


@given(cases())
def test_each_sequence_with_a_target_is_planned_once_and_within_the_budget(case):
    shards, taken = case.planned.shards, []
    assert len(shards) == case.shards
    for turn in zip(*shards, strict=True):
        for shard, microbatch in enumerate(turn):
            mode, (rows, width) = case.modes[microbatch.context], microbatch.shape
            assert microbatch == turn[shard - shard % microbatch.context]
            assert rows <= mode.rows if isinstance(mode, Fixed) else rows * width <= mode.budget
            assert width % mode.alignment == 0
            if shard % microbatch.context == 0:
                taken += microbatch.sequences
    assert sorted(taken) == [index for index, mask in enumerate(case.masks) if target_places(mask)]


def visible_rows(layout, row):
    """The rows that `row` attends to, under a causal mask that aligns queries and keys at their ends."""
    if layout.segments is None:
        return list(range(row - row % layout.tokens.shape[1], row + 1))
    queries, keys = layout.segments.query_offsets.tolist(), layout.segments.key_offsets.tolist()
    after = next(index for index, offset in enumerate(queries) if offset > row)
    places = list(range(keys[after - 1], keys[after] - (queries[after] - 1 - row)))
    return places if layout.segments.key_rows is None else layout.segments.key_rows[places].tolist()


@given(cases(), st.booleans())
def test_each_target_sees_exactly_its_own_prefix_at_the_right_positions(case, flat):
    for microbatch in case.planned.microbatches:
        size = microbatch.context
        whole = lay_out(case.batch.select(microbatch.sequences), microbatch, flat=flat or size > 1)
        parts = [context_parallel_part(whole, size, shard) for shard in range(size)]
        tokens = [token for part in parts for token in part.tokens.flatten().tolist()]
        positions = [position for part in parts for position in part.positions.flatten().tolist()]
        assert len(tokens) == microbatch.shape[0] * microbatch.shape[1]
        found = []
        for part in parts:
            slots = range(len(part.labels)) if part.targets is None else part.targets.tolist()
            for slot, row, label in zip(slots, part.sources.tolist(), part.labels.tolist(), strict=True):
                seen = [(positions[key], tokens[key]) for key in visible_rows(part, row)]
                assert seen[-1] == (part.positions.flatten()[row], part.tokens.flatten()[row])
                found.append((slot, (seen, label)))
        expected = [
            (list(enumerate(case.sequences[index][:place])), case.sequences[index][place])
            for index in microbatch.sequences
            for place in target_places(case.masks[index])
        ]
        assert sorted(found) == list(enumerate(expected))
