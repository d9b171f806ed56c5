"""Checksums of a checkpoint's files. They detect accidental damage, and are no defence against tampering."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from nemo_rl.base.worker_process import report_progress

_BLOCK_BYTES = 2**26  # each block is hashed separately, so that several cores can work on one file
_READ_BYTES = 2**18  # small enough to be hashed while it is still in the core's cache


def of_bytes(content: bytes) -> str:
    """Return the XXH3-128 hash, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(content)


def of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the checksum of each of the named files in `folder`.

    A file's checksum is the XXH3-128 hash of the XXH3-128 digests of its blocks of 64 MiB. Checkpoints store it, so
    this definition must not change.
    """
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        digests_by_file = {}
        for name in names:
            block_starts = range(0, (folder / name).stat().st_size, _BLOCK_BYTES)
            digests_by_file[name] = [threads.submit(_block_digest, folder / name, start) for start in block_starts]
        return {
            name: of_bytes(b"".join(digest.result() for digest in digests)) for name, digests in digests_by_file.items()
        }


def _block_digest(path: Path, start: int) -> bytes:
    hasher = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_BLOCK_BYTES // _READ_BYTES):
            bytes_read = file.readinto(buffer)
            if not bytes_read:
                break
            hasher.update(buffer[:bytes_read])
    report_progress()
    return hasher.digest()
