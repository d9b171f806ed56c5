"""A small reward that differs between any two texts, so that no group has equal rewards and none is skipped."""

import zlib
from typing import Any


def tie_breaker(completions: list[Any], **_: Any) -> list[float | None]:
    return [0.01 * zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]
