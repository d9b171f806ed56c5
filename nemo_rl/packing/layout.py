"""The tensors of one microbatch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.packing.forest import Forest
from nemo_rl.packing.plan import Microbatch
from nemo_rl.packing.segments import Segments


@dataclass(frozen=True)
class Layout:
    tokens: Tensor  # [rows, width]
    positions: Tensor  # [rows, width]
    segments: Segments | None  # None in a padded microbatch, whose rows are the sequences
    forest: Forest | None  # likewise
    # For each target, in the batch's order: where in the flattened input it is predicted, and its token.
    # One row may predict several targets, so their tokens are not the input shifted by one.
    sources: Tensor  # [targets]
    ids: Tensor  # [targets, 1 + given]: after the token come those of the column `given_ids`
    members: tuple[Tensor, Tensor]  # for each token of each sequence, shared or not: the sequence, and the row
    experts: Tensor | None  # [rows, width, layers, choices]: those that the sampler chose, or -1 for the router's own
    targets: Tensor | None = None  # under context parallelism, which of the microbatch's targets these are

    @property
    def labels(self) -> Tensor:
        return self.ids[:, 0]

    @property
    def multiplicities(self) -> Tensor:
        """[rows, width]: how many sequences each token belongs to, which is 0 for padding."""
        return self.members[1].bincount(minlength=self.tokens.numel()).view_as(self.tokens)


def lay_out(batch: Batch, microbatch: Microbatch, pad_id: int = 0, flat: bool = False) -> Layout:
    """Build the tensors of a microbatch from its sequences, in order. `flat` joins padded rows, each as a segment."""
    rows, width = microbatch.shape
    tokens = torch.full((rows * width,), pad_id, dtype=torch.long)
    positions = torch.zeros(rows * width, dtype=torch.long)
    given = batch.per_token.get("experts")
    experts = None if given is None else given.new_full((rows * width, *given.shape[1:]), -1)
    path = torch.zeros(0, dtype=torch.long)  # the row of each token of the current sequence
    paths, query_lengths, sources, members = [], [], [path], [path]
    row = 0
    starts, lengths = batch.offsets.tolist(), batch.fed_lengths.tolist()
    for start, length, shared in zip(starts[:-1], lengths, microbatch.shared, strict=True):
        own = length - shared
        tokens[row : row + own] = batch.tokens[start + shared : start + length]
        positions[row : row + own] = torch.arange(shared, length)
        if experts is not None:
            experts[row : row + own] = batch.per_token["experts"][start + shared : start + length]
        path = torch.cat([path[:shared], torch.arange(row, row + own)])
        sources.append(path[batch.mask[start + 1 : start + length + 1]])
        members.append(path)
        if own:
            paths.append(path)
            query_lengths.append(own)
        row += own if microbatch.packed else width

    segments = None
    if microbatch.packed:
        if row < width:  # padding is a segment of its own, so that the offsets cover every row
            paths.append(torch.arange(row, width))
            query_lengths.append(width - row)
        segments = Segments.of(query_lengths, paths, gather=query_lengths != [len(path) for path in paths])
    elif flat:
        segments = Segments.of([width] * rows, list(torch.arange(rows * width).split(width)), gather=False)
    shape = (1, rows * width) if segments else (rows, width)
    labels = batch.tokens[batch.mask][:, None]
    return Layout(
        tokens.view(shape),
        positions.view(shape),
        segments,
        Forest(segments) if segments else None,
        torch.cat(sources),
        torch.cat([labels, batch.per_target.get("given_ids", labels[:, :0])], 1),
        (torch.arange(len(batch)).repeat_interleave(batch.fed_lengths), torch.cat(members)),
        None if experts is None else experts.unflatten(0, shape),
    )
