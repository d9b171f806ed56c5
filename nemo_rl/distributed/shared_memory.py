"""Whether /dev/shm has room for Ray's object store and for NCCL."""

import os
import shutil

PATH = "/dev/shm"
LEAST = 2**30


def free_bytes() -> int | None:
    return shutil.disk_usage(PATH).free if os.path.isdir(PATH) else None


def fault(free: int | None) -> str | None:
    if free is None or free >= LEAST:
        return None
    return (
        f"{PATH} has only {free // 2**20} MiB free, so Ray keeps its objects on disk, and NCCL may fail. In Docker, "
        "pass --ipc=host; in Kubernetes, mount an emptyDir with medium: Memory there."
    )
