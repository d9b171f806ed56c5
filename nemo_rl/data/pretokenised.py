"""Rows that bring their own token ids, and NeMo's packs of several sequences."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl.chat.tokenizer import check_vocabulary
from nemo_rl.data.examples import Example
from nemo_rl.data.rows import Row, unwrapped
from nemo_rl.errors import UserError

_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_IGNORED_LABEL = -100


def read_tokens(row: Row, column: str, vocabulary: int, next_token: bool, masking: bool) -> Example:
    """Read a row of token ids. In a pack, `next_token` says that mask i is for token i + 1, and `masking` keeps its
    sequences apart."""
    ids = read_integers(row, column)
    check_vocabulary([ids.min(), ids.max()], vocabulary, row.origin)
    mask = np.ones(len(ids), dtype=bool)
    for name in filter(None, map(row.find, _MASKS)):
        mask &= _mask(row, name, len(ids))
    if not row.find(*_MASKS) and (given := row.find("labels")):
        labels = read_integers(row, given, len(ids))
        mask = labels != _IGNORED_LABEL
        if (labels != ids)[mask].any():
            raise UserError(f"{row.origin}: each of {given!r} must be its input id or {_IGNORED_LABEL}, not shifted.")

    if row.get("seq_start_id") is not None:
        starts = read_integers(row, str(row.find("seq_start_id"))).tolist()
    elif row.get("seq_lengths") is not None:
        starts, next_token = [0, *read_integers(row, str(row.find("seq_lengths"))).cumsum().tolist()], False
    else:
        real = _mask(row, given, len(ids)) if (given := row.find("attention_mask")) else np.ones(len(ids), dtype=bool)
        restarts = read_integers(row, given, len(ids)) == 0 if (given := row.find("position_ids")) else ~real
        ids, mask, next_token = ids[real], mask[real], False
        starts = sorted({0, *np.flatnonzero(restarts[real]).tolist()})
        if not len(ids):
            return Example.of([], [])
    if starts[-1] == len(ids):  # some writers add the end
        starts.pop()
    if starts[:1] != [0] or any(left >= right for left, right in pairwise([*starts, len(ids)])):
        raise UserError(
            f"{row.origin}: the starts of its sequences must begin at 0, rise, and stay below its {len(ids)} tokens."
        )
    if next_token:
        mask = np.roll(mask, 1)
    mask[starts] = False
    return Example.of(ids.tolist(), mask.tolist(), starts if masking else [0])


def read_integers(row: Row, column: str, length: int | None = None) -> NDArray[np.int64]:
    values: Any = unwrapped(row.columns[column], row.origin)
    if not isinstance(values, list) or not values or not {*map(type, values)} <= {int, bool, float}:
        raise UserError(f"{row.origin}: {column!r} must be a list of whole numbers.")
    numbers = np.array(values)
    if numbers.dtype == object or not (np.abs(numbers) < 2**62).all() or (numbers % 1).any():
        raise UserError(f"{row.origin}: {column!r} must be a list of whole numbers, none of them huge.")
    if length not in (None, len(values)):
        raise UserError(f"{row.origin}: {column!r} has {len(values)} values for {length} tokens.")
    return numbers.astype(np.int64)


def _mask(row: Row, column: str, length: int) -> NDArray[np.bool_]:
    values = read_integers(row, column, length)
    if not np.isin(values, (0, 1)).all():
        raise UserError(f"{row.origin}: {column!r} must hold only 0 and 1.")
    return values == 1
