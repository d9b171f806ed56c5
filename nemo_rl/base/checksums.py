"""Checksums of a checkpoint's files. They find damage, and are no defence against someone who means it."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from nemo_rl.base import progress

_BLOCK = 2**26  # blocks are summed apart, so that all cores can work on one file
_READ = 2**18  # small enough to be summed while it is still in the core's cache


def of_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """For each, XXH3-128 of the XXH3-128 digests of its blocks of 64 MiB. Checkpoints store it: it must not change."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        blocks = {
            name: [threads.submit(_block, folder / name, at) for at in range(0, (folder / name).stat().st_size, _BLOCK)]
            for name in names
        }
        return {name: of_bytes(b"".join(block.result() for block in own)) for name, own in blocks.items()}


def _block(path: Path, start: int) -> bytes:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_BLOCK // _READ):
            if not (count := file.readinto(buffer)):
                break
            digest.update(buffer[:count])
    progress.advance()
    return digest.digest()
