"""Building the tensors of one microbatch, and splitting them among the ranks of a context-parallel group.

A worker calls `lay_out` for each microbatch of its plan, and then `context_parallel_part` to get its rank's rows. A
*row* is one position in the flattened input of the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.packing.plan import Microbatch
from nemo_rl.packing.segments import Forest, ImageBlock, Segments

# Context parallelism cuts a segment into chunks if its rows are at least this fraction of one rank's rows.
_LONG_SEGMENT_SHARE = 1 / 8


@dataclass(frozen=True)
class Layout:
    """The model's input for one microbatch, and where its targets are. All tensors are on the host."""

    tokens: Tensor  # [1, width] if packed, and [sequences, width] if padded
    positions: Tensor  # shaped like `tokens`
    segments: Segments | None  # None if padded
    forest: Forest | None  # None if padded
    # For each target, in the batch's order: the row that predicts it, and its token. A shared row may predict several
    # targets, so the targets' tokens are not the input shifted by one.
    sources: Tensor  # [targets]
    ids: Tensor  # [targets, 1 + given]: the target's token, and then the ids in the column `given_ids`
    # Two tensors with an entry for each input token of each sequence, shared or not: its sequence, and its row.
    members: tuple[Tensor, Tensor]
    # For router replay, [*tokens.shape, MoE layers, top k]: the sampler's experts, or -1 to let the router choose.
    experts: Tensor | None
    origins: Tensor  # shaped like `tokens`: each token's index in the batch's `tokens`, or -1 for padding
    image_blocks: list[ImageBlock]
    targets: Tensor | None = None  # under context parallelism: which of the microbatch's targets this rank has

    def gather(self, column: Tensor, padding: int) -> Tensor:
        """Lay out a column that has a row for each token of the batch. The result is [*tokens.shape, ...]."""
        return _gather(column, self.origins, padding)

    @property
    def labels(self) -> Tensor:
        """[targets]: the token of each target."""
        return self.ids[:, 0]

    @property
    def multiplicities(self) -> Tensor:
        """Shaped like `tokens`: how many sequences each token belongs to, which is 0 for padding."""
        _, rows = self.members
        return rows.bincount(minlength=self.tokens.numel()).view_as(self.tokens)


def lay_out(batch: Batch, microbatch: Microbatch, pad_id: int = 0, flat: bool = False) -> Layout:
    """Build the tensors of a microbatch.

    Args:
        batch: Only the microbatch's sequences, in its order.
        microbatch: The microbatch, from a plan.
        pad_id: The token to pad with.
        flat: Give a padded microbatch the form of a packed one, in which each padded sequence is a segment.
    """
    height, width = microbatch.shape
    origins = torch.full((height * width,), -1)
    positions = torch.zeros(height * width, dtype=torch.long)
    image_blocks = []

    no_rows = torch.zeros(0, dtype=torch.long)
    sequence_rows = no_rows  # the row of each input token of the current sequence
    sources = [no_rows]
    member_rows = [no_rows]
    segment_keys = []
    query_lengths = []
    next_row = 0
    starts = batch.offsets.tolist()[:-1]
    for start, length, shared in zip(starts, batch.fed_lengths.tolist(), microbatch.shared, strict=True):
        new_tokens = length - shared
        in_layout = slice(next_row, next_row + new_tokens)
        origins[in_layout] = torch.arange(start + shared, start + length)
        positions[in_layout] = torch.arange(shared, length)
        sequence_rows = torch.cat([sequence_rows[:shared], torch.arange(in_layout.start, in_layout.stop)])
        predicts_target = batch.mask[start + 1 : start + length + 1]
        sources.append(sequence_rows[predicts_target])
        member_rows.append(sequence_rows)
        if batch.images:
            image_blocks += _image_blocks(batch.feature_rows[start : start + length] >= 0, sequence_rows, shared)
        if new_tokens:
            segment_keys.append(sequence_rows)
            query_lengths.append(new_tokens)
        next_row += new_tokens if microbatch.packed else width

    segments = None
    if microbatch.packed:
        if next_row < width:  # the padding is a segment too, so that the offsets cover every row
            segment_keys.append(torch.arange(next_row, width))
            query_lengths.append(width - next_row)
        shares_prefixes = query_lengths != [len(keys) for keys in segment_keys]
        segments = Segments.of(query_lengths, segment_keys, gather=shares_prefixes)
    elif flat:
        segments = Segments.of([width] * height, list(torch.arange(height * width).split(width)), gather=False)

    shape = (1, height * width) if segments else (height, width)
    labels = batch.tokens[batch.mask][:, None]
    given_ids = batch.per_target.get("given_ids", labels[:, :0])
    origins = origins.view(shape)
    experts = batch.per_token.get("experts")
    return Layout(
        tokens=_gather(batch.tokens, origins, pad_id),
        positions=positions.view(shape),
        segments=segments,
        forest=Forest(segments) if segments else None,
        sources=torch.cat(sources),
        ids=torch.cat([labels, given_ids], 1),
        members=(torch.arange(len(batch)).repeat_interleave(batch.fed_lengths), torch.cat(member_rows)),
        experts=None if experts is None else _gather(experts, origins, -1),
        origins=origins,
        image_blocks=image_blocks,
    )


def _gather(column: Tensor, origins: Tensor, padding: int) -> Tensor:
    return torch.cat([column, column.new_full((1, *column.shape[1:]), padding)])[origins]


def _image_blocks(is_placeholder: Tensor, sequence_rows: Tensor, shared: int) -> list[ImageBlock]:
    """The runs of placeholders in a sequence, after the `shared` tokens that it takes from an earlier one."""
    edges = shared + torch.nn.functional.pad(is_placeholder[shared:], (1, 1)).diff().nonzero().view(-1, 2)
    return [
        ImageBlock(sequence_rows[start:end], torch.arange(start, end), keys=sequence_rows[:end])
        for start, end in edges.tolist()
    ]


@dataclass(frozen=True)
class RowRange:
    """Some consecutive rows of a segment, counted from the segment's first row."""

    segment: int
    start: int
    stop: int


def split_rows(query_lengths: Sequence[int], key_lengths: Sequence[int], ranks: int) -> list[list[RowRange]]:
    """Give each context-parallel rank the same number of the segments' rows, whose total `ranks` must divide.

    A long segment is cut into two chunks per rank, and rank r gets the r-th chunk from each end, which evens out the
    cost of causal attention. Short segments, and the remainders of long ones, are handed out in order. So no segment
    needs padding.
    """
    by_rank: list[list[RowRange]] = [[] for _ in range(ranks)]
    remainders = []
    shortest_to_chunk = _LONG_SEGMENT_SHARE * sum(query_lengths) / ranks
    for segment, (rows, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        # Each chunk gathers the shared prefix again, which is not worth it for a segment shorter than that prefix.
        prefix_length = keys - rows
        chunk_size = rows // (2 * ranks) if rows >= max(shortest_to_chunk, prefix_length) else 0
        remainder = rows - 2 * ranks * chunk_size
        if remainder:
            remainders.append(RowRange(segment, 0, remainder))
        if chunk_size:
            for chunk in range(2 * ranks):
                start = remainder + chunk * chunk_size
                by_rank[min(chunk, 2 * ranks - 1 - chunk)].append(RowRange(segment, start, start + chunk_size))

    rows_per_rank = sum(piece.stop for piece in remainders) // ranks
    handed_out = 0
    for piece in remainders:
        start = 0
        while start < piece.stop:
            rank, used = divmod(handed_out, rows_per_rank)
            count = min(piece.stop - start, rows_per_rank - used)
            by_rank[rank].append(RowRange(piece.segment, start, start + count))
            start += count
            handed_out += count
    return by_rank


def context_parallel_part(layout: Layout, ranks: int, rank: int) -> Layout:
    """The part of a packed or `flat` layout that one rank of a context-parallel group computes.

    The rank attends to the keys of all ranks, so its `key_rows` index all ranks' rows, concatenated in rank order.
    """
    if ranks == 1:
        return layout
    segments = layout.segments
    assert segments is not None
    by_rank = split_rows(segments.query_lengths, segments.key_lengths, ranks)
    query_offsets = segments.query_offsets.tolist()
    key_offsets = segments.key_offsets.tolist()

    all_pieces = [piece for pieces in by_rank for piece in pieces]
    rank_order = torch.cat(
        [query_offsets[piece.segment] + torch.arange(piece.start, piece.stop) for piece in all_pieces]
    )
    gathered_index = rank_order.argsort()  # where each row of the layout is among the concatenated rows of all ranks
    width = len(rank_order) // ranks
    key_rows = gathered_index if segments.key_rows is None else gathered_index[segments.key_rows]

    def keys_of(piece: RowRange) -> Tensor:
        later_rows = segments.query_lengths[piece.segment] - piece.stop
        return key_rows[key_offsets[piece.segment] : key_offsets[piece.segment + 1] - later_rows]

    def find_on_this_rank(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices of the entries of `rows` that this rank has, and their rows on this rank."""
        indices = (gathered_index[rows] // width == rank).nonzero()[:, 0]
        return indices, gathered_index[rows[indices]] % width

    local_rows = rank_order.view(ranks, width)[rank]
    query_lengths = [piece.stop - piece.start for piece in by_rank[rank]]
    targets, sources = find_on_this_rank(layout.sources)
    member_sequences, member_rows = layout.members
    local_members, local_member_rows = find_on_this_rank(member_rows)
    image_blocks = []
    for block in layout.image_blocks:
        local_queries, rows = find_on_this_rank(block.queries)
        if len(rows):
            image_blocks.append(ImageBlock(rows, block.positions[local_queries], gathered_index[block.keys]))
    return Layout(
        tokens=layout.tokens[:, local_rows],
        positions=layout.positions[:, local_rows],
        segments=Segments.of(query_lengths, [keys_of(piece) for piece in by_rank[rank]], gather=True),
        forest=Forest(segments, gathered_index),
        sources=sources,
        ids=layout.ids[targets],
        members=(member_sequences[local_members], local_member_rows),
        experts=None if layout.experts is None else layout.experts[:, local_rows],
        origins=layout.origins[:, local_rows],
        image_blocks=image_blocks,
        targets=targets,
    )
