"""`Example`, the tokens with loss weights that SFT and the preference algorithms train on.

Also here are the two ways to make an example without a chat template: from a row that has its token ids, and by
concatenating documents and cutting them into fixed-length windows.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rl.base import plain_json
from nemo_rl.base.image import Images
from nemo_rl.batch import Batch
from nemo_rl.chat.tokenizer import check_vocabulary
from nemo_rl.chat.values import decode_if_json
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError

_TOKEN_DTYPE = np.dtype([("id", "<i4"), ("weight", "<f4")])
# Nothing predicts the first token of a sequence, so this value in place of its weight marks where a sequence starts.
_SEQUENCE_START = -1
# A record has the number of its tokens, then the tokens, and then any images as JSON.
_TOKEN_COUNT = struct.Struct("<Q")

_MASK_COLUMNS = ("loss_mask", "completion_mask", "assistant_masks")
# All the columns that `read_tokens` may read.
TOKEN_COLUMNS = ("input_ids", "labels", *_MASK_COLUMNS, "attention_mask", "position_ids", "seq_start_id", "seq_lengths")
_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Example:
    """One tokenised row of an :class:`ExampleJob` or a :class:`PairJob`, with one or more token sequences.

    An example has several sequences if it is a preference pair, a window of documents, a pre-packed row, or a
    conversation whose earlier turns the chat template rewrites. `len(example)` is its total number of tokens.
    :meth:`Run.to_batch` turns a list of examples into a batch.
    """

    tokens: NDArray[np.void]  # a structured array, with each token's `id` and the `weight` of its loss
    images: tuple[Images, ...] = ()  # those of each sequence; empty if no sequence has any

    @classmethod
    def of(
        cls, ids: Sequence[int], weights: Sequence[float], starts: Sequence[int] = (0,), images: Images = ()
    ) -> Self:
        """Make an example whose sequences begin at the positions `starts`. With `images`, it is one sequence."""
        tokens = np.empty(len(ids), _TOKEN_DTYPE)
        tokens["id"] = ids
        tokens["weight"] = weights
        if len(tokens):
            tokens["weight"][list(starts)] = _SEQUENCE_START
        return cls(tokens, (images,) if images else ())

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        (count,) = _TOKEN_COUNT.unpack_from(record)
        tokens = np.frombuffer(record, _TOKEN_DTYPE, count, offset=_TOKEN_COUNT.size)
        images = record[_TOKEN_COUNT.size + tokens.nbytes :]
        return cls(tokens, plain_json.loads(images) if images else ())

    def to_bytes(self) -> bytes:
        images = plain_json.dumps(self.images) if self.images else b""
        return _TOKEN_COUNT.pack(len(self)) + self.tokens.tobytes() + images

    def identity(self) -> bytes:
        """Bytes that two examples share only if they have the same tokens, loss weights and images."""
        return self.tokens.tobytes() + "".join(image.digest for images in self.images for image in images).encode()

    @classmethod
    def joined(cls, examples: Sequence["Example"]) -> Self:
        """Make one example that has the sequences of all `examples`."""
        tokens = np.concatenate([example.tokens for example in examples])
        if not any(example.images for example in examples):
            return cls(tokens)
        return cls(tokens, tuple(images for example in examples for images in example._images_by_sequence()))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def ids(self) -> NDArray[np.int32]:
        """The token ids of all its sequences, end to end."""
        return self.tokens["id"]

    @property
    def mask(self) -> NDArray[np.bool_]:
        """For each token, whether it is a target of the loss."""
        return self.tokens["weight"] > 0

    @property
    def offsets(self) -> NDArray[np.int64]:
        """The start of each sequence, followed by the end of the last."""
        return np.append(np.flatnonzero(self.tokens["weight"] == _SEQUENCE_START), len(self))

    @property
    def longest(self) -> int:
        """The length of the longest sequence."""
        return int(np.diff(self.offsets).max())

    def sequences(self) -> list["Example"]:
        """Split this into an example for each sequence."""
        spans = zip(pairwise(self.offsets), self._images_by_sequence(), strict=True)
        return [Example(self.tokens[start:end], (images,) if images else ()) for (start, end), images in spans]

    def truncated(self, length: int) -> "Example":
        """Cut an example of one sequence to at most `length` tokens. An image that would be cut is left out whole."""
        if not self.images:
            return Example(self.tokens[:length])
        [images] = self.images
        positions = np.flatnonzero(self.ids[:length] == images[0].placeholder_id)
        kept = []
        for image in images:
            if len(positions) < image.placeholders:
                break
            kept.append(image)
            positions = positions[image.placeholders :]
        end = positions[0] if len(positions) else length
        return Example(self.tokens[:end], (tuple(kept),) if kept else ())

    def _images_by_sequence(self) -> tuple[Images, ...]:
        return self.images or ((),) * (len(self.offsets) - 1)


def to_batch(examples: Sequence[Example]) -> Batch:
    """Join examples into a batch. Its per-target column `scale` has the loss weights that the rows give."""
    joined = Example.joined(examples)
    tokens = torch.from_numpy(joined.ids.astype(np.int64))
    mask = joined.mask
    scale = torch.from_numpy(joined.tokens["weight"][mask])
    batch = Batch(tokens, torch.from_numpy(mask), torch.from_numpy(joined.offsets), {"scale": scale})
    return batch.with_images(joined.images)


class WindowBuilder:
    """Concatenates documents, and cuts them into windows of `size` tokens, as in pretraining.

    With `separate_documents`, each document or piece of one is a separate sequence, which does not attend to the
    others. Without, a window is one sequence.
    """

    def __init__(self, size: int, separate_documents: bool) -> None:
        self._size = size
        self._separate_documents = separate_documents
        self._pieces: list[Example] = []
        self._filled = 0

    def add(self, document: Example) -> Iterator[Example]:
        """Append a document, and yield the windows that it completes."""
        rest = document.tokens
        while len(rest):
            piece, rest = np.split(rest, [self._size - self._filled])
            self._pieces.append(Example(piece))
            self._filled += len(piece)
            if self._filled == self._size:
                yield from self.flush()

    def flush(self) -> Iterable[Example]:
        """Close the current window and return it, unless it has nothing to predict."""
        if not self._pieces:
            return []
        joined = Example.joined(self._pieces)
        self._pieces = []
        self._filled = 0
        starts = [0, *joined.offsets[:-1]] if self._separate_documents else [0]
        window = Example.of(joined.ids.tolist(), [True] * len(joined), starts)
        return [window] if window.mask.any() else []


def read_tokens(
    row: Row, column: str, vocabulary: int, mask_is_shifted: bool, separate_sequences: bool, section: str = "policy"
) -> Example:
    """Read a row that is already tokenised. It may be a pack of several sequences, as NeMo and TRL write them.

    Args:
        row: Has the token ids, and may have the other `TOKEN_COLUMNS`.
        column: The column of the ids.
        vocabulary: The model's number of token ids.
        mask_is_shifted: Whether entry i of the mask is for token i + 1. This applies only to NeMo's packs.
        separate_sequences: Keep a pack's sequences from attending to each other.
        section: The model's config section, for error messages.

    Raises:
        UserError: The columns do not fit each other, or an id is outside the vocabulary.
    """
    ids = read_integers(row, column)
    check_vocabulary([ids.min(), ids.max()], vocabulary, row.origin, section)
    mask = _read_target_mask(row, ids)

    if row.get("seq_start_id") is not None:  # NeMo's pack
        starts = read_integers(row, str(row.find("seq_start_id"))).tolist()
        if mask_is_shifted:
            mask = np.roll(mask, 1)
    elif row.get("seq_lengths") is not None:  # TRL's pack
        starts = [0, *read_integers(row, str(row.find("seq_lengths"))).cumsum().tolist()]
    else:
        is_real, starts = _read_padding_and_starts(row, len(ids))
        ids = ids[is_real]
        mask = mask[is_real]
        if not len(ids):
            return Example.of([], [])

    if starts[-1] == len(ids):  # some writers add the end
        starts.pop()
    if starts[:1] != [0] or any(start >= end for start, end in pairwise([*starts, len(ids)])):
        raise UserError(
            f"{row.origin}: the starts of its sequences must begin at 0, rise, and stay below its {len(ids)} tokens."
        )
    mask[starts] = False
    return Example.of(ids.tolist(), mask.tolist(), starts if separate_sequences else [0])


def _read_target_mask(row: Row, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Read which tokens are learned from the row's masks, or else from its `labels`. By default all are."""
    mask_columns = list(filter(None, map(row.find, _MASK_COLUMNS)))
    labels_column = row.find("labels")
    if labels_column and not mask_columns:
        labels = read_integers(row, labels_column, len(ids))
        is_target = labels != _IGNORED_LABEL
        if (labels != ids)[is_target].any():
            raise UserError(
                f"{row.origin}: each of {labels_column!r} must be its input id or {_IGNORED_LABEL}, not shifted."
            )
        return is_target
    mask = np.ones(len(ids), dtype=bool)
    for column in mask_columns:
        mask &= _read_mask(row, column, len(ids))
    return mask


def _read_padding_and_starts(row: Row, length: int) -> tuple[NDArray[np.bool_], list[int]]:
    """Return a mask of the tokens that are not padding, and where sequences start once the padding is removed.

    A sequence starts wherever `position_ids` is 0.
    """
    attention_column = row.find("attention_mask")
    is_real = _read_mask(row, attention_column, length) if attention_column else np.ones(length, dtype=bool)
    positions_column = row.find("position_ids")
    if not positions_column:
        return is_real, [0]
    positions = read_integers(row, positions_column, length)[is_real]
    return is_real, sorted({0, *np.flatnonzero(positions == 0).tolist()})


def read_integers(row: Row, column: str, length: int | None = None) -> NDArray[np.int64]:
    """Read a column as a list of whole numbers. If `length` is given, the list must have that length."""
    values: Any = decode_if_json(row.columns[column], row.origin)
    if not isinstance(values, list) or not values or not set(map(type, values)) <= {int, bool, float}:
        raise UserError(f"{row.origin}: {column!r} must be a list of whole numbers.")
    numbers = np.array(values)
    if numbers.dtype == object or not (np.abs(numbers) < 2**62).all() or (numbers % 1).any():
        raise UserError(f"{row.origin}: {column!r} must be a list of whole numbers, none of them huge.")
    if length not in (None, len(values)):
        raise UserError(f"{row.origin}: {column!r} has {len(values)} values for {length} tokens.")
    return numbers.astype(np.int64)


def _read_mask(row: Row, column: str, length: int) -> NDArray[np.bool_]:
    values = read_integers(row, column, length)
    if not np.isin(values, (0, 1)).all():
        raise UserError(f"{row.origin}: {column!r} must hold only 0 and 1.")
    return values == 1
