"""Linux system calls that Python wraps only if it was built against recent headers, unlike conda-forge's 3.12."""

import ctypes
import errno
import os
import sys

# The numbers are the same on x86 and Arm.
PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    """Like `os.memfd_create`: open a new file that lives in memory. Raises OSError, also outside Linux."""
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    """Like `os.pidfd_open`: open a descriptor of a process. Raises OSError, also outside Linux."""
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def _call(function: str, *arguments: int | bytes) -> int:
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    descriptor: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
