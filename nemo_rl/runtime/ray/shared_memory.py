"""Whether /dev/shm has room for Ray's object store and for NCCL."""

import os
import shutil

from ray._private import utils

PATH = "/dev/shm"


def size() -> int | None:
    """Not what is free, as a store that is running has taken some."""
    return shutil.disk_usage(PATH).total if os.path.isdir(PATH) else None


def default_store() -> int:
    """The bytes of the object store that Ray would start on this machine."""
    return utils.resolve_object_store_memory(utils.estimate_available_memory())


def fault(size: int | None, store: int) -> str | None:
    if size is None or size >= store:
        return None
    return (
        f"{PATH} has {size // 2**20:,} MiB and Ray's object store takes {store // 2**20:,}, so Ray keeps its objects "
        "on disk, and NCCL may fail. In Docker, pass --ipc=host; in Kubernetes, mount an emptyDir with medium: "
        "Memory there."
    )
