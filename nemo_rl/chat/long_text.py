"""Tokenising a long text piece by piece. All at once, a tokenizer takes about 170 bytes a character."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence

PIECE_CHARACTERS = 2**18
_OVERLAP = 256  # tokens at a piece's end that the next piece encodes again
_AGREEMENT = 32  # tokens on each side of a seam that the two must have alike

# Token ids, and the position in the text at which each token ends.
type TokensWithEnds = tuple[Sequence[int], Sequence[int]]


def encode_in_pieces(
    encode: Callable[[str], TokensWithEnds], text: str, limit: int | None = None, size: int = PIECE_CHARACTERS
) -> TokensWithEnds:
    """Compute `encode(text)` in pieces. It may stop early, once it has more than `limit` tokens."""
    if len(text) <= size:
        return encode(text)
    ids, ends = (array("q", values) for values in encode(text[:size]))
    reached = size
    while reached < len(text):
        if limit is not None and len(ids) - _OVERLAP > limit:
            return ids[:-_OVERLAP], ends[:-_OVERLAP]
        if len(ids) < _OVERLAP or (start := ends[-_OVERLAP]) + size // 2 < reached:  # the tokens are very long
            return encode_in_pieces(encode, text, limit, 4 * size)
        reached, seam = start + size, ends[-_OVERLAP // 2]
        more, their_ends = encode(text[start:reached])
        old, new = bisect_right(ends, seam), bisect_right(their_ends, seam - start)
        if list(ids[old - _AGREEMENT : old + _AGREEMENT]) != list(more[max(0, new - _AGREEMENT) : new + _AGREEMENT]):
            return encode_in_pieces(encode, text, limit, 4 * size)
        ids[old:], ends[old:] = array("q", more[new:]), array("q", [start + end for end in their_ends[new:]])
    return ids, ends
