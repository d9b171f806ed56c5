"""Checking that /dev/shm has room for Ray's object store and for NCCL, when a run starts and in `nemo-rl doctor`."""

import os
import shutil

PATH = "/dev/shm"


def size() -> int | None:
    """The total bytes of /dev/shm, or None if it is missing. Free bytes would leave out a running store's share."""
    return shutil.disk_usage(PATH).total if os.path.isdir(PATH) else None


def default_store() -> int:
    """The bytes of the object store that Ray would start on this machine."""
    from nemo_rl.compat.ray_startup import default_object_store_bytes  # importing this module must not import Ray

    return default_object_store_bytes()


def fault(shared_bytes: int | None, store_bytes: int) -> str | None:
    """A message with the remedy if /dev/shm is smaller than the object store, or else None."""
    if shared_bytes is None or shared_bytes >= store_bytes:
        return None
    return (
        f"{PATH} has {shared_bytes // 2**20:,} MiB and Ray's object store takes {store_bytes // 2**20:,}, so Ray keeps "
        "its objects on disk, and NCCL may fail. In Docker, pass --ipc=host; in Kubernetes, mount an emptyDir with "
        "medium: Memory there."
    )
