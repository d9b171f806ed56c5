"""Rows for a Gymnasium game: the built-in rows of seeds, and what `reset` takes from any row."""

from typing import Any

from nemo_rl.chat.values import decode_if_json, without_nulls
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError

TRAINING_SEEDS = range(4096)
VALIDATION_SEEDS = range(1_000_000, 1_000_128)
_MAX_SEED = 2**64 - 1


def reset_arguments(row: Row) -> tuple[int | None, dict[str, Any] | None]:
    """Return a row's `seed` and `options`, or None for what it lacks. Raises UserError if one has the wrong type."""
    seed = row.get("seed")
    if isinstance(seed, str) and seed.strip().isdecimal() and len(seed) < 30:  # the cells of a CSV file are text
        seed = int(seed)
    if isinstance(seed, float) and seed.is_integer():  # pandas makes floats of a column with gaps
        seed = int(seed)
    if seed is not None and not (type(seed) is int and 0 <= seed <= _MAX_SEED):
        raise UserError(f"{row.origin}: the seed {seed!r:.80} must be a whole number from 0 to 2**64 - 1.")

    options = decode_if_json(row.get("options"), row.origin)
    if options is not None and not isinstance(options, dict):
        raise UserError(
            f"{row.origin}: options goes to the reset of env.gym, so it must be a dict, and not {options!r:.80}."
        )
    return seed, without_nulls(options) if options else None
